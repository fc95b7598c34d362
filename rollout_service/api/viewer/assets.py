"""Routes for the viewer's static files. They contain no data, so they require no API key."""

from pathlib import Path

from fastapi import APIRouter, HTTPException, Response

_STATIC_DIRECTORY = Path(__file__).parent / "static"
_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_FILES = {file.name: file for file in _STATIC_DIRECTORY.iterdir() if file.suffix in _MEDIA_TYPES}
PATHS = frozenset({"/", *(f"/viewer/{name}" for name in _FILES)})
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "content-security-policy": _CONTENT_SECURITY_POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",  # Prevents a mix of old and new modules after an upgrade.
}

router = APIRouter(include_in_schema=False)


@router.get("/")
def get_index_page() -> Response:
    """Return the viewer's HTML page."""
    return Response((_STATIC_DIRECTORY / "index.html").read_bytes(), headers=_HEADERS, media_type="text/html")


@router.get("/viewer/{name}")
def get_static_file(name: str) -> Response:
    """Return the script, stylesheet or icon called `name`."""
    file = _FILES.get(name)
    if file is None:
        raise HTTPException(404)
    return Response(file.read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES[file.suffix])

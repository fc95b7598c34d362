"""Authentication by key or, for a service without keys, by host and origin."""

import base64
import contextlib
import hmac

from pydantic import SecretStr
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ..errors import ApiError
from ..settings import is_loopback
from .responses import make_error_response
from .viewer import assets

# The viewer's static files contain no data, and its page prompts for the key.
_PUBLIC_PATHS = frozenset({"/healthz", "/readyz", *assets.PATHS})
_DOCUMENTATION_PATHS = frozenset({"/docs", "/openapi.json"})
"""A browser cannot add a header to a link, so these paths also accept the key as a Basic authentication password."""


class AuthMiddleware:
    """Requires `api_key`, or `read_key` for GET and HEAD requests.

    Without `api_key`, it accepts programs on this machine and rejects cross-origin requests from web pages.
    """

    def __init__(self, app: ASGIApp, api_key: SecretStr | None = None, read_key: SecretStr | None = None) -> None:
        self._app = app
        self._api_key = api_key
        self._read_key = read_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = None
        if scope["type"] == "http" and scope["path"] not in _PUBLIC_PATHS:
            error = self._get_access_error(scope)
        if error is None:
            await self._app(scope, receive, send)
            return
        response = make_error_response(error)
        if error.status == 401 and scope["path"] in _DOCUMENTATION_PATHS:
            response.headers["www-authenticate"] = 'Basic realm="any name, and the key as password"'
        await response(scope, receive, send)

    def _get_access_error(self, scope: Scope) -> ApiError | None:
        """Return the error that rejects the request, or None if it is allowed."""
        headers = Headers(scope=scope)
        if self._api_key is None:
            return None if scope["path"] in _DOCUMENTATION_PATHS else _get_origin_error(headers)
        provided_key = _get_request_key(headers, allow_basic=scope["path"] in _DOCUMENTATION_PATHS)
        is_api_key = _matches_key(provided_key, self._api_key)
        is_read_key = _matches_key(provided_key, self._read_key)
        if is_api_key or (is_read_key and scope["method"] in ("GET", "HEAD")):
            return None
        if is_read_key:
            return ApiError(403, "read_only", "this key allows only GET; send the service's api_key")
        return ApiError(401, "unauthorized", "send the service's key as `Authorization: Bearer KEY`")


def _get_request_key(headers: Headers, allow_basic: bool) -> bytes:
    """Return the key in the Authorization header, or empty bytes if there is none."""
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if allow_basic and scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return value.strip().encode("latin-1") if scheme.lower() == "bearer" else b""


def _matches_key(provided_key: bytes, key: SecretStr | None) -> bool:
    return key is not None and hmac.compare_digest(provided_key, key.get_secret_value().encode())


def _get_origin_error(headers: Headers) -> ApiError | None:
    """Return an error if the request has a non-loopback Host header or is cross-origin."""
    # DNS rebinding lets a web page resolve its own host name to this machine, so require a loopback name.
    host = headers.get("host", "localhost").lower()
    hostname = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if not is_loopback(hostname):
        return ApiError(403, "forbidden_host", "without --api-key, call the service as 127.0.0.1 or localhost")
    is_cross_origin = headers.get("origin", f"http://{host}").lower() != f"http://{host}"
    if is_cross_origin or headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
        return ApiError(403, "forbidden_origin", "without --api-key, the service rejects cross-origin requests")
    return None

"""The HTTP client of an engine. Every failure is raised as an EngineError."""

from collections.abc import Mapping
from typing import TypeVar

import aiohttp
import msgspec
import orjson

from rollout_client.types import TokenIdArray

from ..errors import SetupError, format_exception, redact_secrets
from .protocol import EngineError, EngineRejectedError, EngineUnavailableError

T = TypeVar("T")
PROBE_TIMEOUT = aiohttp.ClientTimeout(total=10)
REQUEST_TIMEOUT = aiohttp.ClientTimeout(total=120)
LOAD_TIMEOUT = aiohttp.ClientTimeout(total=1800)
NO_TIMEOUT = aiohttp.ClientTimeout(total=None)
"""For generations, whose timeout `EngineHandle` enforces."""
_KEEP_ALIVE_S = 4  # vLLM and SGLang close idle connections after 5 s.


class EngineHttpError(EngineError):
    """The engine responded with a `status` other than 200."""

    def __init__(self, status: int, body: bytes) -> None:
        super().__init__(f"HTTP {status}: {redact_secrets(body[:2000].decode(errors='replace'))[:300]}")
        self.status = status


def make_setup_error(error: EngineHttpError, engine_name: str, server_kind: str) -> Exception:
    """Return the exception to raise for an `error` that occurred while connecting."""
    if error.status in (401, 403):
        return SetupError(f"{engine_name} rejected the key (HTTP {error.status}): set ROLLOUT_ENGINE_API_KEY")
    if error.status in (400, 404, 405, 422):
        return SetupError(f"{engine_name} does not answer as {server_kind} does. {error}")
    return error


def make_generation_error(error: EngineHttpError) -> Exception:
    """Return the exception to raise for an `error` in response to a generation request."""
    if error.status in (429, 503):
        return EngineUnavailableError(str(error))
    if error.status in (400, 413, 422):
        return EngineRejectedError(str(error))
    return error


def encode_request_body(ids_field: str, ids: TokenIdArray, fields: Mapping[str, object]) -> tuple[bytes, slice]:
    """Return a JSON object of `ids` and `fields`, and the position of `ids` in it.

    The parts are joined into a new buffer, because orjson's own buffers are several times larger than their content.
    """
    prefix = f'{{"{ids_field}":'.encode()
    array = orjson.dumps(ids, option=orjson.OPT_SERIALIZE_NUMPY)
    return b"".join([prefix, array, b",", orjson.dumps(fields)[1:]]), slice(len(prefix), len(prefix) + len(array))


class EngineHttpClient:
    """A connection pool to the server at `url`."""

    def __init__(self, url: str, api_key: str | None) -> None:
        scheme, _, address = url.partition("://")
        self.name = f"{scheme}://{address.rpartition('@')[2]}"
        """The URL without credentials, for logs and groups."""
        self._url = url
        self._headers = {"content-type": "application/json"}
        if api_key:
            self._headers["authorization"] = f"Bearer {api_key}"
        self._session: aiohttp.ClientSession | None = None

    def open(self) -> None:
        # max_episodes bounds the number of connections.
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
            headers=self._headers,
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("accept-encoding",),
        )

    async def close(self) -> None:
        session = self._session
        self._session = None
        if session:
            await session.close()

    async def probe(self, path: str) -> int | None:
        """Return the HTTP status of a GET of `path`, or None if there is no response."""
        status = None
        for _ in range(2):  # The first attempt may have reused a connection that the server had closed.
            try:
                await self.request_bytes(path, None, PROBE_TIMEOUT)
            except EngineHttpError as error:
                status = error.status
            except EngineError:
                continue
            else:
                return 200
        return status

    async def request_json(
        self,
        path: str,
        body: object,
        response_type: type[T],
        timeout: aiohttp.ClientTimeout = REQUEST_TIMEOUT,
        headers: dict[str, str] | None = None,
    ) -> T:
        """Send a request as `request_bytes` does, and decode the response as `response_type`."""
        try:
            return msgspec.json.decode(await self.request_bytes(path, body, timeout, headers), type=response_type)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise EngineError(f"invalid response from {path}: {error}") from None

    async def request_bytes(
        self,
        path: str,
        body: object,
        timeout: aiohttp.ClientTimeout = REQUEST_TIMEOUT,
        headers: dict[str, str] | None = None,
    ) -> bytes:
        """GET `path` if `body` is None. Otherwise POST `body`: bytes unchanged, and any other value as JSON."""
        if self._session is None:
            raise EngineError("not connected")
        method = "GET" if body is None else "POST"
        data = body if isinstance(body, bytes | None) else orjson.dumps(body)
        try:
            async with self._session.request(
                method, self._url + path, data=data, timeout=timeout, headers=headers
            ) as response:
                content = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise EngineError(format_exception(error)) from None
        if response.status != 200:
            raise EngineHttpError(response.status, content)
        return content

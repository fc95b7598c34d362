"""The agents' HTTP endpoint: one loopback server, separate from the public API, with one API key per attempt."""

import asyncio
import contextlib
import contextvars
import hashlib
import secrets
from collections.abc import AsyncIterator

import msgspec
from aiohttp import web

from ..errors import ApiError
from .deduplication import PendingRequest, RequestDeduplicator
from .formats import anthropic_messages, chat_completions
from .formats.base import AgentRequest, ApiFormat
from .session import AgentSession, make_invalid_key_error

_API_FORMATS_BY_PATH: dict[str, ApiFormat] = {
    "/v1/chat/completions": chat_completions,
    "/v1/messages": anthropic_messages,
    "/v1/v1/messages": anthropic_messages,  # The Anthropic SDK appends /v1 to a base URL that already has it.
}
_UNKNOWN_URL_MESSAGE = (
    "this endpoint supports only POST /v1/chat/completions and POST /v1/messages. "
    'With the OpenAI Agents SDK, call set_default_openai_api("chat_completions") first'
)


class AgentServer:
    """Routes each agent request to its session by API key. It rejects bodies larger than `max_body_bytes`.

    The server starts with the first session, so a service without agents opens no port.
    """

    heartbeat_interval_s = 5.0

    def __init__(self, max_body_bytes: int) -> None:
        app = web.Application(client_max_size=max_body_bytes)
        app.router.add_route("*", "/{path:.*}", self._handle_request)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        self._start_lock = asyncio.Lock()
        self._deduplicators_by_key_hash: dict[bytes, RequestDeduplicator] = {}

    @contextlib.asynccontextmanager
    async def serve_session(self, session: AgentSession) -> AsyncIterator[tuple[str, str]]:
        """Yield the base URL and a new API key for `session`. On exit, revoke the key and close the session."""
        async with self._start_lock:
            if not self._runner.addresses:
                # The server outlives this episode, so it must not inherit the episode's log context.
                await asyncio.create_task(self._start(), context=contextvars.Context())
        api_key = f"episode-{secrets.token_hex(24)}"
        key_hash = _hash_api_key(api_key)
        self._deduplicators_by_key_hash[key_hash] = RequestDeduplicator(session)
        try:
            yield f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1", api_key
        finally:
            del self._deduplicators_by_key_hash[key_hash]
            await session.close()

    async def aclose(self) -> None:
        """Stop the server if it was started."""
        if self._runner.addresses:
            await self._runner.cleanup()

    async def _start(self) -> None:
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=4096).start()

    async def _handle_request(self, http_request: web.Request) -> web.StreamResponse:
        api_format = _API_FORMATS_BY_PATH.get(http_request.path)
        deduplicator = self._authenticate(http_request)
        try:
            if deduplicator is None:
                raise make_invalid_key_error()
            if api_format is None or http_request.method != "POST":
                raise ApiError(404, "unknown_url", _UNKNOWN_URL_MESSAGE)
            body = await http_request.read()
            request = api_format.parse_request(body)
            pending = deduplicator.get_or_start(request, body, _get_retry_count(http_request))
            with pending.track_connection():
                return await self._send_response(http_request, api_format, request, pending)
        except ApiError as error:
            if deduplicator:
                deduplicator.session.record_request_error(error)
            error_body = msgspec.json.encode((api_format or chat_completions).format_error(error))
            return web.Response(body=error_body, status=error.status, content_type="application/json")

    def _authenticate(self, http_request: web.Request) -> RequestDeduplicator | None:
        """Return the deduplicator of the session whose key is in the OpenAI or Anthropic header, or None."""
        headers = http_request.headers
        for api_key in (headers.get("authorization", "").partition(" ")[2], headers.get("x-api-key", "")):
            deduplicator = self._deduplicators_by_key_hash.get(_hash_api_key(api_key))
            if deduplicator:
                return deduplicator
        return None

    async def _send_response(
        self, http_request: web.Request, api_format: ApiFormat, request: AgentRequest, pending: PendingRequest
    ) -> web.StreamResponse:
        """Wait for the turn of `pending` and send its response.

        While waiting, send a blank line every `heartbeat_interval_s`, so that the SDK does not time out when the turn
        is queued or the policy is paused. Both JSON and server-sent events allow leading blank lines.
        """
        headers = {"content-type": "text/event-stream" if request.stream else "application/json"}
        started_response: web.StreamResponse | None = None
        while True:
            done, _ = await asyncio.wait([pending.task], timeout=self.heartbeat_interval_s)
            if done:
                break
            started_response = started_response or web.StreamResponse(headers=headers)
            with contextlib.suppress(ConnectionError):  # aiohttp cancels this handler after a disconnect.
                await started_response.prepare(http_request)
                await started_response.write(b"\n")

        result = make_invalid_key_error() if pending.task.cancelled() else pending.task.result()
        if isinstance(result, ApiError):
            if started_response is None:
                raise result
            # The status 200 has been sent, so only an aborted connection can signal the error.
            if http_request.transport:
                http_request.transport.abort()
            return started_response

        if request.stream:
            body = b"".join(api_format.format_stream_events(request, result))
        else:
            body = msgspec.json.encode(api_format.format_response(request, result))
        pending.mark_delivered()
        if started_response is None:
            return web.Response(body=body, headers=headers)
        with contextlib.suppress(ConnectionError):
            await started_response.write(body)
        return started_response


def _get_retry_count(http_request: web.Request) -> int:
    """Return the retry count that the OpenAI and Anthropic SDKs send, or 0 if it is missing or invalid."""
    value = http_request.headers.get("x-stainless-retry-count", "")[:6]
    return int(value) if value.isdecimal() else 0


def _hash_api_key(api_key: str) -> bytes:
    """Hash `api_key` for lookup, so that the duration of a comparison reveals nothing about a valid key."""
    return hashlib.sha256(api_key.encode(errors="replace")).digest()

"""The WebSocket protocol of an OpenEnv server."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

import aiohttp

from rollout_client.backoff import compute_backoff_s

from ....errors import format_exception
from ...protocol import EnvironmentFailure
from ..common import MAX_MESSAGE_BYTES, ToolError

_CLOSE_TIMEOUT_S = 10


class _ServerAtCapacityError(EnvironmentFailure):
    """The server has reached its maximum number of sessions."""


class OpenEnvSession:
    """One WebSocket connection to the server at `url`, on which each request gets one response."""

    def __init__(
        self, http_client: aiohttp.ClientSession, url: str, on_capacity_reached: Callable[[str], None]
    ) -> None:
        self._http_client = http_client
        self._url = url
        self._on_capacity_reached = on_capacity_reached
        self._socket: aiohttp.ClientWebSocketResponse | None = None
        self.has_pending_request = False

    async def start(self, request_type: str, data: dict[str, Any]) -> dict[str, Any]:
        """Connect, send the first request, and return its response data.

        A server at capacity has not processed the request, so it is retried with backoff.
        """
        failure_count = 0
        while True:
            await self._connect()
            try:
                return await self.request(request_type, data)
            except _ServerAtCapacityError as error:
                self._on_capacity_reached(str(error))
            await self.close()
            failure_count += 1
            await asyncio.sleep(compute_backoff_s(failure_count, initial_s=0.05, max_s=2))

    async def request(self, request_type: str, data: dict[str, Any]) -> dict[str, Any]:
        """Send a request of `request_type` with `data`, and return the response data.

        Raises:
            ToolError: If the server rejects the request, or its environment raises.
            EnvironmentFailure: If the connection or the server fails.
        """
        self.has_pending_request = True
        await self._send({"type": request_type, "data": data})
        message = await self._responses.get()
        self.has_pending_request = False
        if message is None:
            self._responses.put_nowait(None)
            raise EnvironmentFailure("the OpenEnv server closed the connection")
        try:
            response = message.json()
            body: dict[str, Any] = response["data"]
            if response["type"] != "error":
                return body
        except (ValueError, TypeError, KeyError):
            raise EnvironmentFailure(f"invalid response from the OpenEnv server: {message.data!r:.200}") from None
        match body.get("code"):
            case "VALIDATION_ERROR":
                problems = (f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in body.get("errors", []))
                raise ToolError("; ".join(problems) or body["message"])
            case "EXECUTION_ERROR":
                raise ToolError(body["message"])
            case "CAPACITY_REACHED":
                raise _ServerAtCapacityError(body["message"])
        raise EnvironmentFailure(f"the OpenEnv server failed: {body.get('message')}")

    async def close(self) -> None:
        """End the session and close the WebSocket."""
        if self._socket is None:
            return
        try:
            if not self.has_pending_request:  # The server disconnects after it has freed the session's slot.
                await self._send({"type": "close"})
                await asyncio.wait([self._read_task], timeout=_CLOSE_TIMEOUT_S)
        finally:
            self._read_task.cancel()
            socket = self._socket
            self._socket = None
            await socket.close()

    async def _connect(self) -> None:
        try:
            self._socket = await self._http_client.ws_connect(f"{self._url}/ws", max_msg_size=MAX_MESSAGE_BYTES)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise make_connection_error(error) from error
        self._responses: asyncio.Queue[aiohttp.WSMessage | None] = asyncio.Queue()
        self._read_task = asyncio.create_task(_read_responses(self._socket, self._responses))

    async def _send(self, message: dict[str, Any]) -> None:
        assert self._socket
        with contextlib.suppress(aiohttp.ClientError, ConnectionError):  # The read task reports the failure.
            await self._socket.send_json(message)


async def _read_responses(
    socket: aiohttp.ClientWebSocketResponse, responses: asyncio.Queue[aiohttp.WSMessage | None]
) -> None:
    """Put each message from `socket` on `responses`, and then None when it closes.

    This also runs between requests, because aiohttp answers pings only during a read, and a long turn would exceed
    the server's ping timeout.
    """
    try:
        with contextlib.suppress(aiohttp.ClientError, ConnectionError):
            async for message in socket:
                responses.put_nowait(message)
    finally:
        responses.put_nowait(None)


def make_connection_error(error: Exception) -> EnvironmentFailure:
    """Return the EnvironmentFailure for a connection `error`."""
    # The message of a ClientResponseError contains the URL, which may contain a secret.
    reason = (
        f"HTTP {error.status} {error.message}"
        if isinstance(error, aiohttp.ClientResponseError)
        else format_exception(error)
    )
    return EnvironmentFailure(f"cannot reach the OpenEnv server: {reason}")

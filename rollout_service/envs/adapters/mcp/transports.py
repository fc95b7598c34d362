"""The transports to an MCP server: streamable HTTP and stdio.

The SDK's own stdio transport is not used, because it leaks the children of a server that exits, and leaks a busy
server when the service is killed.
"""

import asyncio
import contextlib
import logging
import math
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import anyio
import httpx2
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp.client.stdio import get_default_environment
from mcp.client.streamable_http import MCP_SESSION_ID, streamable_http_client
from mcp.shared.message import SessionMessage
from mcp.types import jsonrpc_message_adapter

from ....runtime.process import ManagedProcess
from ..common import MAX_MESSAGE_BYTES

log = logging.getLogger(__name__)

McpConnector = Callable[[], contextlib.AbstractAsyncContextManager[Any]]
"""Opens one connection, which yields the read stream and the write stream that the SDK's client takes."""

_EXIT_TIMEOUT_S = 2
_READ_CHUNK_BYTES = 2**18


def create_http_connector(url: str, headers: dict[str, str]) -> McpConnector:
    """Return a connector for the streamable HTTP server at `url`. Every request carries `headers`."""
    ssl_context = httpx2.create_ssl_context()  # Loading certificates is too slow to repeat for each session.

    @contextlib.asynccontextmanager
    async def connect() -> AsyncIterator[Any]:
        async with (
            httpx2.AsyncClient(
                headers=headers,
                verify=ssl_context,
                timeout=httpx2.Timeout(None, connect=30),  # The task's tool_timeout_s limits each call.
                limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20, keepalive_expiry=2),
                event_hooks={"response": [_raise_on_http_error]},
            ) as http_client,
            streamable_http_client(
                url, http_client=http_client, max_sse_event_size=MAX_MESSAGE_BYTES, keep_open_on_network_error=True
            ) as streams,
        ):
            yield streams

    return connect


async def _raise_on_http_error(response: httpx2.Response) -> None:
    """Raise a transport error for an HTTP error. The SDK would report a 502 or a rejected key as a tool's error."""
    request = response.request
    # Outside a session, status 400 carries a JSON-RPC error. Inside one, many servers use it for an unknown session.
    is_protocol_error = response.status_code == 400 and MCP_SESSION_ID not in request.headers
    if request.method == "POST" and response.is_error and not is_protocol_error:
        raise httpx2.RequestError(f"HTTP {response.status_code} {response.reason_phrase}", request=request)


def create_stdio_connector(command: list[str], env: dict[str, str], cwd: Path | None) -> McpConnector:
    """Return a connector that runs `command` in `cwd` as the server of each connection.

    The server gets the SDK's default environment variables and `env`. Closing the connection closes the server's
    stdin, then sends SIGTERM, then SIGKILL, with `_EXIT_TIMEOUT_S` between these steps. An error or a cancellation
    kills the server at once.
    """

    @contextlib.asynccontextmanager
    async def connect() -> AsyncIterator[Any]:
        server = await ManagedProcess.start(
            command,
            env=get_default_environment() | env,
            cwd=cwd,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stop_timeout_s=_EXIT_TIMEOUT_S,
        )
        async with server:
            assert server.stdin
            incoming_sender, incoming = anyio.create_memory_object_stream[SessionMessage | Exception](math.inf)
            outgoing, outgoing_receiver = anyio.create_memory_object_stream[SessionMessage]()
            with incoming_sender, outgoing_receiver:
                read_task = asyncio.create_task(_read_messages(server, incoming_sender))
                write_task = asyncio.create_task(_write_messages(outgoing_receiver, server.stdin))
                try:
                    with incoming, outgoing:
                        yield incoming, outgoing
                    server.stdin.close()
                    await server.wait(_EXIT_TIMEOUT_S)
                    await server.stop()
                finally:
                    read_task.cancel()
                    write_task.cancel()

    return connect


async def _write_messages(messages: MemoryObjectReceiveStream[SessionMessage], stdin: asyncio.StreamWriter) -> None:
    """Write each of `messages` to the server's `stdin` as one line of JSON."""
    with messages:
        async for item in messages:
            if stdin.is_closing():
                return
            stdin.write(item.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")


async def _read_messages(server: ManagedProcess, messages: MemoryObjectSendStream[SessionMessage | Exception]) -> None:
    """Send each line of the server's stdout to `messages`. Kill the server if a line exceeds `MAX_MESSAGE_BYTES`."""
    assert server.stdout
    line = bytearray()
    with messages, contextlib.suppress(ConnectionError):
        while chunk := await server.stdout.read(_READ_CHUNK_BYTES):
            *line_endings, remainder = chunk.split(b"\n")
            for line_ending in line_endings:
                _deliver_message((line + line_ending).decode(errors="replace"), messages)
                line.clear()
            line += remainder
            if len(line) > MAX_MESSAGE_BYTES:
                log.warning("killing an MCP server that sent a message of more than %d bytes", MAX_MESSAGE_BYTES)
                server.kill()
                return


def _deliver_message(line: str, messages: MemoryObjectSendStream[SessionMessage | Exception]) -> None:
    try:
        message = jsonrpc_message_adapter.validate_json(line, by_name=False)
    except ValueError:
        log.warning("an MCP server printed a line that is not a JSON-RPC message: %.200s", line)
        return
    with contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
        messages.send_nowait(SessionMessage(message))

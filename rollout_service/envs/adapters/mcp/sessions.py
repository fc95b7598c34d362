"""Sessions with an MCP server, and the pool that assigns them to episodes."""

import asyncio
from collections import Counter
from typing import Any

from mcp import Client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp.types import CONNECTION_CLOSED, UNSUPPORTED_PROTOCOL_VERSION

from ....errors import format_exception
from ...protocol import EnvironmentFailure
from ..common import ToolError, format_tool_result
from .transports import McpConnector

_CLOSE_TIMEOUT_S = 10


class McpSession:
    """One connection to an MCP server.

    The connection runs in a dedicated task, so that the SDK's task groups cannot cancel the caller.
    """

    def __init__(self, connect: McpConnector, mode: str) -> None:
        self.failure: BaseException | None = None
        self._client: Client | None = None
        self._connect_finished = asyncio.Event()
        self._close_requested = asyncio.Event()
        self._connection_task = asyncio.create_task(self._run_connection(connect, mode))

    async def wait_until_connected(self) -> Client:
        """Return the connected client. Raise EnvironmentFailure if the connection failed or is closed."""
        await self._connect_finished.wait()
        if self._client is None:
            raise self._record_failure(self.failure or ConnectionError("the session is closed"))
        return self._client

    async def list_tools(self) -> list[dict[str, Any]]:
        """Return the server's tools from all pages."""
        client = await self.wait_until_connected()
        pages = [await client.list_tools()]
        while cursor := pages[-1].next_cursor:
            pages.append(await client.list_tools(cursor=cursor))
        return [tool.model_dump() for page in pages for tool in page.tools]

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> str:
        """Call tool `name` with `arguments`, and return its result as text.

        Raises:
            ToolError: If the server reports an error for this call.
            EnvironmentFailure: If the connection fails.
        """
        client = await self.wait_until_connected()
        try:
            result = await client.call_tool(name, arguments)
        except Exception as error:
            if isinstance(error, MCPError) and not _is_connection_lost(error):
                raise ToolError(error.message) from None
            raise self._record_failure(error) from error
        content = [block.model_dump(mode="json", by_alias=True) for block in result.content]
        return format_tool_result(content, result.structured_content, result.is_error)

    async def close(self) -> None:
        """Close the connection. Cancel it if it is still connecting, or does not close within `_CLOSE_TIMEOUT_S`."""
        self._close_requested.set()
        try:
            if self._connect_finished.is_set():
                await asyncio.wait([self._connection_task], timeout=_CLOSE_TIMEOUT_S)
        finally:
            self._connection_task.cancel()
        await asyncio.wait([self._connection_task], timeout=_CLOSE_TIMEOUT_S)

    async def _run_connection(self, connect: McpConnector, mode: str) -> None:
        try:
            async with Client(connect(), mode=mode, cache=None, validate_tool_results=False) as self._client:
                self._connect_finished.set()
                await self._close_requested.wait()
        except Exception as error:
            self._record_failure(error)
        finally:
            self._client = None
            self._connect_finished.set()

    def _record_failure(self, error: BaseException) -> EnvironmentFailure:
        """Store the first leaf exception of `error` in `failure`, and return the exception to raise for it."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        self.failure = error
        return EnvironmentFailure(f"the MCP server failed: {format_exception(error.__cause__ or error)}")


def _is_connection_lost(error: MCPError) -> bool:
    # A server that shuts down fails its running calls with this code and message. The code alone is not sufficient,
    # because many tools use it as a generic error code.
    shutting_down = (error.code, error.message) == (CONNECTION_CLOSED, "Connection closed")
    return shutting_down or isinstance(error, ConnectionClosedError | SessionNotFoundError)


class McpSessionPool:
    """Creates a session for each episode or, if `shared` is true, reuses one session until it fails."""

    def __init__(self, connect: McpConnector, shared: bool) -> None:
        self._connect = connect
        self._shared = shared
        # Over HTTP, only protocol revisions with a handshake have sessions, which let a server distinguish episodes.
        self._mode = "legacy"
        self._latest_session: McpSession | None = None
        self._open_sessions: set[McpSession] = set()
        self._user_counts: Counter[McpSession] = Counter()

    async def discover_tools(self) -> list[dict[str, Any]]:
        """Negotiate the protocol mode, and return the server's tools."""
        session = self.acquire()
        try:
            return await session.list_tools()
        except EnvironmentFailure:
            if self._mode == "auto" or getattr(session.failure, "code", None) != UNSUPPORTED_PROTOCOL_VERSION:
                raise
        finally:
            await self.release(session)
        self._mode = "auto"
        return await self.discover_tools()

    def acquire(self) -> McpSession:
        """Return a session for one episode. The caller must pass it to `release`."""
        if not self._shared or self._latest_session is None or self._latest_session.failure:
            self._latest_session = McpSession(self._connect, self._mode)
            self._open_sessions.add(self._latest_session)
        self._user_counts[self._latest_session] += 1
        return self._latest_session

    async def release(self, session: McpSession) -> None:
        """Release `session`. Its last user closes it, unless it is shared and has not failed."""
        self._user_counts[session] -= 1
        if self._user_counts[session] > 0:
            return
        del self._user_counts[session]
        if session.failure or not self._shared:
            try:
                await session.close()
            finally:
                self._open_sessions.discard(session)

    async def aclose(self) -> None:
        """Close all open sessions."""
        await asyncio.gather(*(session.close() for session in self._open_sessions))

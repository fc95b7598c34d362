"""Build an environment class from the tools of an MCP server."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any, Self

from pydantic import DirectoryPath, Field, model_validator

from ....errors import SetupError
from ..common import START_TIMEOUT_S, ExpandedString, HttpUrl, ServerOptions, build_tool_schemas

_DEFAULT_MAX_PROCESSES = 32


class McpOptions(ServerOptions):
    """The `options` table of the `mcp` adapter. `command` selects stdio, and `url` selects streamable HTTP."""

    command: list[str] | None = Field(None, min_length=1)
    env: dict[str, ExpandedString] = Field(default_factory=dict)
    cwd: DirectoryPath | None = None
    url: HttpUrl | None = None
    shared: bool = False

    @model_validator(mode="after")
    def _validate_transport(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("set either command or url")
        if self.url and (self.env or self.cwd):
            raise ValueError("env and cwd require command, and cannot be used with url")
        if self.command and self.headers:
            raise ValueError("headers requires url, and cannot be used with command")
        return self


@contextlib.asynccontextmanager
async def open_mcp(**raw_options: Any) -> AsyncIterator[type]:
    """List the tools of the server in `raw_options`, and yield an environment class that calls them."""
    options = McpOptions.parse(raw_options)
    try:  # Import lazily, because every service imports this module at startup.
        from .sessions import McpSession, McpSessionPool
        from .transports import create_http_connector, create_stdio_connector
    except ModuleNotFoundError as error:
        raise SetupError(f"MCP servers need {error.name}: install the `mcp` extra") from None

    if options.url:
        sessions = McpSessionPool(create_http_connector(options.url, options.headers), options.shared)
    else:
        sessions = McpSessionPool(
            create_stdio_connector(options.command or [], options.env, options.cwd), options.shared
        )
    async with contextlib.aclosing(sessions):
        try:
            server_tools = await asyncio.wait_for(sessions.discover_tools(), START_TIMEOUT_S)
        except TimeoutError:
            raise SetupError(f"the MCP server did not list its tools within {START_TIMEOUT_S} s") from None

        class McpEnvironment:
            """Forwards one episode's tool calls to an MCP session."""

            tools = build_tool_schemas(server_tools, options.tools)
            max_instances = _DEFAULT_MAX_PROCESSES if options.command and not options.shared else None
            _session: McpSession | None = None

            async def reset(self) -> None:
                self._session = sessions.acquire()
                await self._session.wait_until_connected()

            async def call_tool(self, name: str, arguments: dict[str, Any]) -> str:
                assert self._session
                return await self._session.call_tool(name, arguments)

            async def close(self) -> None:
                if self._session:
                    await sessions.release(self._session)

        yield McpEnvironment

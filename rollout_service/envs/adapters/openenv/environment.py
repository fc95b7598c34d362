"""Build an environment class from an OpenEnv server.

The `openenv` package requires an older `mcp` than the service does, so this adapter implements the protocol itself.
"""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
from pydantic import Field

from ....errors import SetupError
from ...protocol import EnvironmentFailure, Feedback
from ..common import (
    START_TIMEOUT_S,
    HttpUrl,
    ServerOptions,
    ToolError,
    build_tool_schemas,
    format_tool_result,
    format_value,
)
from .session import OpenEnvSession, make_connection_error

log = logging.getLogger(__name__)
_HIDDEN_FIELDS = ("metadata", "reward", "done")


class OpenEnvOptions(ServerOptions):
    """The `options` table of the `openenv` adapter."""

    url: HttpUrl
    observation: list[str] | None = Field(None, min_length=1)


@contextlib.asynccontextmanager
async def open_openenv(**raw_options: Any) -> AsyncIterator[type]:
    """Read the schemas of the server in `raw_options`, and yield an environment class that steps it."""
    options = OpenEnvOptions.parse(raw_options)
    url = options.url.rstrip("/")

    @functools.cache  # Log each distinct message once, not on every retry.
    def warn_at_capacity(message: str) -> None:
        log.warning("the OpenEnv server is full; keep max_instances within its capacity. Server message: %s", message)

    async with aiohttp.ClientSession(
        headers=options.headers, connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar()
    ) as http_client:
        create_session = functools.partial(OpenEnvSession, http_client, url, warn_at_capacity)
        try:
            async with asyncio.timeout(START_TIMEOUT_S):
                schemas = await _fetch_schemas(http_client, url)
                has_tools = _accepts_tool_calls(schemas["action"])
                server_tools = (
                    await _list_tools(create_session()) if has_tools else [_build_step_tool(schemas["action"])]
                )
        except TimeoutError:
            raise SetupError(f"the OpenEnv server was unresponsive or at capacity for {START_TIMEOUT_S} s") from None
        _validate_observation_fields(options.observation or [], schemas)

        class OpenEnvEnvironment:
            """Sends each tool call of one episode to the server as a step."""

            tools = build_tool_schemas(server_tools, options.tools)
            max_instances = 1  # The server's default. A server reports its capacity only when it is full.
            _session: OpenEnvSession | None = None
            _done = False

            _accepts_prompt = False  # The server gets only the task's args.

            async def reset(self, /, **args: Any) -> str:
                args = {name: value for name, value in args.items() if value is not None}
                self._session = create_session()
                result = await self._session.start("reset", args)
                return _format_observation(result["observation"], options.observation)

            async def call_tool(self, name: str, arguments: dict[str, Any]) -> Feedback:
                assert self._session
                action = {"type": "call_tool", "tool_name": name, "arguments": arguments} if has_tools else arguments
                step = await self._session.request("step", action)
                self._done = step["done"]
                observation = step["observation"]
                reward = step["reward"]
                if not (has_tools and "result" in observation):
                    return Feedback(_format_observation(observation, options.observation), reward)
                try:
                    return Feedback(_extract_tool_result(observation), reward)
                except ToolError as error:
                    if not reward:
                        raise
                    return Feedback(f"Error: ToolError: {error}", reward)  # Raising would lose the penalty.

            async def is_done(self) -> bool:
                if self._session and self._session.has_pending_request:
                    raise EnvironmentFailure("a step exceeded tool_timeout_s, and an OpenEnv server cannot stop it")
                return self._done

            async def get_reward(self) -> float:
                """Return 0, since steps carry the rewards. An episode without steps then counts in the baseline."""
                return 0.0

            async def close(self) -> None:
                if self._session:
                    await self._session.close()

        yield OpenEnvEnvironment


async def _fetch_schemas(http_client: aiohttp.ClientSession, url: str) -> dict[str, Any]:
    """Return the action and observation schemas of the server at `url`."""
    try:
        async with http_client.get(f"{url}/schema", raise_for_status=True) as response:
            schemas: dict[str, Any] = await response.json()
    except aiohttp.ClientError as error:
        raise make_connection_error(error) from error
    if not (isinstance(schemas, dict) and "action" in schemas):
        raise SetupError("options.url: GET /schema did not return an OpenEnv schema")
    return schemas


def _accepts_tool_calls(action: dict[str, Any]) -> bool:
    """Return whether the `action` schema is one of the two MCP actions, or the base class of all actions."""
    fields = action.get("properties", {})
    is_base = action.get("title") == "Action" and fields.keys() <= {"metadata"}
    return is_base or fields.get("type", {}).get("default") in ("call_tool", "list_tools")


async def _list_tools(session: OpenEnvSession) -> list[dict[str, Any]]:
    """Return the server's MCP tools, and close `session`."""
    try:
        listing = (await session.start("step", {"type": "list_tools"}))["observation"]
    except ToolError:  # A subclass of the call action rejects list_tools, but JSON-RPC still works.
        response = await session.request("mcp", {"jsonrpc": "2.0", "id": 1, "method": "tools/list"})
        if "error" in response:
            raise SetupError(f"the OpenEnv server did not list its tools: {response['error']['message']}") from None
        return [{"input_schema": tool.get("inputSchema")} | tool for tool in response["result"]["tools"]]
    finally:
        await session.close()
    return list(listing.get("tools", []))


def _build_step_tool(action: dict[str, Any]) -> dict[str, Any]:
    """Convert the `action` schema to a tool named `step`.

    The tool omits `metadata`, which every action inherits and which is for the trainer to set.
    """
    schema = {key: value for key, value in action.items() if key not in ("title", "description")}
    if "properties" in schema:
        schema["properties"] = {name: field for name, field in schema["properties"].items() if name != "metadata"}
    return {"name": "step", "description": action.get("description", "Take one action."), "input_schema": schema}


def _validate_observation_fields(requested_fields: list[str], schemas: dict[str, Any]) -> None:
    """Raise SetupError if one of `requested_fields` is in neither observation schema."""
    declared = (schemas.get(kind) or {} for kind in ("observation", "reset_observation"))
    known = {name for schema in declared for name in schema.get("properties", {})} - {"reward", "done"}
    unknown = [name for name in requested_fields if name not in known]
    if unknown:
        raise SetupError(f"options.observation: no field {', '.join(unknown)}. Fields: {', '.join(sorted(known))}")


def _format_observation(observation: dict[str, Any], requested_fields: list[str] | None) -> str:
    """Format `requested_fields` of `observation`: a single string field as plain text, and anything else as JSON."""
    names = requested_fields or [name for name in observation if name not in _HIDDEN_FIELDS]
    fields = {name: observation[name] for name in names if observation.get(name) is not None}
    match list(fields.values()):
        case []:
            return ""
        case [str(text)]:
            return text
    return format_value(fields)


def _extract_tool_result(observation: dict[str, Any]) -> str:
    """Return the text of the MCP tool result in `observation`. Raise ToolError if the call failed."""
    error = observation.get("error")
    if error:
        if error["error_type"] == "transport_error":
            raise EnvironmentFailure(f"the OpenEnv server cannot reach its tools: {error['message']}")
        raise ToolError(error["message"])
    result = observation["result"]
    match result:
        case {"content": list(content), "is_error": is_error}:
            return format_tool_result(content, result.get("structured_content"), is_error)
    return "" if result is None else format_value(result)

"""Options, tool schemas and tool result formatting that the MCP and OpenEnv adapters share."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

import msgspec
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from ...errors import SetupError
from ...task import format_validation_error

START_TIMEOUT_S = 120
MAX_MESSAGE_BYTES = 64 * 2**20


class ToolError(Exception):
    """The server reported that a tool call failed. The message is shown to the model."""


def _expand_variables(text: str) -> str:
    try:
        return re.sub(r"\$\{(\w+)\}", lambda match: os.environ[match[1]], text)
    except KeyError as error:
        raise ValueError(f"the environment variable {error} is not set") from None


def _validate_http_url(url: str) -> str:
    if not url.startswith(("http://", "https://")):
        raise ValueError("must start with http:// or https://")
    return url


ExpandedString = Annotated[str, AfterValidator(_expand_variables)]
"""`${NAME}` expands to the service's environment variable, which keeps secrets out of the config file."""
HttpUrl = Annotated[str, AfterValidator(_validate_http_url)]


class ServerOptions(BaseModel):
    """The options common to adapters that connect to a server."""

    model_config = ConfigDict(extra="forbid")

    headers: dict[str, ExpandedString] = {}
    tools: list[str] | None = Field(None, min_length=1)

    @classmethod
    def parse(cls, options: dict[str, Any]) -> Self:
        """Validate `options`. Raise SetupError if they are invalid."""
        try:
            return cls.model_validate(options)
        except ValidationError as error:
            raise SetupError(format_validation_error(error, "options")) from None


def build_tool_schemas(tools: list[dict[str, Any]], allowed: list[str] | None) -> list[dict[str, Any]]:
    """Convert MCP `tools` to OpenAI function schemas, keeping only those in `allowed` unless it is None."""
    names = [tool["name"] for tool in tools]
    if not names:
        raise SetupError("the server lists no tools")
    unknown = [name for name in allowed or [] if name not in names]
    if unknown:
        raise SetupError(f"options.tools: the server has no {', '.join(unknown)}. Its tools are: {', '.join(names)}")
    return [
        {
            "type": "function",
            "function": {
                "name": tool["name"],
                "description": tool.get("description") or "",
                "parameters": {"type": "object", "properties": {}} | tool["input_schema"],
            },
        }
        for tool in tools
        if allowed is None or tool["name"] in allowed
    ]


def format_value(value: Any) -> str:
    """Return `value` unchanged if it is a string, and otherwise as single-line JSON."""
    return value if isinstance(value, str) else msgspec.json.format(msgspec.json.encode(value), indent=0).decode()


def format_tool_result(content: list[dict[str, Any]], structured: Any, is_error: bool) -> str:
    """Return the `content` blocks and `structured` content of an MCP result as text.

    Raises:
        ToolError: With that text, if `is_error` is true.
    """
    parts = [_format_content_block(block) for block in content]
    # Servers usually repeat structured content in a text block.
    if structured is not None and not any(block["type"] == "text" for block in content):
        parts.append(format_value(structured))
    if is_error:
        raise ToolError("\n".join(parts))
    return "\n".join(parts)


def _format_content_block(block: Mapping[str, Any]) -> str:
    """Return the text of `block`, or a placeholder if it has none."""
    body = block.get("resource", block)
    text = body.get("text")
    if isinstance(text, str):
        return text
    details = ", ".join(body[key] for key in ("uri", "mimeType") if body.get(key))
    return f"[{block['type']} not shown: {details}]"

"""The request and response types that every API format converts to and from, and helpers that the formats share."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar

import msgspec

from rollout_client.types import Message

from ...chat.template import ToolSchema
from ...episode import TurnOptions
from ...errors import ApiError

T = TypeVar("T")
JsonObject = dict[str, Any]
CONSTRAINED_DECODING_REASON = "is not supported, since constrained tokens would not be samples of the policy"


@dataclass(frozen=True)
class AgentRequest:
    """An agent's request, converted to the service's message format."""

    messages: list[Message]
    tools: list[ToolSchema]
    turn_options: TurnOptions
    model: str
    stream: bool
    include_reasoning: bool = True
    include_usage: bool = True


@dataclass(frozen=True)
class AgentResponse:
    """The result of one turn, independent of the API format."""

    id: str
    created: int
    """A Unix timestamp in seconds."""
    message: Message
    finish_reason: Literal["end_of_turn", "tool_calls", "stop_string", "max_turn_tokens", "max_context"]
    stop_string: str | None
    prompt_tokens: int
    completion_tokens: int


class ApiFormat(Protocol):
    """Converts between one provider's HTTP bodies and the service's types."""

    def parse_request(self, body: bytes) -> AgentRequest:
        """Parse the HTTP `body`. Raise ApiError if it is invalid or asks for an unsupported feature."""

    def format_response(self, request: AgentRequest, response: AgentResponse) -> JsonObject:
        """Return the body of a non-streaming response."""

    def format_stream_events(self, request: AgentRequest, response: AgentResponse) -> Iterator[bytes]:
        """Yield the same response as server-sent events."""

    def format_error(self, error: ApiError) -> JsonObject:
        """Return the body of an error response."""


class ContentPart(msgspec.Struct):
    """One item of a `content` list."""

    type: str
    text: str = ""


def make_invalid_request_error(reason: str, field: str | None = None) -> ApiError:
    """Return an HTTP 400 error. Its message starts with the request `field` that caused it, if there is one."""
    return ApiError(400, "invalid_request", f"{field}: {reason}" if field else reason, field)


def decode_body(body: bytes, body_type: type[T]) -> T:
    """Decode the JSON `body` as `body_type`. Raise ApiError if it is invalid."""
    try:
        return msgspec.json.decode(body, type=body_type)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise make_invalid_request_error(f"the request body is invalid: {error}") from None


def join_text_parts(content: str | list[ContentPart] | None) -> str:
    """Return `content` as one string. Raise ApiError if it has a part that is not text."""
    if not isinstance(content, list):
        return content or ""
    for part in content:
        if part.type != "text":
            raise make_invalid_request_error(f"only text content is supported, got {part.type!r:.40}", "messages")
    return "\n".join(part.text for part in content)


def make_tool_schema(name: str, description: str | None, parameters: JsonObject | None) -> ToolSchema:
    """Return a schema with exactly the fields of an environment's tool, so that all formats yield the same prompt."""
    parameters = parameters or {"type": "object", "properties": {}}
    if not name or not isinstance(parameters.get("properties", {}), dict):
        raise make_invalid_request_error(
            f"the tool {name!r:.80} must have a non-empty name and a schema whose properties are an object", "tools"
        )
    return {"type": "function", "function": {"name": name, "description": description or "", "parameters": parameters}}


def make_tool_call(call_id: str, name: str, arguments: str) -> JsonObject:
    """Return a tool call in the OpenAI format. `arguments` is a JSON string."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def encode_sse_event(data: JsonObject, event_name: str | None = None) -> bytes:
    """Encode `data` as one server-sent event."""
    header = f"event: {event_name}\n".encode() if event_name else b""
    return header + b"data: " + msgspec.json.encode(data) + b"\n\n"

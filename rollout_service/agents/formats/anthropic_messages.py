"""The Anthropic Messages format. Request fields not declared here, such as `cache_control`, are ignored."""

from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from rollout_client.messages import decode_arguments
from rollout_client.types import Message

from ...chat.template import make_assistant_message, make_user_message
from ...episode import TurnOptions
from ...errors import ApiError
from .base import (
    CONSTRAINED_DECODING_REASON,
    AgentRequest,
    AgentResponse,
    ContentPart,
    JsonObject,
    decode_body,
    encode_sse_event,
    join_text_parts,
    make_invalid_request_error,
    make_tool_call,
    make_tool_schema,
)

_STOP_REASONS = {
    "end_of_turn": "end_turn",
    "tool_calls": "tool_use",
    "stop_string": "stop_sequence",
    "max_turn_tokens": "max_tokens",
    "max_context": "model_context_window_exceeded",
}
_ERROR_TYPES_BY_STATUS = {401: "authentication_error", 404: "not_found_error"}
_THINKING_SIGNATURE = "unsigned"


class _AnthropicContentBlock(ContentPart):
    """A block of the type `text`, `thinking`, `tool_use` or `tool_result`."""

    thinking: str = ""
    id: str = ""
    name: str = ""
    input: JsonObject = msgspec.field(default_factory=dict)
    tool_use_id: str = ""
    content: str | list[ContentPart] | None = None


class _AnthropicMessage(Struct):
    """An item of the request's `messages`."""

    role: Literal["system", "user", "assistant"]
    content: str | list[_AnthropicContentBlock]


class _AnthropicTool(Struct):
    """An item of the request's `tools`."""

    name: str
    input_schema: JsonObject
    description: str | None = None


class _AnthropicRequest(Struct):
    """The body of POST /v1/messages."""

    messages: Annotated[list[_AnthropicMessage], Meta(min_length=1)]
    model: str = ""
    system: str | list[ContentPart] | None = None
    tools: list[_AnthropicTool] | None = None
    tool_choice: JsonObject | None = None
    output_config: JsonObject | None = None
    thinking: JsonObject | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    stop_sequences: list[str] | None = None
    stream: bool | None = None


def parse_request(body: bytes) -> AgentRequest:
    """Parse the HTTP `body`. Raise ApiError if it is invalid or asks for an unsupported feature."""
    request = decode_body(body, _AnthropicRequest)
    tool_choice = (request.tool_choice or {}).get("type", "auto")
    if tool_choice not in ("auto", "none"):
        raise make_invalid_request_error(
            f'a forced tool call {CONSTRAINED_DECODING_REASON}; use "auto" or "none"', "tool_choice"
        )
    if (request.output_config or {}).get("format"):
        raise make_invalid_request_error(
            f"structured output {CONSTRAINED_DECODING_REASON}; describe the format in the prompt",
            "output_config.format",
        )
    if request.messages[-1].role == "assistant":
        raise make_invalid_request_error("assistant prefill is not supported; end with a user message", "messages")

    messages = [{"role": "system", "content": join_text_parts(request.system)}] if request.system else []
    for message in request.messages:
        messages += _convert_message(message)
    return AgentRequest(
        messages=messages,
        tools=[make_tool_schema(tool.name, tool.description, tool.input_schema) for tool in request.tools or ()],
        turn_options=TurnOptions(request.max_tokens, tuple(request.stop_sequences or ()), tool_choice != "none"),
        model=request.model,
        stream=bool(request.stream),
        # An agent that did not enable thinking may assume that the first block is the text.
        include_reasoning=(request.thinking or {}).get("type", "disabled") != "disabled",
    )


def format_response(request: AgentRequest, response: AgentResponse) -> JsonObject:
    """Return a `message` object."""
    message = response.message
    blocks: list[JsonObject] = []
    if request.include_reasoning and "reasoning_content" in message:
        blocks.append({"type": "thinking", "thinking": message["reasoning_content"], "signature": _THINKING_SIGNATURE})
    if message["content"] or "tool_calls" not in message:
        blocks.append({"type": "text", "text": message["content"]})
    for call in message.get("tool_calls", ()):
        name = call["function"]["name"]
        blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": decode_arguments(call)})
    return {
        "id": f"msg_{response.id}",
        "type": "message",
        "role": "assistant",
        "model": request.model,
        "content": blocks,
        "stop_reason": _STOP_REASONS[response.finish_reason],
        "stop_sequence": response.stop_string,
        "usage": {"input_tokens": response.prompt_tokens, "output_tokens": response.completion_tokens},
    }


def format_stream_events(request: AgentRequest, response: AgentResponse) -> Iterator[bytes]:
    """Yield the events from which an SDK rebuilds the message of `format_response`."""
    message = format_response(request, response)
    stop_fields = {name: message[name] for name in ("stop_reason", "stop_sequence")}
    initial_fields: JsonObject = {"content": [], "usage": message["usage"] | {"output_tokens": 0}}
    yield _encode_event("message_start", message=message | dict.fromkeys(stop_fields) | initial_fields)
    for index, block in enumerate(message["content"]):
        initial_block, deltas = _split_block_into_deltas(block)
        yield _encode_event("content_block_start", index=index, content_block=initial_block)
        for delta in deltas:
            yield _encode_event("content_block_delta", index=index, delta=delta)
        yield _encode_event("content_block_stop", index=index)
    yield _encode_event("message_delta", delta=stop_fields, usage=message["usage"])
    yield _encode_event("message_stop")


def format_error(error: ApiError) -> JsonObject:
    """Return the body of an Anthropic error response."""
    error_type = _ERROR_TYPES_BY_STATUS.get(error.status, "invalid_request_error")
    # Agents detect a context overflow by this prefix.
    message = f"prompt is too long: {error}" if error.code == "context_length_exceeded" else str(error)
    return {"type": "error", "error": {"type": error_type, "message": message, "details": {"error_code": error.code}}}


def _convert_message(source: _AnthropicMessage) -> list[Message]:
    """Convert one message. A user message yields one tool message per `tool_result` block, followed by its text."""
    if isinstance(source.content, str):
        return [{"role": source.role, "content": source.content}]
    if source.role == "system":
        return [{"role": "system", "content": join_text_parts([*source.content])}]
    if source.role == "user":
        return _convert_user_blocks(source.content)
    return [_convert_assistant_blocks(source.content)]


def _convert_user_blocks(blocks: list[_AnthropicContentBlock]) -> list[Message]:
    messages = [
        {"role": "tool", "tool_call_id": block.tool_use_id, "content": join_text_parts(block.content)}
        for block in blocks
        if block.type == "tool_result"
    ]
    other_blocks: list[ContentPart] = [block for block in blocks if block.type != "tool_result"]
    if other_blocks or not messages:
        messages.append(make_user_message(join_text_parts(other_blocks)))
    return messages


def _convert_assistant_blocks(blocks: list[_AnthropicContentBlock]) -> Message:
    text = join_text_parts(
        [block for block in blocks if block.type not in ("thinking", "redacted_thinking", "tool_use")]
    )
    reasoning = "\n".join(block.thinking for block in blocks if block.type == "thinking")
    message = make_assistant_message(text, reasoning)
    calls = [
        make_tool_call(block.id, block.name, msgspec.json.encode(block.input).decode())
        for block in blocks
        if block.type == "tool_use"
    ]
    if calls:
        message["tool_calls"] = calls
    return message


def _split_block_into_deltas(block: JsonObject) -> tuple[JsonObject, list[JsonObject]]:
    """Return `block` with empty content, as a stream starts it, and the deltas that complete it."""
    if block["type"] == "text":
        return block | {"text": ""}, [{"type": "text_delta", "text": block["text"]}]
    if block["type"] == "tool_use":
        arguments = msgspec.json.encode(block["input"]).decode()
        return block | {"input": {}}, [{"type": "input_json_delta", "partial_json": arguments}]
    deltas = [
        {"type": "thinking_delta", "thinking": block["thinking"]},
        {"type": "signature_delta", "signature": _THINKING_SIGNATURE},
    ]
    return block | {"thinking": "", "signature": ""}, deltas


def _encode_event(event_type: str, **fields: object) -> bytes:
    return encode_sse_event({"type": event_type} | fields, event_type)

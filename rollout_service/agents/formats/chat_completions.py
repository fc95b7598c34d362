"""The OpenAI Chat Completions format. Request fields not declared here, such as `temperature`, are ignored."""

from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta, Struct

from rollout_client.types import Message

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

_PositiveInt = Annotated[int, Meta(ge=1)]
_FINISH_REASONS = {
    "end_of_turn": "stop",
    "tool_calls": "tool_calls",
    "stop_string": "stop",
    "max_turn_tokens": "length",
    "max_context": "length",
}


class _OpenAiFunctionCall(Struct):
    """The `function` of a tool call."""

    name: str
    arguments: str = ""


class _OpenAiToolCall(Struct):
    """An item of a message's `tool_calls`."""

    id: str
    function: _OpenAiFunctionCall


class _OpenAiMessage(Struct):
    """An item of the request's `messages`."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_OpenAiToolCall] | None = None
    tool_call_id: str | None = None


class _OpenAiFunctionDefinition(Struct):
    """The `function` of a tool."""

    name: str
    description: str | None = None
    parameters: JsonObject | None = None


class _OpenAiTool(Struct):
    """An item of the request's `tools`."""

    function: _OpenAiFunctionDefinition


class _OpenAiRequest(Struct):
    """The body of POST /v1/chat/completions."""

    messages: Annotated[list[_OpenAiMessage], Meta(min_length=1)]
    model: str = ""
    tools: list[_OpenAiTool] | None = None
    tool_choice: str | JsonObject | None = None
    functions: list[JsonObject] | None = None
    response_format: JsonObject | None = None
    n: int | None = None
    max_tokens: _PositiveInt | None = None
    max_completion_tokens: _PositiveInt | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: JsonObject | None = None


def parse_request(body: bytes) -> AgentRequest:
    """Parse the HTTP `body`. Raise ApiError if it is invalid or asks for an unsupported feature."""
    request = decode_body(body, _OpenAiRequest)
    _reject_unsupported_fields(request)
    max_tokens = request.max_completion_tokens or request.max_tokens
    stop_strings = [request.stop] if isinstance(request.stop, str) else request.stop or []
    functions = [tool.function for tool in request.tools or ()]
    return AgentRequest(
        messages=[_convert_message(message) for message in request.messages],
        tools=[make_tool_schema(function.name, function.description, function.parameters) for function in functions],
        turn_options=TurnOptions(max_tokens, tuple(stop_strings), request.tool_choice != "none"),
        model=request.model,
        stream=bool(request.stream),
        include_usage=bool((request.stream_options or {}).get("include_usage")),
    )


def format_response(request: AgentRequest, response: AgentResponse) -> JsonObject:
    """Return a `chat.completion` object."""
    choice = {
        "index": 0,
        "message": _format_message(response.message),
        "logprobs": None,
        "finish_reason": _FINISH_REASONS[response.finish_reason],
    }
    metadata = _format_metadata(request, response, "chat.completion")
    return metadata | {"choices": [choice], "usage": _format_usage(response)}


def format_stream_events(request: AgentRequest, response: AgentResponse) -> Iterator[bytes]:
    """Yield one `chat.completion.chunk` each for the role, reasoning, content, tool calls, finish reason and usage."""
    metadata = _format_metadata(request, response, "chat.completion.chunk")
    message = _format_message(response.message)
    deltas: list[JsonObject] = [{"role": "assistant"}]
    for field in ("reasoning_content", "content"):
        if message.get(field) is not None:
            deltas.append({field: message[field]})
    for index, call in enumerate(message.get("tool_calls", ())):
        deltas.append({"tool_calls": [{"index": index} | call]})
    for delta in (*deltas, {}):
        finish_reason = None if delta else _FINISH_REASONS[response.finish_reason]
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        yield encode_sse_event(metadata | {"choices": [choice]})
    if request.include_usage:
        yield encode_sse_event(metadata | {"choices": [], "usage": _format_usage(response)})
    yield b"data: [DONE]\n\n"


def format_error(error: ApiError) -> JsonObject:
    """Return the body of an OpenAI error response."""
    return {"error": {"message": str(error), "type": "invalid_request_error", "param": None, "code": error.code}}


def _reject_unsupported_fields(request: _OpenAiRequest) -> None:
    if request.n not in (None, 1):
        raise make_invalid_request_error(f"only 1 is supported, got {request.n}; send one request per completion", "n")
    if request.functions:
        raise make_invalid_request_error("this field is not supported; use tools", "functions")
    if request.tool_choice not in (None, "auto", "none"):
        raise make_invalid_request_error(
            f'a forced tool call {CONSTRAINED_DECODING_REASON}; use "auto" or "none"', "tool_choice"
        )
    if (request.response_format or {}).get("type", "text") != "text":
        raise make_invalid_request_error(
            f"structured output {CONSTRAINED_DECODING_REASON}; describe the format in the prompt", "response_format"
        )


def _convert_message(source: _OpenAiMessage) -> Message:
    role = "system" if source.role == "developer" else source.role
    message: Message = {"role": role, "content": join_text_parts(source.content)}
    if source.name:
        message["name"] = source.name
    if role == "tool" and source.tool_call_id:
        message["tool_call_id"] = source.tool_call_id
    if role == "assistant":
        reasoning = source.reasoning_content or source.reasoning
        if reasoning:
            message["reasoning_content"] = reasoning
        if source.tool_calls:
            message["tool_calls"] = [
                make_tool_call(call.id, call.function.name, call.function.arguments or "{}")
                for call in source.tool_calls
            ]
    return message


def _format_metadata(request: AgentRequest, response: AgentResponse, object_type: str) -> JsonObject:
    return {"id": f"chatcmpl-{response.id}", "object": object_type, "created": response.created, "model": request.model}


def _format_message(message: Message) -> Message:
    """Return `message`, with `content=None` if it has tool calls and no text, as the OpenAI API does."""
    if "tool_calls" in message and not message["content"]:
        return message | {"content": None}
    return message


def _format_usage(response: AgentResponse) -> JsonObject:
    return {
        "prompt_tokens": response.prompt_tokens,
        "completion_tokens": response.completion_tokens,
        "total_tokens": response.prompt_tokens + response.completion_tokens,
    }

"""Parses the responses of a chat API. Servers differ, so most fields are optional."""

import contextlib
import math
import re
import time
from collections.abc import Callable, Mapping
from email.utils import parsedate_to_datetime
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from rollout_client.types import Message

from ...chat import ParsedCompletion, ParsedToolCall
from ...chat.parsing import check_arguments, make_malformed_call

CONTEXT_OVERFLOW_PATTERN = re.compile(r"context[ _](length|window|size)|prompt is too long|maximum model length", re.I)
_FAILED_FINISH_REASONS = ("abort", "error", "insufficient_system_resource")


class _ResponseFunction(Struct):
    """The function of a tool call. Its arguments are a JSON string or an object."""

    name: str
    arguments: str | dict[str, Any] | None = None


class _ResponseToolCall(Struct):
    """An item of `tool_calls`."""

    function: _ResponseFunction
    id: str | None = None


class _ResponseTextPart(Struct):
    """An item of `content`, if that is a list."""

    text: str = ""


class _ResponseMessage(Struct):
    """The fields of an assistant message that the service reads."""

    content: str | list[_ResponseTextPart] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ResponseToolCall] | None = None


class _ResponseChoice(Struct):
    """An item of `choices`."""

    message: Message
    finish_reason: str | None = None


class _ResponseUsage(Struct):
    """The token counts of a request."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _ResponseBody(Struct):
    """The body of a successful response."""

    choices: Annotated[list[_ResponseChoice], Meta(min_length=1)]
    usage: _ResponseUsage | None = None


class ChatCompletion:
    """A parsed response. `message` is the assistant message as the API sent it, and `completion` is its parsed form."""

    def __init__(self, content: bytes) -> None:
        """Parse the response body `content`. Raise ValueError if it is malformed or the generation failed."""
        body = msgspec.json.decode(content, type=_ResponseBody)
        self.message = body.choices[0].message
        self.finish_reason = body.choices[0].finish_reason
        if self.finish_reason in _FAILED_FINISH_REASONS:
            raise ValueError(f"finish_reason is {self.finish_reason!r}")
        usage = body.usage or _ResponseUsage()
        message = msgspec.convert(self.message, _ResponseMessage)
        self.prompt_tokens = usage.prompt_tokens or 0
        self.sampled_tokens = usage.completion_tokens or 0
        text = "".join(part.text for part in message.content) if isinstance(message.content, list) else message.content
        text = text or message.refusal or ""
        calls = [] if self.finish_reason == "length" else [_parse_tool_call(call) for call in message.tool_calls or ()]
        reasoning = message.reasoning_content or message.reasoning
        self.completion = ParsedCompletion(text, reasoning, calls, sampled_text=text)


def _parse_tool_call(api_call: _ResponseToolCall) -> ParsedToolCall:
    """Decode the arguments of `api_call`. The call is marked as malformed if they are not a JSON object."""
    name = api_call.function.name
    arguments = api_call.function.arguments or {}
    try:
        call = ParsedToolCall(
            name, msgspec.json.decode(arguments, type=dict) if isinstance(arguments, str) else arguments
        )
        check_arguments(call.arguments)
    except (ValueError, RecursionError) as error:
        call = make_malformed_call(f"{name}({arguments})", error)
    call.id = api_call.id or ""
    return call


def parse_retry_after_s(headers: Mapping[str, str]) -> float | None:
    """Return the delay from OpenAI's `retry-after-ms`, or else from `retry-after` (seconds or a date), if valid."""
    retry_after = headers.get("retry-after", "")
    parsers: tuple[Callable[[], float], ...] = (
        lambda: float(headers.get("retry-after-ms", "")) / 1000,
        lambda: float(retry_after),
        lambda: parsedate_to_datetime(retry_after).timestamp() - time.time(),
    )
    for parse in parsers:
        with contextlib.suppress(ValueError, OverflowError):
            delay_s = parse()
            if 0 < delay_s < math.inf:
                return delay_s
    return None

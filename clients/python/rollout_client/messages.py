"""Helpers for chat messages in the OpenAI format, where the arguments of a tool call are a JSON string."""

from typing import Any

import msgspec

from .types import Message


def decode_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of `call`, an item of a message's `tool_calls`, as a new dict.

    The service only stores arguments that are a JSON object. Raises `msgspec.DecodeError` if they are not valid JSON.
    """
    arguments: dict[str, Any] = msgspec.json.decode(call["function"]["arguments"])
    return arguments


def decode_tool_calls(message: Message) -> Message:
    """Return a shallow copy of `message` in which the arguments of each tool call are a dict.

    Chat templates and TRL expect this form: a template would quote a JSON string a second time. If `message` has no
    tool calls, it is returned itself.
    """
    calls = message.get("tool_calls")
    if not calls:
        return message
    decoded_calls = [call | {"function": call["function"] | {"arguments": decode_arguments(call)}} for call in calls]
    return message | {"tool_calls": decoded_calls}

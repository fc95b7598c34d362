"""Normalizes an agent's messages, so that they compare equal after an SDK has stored and resent them."""

from typing import Any, NamedTuple, Self

import msgspec

from rollout_client.messages import decode_arguments
from rollout_client.types import Message

from .formats.base import make_invalid_request_error


class NormalizedHistory(NamedTuple):
    """A conversation as the agent sees it. Each list has one item per message."""

    message_keys: list[tuple[object, ...]]
    """The role and the other normalized fields of each message, except its reasoning."""
    reasoning: list[str]

    @classmethod
    def from_messages(cls, messages: list[Message]) -> Self:
        """Normalize `messages`. Raise ApiError if the arguments of a tool call are not a JSON object."""
        return cls(
            [_make_message_key(message) for message in messages],
            [message.get("reasoning_content", "").strip() for message in messages],
        )

    def with_message(self, message: Message) -> "NormalizedHistory":
        """Return a copy of this history with `message` appended."""
        appended = NormalizedHistory.from_messages([message])
        return NormalizedHistory(self.message_keys + appended.message_keys, self.reasoning + appended.reasoning)

    def is_continued_by(self, other: "NormalizedHistory") -> bool:
        """Return whether `other` is this history plus one or more new messages, none of them an assistant message.

        `other` may omit reasoning, but must not change it.
        """
        prefix_length = len(self.message_keys)
        new_keys = other.message_keys[prefix_length:]
        return (
            bool(new_keys)
            and all(role != "assistant" for role, *_ in new_keys)
            and other.message_keys[:prefix_length] == self.message_keys
            and all(resent in ("", served) for served, resent in zip(self.reasoning, other.reasoning, strict=False))
        )


def _make_message_key(message: Message) -> tuple[object, ...]:
    if message["role"] != "assistant":
        return message["role"], message["content"], message.get("name"), message.get("tool_call_id")
    calls = [
        (call["id"], call["function"]["name"], _normalize_arguments(call)) for call in message.get("tool_calls", ())
    ]
    return "assistant", message["content"].strip(), calls


def _normalize_arguments(call: dict[str, Any]) -> bytes:
    """Return the arguments of `call` as canonical JSON. Raise ApiError if they are not a JSON object."""
    try:
        arguments: object = decode_arguments(call)
        if isinstance(arguments, dict):
            return msgspec.json.encode(_convert_integral_floats(arguments), order="sorted")
    except (msgspec.DecodeError, RecursionError):
        pass
    name = call["function"]["name"]
    raise make_invalid_request_error(f"the arguments of the tool call {name!r:.80} are not a JSON object", "messages")


def _convert_integral_floats(value: Any) -> Any:
    """Replace each integral float in the JSON `value` with an int, since JavaScript serializes 1.0 as 1."""
    if isinstance(value, dict):
        return {key: _convert_integral_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_convert_integral_floats(item) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value

"""Converts the values that an environment returns into text and chat messages."""

import dataclasses
import json
import re
from typing import Any

import msgspec
import numpy as np
from pydantic import BaseModel, TypeAdapter, ValidationError

from rollout_client.types import Message

from ..errors import EpisodeError, replace_surrogates
from ..task import ChatMessage, format_validation_error

_IMAGE_SIGNATURE = re.compile(rb"\x89PNG\r\n|\xff\xd8\xff|GIF8[79]a|RIFF.{4}WEBP", re.DOTALL)
_IMAGE_BLOCK_TYPES = ("image", "image_url", "input_image")
_IMAGE_DATA_KEYS = frozenset({"data", "source", "image", "image_url"})
_MESSAGE_LIST_ADAPTER = TypeAdapter(list[ChatMessage])


def convert_to_text(value: Any) -> str | None:
    """Return the text that the model sees for a tool's return value. Structured values become JSON."""
    if value is None:
        return None
    if isinstance(value, list) and value and all(map(_is_text_block, value)):
        return replace_surrogates("\n".join(block["text"] for block in value))
    _reject_image(value)
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="replace")
    if isinstance(value, dict | list | tuple | BaseModel) or dataclasses.is_dataclass(type(value)):
        return replace_surrogates(json.dumps(_convert_to_json_data(value), ensure_ascii=False))
    return replace_surrogates(str(value))


def validate_messages(value: Any, source: str) -> list[Message]:
    """Return `value` as a list of chat messages, or raise an `EpisodeError` that names `source`."""
    try:
        return [message.to_dict() for message in _MESSAGE_LIST_ADAPTER.validate_python(value)]
    except ValidationError as error:
        message = f"expected text or a list of chat messages: {format_validation_error(error, source)}"
        raise EpisodeError("environment", message) from None


def insert_preamble(prompt: list[Message], preamble: list[Message]) -> list[Message]:
    """Return `prompt` with `preamble` after its system message. Two system messages are merged into one."""
    if not (prompt and prompt[0]["role"] == "system"):
        return preamble + prompt
    if preamble[0]["role"] != "system":
        return [prompt[0], *preamble, *prompt[1:]]
    return [_append_text(prompt[0], preamble[0]["content"]), *preamble[1:], *prompt[1:]]


def append_observation(prompt: list[Message], text: str) -> list[Message]:
    """Return `prompt` with `text` appended to its final user message, or as a new user message."""
    if not text:
        return prompt
    if prompt and prompt[-1]["role"] == "user":
        return [*prompt[:-1], _append_text(prompt[-1], text)]
    return [*prompt, {"role": "user", "content": text}]


def _append_text(message: Message, text: str) -> Message:
    """Append `text` to a copy of `message`, after a blank line unless whitespace already separates them."""
    content = message["content"]
    separator = "\n\n" if content[-1:].strip() and text[:1].strip() else ""
    return message | {"content": content + separator + text}


def _is_text_block(item: Any) -> bool:
    return (
        isinstance(item, dict)
        and item.keys() == {"type", "text"}  # A dict with more keys is data, which must not be dropped.
        and item["type"] == "text"
        and isinstance(item["text"], str)
    )


def _reject_image(value: Any) -> None:
    """Raise `EpisodeError` if `value` is an encoded image, an image block or a PIL image."""
    if isinstance(value, bytes | bytearray):
        is_image = bool(_IMAGE_SIGNATURE.match(value))
    elif isinstance(value, dict):
        block_type = value.get("type")
        is_image = isinstance(block_type, str) and block_type in _IMAGE_BLOCK_TYPES
        is_image = is_image and not _IMAGE_DATA_KEYS.isdisjoint(value)
    else:
        is_image = hasattr(type(value), "getpixel")
    if is_image:
        message = f"the environment returned an image ({type(value).__name__}), but only text is supported"
        raise EpisodeError("environment", message)


def _convert_to_json_data(value: Any) -> Any:
    """Return `value` in JSON's types. Bytes become text, and numpy values become numbers, booleans and lists."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    elif isinstance(value, BaseModel):
        value = value.model_dump()
    elif dataclasses.is_dataclass(type(value)):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    _reject_image(value)
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="replace")
    if isinstance(value, dict):
        return {_convert_to_json_key(key): _convert_to_json_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_convert_to_json_data(item) for item in value]
    return msgspec.to_builtins(value, enc_hook=str)


def _convert_to_json_key(key: Any) -> Any:
    converted = _convert_to_json_data(key)
    return str(key) if isinstance(converted, list | dict) else converted

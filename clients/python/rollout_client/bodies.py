"""Encodes request bodies. A value that JSON cannot represent is an error that names its path; it is never coerced."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

TaskInput = str | Mapping[str, Any]
"""A task as the HTTP API describes it, or only its prompt."""


def validate_list(items: object, name: str) -> None:
    """Raise `TypeError` if `items`, the argument called `name`, is a single string or mapping."""
    if isinstance(items, str | Mapping):
        raise TypeError(f"{name} must be a list, not a {type(items).__name__}; wrap a single item in a list")


def make_task_dict(task: TaskInput) -> dict[str, Any]:
    """Return `task` as a new dict. A string becomes its prompt."""
    return {"prompt": task} if isinstance(task, str) else dict(task)


def make_task_dicts(tasks: Iterable[TaskInput]) -> list[dict[str, Any]]:
    """Return each of `tasks` as a new dict."""
    validate_list(tasks, "tasks")
    return [make_task_dict(task) for task in tasks]


def encode_json_body(body: object) -> bytes:
    """Encode `body` as JSON, converting numpy values. Raises `ValueError` or `TypeError` for what is not JSON."""
    builtin_body = msgspec.to_builtins(body, enc_hook=_convert_numpy_value)
    validate_json_value(builtin_body, "")
    return msgspec.json.encode(builtin_body)


def validate_json_value(value: object, path: str) -> None:
    """Raise `ValueError` if `value` contains NaN, an infinity or a lone surrogate. `path` names it in the message."""
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{path} is {value}, which JSON cannot represent; use None or a string")
    if isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"{path} has the lone surrogate {value[error.start]!a} at character {error.start}, "
                "which UTF-8 cannot encode; check how the text was decoded"
            ) from None
    elif isinstance(value, dict):
        for key, item in value.items():
            validate_json_value(key, f"a key of {path}")
            validate_json_value(item, f"{path}.{key}" if path else key)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            validate_json_value(item, f"{path}[{index}]")


def _convert_numpy_value(value: Any) -> Any:
    """Convert a numpy array or scalar, which dataset rows often contain, to builtin types."""
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a task contains a {type(value).__name__}, which is not JSON serializable")

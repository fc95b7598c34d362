"""Reads JSON Lines and JSON. One reader handles both, because .json files often contain JSON Lines."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from ....errors import SetupError
from .row import TaskFileOptions, TaskRow

_NON_WHITESPACE = re.compile(r"\S")


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON; write null or a string")


JSON_DECODER = json.JSONDecoder(parse_constant=_reject_constant)


def read_json_rows(path: Path, text: str, options: TaskFileOptions) -> Iterator[TaskRow]:
    """Yield a row for each JSON value in `text`, or for each item if its only value is a list of rows."""
    line_number = 1
    start = 0
    end = 0
    while match := _NON_WHITESPACE.search(text, end):
        is_first_value = end == 0
        line_number += text.count("\n", start, match.start())
        start = match.start()
        try:
            value, end = JSON_DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise SetupError(
                f"{path}, line {line_number}: the value that starts here is not valid JSON: {error}"
            ) from None
        is_only_value = is_first_value and not _NON_WHITESPACE.search(text, end)
        items = _get_row_list(value, options) if is_only_value else None
        if items is not None:
            yield from (
                _make_row(f"{path}, item {item_number}", item, options) for item_number, item in enumerate(items, 1)
            )
        else:
            yield _make_row(f"{path}, line {line_number}", value, options)


def _get_row_list(document: Any, options: TaskFileOptions) -> list[Any] | None:
    """Return the rows of a `document` that is a list or a `{"tasks": [...]}` request body, or else None."""
    if isinstance(document, dict) and options.prompt_column not in document:
        document = document.get("tasks")
    return document if isinstance(document, list) else None


def _make_row(location: str, value: Any, options: TaskFileOptions) -> TaskRow:
    if isinstance(value, str):
        return TaskRow(location, {options.prompt_column: value})
    if not isinstance(value, dict):
        raise SetupError(
            f'{location}: {json.dumps(value):.60} is not a row; write an object such as {{"prompt": "..."}}'
        )
    return TaskRow(location, value)

"""Converts CSV and TSV cells to typed values. A number that does not round-trip, such as 007, remains text."""

import logging
import re
from collections.abc import Iterator
from typing import Any

from ....errors import SetupError
from .json_rows import JSON_DECODER
from .row import TaskFileOptions, TaskRow

log = logging.getLogger(__name__)
_MESSAGE_LIST_START = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")
_NUMBER = re.compile(r"-?\d{1,18}(\.\d+)?")


def convert_cells(records: list[tuple[str, dict[str, str]]], options: TaskFileOptions) -> Iterator[TaskRow]:
    """Yield a typed row for each (location, cells) pair in `records`.

    A data column is converted only if all of its cells can be, so that 123 remains text in a column that has 007.
    """
    rows = [
        TaskRow(location, {name: _convert_cell(location, name, cell, options) for name, cell in cells.items()})
        for location, cells in records
    ]
    data_columns = {name for row in rows for name in row.values if not options.is_task_field(name)} - {
        options.prompt_column
    }
    first_text_rows: dict[str, TaskRow] = {}
    converted_columns: set[str] = set()
    for row in rows:
        for name in data_columns & row.values.keys():
            if isinstance(row.values[name], str):
                first_text_rows.setdefault(name, row)
            else:
                converted_columns.add(name)
    for name in sorted(converted_columns & first_text_rows.keys()):
        row = first_text_rows[name]
        log.warning("%s: %.60r is text, so all of column %s is read as text", row.location, row.values[name], name)
    converted_names = ", ".join(sorted(converted_columns - first_text_rows.keys()))
    if converted_names:
        log.warning("read as numbers, booleans or JSON: %s (--text-column keeps a column as text)", converted_names)
    for row, (_, cells) in zip(rows, records, strict=True):
        row.text_overrides.update(
            {name: cell for name, cell in cells.items() if name in first_text_rows and cell != row.values[name]}
        )
        yield row


def _convert_cell(location: str, column: str, cell: str, options: TaskFileOptions) -> Any:
    """Return `cell` as a boolean, a number or decoded JSON if the conversion is lossless, or else as text."""
    if column in options.text_columns:
        return cell
    if column == options.prompt_column:
        return _decode_messages(location, column, cell) if _MESSAGE_LIST_START.match(cell) else cell
    if column in ("id", "env"):
        return cell.strip()
    stripped = cell.strip()
    if stripped.lower() in ("true", "false"):
        return stripped.lower() == "true"
    if _NUMBER.fullmatch(stripped):
        number = float(stripped) if "." in stripped else int(stripped)
        return number if str(number) == stripped else cell
    try:
        return JSON_DECODER.decode(stripped) if stripped[0] in "[{" else cell
    except (ValueError, RecursionError):
        return cell


def _decode_messages(location: str, column: str, cell: str) -> Any:
    try:
        return JSON_DECODER.decode(cell)
    except (ValueError, RecursionError) as error:
        hint = f"write them as JSON, with double quotes, or pass --text-column {column}"
        raise SetupError(f"{location}: {cell!r:.60} looks like messages but is not JSON ({error}); {hint}") from None

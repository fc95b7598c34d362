"""Selects the reader for a task file by its extension."""

from collections.abc import Iterator
from pathlib import Path

from ....errors import SetupError
from .json_rows import read_json_rows
from .parquet_rows import read_parquet_rows
from .row import TaskFileOptions, TaskRow
from .table_rows import read_table_rows


def read_rows(path: Path, options: TaskFileOptions) -> Iterator[TaskRow]:
    """Return the rows of the task file at `path`."""
    match path.suffix.lower():
        case ".jsonl" | ".ndjson" | ".json":
            return read_json_rows(path, _read_text(path, options.encoding), options)
        case ".csv" | ".tsv":
            return read_table_rows(path, _read_text(path, options.encoding), options)
        case ".parquet":
            return read_parquet_rows(path)
    raise SetupError(f"{path}: unknown format; the file name must end in .jsonl, .json, .csv, .tsv or .parquet")


def _read_text(path: Path, encoding: str) -> str:
    try:
        return path.read_text(encoding=encoding).removeprefix("\ufeff")
    except LookupError:
        raise SetupError(f"--encoding: {encoding!r} is unknown; try utf-8, utf-16 or cp1252") from None
    except UnicodeError as error:
        line_suffix = (
            f", line {error.object[: error.start].count(10) + 1}" if isinstance(error, UnicodeDecodeError) else ""
        )
        hint = "save the file as UTF-8, or pass --encoding, such as cp1252 or utf-16"
        raise SetupError(f"{path}{line_suffix}: not {encoding} text ({error}); {hint}") from None

"""Reads Parquet task files."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from ....errors import SetupError
from .row import TaskRow


def read_parquet_rows(path: Path) -> Iterator[TaskRow]:
    """Yield the rows of the Parquet file at `path`, which is read in batches."""
    try:
        import pyarrow.parquet  # type: ignore[import-untyped]
    except ImportError:
        raise SetupError(f"{path}: Parquet needs pyarrow: pip install 'rollout-service[parquet]'") from None
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            batches = file.iter_batches(1024)
            records = (record for batch in batches for record in batch.to_pylist(maps_as_pydicts="strict"))
            for row_number, record in enumerate(records, 1):
                record.pop("__index_level_0__", None)  # The index column that pandas writes.
                location = f"{path}, row {row_number}"
                values = {
                    name: _to_json_value(value, f"{location}: {name}")
                    for name, value in record.items()
                    if not _is_null(value)
                }
                yield TaskRow(location, values, empty_columns=tuple(name for name in record if name not in values))
    except (pyarrow.ArrowException, OSError, KeyError) as error:
        raise SetupError(f"{path}: not a readable Parquet file: {error}") from None


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _to_json_value(value: Any, location: str) -> Any:
    """Convert `value` to JSON types. Null struct fields are dropped: all rows share a schema, so null means absent."""
    if isinstance(value, dict):
        return {key: _to_json_value(item, location) for key, item in value.items() if not _is_null(item)}
    if isinstance(value, list):
        return [_to_json_value(item, location) for item in value]
    if isinstance(value, bytes):
        raise SetupError(f"{location} contains bytes, which a task cannot store; drop the column or store it as text")
    return msgspec.to_builtins(value, enc_hook=str)  # Dates and decimals become text.

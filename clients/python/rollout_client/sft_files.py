"""Writes SFT rows as JSON Lines or Parquet that `datasets` loads unchanged. A file is replaced atomically."""

import itertools
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import orjson

from .sft import ExportError, SftRow

_HEAD_BYTES = 2**20
_ROW_GROUP_SIZE = 256
_TypesByPath = dict[tuple[str, ...], set[object]]


def write_rows(path: str | os.PathLike[str], rows: Iterable[SftRow]) -> int:
    """Write `rows` to `path`, in the format of its suffix, and return their number. Without rows, write nothing."""
    writers = {
        ".jsonl": _write_json_lines,
        ".json": _write_json_lines,
        ".ndjson": _write_json_lines,
        ".parquet": _write_parquet,
    }
    write = writers.get(Path(path).suffix.lower())
    if write is None:
        raise ExportError(f"{path}: the name must end in .jsonl or .parquet")
    target_path = Path(path).resolve()
    if target_path.exists() and not target_path.is_file():
        raise ExportError(f"{path} is not a regular file")
    target_path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target_path.with_name(f".export-{uuid.uuid4().hex}")
    try:
        with temporary_path.open("xb") as file:
            if target_path.exists():
                shutil.copymode(target_path, temporary_path)
            row_count = write(file, iter(rows))
            file.flush()
            os.fsync(file)
        if row_count:
            temporary_path.replace(target_path)
        return row_count
    finally:
        temporary_path.unlink(missing_ok=True)


def _write_json_lines(file: IO[bytes], rows: Iterator[SftRow]) -> int:
    """Write `rows` as JSON Lines, and return their number.

    `datasets` infers the schema from the first 10 MB and fails at a later row with other types, so rows that introduce
    a type are moved to the start of the file.
    """
    row_count = 0
    types_by_path: _TypesByPath = {}
    with tempfile.TemporaryFile(dir=Path(file.name).parent) as tail_file:
        for row in rows:
            belongs_in_head = _record_types(row, (), types_by_path) or file.tell() < _HEAD_BYTES
            destination = file if belongs_in_head else tail_file
            destination.write(orjson.dumps(row, option=orjson.OPT_SERIALIZE_NUMPY) + b"\n")
            row_count += 1
        tail_file.seek(0)
        shutil.copyfileobj(tail_file, file)
    return row_count


def _record_types(value: Any, path: tuple[str, ...], types_by_path: _TypesByPath) -> bool:
    """Add the types in `value`, which is at `path` in its row, to `types_by_path`. Return whether any was new.

    The type of a dict is its set of keys.
    """
    known_types = types_by_path.setdefault(path, set())
    if value is None or len(known_types) > 1:  # A path with two types is read as JSON, which accepts any other type.
        return False
    value_type = frozenset(value) if isinstance(value, dict) else type(value)
    has_new_type = value_type not in known_types
    known_types.add(value_type)
    if isinstance(value, dict):
        for key, item in value.items():
            has_new_type |= _record_types(item, (*path, key), types_by_path)
    elif isinstance(value, list):
        for item in value:
            has_new_type |= _record_types(item, (*path, ""), types_by_path)
    return has_new_type


def _write_parquet(file: IO[bytes], rows: Iterator[SftRow]) -> int:
    """Write `rows` as Parquet, and return their number."""
    try:
        import pyarrow as pa  # type: ignore[import-untyped]
        import pyarrow.parquet  # type: ignore[import-untyped]

        # As structs, every call would get the arguments of all other calls as nulls, and templates would render them.
        json_list_type = pa.list_(pa.json_())
    except (ImportError, AttributeError):
        raise ExportError("Parquet needs pyarrow 19 or newer: pip install -U pyarrow") from None
    column_types = dict.fromkeys(("prompt", "completion", "messages", "tools"), json_list_type)
    column_types |= dict.fromkeys(("input_ids", "labels"), pa.list_(pa.int32()))
    column_types |= {"loss_mask": pa.list_(pa.uint8()), "chat_template_kwargs": pa.json_()}
    column_types |= {"reward": pa.float64(), "trajectory": pa.int32()}

    def build_column(values: list[Any], column_type: Any) -> Any:
        if column_type == json_list_type:
            encoded_lists = [list(map(orjson.dumps, items)) for items in values]
            return pa.array(encoded_lists, pa.list_(pa.string())).cast(column_type)
        return pa.array(list(map(orjson.dumps, values)) if column_type == pa.json_() else values, column_type)

    batch = list(itertools.islice(rows, _ROW_GROUP_SIZE))
    if not batch:
        return 0
    row_count = 0
    schema = pa.schema([(name, column_types.get(name, pa.string())) for name in batch[0]])
    with pyarrow.parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        while batch:
            columns = [build_column([row[field.name] for row in batch], field.type) for field in schema]
            writer.write_table(pa.table(columns, schema=schema))
            row_count += len(batch)
            batch = list(itertools.islice(rows, _ROW_GROUP_SIZE))
    return row_count

"""Serializes groups as JSON, as msgpack with raw little-endian arrays, and as files of one JSON group per line."""

import codecs
from collections.abc import Iterable, Iterator
from os import SEEK_END, PathLike
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
import orjson

from .errors import FormatError
from .types import GROUP_FORMAT, FloatArray, Group, MaskArray, TokenIdArray

MSGPACK = "application/msgpack"
T = TypeVar("T")

_ARRAY_TYPES: dict[object, tuple[str, type]] = {
    TokenIdArray: ("<i4", list[int]),
    MaskArray: ("u1", list[int]),
    FloatArray: ("<f4", list[float]),
}
# The magic numbers of gzip, zstd, xz, bzip2 and zip.
_COMPRESSED_PREFIXES = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh", b"PK\x03\x04")


def _decode_array(array_type: object, value: Any) -> Any:
    dtype, list_type = _ARRAY_TYPES[array_type]
    if isinstance(value, bytes):
        return np.frombuffer(value, dtype)
    try:
        return np.array(msgspec.convert(value, list_type), dtype)
    except OverflowError as error:
        raise ValueError(str(error)) from None


def _encode_array_as_json(array: Any) -> msgspec.Raw:
    return msgspec.Raw(orjson.dumps(array, option=orjson.OPT_SERIALIZE_NUMPY))


def _encode_array_as_bytes(array: Any) -> Any:
    return array.astype(array.dtype.newbyteorder("<"), copy=False).data


def to_json(value: object) -> bytes:
    """Encode `value` as JSON, with numpy arrays as lists."""
    return msgspec.json.encode(value, enc_hook=_encode_array_as_json)


def to_msgpack(value: object) -> bytes:
    """Encode `value` as msgpack, with numpy arrays as little-endian bytes."""
    return msgspec.msgpack.encode(value, enc_hook=_encode_array_as_bytes)


def from_json(data: bytes, result_type: type[T]) -> T:
    """Decode the JSON `data` as `result_type`."""
    return msgspec.json.decode(data, type=result_type, dec_hook=_decode_array)


def from_msgpack(data: bytes, result_type: type[T]) -> T:
    """Decode the msgpack `data` as `result_type`. Its numpy arrays are read-only."""
    return msgspec.msgpack.decode(data, type=result_type, dec_hook=_decode_array)


class _FormatHeader(msgspec.Struct):
    """The `format` field of a group, which is decoded before the rest."""

    format: int = GROUP_FORMAT


def validate_format_version(version: int) -> None:
    """Raise `FormatError` if the group format `version` is newer than this release supports."""
    if version > GROUP_FORMAT:
        raise FormatError(
            f"group format {version} is newer than this release reads ({GROUP_FORMAT}); upgrade the package"
        )


def parse_group(line: bytes) -> Group:
    """Parse one `line` of a group file. Raises `FormatError`."""
    if line.startswith(_COMPRESSED_PREFIXES):
        raise FormatError("not a group: the data is compressed; decompress it first")
    try:
        validate_format_version(from_json(line, _FormatHeader).format)
        return from_json(line, Group)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise FormatError(f"not a group: {error}") from None


def read_group_lines(path: str | PathLike[str]) -> Iterator[tuple[int, bytes]]:
    """Yield the line number and the content of each non-blank line of the group file at `path`."""
    with Path(path).open("rb") as file:
        for line_number, line in enumerate(file, 1):
            content = line.removeprefix(codecs.BOM_UTF8).strip()
            if content:
                yield line_number, content


def read_groups(path: str | PathLike[str]) -> Iterator[Group]:
    """Yield the groups of the file at `path`, which has one JSON group per line. Raises `FormatError`."""
    for line_number, line in read_group_lines(path):
        try:
            yield parse_group(line)
        except FormatError as error:
            raise FormatError(f"{path}, line {line_number}: {error}") from None


def write_groups(path: str | PathLike[str], groups: Iterable[Group]) -> None:
    """Append `groups` to the file at `path`, one per line. A last line that a crash truncated stays a separate line."""
    with Path(path).open("ab") as file:
        if _has_unterminated_line(Path(path)):
            file.write(b"\n")
        for group in groups:
            file.write(to_json(group) + b"\n")
            file.flush()


def _has_unterminated_line(path: Path) -> bool:
    if not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file:
        file.seek(-1, SEEK_END)
        return file.read(1) != b"\n"

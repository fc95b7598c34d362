"""Read a document corpus and split it into passages."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ....errors import SetupError
from ....text_chunks import compile_boundaries, split_into_chunks

_TEXT_SUFFIXES = (".txt", ".md")
_TEXT_KEYS = ("text", "contents", "content")
# `str.splitlines` would also split at characters that are valid inside a JSON string.
_LINE_END_PATTERN = re.compile(r"\r\n|\r|\n")
# The end of a sentence, or else of a word.
_PASSAGE_BOUNDARIES = compile_boundaries(r"[.!?] |[。！？]", " ")


class Passage(NamedTuple):
    """A chunk of a document, with the document's title."""

    title: str
    text: str


def read_passages(path: Path, encoding: str, max_chars: int) -> list[Passage]:
    """Read the directory or JSON Lines file at `path` as passages of at most `max_chars` characters."""
    if not path.exists():
        raise SetupError(f"documents: {path} does not exist")
    documents = _read_directory(path, encoding) if path.is_dir() else _read_json_lines(path, encoding)
    return [Passage(title, chunk) for title, text in documents for chunk in _split_document(text, max_chars)]


def _read_directory(directory: Path, encoding: str) -> Iterator[tuple[str, str]]:
    """Yield the title and text of each non-hidden text file under `directory`. The title is its relative path."""
    for path in sorted(directory.rglob("*")):
        relative_path = path.relative_to(directory)
        is_hidden = any(part.startswith(".") for part in relative_path.parts)
        if path.suffix.lower() in _TEXT_SUFFIXES and not path.is_dir() and not is_hidden:
            yield relative_path.with_suffix("").as_posix(), _read_text(path, encoding)


def _read_json_lines(path: Path, encoding: str) -> Iterator[tuple[str, str]]:
    """Yield the title and text of each record in the JSON Lines file at `path`."""
    for line_number, line in enumerate(_LINE_END_PATTERN.split(_read_text(path, encoding)), 1):
        try:
            if line.strip():
                yield _parse_record(json.loads(line))
        except json.JSONDecodeError as error:
            hint = "documents must be a directory, or a file with one JSON object on each line"
            raise SetupError(f"{path}, line {line_number}, column {error.colno}: {error.msg}; {hint}") from None
        except ValueError as error:
            raise SetupError(f"{path}, line {line_number}: {error}") from None


def _parse_record(record: object) -> tuple[str, str]:
    """Return the title and text of `record`. Keys are case-insensitive."""
    if not isinstance(record, dict):
        raise ValueError("the record is not a JSON object; write one object on each line")
    fields = {key.strip().lower(): value for key, value in record.items()}
    key = next((key for key in _TEXT_KEYS if key in fields), None)
    if key is None:
        raise ValueError(f"the record needs one of the keys {', '.join(_TEXT_KEYS)}, but has {list(record)!r:.200}")
    text = fields[key]
    if not isinstance(text, str):
        raise ValueError(f"{key} must be a string, not {json.dumps(text):.80}")
    title = fields.get("title")
    return "" if title is None else " ".join(str(title).split()), text


def _read_text(path: Path, encoding: str) -> str:
    """Decode the file at `path` with `encoding`, and remove any byte order mark."""
    hint = "save the file as UTF-8, or set the option encoding"
    try:
        text = path.read_bytes().decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}, line {line}: the text is not valid {encoding}; {hint}") from None
    return text.removeprefix("\ufeff")


def _split_document(text: str, max_chars: int) -> list[str]:
    """Collapse the whitespace in `text`, and split it into passages of at most `max_chars` characters."""
    return [chunk.strip() for chunk in split_into_chunks(" ".join(text.split()), max_chars, _PASSAGE_BOUNDARIES)]

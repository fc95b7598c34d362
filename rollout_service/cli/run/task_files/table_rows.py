"""Reads CSV and TSV task files, detecting the separator and the header line."""

import csv
import io
import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ....errors import SetupError
from .cells import convert_cells
from .row import TaskFileOptions, TaskRow

log = logging.getLogger(__name__)
_MAX_HEADER_LINE = 20
_DECIMAL_COMMA = re.compile(r"-?[\d.]*\d,\d+")


class _TableHeader(NamedTuple):
    """A candidate header: one line of the file, split at `separator`."""

    line_number: int
    separator: str
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return [normalize_column_name(cell) for cell in self.cells]

    @property
    def has_padding(self) -> bool:
        """Whether the file has a space after its separators."""
        return any(cell.startswith(" ") for cell in self.cells[1:])


def normalize_column_name(cell: str) -> str:
    """Convert a header `cell` such as `Max Value` to `max_value`. A name in camelCase is preserved."""
    name = "_".join(cell.split())
    return name if name[:1].islower() else name.lower()


def read_table_rows(path: Path, text: str, options: TaskFileOptions) -> Iterator[TaskRow]:
    """Return the rows of `text`, which is the content of the CSV or TSV file at `path`."""
    csv.field_size_limit(2**31 - 1)
    lines = io.StringIO(text).readlines()
    header = _find_header(path, lines, normalize_column_name(options.prompt_column))
    if not header:
        return iter(())
    # A column that is named in `options` uses the spelling given there.
    spellings = {
        normalize_column_name(name): name
        for name in (options.prompt_column, *options.data_columns, *options.text_columns)
    }
    names = [spellings.get(name, name) for name in header.names]
    duplicates = [name for name in names if name and names.count(name) > 1]
    if duplicates:
        raise SetupError(f"{path}, line {header.line_number}: two columns are named {duplicates[0]!r}; rename one")
    records = [
        (location, _map_cells_to_columns(location, cells, names, header, options))
        for location, cells in _read_records(path, lines, header)
        if any(cell.strip() for cell in cells) and cells != header.cells  # Concatenated files repeat their header.
    ]
    return (
        replace(row, empty_columns=tuple(name for name in names if name and name not in row.values))
        for row in convert_cells(records, options)
    )


def _find_header(path: Path, lines: list[str], prompt_column: str) -> _TableHeader | None:
    """Return the first line that has `prompt_column`, or else the first with several identifiers, or else the first."""
    separators = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    skipped_count = 0
    declaration = re.match(r'"?sep=(.)', lines[0], re.IGNORECASE) if lines else None
    if declaration:
        separators = declaration[1]
        skipped_count = 1
    leading_lines = [
        (line_number, line) for line_number, line in enumerate(lines[skipped_count:_MAX_HEADER_LINE], skipped_count + 1)
    ]
    leading_lines = [(line_number, line) for line_number, line in leading_lines if line.strip(' \n\t,;|"')]
    splits = [
        _TableHeader(line_number, separator, next(csv.reader([line], delimiter=separator)))
        for line_number, line in leading_lines
        for separator in separators
    ]
    candidates = [
        *(split for split in splits if prompt_column in (name.strip('"') for name in split.names)),
        *(split for split in splits if _has_multiple_identifiers(split.names)),
        *splits,
    ]
    if not candidates:
        return None
    header = candidates[0]
    if header.line_number != leading_lines[0][0]:
        log.warning("%s: the header is line %d; the text above it is skipped", path, header.line_number)
    if header.has_padding:
        unquoted_cells = next(
            csv.reader([lines[header.line_number - 1]], delimiter=header.separator, skipinitialspace=True)
        )
        return header._replace(cells=[unquoted_cells[0], *(f" {cell}" for cell in unquoted_cells[1:])])
    return header


def _has_multiple_identifiers(names: list[str]) -> bool:
    """Return whether there are at least two non-empty `names`, and all of them are identifiers."""
    non_empty_names = [name for name in names if name]
    return len(non_empty_names) > 1 and all(name.isidentifier() for name in non_empty_names)


def _read_records(path: Path, lines: list[str], header: _TableHeader) -> Iterator[tuple[str, list[str]]]:
    """Yield the location and the cells of each record after `header`. A record may span several lines."""
    reader = csv.reader(
        lines[header.line_number :], delimiter=header.separator, skipinitialspace=header.has_padding, strict=True
    )
    line_number = header.line_number + 1
    try:
        for cells in reader:
            yield f"{path}, line {line_number}", cells
            line_number = header.line_number + reader.line_num + 1
    except csv.Error as error:
        hint = 'put the whole cell in double quotes, and write a quote inside it as ""'
        raise SetupError(
            f"{path}, line {line_number}: invalid quoting in {lines[line_number - 1]!r:.60} ({error}); {hint}"
        ) from None


def _map_cells_to_columns(
    location: str, cells: list[str], names: list[str], header: _TableHeader, options: TaskFileOptions
) -> dict[str, str]:
    """Return the non-empty `cells` of one record, keyed by their column `names`."""
    if any(names[len(cells) :]):
        problem = f"{header.separator.join(cells)!r:.60} has {len(cells)} of the header's {len(names)} cells"
        raise SetupError(f"{location}: {problem}; add the missing ones, even if empty, or remove the line")
    cells_by_column = {}
    for index, cell in enumerate(cells):
        name = names[index] if index < len(names) else ""
        if not cell.strip() or (not name and index == 0 and cell.isdigit()):  # pandas' index column is unnamed.
            continue
        if not name:
            hint = f"name the column, or put quotes around text that contains {header.separator!r}"
            raise SetupError(f"{location}: {cell!r:.60} is in column {index + 1}, which has no name; {hint}")
        is_text = name in ("id", options.prompt_column) or name in options.text_columns
        if header.separator == ";" and not is_text and _DECIMAL_COMMA.fullmatch(cell.strip()):
            hint = f"write numbers as 1234.5, or keep them as text with --text-column {name}"
            raise SetupError(f"{location}: the comma in {cell!r} may mark decimals or thousands; {hint}")
        cells_by_column[name] = cell
    return cells_by_column

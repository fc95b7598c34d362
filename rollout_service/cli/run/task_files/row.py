"""The input and output types shared by the readers of all task file formats."""

from dataclasses import dataclass, field
from typing import Any

from ....task import Task


@dataclass(frozen=True)
class TaskFileOptions:
    """The command-line options that describe how to read a task file."""

    prompt_column: str = "prompt"
    data_columns: frozenset[str] = frozenset()
    """Columns that are data although they have the name of a task field."""
    text_columns: frozenset[str] = frozenset()
    """CSV or TSV columns whose cells are not converted to numbers, booleans or JSON."""
    encoding: str = "utf-8"

    def is_task_field(self, column: str) -> bool:
        """Return whether `column` sets the task field of the same name."""
        return column in _TASK_FIELDS and column not in self.data_columns


@dataclass(frozen=True, slots=True)
class TaskRow:
    """One row of a task file, with its values by column name."""

    location: str
    """The row's location for error messages, such as `tasks.csv, line 3`."""
    values: dict[str, Any]
    text_overrides: dict[str, str] = field(default_factory=dict)
    """Cells that remain text because other cells in their column do.

    They are separate from `values` so that a row's task key does not depend on other rows.
    """
    empty_columns: tuple[str, ...] = ()
    """The columns whose cell is empty or null."""


_TASK_FIELDS = frozenset(Task.model_fields)

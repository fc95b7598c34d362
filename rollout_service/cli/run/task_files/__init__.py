"""Reads a file of tasks or dataset rows into validated tasks. Every error includes its location in the file."""

from .reader import read_rows
from .row import TaskFileOptions
from .tasks import FileTask, make_tasks

__all__ = ["FileTask", "TaskFileOptions", "make_tasks", "read_rows"]

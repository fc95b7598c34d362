"""Claims tasks from the store, runs their episodes, and stores their groups."""

from .dispatcher import TaskDispatcher
from .group_runner import GroupRunner
from .publisher import GroupPublisher

__all__ = ["GroupPublisher", "GroupRunner", "TaskDispatcher"]

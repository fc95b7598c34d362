"""Supervision of the service's background tasks, and the phases of its shutdown."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Coroutine
from typing import Any

from ..errors import format_exception


class TaskSupervisor:
    """Runs background tasks, and requests a stop of the service if one of them ends unexpectedly."""

    def __init__(self) -> None:
        self.stop_requested = asyncio.Event()
        self.failure: BaseException | None = None
        """The error of the first background task that failed."""
        self.failure_message: str | None = None
        self.is_draining = False
        """The service claims no more tasks."""
        self.is_closing = False
        """The service stores no more groups, so readers are sent what exists and are then disconnected."""

    def start_draining(self) -> None:
        self.is_draining = True

    def start_closing(self) -> None:
        self.is_closing = True

    def create_task(self, name: str, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Start `coroutine` as a task called `name`. It is a failure if the task raises, or ends before the drain."""
        task = asyncio.create_task(coroutine, name=name)
        task.add_done_callback(self._handle_task_end)
        return task

    @contextlib.asynccontextmanager
    async def supervise(self, name: str, coroutine: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
        """Run `coroutine` as by `create_task` inside this context, and cancel it at the exit."""
        task = self.create_task(name, coroutine)
        try:
            await asyncio.sleep(0)
            yield
        finally:
            await cancel_task(task)

    def _handle_task_end(self, task: asyncio.Task[None]) -> None:
        error = None if task.cancelled() else task.exception()
        if error or not self.is_draining:
            self.failure = self.failure or error or RuntimeError(f"{task.get_name()} ended")
            self.failure_message = f"{task.get_name()} died: {format_exception(self.failure)}"
            self.stop_requested.set()


async def cancel_task(task: asyncio.Task[Any]) -> None:
    """Cancel `task` and wait until it has ended."""
    task.cancel()
    await asyncio.wait([task])


async def wait_for_event(event: asyncio.Event, timeout_s: float | None) -> None:
    """Return when `event` is set, or after `timeout_s`."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()

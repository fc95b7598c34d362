"""The interface of executors, their errors, and the tracking of instances that close in the background."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from ..call_target import CallTarget
from ..protocol import EnvironmentFailure

INTERRUPT_TIMEOUT_S = 1.0
"""How long a call has to end after it is cancelled or interrupted."""

_close_tasks: set[asyncio.Task[None]] = set()


class CallTimeoutError(Exception):
    """A call exceeded its timeout and was stopped. The instance is still usable."""


class StuckCallError(EnvironmentFailure):
    """A call exceeded its timeout and could not be stopped."""


class Executor(Protocol):
    """Owns one environment instance and runs its code, one call at a time. `timeout_s` limits each call."""

    async def create_instance(self, timeout_s: float) -> None:
        """Call the class's constructor. Reward functions can be called without an instance."""

    async def call(self, target: CallTarget, args: tuple[Any, ...], kwargs: dict[str, Any], timeout_s: float) -> Any:
        """Call `target`, and return its result or raise its exception."""

    async def read_attribute(self, name: str, timeout_s: float) -> Any:
        """Return an attribute, a property, or the result of a method without arguments. Return None if it is absent."""

    async def find_ignored_attributes(self, timeout_s: float) -> list[str]:
        """Return the result of `EnvironmentSpec.find_ignored_attributes` for the instance."""

    async def get_state(self, timeout_s: float) -> Any:
        """Return the instance, or a snapshot of its attributes."""

    async def close(self, timeout_s: float, on_closed: Callable[[], None]) -> None:
        """Close the instance after its running call has ended, and call `on_closed`.

        Both happen even if the caller is cancelled or stops waiting.
        """


def start_close_task(close: Coroutine[Any, Any, None], on_closed: Callable[[], None]) -> asyncio.Task[None]:
    """Run `close` as a task that `wait_for_closes` waits for, and call `on_closed` when it ends."""
    task = asyncio.create_task(close)
    _close_tasks.add(task)
    task.add_done_callback(_close_tasks.discard)
    task.add_done_callback(lambda _: on_closed())
    return task


async def wait_for_closes(timeout_s: float) -> None:
    """Wait up to `timeout_s` for the instances that are still closing. The service calls this at shutdown."""
    tasks = [task for task in _close_tasks if task.get_loop() is asyncio.get_running_loop()]
    if tasks:
        await asyncio.wait(tasks, timeout=timeout_s)

"""Runs an environment instance in the service's process."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import logging
import queue
import threading
from collections.abc import Awaitable, Callable
from typing import Any

from ...errors import format_exception
from ..call_target import CallTarget
from ..protocol import EnvironmentFailure
from ..spec import EnvironmentSpec
from .alarm_guard import call_with_alarm_guard
from .attributes import get_optional_attribute
from .base import INTERRUPT_TIMEOUT_S, CallTimeoutError, StuckCallError, start_close_task

log = logging.getLogger(__name__)

_CallOutcome = tuple[Any, BaseException | None]
"""A call's return value and its exception. A task that raised SystemExit itself would stop the event loop."""
_ThreadJob = tuple[Callable[[], Any], asyncio.Future[_CallOutcome]]


class InProcessExecutor:
    """An `Executor` that runs async code on the event loop and sync code on a dedicated thread.

    The instance keeps one thread for its lifetime, because connections and sessions are often bound to a thread. A
    thread cannot be interrupted, so a sync call that exceeds its timeout is reported to the limiter as stuck.
    """

    def __init__(self, spec: EnvironmentSpec) -> None:
        self._spec = spec
        self._loop = asyncio.get_running_loop()
        self._instance: Any = None
        self._current_call: asyncio.Future[_CallOutcome] | None = None
        self._stuck_call: asyncio.Future[_CallOutcome] | None = None
        self._job_queue: queue.SimpleQueue[_ThreadJob | None] | None = None
        """Created with the thread, on the first sync call. Putting None on it stops the thread."""

    async def create_instance(self, timeout_s: float) -> None:
        def construct() -> None:
            self._instance = self._spec.cls(**self._spec.options)

        if inspect.getattr_static(self._spec.cls, "__init__") is object.__init__:
            construct()
        else:
            await self._run_function("__init__", construct, timeout_s)

    async def call(self, target: CallTarget, args: tuple[Any, ...], kwargs: dict[str, Any], timeout_s: float) -> Any:
        function = functools.partial(self._spec.resolve_target(self._instance, target), *args, **kwargs)
        if target.kind != "tool" and not inspect.iscoroutinefunction(function):
            function = functools.partial(call_with_alarm_guard, function)
        return await self._run_function(target.name, function, timeout_s)

    async def read_attribute(self, name: str, timeout_s: float) -> Any:
        class_attribute = getattr(type(self._instance), name, None)
        if hasattr(type(class_attribute), "__set__"):  # A data descriptor, such as a property, may block.
            return await self._run_function(name, lambda: get_optional_attribute(self._instance, name), timeout_s)
        value = get_optional_attribute(self._instance, name)
        return await self._run_function(name, value, timeout_s) if callable(value) else value

    async def find_ignored_attributes(self, timeout_s: float) -> list[str]:
        return self._spec.find_ignored_attributes(self._instance)

    async def get_state(self, timeout_s: float) -> Any:
        return self._instance

    async def close(self, timeout_s: float, on_closed: Callable[[], None]) -> None:
        if self._job_queue is None and not hasattr(self._instance, "close") and not _is_pending(self._current_call):
            on_closed()
            return
        close_task = start_close_task(self._close_instance(timeout_s), on_closed)
        if not _is_pending(self._stuck_call):
            await asyncio.wait([close_task], timeout=timeout_s + 2 * INTERRUPT_TIMEOUT_S)

    async def _close_instance(self, timeout_s: float) -> None:
        """Wait for the current call, however long it takes, then call the `close` hook and stop the thread."""
        try:
            if self._stuck_call:
                await asyncio.wait([self._stuck_call])
            if self._current_call:
                await asyncio.wait([self._current_call], timeout=timeout_s)
                if not self._current_call.done():
                    self._mark_stuck(self._current_call)
                    await asyncio.wait([self._current_call])
            if hasattr(self._instance, "close"):
                await self.call(CallTarget("hook", "close"), (), {}, timeout_s)
        except Exception as error:
            log.warning("environment %s: close failed: %s", self._spec.name, format_exception(error))
        finally:
            if self._job_queue:
                self._job_queue.put(None)
            if self._current_call and not self._current_call.done():  # The slot stays in use until the hook returns.
                await asyncio.wait([self._current_call])

    async def _run_function(self, name: str, function: Callable[[], Any], timeout_s: float) -> Any:
        """Run a sync or async `function`. `name` identifies it in error messages."""
        if inspect.iscoroutinefunction(function):
            value = function()
        else:
            value = await self._wait_for_call(name, self._submit_to_thread(function), timeout_s)
        if inspect.isawaitable(value):  # An async method behind a sync decorator also returns an awaitable.
            return await self._wait_for_call(name, self._loop.create_task(_capture_outcome(value)), timeout_s)
        return value

    def _submit_to_thread(self, function: Callable[[], Any]) -> asyncio.Future[_CallOutcome]:
        future = self._loop.create_future()
        if _is_pending(self._stuck_call):  # The instance's thread is blocked, but the episode must still be scored.
            job_queue = self._start_thread()
            job_queue.put((function, future))
            job_queue.put(None)
        else:
            self._job_queue = self._job_queue or self._start_thread()
            self._job_queue.put((function, future))
        return future

    def _start_thread(self) -> queue.SimpleQueue[_ThreadJob | None]:
        """Start a thread, and return the queue of its jobs."""
        job_queue: queue.SimpleQueue[_ThreadJob | None] = queue.SimpleQueue()
        # The copied context makes the thread's log records name the episode.
        run_jobs = functools.partial(contextvars.copy_context().run, self._run_jobs, job_queue)
        try:
            threading.Thread(target=run_jobs, name=f"env-{self._spec.name}", daemon=True).start()
        except RuntimeError as error:
            raise EnvironmentFailure(f"{error}; lower max_episodes") from None
        return job_queue

    async def _wait_for_call(self, name: str, call: asyncio.Future[_CallOutcome], timeout_s: float) -> Any:
        """Return the result of `call`. After `timeout_s`, cancel it if it is a task."""
        self._current_call = call
        try:
            await asyncio.wait([call], timeout=timeout_s)
        finally:
            was_cancelled = isinstance(call, asyncio.Task) and call.cancel()
        if was_cancelled:
            await asyncio.wait([call], timeout=INTERRUPT_TIMEOUT_S)
        if not call.done():
            self._mark_stuck(call)
            raise StuckCallError(f"{name} exceeded its timeout of {timeout_s:g} s and cannot be stopped")
        if was_cancelled:
            raise CallTimeoutError(f"{name} did not finish within {timeout_s:g} s")
        value, error = call.result()
        if error is None:
            return value
        if isinstance(error, StopIteration) or not isinstance(error, Exception):
            raise RuntimeError(format_exception(error))  # `sys.exit()` in a tool must not stop the service.
        raise error

    def _mark_stuck(self, call: asyncio.Future[_CallOutcome]) -> None:
        if not _is_pending(self._stuck_call):
            self._stuck_call = call
        self._spec.limiter.track_stuck_call(call)

    def _run_jobs(self, job_queue: queue.SimpleQueue[_ThreadJob | None]) -> None:
        """Run the jobs on `job_queue` until it delivers None. This is the thread's main function."""
        while job := job_queue.get():
            function, future = job
            outcome: _CallOutcome
            try:
                outcome = (function(), None)
            except BaseException as error:
                outcome = (None, error)
            with contextlib.suppress(RuntimeError):  # The event loop is closed.
                self._loop.call_soon_threadsafe(future.set_result, outcome)


def _is_pending(call: asyncio.Future[_CallOutcome] | None) -> bool:
    return call is not None and not call.done()


async def _capture_outcome(awaitable: Awaitable[Any]) -> _CallOutcome:
    try:
        return await awaitable, None
    except BaseException as error:
        return None, error

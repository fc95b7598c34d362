"""Runs an isolated environment instance in its own process. `worker_main` is the other end of the connection."""

import asyncio
import contextlib
import logging
import os
import pickle
import signal
from collections.abc import Callable
from typing import Any

from ...errors import format_exception
from ...runtime.subreaper import signal_process_group
from ..call_target import CallTarget
from ..protocol import EnvironmentFailure
from .base import INTERRUPT_TIMEOUT_S, CallTimeoutError, start_close_task
from .fork_server import ForkServer
from .wire import INTERRUPT_SIGNAL, LENGTH_PREFIX, WorkerRequest

log = logging.getLogger(__name__)

# The first worker waits for the fork server's imports, to which a short timeout for calls must not apply.
_MIN_START_TIMEOUT_S = 300


class SubprocessExecutor:
    """An `Executor` that gets a worker process from `fork_server` on its first request.

    A call that exceeds its timeout is interrupted by a signal. If it does not end, the worker is killed.
    """

    def __init__(self, environment_name: str, fork_server: ForkServer) -> None:
        self._environment_name = environment_name
        self._fork_server = fork_server
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._worker_pid: int | None = None
        self._response_task: asyncio.Task[Any] | None = None
        self._is_killed = False

    async def create_instance(self, timeout_s: float) -> None:
        await self._send_request(WorkerRequest("create_instance", "__init__"), timeout_s)

    async def call(self, target: CallTarget, args: tuple[Any, ...], kwargs: dict[str, Any], timeout_s: float) -> Any:
        return await self._send_request(WorkerRequest("call", target.name, (target, args, kwargs)), timeout_s)

    async def read_attribute(self, name: str, timeout_s: float) -> Any:
        return await self._send_request(WorkerRequest("read_attribute", name), timeout_s)

    async def find_ignored_attributes(self, timeout_s: float) -> list[str]:
        return list(await self._send_request(WorkerRequest("find_ignored_attributes", "reading the state"), timeout_s))

    async def get_state(self, timeout_s: float) -> Any:
        return await self._send_request(WorkerRequest("get_state", "reading the state"), timeout_s)

    async def close(self, timeout_s: float, on_closed: Callable[[], None]) -> None:
        await asyncio.wait([start_close_task(self._close_instance(timeout_s), on_closed)])

    async def _close_instance(self, timeout_s: float) -> None:
        try:
            if self._worker_pid and await self._interrupt_call():
                await self.read_attribute("close", timeout_s)  # This calls the hook if the instance has one.
        except Exception as error:
            log.warning("environment %s: close failed: %s", self._environment_name, format_exception(error))
        finally:
            self._kill_worker()

    async def _send_request(self, request: WorkerRequest, timeout_s: float) -> Any:
        """Return the worker's result for `request`, or raise an exception with the name and message of its error."""
        _, writer = self._streams or await self._start_worker(timeout_s)
        payload = pickle.dumps(request)
        writer.writelines([LENGTH_PREFIX.pack(len(payload)), payload])
        self._response_task = asyncio.create_task(self._receive_message())
        done, _ = await asyncio.wait([self._response_task], timeout=timeout_s)
        if not done:
            if await self._interrupt_call():
                raise CallTimeoutError(f"{request.name} did not finish within {timeout_s:g} s")
            raise EnvironmentFailure(
                f"{request.name} exceeded its timeout of {timeout_s:g} s, and the instance's process was killed"
            )
        match self._response_task.result():
            case ("value", value):
                return value
            case ("failure", message):
                raise EnvironmentFailure(message)
            case ("error", type_name, message, traceback):
                error = type(type_name, (Exception,), {})(message)
                error.add_note(traceback)
                raise error
        self._kill_worker()
        raise EnvironmentFailure(f"the instance's process died during {request.name}")

    async def _start_worker(self, timeout_s: float) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        connection = await self._fork_server.fork_worker()
        self._streams = await asyncio.open_unix_connection(sock=connection, limit=2**20)
        self._worker_pid = await asyncio.wait_for(self._receive_message(), max(timeout_s, _MIN_START_TIMEOUT_S))
        if self._worker_pid is None:
            raise EnvironmentFailure("the instance's process did not start; see the service's log")
        return self._streams

    async def _receive_message(self) -> Any:
        """Return the worker's next message, or None if the worker has died."""
        assert self._streams
        reader, _ = self._streams
        try:
            (length,) = LENGTH_PREFIX.unpack(await reader.readexactly(LENGTH_PREFIX.size))
            payload = await reader.readexactly(length)
        except (EOFError, ConnectionError):
            return None
        return pickle.loads(payload)

    async def _interrupt_call(self) -> bool:
        """End the running call, if there is one. Return whether the worker is still alive."""
        if self._response_task and not self._response_task.done() and self._worker_pid and not self._is_killed:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._worker_pid, INTERRUPT_SIGNAL)
            await asyncio.wait([self._response_task], timeout=INTERRUPT_TIMEOUT_S)
            if not self._response_task.done() or self._response_task.result() is None:
                self._kill_worker()
        return not self._is_killed

    def _kill_worker(self) -> None:
        """Kill the worker's process group, which includes the processes that it started, and close the connection."""
        if self._worker_pid and not self._is_killed:
            signal_process_group(self._worker_pid, signal.SIGKILL)
        self._is_killed = True
        if self._response_task:
            self._response_task.cancel()
        if self._streams:
            _, writer = self._streams
            writer.transport.abort()

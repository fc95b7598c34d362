"""Serves one isolated instance inside its own process.

The instance's code runs on the main thread, so signal-based timeouts such as math-verify's work.
"""

import asyncio
import inspect
import os
import pickle
import signal
import socket
import sys
import traceback
from typing import Any

from ...errors import format_exception, get_exception_message
from ..protocol import EnvironmentFailure
from ..spec import EnvironmentSpec
from .attributes import get_optional_attribute
from .snapshot import is_picklable, take_snapshot
from .wire import INTERRUPT_SIGNAL, LENGTH_PREFIX, WorkerRequest


class CallInterrupted(KeyboardInterrupt):
    """Aborts a call that exceeded its timeout. It is not an `Exception`, so a tool's own handlers do not catch it."""


class InstanceWorker:
    """Executes the requests of a `SubprocessExecutor` on one instance of `spec`. `wire` describes the protocol."""

    def __init__(self, spec: EnvironmentSpec) -> None:
        self._spec = spec
        self._instance: Any = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._is_executing = False

    def serve(self, connection: socket.socket) -> None:
        """Answer requests until the service closes `connection`."""
        signal.signal(INTERRUPT_SIGNAL, self._handle_interrupt)
        with connection.makefile("rb") as requests:
            response = pickle.dumps(os.getpid())
            while True:
                connection.sendall(LENGTH_PREFIX.pack(len(response)) + response)
                header = requests.read(LENGTH_PREFIX.size)
                if not header:
                    return
                (length,) = LENGTH_PREFIX.unpack(header)
                response = self._handle_request(requests.read(length))
                sys.stdout.flush()  # The process ends by SIGKILL, which would discard buffered output.

    def _handle_interrupt(self, *_: object) -> None:
        if self._is_executing:
            self._is_executing = False
            raise CallInterrupted

    def _handle_request(self, payload: bytes) -> bytes:
        """Return the pickled response to a pickled request. An unpicklable result is sent as its `str`."""
        try:
            self._is_executing = True
            try:
                value = self._execute_request(pickle.loads(payload))
            finally:
                self._is_executing = False
            return pickle.dumps(("value", value if is_picklable(value) else str(value)))
        except EnvironmentFailure as error:
            return pickle.dumps(("failure", get_exception_message(error) or format_exception(error)))
        except BaseException as error:
            return pickle.dumps(("error", type(error).__name__, get_exception_message(error), traceback.format_exc()))

    def _execute_request(self, request: WorkerRequest) -> Any:
        match request.action:
            case "create_instance":
                self._instance = self._spec.cls(**self._spec.options)
                return None
            case "get_state":
                return take_snapshot(self._instance)
            case "find_ignored_attributes":
                return self._spec.find_ignored_attributes(self._instance)
            case "read_attribute":
                attribute = get_optional_attribute(self._instance, request.name)
                return self._resolve_awaitable(attribute() if callable(attribute) else attribute)
            case "call":
                assert request.call
                target, args, kwargs = request.call
                return self._resolve_awaitable(self._spec.resolve_target(self._instance, target)(*args, **kwargs))

    def _resolve_awaitable(self, value: Any) -> Any:
        """Run an awaitable `value` on the instance's event loop and return its result. Return other values as is."""
        if not inspect.isawaitable(value):
            return value
        self._loop = self._loop or asyncio.new_event_loop()
        task = asyncio.ensure_future(value, loop=self._loop)
        try:
            return self._loop.run_until_complete(task)
        finally:
            if task.cancel():  # The call was interrupted.
                self._loop.run_until_complete(asyncio.wait([task]))

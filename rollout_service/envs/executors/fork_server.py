"""The service's handle on a fork server: a process that imports an environment and forks one worker per instance.

A fork takes milliseconds, whereas the imports can take seconds. The service has threads, so it cannot fork safely.
"""

import asyncio
import contextlib
import pickle
import socket
import sys

from ...runtime.process import ManagedProcess
from ...settings import EnvSettings
from ..protocol import EnvironmentFailure

_SEND_RETRY_INTERVAL_S = 0.01


class ForkServer:
    """Runs `worker_main` for the environment `name`. The process starts on first use, and again if it has died."""

    def __init__(self, name: str, settings: EnvSettings) -> None:
        self._name = name
        self._settings = settings
        self._process: ManagedProcess | None = None
        self._control: socket.socket | None = None
        self._lock = asyncio.Lock()

    async def fork_worker(self) -> socket.socket:
        """Fork a new worker process, and return a socket that is connected to it."""
        async with self._lock:
            connection, remote_connection = socket.socketpair()
            try:
                with remote_connection:
                    await self._request_fork(remote_connection)
            except BaseException:
                connection.close()
                raise
        return connection

    async def stop(self) -> None:
        """Kill the fork server, its workers and all their descendants."""
        if self._control:
            self._control.close()
            self._control = None
        if self._process:
            await self._process.aclose()
            self._process = None

    async def _request_fork(self, connection: socket.socket) -> None:
        if self._control:
            with contextlib.suppress(ConnectionError):  # The process has died, so it is restarted below.
                await _send_socket(self._control, connection)
                return
        await self.stop()
        control = await self._start()
        try:
            await _send_socket(control, connection)
        except ConnectionError as error:
            raise EnvironmentFailure(f"the fork server of environment {self._name!r} has died: {error}") from None

    async def _start(self) -> socket.socket:
        """Start the process, and return its control socket."""
        control, remote_control = socket.socketpair()
        control.setblocking(False)
        try:
            with remote_control:
                self._process = await ManagedProcess.start(
                    [sys.executable, "-m", f"{__package__}.worker_main", str(remote_control.fileno())],
                    stdin=asyncio.subprocess.PIPE,  # Options may hold secrets, which a command line would expose.
                    pass_fds=[remote_control.fileno()],
                )
        except BaseException:
            control.close()
            raise
        self._control = control
        assert self._process.stdin
        self._process.stdin.write(pickle.dumps((sys.path, self._name, self._settings.model_dump())))
        self._process.stdin.close()
        return control


async def _send_socket(control: socket.socket, connection: socket.socket) -> None:
    """Pass the descriptor of `connection` over `control`, waiting while the buffer of `control` is full."""
    while True:
        try:
            socket.send_fds(control, [b"."], [connection.fileno()])
            return
        except BlockingIOError:
            await asyncio.sleep(_SEND_RETRY_INTERVAL_S)
        except ConnectionError:
            raise
        except OSError as error:
            raise EnvironmentFailure(f"cannot send a request to the fork server: {error}") from None

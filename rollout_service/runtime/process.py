"""Supervision of child processes, and a forced exit of the service's own process."""

import asyncio
import contextlib
import logging
import marshal
import os
import signal
import socket
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Self

from . import subreaper

log = logging.getLogger(__name__)

Redirect = int | IO[Any] | None
"""A value for stdin, stdout or stderr, as in the `subprocess` module."""

_STREAM_BUFFER_BYTES = 2**16
# A process in an uninterruptible system call, for example in a GPU driver, can outlast SIGKILL indefinitely.
_KILL_TIMEOUT_S = 10
# The interpreter may need these to find its shared libraries.
_LOADER_VARIABLES = ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")


class ManagedProcess:
    """A child program that leaves no descendant behind. Create one with `start`, and use it in `async with`.

    The program runs in its own session, as the child of a subreaper process (see `subreaper`). The subreaper kills all
    descendants, even those that left the process group, when the program exits, is stopped or is killed. It also does
    so if the service dies, even by SIGKILL. Leaving the context calls `aclose`.

    Attributes:
        stdin, stdout, stderr: The streams that were started with `asyncio.subprocess.PIPE`, otherwise None.
    """

    def __init__(
        self, transport: asyncio.SubprocessTransport, protocol: "_ExitAwareProtocol", stop_timeout_s: float
    ) -> None:
        self.stdin = protocol.stdin
        self.stdout = protocol.stdout
        self.stderr = protocol.stderr
        self._transport = transport
        self._stop_timeout_s = stop_timeout_s
        self._subreaper_pid = transport.get_pid()
        self._pid: int | None = None
        self._exited = protocol.exited
        self._exited.add_done_callback(self._kill_group_if_subreaper_was_killed)

    @classmethod
    async def start(
        cls,
        command: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        stdin: Redirect = asyncio.subprocess.DEVNULL,
        stdout: Redirect = None,
        stderr: Redirect = None,
        pass_fds: Sequence[int] = (),
        stop_timeout_s: float = 0,
    ) -> Self:
        """Start `command`, and return once it is executing. The parameters are those of `subprocess.Popen`.

        Args:
            stop_timeout_s: The time between SIGTERM and SIGKILL, in `stop` and when the service dies. With 0 the
                program is killed at once.

        Raises:
            OSError: If the program cannot be executed.
        """
        loop = asyncio.get_running_loop()
        parameters = (os.getpid(), stop_timeout_s, list(command), dict(os.environ if env is None else env))
        control, remote_control = socket.socketpair()
        with control:
            with remote_control:
                # Without `site` (-S), the interpreter starts in a few milliseconds whatever is installed.
                transport, protocol = await loop.subprocess_exec(
                    _ExitAwareProtocol,
                    *(sys.executable, "-I", "-S", subreaper.__file__, str(remote_control.fileno())),
                    env={name: os.environ[name] for name in _LOADER_VARIABLES if name in os.environ},
                    cwd=cwd,
                    stdin=stdin,
                    stdout=stdout,
                    stderr=stderr,
                    pass_fds=[remote_control.fileno(), *pass_fds],
                    start_new_session=True,
                )
            process = cls(transport, protocol, stop_timeout_s)
            try:
                await process._execute(control, marshal.dumps(parameters), program=command[0])
            except BaseException:
                await process.aclose()
                raise
        return process

    @property
    def pid(self) -> int:
        """The process ID of the program, which is also the ID of its process group."""
        assert self._pid is not None
        return self._pid

    @property
    def exit_code(self) -> int | None:
        """None while the program runs. If signal N ended it, the code is 128 + N, as in a shell."""
        code = self._transport.get_returncode()
        return code if code is None or code >= 0 else 128 - code

    async def wait(self, timeout_s: float | None = None) -> int | None:
        """Wait until the program and all its descendants have exited. Return `exit_code`, or None after `timeout_s`."""
        await asyncio.wait([self._exited], timeout=timeout_s)
        return self.exit_code

    async def stop(self) -> None:
        """Send SIGTERM to the program's process group and wait. Kill all descendants after `stop_timeout_s`."""
        self._signal_subreaper(subreaper.STOP_SIGNAL)
        await self.wait(self._stop_timeout_s + _KILL_TIMEOUT_S)

    def kill(self) -> None:
        """Kill the program and all its descendants, without waiting for them."""
        self._signal_subreaper(subreaper.KILL_SIGNAL)

    async def aclose(self) -> None:
        """Kill whatever still runs, wait for it, and close the pipes. Cancellation interrupts only the wait."""
        self.kill()
        # Closing the transport earlier would kill the subreaper before it has killed the descendants.
        self._exited.add_done_callback(lambda _: self._transport.close())
        if await self.wait(_KILL_TIMEOUT_S) is None:
            log.warning("process %s or a descendant is still running %d s after SIGKILL", self._pid, _KILL_TIMEOUT_S)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _execute(self, control: socket.socket, parameters: bytes, program: str) -> None:
        """Send `parameters` to the subreaper and read its reply (see `subreaper.main`)."""
        loop = asyncio.get_running_loop()
        control.setblocking(False)
        await loop.sock_sendall(control, parameters)
        reply = b""
        while chunk := await loop.sock_recv(control, 64):
            reply += chunk
        match [int(field) for field in reply.split()]:
            case [pid]:
                self._pid = pid
            case [_, error_number]:
                raise OSError(error_number, os.strerror(error_number), program)
            case _:
                raise ChildProcessError(f"the subreaper process exited before it started {program!r}")

    def _signal_subreaper(self, signal_number: int) -> None:
        if self.exit_code is None:  # After the exit, another process may have the same ID.
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._subreaper_pid, signal_number)

    def _kill_group_if_subreaper_was_killed(self, _: object) -> None:
        """Kill the program's process group if the subreaper could not, for example because the OOM killer ended it."""
        if self._pid is not None and (self._transport.get_returncode() or 0) < 0:
            subreaper.signal_process_group(self._pid, signal.SIGKILL)


class _ExitAwareProtocol(asyncio.subprocess.SubprocessStreamProtocol):
    """Reports a process's exit immediately. `asyncio.subprocess.Process.wait` can block until all pipes are drained."""

    stdin: asyncio.StreamWriter | None
    stdout: asyncio.StreamReader | None
    stderr: asyncio.StreamReader | None

    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        super().__init__(_STREAM_BUFFER_BYTES, loop)
        self.exited: asyncio.Future[None] = loop.create_future()

    def process_exited(self) -> None:
        super().process_exited()
        self.exited.set_result(None)


def schedule_exit(seconds: float, code: int) -> threading.Timer:
    """Exit this process with `code` after `seconds`, without any clean-up, unless the returned timer is cancelled."""
    timer = threading.Timer(seconds, os._exit, [code])
    timer.daemon = True
    timer.start()
    return timer

"""The bubblewrap sandbox: one CPython process in its own namespaces, suspended between calls.

The sandbox needs no `ManagedProcess`, because bwrap already gives the same guarantee. `--die-with-parent` ends the
sandbox with its owner, and the kernel then kills every process in the sandbox's PID namespace.
"""

import codecs
import contextlib
import json
import os
import select
import shutil
import signal
import socket
import struct
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from .....errors import format_exception
from .....runtime.subreaper import signal_process_group
from ....protocol import EnvironmentFailure
from .mounts import PACKAGES_DIRECTORY, build_sandbox_layout
from .protocol import SandboxLostError, SandboxOptions, SandboxTimeoutError
from .seccomp import compile_seccomp_filter
from .usage import SAMPLE_INTERVAL_S, CallTimer, count_inodes

_START_TIMEOUT_S = 300
_CREDENTIALS = struct.Struct("iII")
# The seccomp filter forbids threads, which numpy's libraries would otherwise try to start.
_SANDBOX_ENV = {"HOME": "/tmp", "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


class BubblewrapSandbox:
    """A `Sandbox` that runs runner.py under bwrap. A control socket carries the code, and a pipe the output."""

    def __init__(self, options: SandboxOptions) -> None:
        self._options = options
        self._process_group_id: int | None = None
        self._scratch_fd: int | None = None
        command = _build_command(options)
        with tempfile.TemporaryFile(buffering=0) as seccomp_file, tempfile.TemporaryFile() as info_file:
            seccomp_file.write(compile_seccomp_filter())
            seccomp_file.seek(0)
            command[1:1] = ["--seccomp", str(seccomp_file.fileno()), "--info-fd", str(info_file.fileno())]
            self._start_process(command, [seccomp_file.fileno(), info_file.fileno()])
            try:
                self._runner_pid = self._wait_for_runner()
                info_file.seek(0)
                self._process_group_id = json.load(info_file)["child-pid"]
                self._scratch_fd = os.open(f"/proc/{self._runner_pid}/root/tmp", os.O_PATH)
                self._signal_sandbox(signal.SIGSTOP)
            except OSError as error:
                self._process.kill()
                reason = self._process.communicate()[0].decode(errors="replace").strip() or error
                self._control.close()
                hint = "It needs bubblewrap 0.8 or later, and the right to create user namespaces"
                raise EnvironmentFailure(f"the bubblewrap sandbox did not start: {reason}. {hint}") from None

    def run(self, code: str, write: Callable[[str], None]) -> None:
        """Resume the sandbox and execute `code`, passing its output to `write`."""
        timer = CallTimer(self._runner_pid)
        self._signal_sandbox(signal.SIGCONT)
        try:
            self._control.sendall(json.dumps(code).encode() + b"\n")
        except OSError:
            raise SandboxLostError("The interpreter has ended.") from None
        self._forward_output(write, timer)

    def close(self) -> None:
        """Kill the sandbox and wait for bwrap to exit."""
        with self._process, self._control:
            if self._scratch_fd is not None:
                os.close(self._scratch_fd)
            if self._process_group_id:
                self._signal_sandbox(signal.SIGKILL)
            else:
                self._process.kill()

    def _start_process(self, command: list[str], pass_fds: list[int]) -> None:
        try:
            self._control, remote_control = socket.socketpair()
            self._control.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            with remote_control:
                self._process = subprocess.Popen(
                    command,
                    stdin=remote_control.fileno(),
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    env=_SANDBOX_ENV,
                    pass_fds=pass_fds,
                )
        except OSError as error:
            raise EnvironmentFailure(f"the bubblewrap sandbox did not start. {format_exception(error)}") from None

    def _wait_for_runner(self) -> int:
        """Wait until the runner is ready, and return its process ID on the host. Raise OSError if it does not start."""
        self._control.settimeout(_START_TIMEOUT_S)
        data, ancillary_data, _, _ = self._control.recvmsg(1, socket.CMSG_SPACE(_CREDENTIALS.size))
        self._control.settimeout(None)
        if not data:
            raise ConnectionError("the interpreter has ended")
        return int(_CREDENTIALS.unpack(ancillary_data[0][2])[0])

    def _forward_output(self, write: Callable[[str], None], timer: CallTimer) -> None:
        """Pass output to `write` until the runner is ready for more code, then suspend the sandbox.

        Raises:
            SandboxLostError: If the runner exits or exceeds a limit.
        """
        assert self._process.stdout
        output_fd = self._process.stdout.fileno()
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        poller = select.poll()
        poller.register(output_fd, select.POLLIN)
        poller.register(self._control, select.POLLIN)
        while True:
            ready_fds = dict(poller.poll(SAMPLE_INTERVAL_S * 1000))
            timer.sample(lambda: poller.poll(0))
            self._enforce_limits(timer)
            if output_fd in ready_fds:  # Drain the output first, so that none of it is attributed to the next call.
                data = os.read(output_fd, 1 << 16)
                if not data:
                    raise self._make_exit_error(timer)
                write(decoder.decode(data))
            elif ready_fds:
                if not self._receive_ready_byte():
                    raise self._make_exit_error(timer)
                self._signal_sandbox(signal.SIGSTOP)
                return

    def _enforce_limits(self, timer: CallTimer) -> None:
        """Raise SandboxLostError if the code exceeds `total_timeout_s` or `max_files`."""
        assert self._scratch_fd is not None
        if timer.elapsed_s > self._options.total_timeout_s:
            raise SandboxTimeoutError(self._options)
        if count_inodes(self._scratch_fd) > self._options.max_files:  # bwrap cannot set the nr_inodes of a tmpfs.
            raise SandboxLostError(f"OSError: the code created more than {self._options.max_files} files.")

    def _receive_ready_byte(self) -> bool:
        """Read the byte with which the runner requests more code. Return False if it has closed the socket."""
        with contextlib.suppress(ConnectionError):
            return bool(self._control.recv(1))
        return False

    def _make_exit_error(self, timer: CallTimer) -> SandboxLostError:
        """Return the error that explains the runner's exit. SIGPROF means that it exceeded its CPU time limit."""
        while self._process.poll() is None:  # The code may have closed the descriptors without exiting.
            time.sleep(SAMPLE_INTERVAL_S)
            timer.sample(lambda: False)
            self._enforce_limits(timer)
        if self._process.returncode == 128 + signal.SIGPROF:
            return SandboxTimeoutError(self._options)
        return SandboxLostError("The interpreter has ended.")

    def _signal_sandbox(self, signal_number: int) -> None:
        if self._process_group_id and self._process.poll() is None:
            signal_process_group(self._process_group_id, signal_number)


def _build_command(options: SandboxOptions) -> list[str]:
    """Return the bwrap command line that starts the runner with the limits in `options`."""
    bwrap = shutil.which("bwrap")
    if not bwrap:
        raise EnvironmentFailure("the bubblewrap sandbox needs the program bwrap; install the package bubblewrap")
    executable, mounts = build_sandbox_layout(options.interpreter, options.packages)
    runner_source = Path(__file__).with_name("runner.py").read_text(encoding="utf-8")
    return [
        *(bwrap, "--unshare-all", "--unshare-user", "--uid", "65534", "--gid", "65534", "--cap-drop", "ALL"),
        *("--hostname", "sandbox", "--new-session", "--die-with-parent"),
        *("--size", str(options.scratch_mb << 20), "--tmpfs", "/tmp", *mounts, "--remount-ro", "/", "--chdir", "/tmp"),
        *(executable, "-I", "-S", "-B", "-u", "-X", "utf8", "-c", runner_source),
        *(str(options.timeout_s), str(options.memory_mb << 20), PACKAGES_DIRECTORY),
    ]

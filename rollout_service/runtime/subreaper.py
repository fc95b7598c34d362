"""A subreaper: a parent process that kills all descendants of its child, even those that left the process group.

`ManagedProcess` runs this file as a script, in many cases once per episode. To start quickly, it imports only a few
standard modules and nothing from this package.

Adopting orphans and detecting the parent's death require Linux. On other systems only the child's process group is
killed, and only while the parent is alive to request it.
"""

# ruff: noqa: PTH123, PTH208  # Importing pathlib would slow down every start.

import ctypes
import marshal
import os
import signal
import sys

STOP_SIGNAL = signal.SIGTERM
"""Asks the subreaper to stop its child gracefully. The subreaper also receives it when its parent dies."""
KILL_SIGNAL = signal.SIGALRM
"""Asks the subreaper to kill all descendants now. Its own timer raises this signal when a graceful stop times out."""

_HANDLED_SIGNALS = {signal.SIGCHLD, STOP_SIGNAL, KILL_SIGNAL}
_STDERR_FD = 2
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def set_parent_death_signal(signal_number: int) -> None:
    """Make the kernel send `signal_number` to this process when its parent dies. Only Linux supports this."""
    _call_prctl(_PR_SET_PDEATHSIG, signal_number)


def start_child_session() -> None:
    """Move this process into a new session and process group, and make the kernel kill it when its parent dies."""
    os.setsid()
    set_parent_death_signal(signal.SIGKILL)


def fork_with_subreaper(parent_pid: int, stop_timeout_s: float = 0) -> None:
    """Fork, and return only in the child. The calling process becomes the child's subreaper.

    The subreaper waits until the child exits or must be stopped, kills all remaining descendants, and exits with the
    child's exit code, or with 128 + N for signal N.

    Args:
        parent_pid: The parent of the calling process. The child is stopped when this process dies.
        stop_timeout_s: The time between SIGTERM and SIGKILL when the child is stopped. With 0 it is killed at once.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED_SIGNALS)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    set_parent_death_signal(STOP_SIGNAL)
    if os.getppid() != parent_pid:  # The parent died before the signal was registered.
        os._exit(1)
    _call_prctl(_PR_SET_CHILD_SUBREAPER, 1)
    child_pid = os.fork()
    if child_pid == 0:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _HANDLED_SIGNALS)
        start_child_session()
        return
    _close_inherited_fds()
    exit_code = _wait_for_child(child_pid, stop_timeout_s)
    _kill_descendants(child_pid)
    os._exit(exit_code if exit_code >= 0 else 128 - exit_code)


def signal_process_group(group_id: int, signal_number: int) -> None:
    """Send a signal to a process group. Do nothing if the group no longer exists or belongs to another user."""
    try:
        os.killpg(group_id, signal_number)
    except (ProcessLookupError, PermissionError):
        return


def _call_prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _close_inherited_fds() -> None:
    """Close all file descriptors except stderr, so that a peer sees EOF as soon as the child closes its copy."""
    for fd in map(int, os.listdir("/dev/fd")):
        if fd != _STDERR_FD:
            os.closerange(fd, fd + 1)  # Unlike os.close, this accepts the listing's own descriptor, which is closed.


def _wait_for_child(child_pid: int, stop_timeout_s: float) -> int:
    """Reap orphans until the child exits or must be killed. Return its exit code, which is -N for signal N."""
    is_stopping = False
    while True:
        signal_number = signal.sigwait(_HANDLED_SIGNALS)
        if signal_number == signal.SIGCHLD:
            exit_code = _reap_children(child_pid)
            if exit_code is not None:
                return exit_code
        elif signal_number == KILL_SIGNAL or not stop_timeout_s:
            return -signal.SIGKILL
        elif not is_stopping:
            is_stopping = True
            signal_process_group(child_pid, signal.SIGTERM)
            signal.setitimer(signal.ITIMER_REAL, stop_timeout_s)


def _reap_children(child_pid: int) -> int | None:
    """Reap the children that have exited. Return the exit code of `child_pid` if it is one of them."""
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == 0:
            return None
        if pid == child_pid:
            return os.waitstatus_to_exitcode(status)


def _kill_descendants(child_pid: int) -> None:
    """Kill and reap all descendants, except those that run as another user and cannot be signalled."""
    signal_process_group(child_pid, signal.SIGKILL)
    while True:
        try:
            reaped_pid, _ = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:  # No children remain.
            return
        if reaped_pid:
            continue
        killed_pids = [pid for pid in _list_child_pids() if _try_kill(pid)]
        if not killed_pids:
            return
        for pid in killed_pids:
            os.waitpid(pid, 0)  # The kernel then reparents its children to this process.


def _list_child_pids() -> list[int]:
    if sys.platform != "linux":
        return []
    own_pid = os.getpid()
    return [int(name) for name in os.listdir("/proc") if name.isdigit() and _read_parent_pid(name) == own_pid]


def _read_parent_pid(pid: str) -> int | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat_file:
            fields_after_name = stat_file.read().rpartition(b")")[2].split()
    except OSError:  # The process has exited.
        return None
    return int(fields_after_name[1]) if fields_after_name else None


def _try_kill(pid: int) -> bool:
    try:
        os.kill(pid, signal.SIGKILL)
    except PermissionError:
        return False
    return True


def main() -> None:
    """Run a command under a subreaper. The only argument is the descriptor of a socket to `ManagedProcess`.

    The socket delivers the parameters. The reply is the command's process ID, followed by an errno if exec fails. A
    successful exec closes the socket.
    """
    control_fd = int(sys.argv[1])
    os.set_inheritable(control_fd, False)
    try:
        with open(control_fd, "rb", closefd=False) as control:
            parent_pid, stop_timeout_s, command, env = marshal.load(control)
    except EOFError:  # The parent died or cancelled the start.
        os._exit(1)
    fork_with_subreaper(parent_pid, stop_timeout_s)
    for signal_number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would preserve that.
        signal.signal(signal_number, signal.SIG_DFL)
    os.write(control_fd, b"%d" % os.getpid())
    try:
        os.execvpe(command[0], command, env)
    except OSError as error:
        os.write(control_fd, f" {error.errno}".encode())
        os._exit(127)


if __name__ == "__main__":
    main()

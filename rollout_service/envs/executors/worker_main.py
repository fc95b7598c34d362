"""The fork server's program. It loads an environment, then forks an `InstanceWorker` for each socket it receives."""

import contextlib
import gc
import os
import pickle
import random
import signal
import socket
import sys
from typing import Any

import numpy as np

from ...runtime.subreaper import fork_with_subreaper, signal_process_group, start_child_session
from ...settings import EnvSettings
from ..loading import build_environment, load_target
from ..spec import EnvironmentSpec
from .instance_worker import InstanceWorker

_PID_PRUNE_INTERVAL = 1024


def _find_random_generators() -> list[Any]:
    """Return every random generator in this process, whichever module or object holds it."""
    generator_types = (random.Random, np.random.RandomState, np.random.Generator)
    return [value for value in gc.get_objects() if issubclass(type(value), generator_types)]


def _reseed_generators(generators: list[Any]) -> None:
    """Reseed `generators` and the global ones. Otherwise all episodes of a group would draw the same numbers."""
    for generator in (random, np.random, *generators):
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)().state
        else:
            generator.seed()
    torch = sys.modules.get("torch")
    if torch:
        torch.seed()


def _is_running_child(pid: int) -> bool:
    """Return whether `pid` is a running child. The result is False if an unrelated process has reused the ID."""
    try:
        return os.waitpid(pid, os.WNOHANG)[0] == 0
    except ChildProcessError:
        return False


def _run_worker(spec: EnvironmentSpec, connection_fd: int, fork_server_pid: int) -> None:
    """Serve one instance in a forked process, then kill that process's group."""
    if spec.is_agent:  # An agent's shell tools often start their own sessions, which a group kill would miss.
        fork_with_subreaper(fork_server_pid)
    else:
        start_child_session()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.set_inheritable(connection_fd, False)
    with contextlib.suppress(ConnectionError):
        InstanceWorker(spec).serve(socket.socket(fileno=connection_fd))
    os.killpg(0, signal.SIGKILL)


def _serve_fork_requests(spec: EnvironmentSpec, control: socket.socket) -> None:
    """Fork a worker for each descriptor that arrives on `control`. At EOF, kill the workers' process groups."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the workers.
    generators = _find_random_generators()
    worker_pids: list[int] = []
    fork_server_pid = os.getpid()
    gc.freeze()  # Garbage collection in a worker would otherwise copy the pages that it shares with this process.
    while received_fds := socket.recv_fds(control, 1, 1)[1]:
        (connection_fd,) = received_fds
        worker_pid = os.fork()
        if worker_pid == 0:
            try:
                control.close()
                _reseed_generators(generators)
                _run_worker(spec, connection_fd, fork_server_pid)
            finally:
                os._exit(1)
        os.close(connection_fd)
        if spec.is_agent:  # The agent's subreaper kills its descendants when this process exits.
            continue
        worker_pids.append(worker_pid)
        if len(worker_pids) % _PID_PRUNE_INTERVAL == 0:
            worker_pids = list(filter(_is_running_child, worker_pids))
    # On Linux this process's subreaper would also do this. Other systems have nothing else that kills the workers.
    for worker_pid in filter(_is_running_child, worker_pids):
        signal_process_group(worker_pid, signal.SIGKILL)


def main() -> None:
    """Run the fork server. The argument is the control socket's descriptor, and stdin delivers the settings."""
    control = socket.socket(fileno=int(sys.argv[1]))
    import_paths, name, settings_values = pickle.load(sys.stdin.buffer)
    sys.path[:] = import_paths
    settings = EnvSettings(**settings_values)
    spec = build_environment(name, load_target(name, settings), settings)
    preload = getattr(spec.cls, "_before_forks", None)  # This hook does slow imports that the service does not need.
    if preload:
        preload(settings)
    _serve_fork_requests(spec, control)


if __name__ == "__main__":
    main()

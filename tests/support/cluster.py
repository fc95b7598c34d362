"""Runs replicas as processes behind nginx with the configuration in deploy/. All servers listen on loopback."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx

from tests.support.programs import ROOT, skip_if_missing
from tests.support.waiting import TIMEOUT_S, wait_until_sync


def get_http_status(url):
    """Return the status code of a GET request to `url`, or None if there is no response."""
    with contextlib.suppress(httpx.TransportError):
        return _probe_client.get(url).status_code
    return None


_probe_client = httpx.Client(timeout=10, limits=httpx.Limits(max_keepalive_connections=0))


@contextlib.contextmanager
def reserve_port():
    """Yield a port that is bound but not listening, so that a server can rebind it and no other socket gets it."""
    with socket.socket() as reserved_socket:
        reserved_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved_socket.bind(("127.0.0.1", 0))
        yield reserved_socket.getsockname()[1]


class RestartableProcess:
    """A process that runs `command` in the directory of its `log` file, with extra environment `variables`."""

    def __init__(self, log, *command, **variables):
        self.log = log
        self._command = list(map(str, command))
        # Without cached bytecode, each start would spend most of its time compiling.
        self._environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": ""} | variables

    def start(self):
        with self.log.open("a") as output:
            self.popen = subprocess.Popen(
                self._command, cwd=self.log.parent, env=self._environment, stdout=output, stderr=output
            )

    def stop(self, signal_number=signal.SIGKILL):
        """Send `signal_number`, wait for the process to exit, and return its exit code."""
        self.popen.send_signal(signal_number)
        return self.popen.wait(TIMEOUT_S)

    def assert_alive(self):
        assert self.popen.poll() is None, (
            f"{self.log} exited with code {self.popen.returncode}:\n{self.log.read_text()[-3000:]}"
        )

    def wait_for(self, url):
        """Wait until `url` responds with status 200. Fail if the process exits."""
        wait_until_sync(lambda: self.assert_alive() or get_http_status(url) == 200, f"{url} (see {self.log})")


class ServerProcess(RestartableProcess):
    """A server started as `python -m ARGUMENTS --port PORT`, which is ready when `probe_path` returns 200."""

    def __init__(self, log, port, probe_path, *arguments, **variables):
        super().__init__(log, sys.executable, "-m", *arguments, "--port", port, **variables)
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self._probe_path = probe_path

    def wait_until_ready(self):
        self.wait_for(self.url + self._probe_path)


@contextlib.contextmanager
def start_process(process, stop_signal=signal.SIGKILL):
    """Start and yield `process`, and stop it with `stop_signal` on exit."""
    process.start()
    try:
        yield process
    finally:
        process.stop(stop_signal)


@contextlib.contextmanager
def start_server_process(log, probe_path, *arguments, **variables):
    """Yield a `ServerProcess` without waiting until it is ready, so that several can start concurrently."""
    with (
        reserve_port() as port,
        start_process(ServerProcess(log, port, probe_path, *arguments, **variables)) as process,
    ):
        yield process


def start_replica(log, **settings):
    """Return a context manager that runs `rollout serve` with `settings`."""
    variables = {f"ROLLOUT_{name.upper()}": str(value) for name, value in settings.items()}
    return start_server_process(log, "/readyz", "rollout_service", "serve", **variables)


def make_nginx_config(directory, port, replica_ports):
    """Return deploy/nginx.conf with loopback addresses and with its paths in `directory`."""
    text = (ROOT / "deploy/nginx.conf").read_text().replace("/tmp/", f"{directory}/")
    text, listener_count = re.subn(r"listen 8700;", f"listen 127.0.0.1:{port};", text)
    text, resolver_count = re.subn(r"resolver .*;", "", text)
    servers = re.search(r"(?: *server rollout-\d:8700 resolve(.*)\n)+", text)
    assert listener_count == resolver_count == 1 and servers
    return text.replace(
        servers[0], "".join(f"server 127.0.0.1:{replica_port}{servers[1]}\n" for replica_port in replica_ports)
    )


@contextlib.contextmanager
def start_nginx(log, replica_ports):
    """Start nginx as a proxy for `replica_ports`, and yield its URL."""
    binary = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin") or skip_if_missing("nginx")
    with tempfile.TemporaryDirectory() as directory, reserve_port() as port:
        Path(directory).chmod(0o755)  # Under root, the nginx workers run as another user.
        config = Path(directory, "nginx.conf")
        config.write_text(make_nginx_config(directory, port, replica_ports))
        with start_process(
            RestartableProcess(log, binary, "-e", "stderr", "-c", config, "-g", "daemon off;"), signal.SIGTERM
        ) as process:
            wait_until_sync(lambda: process.assert_alive() or Path(directory, "nginx.pid").exists(), "nginx to listen")
            yield f"http://127.0.0.1:{port}"

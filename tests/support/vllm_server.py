"""Starts a real vLLM server on loopback."""

import contextlib
import os
import shlex
import signal
import socket
import subprocess
import time

import httpx

from tests.support.models import SMOLLM

STARTUP_TIMEOUT_S = 600


@contextlib.contextmanager
def start_vllm(command, log_directory, model=SMOLLM, flags=(), dev_mode=False):
    """Run `command` with `model` on a free port, and yield its URL once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    arguments = [*shlex.split(command), str(model), *flags, "--host", "127.0.0.1", "--port", str(port)]
    environment = os.environ | {"VLLM_SERVER_DEV_MODE": str(int(dev_mode))}
    log_path = log_directory / "vllm.log"
    with log_path.open("w") as output:
        process = subprocess.Popen(arguments, env=environment, stdout=output, stderr=output, start_new_session=True)
    try:
        deadline = time.monotonic() + STARTUP_TIMEOUT_S
        while not _is_healthy(url):
            assert process.poll() is None and time.monotonic() < deadline, log_path.read_text()[-3000:]
            time.sleep(0.5)
        yield url
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _is_healthy(url):
    try:
        return httpx.get(f"{url}/health").is_success
    except httpx.TransportError:
        return False

"""Small real servers and environments for the adapter tests, written with each framework's public API."""

import contextlib
import socket
import subprocess
import sys
from pathlib import Path

from tests.support.programs import ROOT

SERVERS_DIRECTORY = Path(__file__).parent


@contextlib.contextmanager
def start_server(*command):
    """Run `command` with the descriptor of a loopback listener appended, and yield its process with a `url`."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = subprocess.Popen([*command, str(listener.fileno())], pass_fds=[listener.fileno()])
        process.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    with process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def reserve_closed_port():
    """Yield the URL of a bound loopback port that refuses connections."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


MCP_SERVER_COMMAND = [sys.executable, str(SERVERS_DIRECTORY / "mcp_counter.py")]
OPENENV_PYTHON = ROOT / ".venv-openenv/bin/python"

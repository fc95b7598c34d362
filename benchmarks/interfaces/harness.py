"""Runs a service and its engine as processes, and measures wall time and the service's CPU time."""

import contextlib
import sys
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from rollout_client import Client
from tests.support.cluster import start_replica, start_server_process

from ..processes import get_cpu_seconds
from . import tools

CONFIG = f"""
env.async = "{tools.__name__}:AsyncSearchEnvironment"
env.sync = "{tools.__name__}:SyncSearchEnvironment"
env.isolated = {{target = "{tools.__name__}:SyncSearchEnvironment", isolated = true}}
env.mcp.options = {{command = ["{sys.executable}", "{tools.__file__}"], shared = true}}
"""


@dataclass
class BenchmarkHarness:
    """Starts services in `directory` on the engine at `engine_url`. `scale` multiplies all task counts."""

    directory: Path
    engine_url: str
    scale: float

    def scale_count(self, count):
        """Return `count` multiplied by `scale`, and at least 1."""
        return max(1, round(count * self.scale))

    @contextlib.contextmanager
    def start_service(self, **settings):
        """Start a service with `settings` and a new store, and yield its URL."""
        config = self.directory / "config.toml"
        config.write_text(CONFIG)
        defaults = {"model": self.directory, "engine": self.engine_url, "store": f"sqlite:///{uuid.uuid4().hex}.db"}
        with start_replica(self.directory / "service.log", config=config, **defaults | settings) as self.service:
            self.service.wait_for(self.service.url + ("/healthz" if settings.get("engine") == "later" else "/readyz"))
            yield self.service.url

    def create_client(self):
        return Client(self.service.url)

    @contextlib.contextmanager
    def measure_time(self):
        """Yield an object whose `wall` and `cpu` attributes are set to the elapsed seconds on exit."""
        elapsed = SimpleNamespace()
        pid = self.service.popen.pid
        start_cpu_s = get_cpu_seconds(pid)
        start_time = time.perf_counter()
        yield elapsed
        elapsed.wall = time.perf_counter() - start_time
        elapsed.cpu = get_cpu_seconds(pid) - start_cpu_s


@contextlib.contextmanager
def start_harness(directory, scale):
    """Start the scripted engine, and yield a harness for it."""
    with start_server_process(directory / "engine.log", "/health", f"{__package__}.engine", directory) as engine:
        engine.wait_until_ready()
        yield BenchmarkHarness(directory, engine.url, scale)


def make_task(index, turn_count, kind="code", env="async", **fields):
    args = {} if env == "mcp" else {"kind": kind}
    return {
        "prompt": f"Look up item {index}.",
        "env": env,
        "args": args,
        "n": 4,
        "budget": {"max_turns": turn_count},
    } | fields


def print_header(*columns):
    print(f"\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")


def print_row(*cells):
    print(f"| {' | '.join(map(_format_cell, cells))} |", flush=True)


def _format_cell(cell):
    return f"{float(f'{cell:.3g}'):g}" if isinstance(cell, float) else str(cell)

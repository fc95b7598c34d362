"""Starts the processes of a benchmark and measures their resource usage."""

import contextlib
import subprocess
import sys
from pathlib import Path

import psutil


@contextlib.contextmanager
def start_module(*arguments):
    """Run `python -m ARGUMENTS` with piped stdin and stdout, and terminate it on exit."""
    command = [sys.executable, "-m", *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def get_cpu_seconds(pid):
    """Return the user and system time of the process `pid` and its descendants, including reaped ones."""
    return sum(sum(process.cpu_times()[:4]) for process in _get_process_tree(pid))


def get_peak_memory_mb(pid):
    """Return the sum of the peak resident set sizes of the process `pid` and its running descendants."""
    statuses = [Path(f"/proc/{process.pid}/status").read_text() for process in _get_process_tree(pid)]
    return sum(int(status.partition("VmHWM:")[2].split()[0]) for status in statuses if "VmHWM:" in status) // 1024


def _get_process_tree(pid):
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]

"""Checks whether processes are running."""

import psutil


def is_process_running(pid):
    """Return whether the process `pid` exists and is not a zombie."""
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def read_running_pids(pid_file):
    """Return the process IDs in `pid_file` that are running. A missing file has none."""
    pids = map(int, pid_file.read_text().split()) if pid_file.exists() else []
    return [pid for pid in pids if is_process_running(pid)]

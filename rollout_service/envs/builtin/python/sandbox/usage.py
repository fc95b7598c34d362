"""Measures the time and the files that a bubblewrap sandbox uses, from outside it."""

import os
import time
from collections.abc import Callable
from pathlib import Path

SAMPLE_INTERVAL_S = 0.02
_BLOCKED_STATES = ("S", "T")
_STATE_FIELD = 0
_CPU_TIME_FIELDS = slice(11, 13)


class CallTimer:
    """Measures one call in process `pid`: its CPU time plus the time that it sleeps.

    The time that it waits for a CPU or a disk is excluded, so the machine's load does not affect the result.
    """

    def __init__(self, pid: int) -> None:
        self._stat_path = Path(f"/proc/{pid}/stat")
        self._start_cpu_s = self._read_stat()[1]
        self._cpu_s = 0.0
        self._sleep_s = 0.0
        self._sample_time = time.monotonic()
        self._was_blocked = False

    @property
    def elapsed_s(self) -> float:
        return self._cpu_s + self._sleep_s

    def sample(self, is_waiting_for_host: Callable[[], object]) -> None:
        """Update `elapsed_s`, at most once per `SAMPLE_INTERVAL_S`.

        A blocked process is not sleeping if `is_waiting_for_host()` is true, as it is when its output is unread.
        """
        interval_s = time.monotonic() - self._sample_time
        if interval_s < SAMPLE_INTERVAL_S:
            return
        self._sample_time += interval_s
        state, total_cpu_s = self._read_stat()
        is_blocked = state in _BLOCKED_STATES and not is_waiting_for_host()
        cpu_s = max(self._cpu_s, total_cpu_s - self._start_cpu_s)
        if is_blocked:  # A late sample says nothing about the whole interval, unless the process has not run in it.
            self._sleep_s += interval_s if self._was_blocked and cpu_s == self._cpu_s else SAMPLE_INTERVAL_S
        self._cpu_s = cpu_s
        self._was_blocked = is_blocked

    def _read_stat(self) -> tuple[str, float]:
        """Return the state of the process and its total CPU time, or ("", 0) if it has exited."""
        try:
            fields = self._stat_path.read_bytes().rpartition(b")")[2].decode().split()
        except (FileNotFoundError, ProcessLookupError):
            return "", 0
        return fields[_STATE_FIELD], sum(map(int, fields[_CPU_TIME_FIELDS])) / os.sysconf("SC_CLK_TCK")


def count_inodes(directory_fd: int) -> int:
    """Return the number of files, directories and links on the file system of `directory_fd`."""
    statistics = os.fstatvfs(directory_fd)
    return statistics.f_files - statistics.f_ffree

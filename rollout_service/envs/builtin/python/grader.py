"""Grade answers with math-verify, on the main thread of a forked process with CPU time and memory limits."""

import contextlib
import os
import resource
import signal
from pathlib import Path
from typing import BinaryIO

from ....errors import format_exception
from ....runtime.subreaper import set_parent_death_signal
from .equivalence import GoldAnswer

_MEMORY_LIMIT_BYTES = 1 << 30
_GOLD_PARSED = "gold parsed\n"
_CORRECT = "correct"
_INCORRECT = "incorrect"


class GraderError(Exception):
    """The grader produced no verdict. This is distinct from an incorrect answer."""


def is_answer_correct(gold: str | float, completion: str, timeout_s: float) -> bool:
    """Return whether the answer in `completion` is equivalent to `gold`.

    Parsing `gold` and grading `completion` each get `timeout_s` of CPU time. A completion that exceeds it is incorrect.

    Raises:
        GraderError: If `gold` cannot be parsed, or the grader fails.
    """
    read_fd, write_fd = os.pipe()
    with os.fdopen(read_fd, "rb") as report_reader:
        with os.fdopen(write_fd, "wb", buffering=0) as report_writer:
            child_pid = os.fork()
            if child_pid == 0:
                try:
                    _grade_in_child(gold, completion, timeout_s, report_writer)
                finally:
                    os._exit(0)
        try:
            report = report_reader.read().decode(errors="replace")
        except BaseException:
            os.kill(child_pid, signal.SIGKILL)
            raise
        finally:
            exit_code = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
    timed_out = exit_code == -signal.SIGPROF
    verdict = report.removeprefix(_GOLD_PARSED)
    if verdict in (_CORRECT, _INCORRECT) or (timed_out and report == _GOLD_PARSED):
        return verdict == _CORRECT
    if verdict:
        reason = verdict
    elif timed_out:
        reason = f"parsing it exceeded grader_timeout_s={timeout_s:g}"
    else:
        reason = f"the grader died with status {exit_code}"
    raise GraderError(f"cannot grade against the answer {gold!r:.80}: {reason}")


def warm_up_grader() -> None:
    """Compile math-verify's patterns and fill its parser caches, so that later forks inherit them."""
    for gold, completion in [("84", "It is 85."), (r"\frac{\sqrt{2}}{2}", r"\boxed{x^2 + 0.5\pi}")]:
        GoldAnswer(gold).matches_completion(completion)


def _grade_in_child(gold: str | float, completion: str, timeout_s: float, report_writer: BinaryIO) -> None:
    """Write `_GOLD_PARSED` and then the verdict to `report_writer`, or the exception if either step fails."""
    try:
        set_parent_death_signal(signal.SIGKILL)
        _limit_memory()
        signal.setitimer(signal.ITIMER_PROF, timeout_s)
        expected = GoldAnswer(gold)
        report_writer.write(_GOLD_PARSED.encode())
        signal.setitimer(signal.ITIMER_PROF, timeout_s)
        is_correct = False
        with contextlib.suppress(MemoryError, RecursionError, OverflowError):  # The model's answer is too large.
            is_correct = expected.matches_completion(completion)
        report_writer.write((_CORRECT if is_correct else _INCORRECT).encode())
    except BaseException as error:
        report_writer.write(format_exception(error)[:500].encode())


def _limit_memory() -> None:
    """Limit the address space to its current size plus `_MEMORY_LIMIT_BYTES`."""
    statm_path = Path("/proc/self/statm")
    if statm_path.exists():  # Only Linux enforces the limit.
        limit = int(statm_path.read_text().split()[0]) * resource.getpagesize() + _MEMORY_LIMIT_BYTES
        with contextlib.suppress(ValueError):  # A lower hard limit is already set.
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))

"""Detects user code that sets a SIGALRM handler outside the main thread, as math-verify's timeouts do.

Python raises ValueError there. A grader that catches exceptions would then score every answer as wrong.
"""

import functools
import signal
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
_thread_state = threading.local()


class MainThreadRequiredError(Exception):
    """A call tried to set a SIGALRM handler outside the main thread, so its result is not valid."""

    def __init__(self) -> None:
        super().__init__("it sets a SIGALRM handler, as math-verify does, which requires isolated = true")


def call_with_alarm_guard(function: Callable[[], T]) -> T:
    """Return `function()`. Raise MainThreadRequiredError if it tried to set the handler, whatever it did afterwards."""
    _wrap_signal_function()
    _thread_state.has_set_handler = False
    try:
        return function()
    finally:
        if _thread_state.has_set_handler:
            raise MainThreadRequiredError


@functools.cache
def _wrap_signal_function() -> None:
    set_handler = signal.signal

    @functools.wraps(set_handler)
    def record_and_set_handler(signal_number: int, handler: Any) -> Any:
        if signal_number == signal.SIGALRM:
            _thread_state.has_set_handler = True
        return set_handler(signal_number, handler)

    signal.signal = record_and_set_handler  # type: ignore[assignment]

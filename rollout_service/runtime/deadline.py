"""An episode's timeout, which does not count the time that the episode waits for the cluster."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator

from ..errors import EpisodeError


class Deadline:
    """A budget of `timeout_s` seconds, shared by all attempts of one episode."""

    def __init__(self, timeout_s: float) -> None:
        self.suspended_s = 0.0
        """The time so far that did not count toward the timeout."""
        self._timeout_s = timeout_s
        self._remaining_s = timeout_s
        self._timeout: asyncio.Timeout | None = None
        self._get_time = asyncio.get_running_loop().time
        self._suspension_count = 0
        self._suspension = contextlib.ExitStack()

    @contextlib.asynccontextmanager
    async def enforce(self) -> AsyncIterator[None]:
        """Count the time inside this context toward the timeout. Raise EpisodeError when none remains."""
        timeout = asyncio.timeout(self._remaining_s)
        self._timeout = timeout
        try:
            async with timeout:
                yield
        except TimeoutError:
            if not timeout.expired():
                raise
            message = f"the episode took longer than budget.timeout_s ({self._timeout_s:g} s)"
            raise EpisodeError("deadline", message) from None
        finally:
            self._remaining_s = (timeout.when() or 0) - self._get_time()
            self._timeout = None

    @contextlib.contextmanager
    def suspend(self) -> Iterator[None]:
        """Suspend the timeout inside this context. Contexts may overlap; it resumes when the last one exits."""
        if not self._suspension_count:
            self._suspension.enter_context(self._stop_clock())
        self._suspension_count += 1
        try:
            yield
        finally:
            self._suspension_count -= 1
            if not self._suspension_count:
                self._suspension.close()

    def exclude_time(self, seconds: float) -> None:
        """Extend the timeout by `seconds` that were counted, but turned out to be spent waiting."""
        self.suspended_s += seconds
        expiry = self._get_expiry()
        if self._timeout and expiry:
            self._timeout.reschedule(expiry + seconds)

    @contextlib.contextmanager
    def _stop_clock(self) -> Iterator[None]:
        start_time = self._get_time()
        timeout = self._timeout
        expiry = self._get_expiry()
        if timeout and expiry:
            timeout.reschedule(None)
        try:
            yield
        finally:
            if timeout and expiry:
                timeout.reschedule(expiry)
            self.exclude_time(self._get_time() - start_time)

    def _get_expiry(self) -> float | None:
        return self._timeout.when() if self._timeout and not self._timeout.expired() else None

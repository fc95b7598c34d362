"""Spreads a burst of work over iterations of the event loop, so that probes, readers and the lease stay responsive."""

import asyncio
from collections import deque

MAX_CALLERS_PER_ITERATION = 16
"""The work that follows one `wait` takes about 0.2 ms."""


class EventLoopThrottle:
    """Lets at most `MAX_CALLERS_PER_ITERATION` callers continue in each iteration of the event loop."""

    def __init__(self) -> None:
        self._waiters: deque[asyncio.Future[None]] = deque()
        self._caller_count = 0

    async def wait(self) -> None:
        """Return at once if this iteration is below the limit. Otherwise wait, first in, first out."""
        if self._caller_count < MAX_CALLERS_PER_ITERATION:
            self._count_caller()
        else:
            waiter = asyncio.get_running_loop().create_future()
            self._waiters.append(waiter)
            await waiter

    def _count_caller(self) -> None:
        if not self._caller_count:
            asyncio.get_running_loop().call_soon(self._start_iteration)
        self._caller_count += 1

    def _start_iteration(self) -> None:
        self._caller_count = 0
        while self._waiters and self._caller_count < MAX_CALLERS_PER_ITERATION:
            waiter = self._waiters.popleft()
            if not waiter.done():
                waiter.set_result(None)
                self._count_caller()

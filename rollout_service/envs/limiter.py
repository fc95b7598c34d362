"""The limits on an environment's live instances and stuck calls."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from ..errors import EpisodeError

STUCK_CALL_TIMEOUT_S = 60.0
"""How long episodes keep waiting while stuck calls hold every instance slot. Such calls may merely be slow."""
_STUCK_CHECK_INTERVAL_S = 1


class InstanceLimiter:
    """Limits the number of live instances of one environment, and counts its stuck calls.

    A call is stuck if it has exceeded its timeout and cannot be stopped. Its instance holds a slot until it returns.

    Args:
        environment_name: The name to use in error messages.
        max_instances: The number of slots, or None for no limit.
    """

    def __init__(self, environment_name: str, max_instances: int | None) -> None:
        self._environment_name = environment_name
        self._max_instances = max_instances
        self._slots = asyncio.Semaphore(max_instances) if max_instances else None
        self._stuck_calls: set[asyncio.Future[Any]] = set()
        self._last_change_time = 0.0
        """The monotonic time at which a call last became stuck or a slot was last released."""

    @property
    def stuck_call_count(self) -> int:
        return len(self._stuck_calls)

    async def acquire(self, max_stuck_calls: int, update_waiting_count: Callable[[int], None]) -> None:
        """Wait for a free instance slot. The caller must `release` it.

        If no slot is free, `update_waiting_count` is called with 1 before the wait and with -1 after it.

        Raises:
            EpisodeError: If `max_stuck_calls` calls are stuck, or if stuck calls have held every slot for
                `STUCK_CALL_TIMEOUT_S`.
        """
        self.check_stuck_call_limit(max_stuck_calls)
        if self._slots is None:
            return
        if not self._slots.locked():
            await self._slots.acquire()
            return
        acquisition = asyncio.create_task(self._slots.acquire())
        update_waiting_count(1)
        try:
            while True:
                await asyncio.wait([acquisition], timeout=_STUCK_CHECK_INTERVAL_S)
                if acquisition.done():
                    return
                if time.monotonic() - self._last_change_time > STUCK_CALL_TIMEOUT_S:
                    self.check_stuck_call_limit(max_stuck_calls)
                    self._check_limit("max_instances", self._max_instances or 1)
        except BaseException:
            if not acquisition.cancel():  # The slot was acquired in the meantime.
                self.release()
            raise
        finally:
            update_waiting_count(-1)

    def release(self) -> None:
        """Free the slot of an instance that has been closed."""
        self._last_change_time = time.monotonic()
        if self._slots:
            self._slots.release()

    def track_stuck_call(self, call: asyncio.Future[Any]) -> None:
        """Count `call` as stuck until it completes. Tracking the same call again has no effect."""
        if call not in self._stuck_calls:
            self._stuck_calls.add(call)
            self._last_change_time = time.monotonic()
            call.add_done_callback(self._stuck_calls.discard)

    def check_stuck_call_limit(self, max_stuck_calls: int) -> None:
        """Raise `EpisodeError` if at least `max_stuck_calls` calls are stuck."""
        self._check_limit("max_stuck_calls", max_stuck_calls)

    def _check_limit(self, setting: str, limit: int) -> None:
        if self.stuck_call_count >= limit:
            raise EpisodeError(
                "environment",
                f"environment {self._environment_name!r} rejects new episodes: {self.stuck_call_count} calls exceeded "
                f"tool_timeout_s and are still running ({setting}={limit}). "
                "Set isolated = true so that they can be terminated.",
            )

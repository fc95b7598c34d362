"""Runs the cycle collector on a timer.

Python collects when allocations outnumber deallocations. Under a steady load they never do, so all live objects stay in
the young generation, and one scan of them blocks the event loop for most of a second. The allocation count also ignores
the size of a buffer that a small cycle holds.
"""

import asyncio
import gc
import time
from collections.abc import Callable

_HIGH_EPISODE_COUNT = 2048
_YOUNG_INTERVAL_S = 0.05
_FULL_INTERVAL_S = 60
_FULL_INTERVAL_S_PER_EPISODE = 0.075
"""A full scan takes about 0.15 ms for each episode in flight, so this limits it to 0.2% of the time."""


async def run_garbage_collection_loop(get_episode_count: Callable[[], int]) -> None:
    """Collect at intervals that depend on the number of episodes in flight, until cancelled."""
    gc.set_threshold(20_000, 20, 2**30)  # Episodes create many small objects and few cycles.
    last_full_time = time.monotonic()
    while True:
        await asyncio.sleep(_YOUNG_INTERVAL_S)
        full_interval_s = max(_FULL_INTERVAL_S, _FULL_INTERVAL_S_PER_EPISODE * get_episode_count())
        if time.monotonic() - last_full_time > full_interval_s:
            gc.collect()
            last_full_time = time.monotonic()
        elif get_episode_count() > _HIGH_EPISODE_COUNT:
            gc.collect(1)

"""The service's own schedule of garbage collections."""

import asyncio
import gc
import weakref

import pytest

from rollout_service.runtime import garbage_collection
from tests.support.waiting import wait_until


class ReferenceCycle:
    def __init__(self):
        self.self_reference = self


@pytest.mark.parametrize(("is_in_oldest_generation", "episode_count"), [(True, 0), (False, 10_000)])
async def test_cycle_is_collected_despite_few_allocations(monkeypatch, is_in_oldest_generation, episode_count):
    monkeypatch.setattr(garbage_collection, "_FULL_INTERVAL_S", 0)
    gc.collect()
    cycle = ReferenceCycle()
    weak_reference = weakref.ref(cycle)
    if is_in_oldest_generation:
        gc.collect()
    del cycle
    thresholds = gc.get_threshold()
    collection_task = asyncio.create_task(garbage_collection.run_garbage_collection_loop(lambda: episode_count))
    try:
        assert weak_reference()
        await wait_until(lambda: not weak_reference())
    finally:
        collection_task.cancel()
        gc.set_threshold(*thresholds)

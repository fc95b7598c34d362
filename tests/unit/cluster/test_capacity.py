"""The division of a KV cache among replicas."""

from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from rollout_service.cluster.capacity import CapacityAllocator, compute_fair_shares
from rollout_service.engines.scheduler import KVCacheState, Scheduler


@given(st.integers(0, 100), st.dictionaries(st.text("abc", max_size=2), st.integers(0, 100), min_size=1))
def test_shares_are_max_min_fair(capacity, requests):
    shares = compute_fair_shares(capacity, requests)
    assert capacity - len(requests) < sum(shares.values()) <= capacity
    assert all(shares[name] >= requests[name] or shares[name] >= max(shares.values()) - 1 for name in requests)


@given(st.lists(st.tuples(st.integers(0, 2), st.booleans()), max_size=40))
def test_no_interleaving_of_reports_overallocates_a_cache(steps):
    handle = SimpleNamespace(engine=SimpleNamespace(name="http://engine"))
    schedulers = [Scheduler() for _ in range(3)]
    caches = [KVCacheState(100, 16, engine=handle) for _ in schedulers]
    for scheduler, cache in zip(schedulers, caches, strict=True):
        cache.set_capacity(0)
        scheduler.add_cache(cache)
    allocators = [
        CapacityAllocator(scheduler, str(index), str, lambda: None) for index, scheduler in enumerate(schedulers)
    ]
    demands = {}
    reported_indices = set()  # Each replica alternates between a report and an allocation.
    for index, has_waiting_episodes in steps:
        schedulers[index].waiting_count = int(has_waiting_episodes)
        if index in reported_indices:
            allocators[index].allocate(demands)
        else:
            demands[str(index)] = allocators[index].report_demand()
        reported_indices ^= {index}
        assert sum(cache.capacity for cache in caches) <= 100

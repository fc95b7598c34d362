"""Divides each KV cache among the replicas that use it.

A replica first publishes how many blocks it may use, then reads the other replicas' numbers, and uses no more than they
leave free. If two do so concurrently, at least one sees the other. So no block is allocated twice, without any lock.
"""

from collections.abc import Callable, Mapping

from ..engines.scheduler import KVCacheState, Scheduler

BlockDemand = Mapping[str, tuple[int, int]]
"""For each cache, the blocks that a replica requests, and the blocks that it may be using."""


class CapacityAllocator:
    """Sets the capacities of the caches of `scheduler`, and calls `on_change` afterwards."""

    def __init__(
        self, scheduler: Scheduler, replica_id: str, get_engine_key: Callable[[str], str], on_change: Callable[[], None]
    ) -> None:
        self._scheduler = scheduler
        self._replica_id = replica_id
        self._get_engine_key = get_engine_key
        self._on_change = on_change
        self._fair_shares: dict[KVCacheState, int] = {}

    def report_demand(self) -> dict[str, tuple[int, int]]:
        demand = {}
        for cache in self._scheduler.caches:
            has_waiting = self._scheduler.waiting_count
            requested = cache.total_capacity if has_waiting else cache.used_blocks + cache.reserved_blocks
            demand[self._get_cache_key(cache)] = requested, max(self._fair_shares.get(cache, 0), cache.used_blocks)
        return demand

    def allocate(self, demands: Mapping[str, BlockDemand]) -> bool:
        """Set each cache's capacity from `demands`, which has every live replica's last report by its id.

        Return whether this replica would get more by reporting again at once.
        """
        self._fair_shares = {}
        can_grow = False
        for cache in self._scheduler.caches:
            key = self._get_cache_key(cache)
            others = {replica_id: demand[key] for replica_id, demand in demands.items() if key in demand}
            requested, published = others.pop(self._replica_id, (cache.total_capacity, 0))
            requests = {replica_id: count for replica_id, (count, _) in others.items()} | {self._replica_id: requested}
            fair_share = compute_fair_shares(cache.total_capacity, requests)[self._replica_id]
            self._fair_shares[cache] = fair_share
            free_blocks = cache.total_capacity - sum(used for _, used in others.values())
            cache.set_capacity(max(0, min(fair_share, published, free_blocks)))
            can_grow = can_grow or published < fair_share
        self._on_change()
        return can_grow

    def _get_cache_key(self, cache: KVCacheState) -> str:
        return f"{self._get_engine_key(cache.engine.engine.name)} {cache.rank}"


def compute_fair_shares(capacity: int, requests: Mapping[str, int]) -> dict[str, int]:
    """Divide `capacity` among `requests` by max-min fairness, and split any surplus evenly."""
    shares = {}
    for served_count, name in enumerate(sorted(requests, key=lambda name: (requests[name], name))):
        shares[name] = min(requests[name], capacity // (len(requests) - served_count))
        capacity -= shares[name]
    return {name: share + capacity // len(requests) for name, share in shares.items()}

"""KV-aware admission: which episodes use which KV cache, and when. This is a state machine without I/O or a clock.

An engine frees an episode's blocks after each turn, but the next turn needs them as a cached prefix. So an episode
counts against its cache from its first turn to its last, also while it waits for a tool. All sizes are in blocks.
"""

import heapq
import itertools
import math
import random
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from ..policy.state import DEFAULT_POLICY

RESERVED_GROWTH_FRACTION = 0.5
"""The fraction of its expected growth that an episode reserves. Episodes of different ages do not peak together."""
MIN_REMAINING_GROWTH_FRACTION = 0.5
"""A running episode is expected to add at least this fraction of the mean growth, or of its own growth so far."""
PRIOR_GROWTH_FACTOR = 8.0
"""The prior for an episode's growth, as a multiple of its first prompt.

It has the weight of one finished episode, because the first episodes to finish are the shortest.
"""
UNDERUSED_FRACTION = 0.25
"""An engine whose generating episodes fill less of its cache than this has spare time to recompute evicted prefixes."""
_sequence_numbers = itertools.count()


class EpisodeStatus(Enum):
    """What an episode is doing. It is `IDLE` between generations, such as during a tool call."""

    IDLE = auto()
    WAITING = auto()
    GENERATING = auto()


class BlockCounts(NamedTuple):
    """The blocks of one episode."""

    shared: int = 0
    """The blocks of its first prompt, which a cache holds once for all episodes with that prompt."""
    private: int = 0
    reserved: int = 0
    """The blocks that are kept free for its expected growth."""


@dataclass(eq=False)
class KVCacheState:
    """The accounting of one KV cache: that of an engine, or of one of its data-parallel ranks."""

    capacity: int
    """The blocks that this replica may use. It is less than `total_capacity` if replicas share the cache."""
    block_tokens: int | None
    """The tokens in one block, or None if each episode counts as one block."""
    engine: Any = None
    """The pool's handle of the engine. The scheduler only compares it by identity."""
    rank: int | None = None
    is_hard_limit: bool = False
    """Never exceed `capacity`, even if the engine is underused."""
    policy_names: frozenset[str] | None = None
    """The policies whose episodes it admits, or None for all."""
    episodes: dict["ScheduledEpisode", None] = field(default_factory=dict)
    """The admitted episodes, in order of admission."""
    waiting: list["ScheduledEpisode"] = field(default_factory=list)
    """A heap of the episodes that wait for this particular cache."""
    prompt_counts: Counter[Hashable] = field(default_factory=Counter)
    used_blocks: int = 0
    reserved_blocks: int = 0
    request_count: int = 0
    generating_blocks: int = 0
    mean_generating_blocks: float = 0.0
    mean_turn_s: float = 1.0
    mean_update_time: float | None = None

    def __post_init__(self) -> None:
        self.total_capacity = self.capacity

    @property
    def load(self) -> float:
        return (self.used_blocks + self.reserved_blocks) / max(1, self.capacity)

    @property
    def is_underused(self) -> bool:
        generating_blocks = max(self.generating_blocks, self.mean_generating_blocks)
        return not self.is_hard_limit and generating_blocks < UNDERUSED_FRACTION * self.capacity

    def set_capacity(self, capacity: int) -> None:
        self.capacity = capacity

    def serves(self, run: "RunShare") -> bool:
        return self.policy_names is None or run.policy_name in self.policy_names

    def count_blocks(self, token_count: float) -> int:
        return math.ceil(token_count / self.block_tokens) if self.block_tokens else 1

    def update_load_average(self, now: float) -> None:
        """Average `generating_blocks` over a few turns, since episodes that start together also call tools together."""
        if self.mean_update_time is None or not self.episodes:
            self.mean_generating_blocks = self.capacity / 2
        else:
            decay = math.exp((self.mean_update_time - now) / (3 * self.mean_turn_s + 1e-9))
            self.mean_generating_blocks = decay * self.mean_generating_blocks + (1 - decay) * self.generating_blocks
        self.mean_update_time = now


@dataclass(eq=False)
class RunShare:
    """A run's share of the engines, and the statistics of its finished episodes."""

    priority: float = 1.0
    admitted_count: int = 0
    finished_count: int = 0
    mean_growth: float = 0.0
    """The mean number of tokens that an episode adds to its first prompt."""
    policy_name: str = DEFAULT_POLICY

    def set_priority(self, priority: float) -> None:
        self.priority = priority


@dataclass(eq=False)
class ScheduledGroup:
    """A group of episodes. They use one cache, so that it holds their prompt once."""

    run: RunShare
    sequence_number: int = field(default_factory=lambda: next(_sequence_numbers))
    cache: KVCacheState | None = None


@dataclass(eq=False)
class ScheduledEpisode:
    """The scheduler's record of one episode, whose context is at most `max_tokens` long."""

    group: ScheduledGroup
    max_tokens: int
    is_urgent: bool = False
    """Admitted episodes are blocked on this one, so it is admitted at once."""
    prompt_key: Hashable = None
    """Equal for episodes with equal first prompts."""
    first_prompt_tokens: int = 0
    token_count: int = 0
    cache: KVCacheState | None = None
    status: EpisodeStatus = EpisodeStatus.IDLE
    generation_start_time: float = 0.0
    sequence_number: int = field(default_factory=lambda: next(_sequence_numbers))
    blocks: BlockCounts = field(default_factory=BlockCounts)
    """What the episode currently contributes to the totals of `cache`."""

    def __lt__(self, other: "ScheduledEpisode") -> bool:
        return (self.group.sequence_number, self.sequence_number) < (other.group.sequence_number, other.sequence_number)


class Scheduler:
    """Admits episodes to KV caches. Call `schedule` after any other method, and periodically while episodes wait."""

    def __init__(self, rng: random.Random | None = None) -> None:
        self.caches: dict[KVCacheState, None] = {}
        self.waiting_count = 0
        self._unassigned: dict[RunShare, list[ScheduledEpisode]] = {}
        """For each run, a heap of the waiting episodes that are in no cache's queue yet."""
        self._random = (rng or random.Random()).random

    def add_cache(self, cache: KVCacheState) -> None:
        self.caches[cache] = None

    def remove_cache(self, cache: KVCacheState, now: float) -> None:
        """Remove `cache`. Its episodes are assigned to other caches for their next generation."""
        del self.caches[cache]
        for episode in list(cache.episodes):
            self._release_blocks(episode, now)
        self._unassign_waiting(cache)

    def set_policy_names(self, cache: KVCacheState, policy_names: frozenset[str]) -> None:
        """Admit only episodes of these policies to `cache`. Others move to other caches for their next generation."""
        cache.policy_names = policy_names
        self._unassign_waiting(cache)

    def request_generation(self, episode: ScheduledEpisode, prompt_token_count: int, now: float) -> bool:
        """Request admission for a generation with `prompt_token_count` tokens.

        Return True if it can start now. Otherwise queue `episode` until `schedule` returns it.
        """
        episode.token_count = prompt_token_count
        episode.first_prompt_tokens = episode.first_prompt_tokens or prompt_token_count
        cache = episode.cache
        if cache:
            self._update_block_counts(episode, cache, now)
            can_stay = cache.serves(episode.group.run) and not self._should_preempt(episode, cache)
            if can_stay and not self._should_rebalance(cache, episode.group.run):
                self._start_generation(episode, cache, now)
                return True
            self._release_blocks(episode, now)
            is_full = cache.used_blocks + cache.count_blocks(prompt_token_count) > cache.capacity
            episode.group.cache = cache if is_full else None
        episode.status = EpisodeStatus.WAITING
        self.waiting_count += 1
        if episode.is_urgent:
            episode.group.sequence_number = -1
        heapq.heappush(self._unassigned.setdefault(episode.group.run, []), episode)
        return False

    def finish_generation(self, episode: ScheduledEpisode, token_count: int, now: float) -> None:
        """Record that a generation has ended or failed, and left `episode` with `token_count` tokens."""
        cache = episode.cache
        if cache and episode.status is EpisodeStatus.GENERATING:
            self._stop_generation(episode, cache, now)
            cache.mean_turn_s += 0.1 * (now - episode.generation_start_time - cache.mean_turn_s)
        episode.status = EpisodeStatus.IDLE
        episode.token_count = token_count
        if cache:
            self._update_block_counts(episode, cache, now)

    def migrate_group(self, episode: ScheduledEpisode, now: float) -> None:
        """Move the group of `episode` to the least loaded cache of another engine, if there is one."""
        others = [
            cache
            for cache in self.caches
            if episode.cache and cache.engine is not episode.cache.engine and cache.serves(episode.group.run)
        ]
        if others:
            self._release_blocks(episode, now)
            episode.group.cache = min(others, key=lambda cache: cache.load)

    def remove_episode(self, episode: ScheduledEpisode, now: float) -> None:
        """Forget `episode`, whatever its status, and release its blocks."""
        run = episode.group.run
        growth = episode.token_count - episode.first_prompt_tokens
        if episode.status is EpisodeStatus.WAITING:
            self.waiting_count -= 1
        elif episode.status is EpisodeStatus.IDLE and growth > 0:
            run.finished_count += 1
            run.mean_growth += (growth - run.mean_growth) / min(run.finished_count, 100)
        self._release_blocks(episode, now)
        episode.status = EpisodeStatus.IDLE

    def schedule(self, now: float) -> list[ScheduledEpisode]:
        """Admit and return the waiting episodes that fit: those of started groups first, then by run priority."""
        admitted: list[ScheduledEpisode] = []
        if not (self.waiting_count and self.caches):
            return admitted
        for cache in self.caches:
            admitted += self._admit_from_queue(cache, cache.waiting, now)
        while episode := self._peek_unassigned():
            group = episode.group
            if group.cache is None or group.cache not in self.caches or not group.cache.serves(group.run):
                candidates = [cache for cache in self.caches if episode.is_urgent or not cache.waiting]
                fitting = [cache for cache in candidates if self._can_admit(episode, cache, now)]
                if not fitting:
                    return admitted
                group.cache = min(fitting, key=lambda cache: (cache.load, self._random()))
            heapq.heappush(group.cache.waiting, heapq.heappop(self._unassigned[group.run]))
            admitted += self._admit_from_queue(group.cache, group.cache.waiting, now)
        if self.waiting_count:  # Caches with an empty queue steal work from the longest queue.
            busiest = max(self.caches, key=lambda cache: len(cache.waiting))
            for cache in self.caches:
                if not cache.waiting:
                    admitted += self._admit_from_queue(cache, busiest.waiting, now)
        return admitted

    def _peek_unassigned(self) -> ScheduledEpisode | None:
        for run in [run for run, queue in self._unassigned.items() if not _peek_waiting(queue)]:
            del self._unassigned[run]
        # A run whose policy no engine holds must not block the others.
        heads = (queue[0] for run, queue in self._unassigned.items() if any(cache.serves(run) for cache in self.caches))
        return min(heads, key=_get_admission_order, default=None)

    def _unassign_waiting(self, cache: KVCacheState) -> None:
        for episode in cache.waiting:
            heapq.heappush(self._unassigned.setdefault(episode.group.run, []), episode)
        cache.waiting = []

    def _admit_from_queue(
        self, cache: KVCacheState, queue: list[ScheduledEpisode], now: float
    ) -> list[ScheduledEpisode]:
        admitted = []
        while (episode := _peek_waiting(queue)) and self._can_admit(episode, cache, now):
            heapq.heappop(queue)
            self.waiting_count -= 1
            self._update_block_counts(episode, cache, now)
            self._start_generation(episode, cache, now)
            admitted.append(episode)
        return admitted

    def _can_admit(self, episode: ScheduledEpisode, cache: KVCacheState, now: float) -> bool:
        if not cache.serves(episode.group.run):
            return False
        if episode.is_urgent or (cache.capacity and not cache.episodes):
            return True
        blocks = self._estimate_blocks(episode, cache)
        required = blocks.private + blocks.reserved + (0 if cache.prompt_counts[episode.prompt_key] else blocks.shared)
        if cache.used_blocks + cache.reserved_blocks + required <= cache.capacity:
            return True
        cache.update_load_average(now)
        return cache.is_underused

    def _should_preempt(self, episode: ScheduledEpisode, cache: KVCacheState) -> bool:
        """Return whether `cache` is over capacity, and `episode` is one of the last admitted that cause the excess."""
        excess_blocks: float = cache.used_blocks - cache.capacity
        if excess_blocks <= 0 or episode.is_urgent or len(cache.episodes) == 1 or cache.is_underused:
            return False
        for other in reversed(cache.episodes):
            if other is episode:
                return True
            excess_blocks -= other.blocks.private + other.blocks.shared / cache.prompt_counts[other.prompt_key]
            if excess_blocks <= 0:
                break
        return False

    def _should_rebalance(self, cache: KVCacheState, run: RunShare) -> bool:
        """Return whether `cache` has three times the load of another, which justifies recomputing a prefix there."""
        if cache.request_count < 8 or len(self.caches) == 1:
            return False
        least_loaded = min((other for other in self.caches if other.serves(run)), key=lambda other: other.load)
        return least_loaded.load * 3 < cache.load and least_loaded.request_count * 3 < cache.request_count

    def _estimate_blocks(self, episode: ScheduledEpisode, cache: KVCacheState) -> BlockCounts:
        run = episode.group.run
        growth = episode.token_count - episode.first_prompt_tokens
        prior_growth = PRIOR_GROWTH_FACTOR * episode.first_prompt_tokens
        mean_growth = (prior_growth + run.finished_count * run.mean_growth) / (1 + run.finished_count)
        remaining_growth = max(mean_growth - growth, MIN_REMAINING_GROWTH_FRACTION * max(mean_growth, growth))
        expected_tokens = min(episode.max_tokens, episode.token_count + RESERVED_GROWTH_FRACTION * remaining_growth)
        shared = (episode.first_prompt_tokens - 1) // cache.block_tokens if cache.block_tokens else 0
        total = cache.count_blocks(episode.token_count)
        return BlockCounts(shared, max(0, total - shared), max(0, cache.count_blocks(expected_tokens) - total))

    def _update_block_counts(self, episode: ScheduledEpisode, cache: KVCacheState, now: float) -> None:
        cache.update_load_average(now)
        blocks = self._estimate_blocks(episode, cache)
        if episode.cache is None:
            episode.cache = cache
            episode.blocks = BlockCounts(blocks.shared)
            episode.group.run.admitted_count += 1
            cache.episodes[episode] = None
            cache.used_blocks += 0 if cache.prompt_counts[episode.prompt_key] else blocks.shared
            cache.prompt_counts[episode.prompt_key] += 1
        cache.used_blocks += blocks.private - episode.blocks.private
        cache.reserved_blocks += blocks.reserved - episode.blocks.reserved
        episode.blocks = blocks

    def _release_blocks(self, episode: ScheduledEpisode, now: float) -> None:
        cache = episode.cache
        if cache is None:
            return
        if episode.status is EpisodeStatus.GENERATING:
            self._stop_generation(episode, cache, now)
        cache.prompt_counts[episode.prompt_key] -= 1
        if not cache.prompt_counts[episode.prompt_key]:
            del cache.prompt_counts[episode.prompt_key]
            cache.used_blocks -= episode.blocks.shared
        cache.used_blocks -= episode.blocks.private
        cache.reserved_blocks -= episode.blocks.reserved
        episode.group.run.admitted_count -= 1
        episode.cache = None
        del cache.episodes[episode]

    def _start_generation(self, episode: ScheduledEpisode, cache: KVCacheState, now: float) -> None:
        episode.status = EpisodeStatus.GENERATING
        episode.generation_start_time = now
        cache.generating_blocks += episode.blocks.shared + episode.blocks.private
        cache.request_count += 1

    def _stop_generation(self, episode: ScheduledEpisode, cache: KVCacheState, now: float) -> None:
        cache.update_load_average(now)
        cache.generating_blocks -= episode.blocks.shared + episode.blocks.private
        cache.request_count -= 1


def _peek_waiting(queue: list[ScheduledEpisode]) -> ScheduledEpisode | None:
    """Return the first waiting episode of the heap `queue`, and discard removed episodes before it."""
    while queue and queue[0].status is not EpisodeStatus.WAITING:
        heapq.heappop(queue)
    return queue[0] if queue else None


def _get_admission_order(episode: ScheduledEpisode) -> tuple[bool, bool, float, ScheduledEpisode]:
    """Between runs with equal weighted load, the older group comes first, so that no run starves."""
    run = episode.group.run
    return not episode.is_urgent, episode.group.cache is None, run.admitted_count / run.priority, episode

"""Snapshots of the engines' state, for the HTTP API and for monitoring."""

from collections import Counter
from dataclasses import dataclass, field

from .protocol import EngineInfo


@dataclass(frozen=True)
class KVCacheStatus:
    """This replica's use of one KV cache."""

    rank: int | None
    episode_count: int
    block_tokens: int | None
    used_blocks: int
    capacity_blocks: int


@dataclass(frozen=True)
class EngineStatus:
    """The state of one engine."""

    name: str
    problem: str | None
    """Why the engine is unreachable or incompatible, or None."""
    has_connected: bool = False
    is_paused: bool = False
    is_draining: bool = False
    request_counts: Counter[str] = field(default_factory=Counter)
    """The generations in flight, by policy name."""
    policy_names: frozenset[str] = frozenset()
    """The policies whose current versions it is known to hold."""
    weight_problem: str | None = None
    """Why it lacks a policy's current version."""
    request_problem: str | None = None
    """Set while it keeps failing requests."""
    caches: list[KVCacheStatus] = field(default_factory=list)

    @property
    def is_up(self) -> bool:
        """Whether the engine gets work of at least one policy."""
        return not self.problem and (bool(self.policy_names) or not self.weight_problem)


@dataclass(frozen=True)
class PoolStatus:
    """The state of all engines. The default describes a backend without engines."""

    engines: list[EngineStatus] = field(default_factory=list)
    waiting_episode_count: int = 0
    info: EngineInfo | None = None

    @property
    def request_counts(self) -> Counter[str]:
        return sum((engine.request_counts for engine in self.engines), Counter())

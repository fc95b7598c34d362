"""The counters and histograms of stored groups.

Label values come from the service's configuration and never from a task, so their cardinality is bounded.
"""

import functools
from collections.abc import Mapping
from typing import get_args

from prometheus_client import CollectorRegistry, Counter

from rollout_client.statistics import GroupStatistics, compute_group_statistics
from rollout_client.types import Group, StopReason, Trajectory

from ..envs.spec import EnvironmentSpec
from .histogram import DurationHistogram

CRASH_CODES = frozenset({"crashed", "engine_crash", "internal"})
_SERVICE_TOOLS = frozenset({"extract_condensed"})
"""The tools that the service provides in addition to those of the environment."""


class GroupMetrics:
    """Records stored groups in `registry`. The names in `environments`, and their tools, are the label values."""

    def __init__(self, registry: CollectorRegistry, environments: Mapping[str, EnvironmentSpec]) -> None:
        self._environments = environments
        counter = functools.partial(Counter, namespace="rollout", registry=registry)
        histogram = functools.partial(DurationHistogram, registry)

        self._invariant_violations = counter("invariant_violations", "Episodes that violated an invariant.")
        self._crashes = counter("crashes", "Tasks that crashed a replica, and internal errors of the service.")
        self._generation_retries = counter("generation_retries", "Engine requests after the first of a turn.")
        self._sampled_tokens = counter("sampled_tokens", "Tokens that the engines sampled for stored turns.")
        self._scoring_s = counter("scoring_seconds", "Time spent computing rewards.")
        wait_s = histogram("rollout_wait_seconds", "The time that a turn waits for admission, an engine or a resume.")
        generate_s = histogram("rollout_generate_seconds", "The generation time of a turn.")
        self._wait_s = wait_s.get_series()
        self._generate_s = generate_s.get_series()
        prompt_tokens = counter("prompt_tokens", "Prompt tokens of turns whose engine reports cache hits.", ["cache"])
        self._cache_hit_tokens = prompt_tokens.labels("hit")
        self._cache_miss_tokens = prompt_tokens.labels("miss")

        groups = counter("groups", "Stored groups, by status.", ["status"])
        episodes = counter("episodes", "Episodes, by stop reason or as failed.", ["env", "ending"])
        failures = counter("failures", "Failed episodes, by error code.", ["env", "code"])
        episode_retries = counter("episode_retries", "Episode attempts after the first.", ["env"])
        scored_episodes = counter("scored_episodes", "Episodes that have a reward.", ["env"])
        # Each sign has its own sum, because Prometheus interprets a decreasing counter as a restart.
        rewards = counter("reward", "The absolute sum of the rewards of one sign.", ["env", "sign"])
        tool_calls = counter("tool_calls", "Tool calls, by outcome.", ["env", "tool", "outcome"])
        episode_s = histogram("rollout_episode_seconds", "The duration of an episode, including all attempts.", ["env"])
        tool_s = histogram("rollout_tool_seconds", "The duration of a tool call.", ["env", "tool"])

        # These map label values to a series. They are cached because `labels` costs more than an increment.
        self._groups = functools.cache(groups.labels)
        self._episodes = functools.cache(episodes.labels)
        self._failures = functools.cache(failures.labels)
        self._episode_retries = functools.cache(episode_retries.labels)
        self._scored_episodes = functools.cache(scored_episodes.labels)
        self._rewards = functools.cache(rewards.labels)
        self._tool_calls = functools.cache(tool_calls.labels)
        self._episode_s = functools.cache(episode_s.get_series)
        self._tool_s = functools.cache(tool_s.get_series)
        self._initialize_series()

    def get_env_label(self, group: Group) -> str:
        """Return the `env` label of `group`: the name of a registered environment, `none` or `other`."""
        if group.env is None:
            return "none"
        return group.env if group.env in self._environments else "other"

    def record_group(self, group: Group) -> None:
        """Add `group` to all counters and histograms."""
        env_label = self.get_env_label(group)
        statistics = compute_group_statistics(group)
        self._groups(group.status).inc()
        self._count_outcomes(env_label, statistics)
        self._count_usage(env_label, statistics)
        for trajectory in group.trajectories:
            self._record_trajectory(env_label, trajectory)

    def _initialize_series(self) -> None:
        """Export the common series as 0, because `rate` misses the increment with which a series first appears."""
        for status in ("ok", "failed"):
            self._groups(status)
        for env_label in ("none", *self._environments):
            self._episode_retries(env_label)
            for code in ("environment", "reward", "deadline", "engine"):
                self._failures(env_label, code)
            for sign in ("positive", "negative"):
                self._rewards(env_label, sign)
            for ending in (*get_args(StopReason), "failed"):
                self._episodes(env_label, ending)

    def _count_outcomes(self, env_label: str, statistics: GroupStatistics) -> None:
        """Count the failures, stop reasons and rewards of a group."""
        for failure in statistics.failures:
            self._episodes(env_label, "failed").inc()
            self._failures(env_label, failure.code).inc()
            if failure.code == "invariant":
                self._invariant_violations.inc()
            elif failure.code in CRASH_CODES:
                self._crashes.inc()
        for stop_reason, episode_count in statistics.stop_reasons.items():
            self._episodes(env_label, stop_reason).inc(episode_count)
        if statistics.rewards:
            self._scored_episodes(env_label).inc(len(statistics.rewards))
        for reward in statistics.rewards:
            self._rewards(env_label, "negative" if reward < 0 else "positive").inc(abs(reward))

    def _count_usage(self, env_label: str, statistics: GroupStatistics) -> None:
        """Count the tokens, retries and scoring time of a group."""
        self._sampled_tokens.inc(statistics.sampled_tokens)
        self._scoring_s.inc(statistics.score_s)
        if statistics.cache_report_count:
            self._cache_hit_tokens.inc(statistics.cache_hit_tokens)
            self._cache_miss_tokens.inc(statistics.cache_miss_tokens)
        if statistics.episode_retry_count:
            self._episode_retries(env_label).inc(statistics.episode_retry_count)
        if statistics.generation_retry_count:
            self._generation_retries.inc(statistics.generation_retry_count)

    def _record_trajectory(self, env_label: str, trajectory: Trajectory) -> None:
        """Record the durations and tool calls of `trajectory`, which need individual values instead of totals."""
        environment_tools = self._environments[env_label].tools if env_label in self._environments else ()
        self._episode_s(env_label).observe(trajectory.duration_s)
        for turn in trajectory.turns:
            self._wait_s.observe(turn.wait_s)
            self._generate_s.observe(turn.generate_s)
            for call in turn.tool_calls:
                tool_label = call.name if call.name in environment_tools or call.name in _SERVICE_TOOLS else "other"
                self._tool_calls(env_label, tool_label, call.error or "ok").inc()
                self._tool_s(env_label, tool_label).observe(call.duration_s)

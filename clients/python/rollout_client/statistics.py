"""The statistics of a group, from which the store, the metrics and `rollout run` derive what they report."""

import re
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field

from .types import CallError, Failure, Group, StopReason, Trajectory

OTHER_TOOL = "other"
"""Replaces a tool name that the model invented, or that exceeds a limit on the number of names."""
MAX_TOOL_ERROR_KEYS = 100
"""The maximum number of pairs of tool name and error kind that are counted separately over many groups."""
_TOOL_NAME_PATTERN = re.compile(r"[\w.:/-]{1,128}")


@dataclass(slots=True)
class GroupStatistics:
    """Totals over the trajectories of one group. `compute_group_statistics` creates it."""

    rewards: list[float] = field(default_factory=list)
    """The rewards of the trajectories that have one."""
    failures: list[Failure] = field(default_factory=list)
    """The error of each failed trajectory, or the group's own error if it has no trajectories."""
    stop_reasons: Counter[StopReason] = field(default_factory=Counter)
    """The number of trajectories by stop reason. A failed trajectory has none."""
    tool_errors: Counter[tuple[str, CallError]] = field(default_factory=Counter)
    """The number of tool calls that have an error, by tool name and error kind."""
    versions: set[int] = field(default_factory=set)
    """The policy versions that sampled tokens or computed hint logprobs."""

    trajectory_count: int = 0
    turn_count: int = 0
    segment_count: int = 0
    """Segments that contain a turn."""
    prefix_mismatch_count: int = 0
    """Segments after a trajectory's first that were started neither by condensing nor by a new conversation."""
    episode_retry_count: int = 0
    """Attempts after the first of each episode."""
    generation_retry_count: int = 0
    """Engine requests after the first of each turn."""

    sampled_tokens: int = 0
    """Tokens that a token engine sampled."""
    total_tokens: int = 0
    """Tokens in all segments, including prompts."""
    api_sampled_tokens: int = 0
    """Completion tokens that a chat API reported."""
    api_total_tokens: int = 0
    """Prompt and completion tokens that a chat API reported."""

    cache_report_count: int = 0
    """Turns whose engine reported its prefix cache hits. The next four fields cover only these turns."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    """The sum of the values that the engines reported."""
    cache_hit_tokens: int = 0
    """Like `cached_tokens`, but a negative value counts as 0, as a monotonic counter requires."""
    cache_miss_tokens: int = 0
    """Prompt tokens that were not cached. A turn with more cached tokens than prompt tokens counts as 0."""

    wait_s: float = 0.0
    generate_s: float = 0.0
    tool_s: float = 0.0
    score_s: float = 0.0

    @property
    def mean_reward(self) -> float | None:
        """The mean of `rewards`, or None if no trajectory has a reward."""
        return sum(self.rewards) / len(self.rewards) if self.rewards else None

    def add_trajectory(self, trajectory: Trajectory) -> None:
        """Add `trajectory` to every total except `rewards`, `failures`, `tool_errors` and `versions`."""
        self.trajectory_count += 1
        if trajectory.stop_reason:
            self.stop_reasons[trajectory.stop_reason] += 1
        self.episode_retry_count += max(0, trajectory.attempts - 1)
        self.score_s += trajectory.score_s
        for segment in trajectory.segments:
            self.total_tokens += len(segment.token_ids)
        if trajectory.usage:
            self.api_sampled_tokens += trajectory.usage.get("completion_tokens", 0)
            self.api_total_tokens += sum(trajectory.usage.values())
        self._add_turns(trajectory)

    def _add_turns(self, trajectory: Trajectory) -> None:
        sampled_segments = set()
        started_segments = {0}
        uncondensed_start_count = 0
        for turn in trajectory.turns:
            self.sampled_tokens += turn.end - turn.start
            self.wait_s += turn.wait_s
            self.generate_s += turn.generate_s
            if turn.requests > 1:
                self.generation_retry_count += turn.requests - 1
            for call in turn.tool_calls:
                self.tool_s += call.duration_s
            if turn.cached_tokens is not None:
                self.cache_report_count += 1
                self.prompt_tokens += turn.start
                self.cached_tokens += turn.cached_tokens
                self.cache_hit_tokens += max(0, turn.cached_tokens)
                self.cache_miss_tokens += max(0, turn.start - turn.cached_tokens)
            if turn.end:  # The turns of a chat API have no tokens.
                sampled_segments.add(turn.segment)
            if turn.segment not in started_segments:
                started_segments.add(turn.segment)
                uncondensed_start_count += not turn.condensed_results
        self.turn_count += len(trajectory.turns)
        self.segment_count += len(sampled_segments)
        self.prefix_mismatch_count += max(0, uncondensed_start_count - len(trajectory.conversations[1:]))


def get_rewards(group: Group) -> list[float]:
    """Return the rewards of the trajectories of `group` that have one."""
    return [trajectory.reward for trajectory in group.trajectories if trajectory.reward is not None]


def get_failures(group: Group) -> list[Failure]:
    """Return the error of each failed trajectory of `group`, or the group's own error if it has no trajectories."""
    errors = [trajectory.error for trajectory in group.trajectories] or [group.error]
    return [error for error in errors if error]


def get_versions(group: Group) -> set[int]:
    """Return the policy versions that sampled the tokens of `group` or computed its hint logprobs."""
    versions = set()
    for trajectory in group.trajectories:
        for segment in trajectory.segments:
            for span in segment.versions:
                versions.add(span.version)
            if segment.hint_version is not None:
                versions.add(segment.hint_version)
    return versions


def count_tool_errors(group: Group) -> Counter[tuple[str, CallError]]:
    """Count the tool errors of `group` by tool name and error kind. An invented name counts as `OTHER_TOOL`."""
    counts = Counter[tuple[str, CallError]]()
    for trajectory in group.trajectories:
        for turn in trajectory.turns:
            for call in turn.tool_calls:
                if call.error:
                    counts[call.name, call.error] += 1
    if not counts:
        return counts
    schemas = list(group.tools)
    for trajectory in group.trajectories:
        for conversation in trajectory.conversations:
            schemas += conversation.tools
    declared_names = {schema.get("function", schema).get("name") for schema in schemas}
    labelled_counts = Counter[tuple[str, CallError]]()
    for (name, kind), count in counts.items():
        labelled_counts[_get_tool_label(name, declared_names), kind] += count
    return labelled_counts


def _get_tool_label(name: str, declared_names: Container[str]) -> str:
    return name if name in declared_names and _TOOL_NAME_PATTERN.fullmatch(name) else OTHER_TOOL


def add_tool_errors(totals: Counter[str], statistics: GroupStatistics, prefix: str = "") -> None:
    """Add the tool errors in `statistics` to `totals`, under the keys `{prefix}{tool}/{kind}`.

    Once `MAX_TOOL_ERROR_KEYS` keys start with `prefix`, a new pair counts as `OTHER_TOOL`.
    """
    for (name, kind), count in statistics.tool_errors.items():
        key = f"{prefix}{name}/{kind}"
        if key not in totals and sum(other.startswith(prefix) for other in totals) >= MAX_TOOL_ERROR_KEYS:
            key = f"{prefix}{OTHER_TOOL}/{kind}"
        totals[key] += count


def compute_group_statistics(group: Group) -> GroupStatistics:
    """Compute the statistics of `group`. The cost depends on its number of turns, not on its number of tokens."""
    statistics = GroupStatistics(
        get_rewards(group), get_failures(group), tool_errors=count_tool_errors(group), versions=get_versions(group)
    )
    for trajectory in group.trajectories:
        statistics.add_trajectory(trajectory)
    return statistics

"""The values that the store keeps next to a group's body, so that lists and statistics need not decode it."""

from collections import Counter
from typing import Any, get_args

from rollout_client.statistics import GroupStatistics, add_tool_errors
from rollout_client.types import Group, StopReason

ENDINGS: tuple[str, ...] = (*get_args(StopReason), "failed")
"""Bit `i` of `log.endings` is set if a trajectory ended as `ENDINGS[i]`. Stored rows depend on this order."""
_PROMPT_PREVIEW_CHARS = 160


def get_log_columns(group: Group, statistics: GroupStatistics) -> dict[str, Any]:
    """Return the summary columns of the `log` row of `group`, whose statistics are `statistics`."""
    endings = {trajectory.stop_reason or "failed" for trajectory in group.trajectories}
    if group.error:
        endings.add("failed")
    return {
        "task_id": group.task_id,
        "status": group.status,
        "env": group.env,
        "prompt": _get_prompt_preview(group),
        "reward": statistics.mean_reward,
        "lowest": min(statistics.rewards, default=None),
        "highest": max(statistics.rewards, default=None),
        "endings": sum(1 << ENDINGS.index(ending) for ending in endings),
        "episodes": statistics.trajectory_count,
        "turns": statistics.turn_count,
        "sampled_tokens": statistics.sampled_tokens,
    }


def update_run_stats(stats: Counter[str], group: Group, statistics: GroupStatistics) -> None:
    """Add `group`, whose statistics are `statistics`, to the `stats` of its run."""
    stats.update(get_run_increments(group, statistics))
    add_tool_errors(stats, statistics, "tool_errors/")


def get_run_increments(group: Group, statistics: GroupStatistics) -> dict[str, Any]:
    """Return the amounts that `group` adds to those `stats` of its run that have fixed names."""
    increments: dict[str, Any] = {f"groups_{group.status}": 1}
    increments.update(Counter(f"failed_{failure.code}" for failure in statistics.failures))
    for stop_reason, count in statistics.stop_reasons.items():
        increments[f"stop_{stop_reason}"] = count
    if statistics.trajectory_count:
        increments["trajectories"] = statistics.trajectory_count
        increments["turns"] = statistics.turn_count
        increments["segments"] = statistics.segment_count
        increments["prefix_mismatches"] = statistics.prefix_mismatch_count
        increments["sampled_tokens"] = statistics.sampled_tokens
        increments["wait_s"] = statistics.wait_s
        increments["generate_s"] = statistics.generate_s
        increments["tool_s"] = statistics.tool_s
        increments["score_s"] = statistics.score_s
    if statistics.cache_report_count:
        increments["prompt_tokens"] = statistics.prompt_tokens
        increments["cached_tokens"] = statistics.cached_tokens
    if statistics.rewards:
        increments["rewards"] = len(statistics.rewards)
        increments["reward_sum"] = sum(statistics.rewards)
    return increments


def _get_prompt_preview(group: Group) -> str | None:
    """Return the start of the prompt's last user message, with normalized whitespace."""
    if not group.trajectories:
        return None
    trajectory = group.trajectories[0]
    for message in reversed(trajectory.messages[: trajectory.prompt_messages or None]):
        if message.get("role") == "user":
            text = str(message.get("content"))[: 4 * _PROMPT_PREVIEW_CHARS].replace("\0", "")
            return " ".join(text.split())[:_PROMPT_PREVIEW_CHARS]
    return None

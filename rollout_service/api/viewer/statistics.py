"""The summary statistics of a run, which both the viewer and `rollout status` display."""

from collections.abc import Mapping
from typing import Any

from ...store.viewer_queries import RunOverview

_THROUGHPUT_BIN_COUNT = 40
_STAT_NAMES_BY_PHASE = {"waiting": "wait_s", "generating": "generate_s", "tools": "tool_s", "scoring": "score_s"}


def compute_run_statistics(overview: RunOverview, include_throughput: bool) -> dict[str, Any]:
    """Compute the summary statistics of a run from `overview`.

    `include_throughput` is False for a file, whose groups were not stored at the time they finished.
    """
    stats = overview.info.stats
    prompt_tokens = stats.get("prompt_tokens")
    return {
        "run": overview.info,
        "statuses": _get_counts_with_prefix(stats, "groups_"),
        "stop_reasons": _get_counts_with_prefix(stats, "stop_"),
        "failures": _get_counts_with_prefix(stats, "failed_"),
        "seconds": {phase: stats.get(name, 0) for phase, name in _STAT_NAMES_BY_PHASE.items()},
        "cache_hit_rate": stats.get("cached_tokens", 0) / prompt_tokens if prompt_tokens else None,
        "throughput": _compute_throughput(overview) if include_throughput else None,
        "versions": overview.rewards_by_version,
    }


def _get_counts_with_prefix(stats: Mapping[str, float], prefix: str) -> dict[str, int]:
    """Return the counters in `stats` whose names start with `prefix`, without the prefix, largest first."""
    counts = {name.removeprefix(prefix): int(count) for name, count in stats.items() if name.startswith(prefix)}
    return dict(sorted(counts.items(), key=lambda item: -item[1]))


def _compute_throughput(overview: RunOverview) -> dict[str, Any] | None:
    """Compute the episode and token rates over the window of `overview`, or None if it is under 1 second."""
    window_s = overview.window_end - overview.window_start
    if window_s < 1:  # A single burst of groups has no meaningful rate.
        return None
    bins = [0.0] * _THROUGHPUT_BIN_COUNT
    for group in overview.recent_groups:
        index = min(
            _THROUGHPUT_BIN_COUNT - 1,
            int((group.finished_at - overview.window_start) / window_s * _THROUGHPUT_BIN_COUNT),
        )
        bins[index] += group.sampled_tokens * _THROUGHPUT_BIN_COUNT / window_s
    return {
        "window_s": window_s,
        "episodes_per_s": sum(group.episodes for group in overview.recent_groups) / window_s,
        "tokens_per_s": sum(group.sampled_tokens for group in overview.recent_groups) / window_s,
        "bars": [round(rate, 1) for rate in bins],
    }

"""The statistics that `rollout run` prints."""

from collections import Counter
from collections.abc import Iterator
from math import comb
from typing import NamedTuple

from rollout_client import Group
from rollout_client.statistics import add_tool_errors, compute_group_statistics


def compute_pass_at_k(k: int, sample_count: int, pass_count: int) -> float:
    """Return the unbiased pass@k estimate: the probability that `k` samples drawn without replacement have a pass."""
    return 1 - comb(sample_count - pass_count, k) / comb(sample_count, k)


class _TaskOutcome(NamedTuple):
    """The episode counts of one task."""

    scored_count: int
    pass_count: int
    failed_count: int


class JobSummary:
    """Accumulates the statistics of a job's groups without retaining the groups."""

    def __init__(self, task_count: int, pass_reward: float) -> None:
        self._task_count = task_count
        self._pass_reward = pass_reward
        self._status_counts = Counter[str]()
        self._stop_reason_counts = Counter[str]()
        self._failure_counts = Counter[str]()
        self._first_failure_messages: dict[str, str] = {}
        self._outcome_counts = Counter[_TaskOutcome]()
        self._tool_error_counts = Counter[str]()
        self._reward_sum = 0.0
        self._sampled_tokens = 0
        self._total_tokens = 0

    @property
    def unfinished_count(self) -> int:
        """The number of tasks that have no ok group."""
        return self._task_count - self._status_counts["ok"]

    def add_group(self, group: Group, group_size: int = 1) -> None:
        """Add `group` to the totals. If it failed without trajectories, it counts as `group_size` failed episodes."""
        statistics = compute_group_statistics(group)
        self._status_counts[group.status] += 1
        self._stop_reason_counts.update(statistics.stop_reasons.elements())
        for failure in statistics.failures:
            self._failure_counts[failure.code] += 1
            message = " ".join(failure.message.split())
            self._first_failure_messages.setdefault(failure.code, f"task {group.task_id}: {message:.300}")
        self._sampled_tokens += statistics.sampled_tokens + statistics.api_sampled_tokens
        self._total_tokens += statistics.total_tokens + statistics.api_total_tokens
        add_tool_errors(self._tool_error_counts, statistics)
        if statistics.rewards or statistics.failures:
            self._reward_sum += sum(statistics.rewards)
            pass_count = sum(reward >= self._pass_reward for reward in statistics.rewards)
            # A group that failed as a whole has one failure and no trajectories.
            failed_count = len(statistics.failures) if group.trajectories else group_size
            self._outcome_counts[_TaskOutcome(len(statistics.rewards), pass_count, failed_count)] += 1

    def format_lines(self) -> list[str]:
        """Return the summary as lines with aligned labels."""
        return [f"{label:<14}{text}" for label, text in self._format_rows()]

    def _format_rows(self) -> Iterator[tuple[str, str]]:
        not_run_count = self._task_count - self._status_counts.total()
        yield "groups", _format_counts(self._status_counts + Counter({"not run": not_run_count}))
        scored_count = sum(outcome.scored_count * task_count for outcome, task_count in self._outcome_counts.items())
        if scored_count:
            failed_count = sum(outcome.failed_count * count for outcome, count in self._outcome_counts.items())
            suffix = f", without {failed_count:,} failed episodes" if failed_count else ""
            yield "mean reward", f"{self._reward_sum / scored_count:.4g} over {scored_count:,} episodes{suffix}"
            yield from self._format_pass_rates()
        else:
            yield "mean reward", "none: no episode was scored"
        yield "stop reasons", _format_counts(self._stop_reason_counts)
        yield "failures", _format_counts(self._failure_counts)
        for code, message in self._first_failure_messages.items():
            yield "", f"first {code}: {message}"
        yield "tool errors", _format_counts(self._tool_error_counts)
        yield "tokens", f"{self._sampled_tokens:,} sampled, {self._total_tokens:,} in total"

    def _format_pass_rates(self) -> Iterator[tuple[str, str]]:
        """Yield pass@k for the largest sample count and for each power of two up to it.

        A failed episode counts as not passed. If there are any, the rate without them follows.
        """
        all_samples = Counter[tuple[int, int]]()
        scored_samples = Counter[tuple[int, int]]()
        for outcome, task_count in self._outcome_counts.items():
            all_samples[outcome.scored_count + outcome.failed_count, outcome.pass_count] += task_count
            scored_samples[outcome.scored_count, outcome.pass_count] += task_count
        max_samples = max(sample_count for sample_count, _ in all_samples)
        for k in sorted({max_samples, *(2**power for power in range(max_samples.bit_length()))}):
            text = _format_pass_rate(k, all_samples)
            if scored_samples != all_samples:
                text += f" (without failed episodes: {_format_pass_rate(k, scored_samples)})"
            definition = f"; a pass is a reward of at least {self._pass_reward:g}" if k == 1 else ""
            yield f"pass@{k}", text + definition


def _format_pass_rate(k: int, task_counts: Counter[tuple[int, int]]) -> str:
    """Format the mean pass@`k` of the tasks with at least `k` samples. The keys are (sample count, pass count)."""
    eligible = {outcome: count for outcome, count in task_counts.items() if outcome[0] >= k}
    task_count = sum(eligible.values())
    if not task_count:
        return f"no task has {k} episodes"
    rate = sum(compute_pass_at_k(k, *outcome) * count for outcome, count in eligible.items()) / task_count
    return f"{rate:.3f} over {task_count:,} tasks"


def _format_counts(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common()) or "none"

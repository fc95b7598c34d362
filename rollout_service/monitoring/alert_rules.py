"""The rules that decide when to send a notification. They are state machines without I/O or a clock.

A notification never quotes an error, which may contain an environment's or engine's secret. It says where to read it.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple
from urllib.parse import quote

from rollout_client.statistics import get_failures
from rollout_client.types import Group

from ..engines.status import EngineStatus
from ..policy.state import Policy
from ..store.alerts import RunProgress
from .metrics import CRASH_CODES

BURST_FAILURES = 20
BURST_EPISODES = 200
BURST_S = 300
BROKEN_TOOL_CALLS = 20
_MAX_STALL_NOTIFICATIONS = 10


class Notification(NamedTuple):
    """One message for the `notify` URLs."""

    cause: str
    """The key for deduplication. It is equal on all replicas for notifications about the same thing."""
    title: str
    body: str


def _get_task_path(run_name: str, group: Group) -> str:
    """Return the path of `group`'s task. The id is percent-encoded, so that it is not read as markup or a mention."""
    return f"/v1/runs/{run_name}/tasks/{quote(group.task_id, safe='')}"


class FailureRule:
    """Reports each crash and invariant violation, and bursts of other failures.

    A burst is `BURST_FAILURES` failures of one kind within `BURST_EPISODES` episodes and `BURST_S` seconds.
    """

    def __init__(self) -> None:
        self._episode_counts: Counter[str] = Counter()
        self._recent: dict[str, deque[tuple[float, int]]] = defaultdict(lambda: deque(maxlen=BURST_FAILURES))

    def evaluate(self, run_name: str, env: str, group: Group, now: float) -> Iterator[Notification]:
        failures = get_failures(group)
        self._episode_counts[env] += len(group.trajectories) - len(failures) if group.trajectories else 0
        for failure in failures:
            self._episode_counts[env] += 1
            cause = f"{failure.code} in {env}"
            details = f"error code {failure.code}, environment {env}"
            if failure.code in CRASH_CODES:
                title = "A task crashed"
                summary = f"A task of run {run_name} crashed ({details})."
            elif failure.code == "invariant":
                title = "An invariant was violated"
                summary = f"An episode of run {run_name} was withheld ({details})."
            elif self._record_failure(cause, now, self._episode_counts[env]):
                title = "A burst of failures"
                summary = f"{BURST_FAILURES} episodes failed ({details}), most recently in run {run_name}."
            else:
                continue
            yield Notification(cause, title, f"{summary} See GET {_get_task_path(run_name, group)}")

    def _record_failure(self, cause: str, now: float, episode_count: int) -> bool:
        """Return whether this failure completes a burst."""
        recent = self._recent[cause]
        recent.append((now, episode_count))
        first_time, first_count = recent[0]
        return (
            len(recent) == BURST_FAILURES
            and now - first_time <= BURST_S
            and episode_count - first_count < BURST_EPISODES
        )


class BrokenToolRule:
    """Reports a tool whose last `BROKEN_TOOL_CALLS` calls all failed, at most once in `interval_s` seconds."""

    def __init__(self, interval_s: float) -> None:
        self._interval_s = interval_s
        self._failure_counts = Counter[tuple[str, str]]()
        """The number of consecutive failed calls, by environment and tool."""
        self._next_report_times: dict[tuple[str, str], float] = {}

    def evaluate(
        self, run_name: str, env: str, tool_names: Container[str], group: Group, now: float
    ) -> list[Notification]:
        """Count the calls of `tool_names` in `group`, whose environment is `env`."""
        failed_kinds = {}
        for trajectory in group.trajectories:
            for turn in trajectory.turns:
                for call in turn.tool_calls:
                    if call.name not in tool_names:
                        continue
                    if call.error is None:
                        self._failure_counts[env, call.name] = 0
                    elif call.error in ("raised", "timeout", "bad_arguments"):
                        self._failure_counts[env, call.name] += 1
                        failed_kinds[call.name] = call.error
        notifications = []
        for name, kind in failed_kinds.items():
            failure_count = self._failure_counts[env, name]
            if failure_count >= BROKEN_TOOL_CALLS and now >= self._next_report_times.get((env, name), now):
                self._next_report_times[env, name] = now + self._interval_s
                body = (
                    f"The last {failure_count} calls of tool {name} in environment {env} all failed, most recently "
                    f"with the error {kind}. See GET {_get_task_path(run_name, group)}"
                )
                notifications.append(Notification(f"tool {name} in {env}", "A tool fails on every call", body))
        return notifications


class OutageRule:
    """Reports the engines that stay down, or without a policy's current weights."""

    def __init__(self) -> None:
        self._outage_start_times: dict[str, float] = {}

    def evaluate(
        self, engines: Sequence[EngineStatus], now: float, threshold_s: float, startup_threshold_s: float
    ) -> list[Notification]:
        """An engine that has never connected may still be loading its model, so `startup_threshold_s` applies to it."""
        unusable = [
            engine for engine in engines if (engine.problem or engine.weight_problem) and not engine.is_draining
        ]
        self._outage_start_times = {engine.name: self._outage_start_times.get(engine.name, now) for engine in unusable}
        notifications = []
        for engine in unusable:
            duration_s = now - self._outage_start_times[engine.name]
            if duration_s >= (threshold_s if engine.has_connected else startup_threshold_s):
                title = "An engine is down" if engine.problem else "An engine lacks the current weights"
                state = "has been down" if engine.problem else "has lacked the current weights"
                body = f"{engine.name} {state} for {duration_s:.0f} s. GET /v1/engines says why."
                cause = f"{'engine' if engine.problem else 'weights of'} {engine.name}"
                notifications.append(Notification(cause, title, body))
        return notifications


class PauseRule:
    """Reports the policies that stay paused with pending tasks for `threshold_s`, as after a trainer's crash."""

    def __init__(self, threshold_s: float) -> None:
        self._threshold_s = threshold_s
        self._pause_start_times: dict[tuple[str, int], float] = {}

    def evaluate(self, policies: Iterable[Policy], runs: Sequence[RunProgress], now: float) -> list[Notification]:
        waiting_names = {run.policy for run in runs if run.pending}
        keys = [(policy.name, policy.epoch) for policy in policies if policy.paused and policy.name in waiting_names]
        self._pause_start_times = {key: self._pause_start_times.get(key, now) for key in keys}
        return [
            Notification(
                f"pause of {name}",
                "A policy is still paused",
                f"Policy {name} has been paused for {now - start_time:.0f} s, and its tasks wait for a call of resume.",
            )
            for (name, _), start_time in self._pause_start_times.items()
            if now - start_time >= self._threshold_s
        ]


class StallRule:
    """Reports the runs that have pending tasks and finish none for `stall_s`."""

    def __init__(self, stall_s: float) -> None:
        self.stalled_runs: list[RunProgress] = []
        self._stall_s = stall_s
        self._idle_s: dict[tuple[str, int], float] = {}

    def evaluate(self, runs: Sequence[RunProgress], elapsed_s: float, is_suspended: bool) -> list[Notification]:
        """While `is_suspended`, the timers stop but are not reset, since a trainer may pause at every step."""
        active = {(run.run_id, run.finished): run for run in runs if run.pending and not run.waits_for_ack}
        counted_s = 0 if is_suspended else elapsed_s
        self._idle_s = {key: self._idle_s[key] + counted_s if key in self._idle_s else 0 for key in active}
        self.stalled_runs = [
            run for key, run in active.items() if not is_suspended and self._idle_s[key] >= self._stall_s
        ]
        return [
            Notification(
                f"stall of {run.run_id}",
                "A run has stalled",
                f"Run {run.name} has finished none of its {run.pending} pending tasks for {self._stall_s:g} s.",
            )
            for run in self.stalled_runs[:_MAX_STALL_NOTIFICATIONS]
        ]

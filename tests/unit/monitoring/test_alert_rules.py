"""Tests the rules that decide when to send a notification."""

import pytest

from rollout_client import Failure, Group, Trajectory
from rollout_service.monitoring.alert_rules import FailureRule, StallRule
from rollout_service.store.alerts import RunProgress


@pytest.mark.parametrize(
    ("failure_count", "successes_per_failure", "interval_s", "is_burst"),
    [(20, 0, 0, True), (19, 0, 0, False), (100, 8, 10, True), (100, 10, 0, False), (100, 0, 16, False)],
)
def test_burst_requires_enough_failures_within_both_windows(failure_count, successes_per_failure, interval_s, is_burst):
    rule = FailureRule()
    trajectories = [Trajectory(index=index, status="ok") for index in range(successes_per_failure)]
    trajectories.append(Trajectory(index=99, status="failed", error=Failure("deadline", "")))
    group = Group(task_id="t", status="ok", trajectories=trajectories)
    notifications = []
    for index in range(failure_count):
        notifications += rule.evaluate("run", "env", group, index * interval_s)
    assert bool(notifications) == is_burst


def test_stall_timer_is_reset_by_progress_but_only_suspended_by_a_pause():
    rule = StallRule(10)
    steps = [(0, 6, False), (0, 6, False), (1, 6, False), (1, 6, False), (1, 99, True), (1, 3, False), (1, 1, False)]
    is_stalled = [
        bool(rule.evaluate([RunProgress("run", "id", finished_count, 5, 0, False)], elapsed_s, is_paused))
        for finished_count, elapsed_s, is_paused in steps
    ]
    assert is_stalled == [False] * 6 + [True]

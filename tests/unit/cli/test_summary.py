"""The statistics that `rollout run` prints."""

import itertools

import pytest

from rollout_client import Failure, Group, Trajectory
from rollout_service.cli.run.summary import JobSummary, compute_pass_at_k


def test_pass_at_k_is_the_fraction_of_subsets_with_a_pass():
    for k, pass_count in itertools.product(range(1, 6), range(6)):
        subsets = list(itertools.combinations([True] * pass_count + [False] * (5 - pass_count), k))
        assert compute_pass_at_k(k, 5, pass_count) == pytest.approx(sum(map(any, subsets)) / len(subsets))


def test_failed_episodes_count_as_not_passed():
    trajectories = [Trajectory(index=index, status="ok", reward=1.0) for index in range(6)]
    trajectories += [Trajectory(index=index, status="failed", error=Failure("deadline", "")) for index in (6, 7)]
    summary = JobSummary(1, 1.0)
    summary.add_group(Group(task_id="a", status="ok", trajectories=trajectories))
    text = "\n".join(summary.format_lines())
    assert "pass@1        0.750 over 1 tasks (without failed episodes: 1.000 over 1 tasks)" in text
    assert "pass@8        1.000 over 1 tasks (without failed episodes: no task has 8 episodes)" in text


def test_group_that_failed_without_trajectories_counts_for_every_k():
    summary = JobSummary(2, 1.0)
    trajectories = [Trajectory(index=index, status="ok", reward=1.0) for index in range(2)]
    summary.add_group(Group(task_id="a", status="ok", trajectories=trajectories), 2)
    summary.add_group(Group(task_id="b", status="failed", error=Failure("crashed", "")), 2)
    assert "pass@2        0.500 over 2 tasks (without failed episodes: 1.000 over 1 tasks)" in summary.format_lines()

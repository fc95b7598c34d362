import numpy as np

from rollout_client.statistics import GroupStatistics, compute_group_statistics
from rollout_client.types import Conversation, Failure, Group, Segment, ToolCall, Trajectory, Turn, VersionSpan


def make_turn(segment=0, start=10, end=14, **fields):
    return Turn(segment, start, end, "stop", prompt_digest=0, **fields)


def make_segment(length, version=0, **fields):
    zeros = np.zeros(length)
    return Segment(zeros, zeros, zeros, 1, [VersionSpan(1, length, version)], **fields)


def make_trajectory(**fields):
    return Trajectory(**{"index": 0, "status": "ok", "stop_reason": "answered"} | fields)


def compute_statistics(*trajectories, **fields):
    return compute_group_statistics(Group(task_id="task", status="ok", trajectories=list(trajectories), **fields))


def test_group_without_trajectories_reports_only_its_own_error():
    error = Failure("environment", "reset raised")
    statistics = compute_statistics(error=error)
    assert statistics == GroupStatistics(failures=[error])
    assert statistics.mean_reward is None


def test_failed_trajectory_counts_as_a_failure_without_a_stop_reason():
    error = Failure("deadline", "timed out")
    failed = make_trajectory(status="failed", stop_reason=None, error=error)
    statistics = compute_statistics(make_trajectory(), failed, make_trajectory(), error=error)
    assert statistics.failures == [error]
    assert statistics.stop_reasons == {"answered": 2}
    assert statistics.trajectory_count == 3


def test_rewards_exclude_unscored_trajectories():
    statistics = compute_statistics(make_trajectory(reward=0.0), make_trajectory(), make_trajectory(reward=3.0))
    assert statistics.rewards == [0.0, 3.0]
    assert statistics.mean_reward == 1.5


def test_versions_include_hint_versions():
    trajectory = make_trajectory(segments=[make_segment(5, version=2), make_segment(5, version=3, hint_version=0)])
    assert compute_statistics(trajectory).versions == {0, 2, 3}


def test_tokens_are_summed_over_turns_and_segments():
    trajectory = make_trajectory(turns=[make_turn(), make_turn(start=20, end=25)], segments=[make_segment(25)])
    statistics = compute_statistics(trajectory, trajectory)
    assert (statistics.turn_count, statistics.segment_count) == (4, 2)
    assert (statistics.sampled_tokens, statistics.total_tokens) == (18, 50)


def test_chat_api_tokens_are_counted_separately():
    trajectory = make_trajectory(turns=[make_turn(start=0, end=0)], usage={"prompt_tokens": 7, "completion_tokens": 3})
    statistics = compute_statistics(trajectory)
    assert (statistics.api_sampled_tokens, statistics.api_total_tokens) == (3, 10)
    assert (statistics.sampled_tokens, statistics.total_tokens, statistics.segment_count) == (0, 0, 0)


def test_cache_totals_cover_only_turns_that_report_cached_tokens():
    turns = [make_turn(cached_tokens=count) for count in (None, 0, 8)]
    statistics = compute_statistics(make_trajectory(turns=turns))
    assert (statistics.cache_report_count, statistics.prompt_tokens, statistics.cached_tokens) == (2, 20, 8)


def test_cache_hits_and_misses_of_a_turn_are_never_negative():
    statistics = compute_statistics(make_trajectory(turns=[make_turn(cached_tokens=-1), make_turn(cached_tokens=16)]))
    assert (statistics.cache_hit_tokens, statistics.cache_miss_tokens) == (16, 11)


def test_prefix_mismatches_exclude_condensing_and_new_conversations():
    turns = [make_turn(0), make_turn(1, condensed_results=2), make_turn(1), make_turn(2, conversation=1), make_turn(3)]
    trajectory = make_trajectory(turns=turns, conversations=[Conversation([]), Conversation([])])
    assert compute_statistics(trajectory).prefix_mismatch_count == 1


def test_retries_exclude_the_first_attempt():
    statistics = compute_statistics(make_trajectory(attempts=3, turns=[make_turn(), make_turn(requests=4)]))
    assert (statistics.episode_retry_count, statistics.generation_retry_count) == (2, 3)


def test_durations_are_summed_by_phase():
    turn = make_turn(wait_s=1.0, generate_s=2.0, tool_calls=[ToolCall("call_0", "add", duration_s=4.0)])
    statistics = compute_statistics(make_trajectory(turns=[turn, turn], score_s=0.5))
    assert (statistics.wait_s, statistics.generate_s, statistics.tool_s, statistics.score_s) == (2.0, 4.0, 8.0, 0.5)

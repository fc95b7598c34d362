"""The arrays, rewards and statistics that a trainer derives from the groups of a service."""

import asyncio
import itertools

import numpy as np
import pytest

from rollout_client import pack, pad, token_rewards
from rollout_service.envs import Feedback
from rollout_service.testing import logprobs_of
from tests.support.group_builders import GROUPS
from tests.support.harness import make_script, start_service


@pytest.fixture(scope="module")
def two_segment_run():
    """Three groups whose episodes have two segments each, and the statistics of their run with one unacked group."""
    rewards = itertools.count()

    class TwoTurnEnvironment:
        def respond(self, message):
            return "Again." if "One" in message else None

        def get_reward(self):
            return next(rewards)

    async def run_groups():
        task = {"env": "two_turns", "n": 2, "context": "rerender"}
        script = make_script("<think>\nHm.\n</think>\n\nOne.", "Two.")
        async with start_service(script, {"two_turns": TwoTurnEnvironment}) as harness:
            groups = [
                await harness.run_group(**task),
                await harness.run_group(**task, sampling={"temperature": 0}),
                await harness.run_group(**task, sampling={"temperature": 0.5, "logprobs": "raw"}),
            ]
            await harness.client.submit(["Unread."])
            await harness.client.pull(3, wait_s=30)
            return groups, await harness.client.stats()

    return asyncio.run(run_groups())


def test_segments_share_the_advantage_of_their_episode(two_segment_run):
    groups, _ = two_segment_run
    arrays = pad(groups)
    assert [source[1:] for source in arrays.sources] == [(0, 0), (0, 1), (1, 0), (1, 1)] * 3
    advantages = [set(row[mask]) for row, mask in zip(arrays.advantages, arrays.loss_mask, strict=True)]
    assert advantages[:4] == [{trajectory.reward - 0.5} for trajectory in groups[0].trajectories for _ in range(2)]


def test_padded_logprobs_equal_those_of_the_engine(two_segment_run):
    groups, _ = two_segment_run
    arrays = pad(groups)
    np.testing.assert_array_equal(arrays.logprobs, [logprobs_of(row) for row in arrays.token_ids] * arrays.loss_mask)


def test_temperature_is_1_for_default_greedy_and_raw_logprobs(two_segment_run):
    groups, _ = two_segment_run
    assert (pad(groups).temperatures == 1).all()


def test_stats_is_a_flat_dict_of_floats(two_segment_run):
    _, stats = two_segment_run
    assert {type(value) for value in stats.values()} == {float}
    assert [stats[f"rollout/{name}"] for name in ("reward_mean", "submitted", "pending", "unacked")] == [2.5, 4, 0, 1]


class TurnRewardEnvironment:
    """Rewards each of three turns with its number, and the episode with 10."""

    turn_count = 0

    def respond(self, message):
        self.turn_count += 1
        return Feedback("Again." if self.turn_count < 3 else None, reward=self.turn_count)

    def get_reward(self):
        return 10


async def run_episode_with_turn_rewards():
    """Return a trajectory of three turns in two segments, and the statistics of its run."""
    script = make_script("One.", "<think>\nHm.\n</think>\n\nTwo.", "Three.")
    async with start_service(script, {"turn_rewards": TurnRewardEnvironment}) as harness:
        trajectory = await harness.run_episode(env="turn_rewards", context="rerender")
        return trajectory, (await harness.client.info()).stats


async def test_run_statistics_report_prefix_merges():
    _, stats = await run_episode_with_turn_rewards()
    assert [stats[name] for name in ("turns", "segments", "merge_ratio", "prefix_mismatches")] == [3, 2, 1.5, 1]


async def test_token_rewards_are_assigned_to_the_last_token_of_each_turn():
    trajectory, _ = await run_episode_with_turn_rewards()
    rewards = token_rewards(trajectory)
    assert [rewards[turn.segment][turn.end - 1] for turn in trajectory.turns] == [1, 2, 13]
    assert sum(array.sum() for array in rewards) == trajectory.reward


def test_transformers_does_not_attend_across_padded_or_packed_sequences():
    torch = pytest.importorskip("torch")
    from rollout_client.grpo import before_trained
    from tests.support.reference_model import recompute_logprobs
    from tests.support.small_models import make_small_model

    model = make_small_model()
    groups_by_task_id = {group.task_id: group for group in GROUPS}
    logprobs_by_source = {}
    for source in pad(GROUPS).sources:
        segment = groups_by_task_id[source.task_id].trajectories[source.trajectory].segments[source.segment]
        logprobs_by_source[source] = recompute_logprobs(model, segment.token_ids, segment.loss_mask)
    for numpy_arrays in (pad(GROUPS), *pack(GROUPS, 7)):
        arrays = numpy_arrays.to_torch()
        inputs = {"attention_mask": arrays.attention_mask, "position_ids": arrays.position_ids, "use_cache": False}
        logits = before_trained(model(input_ids=arrays.token_ids, **inputs).logits, arrays)
        logprobs = -torch.nn.functional.cross_entropy(logits, arrays.token_ids[arrays.loss_mask], reduction="none")
        expected = np.concatenate([logprobs_by_source[source] for source in arrays.sources])
        np.testing.assert_allclose(logprobs.detach(), expected, atol=1e-4)

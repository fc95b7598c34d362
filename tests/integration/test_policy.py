"""Pauses, versions, staleness and rollbacks, on the scripted engine."""

import asyncio

import pytest

from rollout_client import AsyncClient, ServiceError
from rollout_service.testing import Fault, ScriptedVllm
from tests.support.harness import make_script, start_service
from tests.support.models import load_qwen_template
from tests.support.policy_scripts import WAIT_SCRIPT, get_versions, make_blocking_environment
from tests.support.trajectories import assert_exact_logprobs
from tests.support.waiting import wait_until


async def test_pause_blocks_running_episodes_and_suspends_their_timeout():
    release = asyncio.Event()
    started = []
    async with start_service(WAIT_SCRIPT, make_blocking_environment(release, started)) as harness:
        rollout_task = asyncio.create_task(harness.run_episode(env="waiting", budget={"timeout_s": 1.5}))
        await wait_until(lambda: started)
        assert (await harness.client.pause()).paused
        release.set()
        await asyncio.sleep(1.7)
        assert len(harness.engine.requests) == 1
        assert (await harness.client.resume(1)).paused is False
        trajectory = await rollout_task
    assert get_versions(trajectory) == [0, 1]
    assert len({request["cache_salt"] for request in harness.engine.requests}) == 2


@pytest.mark.parametrize(("dev_mode", "expected"), [(True, [0, 4]), (False, [4])])
async def test_abort_keeps_returned_tokens_or_repeats_the_generation(dev_mode, expected):
    async with (
        ScriptedVllm(load_qwen_template(), make_script("one two three four"), dev_mode=dev_mode) as engine,
        start_service(engine=engine) as harness,
    ):
        engine.fail(Fault.UNTIL_ABORTED)
        rollout_task = asyncio.create_task(harness.run_episode())
        await wait_until(lambda: engine.in_flight)
        assert (await harness.client.pause("abort")).in_flight == 0
        await wait_until(lambda: not engine.in_flight)
        await harness.client.resume(4)
        trajectory = await rollout_task
    assert_exact_logprobs(trajectory)
    assert (get_versions(trajectory), trajectory.messages[-1]["content"]) == (expected, "one two three four")


async def test_drain_stays_paused_until_generations_finish_or_a_resume_supersedes_it():
    release = asyncio.Event()

    async def script(_):
        await release.wait()
        return "Done."

    async with start_service(script) as harness:
        rollout_task = asyncio.create_task(harness.run_episode())
        await wait_until(lambda: harness.engine.in_flight)
        timeout_response = await harness.http.post("/v1/policy/pause", json={"mode": "drain", "timeout_s": 0.1})
        assert (timeout_response.status_code, (await harness.client.policy()).paused) == (504, True)
        superseded_pause = asyncio.create_task(harness.http.post("/v1/policy/pause", json={"mode": "drain"}))
        await asyncio.sleep(0.3)
        await harness.client.resume()
        assert (await superseded_pause).status_code == 409
        pause_task = asyncio.create_task(harness.client.pause("drain"))
        release.set()
        assert (await pause_task).in_flight == 0
        assert (await rollout_task).turns[0].requests == 1


async def test_engine_side_pause_does_not_count_toward_timeouts():
    async def script(_):
        engine.paused = True
        await asyncio.sleep(2.5)
        engine.paused = False
        return "Done."

    async with (
        ScriptedVllm(load_qwen_template(), script, dev_mode=True) as engine,
        start_service(engine=engine, generation_timeout_s=1.5) as harness,
    ):
        trajectory = await harness.run_episode(budget={"timeout_s": 1.5})
    assert (trajectory.status, trajectory.turns[0].requests) == ("ok", 1)


@pytest.mark.parametrize(
    ("labels", "expected", "request_count"),
    [
        (("default", "step-4"), [3, 3], 1),
        (("3", "4"), [3, 4], 1),
        (("²", "-1"), [3, 3], 1),
        (("2", "4"), [4], 2),
        (("3", "900"), [4], 2),
    ],
)
async def test_span_gets_an_announced_label_and_a_response_with_another_number_is_discarded(
    labels, expected, request_count
):
    async def script(_):
        if len(harness.engine.requests) == 1:
            await harness.client.resume(4)
            harness.engine.labels = lambda count: [(1, labels[0]), (count, labels[1])]
        else:
            harness.engine.labels = lambda count: [(count, "4")]
        return "one two three"

    async with start_service(script) as harness:
        await harness.client.resume(3)
        trajectory = await harness.run_episode()
    assert_exact_logprobs(trajectory)
    assert (get_versions(trajectory), trajectory.turns[0].requests) == (expected, request_count)


async def test_staleness_is_computed_at_delivery_from_the_oldest_token():
    release = asyncio.Event()
    started = []
    async with start_service(WAIT_SCRIPT, make_blocking_environment(release, started)) as harness:
        await harness.client.configure(max_staleness=2)
        await harness.client.resume(5)
        await harness.client.submit([{"id": "a", "prompt": "Go.", "env": "waiting"}])
        await wait_until(lambda: started)
        await harness.client.resume(7)
        release.set()
        assert get_versions((await harness.client.task("a", wait_s=30)).group.trajectories[0]) == [5, 7]
        await harness.client.resume(8)
        (page_group,) = (await harness.client.pull()).groups
        task_group = (await harness.client.task("a")).group
        await harness.client.configure(max_staleness=None)
        assert (await harness.client.pull()).groups[0].status == "ok"
    assert page_group == task_group
    assert (page_group.status, page_group.trajectories[0].segments) == ("stale", [])


async def test_rollback_invalidates_stored_groups_and_running_episodes():
    release = asyncio.Event()
    started = []

    class FirstCallBlocks:
        async def wait(self):
            started.append(harness.episode_count)
            if len(started) == 1:
                await release.wait()

    async with start_service(WAIT_SCRIPT, {"waiting": FirstCallBlocks}) as harness:
        for version in (1, 2):
            await harness.client.resume(version)
            await harness.run_group()
        rollout_task = asyncio.create_task(harness.run_group(env="waiting", n=2))
        await wait_until(lambda: len(started) == 2 and harness.episode_count == 1)
        await harness.client.resume(1)
        await harness.client.resume(2)  # New weights with a version number that was used before.
        release.set()
        group = await rollout_task
        statuses = [group.status for group in (await harness.client.pull(after=0)).groups]
    assert statuses == ["ok", "stale", "ok"]
    assert len(started) == 4
    assert min(started) >= 1  # An episode that had finished is counted again when it restarts.
    assert harness.episode_count == 0
    assert [(trajectory.attempts, get_versions(trajectory)) for trajectory in group.trajectories] == [(1, [2, 2])] * 2
    assert len({request["cache_salt"] for request in harness.engine.requests}) == 3


async def test_rollback_during_reward_computation_makes_the_group_stale():
    async def roll_back_and_reward(completions, **_):
        await harness.client.resume(0)
        return [1]

    async with start_service(envs={"graded": type("Graded", (), {"reward_funcs": [roll_back_and_reward]})}) as harness:
        await harness.client.resume(1)
        assert (await harness.run_group(env="graded")).status == "stale"


async def test_policy_persists_across_a_restart(tmp_path):
    async with ScriptedVllm(load_qwen_template()) as engine:
        async with start_service(engine=engine, store=f"sqlite:///{tmp_path}/db") as harness:
            await harness.client.resume(7)
            await harness.client.pause()
        async with start_service(engine=engine, store=f"sqlite:///{tmp_path}/db") as harness:
            policy = await harness.client.policy()
            assert (policy.version, policy.paused) == (7, True)
            await harness.client.resume()
            assert get_versions(await harness.run_episode()) == [7]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"model": "step-1"}, "load 'step-1' there first"), ({"weights": "x"}, "start the service with weights_root")],
)
async def test_resume_rejects_a_policy_that_the_engine_cannot_serve(options, message):
    async with start_service() as harness:
        with pytest.raises(ServiceError, match=message):
            await harness.client.resume(1, **options)
        assert (await harness.client.policy()).version == 0


async def test_resume_switches_the_adapter():
    async with start_service() as harness:
        harness.engine.adapters.append("step-1")
        for version, model in [(1, "step-1"), (2, None), (3, "")]:
            await harness.client.resume(version, model=model)
            await harness.run_episode()
    assert [request["model"] for request in harness.engine.requests] == ["step-1", "step-1", "scripted"]


async def test_max_ahead_bounds_running_plus_unacknowledged_groups():
    async with start_service() as harness, AsyncClient(harness.service.url) as other_client:
        await harness.client.configure(max_ahead=3)
        await harness.client.submit([{"id": str(index), "prompt": "Go."} for index in range(10)])
        for acked_cursor, finished_count in [(0, 3), (2, 5), (5, 8)]:
            await harness.client.ack(acked_cursor)
            for index in range(finished_count):
                await harness.client.task(str(index), wait_s=30)
            await other_client.rollout(["Go."])  # When this returns, the dispatcher has polled the queue again.
            assert (await harness.client.info()).cursor == finished_count


@pytest.mark.parametrize(
    ("rewards", "status"),
    [([1, 1], "filtered"), ([1, 0], "ok"), ([1], "ok"), ([1, None], "ok"), ([0, 0, None], "filtered")],
)
async def test_drop_uniform_filters_groups_of_two_or_more_equal_rewards(rewards, status):
    values = iter(rewards)
    async with start_service(envs={"scored": type("Scored", (), {"get_reward": lambda self: next(values)})}) as harness:
        await harness.client.configure(drop_uniform=True)
        group = await harness.run_group(env="scored", n=len(rewards))
        unscored = await harness.run_group(n=2)
    assert (group.status, unscored.status) == (status, "ok")
    assert any(trajectory.segments for trajectory in group.trajectories) == (status == "ok")

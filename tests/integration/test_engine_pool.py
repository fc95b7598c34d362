"""Admission, routing and failover in the engine pool, and changes to its engines at run time."""

import asyncio
import collections

import pytest

from rollout_service.testing import Fault, ScriptedVllm, tool_call
from tests.support.harness import make_script, start_service
from tests.support.models import load_qwen_template, load_smollm
from tests.support.trajectories import assert_exact_logprobs
from tests.support.waiting import wait_until

SCRIPT = make_script(tool_call("calculator", expression="1+1"), "2")
TASK = {"prompt": "1+1?", "env": "calculator", "args": {"answer": 2}}


@pytest.mark.parametrize(
    ("options", "settings", "expected_inflight"),
    [
        ({}, {}, range(300, 301)),
        ({"cache_tokens": 20_000}, {}, range(5, 50)),
        ({"cache_tokens": None}, {}, [256]),
        ({}, {"episodes_per_engine": 7}, [7]),
    ],
)
async def test_admission_uses_the_reported_cache_size_or_a_fixed_limit(options, settings, expected_inflight, caplog):
    release = asyncio.Event()

    async def script(_):
        await release.wait()
        return "Done."

    async with (
        ScriptedVllm(load_qwen_template(), script, **options) as engine,
        start_service(engine=engine, **settings) as harness,
    ):
        rollout_task = asyncio.create_task(
            harness.client.rollout([f"Task {index}. " + "word " * 100 for index in range(300)])
        )
        await wait_until(lambda: engine.in_flight + harness.service.backend.scheduler.waiting_count == 300)
        assert engine.in_flight in expected_inflight
        release.set()
        assert {group.status for group in await rollout_task} == {"ok"}
    assert ("reports no KV capacity" in caplog.text) == (options == {"cache_tokens": None})


async def test_each_group_stays_on_one_of_the_data_parallel_ranks():
    async with ScriptedVllm(load_qwen_template(), ranks=4) as engine, start_service(engine=engine) as harness:
        await harness.client.rollout([{"prompt": f"Task {index}.", "n": 3} for index in range(40)])
    ranks = collections.defaultdict(set)
    for request in engine.requests:
        ranks[tuple(request["prompt"])].add(request["rank"])
    assert {frozenset(prompt_ranks) for prompt_ranks in ranks.values()} == {frozenset(rank) for rank in "0123"}


async def test_episodes_survive_the_crash_and_restart_of_one_of_two_engines():
    async def script(turn):
        await asyncio.sleep(0.02)
        return "2" if turn.text.count("<tool_call>") > 6 else tool_call("calculator", expression="1+1")

    first_engine = ScriptedVllm(load_qwen_template(), script)
    second_engine = ScriptedVllm(load_qwen_template(), script)
    async with (
        first_engine,
        second_engine,
        start_service(engine=[first_engine, second_engine], max_generation_tries=1, max_episodes=40) as harness,
    ):
        rollout_task = asyncio.create_task(harness.client.rollout([TASK | {"n": 4}] * 40))
        await wait_until(lambda: len(first_engine.requests) > 30 and first_engine.in_flight)
        await first_engine.stop()
        groups = await rollout_task
        await first_engine.start()
        await wait_until(lambda: not harness.engine_handles[0].problem)
        first_engine.requests.clear()
        await harness.client.rollout(["Go."] * 20)
    for trajectory in (trajectory for group in groups for trajectory in group.trajectories):
        assert_exact_logprobs(trajectory)
    assert first_engine.requests
    assert any(turn.requests > 1 for group in groups for turn in group.trajectories[0].turns)


async def test_group_migrates_from_an_engine_that_returns_errors():
    first_engine = ScriptedVllm(load_qwen_template())
    second_engine = ScriptedVllm(load_qwen_template())
    async with (
        first_engine,
        second_engine,
        start_service(engine=[first_engine, second_engine], max_generation_tries=2) as harness,
    ):
        await wait_until(lambda: len(harness.service.backend.scheduler.caches) == 2)
        first_engine.fail(*[Fault.SERVER_ERROR] * 100)
        assert {group.status for group in await harness.client.rollout(["Go."] * 20)} == {"ok"}


@pytest.mark.parametrize("drain", [True, False])
async def test_engine_is_replaced_while_an_episode_runs(drain):
    release = asyncio.Event()

    async def blocking_script(turn):
        await release.wait()
        return SCRIPT(turn)

    added = ScriptedVllm(load_qwen_template(), SCRIPT)
    incompatible = ScriptedVllm(load_smollm())
    async with added, incompatible, start_service(blocking_script) as harness:
        rollout_task = asyncio.create_task(harness.run_episode(**TASK))
        await wait_until(lambda: harness.engine.in_flight)
        for url, status in [(incompatible.url, 422), ("file:///x", 422), (added.url, 200), (added.url, 200)]:
            assert (await harness.http.post("/v1/engines", json={"url": url})).status_code == status
        removal_task = asyncio.create_task(
            harness.http.delete("/v1/engines", params={"url": harness.engine.url, "drain": drain})
        )
        if drain:
            await wait_until(lambda: harness.engine_handles[0].is_draining)
            assert (await harness.http.post("/v1/engines", json={"url": harness.engine.url})).status_code == 409
            release.set()
        assert [engine["url"] for engine in (await removal_task).json()["engines"]] == [added.url]
        trajectory = await rollout_task
        assert (await harness.http.delete("/v1/engines", params={"url": harness.engine.url})).status_code == 404
    assert_exact_logprobs(trajectory)
    assert (len(harness.engine.requests), trajectory.turns[0].requests) == (1, 1 if drain else 2)


async def test_engine_additions_and_removals_persist_across_restarts(tmp_path):
    listed_urls = []
    async with ScriptedVllm(load_qwen_template()) as first_engine, ScriptedVllm(load_qwen_template()) as second_engine:
        for method, options in [
            ("DELETE", {"params": {"url": second_engine.url}}),
            ("POST", {"json": {"url": second_engine.url}}),
            ("GET", {}),
        ]:
            async with start_service(engine=[first_engine, second_engine], store=f"sqlite:///{tmp_path}/db") as harness:
                listed_urls.append(
                    [engine["url"] for engine in (await harness.http.get("/v1/engines")).json()["engines"]]
                )
                (await harness.http.request(method, "/v1/engines", **options)).raise_for_status()
    assert listed_urls == [
        [first_engine.url, second_engine.url],
        [first_engine.url],
        [first_engine.url, second_engine.url],
    ]

"""A request that crashes engines fails alone, an engine that rejects work loses it, and a blocked run says why."""

import asyncio
import contextlib

import pytest

from rollout_service.monitoring import Monitor
from rollout_service.testing import Fault, ScriptedVllm
from tests.support.harness import start_service
from tests.support.models import load_qwen_template
from tests.support.trajectories import assert_exact_logprobs
from tests.support.waiting import wait_until


@contextlib.asynccontextmanager
async def start_crashing_engines(engine_count, should_crash):
    """Yield engines that crash on a turn for which `should_crash` is true, and a list with one item for each crash.

    An engine restarts once the service has noticed its crash.
    """
    crashes = []
    services = []

    async def restart(engine):
        await engine.stop()
        handles = [handle for service in services for handle in service.engine_handles]
        await wait_until(lambda: all(handle.problem for handle in handles if handle.engine.name == engine.url))
        await engine.start()

    def create_engine():
        async def script(turn):
            await asyncio.sleep(0.02)
            if should_crash(turn):
                if not any(crashed is engine and not task.done() for crashed, task in crashes):
                    crashes.append((engine, asyncio.create_task(restart(engine))))
                await asyncio.Event().wait()
            return "one two three"

        engine = ScriptedVllm(load_qwen_template(), script)
        return engine

    async with contextlib.AsyncExitStack() as stack:
        engines = [await stack.enter_async_context(create_engine()) for _ in range(engine_count)]
        services.append(await stack.enter_async_context(start_service(engine=engines)))
        yield services[0], crashes
        await asyncio.gather(*(task for _, task in crashes))


@pytest.mark.parametrize("engine_count", [1, 3])
@pytest.mark.parametrize(("crashes_in_prefill", "max_crash_count"), [(True, 3), (False, 5)])
async def test_task_that_crashes_engines_fails_by_name_and_the_others_finish(
    engine_count, crashes_in_prefill, max_crash_count, caplog
):
    def should_crash(turn):
        return "poison" in turn.text and (crashes_in_prefill or turn.request["max_tokens"] > 1)

    tasks = [{"id": "bad", "prompt": "poison", "n": 4}, *({"prompt": f"Task {index}.", "n": 2} for index in range(30))]
    async with start_crashing_engines(engine_count, should_crash) as (harness, crashes):
        poisoned, *others = await harness.client.rollout(tasks)
        crash_count = len(crashes)
        if crashes_in_prefill:
            assert (await harness.run_group("poison")).error.code == "engine_crash"
    # The task's episodes may reach several engines at once, so each step of the isolation can cost one crash of each.
    assert crash_count == len(crashes) <= max_crash_count * engine_count
    assert [trajectory.error.code for trajectory in poisoned.trajectories] == ["engine_crash"] * 4
    assert "crashed while it ran only a request of this task" in caplog.text
    for trajectory in (trajectory for group in others for trajectory in group.trajectories):
        assert_exact_logprobs(trajectory)


async def test_crashes_with_another_cause_fail_no_task():
    async with start_crashing_engines(1, lambda _: len(crashes) < 2) as (harness, crashes):
        groups = await harness.client.rollout([f"Task {index}." for index in range(10)])
        assert 1 in [request["max_tokens"] for request in harness.engine[0].requests]
    assert [group.status for group in groups] == ["ok"] * 10


async def test_engine_that_is_healthy_but_answers_503_loses_its_episodes_until_it_recovers(monkeypatch, caplog):
    async with (
        ScriptedVllm(load_qwen_template()) as rejecting,
        ScriptedVllm(load_qwen_template()) as working,
        start_service(engine=[rejecting, working]) as harness,
    ):
        await wait_until(lambda: all(handle.held_weights.salts for handle in harness.engine_handles))
        rejecting.fail(*[Fault.PAUSED] * 10_000)
        groups = await harness.client.rollout([f"Task {index}." for index in range(20)])
        status = (await harness.http.get("/v1/engines")).json()["engines"][0]
        rejecting.faults.clear()
        monkeypatch.setattr("rollout_service.engines.circuit_breaker.COOLDOWN_S", 0)
        while harness.engine_handles[0].circuit_breaker.problem:
            await harness.client.rollout([f"Task {index}." for index in range(4)])
    assert {group.status for group in groups} == {"ok"}
    assert "keeps failing requests: HTTP 503" in status["problem"]
    assert "keeps failing requests: HTTP 503" in caplog.text


async def pause_policy(harness):
    await harness.client.pause()


async def stop_engine(harness):
    await harness.engine.stop()


async def reject_all_requests(harness):
    harness.engine.fail(*[Fault.PAUSED] * 100_000)


async def leave_groups_unacked(harness):
    await harness.client.configure(max_ahead=1)
    await harness.client.submit([{"id": "unacked", "prompt": "Go."}])
    await harness.client.task("unacked", wait_s=30)


@pytest.mark.parametrize(
    ("block", "reason"),
    [
        (pause_policy, "policy 'default' is paused at version 0"),
        (stop_engine, "no engine is up"),
        (reject_all_requests, "keeps failing requests"),
        (leave_groups_unacked, "unacknowledged groups have reached max_ahead"),
    ],
)
async def test_client_and_service_log_why_a_run_cannot_progress(block, reason, monkeypatch, caplog):
    def get_loggers():
        messages = [record for record in caplog.records if "run test cannot progress" in record.message]
        return {record.name.partition(".")[0] for record in messages if reason in record.message}

    monkeypatch.setattr("rollout_client._requests.flows.LONG_POLL_S", 0.05)
    monkeypatch.setattr(Monitor, "poll_interval_s", 0.02)
    monkeypatch.setattr(Monitor, "outage_threshold_s", 0.05)
    async with start_service() as harness:
        await block(harness)
        rollout = asyncio.create_task(harness.run_group())
        await wait_until(lambda: get_loggers() == {"rollout_client", "rollout_service"})
        assert reason in (await harness.client.info()).blocker
        rollout.cancel()

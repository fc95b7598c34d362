"""Each version label names the weights that the engine held, through loads, failures and restarts."""

import asyncio
import contextlib
import shutil
from types import SimpleNamespace

import pytest

from rollout_client import AsyncClient, ServiceError
from rollout_service.testing import Fault, ScriptedVllm
from tests.support.checkpoints import write_adapter, write_checkpoint
from tests.support.harness import start_service
from tests.support.models import load_qwen_template
from tests.support.policy_scripts import get_versions
from tests.support.waiting import wait_until


def create_engine(dev_mode=True):
    """Return an engine whose completion is the name of the weights that sample it."""

    def script(turn):
        return engine.weights.adapters.get(turn.request["model"], engine.weights.base)

    engine = ScriptedVllm(load_qwen_template(), script, dev_mode=dev_mode)
    return engine


def describe_sample(group):
    """Return the versions of the first trajectory of `group`, and the weights that sampled it."""
    trajectory = group.trajectories[0]
    return get_versions(trajectory), trajectory.messages[-1]["content"]


async def wait_for_engines(harness, condition):
    """Poll `GET /v1/engines` until its list meets `condition`, and return the list."""
    async with asyncio.timeout(30):
        while not condition(engines := (await harness.http.get("/v1/engines")).json()["engines"]):
            await asyncio.sleep(0.01)
    return engines


async def wait_for_problem(harness, phrase, index=0):
    engines = await wait_for_engines(harness, lambda engines: phrase in (engines[index]["problem"] or ""))
    return engines[index]


@pytest.fixture
async def engine():
    async with create_engine() as engine:
        yield engine


@pytest.fixture
async def harness(engine, tmp_path):
    async with start_service(engine=engine, weights_root=tmp_path) as harness:
        yield harness


@pytest.mark.parametrize("dev_mode", [True, False])
async def test_response_of_an_engine_that_restarted_between_checks_is_discarded(dev_mode, caplog):
    async with create_engine(dev_mode) as engine, start_service(engine=engine) as harness:
        engine.weights.base = "sent-7"
        await harness.client.resume(7)
        assert describe_sample(await harness.run_group()) == ([7], "sent-7")

        def restart_once(turn):
            engine.script = script
            engine.weights.reset()
            return script(turn)

        script = engine.script
        engine.script = restart_once
        rollout = asyncio.create_task(harness.run_group())
        status = await wait_for_problem(harness, "restarted with its initial weights, and does not hold version 7")
        assert (status["weight_version"], status["up"], len(engine.requests)) == (None, False, 2)
        assert "no engine is known to hold version 7" in (await harness.client.policy()).problem
        engine.weights.base = "sent-8"
        await harness.client.resume(8)
        assert describe_sample(await rollout) == ([8], "sent-8")
    assert "gets no work: it has restarted" in caplog.text


@pytest.mark.parametrize("dev_mode", [True, False])
@pytest.mark.parametrize("has_restarted", [True, False])
async def test_knowledge_of_an_engine_survives_a_restart_of_the_service(store_url, dev_mode, has_restarted):
    async with create_engine(dev_mode) as engine:
        async with start_service(engine=engine, store=store_url) as harness:
            await harness.client.resume(7)
        if has_restarted:
            engine.weights.reset()
        async with start_service(engine=engine, store=store_url) as harness:
            (status,) = (await harness.http.get("/v1/engines")).json()["engines"]
            assert (await harness.http.get("/readyz")).status_code == 200
    assert status["weight_version"] == (None if has_restarted else 7)


async def test_engine_that_a_killed_service_left_paused_in_a_load_is_resumed(engine):
    engine.weights.label = "loading"
    engine.paused = True
    async with start_service(engine=engine):
        assert not engine.paused


async def test_engine_that_restarts_during_a_pause_may_have_missed_the_weights(harness):
    await harness.client.pause()
    harness.engine.weights.reset()
    await harness.client.resume(1)
    assert (await wait_for_problem(harness, "waits for the next resume"))["weight_version"] is None
    await harness.client.resume(1)
    assert get_versions(await harness.run_episode()) == [1]


async def test_engine_that_restarts_before_a_pause_receives_the_weights(harness):
    harness.engine.weights.reset()
    await harness.client.pause()
    await harness.client.resume(1)
    assert get_versions(await harness.run_episode()) == [1]


async def test_engine_with_an_unannounced_label_gets_no_work_and_is_not_overwritten(harness, tmp_path):
    await harness.client.resume(100, weights=write_checkpoint(tmp_path / "step-100"))
    harness.engine.weights.label = "2"
    await wait_for_problem(harness, "its weight label is '2', which no call of resume has announced")
    assert harness.engine.weights.loads == ["step-100"]


async def test_new_store_does_not_take_an_updated_engine_for_version_0(engine):
    engine.weights.label = "7"
    async with start_service(engine=engine) as harness:
        assert (await wait_for_problem(harness, "its weight label is '7'"))["weight_version"] is None


async def test_engine_whose_restart_cannot_be_detected_is_rejected():
    async with create_engine(dev_mode=False) as engine:
        engine.weights.process_start_time = "NaN"
        async with start_service(engine=engine) as harness:
            with pytest.raises(ServiceError, match="VLLM_SERVER_DEV_MODE=1"):
                await harness.client.resume(1)


async def test_checkpoint_is_loaded_into_all_engines_at_once(tmp_path):
    async with (
        create_engine() as first,
        create_engine() as second,
        start_service(engine=[first, second], weights_root=tmp_path) as harness,
    ):
        await wait_for_engines(harness, lambda engines: [engine["weight_version"] for engine in engines] == [0, 0])
        first.weights.load_gate.clear()
        second.weights.load_gate.clear()
        update = asyncio.create_task(harness.client.resume(1, weights=write_checkpoint(tmp_path / "step-1")))
        await wait_until(lambda: first.weights.loads and second.weights.loads)
        assert (await harness.client.policy()).version == 0
        first.weights.load_gate.set()
        second.weights.load_gate.set()
        policy = await update
        engines = (await harness.http.get("/v1/engines")).json()["engines"]
        groups = await harness.client.rollout([f"Task {index}." for index in range(20)])
    assert (policy.version, policy.paused, policy.weights) == (1, False, "step-1")
    assert [engine["weight_version"] for engine in engines] == [1, 1]
    assert [describe_sample(group) for group in groups] == [([1], "step-1")] * 20
    assert (groups[0].policy, groups[0].model) == ("default", "scripted")


async def test_load_aborts_the_generations_in_flight(harness, tmp_path):
    harness.engine.script = lambda _: "one two three four"
    harness.engine.fail(Fault.UNTIL_ABORTED)
    rollout = asyncio.create_task(harness.run_episode())
    await wait_until(lambda: harness.engine.in_flight)
    await harness.client.resume(1, weights=write_checkpoint(tmp_path / "step-1"))
    assert get_versions(await rollout) == [0, 1]


async def test_retry_of_a_resume_loads_nothing(harness, tmp_path):
    write_checkpoint(tmp_path / "step-1")
    await asyncio.gather(*(harness.client.resume(1, weights="step-1") for _ in range(2)))
    assert harness.engine.weights.loads == ["step-1"]


async def test_engines_that_restart_or_join_are_reloaded(harness, tmp_path):
    await harness.client.resume(3, weights=write_checkpoint(tmp_path / "step-3"))
    await harness.engine.stop()
    await harness.engine.start()
    assert describe_sample(await harness.run_group()) == ([3], "step-3")
    async with create_engine() as added:
        await harness.http.post("/v1/engines", json={"url": added.url})
        await wait_for_engines(harness, lambda engines: [engine["weight_version"] for engine in engines] == [3, 3])
    assert (harness.engine.weights.loads, added.weights.loads) == (["step-3", "step-3"], ["step-3"])


async def test_resume_succeeds_while_the_only_engine_is_down(harness, tmp_path):
    await harness.engine.stop()
    assert (await harness.client.resume(1, weights=write_checkpoint(tmp_path / "step-1"))).version == 1
    await harness.engine.start()
    assert describe_sample(await harness.run_group()) == ([1], "step-1")


@pytest.mark.parametrize("previous", ["scripted", "step-1"])
async def test_failed_load_changes_no_label_and_all_engines_get_the_previous_weights(tmp_path, previous):
    async with (
        create_engine() as first,
        create_engine() as second,
        start_service(engine=[first, second], weights_root=tmp_path) as harness,
    ):
        version = int(previous == "step-1")
        await harness.client.resume(version, weights=write_checkpoint(tmp_path / previous) if version else None)
        await wait_for_engines(harness, lambda engines: all(engine["weight_version"] == version for engine in engines))
        second.weights.failing_loads = 1
        with pytest.raises(ServiceError, match="failed to load them: HTTP 500"):
            await harness.client.resume(2, weights=write_checkpoint(tmp_path / "step-2"))
        policy = await harness.client.policy()
        groups = await harness.client.rollout([f"Task {index}." for index in range(10)])
        await wait_until(lambda: first.weights.base == second.weights.base == previous)
    assert (policy.version, policy.paused) == (version, False)
    assert [describe_sample(group) for group in groups] == [([version], previous)] * 10


async def test_engine_stays_out_after_a_failed_load_if_only_the_trainer_has_the_previous_weights(harness, tmp_path):
    await harness.client.resume(1)
    harness.engine.weights.failing_loads = 1
    with pytest.raises(ServiceError):
        await harness.client.resume(2, weights=write_checkpoint(tmp_path / "step-2"))
    assert (await wait_for_problem(harness, "has not completed"))["weight_version"] is None
    await harness.client.resume(2, weights="step-2")
    assert describe_sample(await harness.run_group()) == ([2], "step-2")


@pytest.mark.parametrize(
    ("damage", "message"),
    [(shutil.rmtree, "not a directory"), (lambda path: write_checkpoint(path, shape=(8, 2)), "have changed")],
)
async def test_restarted_engine_stays_out_if_the_published_directory_has_changed(harness, tmp_path, damage, message):
    await harness.client.resume(1, weights=write_checkpoint(tmp_path / "latest"))
    damage(tmp_path / "latest")
    harness.engine.weights.reset()
    assert (await wait_for_problem(harness, message))["weight_version"] is None
    assert harness.engine.weights.loads == ["latest"]


async def test_version_0_without_weights_loads_the_initial_weights(harness, tmp_path):
    await harness.client.resume(3, weights=write_checkpoint(tmp_path / "step-3"))
    await harness.client.resume(0)
    assert describe_sample(await harness.run_group()) == ([0], "scripted")


@pytest.mark.parametrize(
    ("write", "flag"), [(write_checkpoint, "VLLM_SERVER_DEV_MODE=1"), (write_adapter, "--enable-lora")]
)
async def test_server_without_the_flags_rejects_weights_and_keeps_working(tmp_path, write, flag):
    async with create_engine(False) as engine, start_service(engine=engine, weights_root=tmp_path) as harness:
        with pytest.raises(ServiceError, match=flag) as caught:
            await harness.client.resume(1, weights=write(tmp_path / "step-1"))
        assert (caught.value.status, caught.value.field) == (422, "weights")
        assert describe_sample(await harness.run_group()) == ([0], "scripted")


@contextlib.asynccontextmanager
async def open_policy_clients(harness, *names):
    async with contextlib.AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(AsyncClient(harness.service.url, f"run-{name}")) for name in names]
        for client, name in zip(clients, names, strict=True):
            await client.configure(policy=name)
        yield clients


async def test_policies_sample_from_their_own_adapters_and_old_ones_are_unloaded(harness, tmp_path):
    async with open_policy_clients(harness, "a", "b") as (first, second):
        await first.resume(1, weights=write_adapter(tmp_path / "a-1"))
        await second.resume(5, weights=write_adapter(tmp_path / "b-5"))
        await first.resume(2, weights=write_adapter(tmp_path / "a-2"))
        groups = [(await client.rollout(["Go."]))[0] for client in (first, second, harness.client)]
        assert sorted(harness.engine.weights.adapters.values()) == ["a-2", "b-5"]
        harness.engine.weights.reset()
        groups += await second.rollout(["Go."])
        policies = await first.policies()
    assert list(map(describe_sample, groups)) == [([2], "a-2"), ([5], "b-5"), ([0], "scripted"), ([5], "b-5")]
    assert [(group.policy, group.model) for group in groups[:2]] == [(info.name, info.model) for info in policies[:2]]
    assert len({request["cache_salt"] for request in harness.engine.requests}) == 3


async def test_pause_of_one_policy_leaves_the_generations_of_another_running(harness):
    async with open_policy_clients(harness, "a", "b") as (first, second):
        harness.engine.fail(Fault.UNTIL_ABORTED)
        rollout = asyncio.create_task(second.rollout(["Go."]))
        await wait_until(lambda: harness.engine.in_flight)
        assert (await first.pause()).paused
        assert (await harness.run_group()).status == "ok"
        assert ((await second.policy()).in_flight, rollout.done()) == (1, False)
        await second.pause()
        await second.resume()
        assert (await rollout)[0].status == "ok"


async def test_policy_that_no_engine_holds_blocks_no_other(harness):
    async with open_policy_clients(harness, "a") as (client,):
        harness.engine.adapters.append("theirs")
        await client.resume(1, model="theirs")
        harness.engine.weights.reset()
        status = await wait_for_problem(harness, "adapter of policy 'a', version 1")
        await client.submit([{"id": "waits", "prompt": "Go."}])
        assert (await harness.run_group()).status == "ok"
        assert (await client.task("waits")).state == "queued"
    assert (status["up"], status["weight_versions"]) == (True, {"a": None, "default": 0})


@pytest.mark.parametrize("sends_weights_itself", [True, False])
async def test_base_change_under_another_policy_is_rejected_until_that_is_deleted(
    harness, tmp_path, sends_weights_itself
):
    weights = None if sends_weights_itself else write_checkpoint(tmp_path / "step-1")
    async with open_policy_clients(harness, "a") as (client,):
        await client.resume(1, weights=write_adapter(tmp_path / "a-1"))
        with pytest.raises(ServiceError, match="policy 'a' also samples from") as caught:
            await harness.client.resume(1, weights=weights)
        assert (caught.value.status, harness.engine.weights.loads) == (409, ["a-1"])
        assert (await harness.http.delete("/v1/policies/a")).status_code == 204
        assert harness.engine.weights.adapters == {}
        assert (await harness.client.resume(1, weights=weights)).version == 1
        assert "replaced the base weights" in (await client.policy()).problem


async def test_rollback_and_staleness_follow_the_policy_of_each_run(harness, tmp_path):
    async with open_policy_clients(harness, "a", "b") as clients:
        for client in clients:
            await client.configure(max_staleness=1)
            await client.resume(3, weights=write_adapter(tmp_path / client.run))
            await client.rollout(["Go."])
        await clients[0].resume(2, weights=write_adapter(tmp_path / "older"))
        assert [(await client.pull(after=0)).groups[0].status for client in clients] == ["stale", "ok"]
        await clients[0].resume(9, weights="older")
        assert (await clients[1].pull(after=0)).groups[0].status == "ok"


async def test_rollback_leaves_finished_runs_untouched(harness):
    await harness.client.resume(3)
    await harness.run_group()
    await harness.client.close_run()
    async with AsyncClient(harness.service.url, "second-job") as client:
        await client.resume(0)
    assert [group.status for group in (await harness.client.pull(after=0)).groups] == ["ok"]


async def test_new_client_of_a_run_acts_on_the_policy_of_that_run(harness):
    async with open_policy_clients(harness, "a"), AsyncClient(harness.service.url, "run-a") as client:
        assert (await client.pause()).name == "a"


async def test_run_keeps_its_policy_when_its_client_deletes_and_reuses_it(harness):
    async with open_policy_clients(harness, "a") as (client,):
        await client.delete_run()
        assert (await client.rollout(["Go."]))[0].policy == "a"


async def test_policy_of_a_run_with_tasks_cannot_change(harness):
    await harness.run_group()
    with pytest.raises(ServiceError, match="already has tasks of policy 'default'"):
        await harness.client.configure(policy="a")


async def test_publish_weights_deletes_only_the_saves_that_no_policy_needs(harness, tmp_path):
    class SavedModel:
        def __init__(self, write):
            self.save_pretrained = lambda directory: write(tmp_path / directory)

    write_checkpoint(tmp_path / "user-checkpoint")
    for version, write in enumerate([write_checkpoint, write_checkpoint, write_adapter, write_adapter], 1):
        policy = await harness.client.publish_weights(SavedModel(write), version, tmp_path)
    assert (policy.base_weights[:11], policy.weights[:11]) == ("default-v2-", "default-v4-")
    assert {path.name for path in tmp_path.iterdir()} == {"user-checkpoint", policy.base_weights, policy.weights}
    assert describe_sample(await harness.run_group()) == ([4], policy.weights)


async def test_publish_weights_deletes_a_save_that_is_rejected(harness, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside")
    with pytest.raises(ServiceError, match="is outside weights_root"):
        await harness.client.publish_weights(SimpleNamespace(save_pretrained=lambda path: None), 1, outside)
    assert list(outside.iterdir()) == []


async def test_replicas_load_each_engine_once_for_an_update_and_once_after_a_restart(postgres, engine, tmp_path):
    options = {"engine": engine, "store": postgres.new_database(), "weights_root": tmp_path}
    async with start_service(**options) as first, start_service(**options) as second, start_service(**options) as third:
        await first.client.resume(1, weights=write_checkpoint(tmp_path / "step-1"))
        assert engine.weights.loads == ["step-1"]
        engine.weights.reset()
        groups = await second.client.rollout([f"Task {index}." for index in range(12)])
        await wait_for_engines(third, lambda engines: engines[0]["weight_version"] == 1)
    assert engine.weights.loads == ["step-1", "step-1"]
    assert [describe_sample(group) for group in groups] == [([1], "step-1")] * 12


@pytest.mark.parametrize("sends_weights_itself", [True, False])
async def test_update_reaches_an_engine_that_only_another_replica_uses(postgres, tmp_path, sends_weights_itself):
    options = {"store": postgres.new_database(), "weights_root": tmp_path}
    async with (
        create_engine() as local,
        create_engine() as remote,
        start_service(engine=local, **options) as first,
        start_service(engine=remote, **options) as second,
    ):
        await wait_until(lambda: first.service.heartbeat.active_replica_count == 2)
        await first.client.resume(1, weights=None if sends_weights_itself else write_checkpoint(tmp_path / "step-1"))
        await wait_for_engines(second, lambda engines: engines[0]["weight_version"] == 1)
        assert (remote.weights.label, remote.weights.loads) == ("1", [] if sends_weights_itself else ["step-1"])

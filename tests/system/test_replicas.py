"""Several replicas on one PostgreSQL, all on the test's event loop. `test_chaos` runs replicas as processes."""

import asyncio
import contextlib
import logging
import threading

import httpx
import psycopg
import pytest

from rollout_client import AsyncClient
from rollout_service.errors import SetupError
from rollout_service.store import StoreUnavailableError, claims, runs
from rollout_service.testing import Fault, ScriptedVllm
from tests.support.harness import start_service
from tests.support.models import load_qwen_template, load_smollm
from tests.support.policy_scripts import WAIT_SCRIPT, get_versions, make_blocking_environment
from tests.support.postgres import PASSWORD, PostgresServer
from tests.support.trajectories import assert_exact_logprobs
from tests.support.waiting import wait_until


@contextlib.asynccontextmanager
async def start_replicas(postgres, count, script=lambda _: "Dfirst.", envs=None, **settings):
    """Start `count` replicas that share a new database and one engine, and yield their harnesses."""
    url = postgres.new_database()
    async with contextlib.AsyncExitStack() as stack:
        engine = await stack.enter_async_context(ScriptedVllm(load_qwen_template(), script))
        options = {"envs": envs, "engine": engine, "store": url, **settings}
        harnesses = [await stack.enter_async_context(start_service(**options)) for _ in range(count)]
        await wait_until(lambda: all(harness.service.heartbeat.active_replica_count == count for harness in harnesses))
        yield harnesses


def get_episode_counts(harnesses):
    return [harness.episode_count for harness in harnesses]


def make_tasks(count, **fields):
    return [{"id": str(index), "prompt": "Go.", **fields} for index in range(count)]


async def close_and_read_run(harness):
    await harness.client.close_run()
    return [group async for group in harness.client.stream(after=0)]


async def test_cancel_reaches_tasks_spread_evenly_over_replicas(postgres):
    async with start_replicas(postgres, 3, WAIT_SCRIPT, make_blocking_environment(asyncio.Event())) as harnesses:
        await harnesses[0].client.submit(make_tasks(12, env="waiting"))
        await wait_until(lambda: get_episode_counts(harnesses) == [4, 4, 4])
        pull_task = asyncio.create_task(harnesses[2].client.pull(after=0, wait_s=30))
        assert len(await harnesses[1].client.cancel()) == 12
        assert [group.status for group in (await pull_task).groups] == ["cancelled"] * 12
        await wait_until(lambda: get_episode_counts(harnesses) == [0, 0, 0])


async def test_stream_resumes_on_another_replica(postgres):
    async def read_event_ids(harness, count, headers):
        async with harness.http.stream("GET", "/v1/runs/test/stream", headers=headers) as response:
            event_ids = []
            async for line in response.aiter_lines():
                if line.startswith("id: "):
                    event_ids.append(int(line.removeprefix("id: ")))
                if len(event_ids) == count:
                    break
            return event_ids

    async with start_replicas(postgres, 2) as (first, second):
        await first.client.submit(make_tasks(30))
        first_ids = await read_event_ids(first, 10, {})
        assert first_ids + await read_event_ids(second, 20, {"last-event-id": str(first_ids[-1])}) == list(range(1, 31))


async def test_pause_and_resume_apply_to_every_replica(postgres):
    async with start_replicas(postgres, 3) as harnesses:
        engine = harnesses[0].engine
        engine.fail(*[Fault.HANG] * 6)
        await harnesses[0].client.submit(make_tasks(6))
        await wait_until(lambda: engine.in_flight == 6)
        timeout_response = await harnesses[0].http.post("/v1/policy/pause", json={"mode": "drain", "timeout_s": 0.3})
        assert (timeout_response.status_code, (await harnesses[2].client.policy()).in_flight) == (504, 6)
        assert (await harnesses[1].client.pause("abort")).in_flight == 0
        assert [harness.service.backend.get_status().request_counts.total() for harness in harnesses] == [0, 0, 0]
        assert len(engine.requests) == 6
        await harnesses[2].client.resume(5)
        groups = await close_and_read_run(harnesses[0])
    assert [get_versions(group.trajectories[0]) for group in groups] == [[5]] * 6
    assert len({request["cache_salt"] for request in engine.requests}) == 2


async def test_engine_changes_apply_to_every_replica(postgres):
    async with start_replicas(postgres, 2) as (first, second), ScriptedVllm(load_qwen_template()) as added:
        (await first.http.post("/v1/engines", json={"url": added.url})).raise_for_status()
        (await second.http.delete("/v1/engines", params={"url": first.engine.url})).raise_for_status()
        for harness in (first, second):
            engines = (await harness.http.get("/v1/engines")).json()["engines"]
            assert [engine["url"] for engine in engines] == [added.url]
        await first.client.submit(make_tasks(4))
        assert len(await close_and_read_run(second)) == len(added.requests) == 4


async def test_replicas_together_or_alone_use_exactly_the_engine_capacity(postgres):
    peak_inflight = 0

    async def script(_):
        nonlocal peak_inflight
        peak_inflight = max(peak_inflight, harnesses[0].engine.in_flight)
        await asyncio.sleep(0.1)
        return "Dfirst."

    async with start_replicas(postgres, 3, script, episodes_per_engine=12) as harnesses:
        await harnesses[0].client.rollout([{"prompt": "Go.", "n": 4}] * 45)
        assert peak_inflight == 12
        peak_inflight = 0
        await harnesses[0].client.rollout([{"prompt": "Go.", "n": 300}])
        assert peak_inflight == 12


async def test_replica_with_another_model_is_rejected_even_without_live_peers(postgres):
    url = postgres.new_database()
    async with start_service(store=url) as harness:
        await harness.run_group()
    with pytest.raises(SetupError, match="tokenizer and chat template"):
        async with start_service(store=url, model=load_smollm()):
            pass


async def test_stopping_replica_requeues_its_tasks_immediately(postgres):
    release = asyncio.Event()
    started = []
    options = {
        "script": WAIT_SCRIPT,
        "envs": make_blocking_environment(release, started),
        "store": postgres.new_database(),
    }
    async with start_service(**options, lease_s=3600) as survivor:
        async with start_service(**options, lease_s=3600):
            await wait_until(lambda: survivor.service.heartbeat.active_replica_count == 2)
            await survivor.client.submit(make_tasks(4, env="waiting"))
            await wait_until(lambda: len(started) == 4)
        await wait_until(lambda: len(started) == 6)
        release.set()
        assert [group.status for group in await close_and_read_run(survivor)] == ["ok"] * 4


async def test_store_outage_suspends_replicas_without_losing_tasks(caplog):
    caplog.set_level(logging.INFO, "rollout_service")
    release = asyncio.Event()
    started = []
    with PostgresServer() as server:
        async with start_replicas(
            server, 2, WAIT_SCRIPT, make_blocking_environment(release, started), lease_s=3
        ) as harnesses:
            await harnesses[0].client.submit(make_tasks(4, env="waiting"))
            await wait_until(lambda: len(started) == 4)
            await asyncio.to_thread(server.stop)
            await wait_until(lambda: all(harness.service.heartbeat.problem for harness in harnesses))
            rejection = await harnesses[0].http.post("/v1/runs/test/tasks", json={"tasks": [{"prompt": "Go."}]})
            assert (rejection.status_code, rejection.json()["error"]["code"]) == (503, "store_unavailable")
            assert [(await harnesses[1].http.get(path)).status_code for path in ("/healthz", "/readyz")] == [200, 503]
            await wait_until(lambda: all(harness.service.policies.is_lease_expired for harness in harnesses))
            release.set()
            await asyncio.sleep(0.5)
            assert len(harnesses[0].engine.requests) == 4
            await asyncio.to_thread(server.start)
            await wait_until(lambda: not any(harness.service.heartbeat.problem for harness in harnesses))
            groups = await close_and_read_run(harnesses[1])
    assert len(groups) == len(started) == 4
    assert PASSWORD not in caplog.text + rejection.text
    for group in groups:
        assert_exact_logprobs(group.trajectories[0])


async def test_replica_stalled_in_a_transaction_is_disconnected_and_its_tasks_are_requeued(postgres, monkeypatch):
    release = asyncio.Event()
    started = []
    unblock = threading.Event()

    def block_with_row_lock(transaction):
        runs.get_run(transaction, "test", lock=True)
        transaction.sql.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
        unblock.wait(60)

    async def block_and_fail(*_):
        await asyncio.to_thread(unblock.wait, 60)
        raise StoreUnavailableError

    async with start_replicas(postgres, 2, WAIT_SCRIPT, make_blocking_environment(release, started), lease_s=2) as (
        stalled,
        healthy,
    ):
        await healthy.client.submit(make_tasks(4, env="waiting"))
        await wait_until(lambda: len(started) == 4)
        store = stalled.service.store
        transaction_task = asyncio.create_task(store.write(block_with_row_lock))
        with monkeypatch.context() as patch:
            patch.setattr(store, "write_high_priority", block_and_fail)
            await wait_until(lambda: len(started) == 6)
            response = await stalled.http.post("/v1/policy/resume", json={"version": 1})
            assert response.status_code == 503
            release.set()
            groups = await close_and_read_run(healthy)
            unblock.set()
        with pytest.raises(StoreUnavailableError):
            await transaction_task
        await wait_until(lambda: healthy.service.heartbeat.active_replica_count == 2)
        assert (await stalled.client.info()).cursor == len(groups) == 4


async def test_claim_is_released_if_its_response_is_lost(store_url, monkeypatch):
    async with start_service(store=store_url) as harness:
        store = harness.store
        pending_errors = [StoreUnavailableError("lost")]
        original_write = store.write

        async def write_and_lose_response(query, *arguments):
            result = await original_write(query, *arguments)
            if result and query is claims.claim_tasks and pending_errors:
                raise pending_errors.pop()
            return result

        monkeypatch.setattr(store, "write", write_and_lose_response)
        assert (await harness.run_group()).status == "ok"
        assert not pending_errors


async def test_read_only_database_rejects_tasks_and_serves_reads(postgres):
    def set_read_only(value):
        with psycopg.connect(postgres.url(), autocommit=True) as connection:
            connection.execute(f"ALTER DATABASE {database_name} SET default_transaction_read_only = {value}")
            connection.execute(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s", [database_name]
            )

    url = postgres.new_database()
    database_name = httpx.URL(url).path[1:]
    async with start_service(store=url) as harness, AsyncClient(harness.service.url, "test") as client:
        await client.submit(make_tasks(1))
        await client.task("0", wait_s=30)
        set_read_only(True)
        await wait_until(lambda: "read-only" in (harness.service.heartbeat.problem or ""))
        rejection = await harness.http.post("/v1/runs/test/tasks", json={"tasks": [{"prompt": "Go."}]})
        assert rejection.status_code == 503
        assert len((await client.pull(after=0)).groups) == 1
        set_read_only(False)
        assert (await client.rollout(["Go."]))[0].status == "ok"

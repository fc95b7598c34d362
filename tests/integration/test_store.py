"""Leases, fences, finishing tasks and opening a store. Tests with the `store` fixture run on both databases."""

import asyncio
import contextlib
import sqlite3

import psycopg
import pytest

from rollout_client import Group, ServiceError
from rollout_client.wire import from_msgpack
from rollout_service.errors import ApiError, SetupError
from rollout_service.store import Store, claims, replicas, runs, tasks
from rollout_service.store import groups as group_queries
from rollout_service.store.encoding import encode_group
from tests.support.harness import start_service
from tests.support.postgres import PASSWORD, PostgresServer
from tests.support.trajectories import assert_exact_logprobs
from tests.support.waiting import wait_until

UNLIMITED = 10**9
REPLICA_IDS = ("one", "two", "three", "four")


@pytest.fixture
async def store(store_url):
    with contextlib.closing(Store(store_url)) as store:
        for replica_id in REPLICA_IDS:
            await register_replica(store, replica_id)
        yield store


async def register_replica(store, replica_id):
    await store.write(replicas.register_replica, replica_id, "fingerprint", 60, True)


async def crash_replica(store, replica_id):
    """Expire the lease of `replica_id`, recover its tasks and register it again. Return the groups that failed."""
    await store.write(replicas.renew_lease, replica_id, -1, replicas.ReplicaStatus())
    failed = await store.write(replicas.requeue_replica_tasks, replica_id, True)
    await register_replica(store, replica_id)
    return [stored.group for stored in failed]


async def submit_tasks(store, *ids, run="run"):
    return await store.write(
        tasks.submit_tasks, run, [tasks.NewTask(task_id, b"digest", 1, b"{}") for task_id in ids], UNLIMITED, UNLIMITED
    )


async def claim_tasks(store, replica_id, count=1, **limits):
    return await store.write(claims.claim_tasks, replica_id, claims.ClaimLimits(count, **limits), UNLIMITED)


async def finish_tasks(store, *task_claims, label=""):
    await store.write(
        tasks.finish_tasks,
        [
            tasks.EncodedResult(
                task_claim,
                encode_group(Group(task_id=task_claim.task_id, status="failed", metadata={"label": label})),
                0,
            )
            for task_claim in task_claims
        ],
    )


async def read_groups(store):
    return [
        from_msgpack(body, Group) for body in (await store.read(group_queries.read_page, "run", 0, 1000, None)).groups
    ]


async def test_revoked_claim_cannot_finish_a_task_even_for_the_same_replica(store):
    await submit_tasks(store, "a")
    (revoked_claim,) = await claim_tasks(store, "one")
    assert await claim_tasks(store, "two") == []
    await crash_replica(store, "one")
    await finish_tasks(store, revoked_claim, label="expired")
    (current_claim,) = await claim_tasks(store, "one")
    await finish_tasks(store, revoked_claim, label="revoked")
    assert await read_groups(store) == []
    await finish_tasks(store, current_claim, current_claim, label="replica_id")
    await finish_tasks(store, current_claim, label="again")
    assert [(group.seq, group.metadata["label"]) for group in await read_groups(store)] == [(1, "replica_id")]


async def test_claim_lasts_until_it_is_released_or_its_replica_deregisters(store):
    await submit_tasks(store, "a", "b", "task_claim")
    retained_claim, _ = await claim_tasks(store, "one", 2)
    await store.write(replicas.renew_lease, "one", -1, replicas.ReplicaStatus())
    assert (await store.read(replicas.get_cluster_state, "two", True)).expired_replica_ids == ["one"]
    assert await store.write(replicas.renew_lease, "one", 60, replicas.ReplicaStatus())
    await store.write(replicas.requeue_replica_tasks, "one", True)
    assert [task_claim.task_id for task_claim in await claim_tasks(store, "two", 5)] == ["task_claim"]
    await store.write(claims.release_claims, "one", [(retained_claim.task, retained_claim.fence)])
    assert [task_claim.task_id for task_claim in await claim_tasks(store, "two", 5)] == ["b"]
    await store.write(replicas.deregister_replica, "one")
    assert not await store.write(replicas.renew_lease, "one", 60, replicas.ReplicaStatus())
    assert await claim_tasks(store, "one") == []
    assert [(task_claim.task_id, task_claim.crashes) for task_claim in await claim_tasks(store, "two", 5)] == [("a", 0)]


@pytest.mark.parametrize("poison_task_id", ["0", "13", "39"])
async def test_only_the_poison_task_fails_after_repeated_crashes(store, poison_task_id):
    await submit_tasks(store, *map(str, range(40)))
    crash_count = 0
    while task_claims := await claim_tasks(store, "one", 100):
        if any(task_claim.task_id == poison_task_id for task_claim in task_claims):
            crash_count += 1
            await crash_replica(store, "one")
        else:
            await finish_tasks(store, *task_claims, label="itself")
    groups = await read_groups(store)
    assert len(groups) == 40 and crash_count == 4
    assert [(group.task_id, group.error.code) for group in groups if group.error] == [(poison_task_id, "crashed")]


async def test_suspected_poison_tasks_are_limited_and_then_isolated(store):
    await submit_tasks(store, *map(str, range(20)))
    for _ in range(claims.SUSPECTED_CRASH_COUNT):
        await claim_tasks(store, "one", 100)
        await crash_replica(store, "one")
    await submit_tasks(store, "fresh")
    assert len(await claim_tasks(store, "one", 100)) == 8
    assert [
        task_claim.task_id
        for task_claim in await claim_tasks(
            store, "one", 100, claim_counts_by_crash_count={claims.SUSPECTED_CRASH_COUNT: 8}
        )
    ] == ["fresh"]
    await crash_replica(store, "one")
    assert await claim_tasks(store, "two", 100, claim_counts_by_crash_count={0: 1}) == []
    assert [task_claim.crashes for task_claim in await claim_tasks(store, "three", 100)] == [
        claims.ISOLATION_CRASH_COUNT
    ]
    assert await claim_tasks(store, "three", 100, claim_counts_by_crash_count={claims.ISOLATION_CRASH_COUNT: 1}) == []


async def test_concurrent_claims_respect_equal_shares_and_max_ahead(store):
    await asyncio.gather(*(submit_tasks(store, *(f"{replica_id}{n}" for n in range(25))) for replica_id in REPLICA_IDS))
    assert [
        len(await claim_tasks(store, replica_id, 100, active_replica_count=4)) for replica_id in REPLICA_IDS[:2]
    ] == [25, 25]
    assert await claim_tasks(store, "one", 100, active_replica_count=4, claim_counts_by_crash_count={0: 25}) == []
    await store.write(runs.configure_run, "run", {"max_ahead": 60})
    claims_by_replica = await asyncio.gather(*(claim_tasks(store, replica_id, 7) for replica_id in REPLICA_IDS))
    assert (
        len({task_claim.task for task_claims in claims_by_replica for task_claim in task_claims})
        == sum(map(len, claims_by_replica))
        == 10
    )


async def test_concurrent_results_and_cancellations_finish_each_task_once_without_gaps(store):
    ids = [str(index) for index in range(100)]
    await submit_tasks(store, *ids)
    task_claims = await claim_tasks(store, "one", 100)
    call_pairs = [
        (finish_tasks(store, task_claim), store.write(tasks.cancel_tasks, "run", [task_claim.task_id]))[
            :: 1 if task_claim.task % 2 else -1
        ]
        for task_claim in task_claims
    ]
    await asyncio.gather(*(call for pair in call_pairs for call in pair))
    groups = await read_groups(store)
    assert [group.seq for group in groups] == list(range(1, 101))
    assert sorted(group.task_id for group in groups) == sorted(ids)
    assert {group.status for group in groups} == {"failed", "cancelled"}
    assert await store.read(claims.get_claims, "one") == set()


async def test_claim_on_a_deleted_run_cannot_finish_a_task_of_the_recreated_run(store):
    await submit_tasks(store, "a")
    (old,) = await claim_tasks(store, "one")
    await store.write(runs.delete_run, "run")
    await submit_tasks(store, "a")
    await claim_tasks(store, "one")
    await finish_tasks(store, old)
    assert await read_groups(store) == []


async def test_claims_follow_run_priorities_including_running_episodes(store):
    for name, priority in (("training", 3), ("evaluation", 1)):
        await store.write(runs.configure_run, name, {"priority": priority})
        await store.write(
            tasks.submit_tasks, name, [tasks.NewTask(str(n), b"", 1, b"{}") for n in range(50)], UNLIMITED, UNLIMITED
        )
    first = await claim_tasks(store, "one", 20)
    assert sorted(task_claim.priority for task_claim in first) == [1] * 5 + [3] * 15
    second = await claim_tasks(store, "one", 4, episode_counts_by_run={first[0].run: 1000})
    assert [task_claim.priority for task_claim in second] == [1] * 4


async def test_page_has_one_group_even_if_it_exceeds_the_byte_limit(store, monkeypatch):
    monkeypatch.setattr(group_queries, "MAX_PAGE_BYTES", 1)
    await submit_tasks(store, "a", "b")
    await store.write(tasks.cancel_tasks, "run", None)
    assert [group.seq for group in await read_groups(store)] == [1]


async def test_nul_character_causes_a_client_error(store):
    await submit_tasks(store, "a")
    with pytest.raises(ApiError) as raised:
        await store.read(group_queries.read_task, "run", "a\0b")
    assert raised.value.status in (404, 422)


async def test_expiry_shrinks_the_sqlite_file(tmp_path):
    def get_disk_usage():
        return sum(path.stat().st_size for path in tmp_path.glob("db*") if path.suffix != ".reserve")

    async with start_service(store=f"sqlite:///{tmp_path}/db", retention_s=0) as harness:
        await harness.client.submit([{"prompt": "Go.", "metadata": {"padding": "x" * 500_000}}] * 20)
        await harness.client.close_run()
        assert len([group async for group in harness.client.stream()]) == 20 and get_disk_usage() > 10_000_000
        await harness.client.ack(20)
        await wait_until(lambda: get_disk_usage() < 2_000_000)


async def test_full_disk_rejects_new_tasks_and_loses_no_result(monkeypatch, caplog):
    def limit_pages(transaction, pages):
        transaction.sql.exec_driver_sql(f"PRAGMA max_page_count={pages}")

    class LargeRewardEnvironment:
        async def reset(self):
            await release.wait()

        async def get_reward(self):
            return {"x" * 200_000: 1}

    release = asyncio.Event()
    async with start_service(envs={"verbose": LargeRewardEnvironment}) as harness:
        store = harness.store
        run_transaction = store._run_transaction
        pages = 1
        monkeypatch.setattr(
            store,
            "_run_transaction",
            lambda write, query: run_transaction(
                write, lambda transaction: limit_pages(transaction, pages) or query(transaction)
            ),
        )
        await harness.client.submit([{"id": "a", "prompt": "Go.", "env": "verbose"}])
        harness.client._flows._retry_timeout_s = 0
        with pytest.raises(ServiceError, match=r"disk is full.*503"):
            await harness.client.submit([{"prompt": "x" * 200_000}])
        release.set()
        await wait_until(lambda: "will be tried again" in caplog.text)
        pages = UNLIMITED
        assert_exact_logprobs((await harness.client.task("a", wait_s=30)).group.trajectories[0])
        assert (await harness.client.info()).submitted == 1


def test_sqlite_file_cannot_be_opened_twice(tmp_path):
    url = f"sqlite:///{tmp_path}/store.db"
    with contextlib.closing(Store(url)), pytest.raises(SetupError, match="another service is using"):
        Store(url)


def test_missing_postgres_schema_is_reported(postgres):
    with pytest.raises(SetupError, match="CREATE SCHEMA"):
        Store(f"{postgres.new_database()}?options=-csearch_path%3Dabsent")


def test_postgres_database_without_utf8_is_rejected(postgres):
    with pytest.raises(SetupError, match=r"LATIN1.*UTF8"):
        Store(postgres.new_database("ENCODING LATIN1 LOCALE 'C' TEMPLATE template0"))


async def test_primary_is_selected_among_several_hosts(postgres):
    database = postgres.new_database().rpartition("/")[2]
    with PostgresServer() as standby:
        with psycopg.connect(standby.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {database}")
        standby.stop()
        (standby.directory / "data/standby.signal").touch()
        standby.start()
        hosts = f"host=127.0.0.1:{standby.port}&host=127.0.0.1:{postgres.port}"
        with contextlib.closing(Store(f"postgresql://rollout:{PASSWORD}@/{database}?{hosts}")) as store:
            assert (await submit_tasks(store, "a")).task_ids == ["a"]


unsupported_databases = pytest.mark.parametrize(
    ("script", "expected_message"),
    [
        ("CREATE TABLE rollout_store (format int); INSERT INTO rollout_store VALUES (99)", "store format 99"),
        ("CREATE TABLE notes (note text)", "another program's database"),
    ],
)


@unsupported_databases
def test_foreign_or_newer_postgres_database_is_rejected(postgres, script, expected_message):
    url = postgres.new_database()
    with psycopg.connect(url) as connection:
        connection.execute(script)
    with pytest.raises(SetupError, match=expected_message) as raised:
        Store(url)
    assert PASSWORD not in str(raised.value)


@unsupported_databases
def test_foreign_or_newer_sqlite_file_is_rejected_unchanged(tmp_path, script, expected_message):
    path = tmp_path / "other.db"
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)
    before = path.read_bytes()
    with pytest.raises(SetupError, match=expected_message):
        Store(f"sqlite:///{path}")
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    "url", ["rollout.db", "sqlite://", "sqlite:///:memory:", "mysql://host/db", "sqlite:////no/such/x.db"]
)
def test_invalid_url_error_names_the_store_option(url):
    with pytest.raises(SetupError, match="--store"):
        Store(url)


@pytest.mark.parametrize("password", ["wrong-password", "wrong@password", "wrong/password"])
def test_connection_error_does_not_contain_the_password(postgres, password):
    with pytest.raises(SetupError, match="--store") as raised:
        Store(postgres.url().replace(PASSWORD, password))
    assert "wrong" not in str(raised.value) and "password@" not in str(raised.value)

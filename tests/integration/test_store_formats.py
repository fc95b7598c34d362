"""Stores and group files that earlier releases wrote are migrated and read completely."""

import contextlib
import json
import sqlite3

import psycopg
import pytest
import sqlalchemy as sql

from rollout_client import Group
from rollout_client.invariants import check_group
from rollout_client.statistics import compute_group_statistics
from rollout_client.wire import from_msgpack, read_groups, to_json
from rollout_service.errors import SetupError
from rollout_service.store import Store, policy, runs, summary, tables
from rollout_service.store.groups import read_page
from tests.support.harness import start_service
from tests.support.json_values import is_json_superset
from tests.support.programs import ROOT
from tests.support.trajectories import assert_exact_logprobs

# For each database, a dump of one run and a group file of that run, both written by the release with store format 2.
FORMAT_2_DIRECTORY = ROOT / "tests/data/format-2"
FORMAT_2_STATUSES = [("acked", "ok"), ("filtered", "filtered"), ("unacked", "ok"), ("cancelled", "cancelled")]


def load_sqlite_dump(path, store_format):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript((ROOT / f"tests/data/store-format-{store_format}.sql").read_text(encoding="utf-8"))
    return f"sqlite:///{path}"


def get_schema(url):
    Store(url).close()
    with sql.create_engine(url, poolclass=sql.NullPool).connect() as connection:
        inspector = sql.inspect(connection)
        return {
            table: (
                {(column["name"], str(column["type"]), column["nullable"]) for column in inspector.get_columns(table)},
                inspector.get_pk_constraint(table)["constrained_columns"],
                {*connection.exec_driver_sql("SELECT sql FROM sqlite_master WHERE type = 'index'").scalars()},
            )
            for table in inspector.get_table_names()
        }


@pytest.mark.parametrize("store_format", range(1, tables.STORE_FORMAT + 1))
def test_migrated_store_has_the_schema_of_a_new_store(tmp_path, store_format):
    assert get_schema(load_sqlite_dump(tmp_path / "old.db", store_format)) == get_schema(f"sqlite:///{tmp_path}/new.db")


def test_failed_migration_changes_nothing(tmp_path):
    def dump_database():
        with contextlib.closing(sqlite3.connect(path)) as connection:
            return list(connection.iterdump())

    path = tmp_path / "old.db"
    url = load_sqlite_dump(path, 1)
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.execute("ALTER TABLE log ADD finished_at")  # The migration's last statement adds it too.
    before = dump_database()
    with pytest.raises(SetupError, match="finished_at"):
        Store(url)
    assert dump_database() == before


@pytest.mark.parametrize("store_format", range(1, tables.STORE_FORMAT + 1))
async def test_sqlite_store_of_each_format_is_read_completely(tmp_path, store_format):
    # The first group was acknowledged when the dump was made, so the default retention_s would expire it.
    async with start_service(store=load_sqlite_dump(tmp_path / "old.db", store_format), retention_s=1e12) as harness:
        summaries = sql.select(tables.log.c.task_id, tables.log.c.status, tables.log.c.turns).order_by("seq")
        rows = await harness.store.read(lambda transaction: transaction.sql.execute(summaries).all())
        assert rows == [("done", "ok", 2), ("dropped", "cancelled", 0)]
        await harness.client.close_run()
        info = await harness.client.info()
        policy_info = await harness.client.policy()
        assert (info.acked, info.max_staleness, policy_info.version, policy_info.paused) == (1, 2, 3, True)
        await harness.client.resume(3)
        groups = [group async for group in harness.client.stream(after=0)]
    assert [(group.task_id, group.status) for group in groups] == [
        ("done", "ok"),
        ("dropped", "cancelled"),
        ("waiting", "ok"),
    ]
    assert_exact_logprobs(groups[0].trajectories[0])


@pytest.fixture
def format_2_groups(store_url):
    """Load the dump of format 2 into the store at `store_url`, and return the groups of the matching group file."""
    url = sql.make_url(store_url)
    script = (FORMAT_2_DIRECTORY / f"{url.drivername}.sql").read_text(encoding="utf-8")
    if url.drivername == "sqlite":
        with contextlib.closing(sqlite3.connect(url.database)) as connection:
            connection.executescript(script)
    else:
        with psycopg.connect(store_url) as connection:
            connection.execute(script)
    return list(read_groups(FORMAT_2_DIRECTORY / f"{url.drivername}-groups.jsonl"))


@pytest.fixture
def format_2_store(store_url, format_2_groups):
    with contextlib.closing(Store(store_url)) as store:
        yield store


def test_format_2_group_file_is_read_without_loss():
    path = FORMAT_2_DIRECTORY / "sqlite-groups.jsonl"
    groups = list(read_groups(path))
    assert [(group.task_id, group.status) for group in groups] == FORMAT_2_STATUSES
    for line, group in zip(path.read_text(encoding="utf-8").splitlines(), groups, strict=True):
        assert check_group(group) == []
        assert is_json_superset(json.loads(to_json(group)), json.loads(line))


async def test_format_2_store_keeps_its_groups(format_2_store, format_2_groups):
    page = await format_2_store.read(read_page, "test", 0, 100, None)
    assert len(page.groups) == len(FORMAT_2_STATUSES)
    assert [to_json(from_msgpack(body, Group)) for body in page.groups] == list(map(to_json, format_2_groups))


async def test_format_2_store_keeps_its_run(format_2_store):
    info = await format_2_store.read(runs.get_run_info, "test")
    assert (info.submitted, info.pending, info.cursor, info.acked) == (5, 1, 4, 1)
    assert (info.max_staleness, info.drop_uniform, info.priority) == (5, True, 2)


async def test_format_2_store_keeps_its_policy_and_engines(format_2_store):
    state = await format_2_store.read(policy.get_control_state)
    assert (state.policies["default"].version, state.policies["default"].paused) == (3, True)
    assert (state.base.source, state.base.version) == ("trainer", 3)
    assert len(state.added_engines) == len(state.removed_engines) == 1
    assert state.added_engines.keys().isdisjoint(state.removed_engines)


async def test_summaries_equal_those_in_a_format_2_store(format_2_store, format_2_groups):
    query = tables.log.select().order_by(tables.log.c.seq)
    rows = await format_2_store.read(lambda transaction: transaction.sql.execute(query).mappings().all())
    totals = {}
    for row, group in zip(rows, format_2_groups, strict=True):
        statistics = compute_group_statistics(group)
        assert summary.get_log_columns(group, statistics).items() <= dict(row).items()
        for name, increment in summary.get_run_increments(group, statistics).items():
            totals[name] = totals.get(name, 0) + increment
    assert totals == pytest.approx((await format_2_store.read(runs.get_run, "test")).stats)


async def test_service_continues_the_run_of_a_format_2_store(store_url, format_2_groups):
    with contextlib.closing(Store(store_url)) as store:
        # The ports of the dump's engines may belong to any other program now.
        await store.write(lambda transaction: transaction.sql.execute(tables.added_engines.delete()))
        await store.write(lambda transaction: transaction.sql.execute(tables.removed_engines.delete()))
    async with start_service(store=store_url, retention_s=1e12) as harness:
        receipt = await harness.client.submit([{"id": "pending", "prompt": "Go."}])
        assert receipt.duplicates == ["pending"]
        await harness.client.resume(3)
        await harness.client.task("pending", wait_s=30)
        await harness.client.submit([{"id": "new", "prompt": "Go."}])
        await harness.client.close_run()
        groups = [group async for group in harness.client.stream(after=0)]
    assert [(group.task_id, group.status) for group in groups] == [*FORMAT_2_STATUSES, ("pending", "ok"), ("new", "ok")]
    assert compute_group_statistics(groups[4]).versions == {3}
    for group in groups:
        if group.status == "ok":
            assert_exact_logprobs(group.trajectories[0])

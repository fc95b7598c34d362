"""A SQLite store on a small file system that fills, and the storage configurations that start-up checks."""

import contextlib
import errno
import os
import subprocess

import psycopg
import pytest

from rollout_service.errors import SetupError
from rollout_service.store import Store, file_system, runs
from tests.support.harness import start_service

LARGE_TASK = {"prompt": "Go.", "metadata": {"padding": "x" * 400_000}}


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=12m", "tmpfs", tmp_path], check=False).returncode:
        pytest.skip("mounting a tmpfs requires root")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def fill_disk(directory):
    with (
        (directory / "filler").open("ab", buffering=0) as file,
        pytest.raises(OSError, match=os.strerror(errno.ENOSPC)),
    ):
        while True:
            file.write(bytes(2**16))


@pytest.mark.external
async def test_acknowledged_groups_expire_before_new_work_is_rejected(small_disk, caplog):
    async with start_service(store=f"sqlite:///{small_disk}/test.db") as harness:
        for _ in range(40):
            group = await harness.run_group(**LARGE_TASK)
            assert group.status == "ok"
            await harness.client.ack(group.seq)
        assert (await harness.client.info()).expired
    assert "acknowledged groups expired before retention_s" in caplog.text


@pytest.mark.external
async def test_restart_and_delete_work_on_a_full_disk(small_disk):
    store_url = f"sqlite:///{small_disk}/test.db"
    async with start_service(store=store_url) as harness:
        for _ in range(12):
            await harness.run_group(**LARGE_TASK)
        await harness.client.ack(12, keep_after=0)
    fill_disk(small_disk)
    async with start_service(store=store_url) as harness:
        fill_disk(small_disk)
        response = await harness.http.post("/v1/runs/test/tasks", json={"tasks": [LARGE_TASK]})
        assert response.status_code == 503 and "disk is full" in response.text
        assert len((await harness.client.pull(0)).groups) == 12
        assert (await harness.http.delete("/v1/runs/test")).status_code == 204
        assert (await harness.http.post("/v1/runs/other/tasks", json={"tasks": [LARGE_TASK]})).status_code == 202
        (group,) = (await harness.http.get("/v1/runs/other/groups?wait=30")).json()["groups"]
        assert group["status"] == "ok"


def declare_nfs_mount(monkeypatch, directory, options):
    mount_table = directory / "mounts"
    mount_table.write_text(f"/dev/root / ext4 rw 0 0\nserver:/data {directory} nfs4 {options} 0 0\n")
    monkeypatch.setattr(file_system, "_MOUNT_TABLE", mount_table)


async def test_sqlite_on_nfs_maps_no_shared_memory(tmp_path, monkeypatch):
    declare_nfs_mount(monkeypatch, tmp_path, "rw,local_lock=none")
    with contextlib.closing(Store(f"sqlite:///{tmp_path}/test.db")) as store:
        await store.write(runs.configure_run, "run", {})
        assert [run.name for run in await store.read(runs.list_runs)] == ["run"]
        assert not (tmp_path / "test.db-shm").exists()


def test_sqlite_on_nfs_with_local_locks_is_rejected(tmp_path, monkeypatch):
    declare_nfs_mount(monkeypatch, tmp_path, "rw,nolock")
    with pytest.raises(SetupError, match="nfs4 with the mount option nolock"):
        Store(f"sqlite:///{tmp_path}/test.db")


async def test_commits_are_synchronous_even_if_the_database_disables_that(postgres):
    url = postgres.new_database()
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(f'ALTER DATABASE "{connection.info.dbname}" SET synchronous_commit = off')
    with contextlib.closing(Store(url)) as store:
        assert (
            await store.read(lambda transaction: transaction.sql.exec_driver_sql("SHOW synchronous_commit").scalar())
            == "on"
        )

"""Staleness in reads, the viewer and exports, and the resources that readers and large tasks use."""

import asyncio
import gc
import tracemalloc

import httpx
import pytest
from typer import Exit

from rollout_service.api import groups as group_routes
from rollout_service.api.schemas import MAX_VALUES_PER_TASK
from rollout_service.cli.export import export_command
from rollout_service.store import tasks
from rollout_service.store.transaction import get_task_topic
from rollout_service.store.viewer_queries import get_group_body
from tests.support.harness import start_service
from tests.support.waiting import wait_until


async def test_reads_and_the_viewer_agree_on_staleness_and_export_gets_every_token(store_url, tmp_path):
    async with start_service(lambda turn: f"Reply {len(turn.text)}.", store=store_url) as harness:
        await harness.client.configure(max_staleness=1)
        for version in range(1, 6):
            (task_id,) = (await harness.client.submit(["Go." * version])).task_ids
            group = (await harness.client.task(task_id, wait_s=60)).group
            if version <= 2:
                await harness.client.ack(group.seq)
            await harness.client.resume(version)
        await harness.client.ack(5)
        await harness.client.resume(9)
        expected_statuses = ["ok", "ok", "stale", "stale", "ok"]
        assert [group.status for group in (await harness.client.pull(0)).groups] == expected_statuses
        assert [
            (await harness.store.read(get_group_body, "test", seq)).status for seq in range(1, 6)
        ] == expected_statuses
        with pytest.raises(Exit):
            await asyncio.to_thread(export_command, "test", tmp_path / "rows.jsonl", harness.service.url, tokens=True)
    assert len((tmp_path / "rows.jsonl").read_text().splitlines()) == 5


async def open_request(harness, path):
    url = httpx.URL(harness.service.url)
    reader, writer = await asyncio.open_connection(url.host, url.port)
    writer.write(f"GET {path} HTTP/1.1\r\nhost: {url.host}\r\n\r\n".encode())
    return reader, writer


async def test_task_wait_ignores_other_tasks_and_ends_on_disconnect(monkeypatch):
    read_task = group_routes.read_task
    read_ids = []
    monkeypatch.setattr(group_routes, "read_task", lambda *args: read_ids.append(args[-1]) or read_task(*args))
    async with start_service() as harness:
        await harness.client.pause()
        await harness.client.submit([{"id": name, "prompt": "Go."} for name in ("awaited", "other")])
        _, writer = await open_request(harness, "/v1/runs/test/tasks/awaited?wait=3600")
        await wait_until(lambda: read_ids)
        await harness.client.cancel(["other"])
        await harness.client.task("other")
        writer.close()
        await wait_until(lambda: get_task_topic("test", "awaited") not in harness.store._watchers)
    assert read_ids == ["awaited", "other"]


async def test_stalled_streams_hold_little_memory_and_release_it_without_a_collection():
    async with start_service() as harness:
        group = await harness.run_group(metadata={"padding": "x" * 400_000})
        await harness.store.write(tasks.import_groups, "long", [group] * 60)
        gc.disable()
        tracemalloc.start()
        try:
            connections = [await open_request(harness, "/v1/runs/long/stream") for _ in range(5)]
            for reader, _ in connections:
                await reader.readuntil(b"event: group")
            assert tracemalloc.get_traced_memory()[0] < 5 * 4_000_000
            for _, writer in connections:
                writer.transport.abort()
            only_routes = [tracemalloc.Filter(True, group_routes.__file__)]
            await wait_until(
                lambda: all(
                    trace.size < 100_000 for trace in tracemalloc.take_snapshot().filter_traces(only_routes).traces
                )
            )
        finally:
            tracemalloc.stop()
            gc.enable()


async def test_task_with_too_many_values_is_rejected_but_a_long_string_is_not():
    async with start_service() as harness:
        path = "/v1/runs/test/tasks?dry_run=true"
        long_string_task = {"prompt": "Go.", "metadata": {"rows": '[1, "\\"], ' * MAX_VALUES_PER_TASK}}
        assert (await harness.http.post(path, json={"tasks": [long_string_task]})).status_code == 204
        structured_task = {"prompt": "Go.", "metadata": {"rows": [0] * MAX_VALUES_PER_TASK}}
        response = await harness.http.post(path, json={"tasks": [long_string_task, structured_task]})
        assert response.status_code == 413 and response.json()["error"]["field"] == "tasks[1]"

"""Tests of the viewer's HTTP routes and of the import of a group file."""

import asyncio
import contextlib

import msgspec
import numpy as np
import pytest

from rollout_service.api.viewer import assets
from rollout_service.api.viewer.statistics import compute_run_statistics
from rollout_service.cli.view.loading import import_group_file
from rollout_service.errors import SetupError
from rollout_service.store import Store, tasks, viewer_queries
from rollout_service.store.tables import log
from tests.support.harness import start_service
from tests.support.viewer import (
    READ_TASK,
    LibraryEnvironment,
    run_library_script,
    run_sample_tasks,
)

sqlite_only = pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)


@pytest.fixture
async def harness(store_url):
    async with start_service(
        run_library_script(), {"library": LibraryEnvironment}, max_attempts=1, store=store_url
    ) as harness:
        await run_sample_tasks(harness)
        yield harness


async def get_json(harness, path="", **query):
    return (await harness.http.get(f"/v1/browse/test{path}", params=query)).raise_for_status().json()


async def list_seqs(harness, **query):
    return [group["seq"] for group in (await get_json(harness, "/groups", **query))["groups"]]


async def test_group_list_applies_filters_and_pagination(harness):
    for query, expected in [
        ({}, [5, 4, 3, 2, 1]),
        ({"status": "failed"}, [3]),
        ({"ending": "failed"}, [3]),
        ({"ending": "max_turn_tokens"}, [2]),
        ({"env": "library", "ending": "answered"}, [4, 1]),
        ({"min_reward": 0.5}, [4, 1]),
        ({"max_reward": 0}, [2]),
        ({"mixed": True}, [4, 1]),
        ({"version": 3}, [5, 4]),
        ({"search": "RERENDER"}, [4]),
        ({"search": "%"}, [5]),
        ({"env": "' OR 1=1 --"}, []),
        ({"before": 4, "limit": 2}, [3, 2]),
        ({"after": 1, "limit": 2}, [3, 2]),
    ]:
        assert await list_seqs(harness, **query) == expected, query
    page = await get_json(harness, "/groups", status="ok", before=4, limit=2)
    assert (page["total"], page["newer"], page["older"], page["envs"]) == (4, True, False, ["library"])


@sqlite_only
async def test_invalid_request_error_names_its_cause(harness):
    for path, status, expected_text in [
        ("/groups?min_reward=nan", 422, "min_reward"),
        ("/groups?search=%00", 422, "search"),
        ("/groups?reward=1", 422, "reward"),
        (f"/groups/{2**64}", 422, "seq"),
        ("/groups/6", 404, "its last is 5"),
        ("/groups/3/trajectories/0/segments/0", 404, "no trajectory 0 with a segment 0"),
    ]:
        response = await harness.http.get(f"/v1/browse/test{path}")
        assert response.status_code == status and expected_text in response.json()["error"]["message"], path


async def test_stale_groups_are_labeled_and_retain_their_tokens(harness):
    await harness.client.configure(max_staleness=1)
    assert await list_seqs(harness, status="stale") == []  # All groups are acknowledged.
    await harness.client.submit([READ_TASK])
    await harness.client.pull(5, wait_s=30)
    await harness.client.resume(9)
    assert await list_seqs(harness, status="stale") == [6]
    await harness.client.resume(0)
    assert await list_seqs(harness, status="stale") == [6, 5, 4]
    response = await get_json(harness, "/groups/6")
    assert response["status"] == "stale" and response["group"]["trajectories"][0]["segments"][0]["length"] > 100


async def test_reward_by_version_is_retained_after_groups_expire():
    async with start_service(run_library_script(), {"library": LibraryEnvironment}, retention_s=0) as harness:
        await harness.run_group(**READ_TASK)
        while not (await harness.client.info()).expired:
            await asyncio.sleep(0.02)
        assert (await harness.http.get("/v1/browse/test/groups/1")).status_code == 410
        assert (await get_json(harness))["versions"] == [{"first": 0, "last": 0, "episodes": 2, "reward": 0.5}]


async def import_long_run(harness):
    """Import 500 copies of a group, one per policy version and 4 seconds apart. Return it and the run's statistics."""
    group = (await harness.client.task("read")).group
    store = harness.store
    copies = []
    for version in range(500):
        copy = msgspec.structs.replace(group, trajectories=[])
        copies.append(copy)
        for trajectory in group.trajectories:
            spans = [msgspec.structs.replace(span, version=version) for span in trajectory.segments[0].versions]
            segment = msgspec.structs.replace(trajectory.segments[0], versions=spans)
            copy.trajectories.append(msgspec.structs.replace(trajectory, segments=[segment], reward=float(version)))
    await store.write(tasks.import_groups, "long", copies)
    await store.write(lambda transaction: transaction.sql.execute(log.update().values(finished_at=log.c.seq * 4)))
    return group, compute_run_statistics(
        await store.read(viewer_queries.get_run_overview, "long"), include_throughput=True
    )


async def test_many_versions_are_merged_into_ranges(harness):
    _, statistics = await import_long_run(harness)
    assert len(statistics["versions"]) == 167
    assert statistics["versions"][1] == {"first": 3, "last": 5, "episodes": 6, "reward": 4}


async def test_throughput_covers_the_last_ten_minutes(harness):
    group, statistics = await import_long_run(harness)
    tokens = sum(turn.end - turn.start for trajectory in group.trajectories for turn in trajectory.turns)
    rates = statistics["throughput"]
    assert (rates["window_s"], rates["episodes_per_s"], rates["tokens_per_s"]) == (600, 0.5, tokens / 4)
    assert np.mean(rates["bars"]) == pytest.approx(tokens / 4, abs=0.1)


async def test_api_key_is_required_for_data_but_not_for_static_files():
    async with start_service(api_key="secret") as harness:
        for path in assets.PATHS:
            response = await harness.http.get(path)
            assert response.status_code == 200 and "default-src 'none'" in response.headers["content-security-policy"]
        for path in ("/v1/browse", "/v1/browse/test/groups/1", "/viewer/..%2Fsettings.py"):
            assert (await harness.http.get(path)).status_code == 401
        assert (
            await harness.http.get("/viewer/index.html", headers={"authorization": "Bearer secret"})
        ).status_code == 404


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n", "is empty"),
        (b'{"prompt": "Hi"}\n', "line 1: not a group"),
        (b"\x1f\x8b", "compressed"),
        (
            b'{"task_id": "a", "status": "ok", "trajectories": [{"index": 0, "status": "ok", "turns": [{"segment": 0, '
            b'"start": 0, "end": %d, "finish_reason": "stop", "prompt_digest": 0}]}]}' % 2**70,
            "64 bits",
        ),
    ],
)
async def test_file_without_groups_is_rejected(tmp_path, content, cause):
    file = tmp_path / "file"
    file.write_bytes(content)
    with contextlib.closing(Store(f"sqlite:///{tmp_path}/db")) as store, pytest.raises(SetupError, match=cause):
        await import_group_file(store, file)

"""Tests of `rollout view` and `rollout status` as processes."""

import asyncio
import contextlib
import functools
import signal
import subprocess
import sys

import httpx
import pytest

from rollout_client import read_groups, write_groups
from tests.support.commands import run_rollout_command
from tests.support.harness import start_service
from tests.support.models import SMOLLM, load_qwen_template
from tests.support.programs import ROOT
from tests.support.viewer import (
    LibraryEnvironment,
    run_library_script,
    run_sample_tasks,
    start_viewer,
)

FORMAT_1_FILE = ROOT / "tests/data/groups-format-1.jsonl"
sqlite_only = pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)


@pytest.fixture
async def harness(store_url):
    async with start_service(
        run_library_script(), {"library": LibraryEnvironment}, max_attempts=1, store=store_url
    ) as harness:
        await run_sample_tasks(harness)
        yield harness


@sqlite_only
async def test_view_decodes_with_a_mismatched_model_and_warns(harness, tmp_path):
    file = tmp_path / "old.jsonl"
    write_groups(file, [*read_groups(FORMAT_1_FILE), (await harness.client.task("plain")).group])
    async with start_viewer(file, "--model", SMOLLM) as process, httpx.AsyncClient(base_url=process.url) as http:
        segment = (await http.get("/v1/browse/old/groups/3/trajectories/0/segments/0")).json()
        assert "100% plain" in "".join(segment["texts"]) and segment["other_model"]
        assert (await http.get("/v1/browse/old")).json()["throughput"] is None
        assert (await http.get("/v1/browse", headers={"host": "example.org"})).status_code == 403
    assert load_qwen_template().fingerprint in process.warnings and "may be wrong" in process.warnings
    assert not (await harness.http.get("/v1/browse/test/groups/5/trajectories/0/segments/0")).json()["other_model"]


@sqlite_only
async def test_status_prints_the_run_statistics(harness):
    result = await asyncio.to_thread(run_rollout_command, "status", "--url", harness.service.url)
    text = " ".join(result.stdout.split())
    for expected in (
        "policy version 3; 1 of 1 engines up",
        "5 of 5 tasks finished",
        "4 ok, 1 failed",
        "0.4 over 5 episodes",
        "v0 0.333 ▁█ 0.5 v3",
        "5 answered, 1 max_turn_tokens",
        "failures 1 environment",
        "% generating",
    ):
        assert expected in text


@sqlite_only
async def test_status_rejects_an_unknown_run(harness):
    rejected = await asyncio.to_thread(run_rollout_command, "status", "other", "--url", harness.service.url)
    assert rejected.returncode == 2 and "no run named 'other'" in rejected.stderr


async def test_status_watch_refreshes_and_continues_after_the_service_stops():
    async def read_until(text):
        while text not in (line := await asyncio.to_thread(process.stdout.readline)):
            assert line

    with contextlib.ExitStack() as stack:
        async with start_service(api_key="secret") as harness:
            rejected = await asyncio.to_thread(run_rollout_command, "status", "--url", harness.service.url)
            assert rejected.returncode == 2 and "ROLLOUT_API_KEY" in rejected.stderr
            options = ["--url", harness.service.url, "--api-key", "secret", "--watch", "--interval", "0.1"]
            command = [sys.executable, "-m", "rollout_service", "status", *options]
            restore_sigint = functools.partial(
                signal.signal, signal.SIGINT, signal.SIG_DFL
            )  # Background jobs ignore SIGINT.
            process = stack.enter_context(
                subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=restore_sigint)
            )
            stack.callback(process.kill)
            await read_until("no runs yet")
            await harness.run_group()
            await read_until("1 of 1 tasks finished")
        await read_until("no answer from")
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 0

"""The service as a process: SIGKILL, SIGTERM, and the supervision of vLLM."""

import asyncio
import collections
import signal
import sys

import httpx
import psutil

from rollout_client import AsyncClient
from rollout_service.testing import ScriptedVllm
from tests.support.commands import run_rollout_command, start_service_process
from tests.support.models import SMOLLM, load_smollm
from tests.support.programs import ROOT
from tests.support.trajectories import assert_exact_logprobs
from tests.support.waiting import wait_until


def get_vllm_process(service_process):
    """Return the vLLM process, which is the child of the service's subreaper."""
    (subreaper,) = psutil.Process(service_process.pid).children()
    (vllm,) = subreaper.children()
    return vllm


async def test_each_accepted_task_yields_exactly_one_group_after_sigkill(tmp_path):
    async def script(turn):
        await asyncio.sleep(0.02)
        return "Done."

    async def collect_groups(client):
        async for group in client.stream(after=0):
            groups.append(group)

    groups = []
    accepted_ids = []
    async with ScriptedVllm(load_smollm(), script) as engine:
        options = ["--model", SMOLLM, "--engine", engine.url, "--set", "max_episodes=16"]
        with start_service_process(tmp_path, *options) as process:
            async with AsyncClient(process.url, "run") as client:
                accepted_ids += (
                    await client.submit([{"prompt": f"Task {index}.", "n": 2} for index in range(400)])
                ).task_ids
                stream_task = asyncio.create_task(collect_groups(client))
                await wait_until(lambda: len(groups) > 30)
                accepted_ids += (await client.submit(["Submitted just before SIGKILL."])).task_ids
                process.kill()
                process.wait()
                assert len(groups) < 400
                with start_service_process(tmp_path, *options, "--port", process.url.rpartition(":")[2]):
                    await client.close_run()
                    await stream_task  # The client reconnects the same stream automatically.
    assert [group.seq for group in groups] == list(range(1, 402))
    assert collections.Counter(group.task_id for group in groups) == collections.Counter(accepted_ids)
    for group in groups:
        assert_exact_logprobs(group.trajectories[-1])


async def test_sigterm_drains_and_requeues_unfinished_tasks(tmp_path):
    releases = {"quick": asyncio.Event(), "slow": asyncio.Event()}

    async def script(turn):
        await releases["quick" if "quick" in turn.text else "slow"].wait()
        return "Done."

    tasks = [
        {"id": name, "prompt": name, "env": "uncancellable", "args": {"deaf": name == "stuck"}}
        for name in (*releases, "stuck")
    ]
    async with ScriptedVllm(load_smollm(), script) as engine, httpx.AsyncClient(timeout=60) as http:
        options = [
            "--model",
            SMOLLM,
            "--engine",
            engine.url,
            "--env",
            f"uncancellable={ROOT}/tests/support/faulty_environments.py:UncancellableReset",
        ]
        with start_service_process(tmp_path, *options, "--set", "drain_s=3") as process:
            await http.post(f"{process.url}/v1/runs/run/tasks", json={"tasks": tasks})
            await wait_until(lambda: engine.in_flight == 2)
            async with http.stream("GET", f"{process.url}/v1/runs/run/stream") as stream:
                process.send_signal(signal.SIGTERM)
                await wait_until(lambda: "waiting up to" in process.log.read_text())
                assert (await http.get(f"{process.url}/readyz")).json()["error"]["code"] == "shutting_down"
                releases["quick"].set()
                text = (await stream.aread()).decode()
            assert await asyncio.to_thread(process.wait, 60) == 0
        assert text.count("event: group") == 1
        assert '"task_id":"quick"' in text
        assert "event: end" not in text
        assert "requeueing 2 unfinished tasks" in process.log.read_text()

        releases["slow"].set()
        with start_service_process(tmp_path, *options) as process:
            state = (await http.get(f"{process.url}/v1/runs/run/tasks/slow?wait=30")).json()
    assert (state["group"]["seq"], state["group"]["status"]) == (2, "ok")


async def test_supervised_engine_is_restarted_after_a_crash_and_exits_with_the_service(tmp_path):
    command = f"vllm_command={sys.executable} {ROOT}/tests/support/fake_vllm_command.py"
    with start_service_process(tmp_path, "--model", SMOLLM, "--engine", "vllm", "--set", command) as process:
        async with AsyncClient(process.url) as client:
            assert (await client.rollout([{"prompt": "Go.", "sampling": {"temperature": 0.7}}]))[0].status == "ok"
            original = get_vllm_process(process)
            assert "--middleware rollout_vllm_auth.RequireApiKey" in " ".join(original.cmdline())
            original.kill()
            assert (await client.rollout(["Go."]))[0].status == "ok"
            restarted = get_vllm_process(process)
            assert restarted != original
    await wait_until(lambda: not restarted.is_running() or restarted.status() == psutil.STATUS_ZOMBIE)


def test_service_exits_if_the_supervised_engine_cannot_start(tmp_path):
    result = run_rollout_command(
        "serve", "--model", SMOLLM, "--engine", "vllm", "--port", 0, "--set", "vllm_command=false", cwd=tmp_path
    )
    assert result.returncode == 2
    assert "exited with code 1" in result.stderr
    assert "Traceback" not in result.stderr


def test_serve_requires_an_engine(tmp_path):
    result = run_rollout_command("serve", "--model", SMOLLM, cwd=tmp_path)
    assert result.returncode == 2
    assert result.stderr.startswith("rollout: --engine is required")

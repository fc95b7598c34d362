"""`rollout run` as a process, against a scripted engine."""

import asyncio
import signal
import sys

import pytest

from rollout_client import ServiceError, read_groups
from rollout_service.cli.check import check_file
from rollout_service.testing import ScriptedVllm
from tests.support.harness import start_service
from tests.support.models import SMOLLM, load_smollm
from tests.support.waiting import wait_until

# Runs the command with the imports of transformers and torch blocked, because only a service needs them.
CLIENT_ONLY_MAIN = """
import sys
sys.modules.update(transformers=None, torch=None)
from rollout_service.cli import main
main()
"""


class ScoredEnvironment:
    """An environment whose reward is its `score` argument."""

    should_fail = False

    def reset(self, score: int):
        self.score = score

    def get_reward(self):
        if self.should_fail and self.score == 0:
            raise RuntimeError("[/no] grader")
        return self.score


class JobDirectory:
    """A working directory for `rollout run`, with a task file and an output file."""

    def __init__(self, path):
        self.path = path
        self.output_path = path / "out.jsonl"

    def write_tasks(self, *rows, header="prompt,score"):
        (self.path / "t.csv").write_text("\n".join([header, *rows]))

    async def start(self, *options, client_only=True):
        python_arguments = ["-c", CLIENT_ONLY_MAIN] if client_only else ["-m", "rollout_service"]
        command = [sys.executable, *python_arguments, "run", "t.csv", "--out", "out.jsonl", *map(str, options)]
        pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.STDOUT}
        return await asyncio.create_subprocess_exec(*command, cwd=self.path, **pipes)

    async def run(self, *options, client_only=True):
        process = await self.start(*options, client_only=client_only)
        text = (await process.communicate())[0].decode()
        return process.returncode, text

    def read_prompts(self):
        return sorted(group.trajectories[0].messages[0]["content"] for group in read_groups(self.output_path))


@pytest.fixture
def job(tmp_path):
    return JobDirectory(tmp_path)


def get_remote_options(harness):
    return "--url", harness.service.url, "--env", "scored"


async def list_runs(harness):
    return (await harness.http.get("/v1/runs")).json()["runs"]


async def test_task_file_produces_valid_groups_and_a_summary(job):
    job.write_tasks("q1,A,1", "q2,B,0", "q3,C,1", header="id,prompt,score")
    async with start_service(envs={"scored": ScoredEnvironment}, api_key="key") as harness:
        options = "-n", 2, "--limit", 2, "--max-turn-tokens", 9, "--task", '{"metadata": {"job": 1}}'
        exit_code, text = await job.run(*get_remote_options(harness), "--api-key", "key", *options)
        assert [request["max_tokens"] for request in harness.engine.requests] == [9] * 4
    assert exit_code == 0, text
    assert check_file(job.output_path)
    assert {group.task_id: group.metadata for group in read_groups(job.output_path)} == {
        task_id: {"id": task_id, "job": 1} for task_id in ("q1", "q2")
    }
    for expected in ("2 ok", "0.5 over 4 episodes", "pass@2        0.500 over 2 tasks", "4 answered"):
        assert expected in text


async def test_rerun_runs_only_missing_failed_or_changed_tasks(job, monkeypatch):
    async with start_service(envs={"scored": ScoredEnvironment}, max_pending_tasks=3) as harness:
        monkeypatch.setattr(ScoredEnvironment, "should_fail", True)
        job.write_tasks("A,1", "A,1", "B,0")
        exit_code, text = await job.run(*get_remote_options(harness))
        assert exit_code == 1 and "2 ok, 1 failed" in text and "[/no] grader" in text

        monkeypatch.setattr(ScoredEnvironment, "should_fail", False)
        job.output_path.write_bytes(job.output_path.read_bytes() + job.output_path.read_bytes()[:100])
        job.write_tasks("C,1", "B,0", "A,1", "A,1")
        exit_code, text = await job.run(*get_remote_options(harness))
        assert (exit_code, len(harness.engine.requests), job.read_prompts()) == (0, 5, list("AABC")), text

        job.write_tasks("C,0", "B,0", "A,1", "A,1")
        exit_code, text = await job.run(*get_remote_options(harness))
        assert (len(harness.engine.requests), job.read_prompts()) == (6, list("AABCC"))
        assert "1 groups in out.jsonl belong to other rows" in text and "0.5 over 4 episodes" in text

        await job.run(*get_remote_options(harness), "--prune")
        assert (len(harness.engine.requests), job.read_prompts()) == (6, list("AABC"))
        assert await list_runs(harness) == []
    assert check_file(job.output_path)


async def test_rejected_row_in_a_later_batch_prevents_all_submissions(job):
    job.write_tasks("A,1", "B,1", "C,1", "D,")
    async with start_service(envs={"scored": ScoredEnvironment}, max_pending_tasks=2) as harness:
        exit_code, text = await job.run(*get_remote_options(harness))
        assert not harness.engine.requests and await list_runs(harness) == []
    assert exit_code == 2 and "t.csv, line 5: args: they do not match reset" in text
    assert not job.output_path.exists()


async def test_validation_queues_nothing():
    async with start_service() as harness:
        await harness.client.validate(["Fine."])
        with pytest.raises(ServiceError, match=r"tasks\[1\]\.env"):
            await harness.client.validate(["Fine.", {"env": "nothing"}])
        assert await list_runs(harness) == []


async def test_sigint_saves_finished_groups_and_deletes_the_run(job):
    async def script(turn):
        if "Slow" in turn.text:
            await asyncio.Event().wait()
        return "Done."

    job.write_tasks("Quick,1", "Slow,1")
    async with start_service(script, {"scored": ScoredEnvironment}) as harness:
        process = await job.start(*get_remote_options(harness))
        await wait_until(
            lambda: job.output_path.exists() and job.output_path.stat().st_size and harness.engine.in_flight
        )
        process.send_signal(signal.SIGINT)
        text = (await process.communicate())[0].decode()
        assert await list_runs(harness) == []
        await wait_until(lambda: not harness.engine.in_flight)
    assert (process.returncode, job.read_prompts()) == (130, ["Quick"])
    assert "1 ok, 1 not run" in text


async def test_local_service_ignores_the_port_and_store_of_the_config_file(job):
    job.write_tasks("A,1")
    (job.path / "mine.py").write_text("class Mine:\n  def reset(self, score): ...\n  def get_reward(self): return 3")
    async with ScriptedVllm(load_smollm()) as engine:
        (job.path / "c.toml").write_text(f'port = {engine.port}\nstore = "sqlite:///live.db"')
        options = "--model", SMOLLM, "--engine", engine.url, "--env", "mine=mine.py:Mine", "--config", "c.toml"
        exit_code, text = await job.run(*options, client_only=False)
    assert exit_code == 0 and "3 over 1 episodes" in text, text
    assert not list(job.path.glob("*.db"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--model m --engine local --env nothing", "line 2: env: 'nothing' is not registered"),
        ("--model m --engine local --env guess", "line 2: args: they do not match reset of environment guess"),
        ("--model m --engine local --temperature 3", "sampling.temperature"),
        ("--model m --engine local --out t.csv", "--out is the task file"),
        ("--url http://127.0.0.1:port", "--url: expected http://HOST:PORT"),
    ],
)
async def test_invalid_arguments_are_rejected_before_the_model_loads(job, options, message):
    job.write_tasks("A,1")
    exit_code, text = await job.run(*options.split())
    assert exit_code == 2 and message in text, text


@pytest.mark.parametrize("version", [9, 0])
async def test_rerun_after_a_weight_update_is_rejected(job, version):
    job.write_tasks("A,1")
    async with start_service(envs={"scored": ScoredEnvironment}) as harness:
        assert (await job.run(*get_remote_options(harness)))[0] == 0
        content = job.output_path.read_bytes()
        await harness.client.resume(version)
        exit_code, text = await job.run(*get_remote_options(harness))
    assert exit_code == 2 and "its weights have changed" in text and "mean reward" not in text, text
    assert job.output_path.read_bytes() == content


async def test_rerun_on_a_new_service_is_rejected_only_if_the_environment_changed(job):
    job.write_tasks("A,1")
    results = []
    for reward in (1, 1, 2):
        (job.path / "mine.py").write_text(
            f"class Mine:\n  def reset(self, score): ...\n  def get_reward(self): return {reward}"
        )
        async with start_service(env={"scored": f"{job.path}/mine.py:Mine"}) as harness:
            results.append(await job.run(*get_remote_options(harness)))
    assert [exit_code for exit_code, _ in results] == [0, 0, 2], results
    assert "environment 'scored' have changed" in results[2][1]


async def test_policy_option_selects_an_existing_policy(job):
    job.write_tasks("A,1")
    async with start_service(envs={"scored": ScoredEnvironment}) as harness:
        exit_code, text = await job.run(*get_remote_options(harness), "--policy", "pinned")
        assert exit_code == 2 and "no policy named 'pinned'" in text, text
        await harness.client.configure(policy="pinned")
        exit_code, text = await job.run(*get_remote_options(harness), "--policy", "pinned")
    assert exit_code == 0, text
    assert [group.policy for group in read_groups(job.output_path)] == ["pinned"]


async def test_local_service_evaluates_a_trained_engine_and_detects_its_next_update(job):
    job.write_tasks("A", header="prompt")
    async with ScriptedVllm(load_smollm(), dev_mode=True) as engine:
        engine.weights.label = "7"
        options = "--model", SMOLLM, "--engine", engine.url
        exit_code, text = await job.run(*options, client_only=False)
        assert (exit_code, engine.weights.label, job.read_prompts()) == (0, "7", ["A"]), text
        engine.weights.label = "8"
        exit_code, text = await job.run(*options, client_only=False)
    assert exit_code == 2 and "its weights have changed" in text, text

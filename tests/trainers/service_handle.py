"""Starts `service_main` in a subprocess and inspects it over HTTP, without importing the service."""

import contextlib
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest

from rollout_client import Client
from rollout_client.trainers import Source

ROOT = Path(__file__).parents[2]


@dataclass
class ServiceHandle:
    """A running service at `url`, with its files in `directory` and two scripted engines at `engine_urls`."""

    directory: Path
    url: str
    engine_urls: list[str]

    @property
    def model_path(self):
        return str(self.directory / "model")

    @property
    def weights_root(self):
        return self.directory / "weights"

    def make_coin_source(self, get_answer=lambda row: row["answer"], ask_again=False, **task_fields):
        """Return a `Source` whose tasks run in `CoinTossEnvironment`, with the additional `task_fields`."""

        def make_task(row):
            return {"env": "coin", "args": {"answer": get_answer(row), "ask_again": ask_again}} | task_fields

        return Source(self.url, make_task)

    def get_json(self, path):
        return httpx.get(f"{self.url}/v1/{path}").raise_for_status().json()

    def get_registered_engine_urls(self):
        return [engine["url"] for engine in self.get_json("engines")["engines"]]

    def pop_groups(self):
        """Return the groups of all runs, and delete those runs."""
        groups = []
        for run in self.get_json("runs")["runs"]:
            with Client(self.url, run["name"]) as client:
                groups += client.pull(after=0).groups
                client.delete_run()
        return groups

    def assert_exact(self, prompt_ids, response_ids, loss_mask, logprobs):
        """Assert that each trained token has the logprob that the scripted engine computes for it from its prefix."""
        body = {"model": "scripted", "prompt": [*prompt_ids, *response_ids], "max_tokens": 1, "prompt_logprobs": 0}
        (choice,) = httpx.post(f"{self.engine_urls[0]}/v1/completions", json=body).json()["choices"]
        entries = choice["prompt_logprobs"][len(prompt_ids) :]
        expected_logprobs = [
            entry[str(token_id)]["logprob"] * is_trained
            for entry, token_id, is_trained in zip(entries, response_ids, loss_mask, strict=True)
        ]
        assert list(logprobs) == pytest.approx(expected_logprobs)
        assert any(loss_mask)

    def copy_example(self, file_name, output_directory):
        """Copy a file of examples/trainers to `output_directory` with this service's URL in it, and return its path."""
        code = (ROOT / "examples/trainers" / file_name).read_text(encoding="utf-8")
        path = output_directory / file_name
        path.write_text(code.replace("http://127.0.0.1:8700", self.url), encoding="utf-8")
        return path


@contextlib.contextmanager
def start_service_subprocess(directory, engine_kind):
    """Run `service_main` with the Python in ROLLOUT_TEST_SERVICE_PYTHON, or this one, and yield a `ServiceHandle`."""
    python = os.environ.get("ROLLOUT_TEST_SERVICE_PYTHON", sys.executable)
    command = [python, "-m", "tests.trainers.service_main", directory, engine_kind]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield ServiceHandle(directory, **json.loads(process.stdout.readline()))
        finally:
            process.stdin.close()  # The process then stops the vLLM that it may have started.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(60 if engine_kind == "vllm" else 0)
            process.kill()

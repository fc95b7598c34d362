"""The `rollout` command on a scripted chat API."""

import asyncio
import json
import os

from rollout_client import read_groups
from rollout_service.cli.check import check_file
from tests.support.commands import run_rollout_command
from tests.support.scripted_chat_api import API_KEY, CALCULATOR, run_calculator_script, start_chat_api


async def test_run_check_and_export_need_no_local_model(tmp_path):
    tasks_path = tmp_path / "tasks.jsonl"
    groups_path = tmp_path / "out.jsonl"
    dataset_path = tmp_path / "sft.jsonl"
    tasks_path.write_text(json.dumps({"prompt": "What is 12 * 7?", **CALCULATOR}))
    async with start_chat_api(run_calculator_script) as api:
        options = ["--out", groups_path, "--engine", api.url, "--model", "no/such-model"]
        result = await asyncio.to_thread(
            run_rollout_command, "run", tasks_path, *options, env=os.environ | {"ROLLOUT_ENGINE_API_KEY": API_KEY}
        )
    assert result.returncode == 0, result.stderr
    assert [group.trajectories[0].reward for group in read_groups(groups_path)] == [1]
    assert check_file(groups_path)
    assert run_rollout_command("export", groups_path, "--out", dataset_path).returncode == 0
    assert "It is 84." in dataset_path.read_text()

"""`rollout export` as a process."""

import asyncio
import json
import sys

from rollout_client import write_groups
from tests.support.commands import run_rollout_command
from tests.support.export_groups import EXPORT_ENVIRONMENTS, generate_export_groups
from tests.support.harness import start_service
from tests.support.manual import get_code_blocks, run_command


async def test_export_reads_all_unexpired_groups_of_a_run_without_acking(tmp_path):
    async with start_service(envs=EXPORT_ENVIRONMENTS, api_key="key", retention_s=0) as harness:
        await harness.client.configure(drop_uniform=True)
        # The last group has two equal rewards, so it is filtered.
        tasks = [{"prompt": f"Task {index}.", "env": "shop", "n": 2 if index == 299 else 1} for index in range(300)]
        await harness.client.submit(tasks)
        while (await harness.client.info()).pending:
            await asyncio.sleep(0.05)
        await harness.client.ack(10, keep_after=2)
        while (await harness.client.info()).expired < 2:
            await asyncio.sleep(0.05)
        await harness.client.pause()
        await harness.client.submit(["Unfinished."])
        command = ["export", "test", "--url", harness.service.url, "--api-key", "key", "--out", tmp_path / "sft.jsonl"]
        chat_result = await asyncio.to_thread(run_rollout_command, *command)
        assert len((tmp_path / "sft.jsonl").read_text().splitlines()) == 298
        assert "Wrote 298 rows" in chat_result.stdout
        tokens_result = await asyncio.to_thread(run_rollout_command, *command, "--tokens")
        assert (await harness.client.info()).acked == 10
    assert "2 groups have expired" in chat_result.stderr
    assert "1 tasks are unfinished" in chat_result.stderr
    assert "Wrote 297 rows" in tokens_result.stdout
    assert "2 episodes of filtered groups" in tokens_result.stdout


def test_documented_export_examples_run(tmp_path):
    groups = asyncio.run(generate_export_groups())
    write_groups(tmp_path / "groups.jsonl", groups)
    run_command(["sh", "-ec", get_code_blocks("docs/guides/evaluate-and-export.md", "sh")[2].splitlines()[0]], tmp_path)
    run_command([sys.executable, "-c", get_code_blocks("docs/guides/evaluate-and-export.md", "python")[1]], tmp_path)
    for name in ("sft.jsonl", "short.jsonl"):
        assert json.loads((tmp_path / name).read_text())["task_id"] == groups[0].task_id

"""Tests the JSON logs of `rollout serve`."""

import json

from rollout_client import AsyncClient
from rollout_service.testing import ScriptedVllm
from tests.support.commands import start_service_process
from tests.support.models import SMOLLM, load_smollm

ENVIRONMENT_SOURCE = r"""
import logging

class Shop:
    def reset(self):
        logging.getLogger("shop").warning("open\nnow")

    def get_reward(self):
        return 1 / 0
"""


async def test_records_of_the_service_and_of_environment_threads_identify_their_episode(tmp_path):
    (tmp_path / "shop.py").write_text(ENVIRONMENT_SOURCE)
    async with ScriptedVllm(load_smollm()) as engine:
        options = ["--model", SMOLLM, "--engine", engine.url, "--env", "shop=shop.py:Shop", "--set", "log_format=json"]
        with start_service_process(tmp_path, *options) as process:
            async with AsyncClient(process.url.removesuffix('"}'), "first") as client:
                await client.rollout([{"id": 'q"17', "prompt": "Go.", "env": "shop", "n": 2}])
    records = [json.loads(line) for line in process.log.read_text().splitlines()]
    for prefix in ("open\nnow", "an attempt in shop failed"):
        matches = [record for record in records if record["message"].startswith(prefix)]
        contexts = [(record["run"], record["task"], record["episode"]) for record in matches]
        assert sorted(contexts) == [("first", 'q"17', 0), ("first", 'q"17', 1)]
    assert any("ZeroDivisionError" in record.get("traceback", "") for record in records)
    assert not any("run" in record for record in records if record["message"].startswith("listening"))

"""Shards `batches` across two `torch.distributed` processes."""

import asyncio
import json
import os
import sys

from tests.support.harness import start_service

RANK_PROGRAM = """
import json, sys
import torch.distributed
from rollout_client import Client
from rollout_client.trainers.distributed import scatter_batches

url, rendezvous_url, rank = sys.argv[1:]
torch.distributed.init_process_group("gloo", rendezvous_url, rank=int(rank), world_size=2)
client = Client(url, "train")
rows = [{"id": index, "prompt": "Go."} for index in range(7)]
result = {"steps": []}
for shard in scatter_batches(client.batches(rows, groups=4)):
    result["steps"].append({
        "row_ids": [group.metadata["row_id"] for group in shard.groups],
        "own_token_count": sum(int(group.trajectories[0].segments[0].loss_mask.sum()) for group in shard.groups),
        "trained_token_count": shard.trained_token_count,
        "checkpoint": shard.checkpoint,
    })
try:
    next(scatter_batches(client.batches([{"prompt": "Go.", "env": "nowhere"}], groups=1)))
except Exception as error:
    result["error"] = f"{type(error).__name__}: {error}"
print(json.dumps(result))
torch.distributed.destroy_process_group()
"""


async def run_rank(service_url, rendezvous_path, rank):
    arguments = ["-c", RANK_PROGRAM, service_url, rendezvous_path.as_uri(), str(rank)]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    process = await asyncio.create_subprocess_exec(
        sys.executable, *arguments, env=variables, stdout=asyncio.subprocess.PIPE
    )
    try:
        output, _ = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
    return json.loads(output.splitlines()[-1])


async def test_ranks_share_every_batch_and_the_error_of_the_first_rank(tmp_path):
    async with start_service() as harness:
        first, second = await asyncio.gather(
            *(run_rank(harness.service.url, tmp_path / "store", rank) for rank in (0, 1))
        )
    steps = list(zip(first["steps"], second["steps"], strict=True))
    assert [[len(shard["row_ids"]) for shard in step] for step in steps] == [[2, 2], [2, 1]]
    assert sorted(row_id for step in steps for shard in step for row_id in shard["row_ids"]) == list(range(7))
    for step in steps:
        assert {shard["trained_token_count"] for shard in step} == {sum(shard["own_token_count"] for shard in step)}
        assert step[0]["checkpoint"] == step[1]["checkpoint"]
    assert first["error"].startswith("ServiceError")
    assert second["error"].startswith("BatchError: rank 0 could not read a batch")
    assert "nowhere" in second["error"]

"""Measures how evenly four replicas share the work, and how well they utilise one engine of fixed capacity."""

import argparse
import asyncio
import contextlib
import random
import re
import statistics
import tempfile
from collections import Counter
from pathlib import Path

import uvloop

from rollout_client import AsyncClient
from rollout_service.chat import ChatModel
from rollout_service.testing import ScriptedVllm, tool_call
from tests.support.cluster import start_replica
from tests.support.postgres import PostgresServer
from tests.support.saved_tokenizer import save_tokenizer

from . import workload

TURN_COUNT = 4
TURN_DURATION_S = 0.4
SLOT_COUNT = 64
BLOCK_SIZE = 16
CACHE_TOKENS = 128_000


class FixedCapacityScript:
    """An engine script that serves `SLOT_COUNT` requests at once and tracks the KV cache that episodes need."""

    def __init__(self):
        self.slots = asyncio.Semaphore(SLOT_COUNT)
        self.busy_slot_count = 0
        self.request_count = 0
        self.tokens_by_episode = {}
        self.episode_counts_by_replica = Counter()
        self.peak_request_count = 0
        self.peak_episode_tokens = 0
        self.request_tokens = 0
        self.peak_request_tokens = 0

    async def generate_completion(self, turn):
        episode = re.search(r"Question (\d+)", turn.text)[1]
        is_last_turn = turn.text.count("</tool_response>") == TURN_COUNT - 1
        self.tokens_by_episode[episode] = -(-len(turn.ids) // BLOCK_SIZE) * BLOCK_SIZE
        self.request_count += 1
        self.request_tokens += self.tokens_by_episode[episode]
        self.peak_request_tokens = max(self.peak_request_tokens, self.request_tokens)
        self.peak_request_count = max(self.peak_request_count, self.request_count)
        self.peak_episode_tokens = max(self.peak_episode_tokens, sum(self.tokens_by_episode.values()))
        async with self.slots:
            self.busy_slot_count += 1
            await asyncio.sleep(TURN_DURATION_S * random.uniform(0.5, 1.5))
            self.busy_slot_count -= 1
        self.request_count -= 1
        self.request_tokens -= self.tokens_by_episode[episode]
        if not is_last_turn:
            return tool_call("search", query="more")
        del self.tokens_by_episode[episode]
        self.episode_counts_by_replica[turn.request["request_id"].partition("-")[0]] += 1
        return "It is 42."


async def measure_replicas(directory, server, episode_count, **settings):
    """Run `episode_count` episodes on four replicas with `settings`, and return the cells of a table row."""
    engine = FixedCapacityScript()
    async with contextlib.AsyncExitStack() as stack:
        vllm = ScriptedVllm(
            ChatModel.load(directory), engine.generate_completion, cache_tokens=CACHE_TOKENS, keep_requests=0
        )
        await stack.enter_async_context(vllm)
        settings |= {"model": directory, "engine": vllm.url, "store": server.new_database()}
        settings |= {"env": "search=benchmarks.workload:ManualSearchEnvironment"}
        replicas = [
            stack.enter_context(start_replica(Path(directory, f"{index}.log"), **settings)) for index in range(4)
        ]
        for process in replicas:
            await asyncio.to_thread(process.wait_until_ready)
        await asyncio.sleep(1)  # Lets every replica discover the others.
        client = await stack.enter_async_context(AsyncClient(replicas[0].url))
        rollout = asyncio.create_task(client.rollout([workload.make_task(n) | {"n": 1} for n in range(episode_count)]))
        utilisations = []
        while not rollout.done():
            if engine.request_count or utilisations:
                utilisations.append(engine.busy_slot_count / SLOT_COUNT)
            await asyncio.sleep(0.02)
        assert [len(group.trajectories[0].turns) for group in await rollout] == [TURN_COUNT] * episode_count
    shares = ", ".join(map(str, sorted(engine.episode_counts_by_replica.values())))
    peaks = f"{engine.peak_request_count} | {engine.peak_request_tokens:,} | {engine.peak_episode_tokens:,}"
    return f"{shares} | {statistics.mean(utilisations):.0%} | {peaks}"


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=2000, help="episodes per admission mode")
    episode_count = parser.parse_args().episodes
    print(f"{SLOT_COUNT} slots and a cache of {CACHE_TOKENS:,} tokens; from the first request to the last group")
    columns = "Episodes by replica | Slot utilisation | Peak requests | Peak request tokens | Peak episode tokens"
    print(f"| Admission | {columns} |\n|{'---|' * 6}")
    with PostgresServer() as server, tempfile.TemporaryDirectory() as directory:
        save_tokenizer(directory)
        print(f"| By KV capacity | {await measure_replicas(directory, server, episode_count)} |", flush=True)
        cells = await measure_replicas(directory, server, episode_count, episodes_per_engine=SLOT_COUNT)
        print(f"| `episodes_per_engine` {SLOT_COUNT} | {cells} |")


if __name__ == "__main__":
    uvloop.run(main())

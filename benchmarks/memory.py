"""Measures the service's memory over many episodes whose groups are never read."""

import argparse
import asyncio
import contextlib
import tempfile
from pathlib import Path

import psutil
import uvloop

from rollout_client import AsyncClient
from rollout_service.chat import ChatModel
from rollout_service.testing import ScriptedVllm, tool_call
from tests.support.cluster import start_replica
from tests.support.postgres import PostgresServer
from tests.support.saved_tokenizer import save_tokenizer

from . import workload

STEP_COUNT = 10


async def measure_memory(directory, store, episode_count):
    """Run `episode_count` episodes in `STEP_COUNT` steps, and print the resident memory after each step."""
    model = ChatModel.load(directory)
    result_end_id = model.tokenizer.control_token_ids["</tool_response>"]

    def generate_completion(turn):  # One episode in four makes a call.
        return "42" if result_end_id in turn.ids or turn.request["seed"] % 4 else tool_call("search", query="more")

    async with contextlib.AsyncExitStack() as stack:
        engine = await stack.enter_async_context(ScriptedVllm(model, generate_completion, keep_requests=0))
        settings = {
            "model": directory,
            "engine": engine.url,
            "store": store,
            "env": "search=benchmarks.workload:ManualSearchEnvironment",
        }
        service = stack.enter_context(start_replica(Path(directory, "log"), **settings))
        await asyncio.to_thread(service.wait_until_ready)
        client = await stack.enter_async_context(AsyncClient(service.url))
        task_count = episode_count // STEP_COUNT // workload.GROUP_SIZE
        for step in range(STEP_COUNT):
            await client.submit(
                {"prompt": f"{step}, {n}?", "env": "search", "n": workload.GROUP_SIZE} for n in range(task_count)
            )
            while (info := await client.info()).pending:
                await asyncio.sleep(0.5)
            assert info.stats["stop_answered"] == info.stats["trajectories"]
            resident_bytes = psutil.Process(service.popen.pid).memory_info().rss
            print(
                f"| {info.stats['trajectories']:,.0f} | {info.unacked_bytes / 1e6:,.0f} | {resident_bytes / 1e6:,.0f} |"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=200_000, help="the total episode count, at least 80")
    parser.add_argument("--store", choices=["postgresql", "sqlite"], default="postgresql", help="the database")
    options = parser.parse_args()
    print("| Episodes | Unread MB | Resident MB |\n|---|---|---|")
    with contextlib.ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        save_tokenizer(directory)
        is_sqlite = options.store == "sqlite"
        store = f"sqlite:///{directory}/db" if is_sqlite else stack.enter_context(PostgresServer()).new_database()
        uvloop.run(measure_memory(directory, store, options.episodes))


if __name__ == "__main__":
    main()

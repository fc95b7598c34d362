"""Measures the store's maximum throughput, and its latency with up to a million tasks."""

import argparse
import asyncio
import contextlib
import multiprocessing
import statistics
import tempfile
import time

import numpy as np

from rollout_client.token_buffer import SampledSpan, TokenBuffer
from rollout_client.types import Group, Trajectory, Turn
from rollout_service.store import Store, claims, groups, replicas, runs, tasks
from rollout_service.store.encoding import encode_group
from rollout_service.store.space import purge_deleted_runs
from tests.support.postgres import PostgresServer

UNLIMITED = 10**15
SHAPES = {"tiny": (1, 1), "standard": (8, 8), "long": (8, 80)}
"""The episode count and turn count of a group. A turn has 256 context tokens and 128 sampled tokens."""


def make_group(episode_count, turn_count):
    """Return a group of `episode_count` trajectories with `turn_count` turns of random tokens."""
    rng = np.random.default_rng(0)
    trajectories = []
    for index in range(episode_count):
        token_buffer = TokenBuffer()
        turns = []
        for _ in range(turn_count):
            token_buffer.add_context(rng.integers(0, 150_000, 256, np.int32))
            token_buffer.add_sampled(
                SampledSpan(rng.integers(0, 150_000, 128, np.int32), -rng.random(128, np.float32), 0)
            )
            turns.append(Turn(0, len(token_buffer) - 128, len(token_buffer), "stop", 0))
        messages = [{"role": "user", "content": rng.bytes(768).hex()} for _ in range(turn_count)]
        fields = {"messages": messages, "turns": turns, "segments": [token_buffer.build_segment()]}
        trajectories.append(Trajectory(index=index, status="ok", stop_reason="done", reward=index % 2, **fields))
    return Group(task_id="task", status="ok", trajectories=trajectories)


@contextlib.asynccontextmanager
async def open_store(url):
    """Yield the store at `url`, registered as a replica."""
    with contextlib.closing(Store(url)) as store:
        await store.write(replicas.register_replica, store.replica_id, "fingerprint", 3600, store.shared)
        yield store


async def submit_tasks(store, run, first_index, count):
    for start in range(first_index, first_index + count, 50_000):
        new_tasks = [
            tasks.NewTask(str(n), b"d" * 16, 1, b"{}") for n in range(start, min(start + 50_000, first_index + count))
        ]
        await store.write(tasks.submit_tasks, run, new_tasks, UNLIMITED, UNLIMITED)


async def claim_tasks(store, count):
    return await store.write(claims.claim_tasks, store.replica_id, claims.ClaimLimits(count), UNLIMITED)


async def publish_groups(store, shape, seconds):
    """Claim and finish 16 tasks at a time for `seconds`, with groups of the size `SHAPES[shape]`."""
    group = make_group(*SHAPES[shape])
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline and (task_claims := await claim_tasks(store, 16)):
        await store.write(
            tasks.finish_tasks, [tasks.EncodedResult(task_claim, encode_group(group), 0) for task_claim in task_claims]
        )


def run_writer_process(url, shape, seconds, ready):
    async def write_groups():
        async with open_store(url) as store:
            ready.wait()
            await publish_groups(store, shape, seconds)

    asyncio.run(write_groups())


async def measure_throughput(url, shape, writer_count, seconds):
    """Return the table cells for one run whose groups a reader reads and acknowledges as they are published.

    `writer_count` processes publish the groups. If it is 0, this process does.
    """
    async with open_store(url) as store:
        await submit_tasks(store, shape, 0, 50_000 if shape == "tiny" else 10_000)
        context = multiprocessing.get_context("spawn")
        ready = context.Barrier(writer_count + 1)
        writer_processes = [
            context.Process(target=run_writer_process, args=(url, shape, seconds, ready)) for _ in range(writer_count)
        ]
        for process in writer_processes:
            process.start()
        ready.wait()
        local_writer = asyncio.create_task(asyncio.sleep(0) if writer_count else publish_groups(store, shape, seconds))
        start_time = time.perf_counter()
        cursor = 0
        size = 0
        while True:
            is_writing = not local_writer.done() or any(process.is_alive() for process in writer_processes)
            page = await store.read(groups.read_page, shape, cursor, 256, None)
            if page.groups:
                cursor = page.cursor
                size += sum(map(len, page.groups))
                last_read_time = time.perf_counter()
                await store.write(groups.ack_groups, shape, cursor, None, None, UNLIMITED)
            elif is_writing:
                await asyncio.sleep(0.01)
            else:
                break
        await store.write(runs.delete_run, shape)
        await purge_deleted_runs(store)
    duration_s = last_read_time - start_time
    return f"{size / cursor / 1000:,.0f} kB | {cursor / duration_s:,.0f} | {size / 1e6 / duration_s:,.0f}"


async def measure_latencies(store, cursor):
    """Return the median milliseconds to claim 8 tasks, read 8 groups before `cursor`, and look up a task."""

    async def measure_median_ms(call):
        durations = []
        for _ in range(41):
            start_time = time.perf_counter()
            assert await call()
            durations.append(time.perf_counter() - start_time)
        return f"{1000 * statistics.median(durations):.2f}"

    async def read_groups():
        return (await store.read(groups.read_page, "big", cursor - 8, 8, None)).groups

    claim_ms = await measure_median_ms(lambda: claim_tasks(store, 8))
    await store.write(claims.release_claims, store.replica_id)
    return " | ".join(
        [
            claim_ms,
            await measure_median_ms(read_groups),
            await measure_median_ms(lambda: store.read(groups.read_task, "big", "7")),
        ]
    )


async def measure_scaling(url, sizes):
    """Yield the latencies for each task count in `sizes`, with half of the tasks finished and half queued."""
    async with open_store(url) as store:
        stored_count = 0
        finished_count = 0
        for size in sizes:
            await submit_tasks(store, "big", stored_count, size - stored_count)
            for start in range(finished_count, size // 2, 50_000):
                await store.write(
                    tasks.cancel_tasks, "big", list(map(str, range(start, min(start + 50_000, size // 2))))
                )
            stored_count = size
            finished_count = size // 2
            yield f"{size:,} | {await measure_latencies(store, finished_count)}"


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5, help="the duration of each throughput measurement")
    parser.add_argument("--sizes", type=int, nargs="*", default=[1000, 1_000_000], help="task counts for the latencies")
    parser.add_argument(
        "--shapes", nargs="*", choices=SHAPES, default=list(SHAPES), help="group sizes for the throughput"
    )
    options = parser.parse_args()
    with PostgresServer() as server, tempfile.TemporaryDirectory() as directory:
        stores = {"SQLite": lambda name: f"sqlite:///{directory}/{name}", "PostgreSQL": lambda _: server.new_database()}
        print("| Store | Group | Groups per second | MB per second |\n|---|---|---|---|")
        for name, create_url in stores.items():
            for shape in options.shapes:
                row = await measure_throughput(create_url(shape), shape, 0 if name == "SQLite" else 2, options.seconds)
                print(f"| {name} | {row} |", flush=True)
        print("\n| Store | Tasks | Claim 8, ms | Read 8, ms | One task, ms |\n|---|---|---|---|---|")
        for name, create_url in stores.items():
            async for row in measure_scaling(create_url("big"), options.sizes):
                print(f"| {name} | {row} |", flush=True)


if __name__ == "__main__":
    asyncio.run(main())

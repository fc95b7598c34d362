"""The interface measurements. Each prints a Markdown table."""

import asyncio
import json
import statistics
import subprocess
import sys
import time

import httpx
import numpy as np

from rollout_client import AsyncClient, pack, pad, write_groups
from tests.support.postgres import PostgresServer

from .engine import GREEDY_DELAY_S
from .harness import make_task, print_header, print_row

TURN_COUNTS = (2, 12, 128)


def measure_turn_cost(harness):
    """Print the service's CPU time per turn. A tool result has about 800 tokens, so 128 turns have about 128,000."""

    def print_costs(name, **fields):
        cells = []
        for count in TURN_COUNTS:
            tasks = [make_task(index, count, **fields) for index in range(harness.scale_count(256 // count))]
            with harness.create_client() as client, harness.measure_time() as elapsed:
                groups = client.rollout(tasks)
            assert {len(trajectory.turns) for group in groups for trajectory in group.trajectories} == {count}
            cells.append(1000 * elapsed.cpu / (4 * len(tasks) * count))
        print_row(name, *cells)

    print_header("CPU ms per turn", *(f"{count} turns" for count in TURN_COUNTS))
    with harness.start_service():
        for kind in ("code", "json", "chinese"):
            print_costs(f"Async tool, {kind}", kind=kind)
        for env in ("sync", "isolated", "mcp"):
            print_costs(f"{env} tool", env=env)
        print_costs("`rerender`", context="rerender")
        print_costs("Condensing", condense={"min_tokens": 256})
    with PostgresServer() as server, harness.start_service(store=server.new_database()):
        print_costs("PostgreSQL")


def measure_submission(harness):
    """Print the time to submit large batches of tasks to each store."""
    task_counts = [harness.scale_count(count) for count in (5000, 50_000)]
    print_header("Seconds to submit", *(f"{count:,} tasks" for count in task_counts))
    with PostgresServer() as server:
        for name, settings in (("SQLite", {}), ("PostgreSQL", {"store": server.new_database()})):
            with harness.start_service(engine="later", **settings):
                cells = []
                for count in task_counts:
                    with harness.create_client() as client, harness.measure_time() as elapsed:
                        client.submit(make_task(index, 2) for index in range(count))
                    cells.append(elapsed.wall)
                print_row(name, *cells)


def measure_read_throughput(harness):
    """Print the throughput of each read interface on the same stored groups. Commands include their startup time."""

    def read_pages(client, accept):
        cursor = 0
        last_cursor = client.info().cursor
        while cursor < last_cursor:
            response = http.get(f"/v1/runs/{client.run}/groups", params={"after": cursor}, headers={"accept": accept})
            tail = response.content[-200:]  # Only the service is timed here, so the groups are not decoded.
            cursor = int(tail.partition(b'"cursor":')[2].partition(b",")[0])

    def read_events(client):
        with http.stream("GET", f"/v1/runs/{client.run}/stream?after=0") as response:
            assert sum(map(len, response.iter_raw()))

    async def read_with_async_client(client):
        async with AsyncClient(url, client.run) as async_client:
            return [group async for group in async_client.stream(after=0)]

    readers = {
        "`Client` (msgpack)": lambda client, _: list(client.stream(after=0)),
        "`AsyncClient`": lambda client, _: asyncio.run(read_with_async_client(client)),
        "JSON pages": lambda client, _: read_pages(client, "application/json"),
        "SSE": lambda client, _: read_events(client),
        "`pad`": lambda _, groups: [pad(groups[start : start + 8]) for start in range(0, len(groups), 8)],
        "`pack`": lambda _, groups: pack(groups, 2**17 + 2**15),
        "`rollout check`": lambda client, _: run_command("check", f"{client.run}.jsonl", cwd=harness.directory),
        "`rollout export`": lambda client, _: run_export(harness, client),
        "`rollout export --tokens`": lambda client, _: run_export(harness, client, "--tokens"),
    }
    with harness.start_service() as url, httpx.Client(base_url=url, timeout=300) as http:
        datasets = []
        for count, turn_count in ((1000, 2), (8, 128)):
            client = harness.create_client()
            client.submit([make_task(index, turn_count, "json") for index in range(harness.scale_count(count))])
            client.close_run()
            groups = list(client.stream())
            write_groups(harness.directory / f"{client.run}.jsonl", groups)
            datasets.append((client, groups, sum(len(t.segments[0].token_ids) for g in groups for t in g.trajectories)))
        print_header(
            "Million tokens per second", *(f"{len(g):,} groups, {n / 1e6:.1f}M tokens" for _, g, n in datasets)
        )
        for name, reader in readers.items():
            print_row(
                name, *(tokens / 1e6 / measure_seconds(reader, client, groups) for client, groups, tokens in datasets)
            )


def measure_latency(harness):
    """Print the time from submitting a one-turn task to receiving its group, an upper bound on delivery latency."""
    print_header("Submission to group", "Median ms", "99th percentile")
    with PostgresServer() as server:
        for name, settings in (("SQLite", {}), ("PostgreSQL", {"store": server.new_database()})):
            with harness.start_service(**settings), harness.create_client() as client:

                def run_round_trip(cursor, client=client):
                    client.submit([make_task(cursor, 1, n=1)])
                    assert client.pull(after=cursor, wait_s=30).groups

                latencies_ms = [
                    1000 * measure_seconds(run_round_trip, cursor) for cursor in range(harness.scale_count(200))
                ]
                print_row(name, statistics.median(latencies_ms), float(np.percentile(latencies_ms, 99)))


def measure_high_concurrency(harness):
    """Print the /healthz latency during 10,000 concurrent episodes of three turns, each of `GREEDY_DELAY_S`."""
    with (
        harness.start_service(max_episodes=10_000) as url,
        harness.create_client() as client,
        httpx.Client(base_url=url) as http,
    ):
        client.submit([make_task(index, 3, sampling={"temperature": 0}) for index in range(harness.scale_count(2500))])
        start_time = time.perf_counter()
        latencies_ms = []
        peak_inflight_count = 0
        while client.info().pending:
            peak_inflight_count = max(peak_inflight_count, client.policy().in_flight)
            round_start_time = time.perf_counter()
            for scheduled_time in round_start_time + 0.02 * np.arange(
                100
            ):  # Latency is measured from the scheduled time.
                time.sleep(max(0, scheduled_time - time.perf_counter()))
                http.get("/healthz").raise_for_status()
                latencies_ms.append(1000 * (time.perf_counter() - scheduled_time))
        print_header(
            "Peak in flight", f"Seconds for 3 x {GREEDY_DELAY_S} s", "/healthz median ms", "99th percentile", "Maximum"
        )
        print_row(
            peak_inflight_count,
            time.perf_counter() - start_time,
            *map(float, np.percentile(latencies_ms, [50, 99, 100])),
        )


def measure_commands(harness):
    """Print the duration of `rollout --help` and `rollout run`."""
    print_header("Command", "Seconds")
    print_row("`rollout --help`", statistics.median(measure_seconds(run_command, "--help") for _ in range(5)))
    with harness.start_service() as url:
        for count in map(harness.scale_count, (200, 2000)):
            path = harness.directory / f"{count}.jsonl"
            path.write_text("\n".join(json.dumps(make_task(n, 2)) for n in range(count)))
            print_row(
                f"`rollout run --url`, {count} tasks",
                measure_seconds(run_command, "run", path, "--url", url, "--out", f"{path}.out"),
            )


def run_export(harness, client, *options):
    arguments = ["--stop-reason", "max_turns", "--out", "sft.jsonl", *options]
    run_command("export", f"{client.run}.jsonl", *arguments, cwd=harness.directory)


def run_command(*arguments, cwd=None):
    subprocess.run([sys.executable, "-m", "rollout_service", *arguments], cwd=cwd, check=True, capture_output=True)


def measure_seconds(call, *arguments):
    start_time = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start_time

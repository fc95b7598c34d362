"""Compares the service's CPU time per turn, including HTTP and the store, with other frameworks' rollout loops."""

import argparse
import json
import os
import platform
import socket
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from rollout_client import Client
from tests.support.saved_tokenizer import save_tokenizer

from . import workload
from .processes import get_cpu_seconds, get_peak_memory_mb, start_module


def run_batch(client, first_index, episode_count, turn_count):
    """Run and verify `episode_count` episodes of `turn_count` turns. Return the mean token count per episode."""
    task_count = episode_count // workload.GROUP_SIZE
    client.submit([workload.make_task(first_index + index) for index in range(task_count)])
    token_count = 0
    for _, group in zip(range(task_count), client.stream(), strict=False):
        for trajectory in group.trajectories:
            (segment,) = trajectory.segments
            assert (trajectory.stop_reason, len(trajectory.turns)) == ("answered", turn_count), trajectory.error
            assert segment.loss_mask.sum() == workload.SAMPLED_TOKEN_COUNT * turn_count
            assert not any(call.error or call.trimmed_chars for turn in trajectory.turns for call in turn.tool_calls)
            token_count += len(segment.token_ids)
        client.ack(group.seq)
    return token_count // episode_count


def measure_service(directory, turn_count, episode_count, repeat_count):
    """Yield the CPU time and memory of all of the service's processes for each of `repeat_count` batches."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with start_module("benchmarks.engine", directory, turn_count, episode_count) as engine:
        options = ["--model", directory, "--engine", engine.stdout.readline().strip(), "--port", port]
        options += [
            "--env",
            "search=benchmarks.workload:ManualSearchEnvironment",
            "--store",
            f"sqlite:///{directory}/{turn_count}.db",
        ]
        command = "rollout_service", "serve", *options  # All other settings keep their defaults.
        with start_module(*command) as service, Client(f"http://127.0.0.1:{port}") as client:
            run_batch(client, 0, episode_count, turn_count)  # Warm-up.
            for repeat in range(1, repeat_count + 1):
                start_cpu_s = get_cpu_seconds(service.pid)
                start_time = time.perf_counter()
                token_count = run_batch(client, repeat * episode_count, episode_count, turn_count)
                yield {
                    "cpu_ms_per_turn": 1000
                    * (get_cpu_seconds(service.pid) - start_cpu_s)
                    / (episode_count * turn_count),
                    "turns_per_s": episode_count * turn_count / (time.perf_counter() - start_time),
                    "peak_rss_mb": get_peak_memory_mb(service.pid),
                    "tokens_per_episode": token_count,
                }


def measure_peer(runner, peer, turn_count, episode_count, repeat_count):
    """Run the same workload on the framework `peer` with the program `runner`, and return its results."""
    options = ["--turns", str(turn_count), "--conc", str(episode_count), "--reps", str(repeat_count)]
    output = subprocess.run([runner, peer, *options], stdout=subprocess.PIPE, text=True, check=True).stdout
    return [json.loads(line) for line in output.splitlines()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, nargs="+", default=[8], help="turns per episode")
    parser.add_argument("--episodes", type=int, default=512, help="concurrent episodes, a multiple of 8")
    parser.add_argument("--repeats", type=int, default=5, help="measured batches")
    parser.add_argument("--peers", nargs="*", default=["skyrl", "floor"], help="skyrl, trl, verl or floor")
    parser.add_argument(
        "--peer-runner", type=Path, default=Path("../shared/peers/run"), help="the program that measures a peer"
    )
    options = parser.parse_args()
    peers = options.peers if options.peer_runner.exists() else []
    if options.peers != peers:
        print(f"Skipping the peers: --peer-runner {options.peer_runner} does not exist.")
    print(f"{os.cpu_count()} cores, {platform.machine()}, load {os.getloadavg()[0]:.1f}; medians of {options.repeats}")
    print(
        "| Loop | Turns | CPU ms per turn | Service / this | Peak MB | Tokens per episode |\n|---|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as directory:
        save_tokenizer(directory)
        for turn_count in options.turns:
            size = (turn_count, options.episodes, options.repeats)
            rows = {"rollout-service": list(measure_service(directory, *size))}
            rows |= {peer: measure_peer(options.peer_runner, peer, *size) for peer in peers}
            cpu = {name: statistics.median(run["cpu_ms_per_turn"] for run in runs) for name, runs in rows.items()}
            for name, runs in rows.items():
                cells = [name, turn_count, f"{cpu[name]:.2f}", f"{cpu['rollout-service'] / cpu[name]:.2f}"]
                cells += [runs[-1]["peak_rss_mb"], runs[-1]["tokens_per_episode"]]
                print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()

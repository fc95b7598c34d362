"""Runs episodes under injected faults, and verifies that each accepted task produces exactly one exact group."""

import argparse
import shutil
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.support.chaos.faults import inject_faults
from tests.support.chaos.harness import ChaosHarness
from tests.support.chaos.workload import GROUP_SIZE


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=20_000, help="the minimum number of episodes to run")
    parser.add_argument("--seed", type=int, default=0, help="the seed for the faults' order, targets and durations")
    options = parser.parse_args()
    directory = Path(tempfile.mkdtemp(prefix="chaos-"))
    injection_counts = Counter()
    affected_counts = Counter()
    print(f"The logs and groups are in {directory}, and are retained if a check fails.", flush=True)
    with ChaosHarness(directory, lease_s=4, drain_s=1, episodes_per_replica=64).start() as harness:
        start_time = time.monotonic()
        for name, affected_count in inject_faults(harness, options.episodes, options.seed, max_pause_s=2):
            injection_counts[name] += 1
            affected_counts[name] += affected_count
            episode_count = harness.read_checkpoint()["cursor"] * GROUP_SIZE
            print(f"{time.monotonic() - start_time:4.0f} s {episode_count:6} episodes: {name}", flush=True)
        statistics = harness.finish_and_verify() | {"seconds": round(time.monotonic() - start_time)}
    print("\n| Fault | Injections | Affected tasks, requests or groups |\n|---|---|---|")
    for name in sorted(injection_counts):
        print(f"| {name} | {injection_counts[name]} | {affected_counts[name]} |")
    print("\nAll checks passed:", ", ".join(f"{count} {name}" for name, count in statistics.items()))
    shutil.rmtree(directory)


if __name__ == "__main__":
    main()

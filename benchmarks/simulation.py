"""Compares the scheduler with fixed limits and TRL's limit on a model of vLLM, in episodes per minute."""

import argparse

from tests.support.scheduling_workloads import WORKLOADS, make_scripts
from tests.support.simulation import BLOCK_COUNT, Simulation

UNLIMITED = 10**6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", type=int, default=64, help="the number of simulated engines")
    parser.add_argument(
        "--episodes", type=int, default=20_000, help="episodes per workload; 0 uses the counts of benchmarks.scheduling"
    )
    parser.add_argument(
        "--limits", type=int, nargs="+", default=[6, 8, 10, 12, 16, 20, 24, 32], help="fixed episode limits per engine"
    )
    options = parser.parse_args()
    print("| Workload | Default | Unlimited | TRL's limit | Best fixed limit | Delayed with a 100x cache |")
    print("|---|---|---|---|---|---|")
    for workload in WORKLOADS:
        scripts = make_scripts(workload, options.episodes)
        baselines = [None, UNLIMITED, "adaptive"]
        rates = {
            limit: 60 * len(scripts) / Simulation(scripts, options.engines, limit).run().now
            for limit in baselines + options.limits
        }
        best_limit = max(options.limits, key=rates.get)
        delayed_count = Simulation(scripts, options.engines, block_count=100 * BLOCK_COUNT).run().delayed_count
        cells = [workload, *(f"{rates[limit]:.1f}" for limit in baselines)]
        cells += [f"{rates[best_limit]:.1f} ({best_limit})", str(delayed_count)]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

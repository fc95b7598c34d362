"""Measures each input and output interface of the service."""

import argparse
import tempfile
from pathlib import Path

from tests.support.saved_tokenizer import save_tokenizer

from . import measurements
from .embedded import measure_embedded_engine
from .harness import start_harness

MEASUREMENTS = {
    "turns": measurements.measure_turn_cost,
    "submission": measurements.measure_submission,
    "reading": measurements.measure_read_throughput,
    "latency": measurements.measure_latency,
    "concurrency": measurements.measure_high_concurrency,
    "commands": measurements.measure_commands,
    "embedded": measure_embedded_engine,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MEASUREMENTS, default=list(MEASUREMENTS), help="what to measure")
    parser.add_argument("--scale", type=float, default=1, help="the factor by which task counts are multiplied")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        save_tokenizer(directory)
        with start_harness(Path(directory), options.scale) as harness:
            for name in options.only:
                MEASUREMENTS[name](harness)


if __name__ == "__main__":
    main()

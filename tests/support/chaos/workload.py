"""Episodes that sum numbers with one tool call each, and record which process ran them."""

import os
import random
from pathlib import Path

RUN_NAME = "chaos"
GROUP_SIZE = 4
JOURNAL_PATH = Path("journal")
ENGINE_CRASH_PROMPT = "Crash the engine."


def get_rejection_log_path(port):
    """Return the file whose existence makes the engine at `port` answer 503. It gets one line per rejection."""
    return Path(f"rejections-{port}")


def make_task(index):
    """Return the task with the id `index`, which sums two to five numbers."""
    rng = random.Random(index)
    numbers = [rng.randint(1, 999) for _ in range(rng.randint(2, 5))]
    args = {"task": str(index), "total": sum(numbers)}
    return {"id": str(index), "prompt": f"Add up {numbers}.", "env": "sum", "args": args, "n": GROUP_SIZE}


class RunningSumEnvironment:
    """Gives the reward 1 only if no tool call was lost or repeated."""

    async def reset(self, task: str, total: int) -> None:
        self._task = task
        self._total = total
        self._sum = 0
        self._write_journal_entry(+1)

    async def add(self, number: int) -> str:
        """Add a number, and see the sum so far."""
        self._sum += number
        return str(self._sum)

    async def get_reward(self) -> float:
        return float(self._sum == self._total)

    async def close(self) -> None:
        self._write_journal_entry(-1)

    def _write_journal_entry(self, change):
        with JOURNAL_PATH.open("a") as journal:
            journal.write(f"{os.getpid()} {self._task} {change}\n")

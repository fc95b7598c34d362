"""Environments with injectable faults. They are in a module because isolated environments must be importable."""

import asyncio
import os
import random
import signal
import subprocess
import time
import uuid
from pathlib import Path

import numpy as np

from rollout_service.envs import EnvironmentFailure

MODULE_RNG = np.random.default_rng()


class FaultyEnvironment:
    """Its tool acts as the arg `behavior` selects. Each reset and close is appended to the file `event_log`."""

    _class_rng = random.Random()

    def reset(self, behavior, event_log):
        self.behavior = behavior
        self._event_log = Path(event_log)
        self._instance_id = uuid.uuid4().hex
        self.call_count = 0
        self._log_event("reset")

    def work(self):
        self.call_count += 1
        match self.behavior:
            case "sleep":
                time.sleep(0.3)
            case "raise":
                raise ValueError("no")
            case "fail":
                raise EnvironmentFailure("the backend is unavailable")
            case "huge":
                return "much text " * 5_000_000
            case "bytes":
                return b"\xff\x00"
            case "none":
                return None
            case "hang":
                return asyncio.sleep(3600)
            case "spin" if self.call_count == 1:
                while True:
                    pass
            case "spin with signals blocked":
                signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
                while True:
                    pass
            case "exit":
                os._exit(1)
            case "spawn":
                return subprocess.Popen(["sleep", "600"]).pid
            case "random":
                return f"{random.random()} {MODULE_RNG.random()} {self._class_rng.random()}"
            case "spawn and hang":
                self._log_event(str(subprocess.Popen(["sleep", "60"]).pid))
                time.sleep(60)
            case "unpicklable":
                return (number for number in ())
        return f"call {self.call_count}"

    def get_reward(self):
        if self.behavior == "alarm":
            signal.signal(signal.SIGALRM, signal.default_int_handler)  # Raises off the main thread.
        return 1

    def close(self):
        self._log_event("close")
        if self.behavior == "bad close":
            raise OSError("cannot close")

    def _log_event(self, event):
        with self._event_log.open("a") as file:
            file.write(f"{event} {self.behavior.replace(' ', '-')} {self._instance_id}\n")


class UnpicklableState:
    """Has a property, and an attribute that cannot be pickled."""

    def reset(self):
        self.numbers = (number for number in ())

    @property
    def score(self):
        return 3


def read_attribute_reward(environments, attribute, **_):
    """Return the value of the attribute that the arg `attribute` names, or 0."""
    return [getattr(environment, name, 0) for environment, name in zip(environments, attribute, strict=True)]


def call_count_reward(environments, **_):
    """Return each instance's number of tool calls. This raises unless it runs on the main thread."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    return [environment.call_count for environment in environments]


def infinite_loop_reward(**_):
    while True:
        pass


class UncancellableReset:
    """Its `reset` can ignore cancellation forever."""

    async def reset(self, deaf=False):
        while deaf:
            try:  # noqa: SIM105
                await asyncio.sleep(3600)
            except asyncio.CancelledError:
                pass

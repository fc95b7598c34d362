"""Finds the request that crashes engines, with few crashes, since a real engine takes minutes to restart.

One crash usually has another cause, so nothing changes after it. A turn that was in flight during two is a suspect: its
prompt is sent alone, for one token, which is quick and exposes a crash in the prefill. If it is in flight during more
crashes, it is sampled with few other suspects, and then alone. A crash while it runs alone fails its task.
"""

import weakref
from collections import deque
from dataclasses import dataclass
from enum import Enum, auto

from rollout_client.invariants import compute_prompt_digest
from rollout_client.types import TokenIdArray

from ..errors import EpisodeError
from .scheduler import ScheduledEpisode, ScheduledGroup

_PROBE_CRASH_COUNT = 2
_MAX_POISON_PROMPTS = 256


class Isolation(Enum):
    """How a request is kept apart from others."""

    NONE = auto()
    PROBE = auto()
    """Alone on its engine, for one token."""
    SMALL_BATCH = auto()
    """With a limited number of other suspects."""
    ALONE = auto()


@dataclass
class _CrashHistory:
    """The crashes during one turn."""

    crash_count: int = 0
    has_passed_probe: bool = False


class CrashTracker:
    """Counts the crashes during each episode's current turn, and remembers the tasks and prompts that caused one."""

    def __init__(self) -> None:
        self._histories: weakref.WeakKeyDictionary[ScheduledEpisode, _CrashHistory] = weakref.WeakKeyDictionary()
        self._poison_groups: weakref.WeakKeyDictionary[ScheduledGroup, str] = weakref.WeakKeyDictionary()
        self._poison_prompts: deque[tuple[int, int]] = deque(maxlen=_MAX_POISON_PROMPTS)

    def get_isolation(self, episode: ScheduledEpisode) -> Isolation:
        history = self._histories.get(episode)
        if history is None or history.crash_count < _PROBE_CRASH_COUNT:
            return Isolation.NONE
        if history.crash_count == _PROBE_CRASH_COUNT:
            return Isolation.NONE if history.has_passed_probe else Isolation.PROBE
        return Isolation.SMALL_BATCH if history.crash_count == _PROBE_CRASH_COUNT + 1 else Isolation.ALONE

    def check_request(self, episode: ScheduledEpisode, prompt: TokenIdArray) -> None:
        """Raise EpisodeError if the task of `episode`, or another with the same `prompt`, has crashed an engine."""
        if self._poison_prompts:
            if episode.group in self._poison_groups:
                raise EpisodeError("engine_crash", self._poison_groups[episode.group])
            if (len(prompt), compute_prompt_digest(prompt)) in self._poison_prompts:
                raise EpisodeError("engine_crash", "the same prompt has crashed an engine in another task")

    def record_success(self, episode: ScheduledEpisode, isolation: Isolation, has_stopped: bool) -> None:
        """Record a response. `has_stopped` is False if the turn continues with another request."""
        if isolation is Isolation.PROBE and not has_stopped:
            self._histories[episode].has_passed_probe = True
        elif self._histories:
            self._histories.pop(episode, None)

    def record_crash(self, episode: ScheduledEpisode, prompt: TokenIdArray, isolation: Isolation, engine: str) -> None:
        """Record that `engine` went down with the request in flight. Raise EpisodeError if the request was alone."""
        history = self._histories.setdefault(episode, _CrashHistory())
        history.crash_count += 1
        if isolation in (Isolation.PROBE, Isolation.ALONE):
            message = (
                f"{engine} crashed while it ran only a request of this task, with a prompt of {len(prompt)} tokens; "
                f"engines had crashed {history.crash_count - 1} times before during the same turn"
            )
            self._poison_groups[episode.group] = message
            self._poison_prompts.append((len(prompt), compute_prompt_digest(prompt)))
            raise EpisodeError("engine_crash", message)

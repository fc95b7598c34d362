"""Keeps the service's engines and policy version in sync with the trainer's, and logs why sampling has stopped."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from ..types import PolicyInfo
from ._engines import EngineAdminClient, EngineState, is_same_server
from .source import AdapterError, Source

logger = logging.getLogger("rollout_client")

SYNC_INTERVAL_S = 0.5
PERSISTENT_PROBLEM_POLL_COUNT = 4
"""A problem is logged once this many consecutive polls show it, because each weight update causes a brief one."""
_PROBLEM_REPEAT_POLL_COUNT = 120


class TrainerState(NamedTuple):
    """The weights that the trainer has sent to its engines.

    Attributes:
        version: The policy version of the weights.
        lora_name: The name of the LoRA adapter to sample from, or None for the base model.
        engine_urls: If the trainer starts its engines, the URLs of those that have received the weights. They replace
            the service's other engines, whose weights the trainer does not update.
        server_url: If the user starts the engine, its URL. It must be the service's only engine.
    """

    version: int
    lora_name: str | None = None
    engine_urls: Sequence[str] = ()
    server_url: str | None = None


GetTrainerState = Callable[[], Awaitable[TrainerState]]


class PolicySynchronizer:
    """Reads the trainer's state with `get_trainer_state`, and announces it to the service through `client`.

    `get_trainer_state` is None if the service loads the weights itself, so that there is nothing to announce.
    """

    def __init__(self, source: Source, client: EngineAdminClient, get_trainer_state: GetTrainerState | None) -> None:
        self._source = source
        self._client = client
        self._get_trainer_state = get_trainer_state
        self._lock = asyncio.Lock()
        self._last_sync_start_ns = -1
        self._applied_version: int | None = None
        self._known_urls: set[str] = set()
        """The engines that the trainer has listed so far. Any other one is new, and has the current weights."""
        self._verified_urls: set[str] = set()
        self._unconfirmed_urls: set[str] = set()
        """The engines that have received the applied version, but that the service no longer knows to hold it."""
        self._problem_poll_counts: dict[str, int] = {}

    async def synchronize(self) -> None:
        """Apply to the service a trainer state that was read after this call began.

        Concurrent callers that wait for the lock share one synchronization.
        """
        call_time_ns = time.monotonic_ns()
        async with self._lock:
            if self._get_trainer_state is None or self._last_sync_start_ns > call_time_ns:
                return
            start_ns = time.monotonic_ns()
            await self._apply_state(await self._get_trainer_state())
            self._last_sync_start_ns = start_ns

    async def run_sync_loop(self) -> None:
        """Synchronize and log problems every `SYNC_INTERVAL_S`, until cancelled.

        It must run while episodes do: the weights can change mid-episode, and a service that restarts loses the
        engines that were added to it.
        """
        while True:
            await asyncio.sleep(SYNC_INTERVAL_S)
            problems = []
            try:
                problems = _describe_problems(await self._client.policy(), await self._client.list_engines())
                await self.synchronize()
            except Exception as error:  # Engines may restart. A persistent error is raised before the next submission.
                problems.append(f"could not send the trainer's engines and policy version to the service: {error!r}")
            self._log_persistent_problems(problems)

    async def _apply_state(self, state: TrainerState) -> None:
        engines = await self._client.list_engines()
        policy = await self._client.policy()
        service_urls = {engine.url for engine in engines}
        if state.server_url:
            await self._verify_server(state.server_url, service_urls)
        needs_announcement = self._needs_announcement(state, policy, engines)
        if state.engine_urls:
            await self._replace_engines(service_urls, set(state.engine_urls))
        if needs_announcement:
            await self._client.resume(state.version, model=state.lora_name or "")
            self._unconfirmed_urls = set()
        if needs_announcement or policy.version == state.version:
            self._applied_version = state.version
            self._known_urls |= set(state.engine_urls)

    def _needs_announcement(self, state: TrainerState, policy: PolicyInfo, engines: list[EngineState]) -> bool:
        """Return whether to call `resume`, which declares that every engine that is up holds the weights of `state`."""
        if self._applied_version is None:  # Only this first announcement may lower the service's version.
            return True
        if state.version != self._applied_version:
            # If the service is not behind, another trainer process has already read this state or a later one.
            return policy.version < state.version
        is_service_behind = policy.version < state.version or (
            policy.version == state.version and policy.model != state.lora_name
        )
        holder_urls = {engine.url for engine in engines if engine.weight_versions.get(policy.name) == state.version}
        current_urls = set(state.engine_urls) or {engine.url for engine in engines}
        new_urls = set(state.engine_urls) - self._known_urls
        if not is_service_behind:  # Otherwise it has a new store, which knows nothing about the engines.
            self._unconfirmed_urls = current_urls - new_urls - holder_urls
        if self._unconfirmed_urls & current_urls:  # One may have restarted, so it must wait for the next update.
            return False
        return is_service_behind or (policy.version == state.version and bool(new_urls - holder_urls))

    async def _verify_server(self, server_url: str, service_urls: set[str]) -> None:
        """Raise `AdapterError` unless the service samples from `server_url`, and from no other engine."""
        for url in service_urls - self._verified_urls:
            if await asyncio.to_thread(is_same_server, server_url, url, self._source.url):
                self._verified_urls.add(url)
        other_urls = sorted(service_urls - self._verified_urls)
        if other_urls or not service_urls:
            raise AdapterError(
                f"the trainer sends its weights to {server_url}, but the service samples from "
                f"{', '.join(other_urls) or 'no engine'}; give the trainer and the service the same vLLM URL"
            )

    async def _replace_engines(self, service_urls: set[str], trainer_urls: set[str]) -> None:
        await asyncio.gather(*(self._client.add_engine(url) for url in trainer_urls - service_urls))
        for url in service_urls - trainer_urls:
            logger.warning("removing engine %s from the service, because the trainer does not update its weights", url)
            await self._client.remove_engine(url)

    def _log_persistent_problems(self, problems: list[str]) -> None:
        self._problem_poll_counts = {problem: self._problem_poll_counts.get(problem, 0) + 1 for problem in problems}
        for problem, poll_count in self._problem_poll_counts.items():
            if poll_count % _PROBLEM_REPEAT_POLL_COUNT == PERSISTENT_PROBLEM_POLL_COUNT:
                logger.warning("%s", problem)


def _describe_problems(policy: PolicyInfo, engines: list[EngineState]) -> list[str]:
    problems = [f"rollouts of policy {policy.name!r} are waiting: {policy.problem}"] if policy.problem else []
    for engine in engines:
        if engine.problem:
            problems.append(f"engine {engine.url} gets no work: {engine.problem}")
        elif "://" in engine.url and any(cache.block_tokens is None for cache in engine.caches):
            problems.append(
                f"engine {engine.url} does not report its KV cache size, so KV-aware scheduling is off; "
                "enable its statistics in /metrics"
            )
    return problems

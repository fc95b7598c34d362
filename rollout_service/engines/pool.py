"""Routes generations to engines, retries failed ones, and waits through outages and pauses."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Mapping, Sequence, Set
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from typing import Any

from rollout_client.backoff import compute_backoff_s

from ..errors import EpisodeError, SetupError
from ..policy.gate import PolicyGate
from ..runtime.deadline import Deadline
from ..runtime.throttle import EventLoopThrottle
from ..settings import Settings
from .crash_tracker import CrashTracker, Isolation
from .handle import EngineHandle, HeldWeights
from .protocol import (
    Engine,
    EngineBusyError,
    EngineError,
    EngineInfo,
    EngineRejectedError,
    EngineUnavailableError,
    GenerationRequest,
    WeightMismatchError,
)
from .scheduler import KVCacheState, ScheduledEpisode, Scheduler
from .status import EngineStatus, KVCacheStatus, PoolStatus
from .validation import ValidatedGeneration, split_by_version, validate_generation

log = logging.getLogger(__name__)
DEFAULT_EPISODE_LIMIT = 256
"""The episodes that are admitted to an engine that does not report its KV capacity."""
_SCHEDULING_INTERVAL_S = 0.25
_MAX_WEIGHT_MISMATCHES = 16
_MAX_CONCURRENT_SUSPECTS = 16


@dataclass(slots=True)
class _AttemptCounts:
    """The requests that were sent for one generation, and those that failed in each way that is limited."""

    request_count: int = 0
    failure_count: int = 0
    mismatch_count: int = 0


class EnginePool:
    """The engines that serve one model.

    With `is_shared`, other replicas use the same engines, so a new KV cache has no capacity until `cluster.capacity`
    assigns this replica its share.
    """

    health_check_interval_s = 2.0
    initial_backoff_s = 0.1

    def __init__(
        self,
        engines: Sequence[Engine],
        settings: Settings,
        scheduler: Scheduler,
        throttle: EventLoopThrottle,
        is_shared: bool = False,
    ) -> None:
        self.handles = [EngineHandle(engine, is_required=True) for engine in engines]
        self.info: EngineInfo | None = None
        """The properties of the first engine that connected. All others must be compatible with it."""
        self.available = asyncio.Event()
        """Set while at least one engine is usable."""
        self._settings = settings
        self._scheduler = scheduler
        self._throttle = throttle
        self._is_shared = is_shared
        self._engine_loops: dict[EngineHandle, list[asyncio.Task[None]]] = {}
        self._weight_loop: Callable[[EngineHandle], Coroutine[Any, Any, None]] | None = None
        self._policy_salts: Mapping[str, str] = {}
        self._admissions: dict[ScheduledEpisode, asyncio.Future[None]] = {}
        self._crash_tracker = CrashTracker()
        self._suspect_slots = asyncio.Semaphore(_MAX_CONCURRENT_SUSPECTS)
        self._hold_isolation_lock: Callable[[], AbstractAsyncContextManager[object]] = contextlib.nullcontext

    async def run(self) -> None:
        """Check the engines and admit waiting episodes. Raise SetupError if a configured engine is incompatible."""
        try:
            async with asyncio.TaskGroup() as self._task_group:
                for handle in self.handles:
                    self._start_engine_loops(handle)
                while True:
                    await asyncio.sleep(_SCHEDULING_INTERVAL_S)
                    self.route_policies(self._policy_salts)  # A circuit breaker's cooldown may have ended.
        except* SetupError as errors:
            raise errors.exceptions[0] from None

    async def generate(
        self, request: GenerationRequest, gate: PolicyGate, episode: ScheduledEpisode, deadline: Deadline
    ) -> ValidatedGeneration:
        """Sample `request` from the policy of `gate`, and return the validated tokens.

        `episode` keeps its KV blocks until `remove_episode`. Waits and failed requests do not count toward `deadline`.
        """
        attempts = _AttemptCounts()
        while True:
            isolation = self._crash_tracker.get_isolation(episode)
            cache = await self._wait_for_admission(episode, len(request.prompt), gate, deadline, isolation)
            if isolation is Isolation.NONE:
                generation = await self._send_request(request, gate, episode, deadline, isolation, attempts)
            else:
                generation = await self._send_in_isolation(request, gate, episode, deadline, isolation, attempts, cache)
            if generation:
                await self._throttle.wait()
                return generation
            with deadline.suspend():
                initial_s = self.initial_backoff_s
                await asyncio.sleep(compute_backoff_s(attempts.request_count, initial_s, 16 * initial_s))

    def remove_episode(self, episode: ScheduledEpisode) -> None:
        """Release the KV blocks of an `episode` that needs no more generations."""
        self._scheduler.remove_episode(episode, time.monotonic())
        self.admit_waiting_episodes()

    def admit_waiting_episodes(self) -> None:
        """Wake the episodes for which there is free capacity."""
        for episode in self._scheduler.schedule(time.monotonic()):
            admission = self._admissions.get(episode)
            if admission and not admission.done():
                admission.set_result(None)

    def set_weight_loop(self, loop: Callable[[EngineHandle], Coroutine[Any, Any, None]]) -> None:
        """Run `loop` for each engine, and route requests by the `held_weights` that it sets. Call this before `run`."""
        self._weight_loop = loop

    def set_isolation_lock(self, hold_lock: Callable[[], AbstractAsyncContextManager[object]]) -> None:
        """Hold this lock while a suspect runs alone, so that another replica's suspect cannot cause a crash."""
        self._hold_isolation_lock = hold_lock

    def route_policies(self, salts: Mapping[str, str]) -> bool:
        """Admit each policy only to the engines that hold its current epoch, which `salts` gives by policy name.

        An engine with an open circuit breaker gets only the policies that no other engine can take.

        Return whether any engine's policies have changed.
        """
        self._policy_salts = salts
        has_changed = False
        now = time.monotonic()
        held = {cache: self._get_policy_names(cache.engine) for cache in self._scheduler.caches if self._weight_loop}
        failing = {cache for cache in held if cache.engine.circuit_breaker.is_open(now)}
        held_elsewhere = {name for cache in held.keys() - failing for name in held[cache]}
        for cache, held_names in held.items():
            policy_names = held_names - held_elsewhere if cache in failing else held_names
            if policy_names != cache.policy_names:
                self._scheduler.set_policy_names(cache, policy_names)
                has_changed = True
        self.admit_waiting_episodes()
        return has_changed

    def can_serve(self, policy_name: str) -> bool:
        return any(handle.is_usable and policy_name in self._get_policy_names(handle) for handle in self.handles)

    def exclude_engines(self, names: Set[str]) -> None:
        """Remove the configured engines with these `names`. Call this before `run`."""
        for handle in [handle for handle in self.handles if handle.engine.name in names]:
            log.warning("%s was removed earlier; update its weights, then POST it to /v1/engines", handle.engine.name)
            self.handles.remove(handle)

    async def check_engine(self, engine: Engine) -> None:
        """Raise SetupError if `engine` is incompatible with the pool. An engine that is not up yet passes."""
        try:
            with contextlib.suppress(EngineError):
                self._check_compatibility(await engine.connect())
        finally:
            await engine.disconnect()

    def add_engine(self, engine: Engine) -> None:
        handle = EngineHandle(engine, is_required=False)
        self.handles.append(handle)
        self._start_engine_loops(handle)

    async def remove_engine(self, handle: EngineHandle, drain: bool) -> None:
        """Move the engine's episodes to other engines. With `drain`, its current generations finish first."""
        handle.start_draining()
        self._update_caches()
        await handle.wait_until_idle(None, abort=not drain)
        if handle in self._engine_loops:
            self.handles.remove(handle)
            for loop in self._engine_loops.pop(handle):
                loop.cancel()

    async def wait_until_idle(self, policy_name: str, abort: bool) -> None:
        """Return when no request of a paused policy is in flight. With `abort`, end them early."""
        await asyncio.gather(*(handle.wait_until_idle(policy_name, abort) for handle in self.handles))

    def drop_requests(self) -> None:
        """Cancel every request in flight. Each is sent again when the gate is open."""
        for handle in self.handles:
            handle.drop_requests()

    def get_status(self) -> PoolStatus:
        engines = [self._get_engine_status(handle) for handle in self.handles]
        return PoolStatus(engines, self._scheduler.waiting_count, self.info)

    async def _wait_for_admission(
        self, episode: ScheduledEpisode, token_count: int, gate: PolicyGate, deadline: Deadline, isolation: Isolation
    ) -> KVCacheState:
        """Wait for `gate` and the scheduler. The caller must send its request without awaiting anything else."""
        while True:
            if not gate.is_open:
                with deadline.suspend():
                    await gate.wait_until_open()
            if not self._scheduler.request_generation(episode, token_count, time.monotonic()):
                admission = asyncio.get_running_loop().create_future()
                self._admissions[episode] = admission
                self.admit_waiting_episodes()
                try:
                    if not admission.done():
                        with deadline.suspend():
                            await admission
                finally:
                    del self._admissions[episode]
            await self._throttle.wait()
            cache = episode.cache
            if cache and cache.engine.is_reserved and isolation is Isolation.NONE:
                with deadline.suspend():
                    await cache.engine.wait_until_unreserved()
            if cache and _is_still_admitted(episode, cache, gate):
                return cache
            self._scheduler.finish_generation(episode, token_count, time.monotonic())

    async def _send_in_isolation(
        self,
        request: GenerationRequest,
        gate: PolicyGate,
        episode: ScheduledEpisode,
        deadline: Deadline,
        isolation: Isolation,
        attempts: _AttemptCounts,
        cache: KVCacheState,
    ) -> ValidatedGeneration | None:
        """Send a request that was in flight during earlier crashes, apart from others."""
        handle: EngineHandle = cache.engine
        async with contextlib.AsyncExitStack() as stack:
            with deadline.suspend():
                if isolation is Isolation.SMALL_BATCH:
                    await stack.enter_async_context(self._suspect_slots)
                    await handle.wait_until_unreserved()
                else:
                    await stack.enter_async_context(handle.reserve())
                    await stack.enter_async_context(self._hold_isolation_lock())
                    await handle.has_stayed_healthy(handle.outage_count)  # The previous suspect may have crashed it.
            if not _is_still_admitted(episode, cache, gate):
                self._scheduler.finish_generation(episode, len(request.prompt), time.monotonic())
                return None
            if isolation is Isolation.PROBE:
                request = replace(request, max_tokens=1)
            return await self._send_request(request, gate, episode, deadline, isolation, attempts)

    async def _send_request(
        self,
        request: GenerationRequest,
        gate: PolicyGate,
        episode: ScheduledEpisode,
        deadline: Deadline,
        isolation: Isolation,
        attempts: _AttemptCounts,
    ) -> ValidatedGeneration | None:
        """Send `request` to the engine that `episode` is admitted to. Return None if it should be sent again."""
        assert episode.cache
        handle: EngineHandle = episode.cache.engine
        policy = gate.policy
        held_weights = handle.held_weights
        start_time = time.monotonic()
        suspended_before_s = deadline.suspended_s
        outage_count = handle.outage_count
        token_count = len(request.prompt)
        attempts.request_count += 1
        try:
            self._crash_tracker.check_request(episode, request.prompt)
            timeout_s = self._settings.generation_timeout_s
            output = await handle.generate(request, policy, episode.cache.rank, timeout_s, deadline)
            stop_kind = validate_generation(output, request)
            token_count += len(output.ids)
            spans = split_by_version(output, held_weights, policy, gate)
            if held_weights.process_start_time is not None:
                await handle.confirm_process(held_weights.process_start_time)
        except EngineRejectedError as rejection:
            raise EpisodeError("engine", f"{handle.engine.name} rejected the request: {rejection}") from None
        except EngineError as caught:
            error = caught
        else:
            handle.circuit_breaker.record_success()
            self._crash_tracker.record_success(episode, isolation, stop_kind is not None)
            return ValidatedGeneration(spans, stop_kind, policy, attempts.request_count, output)
        finally:
            self._scheduler.finish_generation(episode, token_count, time.monotonic())

        deadline.exclude_time(max(0, time.monotonic() - start_time - (deadline.suspended_s - suspended_before_s)))
        with deadline.suspend():
            if isinstance(error, WeightMismatchError):
                self._record_weight_mismatch(handle, held_weights, error, attempts)
            elif isinstance(error, EngineUnavailableError):
                self._record_failure(handle, error)
            elif isinstance(error, EngineBusyError) and handle.outage_count == outage_count:
                pass  # A pause has aborted or dropped the request.
            elif await handle.has_stayed_healthy(outage_count):  # Only this counts toward max_generation_tries.
                log.warning("%s: discarded a response: %s", handle.engine.name, error)
                self._record_failure(handle, error)
                attempts.failure_count += 1
                if attempts.failure_count >= self._settings.max_generation_tries:
                    raise EpisodeError("engine", f"{handle.engine.name} failed {attempts.failure_count} times: {error}")
                self._scheduler.migrate_group(episode, time.monotonic())
            elif not handle.is_draining:
                self._crash_tracker.record_crash(episode, request.prompt, isolation, handle.engine.name)
        return None

    def _record_failure(self, handle: EngineHandle, error: EngineError) -> None:
        if not handle.is_paused and handle.circuit_breaker.record_failure(str(error), time.monotonic()):
            log.warning("%s: %s. Other engines take its episodes", handle.engine.name, handle.circuit_breaker.problem)
        if handle.circuit_breaker.problem:
            self.route_policies(self._policy_salts)

    def _record_weight_mismatch(
        self, handle: EngineHandle, held_weights: HeldWeights, error: WeightMismatchError, attempts: _AttemptCounts
    ) -> None:
        if handle.held_weights is held_weights:
            log.warning("%s: discarded a response: %s", handle.engine.name, error)
            handle.invalidate_weights()
            self.route_policies(self._policy_salts)
        attempts.mismatch_count += 1
        if attempts.mismatch_count > 1:  # The check after the first found nothing wrong.
            self._record_failure(handle, error)
        if attempts.mismatch_count >= _MAX_WEIGHT_MISMATCHES:
            raise EpisodeError("engine", f"{handle.engine.name} failed {attempts.mismatch_count} times: {error}")

    def _get_policy_names(self, handle: EngineHandle) -> frozenset[str]:
        return frozenset(name for name, _ in handle.held_weights.salts.items() & self._policy_salts.items())

    def _start_engine_loops(self, handle: EngineHandle) -> None:
        loops = [handle.run_health_loop(self.health_check_interval_s, self._check_compatibility, self._update_caches)]
        if self._weight_loop:
            loops.append(self._weight_loop(handle))
        self._engine_loops[handle] = [self._task_group.create_task(loop) for loop in loops]

    def _check_compatibility(self, info: EngineInfo) -> None:
        self.info = self.info or info
        if info.context_length < self.info.context_length or info.logprob_modes != self.info.logprob_modes:
            raise SetupError(
                f"an engine has a context of {info.context_length} and {min(info.logprob_modes)} logprobs, "
                f"but the service began with {self.info.context_length} and {min(self.info.logprob_modes)}; "
                "start all engines with the same context length and logprob mode"
            )

    def _update_caches(self) -> None:
        """Give the scheduler exactly the KV caches of the usable engines."""
        usable = {handle for handle in self.handles if handle.is_usable}
        for cache in [cache for cache in self._scheduler.caches if cache.engine not in usable]:
            self._scheduler.remove_cache(cache, time.monotonic())
        for handle in usable - {cache.engine for cache in self._scheduler.caches}:
            for cache in self._create_caches(handle):
                if self._is_shared:
                    cache.set_capacity(0)
                self._scheduler.add_cache(cache)
        if usable:
            self.available.set()
        else:
            self.available.clear()
        self.route_policies(self._policy_salts)

    def _create_caches(self, handle: EngineHandle) -> list[KVCacheState]:
        reported = handle.info.caches if handle.info else ()
        episode_limit = self._settings.episodes_per_engine
        if reported and not episode_limit:
            return [KVCacheState(info.block_count, info.block_tokens, handle, info.rank) for info in reported]
        if not episode_limit:
            episode_limit = DEFAULT_EPISODE_LIMIT
            message = "%s reports no KV capacity, so it gets %d episodes; set episodes_per_engine for another limit"
            log.warning(message, handle.engine.name, episode_limit)
        ranks = [info.rank for info in reported] or [None]
        return [KVCacheState(episode_limit, None, handle, rank, is_hard_limit=True) for rank in ranks]

    def _get_engine_status(self, handle: EngineHandle) -> EngineStatus:
        caches = [
            KVCacheStatus(cache.rank, len(cache.episodes), cache.block_tokens, cache.used_blocks, cache.capacity)
            for cache in self._scheduler.caches
            if cache.engine is handle
        ]
        return EngineStatus(
            name=handle.engine.name,
            problem=handle.problem,
            has_connected=handle.info is not None,
            is_paused=handle.is_paused,
            is_draining=handle.is_draining,
            request_counts=Counter(request.policy_name for request in handle.inflight_requests),
            policy_names=self._get_policy_names(handle),
            weight_problem=handle.held_weights.problem,
            request_problem=handle.circuit_breaker.problem,
            caches=caches,
        )


def _is_still_admitted(episode: ScheduledEpisode, cache: KVCacheState, gate: PolicyGate) -> bool:
    """During a wait, the policy may have been paused, or the engine may have lost its weights or gone down."""
    return gate.is_open and episode.cache is cache and cache.serves(episode.group.run)

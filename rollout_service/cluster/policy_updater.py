"""Carries out a trainer's `pause` and `resume`, on the replica that received the call."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable

from ..engine_spec import EngineKind
from ..engines.protocol import EngineError, EngineRejectedError
from ..errors import ApiError, InvalidFieldError
from ..policy.checkpoint import Checkpoint, find_model_directory, validate_checkpoint
from ..policy.state import BaseWeights
from ..policy.update import PolicyUpdate, ResumeArguments, plan_update
from ..settings import Settings
from ..store import Store
from ..store import policy as policy_queries
from ..store.policy import ControlState
from .engine_weights import EngineObservation, EngineWeights
from .locks import ClusterLocks
from .propagation import StatePropagator
from .weight_synchronizer import WeightSynchronizer

log = logging.getLogger(__name__)
_UPDATE_LOCK = "policy update"
_UNCONNECTED_ENGINE_TIMEOUT_S = 1
Observations = dict[EngineWeights, EngineObservation]


class PolicyUpdater:
    """Pauses and updates policies. `synchronizer` is None if the backend is a chat API, which has no weights."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        locks: ClusterLocks,
        propagator: StatePropagator,
        synchronizer: WeightSynchronizer | None,
    ) -> None:
        self._settings = settings
        self._store = store
        self._locks = locks
        self._propagator = propagator
        self._synchronizer = synchronizer

    async def pause(self, name: str, aborts: bool, timeout_s: float) -> None:
        """Pause the policy `name`, and return once no live replica has a generation of it in flight.

        After `timeout_s`, raise TimeoutError and leave the policy paused.
        """
        # A restart that precedes the pause must be on record, or it would count as one that missed the new weights.
        engines = self._synchronizer.get_reachable_engines() if self._synchronizer else []
        await asyncio.gather(*map(self._record_restart, engines))
        await self._pause(name, aborts, timeout_s)

    async def validate_directory(self, directory: str) -> Checkpoint:
        """Return the checkpoint in `directory` under `weights_root`, or raise InvalidFieldError."""
        if self._synchronizer is None:
            raise InvalidFieldError("weights", "this service uses a chat API, which cannot load weights")
        root = self._settings.weights_root
        base = (await self._store.read(policy_queries.get_control_state)).base
        reference = root / base.directory if root and base.directory else None
        if reference is None or not reference.is_dir():
            reference = find_model_directory(self._settings.model)
        return await asyncio.to_thread(validate_checkpoint, root, directory, reference)

    async def resume(self, name: str, arguments: ResumeArguments) -> None:
        """Update and unpause the policy `name`. After an error, its version and its pause are as before."""
        async with self._locks.hold(_UPDATE_LOCK):
            state = await self._store.write(policy_queries.ensure_policy, name)
            update = plan_update(state.policies[name], state.base, arguments)
            if update.base != state.base:
                await self._store.read(policy_queries.check_base_change, name)
            if update.policy.epoch == state.policies[name].epoch or self._synchronizer is None:
                committed = await self._store.write(policy_queries.commit_update, update, ())
            else:
                committed = await self._update_engines(self._synchronizer, state, update)
        if arguments.checkpoint:  # Other replicas load it into the engines that only they can reach.
            await self._propagator.wait_for_all_replicas(committed, lambda status: not status.is_synchronizing)
        else:
            await self._propagator.propagate(committed)

    async def delete(self, name: str) -> None:
        async with self._locks.hold(_UPDATE_LOCK):
            state = await self._store.write(policy_queries.delete_policy, name)
        await self._propagator.propagate(state)

    async def _pause(self, name: str, aborts: bool, timeout_s: float | None = None) -> None:
        def check_still_paused(state: ControlState) -> None:
            if not state.get_policy(name).paused:
                raise ApiError(409, "resumed", "the policy was resumed before the pause was complete")

        state = await self._store.write(policy_queries.pause_policy, name, aborts)
        async with asyncio.timeout(timeout_s):
            await self._propagator.wait_for_all_replicas(
                state, lambda status: not status.request_counts.get(name), check_still_paused
            )

    async def _record_restart(self, engine: EngineWeights) -> None:
        with contextlib.suppress(EngineError):
            observation = await engine.observe()
            if observation.record.process_start_time != getattr(observation.stored_record, "process_start_time", None):
                async with self._locks.hold(engine.key):
                    engine.publish(await engine.refresh_record())

    async def _update_engines(
        self, synchronizer: WeightSynchronizer, state: ControlState, update: PolicyUpdate
    ) -> ControlState:
        """Bring the reachable engines to `update` and commit it, while no other task may change them."""
        name = update.policy.name
        async with contextlib.AsyncExitStack() as stack:
            engines = sorted(synchronizer.get_engines(), key=lambda engine: engine.key)
            # The trainer may also have sent weights to an engine that is up, but that has not connected yet.
            engines = [engine for engine in engines if engine.handle.is_usable or update.is_announcement]
            for engine in engines:
                await stack.enter_async_context(self._locks.hold(engine.key))
                stack.callback(engine.handle.weight_check_requested.set)
            observations = await _observe_reachable(engines)
            if update.is_announcement:
                self._check_announcement(update, observations)
                present = await self._get_present_engines(synchronizer, observations)
                return await self._store.write(policy_queries.commit_update, update, present)

            start_time = time.monotonic()
            if update.policy.has_managed_adapter:  # The previous adapter keeps generating during this load.
                await _load_in_parallel(observations, lambda engine, _: engine.load_adapter(update.policy))
            try:
                await self._pause(name, aborts=True)
                if update.base != state.base:
                    await _load_in_parallel(observations, lambda engine, seen: engine.load_base(seen, update.base))
                committed = await self._store.write(policy_queries.commit_update, update, ())
            except Exception:
                await _publish_reachable(engines)
                if not state.policies[name].paused:
                    await self._store.write(policy_queries.unpause_policy, name)
                raise
            await _publish_reachable(engines)
        message = "policy %s: loaded version %d into %d engines in %.2f s"
        log.info(message, name, update.policy.version, len(observations), time.monotonic() - start_time)
        return committed

    def _check_announcement(self, update: PolicyUpdate, observations: Observations) -> None:
        """Raise InvalidFieldError if an engine cannot hold weights from the trainer, or could lose them unnoticed."""
        model = update.policy.model
        if self._settings.uses_engine(EngineKind.EMBEDDED):
            if model:
                raise InvalidFieldError(
                    "model", "the embedded engine has no adapters; merge it, and pass it as weights"
                )
            if update.base != BaseWeights():
                raise InvalidFieldError("weights", "the embedded engine samples a new version only from new weights")
        for engine, observation in observations.items():
            name = engine.handle.engine.name
            identity = observation.identity
            if model and model not in identity.adapters:
                served = ", ".join(sorted(identity.adapters))
                raise InvalidFieldError("model", f"{name} serves {served}; load {model!r} there first")
            if not model and update.base.source == "trainer" and identity[:2] == (None, None):
                raise InvalidFieldError(
                    "version",
                    f"a restart of {name} could not be detected, so its weights cannot be tracked. Start it with "
                    "VLLM_SERVER_DEV_MODE=1, or let the service reach process_start_time_seconds in its /metrics",
                )

    async def _get_present_engines(self, synchronizer: WeightSynchronizer, observations: Observations) -> set[str]:
        """Return the keys of the engines that are up: as just observed, or else as other replicas report."""
        cluster = await self._propagator.read_cluster_state()
        reported = {key for status in cluster.live_replicas.values() for key in status.reachable_engines}
        local_keys = {engine.key for engine in synchronizer.get_engines()}
        return (reported - local_keys) | {engine.key for engine in observations}


async def _observe_reachable(engines: list[EngineWeights]) -> Observations:
    async def observe(engine: EngineWeights) -> EngineObservation | None:
        with contextlib.suppress(EngineError, TimeoutError):
            async with asyncio.timeout(None if engine.handle.is_usable else _UNCONNECTED_ENGINE_TIMEOUT_S):
                return await engine.refresh_record()
        return None

    results = await asyncio.gather(*map(observe, engines))
    return {engine: result for engine, result in zip(engines, results, strict=True) if result}


async def _publish_reachable(engines: list[EngineWeights]) -> None:
    for engine, observation in (await _observe_reachable(engines)).items():
        engine.publish(observation)


async def _load_in_parallel(
    observations: Observations, load: Callable[[EngineWeights, EngineObservation], Awaitable[None]]
) -> None:
    """Call `load` for each engine, and wait for all. Raise if the load fails on an engine that is still up."""
    results = await asyncio.gather(*(load(*item) for item in observations.items()), return_exceptions=True)
    errors = {engine: result for engine, result in zip(observations, results, strict=True) if result}
    for engine, error in errors.items():
        name = engine.handle.engine.name
        if isinstance(error, EngineRejectedError):
            raise InvalidFieldError("weights", f"{name} cannot load them: {error}")
        if not isinstance(error, EngineError):
            raise error
        if await engine.is_reachable():
            raise ApiError(422, "load_failed", f"weights: {name} failed to load them: {error}", "weights")
        log.warning("%s went down during the load; it gets the weights when it is back", name)

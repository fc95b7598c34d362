"""Keeps this replica's engines at the policies' versions: it detects restarts, and reloads the weights it has."""

import logging
import time
import weakref
from collections.abc import Callable
from pathlib import Path

from rollout_client.backoff import compute_backoff_s

from ..engines import EnginePool
from ..engines.handle import EngineHandle
from ..engines.protocol import EngineError, EngineRejectedError
from ..errors import InvalidFieldError
from ..policy.gate import PolicyRegistry
from ..runtime.supervisor import wait_for_event
from ..store import CONTROL_STATE_CHANGED, TASK_QUEUED, Store, StoreUnavailableError
from .engine_weights import EngineWeights
from .locks import ClusterLocks

log = logging.getLogger(__name__)
_MAX_REPAIR_BACKOFF_S = 60


class WeightSynchronizer:
    """Runs one loop for each engine of `pool`. `get_engine_key` names an engine equally on all replicas."""

    def __init__(
        self,
        pool: EnginePool,
        policies: PolicyRegistry,
        store: Store,
        locks: ClusterLocks,
        weights_root: Path | None,
        get_engine_key: Callable[[str], str],
    ) -> None:
        self._pool = pool
        self._policies = policies
        self._store = store
        self._locks = locks
        self._weights_root = weights_root
        self._get_engine_key = get_engine_key
        self._revision = -1
        self._synchronized_revisions: weakref.WeakKeyDictionary[EngineHandle, int] = weakref.WeakKeyDictionary()
        self._logged_problems: dict[str, str | None] = {}
        pool.set_weight_loop(self._run_engine_loop)

    @property
    def is_synchronizing(self) -> bool:
        """Whether a reachable engine has not yet been compared with the latest control state, and repaired."""
        return any(
            self._synchronized_revisions.get(handle, -1) < self._revision
            for handle in self._pool.handles
            if handle.is_usable
        )

    def get_reachable_engines(self) -> list[EngineWeights]:
        return [self._create_engine_weights(handle) for handle in self._pool.handles if handle.is_usable]

    def get_engines(self) -> list[EngineWeights]:
        """Return all engines that are not being removed, also those that have not connected yet."""
        return [self._create_engine_weights(handle) for handle in self._pool.handles if not handle.is_draining]

    def handle_policy_change(self, revision: int) -> None:
        """Stop routing to the engines that lack a policy's new version, and check all engines again."""
        self._revision = revision
        self._update_routing()
        for handle in self._pool.handles:
            handle.weight_check_requested.set()

    def _create_engine_weights(self, handle: EngineHandle) -> EngineWeights:
        key = self._get_engine_key(handle.engine.name)
        return EngineWeights(handle, key, self._store, self._weights_root, self._update_routing)

    def _update_routing(self) -> None:
        if self._pool.route_policies({policy.name: policy.salt for policy in self._policies}):
            self._store.wake(TASK_QUEUED)

    async def _run_engine_loop(self, handle: EngineHandle) -> None:
        engine = self._create_engine_weights(handle)
        error: str | None = None
        failure_count = 0
        next_repair_time = 0.0
        while True:
            handle.weight_check_requested.clear()
            revision = self._revision
            is_new_revision = revision > self._synchronized_revisions.get(handle, -1)
            if not handle.is_usable:
                self._synchronized_revisions.pop(handle, None)
            else:
                try:
                    observation = await engine.observe()
                    engine.publish(observation, error)
                    if not observation.needs_repair:
                        error = None
                    elif is_new_revision or time.monotonic() >= next_repair_time:
                        error = await self._repair(engine)
                        failure_count = failure_count + 1 if error else 0
                        delay_s = compute_backoff_s(failure_count, 1, _MAX_REPAIR_BACKOFF_S) if error else 0
                        next_repair_time = time.monotonic() + delay_s
                except EngineError as check_error:
                    engine.publish_check_error(check_error)
                except StoreUnavailableError:
                    pass  # The heartbeat reports that outage.
                self._synchronized_revisions[handle] = revision
                if is_new_revision:
                    self._store.wake(CONTROL_STATE_CHANGED)  # The next heartbeat reports `is_synchronizing`.
                self._log_problem(handle)
            await wait_for_event(handle.weight_check_requested, self._pool.health_check_interval_s)

    def _log_problem(self, handle: EngineHandle) -> None:
        name = handle.engine.name
        problem = handle.held_weights.problem
        if problem != self._logged_problems.get(name):
            self._logged_problems[name] = problem
            if problem:
                log.warning("%s gets no work: %s", name, problem)
            else:
                log.info("%s holds the current weights", name)

    async def _repair(self, engine: EngineWeights) -> str | None:
        """Repair `engine` under its lock, and return the error if that fails."""
        error = None
        async with self._locks.hold(engine.key):
            observation = await engine.refresh_record()
            if observation.record.can_restore(observation.state.base) or observation.get_missing_adapters():
                engine.publish(observation)
                self._log_problem(engine.handle)
            try:
                await engine.repair()
            except (EngineError, EngineRejectedError, InvalidFieldError) as caught:
                error = str(caught)
            engine.publish(await engine.refresh_record(), error)
        return error

"""Applies the stored control state on this replica: pauses, new versions, and added or removed engines."""

import asyncio

from ..backends import GenerationBackend
from ..policy.gate import PolicyRegistry
from ..policy.state import Policy
from ..store import CONTROL_STATE_CHANGED, TASK_QUEUED, Store
from ..store.policy import ControlState
from .engine_membership import EngineMembership
from .weight_synchronizer import WeightSynchronizer


class PolicyController:
    """Brings `policies` and `backend` in line with the control state.

    `membership` and `synchronizer` are None if the backend has no engines.
    """

    def __init__(
        self,
        store: Store,
        policies: PolicyRegistry,
        backend: GenerationBackend,
        membership: EngineMembership | None,
        synchronizer: WeightSynchronizer | None,
    ) -> None:
        self.applied_revision = -1
        self._store = store
        self._policies = policies
        self._backend = backend
        self._membership = membership
        self._synchronizer = synchronizer
        self._update_requested = asyncio.Event()

    @property
    def is_synchronizing(self) -> bool:
        return self._synchronizer is not None and self._synchronizer.is_synchronizing

    def has_applied(self, state: ControlState) -> bool:
        """Return whether this replica and its reachable engines reflect `state`."""
        return self.applied_revision >= state.revision and not self.is_synchronizing

    def get_draining_engines(self) -> list[str]:
        """Return the names of the removed engines that are still in this replica's pool."""
        names = self._membership.get_engine_names() if self._membership else []
        return [name for name in names if name in self._state.removed_engines]

    def get_reachable_engine_keys(self) -> list[str]:
        return [engine.key for engine in self._synchronizer.get_reachable_engines()] if self._synchronizer else []

    def initialize(self, state: ControlState) -> None:
        """Adopt `state` before the engines connect."""
        if self._membership:
            self._membership.initialize(state)
        self._set_state(state)

    def receive_control_state(self, state: ControlState) -> None:
        """Adopt `state` if it is newer. From now on, no request is sent under an older policy."""
        if state.revision > self._state.revision:
            self._set_state(state)

    async def run_update_loop(self) -> None:
        """Add and remove engines, and end the requests of paused policies, until cancelled."""
        async with asyncio.TaskGroup() as task_group:
            while True:
                self._update_requested.clear()
                state = self._state
                if self._membership:
                    # A removed engine may have been added again while it drained, so its removal causes an update.
                    self._membership.apply(state, task_group, self._update_requested.set)
                self.applied_revision = state.revision
                self._store.wake(CONTROL_STATE_CHANGED, TASK_QUEUED)  # The heartbeat reports at each wake-up.
                paused = [policy for policy in state.policies.values() if policy.paused]
                waits = [task_group.create_task(self._report_when_idle(policy)) for policy in paused]
                await self._update_requested.wait()
                for wait in waits:
                    wait.cancel()

    def _set_state(self, state: ControlState) -> None:
        self._state = state
        self._policies.set_policies(state.policies)
        if self._synchronizer:
            self._synchronizer.handle_policy_change(state.revision)
        self._update_requested.set()

    async def _report_when_idle(self, policy: Policy) -> None:
        if self._backend.get_status().request_counts.get(policy.name):
            await self._backend.wait_until_idle(policy.name, policy.aborts)
            self._store.wake(CONTROL_STATE_CHANGED)

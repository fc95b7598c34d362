"""Waits until replicas have applied a change of the control state. They learn of it through the store."""

import asyncio
import contextlib
from collections.abc import Callable

from ..errors import ApiError
from ..runtime.supervisor import TaskSupervisor
from ..store import Store
from ..store.policy import ControlState
from ..store.replicas import ClusterState, ReplicaStatus, get_cluster_state
from .policy_controller import PolicyController

_OTHER_REPLICAS_TIMEOUT_S = 2
_MAX_POLL_INTERVAL_S = 0.1


class StatePropagator:
    """Passes a new control state to this replica's `controller`, and polls `store` for all replicas' statuses."""

    def __init__(self, store: Store, controller: PolicyController, supervisor: TaskSupervisor) -> None:
        self._store = store
        self._controller = controller
        self._supervisor = supervisor

    async def read_cluster_state(self) -> ClusterState:
        return await self._store.read(get_cluster_state, self._store.replica_id, self._store.shared)

    async def wait_for_all_replicas(
        self,
        state: ControlState,
        condition: Callable[[ReplicaStatus], bool] = lambda _: True,
        check: Callable[[ControlState], None] = lambda _: None,
    ) -> None:
        """Return once every live replica has applied `state`, and has a status that meets `condition`.

        `check` gets each control state that is read in the meantime, and may raise to end the wait.
        """
        self._controller.receive_control_state(state)

        def is_applied(cluster: ClusterState) -> bool:
            check(cluster.control_state)
            statuses = cluster.live_replicas.values()
            return all(status.applied_revision >= state.revision and condition(status) for status in statuses)

        await self._wait_until(is_applied)

    async def propagate(self, state: ControlState) -> None:
        """Apply `state` on this replica, and wait briefly for the others.

        An unresponsive replica does not block the trainer. What it still samples gets the older version, which is safe.
        """
        self._controller.receive_control_state(state)
        await self._wait_until(lambda _: self._controller.has_applied(state))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_OTHER_REPLICAS_TIMEOUT_S):
                await self.wait_for_all_replicas(state, lambda status: not status.is_synchronizing)

    async def _wait_until(self, condition: Callable[[ClusterState], bool]) -> None:
        interval_s = 0.002
        while not condition(await self.read_cluster_state()):
            if self._supervisor.is_closing:
                raise ApiError(503, "shutting_down", "the service is stopping; try again")
            interval_s = min(_MAX_POLL_INTERVAL_S, 1.3 * interval_s)
            await asyncio.sleep(interval_s)

"""The periodic exchange with the store: renew the lease, publish this replica's status, and read the cluster's."""

import asyncio
import logging
import math
import time

from ..backends import GenerationBackend
from ..runtime.supervisor import TaskSupervisor, wait_for_event
from ..store import CONTROL_STATE_CHANGED, TASK_QUEUED, Store, StoreUnavailableError, replicas
from .capacity import CapacityAllocator
from .lease import Lease
from .policy_controller import PolicyController

log = logging.getLogger(__name__)
_SHARED_STORE_INTERVAL_S = 0.5
_EXPIRY_CHECK_INTERVAL_S = 0.25


class Heartbeat:
    """Keeps this replica and the others informed of each other. `allocator` is None unless they share engines."""

    def __init__(
        self,
        store: Store,
        lease: Lease,
        backend: GenerationBackend,
        controller: PolicyController,
        allocator: CapacityAllocator | None,
        supervisor: TaskSupervisor,
    ) -> None:
        self.interval_s = min(lease.duration_s / 3, _SHARED_STORE_INTERVAL_S if store.shared else math.inf)
        self.active_replica_count = 1
        """The replicas that claim tasks."""
        self._store = store
        self._lease = lease
        self._backend = backend
        self._controller = controller
        self._allocator = allocator
        self._supervisor = supervisor
        self._dead_replica_ids: list[str] = []
        self._store_error: str | None = None
        self._connected_since = math.inf

    @property
    def problem(self) -> str | None:
        """Why this replica cannot rely on the store, or None."""
        return self._store_error or ("the lease has expired" if self._lease.is_expired else None)

    @property
    def can_claim_tasks(self) -> bool:
        return not (self._supervisor.is_draining or self._lease.is_expired)

    def pop_dead_replica(self) -> str | None:
        """Return the id of a replica whose tasks must be requeued, if there is one."""
        return self._dead_replica_ids.pop() if self._dead_replica_ids else None

    async def start(self) -> None:
        """Acquire the lease and apply the stored control state. This must precede any request to an engine."""
        await self._lease.acquire()
        cluster = await self._read_cluster_state()
        self._controller.initialize(cluster.control_state)
        if self._store.shared:
            await self._send_heartbeat()
        else:
            self._dead_replica_ids = cluster.expired_replica_ids

    async def run(self) -> None:
        """Send a heartbeat every `interval_s`, and at each change of the control state, until cancelled."""
        with self._store.watch(CONTROL_STATE_CHANGED) as state_changed:
            while True:
                state_changed.clear()
                try:
                    await self._send_heartbeat()
                    if self._store_error:
                        log.info("the store is available again")
                    self._store_error = None
                except StoreUnavailableError as error:
                    if not self._store_error:
                        log.error("the store failed: %s", error)
                    self._store_error = str(error)
                    self._connected_since = math.inf
                    self._dead_replica_ids = []
                await wait_for_event(state_changed, min(self.interval_s, 1) if self._store_error else self.interval_s)

    async def run_expiry_loop(self) -> None:
        """Drop the requests in flight while the lease is expired, since a weight update no longer waits for them."""
        while True:
            await asyncio.sleep(_EXPIRY_CHECK_INTERVAL_S)
            if self._lease.is_expired:
                self._backend.drop_requests()

    async def _send_heartbeat(self) -> None:
        store = self._store
        start_time = time.monotonic()
        await self._lease.renew(self._get_status())
        # This read follows the renewal's commit, so a pause either waits for this replica or is visible here.
        cluster = await self._read_cluster_state()
        self._controller.receive_control_state(cluster.control_state)
        if not store.shared:
            return
        self._connected_since = start_time if self._lease.is_expired else min(self._connected_since, start_time)
        self._lease.confirm_renewal(start_time)
        statuses = cluster.live_replicas
        if self._allocator and self._allocator.allocate({key: status.blocks for key, status in statuses.items()}):
            store.wake(CONTROL_STATE_CHANGED)
        self.active_replica_count = 1 + sum(
            status.is_claiming for replica_id, status in statuses.items() if replica_id != store.replica_id
        )
        store.wake(TASK_QUEUED)  # This replica's share may have grown, or a task was locked at the last claim.
        # After an outage of the store all leases have expired, and their replicas need time to renew them.
        is_connection_stable = start_time - self._connected_since > self._lease.duration_s / 3
        self._dead_replica_ids = cluster.expired_replica_ids if is_connection_stable else []
        for replica_id in list(self._dead_replica_ids):
            await store.terminate_replica_sessions(replica_id)

    def _get_status(self) -> replicas.ReplicaStatus:
        return replicas.ReplicaStatus(
            applied_revision=self._controller.applied_revision,
            is_synchronizing=self._controller.is_synchronizing,
            request_counts=dict(self._backend.get_status().request_counts),
            reachable_engines=self._controller.get_reachable_engine_keys(),
            draining_engines=self._controller.get_draining_engines(),
            is_claiming=self._backend.available.is_set() and self.can_claim_tasks,
            blocks=self._allocator.report_demand() if self._allocator else {},
        )

    async def _read_cluster_state(self) -> replicas.ClusterState:
        return await self._store.read(replicas.get_cluster_state, self._store.replica_id, self._store.shared)

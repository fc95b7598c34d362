"""This replica's lease. While it is valid, the replica keeps its claims, and a pause waits for the replica."""

import asyncio
import contextlib
import logging

from ..policy.gate import PolicyRegistry
from ..store import CLAIM_REVOKED, Store, StoreUnavailableError, replicas

log = logging.getLogger(__name__)
_USABLE_FRACTION = 0.9
"""The gates close after this fraction of the lease, so that nothing is in flight when the lease expires."""
_RELEASE_TIMEOUT_S = 5


class Lease:
    """A lease of `duration_s` seconds in `store`, for a replica whose model has this `fingerprint`."""

    def __init__(self, store: Store, policies: PolicyRegistry, duration_s: float, fingerprint: str) -> None:
        self.duration_s = duration_s
        self._store = store
        self._policies = policies
        self._fingerprint = fingerprint

    @property
    def is_expired(self) -> bool:
        return self._policies.is_lease_expired

    async def acquire(self) -> None:
        """Register this replica. Raise SetupError if its fingerprint differs from the store's."""
        store = self._store
        await store.write(replicas.register_replica, store.replica_id, self._fingerprint, self.duration_s, store.shared)

    async def renew(self, status: replicas.ReplicaStatus) -> None:
        """Renew the lease in the store, and publish `status` with it."""
        store = self._store
        if not await store.write_high_priority(replicas.renew_lease, store.replica_id, self.duration_s, status):
            log.warning("the lease had expired, and other replicas have taken over this replica's tasks")
            await self.acquire()
            store.wake(CLAIM_REVOKED)

    def confirm_renewal(self, start_time: float) -> None:
        """Keep the gates open for the renewal that began at `start_time`, once the control state has been read."""
        self._policies.extend_lease(start_time + _USABLE_FRACTION * self.duration_s)

    async def release(self) -> None:
        """Requeue the tasks that are still claimed, so that no replica has to wait for the lease to expire."""
        with contextlib.suppress(TimeoutError, StoreUnavailableError):
            deregistration = self._store.write(replicas.deregister_replica, self._store.replica_id)
            await asyncio.wait_for(deregistration, _RELEASE_TIMEOUT_S)

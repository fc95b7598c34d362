"""Periodic clean-up of the store: requeueing the tasks of dead replicas, and deleting expired groups."""

import asyncio
import functools
import logging
from collections.abc import Callable

from rollout_client.types import Group

from ..store import Store
from ..store.groups import expire_groups
from ..store.replicas import requeue_replica_tasks
from ..store.retry import retry_store_call
from ..store.space import purge_deleted_runs
from .heartbeat import Heartbeat

log = logging.getLogger(__name__)


class StoreMaintenance:
    """The clean-up loops. `on_stored` is called with the run name and group of each task that fails as `crashed`."""

    def __init__(
        self, store: Store, heartbeat: Heartbeat, retention_s: float, on_stored: Callable[[str, Group], None]
    ) -> None:
        self._store = store
        self._heartbeat = heartbeat
        self._retention_s = retention_s
        self._on_stored = on_stored

    async def recover_dead_replicas(self) -> None:
        while replica_id := self._heartbeat.pop_dead_replica():
            log.warning("a replica has died; its tasks are requeued")
            requeue = functools.partial(self._store.write, requeue_replica_tasks, replica_id, self._store.shared)
            for stored in await retry_store_call(requeue):
                self._on_stored(*stored)

    async def run_recovery_loop(self) -> None:
        while True:
            await asyncio.sleep(self._heartbeat.interval_s)
            await self.recover_dead_replicas()

    async def run_retention_loop(self) -> None:
        """Delete the groups that were acknowledged more than `retention_s` ago, until cancelled."""
        while True:
            await retry_store_call(lambda: purge_deleted_runs(self._store))  # A DELETE may have been interrupted.
            has_deleted = False
            while await retry_store_call(lambda: self._store.write(expire_groups, self._retention_s)):
                has_deleted = True
            if has_deleted:
                await retry_store_call(self._store.reclaim_space)
            await asyncio.sleep(min(60, max(0.1, self._retention_s / 10)))

"""Mutual exclusion between the tasks of all replicas."""

import asyncio
import contextlib
import itertools
import weakref
from collections.abc import AsyncIterator

from rollout_client.backoff import compute_backoff_s

from ..store import Store, StoreUnavailableError, locks
from ..store.retry import retry_store_call


class ClusterLocks:
    """Named locks. Within this process they are asyncio locks; between replicas they are rows of `store`."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._local_locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    @contextlib.asynccontextmanager
    async def hold(self, name: str) -> AsyncIterator[None]:
        store = self._store
        async with self._local_locks.setdefault(name, asyncio.Lock()):
            if not store.shared:
                yield
                return
            try:
                for attempt in itertools.count(1):
                    if await store.write(locks.try_acquire_lock, name, store.replica_id):
                        break
                    await asyncio.sleep(compute_backoff_s(attempt, 0.01, 0.1))
                yield
            finally:
                await self._release(name)

    async def _release(self, name: str) -> None:
        store = self._store
        task = asyncio.current_task()
        if task and task.cancelling():  # A shutdown must not wait for the store. It releases all locks at its end.
            with contextlib.suppress(StoreUnavailableError):
                await store.write(locks.release_lock, name, store.replica_id)
        else:
            await retry_store_call(lambda: store.write(locks.release_lock, name, store.replica_id))

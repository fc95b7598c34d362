"""Operations that free disk space in small transactions, which fit in the space that is reserved for them."""

import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

from .database import Store
from .groups import expire_groups
from .runs import purge_deleted_rows
from .transaction import StoreFullError

log = logging.getLogger(__name__)
T = TypeVar("T")
_EARLY_EXPIRY_BATCH_SIZE = 16
_PURGE_BATCH_SIZE = 4096


async def write_with_early_expiry(store: Store, write: Callable[[], Awaitable[T]]) -> T:
    """Call `write`. While the disk is full, expire acknowledged groups before their retention ends, and retry."""
    batch_count = 1
    while True:
        try:
            return await write()
        except StoreFullError:
            expired_count = 0
            for _ in range(batch_count):
                count = await store.write(expire_groups, 0, _EARLY_EXPIRY_BATCH_SIZE)
                expired_count += count
                if not count:
                    break
            if not expired_count:
                raise
        log.warning("the disk is full, so %d acknowledged groups expired before retention_s", expired_count)
        await store.reclaim_space(is_full=True)
        batch_count *= 2


async def purge_deleted_runs(store: Store) -> None:
    """Delete the tasks and groups of the deleted runs, and return their space to the file system."""
    batch_size = _PURGE_BATCH_SIZE
    has_purged = False
    while True:
        try:
            if not await store.write(purge_deleted_rows, batch_size):
                break
            has_purged = True
        except StoreFullError:
            if batch_size == 1:
                raise
            batch_size = max(1, batch_size // 8)
    if has_purged:
        await store.reclaim_space(is_full=False)

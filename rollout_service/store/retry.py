"""Retries of store calls that must not be lost."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

from .transaction import StoreUnavailableError

log = logging.getLogger(__name__)
T = TypeVar("T")
STORE_RETRY_INTERVAL_S = 1


async def retry_store_call(call: Callable[[], Awaitable[T]]) -> T:
    """Repeat `call` until the store is available, so that a full disk or a database outage only delays work."""
    is_logged = False
    while True:
        try:
            return await call()
        except StoreUnavailableError as error:
            if not is_logged:
                log.error("the store failed, and will be tried again: %s", error)
            is_logged = True
            await asyncio.sleep(STORE_RETRY_INTERVAL_S)

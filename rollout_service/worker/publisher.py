"""Stores finished groups. The transaction that does so is `store.tasks.finish_tasks`."""

import asyncio
import functools
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from rollout_client.types import Failure, Group

from ..errors import format_exception
from ..store import Store, StoreUnavailableError
from ..store.encoding import encode_group, validate_encoded_group
from ..store.retry import retry_store_call
from ..store.space import write_with_early_expiry
from ..store.tasks import EncodedResult, StoredGroup, TaskResult, finish_tasks, make_empty_group

log = logging.getLogger(__name__)
_MAX_BATCH_SIZE = 256
_MAX_ERROR_CHARS = 1000


class GroupPublisher:
    """Writes task results to `store` in batches, and calls `on_stored` with the run name and each stored group.

    A group that cannot be stored, or could not be read back, is replaced by a failed one. No other group is affected.
    """

    def __init__(self, store: Store, on_stored: Callable[[str, Group], None]) -> None:
        self.can_store = asyncio.Event()
        """Unset while the store rejects writes. The groups of further tasks would then accumulate in memory."""
        self.can_store.set()
        self._store = store
        self._on_stored = on_stored
        self._queue: asyncio.Queue[tuple[TaskResult, Callable[[], None]]] = asyncio.Queue()

    def enqueue(self, result: TaskResult, on_done: Callable[[], None]) -> None:
        """Queue `result`. `on_done` is called after its transaction, even if that found its claim revoked."""
        self._queue.put_nowait((result, on_done))

    async def wait_until_empty(self) -> None:
        await self._queue.join()

    async def run(self) -> None:
        """Store the queued results, with all that have accumulated in one transaction, until cancelled."""
        # Environments can occupy every thread of the default executor.
        with ThreadPoolExecutor(1, "group-encoder") as encoder:
            while True:
                await self._publish_batch(encoder)

    async def _publish_batch(self, encoder: ThreadPoolExecutor) -> None:
        batch = [await self._queue.get()]
        while not self._queue.empty() and len(batch) < _MAX_BATCH_SIZE:
            batch.append(self._queue.get_nowait())
        results = await asyncio.wrap_future(encoder.submit(lambda: [self._encode_result(item) for item, _ in batch]))
        for stored in await self._store_results(results):
            try:
                self._on_stored(*stored)
            except Exception:
                log.exception("the metrics omit task %s of run %s", stored.group.task_id, stored.run)
        for _, on_done in batch:
            on_done()
            self._queue.task_done()

    def _encode_result(self, result: TaskResult) -> EncodedResult:
        try:
            encoded = encode_group(result.group)
            validate_encoded_group(encoded, self._store.max_group_bytes)
        except BaseException as error:  # Encoding can call methods of an environment's objects, in this thread.
            return _make_failed_result(result, error)
        return EncodedResult(result.claim, encoded, result.epoch)

    async def _store_results(self, results: list[EncodedResult]) -> list[StoredGroup]:
        """Store `results` in one transaction. If the database rejects it, store each result separately."""
        try:
            return await self._write_results(results)
        except Exception as error:
            if len(results) == 1:
                return await self._write_results([_make_failed_result(results[0], error)])
        return [stored for result in results for stored in await self._store_results([result])]

    async def _write_results(self, results: list[EncodedResult]) -> list[StoredGroup]:
        write = functools.partial(self._store.write, finish_tasks, results)
        try:
            return await write_with_early_expiry(self._store, write)
        except StoreUnavailableError:
            self.can_store.clear()
        try:
            return await retry_store_call(lambda: write_with_early_expiry(self._store, write))
        finally:
            self.can_store.set()


def _make_failed_result(result: TaskResult | EncodedResult, error: BaseException) -> EncodedResult:
    """Return the replacement of `result`. It has only `error` and fields that were validated on submission."""
    claim = result.claim
    message = f"the group cannot be stored: {format_exception(error)[:_MAX_ERROR_CHARS]}"
    log.error("task %s of run %s failed: %s", claim.task_id, claim.run_name, message)
    group = make_empty_group(claim.task_id, claim.spec, Failure("unstorable", message))
    return EncodedResult(claim, encode_group(group), result.epoch)

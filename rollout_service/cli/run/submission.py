"""Submits tasks to a service and collects their groups, in a temporary run that is deleted afterwards."""

import asyncio
import contextlib
import logging
import re
from collections import deque
from collections.abc import Callable, Iterator

import msgspec

from rollout_client import AsyncClient, Group, Page, RolloutError, ServiceError, Unreachable

from ...errors import SetupError
from .task_files import FileTask

log = logging.getLogger(__name__)
TaskBatch = list[FileTask]
_MAX_BATCH_TASKS = 1000
_MAX_BATCH_BYTES = 8 * 2**20
_MAX_PENDING_TASKS = 20_000  # Saturates many replicas, and leaves queue capacity for other clients.
_VALIDATION_RETRY_TIMEOUT_S = 3
_POLL_TIMEOUT_S = 20
_CLEANUP_TIMEOUT_S = 30
_TASK_FIELD_PATH = re.compile(r"tasks\[(\d+)\]")


async def validate_tasks(url: str, api_key: str | None, tasks: list[FileTask]) -> list[TaskBatch]:
    """Validate `tasks` on the service at `url` without running them. Return them in batches that it accepts."""
    validated = []
    unvalidated = deque(_split_into_batches(tasks))
    async with AsyncClient(url, api_key=api_key, patience_s=_VALIDATION_RETRY_TIMEOUT_S) as client:
        while unvalidated:
            batch = unvalidated.popleft()
            try:
                await client.validate(task.body for task in batch)
                validated.append(batch)
            except Unreachable as error:
                raise SetupError(f"{error}; check --url, and that the service is running") from None
            except (ServiceError, ValueError) as error:  # The client raises ValueError for values that are not JSON.
                if isinstance(error, ServiceError) and error.status not in (413, 422):
                    raise SetupError(f"{url}: {error}; check --url and --api-key") from None
                message = error.message if isinstance(error, ServiceError) else str(error)
                task_index = _get_task_index(error.field) if isinstance(error, ServiceError) else None
                if task_index is not None:
                    reason = message.removeprefix(f"tasks[{task_index}]").lstrip(".: ")
                    raise SetupError(f"{batch[task_index].location}: {reason}") from None
                if len(batch) == 1:
                    raise SetupError(f"{batch[0].location}: {message}") from None
                # Bisect until the batch is small enough to be accepted, or contains only the rejected task.
                unvalidated.extendleft([batch[len(batch) // 2 :], batch[: len(batch) // 2]])
    return validated


def _get_task_index(field: str | None) -> int | None:
    """Return the task index in a `field` path such as `tasks[3].sampling.top_p`, or None if it has none."""
    match = _TASK_FIELD_PATH.match(field or "")
    return int(match[1]) if match else None


def _split_into_batches(tasks: list[FileTask]) -> Iterator[TaskBatch]:
    batch = TaskBatch()
    batch_bytes = 0
    for task in tasks:
        if len(batch) == _MAX_BATCH_TASKS or batch_bytes >= _MAX_BATCH_BYTES:
            yield batch
            batch = []
            batch_bytes = 0
        batch.append(task)
        batch_bytes += len(msgspec.json.encode(task.body))
    yield batch


async def run_batches(
    url: str,
    api_key: str | None,
    policy_name: str,
    batches: list[TaskBatch],
    on_group: Callable[[FileTask, Group], None],
) -> None:
    """Run `batches` on the policy `policy_name` at `url`, and call `on_group` once for each group.

    On cancellation, collect the finished groups and cancel the remaining tasks.
    """
    async with AsyncClient(url, api_key=api_key) as client:
        run = _TemporaryRun(client, on_group)
        try:
            await run.run_batches(policy_name, deque(batches))
        finally:
            try:
                await asyncio.wait_for(run.close(), _CLEANUP_TIMEOUT_S)
            except (TimeoutError, RolloutError):
                log.warning("could not delete the run; to cancel its tasks, send DELETE %s/v1/runs/%s", url, client.run)


class _TemporaryRun:
    """Tracks the pending tasks and the read cursor of the run that `client` is bound to."""

    def __init__(self, client: AsyncClient, on_group: Callable[[FileTask, Group], None]) -> None:
        self._client = client
        self._on_group = on_group
        self._pending_tasks: dict[str, FileTask] = {}
        self._cursor = 0
        self._submission: asyncio.Task[bool] | None = None

    async def run_batches(self, policy_name: str, batches: deque[TaskBatch]) -> None:
        """Submit `batches`, limiting the number of pending tasks, and collect groups until none is pending."""
        await self._client.configure(policy=policy_name)
        while batches or self._pending_tasks:
            if batches and len(self._pending_tasks) < _MAX_PENDING_TASKS:
                # Shielded because a cancelled request could be stored after the run is deleted, and recreate it.
                self._submission = asyncio.create_task(self._submit_batch(batches[0]))
                if await asyncio.shield(self._submission):
                    batches.popleft()
            can_submit = batches and len(self._pending_tasks) < _MAX_PENDING_TASKS
            if self._pending_tasks and (await self._collect_groups(0 if can_submit else _POLL_TIMEOUT_S)).groups:
                await self._client.ack(self._cursor)

    async def close(self) -> None:
        """Wait for a submission in progress, collect the finished groups and delete the run."""
        if self._submission and not self._submission.done():
            await asyncio.wait([self._submission], timeout=_CLEANUP_TIMEOUT_S / 3)
            self._submission.cancel()
        with contextlib.suppress(RolloutError, OSError):  # The error that stopped the job may recur here.
            final_cursor = (await self._client.info()).cursor if self._pending_tasks else 0
            while self._cursor < final_cursor:
                await self._collect_groups(0)
        await self._client.delete_run()

    async def _submit_batch(self, batch: TaskBatch) -> bool:
        """Submit `batch`. Return False if the service's queue is full."""
        try:
            await self._client.submit(task.body for task in batch)
        except ServiceError as error:
            if error.status != 429:
                raise
            log.warning("waiting for queue capacity: %s", error.message)
            return False
        self._pending_tasks.update((task.body["id"], task) for task in batch)
        return True

    async def _collect_groups(self, wait_s: float) -> Page:
        page = await self._client.pull(self._cursor, wait_s=wait_s)
        for group in page.groups:
            task = self._pending_tasks.pop(group.task_id, None)
            if task:
                self._on_group(task, group)
        self._cursor = page.cursor
        return page

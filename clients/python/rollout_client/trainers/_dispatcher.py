"""Submits a trainer's tasks, resubmits failed episodes, and delivers each result to the call that awaits it."""

import asyncio
import contextlib
import logging
import reprlib
import uuid
import weakref
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping
from typing import Any

from ..errors import RolloutError
from ..statistics import get_failures
from ..types import Failure, Group, Trajectory
from ._engines import EngineAdminClient
from ._policy_sync import GetTrainerState, PolicySynchronizer
from .source import AdapterError, Source

logger = logging.getLogger("rollout_client")

_GROUPING_WINDOW_S = 0.05
_LONG_POLL_TIMEOUT_S = 5.0
_CANCEL_TIMEOUT_S = 30.0
_MAX_CONCURRENT_REQUESTS = 8
_NON_RETRYABLE_CODES = frozenset({"prompt_too_long", "no_prompt", "template", "invalid_task"})


class GroupRequest:
    """Collects exactly `group_size` successful episodes of `task`, in at most `max_attempts` submissions.

    It does no I/O. While `missing_count` is positive, submit `make_task()` and pass its group to `add_group()`.

    With `single_segment`, an episode that has several segments is replaced by a new one. It is used only if episodes
    are still missing after the last attempt, and the trainer then gets its first segment.
    """

    def __init__(
        self, task: Mapping[str, Any], group_size: int, max_attempts: int, single_segment: bool = False
    ) -> None:
        self.trajectories: list[Trajectory] = []
        self._single_segment = single_segment
        self._multi_segment_trajectories: list[Trajectory] = []
        self._task = task
        self._group_size = group_size
        self._max_attempts = max_attempts
        self._attempt_count = 0

    @property
    def missing_count(self) -> int:
        """The number of successful episodes that are still needed."""
        return self._group_size - len(self.trajectories)

    def count_multi_segment_episodes(self) -> Counter[str]:
        """Return how many episodes were replaced, and how many the trainer gets only the first segment of."""
        partial_count = sum(map(self._needs_replacement, self.trajectories))
        return Counter(replaced_episodes=len(self._multi_segment_trajectories), partial_episodes=partial_count)

    def _needs_replacement(self, trajectory: Trajectory) -> bool:
        return self._single_segment and len(trajectory.segments) > 1

    def make_task(self) -> dict[str, Any]:
        """Return a task for the missing episodes, with a new id."""
        return {**self._task, "n": self.missing_count, "id": uuid.uuid4().hex}

    def add_group(self, group: Group) -> None:
        """Count one attempt, and add the successful trajectories of `group`.

        Raises:
            AdapterError: `group` has no tokens, or episodes are missing and the failure is not retryable or this was
                the last attempt.
        """
        if group.tokenless:
            raise AdapterError("these episodes ran on a chat API, so they have no tokens to train on; use an engine")
        self._attempt_count += 1
        successes = [trajectory for trajectory in group.trajectories if group.status == trajectory.status == "ok"]
        has_failures = len(successes) < self.missing_count
        for trajectory in successes:
            destination = self._multi_segment_trajectories if self._needs_replacement(trajectory) else self.trajectories
            destination.append(trajectory)
        is_last_attempt = self._attempt_count >= self._max_attempts
        while is_last_attempt and self.missing_count and self._multi_segment_trajectories:
            self.trajectories.append(self._multi_segment_trajectories.pop())
        if not (self.missing_count and has_failures):
            return
        failure = _get_first_failure(group)
        row_description = reprlib.repr(self._task.get("args") or self._task.get("prompt"))
        summary = (
            f"{self.missing_count} of {self._group_size} episodes of {row_description} "
            f"failed in attempt {self._attempt_count} (task {group.task_id})"
        )
        if is_last_attempt or failure.code in _NON_RETRYABLE_CODES:
            raise AdapterError(f"{summary}: {failure.code}: {failure.message}")
        logger.warning("%s and will be retried: %s: %s", summary, failure.code, failure.message)


def _get_first_failure(group: Group) -> Failure:
    failures = get_failures(group)
    if failures:
        return failures[0]
    return group.error or Failure(group.status, f"the group's status is {group.status}")


class _PendingGroup:
    """One group whose episodes are awaited by separate calls. It starts `run(self)` as an asyncio task."""

    def __init__(self, run: Callable[["_PendingGroup"], Awaitable[list[Trajectory]]]) -> None:
        self.caller_count = 0
        self._waiter_count = 0
        self.task = asyncio.ensure_future(run(self))

    def add_waiter(self) -> int:
        """Register a call, and return the index of its episode in the group."""
        self.caller_count += 1
        self._waiter_count += 1
        return self.caller_count - 1

    def remove_waiter(self) -> bool:
        """Unregister a call. If it was the last one and `task` is unfinished, cancel `task` and return True."""
        self._waiter_count -= 1
        return self._waiter_count == 0 and self.task.cancel()


class EpisodeDispatcher:
    """Runs episodes on the service for an asynchronous trainer.

    One reader task pulls the run's groups for all waiting calls. Cancelling a call cancels its task at the service.
    An instance must be used from a single event loop.

    Args:
        source: The service to use.
        get_trainer_state: Returns the trainer's current policy version, LoRA adapter and engines. None if the
            weights are published through the service.
        single_segment: Whether the trainer accepts only one segment per episode. See `GroupRequest`.
    """

    def __init__(self, source: Source, get_trainer_state: GetTrainerState | None, single_segment: bool = False) -> None:
        self._single_segment = single_segment
        self._episode_counts = Counter(replaced_episodes=0, partial_episodes=0)
        self._next_warning_count = 1
        self._run_lock = asyncio.Lock()
        self._source = source
        self._client = EngineAdminClient(source.url, source.make_run_name())
        self._synchronizer = PolicySynchronizer(source, self._client, get_trainer_state)
        self._request_slots = asyncio.Semaphore(_MAX_CONCURRENT_REQUESTS)
        self._joinable_groups: dict[Hashable, _PendingGroup] = {}
        self._futures_by_task_id: dict[str, asyncio.Future[Group]] = {}
        self._reader_task: asyncio.Task[None] | None = None
        self._cursor = 0

    @property
    def run_name(self) -> str:
        """The name of the run to which the tasks are submitted."""
        return self._client.run

    async def run_group(self, task: Mapping[str, Any], group_size: int) -> list[Trajectory]:
        """Return `group_size` successful trajectories of `task`, retrying the episodes that fail."""
        request = GroupRequest(task, group_size, self._source.tries, self._single_segment)
        while request.missing_count:
            await self._configure_run()
            await self._synchronizer.synchronize()
            request.add_group(await self._run_task(request.make_task()))
        self._record_episode_counts(request.count_multi_segment_episodes())
        return request.trajectories

    def get_metrics(self) -> dict[str, float]:
        """Return the cumulative counts of episodes that had too many segments, for the trainer's logger."""
        return {f"service/{name}": float(count) for name, count in self._episode_counts.items()}

    async def run_groups(self, tasks_and_sizes: Iterable[tuple[Mapping[str, Any], int]]) -> list[Trajectory]:
        """Run the groups concurrently, and return their trajectories in order. The first error cancels the rest."""
        try:
            async with asyncio.TaskGroup() as task_group:
                futures = [task_group.create_task(self.run_group(task, size)) for task, size in tasks_and_sizes]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [trajectory for future in futures for trajectory in future.result()]

    async def run_episode(
        self, group_key: Hashable, task: Mapping[str, Any], group_size: int | None = None
    ) -> Trajectory:
        """Return one trajectory of a group, for trainers that request each episode in a separate call.

        Args:
            group_key: Calls with the same key share one group.
            task: The group's task. Only that of the first call is used.
            group_size: If set, the first call starts this many episodes, because a trainer may delay the other calls
                until the first returns. If None, the group consists of the calls within `_GROUPING_WINDOW_S`.
        """
        group = self._joinable_groups.get(group_key)
        if group is None:
            group = _PendingGroup(lambda pending: self._run_pending_group(group_key, pending, task, group_size))
            self._joinable_groups[group_key] = group
        index = group.add_waiter()
        if group.caller_count == group_size:
            self._seal_group(group_key, group)
        try:
            trajectories = await asyncio.shield(group.task)
            return trajectories[index]
        finally:
            was_cancelled = group.remove_waiter()
            if was_cancelled:
                self._seal_group(group_key, group)
                await asyncio.wait([group.task])

    async def close(self) -> None:
        """Stop the reader task and close the HTTP client."""
        if self._reader_task:
            self._reader_task.cancel()
            await asyncio.wait([self._reader_task])
        await self._client.close()

    def _record_episode_counts(self, counts: Counter[str]) -> None:
        self._episode_counts.update(counts)
        if self._episode_counts.total() >= self._next_warning_count:
            self._next_warning_count = 2 * self._episode_counts.total()
            logger.warning(
                "the trainer accepts one segment per episode: so far, %(replaced_episodes)d episodes with several were "
                "replaced, and %(partial_episodes)d were trained on their first segment only. To avoid this, use "
                '"context": "append" without "condense"',
                dict(self._episode_counts),
            )

    async def _configure_run(self) -> None:
        """If no task is outstanding, make sure that the run exists with its policy: the store may be a new one."""
        async with self._run_lock:
            if self._futures_by_task_id:
                return
            run = await self._client.configure(policy=self._source.policy)
            if self._client.run_id not in (None, run.run_id):
                await self._client.delete_run()  # This also discards the client's id of the previous run.
                self._cursor = 0

    async def _run_pending_group(
        self, group_key: Hashable, group: _PendingGroup, task: Mapping[str, Any], group_size: int | None
    ) -> list[Trajectory]:
        if group_size is None:
            await asyncio.sleep(_GROUPING_WINDOW_S)
            self._seal_group(group_key, group)
        return await self.run_group(task, group_size or group.caller_count)

    def _seal_group(self, group_key: Hashable, group: _PendingGroup) -> None:
        """Stop adding calls to `group`, so that the next call with `group_key` starts a new group."""
        if self._joinable_groups.get(group_key) is group:
            del self._joinable_groups[group_key]

    async def _run_task(self, task: dict[str, Any]) -> Group:
        """Submit `task` and wait for its group. On cancellation, also cancel the task at the service."""
        future = asyncio.Future[Group]()
        self._futures_by_task_id[task["id"]] = future
        submission = asyncio.create_task(self._submit_task(task))
        try:
            await asyncio.shield(submission)
            if self._reader_task is None or self._reader_task.done():
                self._reader_task = asyncio.create_task(self._read_groups())
            return await future
        except asyncio.CancelledError:
            with contextlib.suppress(RolloutError, TimeoutError):
                async with asyncio.timeout(_CANCEL_TIMEOUT_S):
                    await submission  # Otherwise the cancellation could reach the service before the task does.
                    async with self._request_slots:
                        await self._client.cancel([task["id"]])
            raise
        finally:
            self._futures_by_task_id.pop(task["id"], None)

    async def _submit_task(self, task: dict[str, Any]) -> None:
        async with self._request_slots:
            await self._client.submit([task])

    async def _read_groups(self) -> None:
        """Pull groups and resolve their futures until none is left. A read error fails all of the futures."""
        sync_task = asyncio.create_task(self._synchronizer.run_sync_loop())
        try:
            while self._futures_by_task_id:
                page = await self._client.pull(self._cursor, wait_s=_LONG_POLL_TIMEOUT_S)
                if page.groups:
                    await self._client.ack(page.cursor)
                self._cursor = page.cursor
                for group in page.groups:
                    future = self._futures_by_task_id.pop(group.task_id, None)
                    if future is not None and not future.done():
                        future.set_result(group)
        except Exception as error:
            for future in self._futures_by_task_id.values():
                if not future.done():
                    future.set_exception(error)
        finally:
            sync_task.cancel()


_dispatchers_by_loop = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, dict[Hashable, EpisodeDispatcher]]()


def get_shared_dispatcher(
    source: Source, engine_owner: Hashable, get_trainer_state: GetTrainerState, single_segment: bool
) -> EpisodeDispatcher:
    """Return a cached dispatcher for the running event loop, for trainer hooks that cannot store one between calls.

    Args:
        source: The service to use. It is part of the cache key.
        engine_owner: Identifies the trainer's set of engines. It is the other part of the cache key.
        get_trainer_state: Used only if the dispatcher does not exist yet.
        single_segment: Likewise. `EpisodeDispatcher` documents both.
    """
    dispatchers = _dispatchers_by_loop.setdefault(asyncio.get_running_loop(), {})
    key = (source, engine_owner)
    if key not in dispatchers:
        dispatchers[key] = EpisodeDispatcher(source, get_trainer_state, single_segment)
    return dispatchers[key]

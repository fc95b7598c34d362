"""Claims tasks and keeps a bounded number of episodes in flight. Each claimed task is published or released."""

import asyncio
import contextlib
import functools
import logging
from collections import Counter
from collections.abc import Callable

import msgspec

from rollout_client.types import Failure, Group

from ..backends import GenerationBackend
from ..cluster import Heartbeat
from ..engines.scheduler import RunShare
from ..errors import format_exception
from ..policy.gate import PolicyRegistry
from ..runtime.logs import bind_log_fields
from ..runtime.supervisor import wait_for_event
from ..runtime.throttle import EventLoopThrottle
from ..settings import Settings
from ..store import CLAIM_REVOKED, TASK_QUEUED, Store, StoreUnavailableError, claims
from ..store.claims import ClaimKey, ClaimLimits, TaskClaim
from ..store.retry import STORE_RETRY_INTERVAL_S, retry_store_call
from ..store.tasks import TaskResult
from ..task import Task
from .group_runner import GroupRunner
from .publisher import GroupPublisher

log = logging.getLogger(__name__)
_CANCEL_TIMEOUT_S = 5


class TaskDispatcher:
    """Claims the tasks that `backend` can serve, runs them on `runner`, and passes their groups to `publisher`."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        heartbeat: Heartbeat,
        runner: GroupRunner,
        publisher: GroupPublisher,
        throttle: EventLoopThrottle,
        backend: GenerationBackend,
        policies: PolicyRegistry,
    ) -> None:
        self.episode_count = 0
        self._settings = settings
        self._store = store
        self._heartbeat = heartbeat
        self._runner = runner
        self._publisher = publisher
        self._throttle = throttle
        self._backend = backend
        self._policies = policies
        self._waiting_episode_count = 0
        """The episodes that wait for an instance. They leave `max_episodes` free for other runs."""
        self._claims: set[ClaimKey] = set()
        """A claim stays here until its group is stored."""
        self._claim_counts_by_crash_count: Counter[int] = Counter()
        self._episode_counts_by_run: Counter[int] = Counter()
        self._running_tasks: dict[ClaimKey, asyncio.Task[None]] = {}
        self._has_capacity = asyncio.Event()
        self._has_capacity.set()
        self._get_run_share = functools.lru_cache(1024)(lambda run_key, policy_name: RunShare(policy_name=policy_name))

    async def run_dispatch_loop(self) -> None:
        """Claim and start tasks while fewer than `max_episodes` are in flight. Cancel this to stop claiming."""
        with self._store.watch(TASK_QUEUED) as task_queued:
            while True:
                await self._has_capacity.wait()
                await self._backend.available.wait()
                await self._publisher.can_store.wait()
                if not self._has_capacity.is_set():
                    continue
                task_queued.clear()
                new_claims = await self._claim_tasks()
                for claim in new_claims:
                    self._start_task(claim)
                if not new_claims:
                    await task_queued.wait()

    async def run_revocation_loop(self) -> None:
        """Cancel the tasks whose claims were revoked, by a cancel request or by the expiry of the lease."""
        with self._store.watch(CLAIM_REVOKED) as claim_revoked:
            while True:
                claim_revoked.clear()
                running_tasks = dict(self._running_tasks)
                valid_keys = await retry_store_call(lambda: self._store.read(claims.get_claims, self._store.replica_id))
                for key in running_tasks.keys() - valid_keys:
                    running_tasks[key].cancel()
                await wait_for_event(claim_revoked, self._settings.lease_s / 3)

    async def drain(self, timeout_s: float) -> None:
        """Give running tasks `timeout_s` to finish, store their groups, and cancel the rest."""
        try:
            if self._running_tasks:
                log.info("waiting up to %g s for %d running tasks", timeout_s, len(self._running_tasks))
                await asyncio.wait(self._running_tasks.values(), timeout=timeout_s)
        finally:
            unfinished = list(self._running_tasks.values())
            if unfinished:
                log.info("requeueing %d unfinished tasks", len(unfinished))
                for task in unfinished:
                    task.cancel()
                await asyncio.wait(unfinished, timeout=_CANCEL_TIMEOUT_S)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._publisher.wait_until_empty(), _CANCEL_TIMEOUT_S)

    async def _claim_tasks(self) -> list[TaskClaim]:
        if not self._heartbeat.can_claim_tasks:
            return []
        store = self._store
        policies = list(self._policies)
        # The waiting episodes of one paused policy must not use up the max_episodes that all policies share.
        runnable = [policy for policy in policies if len(policies) == 1 or not policy.paused]
        limits = ClaimLimits(
            free_episodes=self._get_free_episode_count(),
            max_run_episodes=self._settings.max_episodes,
            episode_counts_by_run=dict(self._episode_counts_by_run),
            claim_counts_by_crash_count=dict(self._claim_counts_by_crash_count),
            active_replica_count=self._heartbeat.active_replica_count,
            policy_names={policy.name for policy in runnable if self._backend.can_serve(policy.name)},
        )
        try:
            return await store.write(claims.claim_tasks, store.replica_id, limits, self._settings.max_unacked_bytes)
        except StoreUnavailableError:
            await asyncio.sleep(STORE_RETRY_INTERVAL_S)
            # The transaction may have been committed, which would leave claims on tasks that nobody runs.
            known_keys = frozenset(self._claims)
            await retry_store_call(lambda: store.write(claims.release_claims, store.replica_id, known_keys))
            store.wake(TASK_QUEUED)
            return []

    def _start_task(self, claim: TaskClaim) -> None:
        task_episode_count = 0

        def update_episode_count(change: int) -> None:
            nonlocal task_episode_count
            task_episode_count += change
            self._update_episode_count(claim.run, change)

        def handle_task_end(task: asyncio.Task[None]) -> None:
            update_episode_count(-task_episode_count)
            del self._running_tasks[claim.key]
            if task.cancelled():
                self._release_claim(claim)

        self._claims.add(claim.key)
        self._claim_counts_by_crash_count[claim.crashes] += 1
        update_episode_count(claim.episodes)
        self._running_tasks[claim.key] = asyncio.create_task(self._run_task(claim, update_episode_count))
        self._running_tasks[claim.key].add_done_callback(handle_task_end)

    def _release_claim(self, claim: TaskClaim) -> None:
        self._claims.remove(claim.key)
        self._claim_counts_by_crash_count[claim.crashes] -= 1
        # The limits on new claims depend on the current ones.
        if self._heartbeat.active_replica_count > 1 or claim.crashes or not self._claims:
            self._store.wake(TASK_QUEUED)

    def _update_episode_count(self, run_key: int, change: int) -> None:
        self.episode_count += change
        previous_count = self._episode_counts_by_run[run_key]
        self._episode_counts_by_run[run_key] += change
        if previous_count >= self._settings.max_episodes > previous_count + change:
            self._store.wake(TASK_QUEUED)
        if not self._episode_counts_by_run[run_key]:
            del self._episode_counts_by_run[run_key]
        self._update_capacity()

    def _update_waiting_count(self, change: int) -> None:
        self._waiting_episode_count += change
        self._update_capacity()

    def _get_free_episode_count(self) -> int:
        return self._settings.max_episodes - self.episode_count + self._waiting_episode_count

    def _update_capacity(self) -> None:
        if self._get_free_episode_count() > 0:
            self._has_capacity.set()
        else:
            self._has_capacity.clear()

    async def _run_task(self, claim: TaskClaim, update_episode_count: Callable[[int], None]) -> None:
        bind_log_fields(run=claim.run_name, task=claim.task_id)
        await self._throttle.wait()
        run_share = self._get_run_share(claim.run, claim.policy)
        run_share.set_priority(claim.priority)
        epoch = 0
        task: Task | None = None
        try:
            task = Task.model_validate(msgspec.json.decode(claim.spec))
            group, epoch = await self._runner.run_group(
                claim.task_id, task, run_share, update_episode_count, self._update_waiting_count
            )
        except Exception as error:
            log.exception("task %s failed", claim.task_id)
            group = Group(task_id=claim.task_id, status="failed", error=Failure("internal", format_exception(error)))
            if task:
                group.env = task.env
                group.metadata = task.metadata
        self._publisher.enqueue(TaskResult(claim, group, epoch), functools.partial(self._release_claim, claim))

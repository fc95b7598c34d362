"""Claims on unfinished tasks. Each claim increments the task's fence, so that an earlier claim can no longer end it."""

import math
import time
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import sqlalchemy as sql

from ..policy.state import DEFAULT_POLICY
from .runs import lock_all_runs
from .tables import queue, replicas, runs, tasks
from .transaction import TASK_QUEUED, Transaction

SUSPECTED_CRASH_COUNT = 2
"""A task that was running during this many crashes is a suspected poison task. One crash usually has another cause."""
ISOLATION_CRASH_COUNT = 3
"""A task that was running during this many crashes runs alone on its replica."""
_MAX_SUSPECTED_TASKS = 8
_MAX_CLAIMS_PER_TRANSACTION = 2000

_SELECT_OPEN_RUNS = (
    sql.select(runs.c.key, runs.c.name, runs.c.priority, runs.c.policy, runs.c.max_ahead, runs.c.claimed_at)
    .add_columns((runs.c.last_seq - runs.c.acked).label("unacked_count"))
    .add_columns((runs.c.submitted - runs.c.last_seq).label("pending_count"))
    .where(runs.c.submitted > runs.c.last_seq, runs.c.unacked_bytes < sql.bindparam("max_unacked"))
    .order_by(runs.c.key)
)
_LOCK_OPEN_RUNS = _SELECT_OPEN_RUNS.with_for_update()
_SELECT_REPLICA = sql.select(replicas.c.name).where(replicas.c.name == sql.bindparam("owner"))
# This lock prevents the row's deletion, but not the renewal of its lease.
_LOCK_REPLICA_KEY = _SELECT_REPLICA.with_for_update(read=True, key_share=True)
_COUNT_RUNNING = sql.select(sql.func.count()).where(queue.c.run == sql.bindparam("run"), queue.c.owner.is_not(None))
_LOCK_WAITING = (
    sql.select(queue.c.task, queue.c.run, queue.c.episodes, queue.c.fence, queue.c.crashes)
    .where(queue.c.run == sql.bindparam("run"), queue.c.owner.is_(None), queue.c.crashes < sql.bindparam("crashes"))
    .order_by(queue.c.run, queue.c.task)
    .limit(sql.bindparam("count"))
    .with_for_update(skip_locked=True)
)
_SET_OWNER = queue.update().where(queue.c.task.in_(sql.bindparam("keys"))).values(fence=queue.c.fence + 1)
_LOCK_FREE_RUNS = sql.select(runs.c.key).where(runs.c.key.in_(sql.bindparam("keys"))).with_for_update(skip_locked=True)
_SET_CLAIM_TIME = runs.update().where(runs.c.key.in_(_LOCK_FREE_RUNS.correlate(None)))
_SELECT_SPECS = sql.select(tasks.c.key, tasks.c.task_id, tasks.c.spec).where(tasks.c.key.in_(sql.bindparam("keys")))

ClaimKey = tuple[int, int]
"""A task's key and its fence."""


class TaskClaim(NamedTuple):
    """A replica's right to end the task with the key `task`, while the task's fence equals `fence`."""

    task: int
    fence: int
    run: int
    run_name: str
    priority: float
    policy: str
    episodes: int
    crashes: int
    task_id: str
    spec: bytes

    @property
    def key(self) -> ClaimKey:
        return self.task, self.fence


class ClaimLimits(NamedTuple):
    """The state of a replica that determines which tasks it may claim."""

    free_episodes: int
    episode_counts_by_run: Mapping[int, int] = {}
    claim_counts_by_crash_count: Mapping[int, int] = {}
    active_replica_count: int = 1
    """No replica claims more than an equal share of the tasks."""
    policy_names: Collection[str] = (DEFAULT_POLICY,)
    """The policies that it can sample from."""
    max_run_episodes: float = math.inf
    """A run with this many episodes gets no more claims, even if they all wait and so leave `free_episodes` free."""


def claim_tasks(transaction: Transaction, owner: str, limits: ClaimLimits, max_unacked: int) -> list[TaskClaim]:
    """Claim waiting tasks for the replica `owner`, from runs with fewer than `max_unacked` unacknowledged bytes.

    Within a run, the oldest tasks come first. Each next task is from the run with the fewest episodes for its priority.
    """
    open_runs = transaction.sql.execute(_SELECT_OPEN_RUNS, {"max_unacked": max_unacked}).all()
    if any(run.max_ahead is not None for run in open_runs):  # Replicas must count toward this limit one at a time.
        open_runs = transaction.sql.execute(_LOCK_OPEN_RUNS, {"max_unacked": max_unacked}).all()
    open_runs = [run for run in open_runs if run.policy in limits.policy_names]
    if not open_runs or transaction.sql.scalar(_LOCK_REPLICA_KEY, {"owner": owner}) is None:
        return []
    rows = _select_tasks(transaction, sorted(open_runs, key=lambda run: run.claimed_at), limits)
    if not rows:
        return []
    keys = [row.task for row in rows]
    transaction.sql.execute(_SET_OWNER, {"keys": keys, "owner": owner})
    if len(open_runs) > 1:
        transaction.sql.execute(_SET_CLAIM_TIME, {"keys": list({row.run for row in rows}), "claimed_at": time.time()})
    specs = {row.key: (row.task_id, row.spec) for row in transaction.sql.execute(_SELECT_SPECS, {"keys": keys})}
    run_fields = {run.key: (run.key, run.name, run.priority, run.policy) for run in open_runs}
    return [
        TaskClaim(row.task, row.fence + 1, *run_fields[row.run], row.episodes, row.crashes, *specs[row.task])
        for row in rows
    ]


def get_claims(transaction: Transaction, owner: str) -> set[ClaimKey]:
    rows = transaction.sql.execute(sql.select(queue.c.task, queue.c.fence).where(queue.c.owner == owner))
    return {(row.task, row.fence) for row in rows}


def release_claims(transaction: Transaction, owner: str, retained: Collection[ClaimKey] = ()) -> None:
    """Requeue the tasks that `owner` has claimed, except for the `retained` claims."""
    lock_all_runs(transaction)
    transaction.sql.execute(_SELECT_REPLICA.with_for_update(), {"owner": owner})  # Waits for a claim being committed.
    released = [{"released": task} for task, _ in get_claims(transaction, owner).difference(retained)]
    if released:
        requeue = queue.update().where(queue.c.task == sql.bindparam("released")).values(owner=None)
        transaction.sql.execute(requeue, released)
        transaction.changed.add(TASK_QUEUED)


def _select_tasks(transaction: Transaction, open_runs: list[Any], limits: ClaimLimits) -> list[Any]:
    """Lock and return the queue's rows that a replica with these `limits` should claim."""
    claim_counts = limits.claim_counts_by_crash_count
    if any(count for crash_count, count in claim_counts.items() if crash_count >= ISOLATION_CRASH_COUNT):
        return []
    claim_count = sum(claim_counts.values())
    suspected_count = claim_counts.get(SUSPECTED_CRASH_COUNT, 0)
    free_episodes = limits.free_episodes
    max_tasks = min(free_episodes, _MAX_CLAIMS_PER_TRANSACTION)
    if limits.active_replica_count > 1:
        runnable_count = sum(min(run.pending_count, _get_lookahead(run)) for run in open_runs)
        max_tasks = min(max_tasks, math.ceil(runnable_count / limits.active_replica_count) - claim_count)
    crash_limit = SUSPECTED_CRASH_COUNT if suspected_count >= _MAX_SUSPECTED_TASKS else 2**31 - 1

    candidates = []
    for run_index, run in enumerate(open_runs):
        episode_count = limits.episode_counts_by_run.get(run.key, 0)
        if episode_count >= limits.max_run_episodes:
            continue
        count = max_tasks
        if run.max_ahead is not None:
            count = min(count, _get_lookahead(run) - (transaction.sql.scalar(_COUNT_RUNNING, {"run": run.key}) or 0))
        parameters = {"run": run.key, "count": max(0, count), "crashes": crash_limit}
        for row in transaction.sql.execute(_LOCK_WAITING, parameters):
            if episode_count >= limits.max_run_episodes:
                break
            candidates.append((episode_count / run.priority, run_index, row))
            episode_count += row.episodes

    selected: list[Any] = []
    for _, _, row in sorted(candidates)[:max_tasks]:
        if row.crashes >= ISOLATION_CRASH_COUNT:  # No later task is claimed, so that this replica becomes idle.
            return selected if selected or claim_count else [row]
        if row.crashes == SUSPECTED_CRASH_COUNT:
            suspected_count += 1
            if suspected_count > _MAX_SUSPECTED_TASKS:
                break
        selected.append(row)
        free_episodes -= row.episodes
        if free_episodes <= 0:
            break
    return selected


def _get_lookahead(run: Any) -> int:
    """Return how many tasks of `run` may be running without exceeding its `max_ahead`."""
    return int(run.pending_count if run.max_ahead is None else max(0, run.max_ahead - run.unacked_count))

"""Queries that submit and finish tasks. Each task finishes exactly once, with a result or by cancellation."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec
import sqlalchemy as sql

from rollout_client.types import Failure, Group, GroupStatus, Receipt

from ..errors import ApiError
from . import policy, runs, summary
from .claims import TaskClaim
from .encoding import EncodedGroup, encode_body, encode_group
from .groups import remove_tokens
from .tables import groups, log, queue, tasks, version_stats
from .tables import runs as run_table
from .transaction import CLAIM_REVOKED, TASK_QUEUED, Transaction, get_task_topic

T = TypeVar("T")
_MAX_TASK_TOPICS = 256
_SELECT_BY_IDS = sql.select(tasks.c.task_id, tasks.c.digest, tasks.c.key).where(
    tasks.c.run == sql.bindparam("run"), tasks.c.task_id.in_(sql.bindparam("ids"))
)
_SELECT_FENCES = sql.select(queue.c.task, queue.c.fence, queue.c.owner).where(queue.c.task.in_(sql.bindparam("keys")))
_INSERT_BODY = groups.insert()
_INSERT_LOG_ROW = log.insert()
_INCREMENT_VERSION_STATS = (
    version_stats.update()
    .where(version_stats.c.run == sql.bindparam("run_key"), version_stats.c.version == sql.bindparam("at_version"))
    .values(
        {name: version_stats.c[name] + sql.bindparam(f"add_{name}") for name in ("groups", "rewards", "reward_sum")}
    )
)
_DELETE_FROM_QUEUE = queue.delete().where(queue.c.task == sql.bindparam("task_key"))
_MARK_FINISHED = (
    tasks.update().where(tasks.c.key == sql.bindparam("task_key")).values(seq=sql.bindparam("group_seq"), spec=None)
)
_LOCK_RUNS = (
    run_table.select().where(run_table.c.key.in_(sql.bindparam("keys"))).order_by(run_table.c.key).with_for_update()
)


class NewTask(NamedTuple):
    """A validated task. `spec` is its JSON, and `digest` is a hash of its content that detects resubmission."""

    task_id: str
    digest: bytes
    episodes: int
    spec: bytes


class TaskResult(NamedTuple):
    """The group that a replica produced under `claim`."""

    claim: TaskClaim
    group: Group
    epoch: int
    """The policy epoch at which the group was last checked to contain no rolled-back tokens."""


class EncodedResult(NamedTuple):
    """A `TaskResult` whose group has been encoded, so that its transaction does not have to."""

    claim: TaskClaim
    encoded: EncodedGroup
    epoch: int


class StoredGroup(NamedTuple):
    """A group with its seq assigned, and the name of its run."""

    run: str
    group: Group


class _TaskLabels(msgspec.Struct):
    """The fields of a task that are copied to its group even if it never runs."""

    env: str | None = None
    metadata: dict[str, Any] = {}


def submit_tasks(
    transaction: Transaction, name: str, new_tasks: Sequence[NewTask], max_pending_tasks: int, max_unacked_bytes: int
) -> Receipt:
    """Queue `new_tasks` in the run `name`, all or none, and create the run if necessary.

    A task with a known id and the same digest is reported as a duplicate. Raise ApiError if a known id has a different
    digest, if the run is closed, or at the limits `max_pending_tasks` and `max_unacked_bytes`.
    """
    run = runs.get_or_create_run(transaction, name)
    digests = {row.task_id: row.digest for row in _select_tasks(transaction, run, [task.task_id for task in new_tasks])}
    unique_tasks = []
    duplicates = []
    for index, task in enumerate(new_tasks):
        if task.task_id not in digests:
            digests[task.task_id] = task.digest
            unique_tasks.append(task)
        elif digests[task.task_id] == task.digest:
            duplicates.append(task.task_id)
        else:
            field = f"tasks[{index}].id"
            message = (
                f"{field}: {task.task_id!r} is already the id of a different task in this run; "
                "use a new id, and keep a dataset's row id in metadata"
            )
            raise ApiError(409, "id_conflict", message, field)
    if unique_tasks:
        _check_run_accepts_tasks(transaction, run, len(unique_tasks), max_pending_tasks, max_unacked_bytes)
        rows = [
            {"run": run.key, "task_id": task.task_id, "digest": task.digest, "spec": task.spec} for task in unique_tasks
        ]
        inserted = transaction.sql.execute(tasks.insert().returning(tasks.c.task_id, tasks.c.key), rows)
        keys = {row.task_id: row.key for row in inserted}
        queue_rows = [{"task": keys[task.task_id], "run": run.key, "episodes": task.episodes} for task in unique_tasks]
        transaction.sql.execute(queue.insert(), queue_rows)
        runs.update_run(transaction, run, submitted=run.submitted + len(unique_tasks))
        transaction.changed.add(TASK_QUEUED)
        transaction.adds_data = True
    return Receipt([task.task_id for task in new_tasks], duplicates, run.last_seq, run.run_id)


def finish_tasks(transaction: Transaction, results: Sequence[EncodedResult]) -> list[StoredGroup]:
    """Store the groups of `results`. Drop a result if its claim was revoked or its task has already finished."""
    transaction.adds_data = True
    locked_runs = transaction.sql.execute(_LOCK_RUNS, {"keys": list({result.claim.run for result in results})}).all()
    fence_rows = transaction.sql.execute(_SELECT_FENCES, {"keys": [result.claim.task for result in results]})
    fences = {row.task: row.fence for row in fence_rows if row.owner}
    groups_by_task: dict[int, dict[int, EncodedGroup]] = defaultdict(dict)
    policies = {name: policy.get_policy(transaction, name) for name in {result.claim.policy for result in results}}
    for claim, encoded, epoch in results:
        if fences.get(claim.task) == claim.fence:
            current_policy = policies[claim.policy]
            is_rolled_back = current_policy.rollbacks and current_policy.is_rolled_back(
                (epoch, version) for version in encoded.statistics.versions
            )
            groups_by_task[claim.run][claim.task] = (
                encode_group(remove_tokens(encoded.group, "stale")) if is_rolled_back else encoded
            )
    return [stored for run in locked_runs for stored in _store_groups(transaction, run, groups_by_task[run.key])]


def cancel_tasks(transaction: Transaction, name: str, task_ids: Sequence[str] | None) -> list[str]:
    """Cancel `task_ids` in the run `name`, or all its tasks if None. Return the ids that this call cancelled."""
    run = runs.get_run(transaction, name, lock=True)
    if task_ids is None:
        # Queued and running tasks have separate partial indexes. The union uses both, and so reads only this run.
        select_keys = sql.select(queue.c.task).where(queue.c.run == run.key)
        select_unfinished = sql.union_all(
            select_keys.where(queue.c.owner.is_(None)), select_keys.where(queue.c.owner.is_not(None))
        )
        keys = list(transaction.sql.scalars(select_unfinished))
    else:
        keys_by_id = {row.task_id: row.key for row in _select_tasks(transaction, run, task_ids)}
        for task_id in task_ids:
            if task_id not in keys_by_id:
                message = f"task_ids: run {name!r} has no task {task_id!r}; nothing was cancelled"
                raise ApiError(404, "unknown_task", message, "task_ids")
        keys = list(keys_by_id.values())
    transaction.changed.add(CLAIM_REVOKED)
    return [stored.group.task_id for stored in finish_without_running(transaction, run, keys, None)]


def finish_without_running(
    transaction: Transaction, run: runs.RunRow, keys: list[int], failure: Failure | None
) -> list[StoredGroup]:
    """Finish the unfinished tasks among `keys` as failed with `failure`, or as cancelled if it is None.

    The caller must have locked `run`.
    """
    groups_by_task: dict[int, EncodedGroup] = {}
    for chunk in _split_into_chunks(sorted(keys)):
        unfinished = tasks.select().where(tasks.c.key.in_(chunk), tasks.c.seq.is_(None)).order_by(tasks.c.key)
        for row in transaction.sql.execute(unfinished):
            groups_by_task[row.key] = encode_group(make_empty_group(row.task_id, row.spec, failure))
    return _store_groups(transaction, run, groups_by_task)


def make_empty_group(task_id: str, spec: bytes, failure: Failure | None) -> Group:
    """Return a group without trajectories for the task `spec`: failed with `failure`, or cancelled if it is None."""
    task = msgspec.json.decode(spec, type=_TaskLabels)
    status: GroupStatus = "failed" if failure else "cancelled"
    return Group(task_id=task_id, status=status, error=failure, env=task.env, metadata=task.metadata)


def import_groups(transaction: Transaction, name: str, imported_groups: Sequence[Group]) -> None:
    """Append `imported_groups`, for example from a file, to the run `name`, and close the run."""
    run = runs.get_or_create_run(transaction, name)
    # Negative keys match no task.
    _store_groups(transaction, run, {-index: encode_group(group) for index, group in enumerate(imported_groups, 1)})
    runs.update_run(transaction, run, submitted=run.submitted + len(imported_groups), closed=True)


def _store_groups(
    transaction: Transaction, run: runs.RunRow, groups_by_task: dict[int, EncodedGroup]
) -> list[StoredGroup]:
    """Append the groups to the log of `run` and finish their tasks. No other function finishes a task.

    `groups_by_task` maps task keys to groups. Each seq is derived from the locked row `run`, so there are no gaps.
    """
    if not groups_by_task:
        return []
    stats = Counter(run.stats)
    now = transaction.now()
    stored = []
    body_rows = []
    log_rows = []
    increments_by_version = defaultdict[int, Counter[str]](Counter)
    total_bytes = 0
    for seq, encoded in enumerate(groups_by_task.values(), run.last_seq + 1):
        group = msgspec.structs.replace(encoded.group, seq=seq)
        statistics = encoded.statistics
        rewards = statistics.rewards
        versions = statistics.versions
        if versions:
            increments: dict[str, Any] = {"groups": 1, "rewards": len(rewards), "reward_sum": sum(rewards)}
            increments_by_version[min(versions)].update(increments)
        if run.drop_uniform and group.status == "ok" and len(rewards) > 1 and len(set(rewards)) == 1:
            group = remove_tokens(group, "filtered")
            versions = set()
            body = encode_body(group)
        else:
            body = encoded.make_body(seq)
        primary_key = {"run": run.key, "seq": seq}
        version_range = {"oldest": min(versions, default=None), "newest": max(versions, default=None)}
        body_rows.append(primary_key | {"body": body})
        total_bytes += len(body)
        columns = summary.get_log_columns(group, statistics)
        log_rows.append(primary_key | version_range | columns | {"bytes": len(body), "finished_at": now})
        summary.update_run_stats(stats, group, statistics)
        stored.append(StoredGroup(run.name, group))
    task_rows = [{"task_key": key, "group_seq": seq} for seq, key in enumerate(groups_by_task, run.last_seq + 1)]
    transaction.sql.execute(_INSERT_BODY, body_rows)
    transaction.sql.execute(_INSERT_LOG_ROW, log_rows)
    transaction.sql.execute(_MARK_FINISHED, task_rows)
    transaction.sql.execute(_DELETE_FROM_QUEUE, [{"task_key": key} for key in groups_by_task])
    _increment_version_stats(transaction, run, increments_by_version)
    unacked_bytes = run.unacked_bytes + total_bytes
    runs.update_run(transaction, run, last_seq=run.last_seq + len(stored), unacked_bytes=unacked_bytes, stats=stats)
    transaction.changed.add(run.name)
    if len(stored) > _MAX_TASK_TOPICS:
        transaction.changed.add(get_task_topic(run.name))
    else:
        transaction.changed.update(get_task_topic(run.name, item.group.task_id) for item in stored)
    return stored


def _increment_version_stats(
    transaction: Transaction, run: runs.RunRow, increments_by_version: dict[int, Counter[str]]
) -> None:
    for version, increments in increments_by_version.items():
        parameters = {f"add_{name}": value for name, value in increments.items()}
        if not transaction.sql.execute(
            _INCREMENT_VERSION_STATS, {"run_key": run.key, "at_version": version, **parameters}
        ).rowcount:
            transaction.sql.execute(version_stats.insert(), {"run": run.key, "version": version, **increments})


def _check_run_accepts_tasks(
    transaction: Transaction, run: runs.RunRow, task_count: int, max_pending_tasks: int, max_unacked_bytes: int
) -> None:
    """Raise ApiError if `run` is closed, or if a limit does not allow `task_count` more tasks."""
    if run.closed:
        raise ApiError(409, "run_closed", f"run {run.name!r} is closed; submit to another run")
    pending = transaction.sql.scalar(sql.select(sql.func.sum(run_table.c.submitted - run_table.c.last_seq))) or 0
    if pending + task_count > max_pending_tasks:
        problem = (
            f"{pending} tasks are pending, and {task_count} more would exceed max_pending_tasks ({max_pending_tasks})"
        )
        raise ApiError(429, "queue_full", f"{problem}; submit again when some have finished")
    if run.unacked_bytes >= max_unacked_bytes:
        problem = (
            f"run {run.name!r} has {run.unacked_bytes} unacknowledged bytes (max_unacked_bytes is {max_unacked_bytes})"
        )
        raise ApiError(429, "unacked_full", f"{problem}; read and ack its groups")


def _select_tasks(transaction: Transaction, run: runs.RunRow, task_ids: Sequence[str]) -> Iterator[Any]:
    for chunk in _split_into_chunks(task_ids):
        yield from transaction.sql.execute(_SELECT_BY_IDS, {"run": run.key, "ids": chunk})


def _split_into_chunks(items: Sequence[T], size: int = 2000) -> Iterator[Sequence[T]]:
    """Split `items` into chunks of `size`, because databases limit the number of parameters per statement."""
    return (items[start : start + size] for start in range(0, len(items), size))

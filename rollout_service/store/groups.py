"""Queries that read, acknowledge and expire a run's groups. A cursor that would skip groups is an error."""

from typing import Literal, NamedTuple

import msgspec
import sqlalchemy as sql

from rollout_client.types import Group, GroupStatus, RunInfo

from ..errors import ApiError
from . import policy, runs
from .encoding import decode_body, encode_body
from .tables import groups, log, queue, tasks
from .tables import runs as run_table
from .transaction import TASK_QUEUED, Transaction

MAX_PAGE_BYTES = 16 * 2**20
_MAX_EXPIRED_PER_RUN = 500


def _in_seq_range(table: sql.Table) -> sql.ColumnElement[bool]:
    """Return the condition `run = :run_key AND :after < seq <= :last_seq` on `table`."""
    after = sql.bindparam("after", type_=sql.BigInteger)
    last_seq = sql.bindparam("last_seq", type_=sql.BigInteger)
    return sql.and_(table.c.run == sql.bindparam("run_key"), table.c.seq > after, table.c.seq <= last_seq)


def _make_stale_condition(
    version: sql.BindParameter[int], max_staleness: sql.BindParameter[int]
) -> sql.ColumnElement[bool]:
    """Return the condition on `log` for a group that was rolled back, or that lags by more than `max_staleness`.

    The lag stops growing when the group is acknowledged. If `max_staleness` is NULL, no lag is too large.
    """
    reference_version = sql.case((log.c.acked_version < version, log.c.acked_version), else_=version)
    return sql.or_(log.c.abandoned, log.c.oldest < reference_version - max_staleness)


_IS_STALE = _make_stale_condition(
    sql.bindparam("policy_version", type_=sql.BigInteger), sql.bindparam("max_staleness", type_=sql.BigInteger)
)
_SELECT_SIZES = sql.select(log.c.bytes).where(_in_seq_range(log)).order_by(log.c.seq)
_SELECT_BODIES = (
    sql.select(groups.c.body, _IS_STALE.label("is_stale"))
    .join(log, sql.and_(log.c.run == groups.c.run, log.c.seq == groups.c.seq))
    .where(_in_seq_range(groups), _in_seq_range(log))
    .order_by(groups.c.seq)
)
_MARK_ACKED = log.update().where(_in_seq_range(log)).returning(log.c.bytes)


class StoredPage(NamedTuple):
    """Consecutive groups of a run, each in its stored form. `cursor` is the seq of the last one."""

    groups: list[bytes]
    cursor: int
    pending: int
    ended: bool
    run_id: str
    must_record_cursor: bool
    """Whether to call `record_read_cursor`, without which `cursor` would be rejected as that of a deleted run."""


class StoredTask(NamedTuple):
    """A task's state and, if it has finished, its group in the stored form."""

    state: Literal["queued", "running", "finished"]
    group: bytes | None


def read_page(
    transaction: Transaction,
    name: str,
    after: int | None,
    limit: int,
    run_id: str | None,
    max_bytes: int | None = None,
    ignore_max_staleness: bool = False,
) -> StoredPage:
    """Return up to `limit` groups of the run `name` that follow the cursor `after`, by default the last ack.

    Only a page of one group can exceed `max_bytes`, by default `MAX_PAGE_BYTES`. If `run_id` is given, it must be the
    ID of this run. With `ignore_max_staleness`, only a rollback makes a group stale.
    """
    run = runs.get_run(transaction, name)
    after = run.acked if after is None else after
    _validate_cursor(run, after, run_id, "after")
    if after < run.expired:
        raise _make_expired_error(run, "after")
    last_seq = after
    page_bytes = 0
    bodies = []
    if after < run.last_seq:
        seq_range = {"run_key": run.key, "after": after, "last_seq": after + limit}
        for body_bytes in transaction.sql.scalars(_SELECT_SIZES, seq_range).all():
            page_bytes += body_bytes
            if page_bytes > (max_bytes or MAX_PAGE_BYTES) and last_seq > after:
                break
            last_seq += 1
        bodies = _read_bodies(transaction, run, after, last_seq, None if ignore_max_staleness else run.max_staleness)
    pending = run.submitted - run.last_seq
    must_record_cursor = run.read_seq < min(last_seq, run.inherited_seq)
    ended = run.closed and last_seq == run.submitted
    return StoredPage(bodies, last_seq, pending, ended, run.run_id, must_record_cursor)


def record_read_cursor(transaction: Transaction, name: str, cursor: int, run_id: str) -> None:
    """Record that the run `name` has returned `cursor` to a reader, if its ID is still `run_id`."""
    run = runs.get_run(transaction, name, lock=True)
    if run.run_id == run_id:
        runs.update_run(transaction, run, read_seq=max(run.read_seq, cursor))


def read_task(transaction: Transaction, name: str, task_id: str) -> StoredTask:
    """Return the state and the group of the task `task_id` in the run `name`."""
    run = runs.get_run(transaction, name)
    query = sql.select(tasks.c.seq, queue.c.owner).outerjoin(queue, queue.c.task == tasks.c.key)
    task = transaction.sql.execute(query.where(tasks.c.run == run.key, tasks.c.task_id == task_id)).first()
    if task is None:
        raise ApiError(404, "unknown_task", f"run {name!r} has no task {task_id!r}")
    if task.seq is None:
        return StoredTask("running" if task.owner else "queued", None)
    if task.seq <= run.expired:
        raise _make_expired_error(run)
    return StoredTask("finished", _read_bodies(transaction, run, task.seq - 1, task.seq, run.max_staleness)[0])


def ack_groups(
    transaction: Transaction, name: str, cursor: int, keep_after: int | None, run_id: str | None, max_unacked_bytes: int
) -> RunInfo:
    """Acknowledge the groups of the run `name` up to `cursor`. A cursor before the last ack has no effect.

    Groups after `keep_after` never expire. Dispatchers are woken if `max_unacked_bytes` or `max_ahead` may have blocked
    the run.
    """
    run = runs.get_run(transaction, name, lock=True)
    _validate_cursor(run, cursor, run_id, "cursor")
    if keep_after is not None:
        _validate_cursor(run, keep_after, run_id, "keep_after")
        if keep_after < run.expired:
            raise _make_expired_error(run, "keep_after")
        runs.update_run(transaction, run, keep_after=keep_after)
    if cursor > run.acked:
        seq_range = {"run_key": run.key, "after": run.acked, "last_seq": cursor, "acked_at": transaction.now()}
        version = policy.get_policy(transaction, run.policy).version
        acked_bytes = sum(transaction.sql.scalars(_MARK_ACKED, seq_range | {"acked_version": version}))
        runs.update_run(transaction, run, acked=cursor, unacked_bytes=run.unacked_bytes - acked_bytes)
        if run.unacked_bytes >= max_unacked_bytes or run.max_ahead is not None:
            transaction.changed.add(TASK_QUEUED)
    return runs.get_run_info(transaction, name)


def expire_groups(transaction: Transaction, retention_s: float, max_count_per_run: int = _MAX_EXPIRED_PER_RUN) -> int:
    """Delete a batch of the groups that were acknowledged at least `retention_s` ago, and return their number."""
    expired_count = 0
    cutoff_time = transaction.now() - retention_s
    candidates = run_table.select().where(run_table.c.acked > run_table.c.expired).order_by(run_table.c.key)
    for run in transaction.sql.execute(candidates.with_for_update(skip_locked=True)).all():
        limits = (run.acked, run.keep_after, run.expired + max_count_per_run)
        seq_range = {
            "run_key": run.key,
            "after": run.expired,
            "last_seq": min(limit for limit in limits if limit is not None),
        }
        select_last_expired = sql.select(sql.func.max(log.c.seq)).where(
            _in_seq_range(log), log.c.acked_at <= cutoff_time
        )
        last_seq = transaction.sql.scalar(select_last_expired, seq_range)
        if last_seq:
            for table in (log, groups):
                transaction.sql.execute(table.delete().where(_in_seq_range(table)), seq_range | {"last_seq": last_seq})
            runs.update_run(transaction, run, expired=last_seq)
            expired_count += last_seq - run.expired
    return expired_count


def get_stale_condition(transaction: Transaction, run: runs.RunRow) -> sql.ColumnElement[bool]:
    """Return the condition on `log` under which a read delivers a group of `run` as stale."""
    version = policy.get_policy(transaction, run.policy).version
    return _make_stale_condition(sql.literal(version, sql.BigInteger), sql.literal(run.max_staleness, sql.BigInteger))


def remove_tokens(group: Group, status: GroupStatus) -> Group:
    """Return a copy of `group` with `status` and without segments. Messages and rewards are kept for statistics."""
    trajectories = [msgspec.structs.replace(trajectory, segments=[]) for trajectory in group.trajectories]
    return msgspec.structs.replace(group, status=status, trajectories=trajectories)


def _read_bodies(
    transaction: Transaction, run: runs.RunRow, after: int, last_seq: int, max_staleness: int | None
) -> list[bytes]:
    """Return the encoded groups with `after < seq <= last_seq`, with the tokens of stale groups removed.

    Staleness is evaluated on each read, because the policy version can advance after a group is stored.
    """
    parameters = {"run_key": run.key, "after": after, "last_seq": last_seq}
    rows = transaction.sql.execute(
        _SELECT_BODIES, parameters | _get_staleness_parameters(transaction, run, max_staleness)
    )
    return [encode_body(remove_tokens(decode_body(row.body), "stale")) if row.is_stale else row.body for row in rows]


def _get_staleness_parameters(
    transaction: Transaction, run: runs.RunRow, max_staleness: int | None
) -> dict[str, int | None]:
    version = 0 if max_staleness is None else policy.get_policy(transaction, run.policy).version
    return {"policy_version": version, "max_staleness": max_staleness}


def _validate_cursor(run: runs.RunRow, cursor: int, run_id: str | None, field: str) -> None:
    """Raise ApiError unless `cursor`, the value of the request field `field`, is a cursor of `run`."""
    is_foreign = run.read_seq < cursor <= run.inherited_seq if run_id is None else run_id != run.run_id
    if is_foreign:
        message = f"cursor {cursor} belongs to an earlier, deleted run named {run.name!r}; read this run from 0"
        raise ApiError(409, "foreign_cursor", message, field if run_id is None else "run_id")
    if cursor > run.last_seq:
        message = (
            f"cursor {cursor} is past the end of run {run.name!r}, whose last seq is {run.last_seq}; "
            "check the run's name and the store"
        )
        raise ApiError(409, "cursor_past_end", message, field)


def _make_expired_error(run: runs.RunRow, field: str | None = None) -> ApiError:
    message = (
        f"the groups of run {run.name!r} up to seq {run.expired} have expired; "
        f"read with after={run.expired}, and ack with keep_after to retain a checkpoint's groups"
    )
    return ApiError(410, "expired", message, field)

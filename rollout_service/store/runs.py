"""Queries that create, read, configure, close and delete runs."""

import uuid
from typing import Any

import sqlalchemy as sql

from rollout_client.types import RunInfo

from ..errors import ApiError
from .tables import deleted_runs, groups, log, queue, runs, tasks, unpurged_runs, version_stats
from .transaction import CLAIM_REVOKED, TASK_QUEUED, Transaction, get_task_topic

RunRow = sql.Row[*tuple[Any, ...]]
_SELECT_RUN = runs.select().where(runs.c.name == sql.bindparam("name"))
_LOCK_RUN = _SELECT_RUN.with_for_update()
_UPDATE_RUN = runs.update().where(runs.c.key == sql.bindparam("run"))


def get_run(transaction: Transaction, name: str, lock: bool = False) -> RunRow:
    """Return the row of the run `name`, locked if `lock` is True. Raise ApiError if there is no such run."""
    run = transaction.sql.execute(_LOCK_RUN if lock else _SELECT_RUN, {"name": name}).first()
    if run is None:
        raise ApiError(404, "unknown_run", f"there is no run named {name!r}; submitting tasks, or a PUT, creates it")
    return run


def get_or_create_run(transaction: Transaction, name: str) -> RunRow:
    """Lock and return the row of the run `name`, and create the run if it does not exist."""
    run = transaction.sql.execute(_LOCK_RUN, {"name": name}).first()
    if run is not None:
        return run
    transaction.lock_store()
    run = transaction.sql.execute(_LOCK_RUN, {"name": name}).first()
    if run is not None:  # A concurrent transaction created it.
        return run
    delete_tombstone = deleted_runs.delete().where(deleted_runs.c.name == name).returning(deleted_runs.c.last_seq)
    inherited_seq = transaction.sql.scalar(delete_tombstone) or 0
    values = {"name": name, "run_id": uuid.uuid4().hex[:16], "inherited_seq": inherited_seq}
    return transaction.sql.execute(runs.insert().values(values).returning(runs)).one()


def lock_all_runs(transaction: Transaction) -> dict[int, RunRow]:
    """Lock the store and every run, and return the rows of the runs by key."""
    transaction.lock_store()
    return {run.key: run for run in transaction.sql.execute(runs.select().order_by(runs.c.key).with_for_update())}


def update_run(transaction: Transaction, run: RunRow, **values: Any) -> None:
    """Set columns of `run` to `values`. The object `run` keeps its old values."""
    transaction.sql.execute(_UPDATE_RUN, {"run": run.key, **values})


def get_run_info(transaction: Transaction, name: str) -> RunInfo:
    """Return the counters, settings and statistics of the run `name`."""
    return make_run_info(get_run(transaction, name))


def list_runs(transaction: Transaction) -> list[RunInfo]:
    """Return all runs in the order of their creation."""
    return [make_run_info(run) for run in transaction.sql.execute(runs.select().order_by(runs.c.key))]


def configure_run(transaction: Transaction, name: str, settings: dict[str, Any]) -> RunInfo:
    """Apply `settings`, which maps column names to values, to the run `name`. Create the run if necessary."""
    run = get_or_create_run(transaction, name)
    if settings.get("policy", run.policy) != run.policy and run.submitted:
        message = f"policy: run {name!r} already has tasks of policy {run.policy!r}; use a new run"
        raise ApiError(409, "policy_fixed", message, "policy")
    if settings:
        update_run(transaction, run, **settings)
    transaction.changed.add(TASK_QUEUED)
    return get_run_info(transaction, name)


def close_run(transaction: Transaction, name: str) -> RunInfo:
    """Close the run `name`, so that it rejects new tasks."""
    update_run(transaction, get_run(transaction, name, lock=True), closed=True)
    transaction.changed.add(name)
    return get_run_info(transaction, name)


def delete_run(transaction: Transaction, name: str) -> None:
    """Delete the run `name`, and record its last seq, so that its cursors are recognized.

    Its tasks and groups become unreachable, and `purge_deleted_rows` deletes them.
    """
    run = get_run(transaction, name, lock=True)
    for table in (queue, version_stats):
        transaction.sql.execute(table.delete().where(table.c.run == run.key))
    transaction.sql.execute(runs.delete().where(runs.c.key == run.key))
    transaction.sql.execute(deleted_runs.insert().values(name=name, last_seq=max(run.last_seq, run.inherited_seq)))
    transaction.sql.execute(unpurged_runs.insert().values(run=run.key))
    transaction.changed |= {name, get_task_topic(name), CLAIM_REVOKED}


def purge_deleted_rows(transaction: Transaction, max_row_count: int) -> bool:
    """Delete up to `max_row_count` rows of a deleted run. Return False if there is no run to purge."""
    run_key = transaction.sql.scalar(unpurged_runs.select().limit(1).with_for_update(skip_locked=True))
    if run_key is None:
        return False
    for column in (groups.c.seq, log.c.seq, tasks.c.task_id):
        is_in_run = column.table.c.run == run_key
        batch = sql.select(column).where(is_in_run).order_by(column).limit(max_row_count).subquery()
        last_value = transaction.sql.scalar(sql.select(sql.func.max(batch.c[0])))
        if last_value is not None:
            transaction.sql.execute(sql.delete(column.table).where(is_in_run, column <= last_value))
            return True
    transaction.sql.execute(unpurged_runs.delete().where(unpurged_runs.c.run == run_key))
    return True


def make_run_info(run: RunRow) -> RunInfo:
    stats = dict(sorted(run.stats.items()))
    if stats.get("rewards"):
        stats["reward_mean"] = stats["reward_sum"] / stats["rewards"]
    if stats.get("segments"):
        stats["merge_ratio"] = stats["turns"] / stats["segments"]
    return RunInfo(
        name=run.name,
        run_id=run.run_id,
        closed=run.closed,
        submitted=run.submitted,
        pending=run.submitted - run.last_seq,
        cursor=run.last_seq,
        acked=run.acked,
        keep_after=run.keep_after,
        expired=run.expired,
        unacked_bytes=run.unacked_bytes,
        max_staleness=run.max_staleness,
        max_ahead=run.max_ahead,
        drop_uniform=run.drop_uniform,
        priority=run.priority,
        policy=run.policy,
        stats=stats,
    )

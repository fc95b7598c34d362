"""Queries for monitoring: the progress of each run, and the deduplication of alerts across replicas."""

from typing import NamedTuple

from rollout_client.types import RunInfo

from .runs import make_run_info
from .tables import alerts, runs
from .transaction import Transaction

_MIN_RETENTION_S = 7 * 86400


class RunProgress(NamedTuple):
    """A run's counters. `waits_for_ack` is True if `max_unacked_bytes` or `max_ahead` blocks new claims."""

    name: str
    run_id: str
    finished: int
    pending: int
    unacked_bytes: int
    waits_for_ack: bool
    policy: str = "default"


def get_run_progress(transaction: Transaction, max_unacked_bytes: int) -> list[RunProgress]:
    """Return the progress of each run that has unfinished tasks or unacknowledged groups."""
    rows = transaction.sql.execute(runs.select().where(runs.c.submitted > runs.c.acked).order_by(runs.c.key))
    return [make_run_progress(make_run_info(row), max_unacked_bytes) for row in rows]


def make_run_progress(run: RunInfo, max_unacked_bytes: int) -> RunProgress:
    is_at_max_ahead = run.max_ahead is not None and run.cursor - run.acked >= run.max_ahead
    waits_for_ack = is_at_max_ahead or run.unacked_bytes >= max_unacked_bytes
    return RunProgress(run.name, run.run_id, run.cursor, run.pending, run.unacked_bytes, waits_for_ack, run.policy)


def claim_alert(transaction: Transaction, cause: str, interval_s: float) -> bool:
    """Return True if the caller should send the alert `cause`. At most one caller per `interval_s` gets True."""
    now = transaction.now()
    transaction.sql.execute(alerts.delete().where(alerts.c.sent_at < now - max(interval_s, _MIN_RETENTION_S)))
    upsert = (
        transaction.insert(alerts)
        .values(cause=cause, sent_at=now)
        .on_conflict_do_update(
            index_elements=["cause"], set_={"sent_at": now}, where=alerts.c.sent_at <= now - interval_s
        )
    )
    return transaction.sql.execute(upsert.returning(alerts.c.cause)).first() is not None


def release_alert(transaction: Transaction, cause: str) -> None:
    """Delete the claim on the alert `cause`, so that it can be sent again immediately."""
    transaction.sql.execute(alerts.delete().where(alerts.c.cause == cause))

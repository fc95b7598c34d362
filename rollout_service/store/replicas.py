"""The processes that use the store: their leases, their statuses, and the recovery of a dead one's tasks."""

from typing import NamedTuple

import msgspec
import sqlalchemy as sql

from rollout_client.types import Failure

from ..errors import SetupError
from . import claims, engine_records, locks, policy, runs, tables, tasks
from .tables import queue, replicas, store_info
from .transaction import CLAIM_REVOKED, TASK_QUEUED, Transaction

_CRASHED = Failure("crashed", "a process died or froze while it ran only this task, after another had died with it")
_STORED_FIELD_NAMES = {
    "applied_revision": "revision",
    "draining_engines": "removing",
    "is_claiming": "taking",
}


class ReplicaStatus(msgspec.Struct, rename=_STORED_FIELD_NAMES):
    """What a replica publishes with each renewal of its lease."""

    applied_revision: int = -1
    is_synchronizing: bool = False
    """It is still verifying or loading the weights of that revision."""
    request_counts: dict[str, int] = {}
    """Its generations in flight, by policy name."""
    reachable_engines: list[str] = []
    """The keys of the engines that it is connected to."""
    draining_engines: list[str] = []
    """The removed engines at which it still has generations."""
    is_claiming: bool = False
    blocks: dict[str, tuple[int, int]] = {}
    """For each KV cache, the blocks that it requests, and the blocks that it may be using."""


class ClusterState(NamedTuple):
    """One snapshot of the control state and of all replicas."""

    control_state: policy.ControlState
    live_replicas: dict[str, ReplicaStatus]
    expired_replica_ids: list[str]


def register_replica(
    transaction: Transaction, replica_id: str, fingerprint: str, lease_s: float, is_shared: bool
) -> None:
    """Give `replica_id` a lease. Raise SetupError if a shared store is in use with another `fingerprint`."""
    transaction.lock_store()
    is_first = not is_shared or transaction.sql.scalar(sql.select(replicas.c.name).limit(1)) is None
    if is_first and (not is_shared or transaction.sql.scalar(sql.select(tables.runs.c.key).limit(1)) is None):
        transaction.sql.execute(store_info.update().values(fingerprint=fingerprint))
    stored_fingerprint = transaction.sql.scalar(sql.select(store_info.c.fingerprint))
    if stored_fingerprint != fingerprint:
        raise SetupError(
            f"this replica's tokenizer and chat template (fingerprint {fingerprint}) are not the store's "
            f"({stored_fingerprint}); give it the same --model and chat_template as the others, or another --store"
        )
    if is_first:
        transaction.sql.execute(tables.added_engines.delete())
    policy.ensure_policy(transaction)
    report = msgspec.msgpack.encode(ReplicaStatus())
    row = {"name": replica_id, "lease_until": transaction.now() + lease_s, "report": report}
    transaction.sql.execute(transaction.insert(replicas).values(row).on_conflict_do_nothing())


def renew_lease(transaction: Transaction, replica_id: str, lease_s: float, status: ReplicaStatus) -> bool:
    """Extend the lease and publish `status`. Return False if the replica has already been declared dead."""
    values = {"lease_until": transaction.now() + lease_s, "report": msgspec.msgpack.encode(status)}
    return bool(transaction.sql.execute(replicas.update().where(replicas.c.name == replica_id), values).rowcount)


def get_cluster_state(transaction: Transaction, replica_id: str, is_shared: bool) -> ClusterState:
    """Return the state as `replica_id` sees it. In a store that is not shared, all other replicas are dead."""
    now = transaction.now()
    rows = transaction.sql.execute(replicas.select()).all()
    live = {
        row.name: msgspec.msgpack.decode(row.report, type=ReplicaStatus)
        for row in rows
        if row.name == replica_id or (is_shared and row.lease_until > now)
    }
    return ClusterState(policy.get_control_state(transaction), live, [row.name for row in rows if row.name not in live])


def deregister_replica(transaction: Transaction, replica_id: str) -> None:
    claims.release_claims(transaction, replica_id)
    _delete_replica(transaction, replica_id)


def requeue_replica_tasks(transaction: Transaction, replica_id: str, is_shared: bool) -> list[tasks.StoredGroup]:
    """Requeue the tasks claimed by the dead `replica_id`, and increment their crash counts.

    If it held exactly one task and that task's count is now above 1, fail the task with the code `crashed`.
    """
    locked_runs = runs.lock_all_runs(transaction)
    lease = sql.select(replicas.c.lease_until).where(replicas.c.name == replica_id).with_for_update(skip_locked=True)
    lease_until = transaction.sql.scalar(lease)
    if lease_until is None or (is_shared and lease_until > transaction.now()):
        return []
    _delete_replica(transaction, replica_id)
    requeue = queue.update().where(queue.c.owner == replica_id).values(owner=None, crashes=queue.c.crashes + 1)
    transaction.changed.update((TASK_QUEUED, CLAIM_REVOKED))
    match transaction.sql.execute(requeue.returning(queue.c.task, queue.c.run, queue.c.crashes)).all():
        case [row] if row.crashes > 1:
            return tasks.finish_without_running(transaction, locked_runs[row.run], [row.task], _CRASHED)
    return []


def _delete_replica(transaction: Transaction, replica_id: str) -> None:
    transaction.sql.execute(replicas.delete().where(replicas.c.name == replica_id))
    locks.release_all_locks(transaction, replica_id)
    engine_records.delete_private_records(transaction, replica_id)

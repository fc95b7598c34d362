"""The stored `EngineRecord` of each engine, by a key that is equal on all replicas that share the engine."""

from collections.abc import Collection

import msgspec
import sqlalchemy as sql

from ..policy.engine_record import EngineRecord, record_announcement
from ..policy.update import PolicyUpdate
from .tables import engine_records
from .transaction import Transaction


def get_record(transaction: Transaction, key: str) -> EngineRecord | None:
    body = transaction.sql.scalar(sql.select(engine_records.c.body).where(engine_records.c.key == key))
    return None if body is None else msgspec.msgpack.decode(body, type=EngineRecord)


def replace_record(transaction: Transaction, key: str, expected: EngineRecord | None, record: EngineRecord) -> bool:
    """Store `record` if the stored one still equals `expected`, and return whether it did."""
    transaction.lock_store()
    if get_record(transaction, key) != expected:
        return False
    _write_record(transaction, key, record)
    return True


def record_resume(transaction: Transaction, update: PolicyUpdate, present_engines: Collection[str]) -> None:
    """Apply a `resume` to all records. The store must be locked."""
    for row in transaction.sql.execute(engine_records.select()).all():
        stored = msgspec.msgpack.decode(row.body, type=EngineRecord)
        record = stored
        if update.is_announcement and row.key in present_engines:
            record = record_announcement(record, update.policy, update.base)
        record = msgspec.structs.replace(record, restarted_during_pause=False)
        if record != stored:
            _write_record(transaction, row.key, record)


def delete_private_records(transaction: Transaction, replica_id: str) -> None:
    """Delete the records of the engines that ended with the replica `replica_id`."""
    transaction.sql.execute(engine_records.delete().where(engine_records.c.key.startswith(f"{replica_id} ")))


def _write_record(transaction: Transaction, key: str, record: EngineRecord) -> None:
    body = msgspec.msgpack.encode(record)
    insert = transaction.insert(engine_records).values(key=key, body=body)
    transaction.sql.execute(insert.on_conflict_do_update(index_elements=["key"], set_={"body": body}))

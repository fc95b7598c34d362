"""Named locks between replicas. A lock lasts until its owner releases it, or is declared dead."""

import sqlalchemy as sql

from .tables import locks
from .transaction import Transaction


def try_acquire_lock(transaction: Transaction, name: str, owner: str) -> bool:
    transaction.sql.execute(transaction.insert(locks).values(name=name, owner=owner).on_conflict_do_nothing())
    return bool(transaction.sql.scalar(sql.select(locks.c.owner).where(locks.c.name == name)) == owner)


def release_lock(transaction: Transaction, name: str, owner: str) -> None:
    transaction.sql.execute(locks.delete().where(locks.c.name == name, locks.c.owner == owner))


def release_all_locks(transaction: Transaction, owner: str) -> None:
    transaction.sql.execute(locks.delete().where(locks.c.owner == owner))

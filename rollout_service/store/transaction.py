"""The transaction object that every query receives, and the topics that a query can mark as changed."""

import time
from dataclasses import dataclass, field

from sqlalchemy import Connection, Table, text
from sqlalchemy.dialects import postgresql, sqlite

from .tables import store_info

# Topics for `Store.watch`. Each run's name is a topic too; it cannot contain spaces, so the two never collide.
TASK_QUEUED = "a task can be claimed"
CLAIM_REVOKED = "a claim has ended"
CONTROL_STATE_CHANGED = "the policy or the engines have changed"
_SELECT_TIME = text("SELECT extract(epoch FROM clock_timestamp())::float8")


def get_task_topic(run_name: str, task_id: str = "") -> str:
    """Return the topic for the end of the task `task_id` of a run. Without `task_id`, it stands for all its tasks."""
    return f"{run_name}/{task_id}"


class StoreUnavailableError(Exception):
    """A transaction failed and can be retried. It had no effect, unless the connection was lost during its commit."""


class StoreFullError(StoreUnavailableError):
    """A transaction had no effect, because the database's disk is full."""


@dataclass
class Transaction:
    """An open database transaction, whose connection is `sql`."""

    sql: Connection
    changed: set[str] = field(default_factory=set)
    """The topics whose watchers are woken after the commit."""
    adds_data: bool = False
    """Whether the transaction stores tasks or groups. If so, it must leave the reserved disk space unused."""

    def now(self) -> float:
        """Return the Unix time of the database's clock, which all replicas share."""
        return time.time() if self._is_sqlite else float(self.sql.execute(_SELECT_TIME).scalar_one())

    def insert(self, table: Table) -> postgresql.Insert | sqlite.Insert:
        """Return an INSERT into `table` that supports `on_conflict_do_update`."""
        return sqlite.insert(table) if self._is_sqlite else postgresql.insert(table)

    def lock_store(self) -> None:
        """Take the store-wide lock, which serializes run creation, policy changes and replica registration."""
        self.sql.execute(store_info.select().with_for_update())

    @property
    def _is_sqlite(self) -> bool:
        return self.sql.dialect.name == "sqlite"

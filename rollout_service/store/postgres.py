"""The PostgreSQL implementation of `Database`."""

import asyncio
import contextlib
import select
from collections.abc import Callable, Set
from typing import Any

import psycopg
import sqlalchemy as sql

from ..errors import SetupError
from .migrations import create_or_migrate

# These values detect an unreachable server within about 20 s. The URL's query can override them.
_CONNECTION_DEFAULTS = {
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "5",
    "tcp_user_timeout": "20000",
    # The pool would keep connections to a standby indefinitely. "read-write" would also reject a read-only primary.
    "target_session_attrs": "primary",
}
_NOTIFICATION_TIMEOUT_S = 5
_SHOW_ENCODING = sql.text("SHOW server_encoding")
_LOCK_MIGRATIONS = sql.text("SELECT pg_advisory_xact_lock(hashtext('rollout-service'))")
_NOTIFY = sql.text("SELECT pg_notify('rollout', payload) FROM unnest(CAST(:payloads AS text[])) AS payload")
_TERMINATE_SESSIONS = sql.text("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = :name")


class PostgresDatabase:
    """A store that any number of replicas share. They notify each other through LISTEN and NOTIFY."""

    shared = True
    max_value_bytes = 500_000_000  # A value is returned in hexadecimal, in a message of at most 1 GiB.

    def __init__(self, url: sql.URL, replica_id: str, lease_s: float) -> None:
        self.name = url.set(query={}).render_as_string(hide_password=True)
        self._replica_id = replica_id
        self._idle_timeout_ms = int(1000 * max(5, lease_s / 4))
        query = {
            **_CONNECTION_DEFAULTS,
            **url.query,
            "application_name": _get_application_name(replica_id),
            "client_encoding": "utf8",
        }
        self._engine = sql.create_engine(
            url.set(drivername="postgresql+psycopg", query=query),
            isolation_level="READ COMMITTED",
            pool_size=8,
            hide_parameters=True,
        )
        sql.event.listen(self._engine, "connect", self._configure_connection)
        self._snapshot_engine = self._engine.execution_options(isolation_level="REPEATABLE READ")

    def prepare(self) -> None:
        self._check_session_pooling()
        with self.begin(write=True) as connection:
            if connection.scalar(sql.select(sql.func.current_schema())) is None:
                raise SetupError(f"--store: {self.name} has none of the schemas in its search_path; run CREATE SCHEMA")
            encoding = connection.scalar(_SHOW_ENCODING)
            if encoding not in ("UTF8", "SQL_ASCII"):  # SQL_ASCII stores bytes without conversion.
                raise SetupError(f"--store: {self.name} has the encoding {encoding}; create it with ENCODING UTF8")
            connection.execute(_LOCK_MIGRATIONS)
            create_or_migrate(connection, self.name)

    def begin(self, write: bool) -> contextlib.AbstractContextManager[sql.Connection]:
        return (self._engine if write else self._snapshot_engine).begin()

    def publish_topics(self, connection: sql.Connection, topics: Set[str]) -> None:
        connection.execute(_NOTIFY, {"payloads": [f"{self._replica_id} {topic}" for topic in topics]})

    async def listen(self, wake: Callable[..., None]) -> None:
        _, options = self._engine.dialect.create_connect_args(self._engine.url)
        while True:
            with contextlib.suppress(psycopg.Error):  # Lease renewal already reports an outage.
                async with await psycopg.AsyncConnection.connect(autocommit=True, **options) as connection:
                    await connection.execute("LISTEN rollout")
                    wake()  # Notifications may have been missed while disconnected.
                    async for notification in connection.notifies():
                        sender_id, _, topic = notification.payload.partition(" ")
                        if sender_id != self._replica_id:
                            wake(topic)
            await asyncio.sleep(0.5)

    def terminate_replica_sessions(self, replica_id: str) -> None:
        # Terminating another role's sessions is not permitted. Their idle timeout still applies.
        with contextlib.suppress(sql.exc.ProgrammingError), self.begin(write=True) as connection:
            connection.execute(_TERMINATE_SESSIONS, {"name": _get_application_name(replica_id)})

    def is_full_error(self, error: sql.exc.DBAPIError) -> bool:
        return isinstance(error.orig, psycopg.errors.DiskFull)

    def use_reserve(self) -> contextlib.AbstractContextManager[None]:
        """Do nothing: the disk is the server's."""
        return contextlib.nullcontext()

    def check_free_space(self, connection: sql.Connection) -> None:
        """Do nothing: the server reports a full disk."""

    def reclaim_space(self, is_full: bool) -> bool:
        if is_full:  # Otherwise autovacuum is soon enough.
            with self._engine.execution_options(isolation_level="AUTOCOMMIT").connect() as connection:
                connection.exec_driver_sql("VACUUM (SKIP_LOCKED) groups, log")
        return False

    def close(self) -> None:
        self._engine.dispose()

    def _check_session_pooling(self) -> None:
        """Raise SetupError if a pooler moves this process between sessions, which breaks LISTEN and SET."""
        _, options = self._engine.dialect.create_connect_args(self._engine.url)
        channel = f"rollout_{self._replica_id}"
        # The engine's own connection reports a connection error next.
        with contextlib.suppress(psycopg.OperationalError), psycopg.connect(autocommit=True, **options) as listener:
            if listener.execute("SELECT pg_backend_pid()").fetchone() == (listener.info.backend_pid,):
                return  # A pooler reports a process ID of its own.
            listener.execute(f"LISTEN {channel}")
            with psycopg.connect(autocommit=True, **options) as sender:
                sender.execute(f"NOTIFY {channel}")
            if not select.select([listener], [], [], _NOTIFICATION_TIMEOUT_S)[0]:
                raise SetupError(
                    f"--store: {self.name} delivers no notifications, as with a pooler in transaction mode; "
                    "set pool_mode = session, or connect to PostgreSQL directly"
                )

    def _configure_connection(self, connection: Any, _: object) -> None:
        # The queue can grow to a million rows before the planner's statistics are updated. Every query has an index.
        connection.execute("SET enable_seqscan = off; SET jit = off")
        connection.execute(f"SET idle_in_transaction_session_timeout = {self._idle_timeout_ms}")
        # Otherwise a server crash would lose groups that were already delivered, and their seq would be reused.
        if connection.execute("SHOW synchronous_commit").fetchone() == ("off",):
            connection.execute("SET synchronous_commit = on")
        connection.commit()


def _get_application_name(replica_id: str) -> str:
    return f"rollout {replica_id}"

"""`Store`, which runs transactions in threads and wakes the watchers of the topics that they change."""

import asyncio
import contextlib
import functools
import uuid
from collections.abc import Callable, Iterator, Set
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Concatenate, ParamSpec, Protocol, TypeVar

import sqlalchemy as sql
from sqlalchemy.exc import ArgumentError, DataError, DBAPIError, InterfaceError, InternalError, OperationalError

from ..errors import ApiError, SetupError
from .sqlite import SqliteDatabase
from .transaction import StoreFullError, StoreUnavailableError, Transaction

P = ParamSpec("P")
T = TypeVar("T")


class Database(Protocol):
    """The operations that differ between SQLite and PostgreSQL."""

    name: str
    shared: bool
    """Whether several processes can use the database at the same time."""
    max_value_bytes: int
    """The size of the largest value that can be both written and read."""

    def prepare(self) -> None:
        """Create or migrate the tables."""

    def begin(self, write: bool) -> contextlib.AbstractContextManager[sql.Connection]:
        """Return a context with one transaction. Unless `write` is True, it reads one snapshot."""

    def publish_topics(self, connection: sql.Connection, topics: Set[str]) -> None:
        """Notify the other replicas of `topics` when the transaction of `connection` commits."""

    async def listen(self, wake: Callable[..., None]) -> None:
        """Call `wake` with each topic that another replica publishes, until cancelled."""

    def terminate_replica_sessions(self, replica_id: str) -> None:
        """End the transactions of `replica_id`, which would keep their locks while that replica is frozen."""

    def is_full_error(self, error: DBAPIError) -> bool:
        """Return whether `error` means that the disk is full."""

    def use_reserve(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which the reserved disk space is available."""

    def check_free_space(self, connection: sql.Connection) -> None:
        """Raise StoreFullError if committing the transaction of `connection` would need the reserved disk space."""

    def reclaim_space(self, is_full: bool) -> bool:
        """Free some of the disk space of deleted rows, and return whether more remains. `is_full` makes it urgent."""

    def close(self) -> None:
        """Close all connections."""


class Store:
    """The asynchronous interface to the database at `url`, which is created or migrated on construction.

    `lease_s` determines how long PostgreSQL lets a transaction of this replica stay idle.
    """

    def __init__(self, url: str, lease_s: float = 60) -> None:
        self.replica_id = uuid.uuid4().hex
        """The ID of this process in the store."""
        database = _open_database(url, self.replica_id, lease_s)
        self._database = database
        self.shared = database.shared
        self.max_group_bytes = database.max_value_bytes
        with contextlib.ExitStack() as stack:
            stack.callback(database.close)
            try:
                self._retry_with_reserve(database.prepare)
            except DBAPIError as error:
                raise SetupError(f"--store: cannot open {database.name}: {_format_driver_error(error)}") from None
            except StoreFullError as error:
                raise SetupError(f"--store: cannot open {database.name}: {error}") from None
            self._readers = stack.enter_context(ThreadPoolExecutor(3 if self.shared else 2, "store-reader"))
            self._writers = stack.enter_context(ThreadPoolExecutor(4 if self.shared else 1, "store-writer"))
            self._priority_writers = self._writers
            if self.shared:
                self._priority_writers = stack.enter_context(ThreadPoolExecutor(1, "store-lease"))
            self.close = stack.pop_all().close
        self._watchers: dict[str, set[asyncio.Event]] = {}

    async def read(self, query: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run `query` on one consistent snapshot, and return its result."""
        return await _run_in_executor(
            self._readers, lambda: self._run_transaction(False, lambda transaction: query(transaction, *args, **kwargs))
        )

    async def write(self, query: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run `query` as one durable transaction, and return its result."""
        return await self._commit(self._writers, lambda transaction: query(transaction, *args, **kwargs))

    async def write_high_priority(
        self, query: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Like `write`, but do not queue behind writes that wait for another replica's locks. Leases use this."""
        return await self._commit(self._priority_writers, lambda transaction: query(transaction, *args, **kwargs))

    async def terminate_replica_sessions(self, replica_id: str) -> None:
        """End the transactions of `replica_id`, so that their locks are released."""
        await _run_in_executor(self._priority_writers, lambda: self._database.terminate_replica_sessions(replica_id))

    async def reclaim_space(self, is_full: bool = False) -> None:
        """Return the disk space of deleted rows to the file system. `is_full` says that a write is waiting for it."""
        reclaim = functools.partial(self._database.reclaim_space, is_full)
        while await _run_in_executor(self._writers, lambda: self._retry_with_reserve(reclaim)):
            pass

    async def listen(self) -> None:
        """Wake this process's watchers for the changes of other replicas, until cancelled."""
        await self._database.listen(self.wake)

    @contextlib.contextmanager
    def watch(self, *topics: str) -> Iterator[asyncio.Event]:
        """Yield an event that is set when one of `topics` changes. Clear it before each read, to miss no change."""
        event = asyncio.Event()
        for topic in topics:
            self._watchers.setdefault(topic, set()).add(event)
        try:
            yield event
        finally:
            for topic in topics:
                self._watchers[topic].remove(event)
                if not self._watchers[topic]:
                    del self._watchers[topic]

    def wake(self, *topics: str) -> None:
        """Wake this process's watchers of `topics`, or all watchers if no topic is given."""
        for topic in topics or self._watchers:
            for event in self._watchers.get(topic, ()):
                event.set()

    async def _commit(self, executor: ThreadPoolExecutor, query: Callable[[Transaction], T]) -> T:
        loop = asyncio.get_running_loop()
        topics = set[str]()

        def run_and_publish(transaction: Transaction) -> T:
            result = query(transaction)
            if transaction.adds_data:
                self._database.check_free_space(transaction.sql)
            if transaction.changed:
                topics.update(transaction.changed)
                self._database.publish_topics(transaction.sql, topics)
            return result

        def commit() -> T:
            try:
                return self._retry_with_reserve(lambda: self._run_transaction(True, run_and_publish))
            finally:
                if topics:  # Also after an error: the commit may have succeeded although its response was lost.
                    loop.call_soon_threadsafe(self.wake, *topics)

        return await _run_in_executor(executor, commit)

    def _retry_with_reserve(self, function: Callable[[], T]) -> T:
        """Call `function`, and again with the reserved space if the disk is full. Then raise StoreFullError."""
        for context in (contextlib.nullcontext, self._database.use_reserve):
            try:
                with context():
                    return function()
            except StoreFullError as error:
                message = str(error)
            except DBAPIError as error:
                if not self._database.is_full_error(error):
                    raise
                message = _format_driver_error(error)
        raise StoreFullError(message)

    def _run_transaction(self, write: bool, query: Callable[[Transaction], T]) -> T:
        with self._database.begin(write) as connection:
            return query(Transaction(connection))


async def _run_in_executor(executor: ThreadPoolExecutor, function: Callable[[], T]) -> T:
    """Run `function` in `executor`, and translate database errors into the service's exceptions."""
    try:
        return await asyncio.wrap_future(executor.submit(function))
    except (OperationalError, InterfaceError, InternalError) as error:
        raise StoreUnavailableError(_format_driver_error(error)) from None
    except DataError as error:  # For example, PostgreSQL rejects a NUL character in text.
        raise ApiError(422, "invalid", f"the database rejected a value: {_format_driver_error(error)}") from None


def _format_driver_error(error: DBAPIError) -> str:
    return str(error.orig).partition("\n")[0]


def _open_database(url: str, replica_id: str, lease_s: float) -> Database:
    """Return the `Database` for `url`. Raise SetupError if the URL is not supported."""
    try:
        parsed = sql.make_url(url)
    except (ArgumentError, ValueError):
        parsed = sql.URL.create("unknown")
    if parsed.drivername == "sqlite" and parsed.database and parsed.database != ":memory:" and not parsed.host:
        return SqliteDatabase(Path(parsed.database).resolve())
    if parsed.drivername not in ("postgresql", "postgres", "postgresql+psycopg"):
        forms = "sqlite:///FILE, with a fourth slash for an absolute path, or postgresql://USER@HOST/DATABASE"
        raise SetupError(f"--store: expected {forms}")
    if "@" in f"{parsed.host}{parsed.database}":  # Otherwise error messages would show part of the password.
        raise SetupError("--store: encode an @ in the password as %40, or set the password in PGPASSWORD")
    try:
        from .postgres import PostgresDatabase
    except ImportError:
        raise SetupError("--store: PostgreSQL needs psycopg: install the `postgres` extra") from None
    return PostgresDatabase(parsed, replica_id, lease_s)

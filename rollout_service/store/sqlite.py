"""The SQLite implementation of `Database`."""

import asyncio
import contextlib
import fcntl
import shutil
import sqlite3
from collections.abc import Callable, Iterator, Set
from pathlib import Path
from typing import Any

import sqlalchemy as sql
from sqlalchemy.exc import DBAPIError, OperationalError

from ..errors import SetupError
from .file_system import DiskReserve, is_on_network_file_system
from .migrations import create_or_migrate
from .transaction import StoreFullError

_PAGE_BYTES = 16384
_INCREMENTAL_VACUUM = 2
# An exceeded quota is a write error.
_FULL_ERROR_CODES = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE)


class SqliteDatabase:
    """A store in the file `path`. A lock file restricts it to one process."""

    shared = False
    max_value_bytes = 999_000_000  # SQLITE_MAX_LENGTH limits a whole row to 10**9 bytes.

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path
        # This VFS keeps the WAL index in the heap. By default it is a shared mapping, which needs a local file.
        vfs = "unix-excl" if is_on_network_file_system(path) else "unix"
        try:
            self._lock_file = path.with_name(f"{path.name}.lock").open("w")
        except OSError as error:
            raise SetupError(f"--store: cannot open {path}: {error}") from None
        self._reserve = DiskReserve(path.with_name(f"{path.name}.reserve"))
        self._engine = sql.create_engine(
            sql.URL.create("sqlite", database=self.name),
            creator=lambda: sqlite3.connect(f"{path.as_uri()}?vfs={vfs}", uri=True, check_same_thread=False),
            hide_parameters=True,
        )
        sql.event.listen(self._engine, "connect", self._configure_connection)

    def prepare(self) -> None:
        try:
            fcntl.flock(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"another service is using {self.name}; stop it, or pass a different --store") from None
        except OSError as error:
            raise SetupError(f"--store: cannot lock {self.name}: {error}; use a local disk or PostgreSQL") from None
        with self.begin(write=True) as connection:
            create_or_migrate(connection, self.name)
        # These pragmas change the file permanently, so they run only after its format has been accepted.
        with self._engine.connect() as connection:
            vacuum_mode = connection.exec_driver_sql("PRAGMA auto_vacuum").scalar()
            if vacuum_mode != _INCREMENTAL_VACUUM:
                # With FULL, a deletion would need space in the WAL for each page that it moves.
                connection.exec_driver_sql("PRAGMA auto_vacuum=INCREMENTAL")
            if not vacuum_mode:
                # VACUUM needs disk space for a copy of the file. If it fails, the next start retries it.
                with contextlib.suppress(OperationalError):
                    connection.exec_driver_sql("VACUUM")
            connection.exec_driver_sql("PRAGMA journal_mode=WAL")
        self._reserve.allocate()

    @contextlib.contextmanager
    def begin(self, write: bool) -> Iterator[sql.Connection]:
        with self._engine.begin() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
            yield connection

    def publish_topics(self, connection: sql.Connection, topics: Set[str]) -> None:
        """Do nothing: there are no other replicas."""

    async def listen(self, wake: Callable[..., None]) -> None:
        await asyncio.Future()

    def terminate_replica_sessions(self, replica_id: str) -> None:
        """Do nothing: this process holds the file lock, so the other replica has exited."""

    def is_full_error(self, error: DBAPIError) -> bool:
        return getattr(error.orig, "sqlite_errorcode", None) in _FULL_ERROR_CODES

    @contextlib.contextmanager
    def use_reserve(self) -> Iterator[None]:
        self._reserve.release()
        try:
            self._truncate_wal()
            yield
        finally:
            self._truncate_wal()
            self._reserve.allocate()  # Otherwise the program that filled the disk would take this space too.

    def check_free_space(self, connection: sql.Connection) -> None:
        # A checkpoint copies the new pages from the WAL into the file. Until it can, the WAL only grows.
        size_bytes = connection.exec_driver_sql(
            "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        )
        growth_bytes = size_bytes.scalar_one() - self._path.stat().st_size
        if not self._reserve.allocate() or growth_bytes > shutil.disk_usage(self._path).free:
            raise StoreFullError("the disk is full; acknowledge groups or delete a run")

    def reclaim_space(self, is_full: bool) -> bool:
        with self._engine.connect() as connection:
            free_page_count = connection.exec_driver_sql("PRAGMA freelist_count").scalar_one()
            page_count = max(1, self._reserve.size_bytes // _PAGE_BYTES // 8)
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            for _ in range(min(page_count, free_page_count)):  # The driver runs one step, which frees one page.
                connection.exec_driver_sql("PRAGMA incremental_vacuum(1)").close()
            connection.commit()
            has_more = 0 < connection.exec_driver_sql("PRAGMA freelist_count").scalar_one() < free_page_count
        if not has_more:
            self._truncate_wal()
        return bool(has_more)

    def close(self) -> None:
        self._engine.dispose()
        self._lock_file.close()

    def _truncate_wal(self) -> None:
        with contextlib.suppress(OperationalError), self._engine.connect() as connection:
            connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")

    def _configure_connection(self, connection: Any, _: object) -> None:
        connection.isolation_level = None  # `begin` issues BEGIN explicitly.
        for pragma in (
            f"page_size={_PAGE_BYTES}",
            "synchronous=FULL",
            f"journal_size_limit={2**26}",
            "secure_delete=FAST",  # Some builds default to ON, which writes every deleted page to the WAL.
            f"wal_autocheckpoint={max(1, self._reserve.size_bytes // _PAGE_BYTES // 2)}",
        ):
            connection.execute(f"PRAGMA {pragma}")

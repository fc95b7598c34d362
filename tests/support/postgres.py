"""A temporary PostgreSQL server on loopback."""

import itertools
import os
import pwd
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psycopg

from tests.support.programs import skip_if_missing

PASSWORD = "a-password-for-tests"


def _find_bin_directory():
    """Return the directory of PostgreSQL's programs, which Debian does not put on PATH."""
    candidates = [*sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")), *filter(None, [shutil.which("initdb")])]
    return Path(candidates[0]).resolve().parent if candidates else skip_if_missing("PostgreSQL")


class PostgresServer:
    """A server in a temporary directory. `settings` are added to postgresql.conf."""

    def __init__(self, **settings):
        self._bin_directory = _find_bin_directory()
        self._settings = settings
        self._database_indices = itertools.count()
        self._user = pwd.getpwnam("nobody") if os.geteuid() == 0 else None  # PostgreSQL cannot run as root.

    def __enter__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="postgres-"))
        (self.directory / "password").write_text(PASSWORD)
        if self._user:
            for path in (self.directory, self.directory / "password"):
                os.chown(path, self._user.pw_uid, self._user.pw_gid)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        self._run_program(
            "initdb", "-D", "data", "-U", "rollout", "--pwfile=password", "-A", "scram-sha-256", "-E", "UTF8", "-N"
        )
        settings = {"listen_addresses": "127.0.0.1", "port": self.port, "unix_socket_directories": ""} | self._settings
        with (self.directory / "data/postgresql.conf").open("a") as file:
            file.writelines(f"{name} = '{value}'\n" for name, value in settings.items())
        self.start()
        return self

    def __exit__(self, *_):
        if (self.directory / "data/postmaster.pid").exists():
            self.stop()
        shutil.rmtree(self.directory)

    def start(self):
        self._run_program("pg_ctl", "-D", "data", "-l", "log", "-w", "start")

    def stop(self):
        """Stop immediately, without a checkpoint, as in a crash."""
        self._run_program("pg_ctl", "-D", "data", "-m", "immediate", "-w", "stop")

    def url(self, database="postgres"):
        return f"postgresql://rollout:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_database(self, options=""):
        """Create an empty database with the CREATE DATABASE `options`, and return its URL."""
        name = f"store{next(self._database_indices)}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} {options}")
        return self.url(name)

    def _run_program(self, program, *arguments):
        user = {"user": self._user.pw_uid, "group": self._user.pw_gid, "extra_groups": []} if self._user else {}
        result = subprocess.run(
            [self._bin_directory / program, *arguments], cwd=self.directory, capture_output=True, text=True, **user
        )
        assert result.returncode == 0, result.stdout + result.stderr

"""The service works through PgBouncer in session mode, and rejects transaction mode at start-up."""

import contextlib
import os
import socket
import subprocess

import pytest
import sqlalchemy as sql

from rollout_service.errors import SetupError
from rollout_service.store import Store
from tests.support.harness import start_service
from tests.support.programs import require_program


@contextlib.contextmanager
def start_pgbouncer(postgres, pool_mode):
    """Yield the URL of a new database behind a PgBouncer on loopback."""
    url = sql.make_url(postgres.new_database())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    config_path = postgres.directory / f"pgbouncer-{pool_mode}.ini"
    config_path.write_text(
        f"[databases]\n* = host=127.0.0.1 port={url.port} user={url.username} password={url.password}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        f"auth_type = any\npool_mode = {pool_mode}\n"
    )
    user_options = ["--user", "nobody"] if os.geteuid() == 0 else []  # PgBouncer cannot run as root.
    command = [require_program("pgbouncer"), *user_options, config_path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("process up" in line for line in process.stderr)
            yield url.set(port=port).render_as_string(hide_password=False)
        finally:
            process.kill()


async def test_session_mode_works(postgres):
    with start_pgbouncer(postgres, "session") as url:
        async with start_service(store=url) as harness:
            assert (await harness.run_group()).status == "ok"


def test_transaction_mode_is_rejected(postgres):
    with start_pgbouncer(postgres, "transaction") as url, pytest.raises(SetupError, match="pool_mode = session"):
        Store(url)

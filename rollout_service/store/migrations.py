"""Schema creation and migration. Both run in the one transaction that opens the store."""

from collections.abc import Callable

import sqlalchemy as sql

from rollout_client.statistics import compute_group_statistics
from rollout_client.types import Group
from rollout_client.wire import from_msgpack

from ..errors import SetupError
from . import summary, tables


def create_or_migrate(connection: sql.Connection, database_name: str) -> None:
    """Create the tables in an empty database, or migrate them to `STORE_FORMAT`.

    Raise SetupError, which names `database_name`, if the database belongs to another program or to a newer release.
    """
    table_names = sql.inspect(connection).get_table_names()
    if not table_names:
        tables.schema.create_all(connection)
        connection.execute(tables.store_info.insert().values(format=tables.STORE_FORMAT))
        return
    if tables.store_info.name not in table_names:
        raise SetupError(f"--store: {database_name} is another program's database; use an empty one")
    stored_format = connection.scalar(sql.select(tables.store_info.c.format))
    if stored_format not in range(1, tables.STORE_FORMAT + 1):
        raise SetupError(
            f"{database_name} has store format {stored_format}, but this release supports formats up to "
            f"{tables.STORE_FORMAT}; upgrade rollout-service"
        )
    for source_format in range(stored_format or 0, tables.STORE_FORMAT):
        MIGRATION_STEPS[source_format](connection)
        connection.execute(tables.store_info.update().values(format=source_format + 1))


# Format 1 existed only on SQLite. A step does not use `tables`, which describes only the current format.
_FORMAT_1_TO_2_STATEMENTS = """
ALTER TABLE rollout_store ADD fingerprint VARCHAR;
ALTER TABLE policy ADD revision BIGINT NOT NULL DEFAULT 0;
ALTER TABLE policy ADD aborts BOOLEAN NOT NULL DEFAULT 1;
ALTER TABLE removed_engines ADD drain BOOLEAN NOT NULL DEFAULT 1;
CREATE TABLE added_engines (name VARCHAR NOT NULL PRIMARY KEY, url VARCHAR NOT NULL);
CREATE TABLE replicas (name VARCHAR NOT NULL PRIMARY KEY, lease_until DOUBLE NOT NULL, report BLOB NOT NULL);
CREATE TABLE alerts (cause VARCHAR NOT NULL PRIMARY KEY, sent_at DOUBLE NOT NULL);
CREATE TABLE version_stats (
    run BIGINT NOT NULL, version BIGINT NOT NULL, groups BIGINT NOT NULL, rewards BIGINT NOT NULL,
    reward_sum DOUBLE NOT NULL, PRIMARY KEY (run, version)
);
DROP INDEX queue_by_lease;
DROP INDEX queue_by_run;
UPDATE queue SET owner = NULL;
ALTER TABLE queue DROP lease_until;
ALTER TABLE queue ADD crashes BIGINT NOT NULL DEFAULT 0;
CREATE INDEX waiting_by_run ON queue (run, task) WHERE owner IS NULL;
CREATE INDEX running_by_run ON queue (run) WHERE owner IS NOT NULL;
CREATE INDEX running_by_owner ON queue (owner) WHERE owner IS NOT NULL;
ALTER TABLE log ADD task_id VARCHAR NOT NULL DEFAULT '';
ALTER TABLE log ADD status VARCHAR NOT NULL DEFAULT '';
ALTER TABLE log ADD env VARCHAR;
ALTER TABLE log ADD prompt VARCHAR;
ALTER TABLE log ADD reward DOUBLE;
ALTER TABLE log ADD lowest DOUBLE;
ALTER TABLE log ADD highest DOUBLE;
ALTER TABLE log ADD endings BIGINT NOT NULL DEFAULT 0;
ALTER TABLE log ADD episodes BIGINT NOT NULL DEFAULT 0;
ALTER TABLE log ADD turns BIGINT NOT NULL DEFAULT 0;
ALTER TABLE log ADD sampled_tokens BIGINT NOT NULL DEFAULT 0;
ALTER TABLE log ADD finished_at DOUBLE
"""
_UPDATE_LOG_SUMMARY = sql.text(
    "UPDATE log SET task_id = :task_id, status = :status, env = :env, prompt = :prompt, reward = :reward, "
    "lowest = :lowest, highest = :highest, endings = :endings, episodes = :episodes, turns = :turns, "
    "sampled_tokens = :sampled_tokens WHERE run = :run AND seq = :seq"
)


def _migrate_format_1_to_2(connection: sql.Connection) -> None:
    """Add the tables for replicas and monitoring, and fill the summary columns of `log` from the stored groups."""
    for statement in _FORMAT_1_TO_2_STATEMENTS.split(";"):
        connection.exec_driver_sql(statement)
    for run, seq, body in connection.exec_driver_sql("SELECT run, seq, body FROM groups"):
        group = from_msgpack(body, Group)
        columns = summary.get_log_columns(group, compute_group_statistics(group))
        connection.execute(_UPDATE_LOG_SUMMARY, columns | {"run": run, "seq": seq})


def _migrate_format_2_to_3(connection: sql.Connection) -> None:
    """Name the one policy `default`, derive its base weights, and add the tables for tracking engines' weights."""
    from alembic.migration import MigrationContext  # Importing Alembic would slow every start.
    from alembic.operations import Operations

    policy = connection.exec_driver_sql("SELECT version, salt, model, weights, revision FROM policy").first()
    base = {"id": "initial"}
    if policy and (policy.weights or (policy.version and not policy.model)):
        source = "directory" if policy.weights else "trainer"
        base = {"id": policy.salt, "source": source, "version": policy.version, "directory": policy.weights}

    operations = Operations(MigrationContext.configure(connection))
    for table_name, column in (
        ("rollout_store", sql.Column("revision", sql.BigInteger, nullable=False, server_default="0")),
        ("rollout_store", sql.Column("base_weights", sql.JSON)),
        ("policy", sql.Column("name", sql.String, nullable=False, server_default="default")),
        ("policy", sql.Column("base_id", sql.String, nullable=False, server_default=base["id"])),
        ("policy", sql.Column("fingerprint", sql.String)),
        ("log", sql.Column("acked_version", sql.BigInteger)),
        ("runs", sql.Column("policy", sql.String, nullable=False, server_default="default")),
    ):
        operations.add_column(table_name, column)
    operations.drop_column("policy", "revision")
    operations.create_index("policies_by_name", "policy", ["name"], unique=True)
    operations.create_table(
        "engine_records",
        sql.Column("key", sql.String, primary_key=True),
        sql.Column("body", sql.LargeBinary, nullable=False),
    )
    operations.create_table(
        "locks", sql.Column("name", sql.String, primary_key=True), sql.Column("owner", sql.String, nullable=False)
    )
    operations.create_table("unpurged_runs", sql.Column("run", sql.BigInteger, primary_key=True, autoincrement=False))
    store_info = sql.table("rollout_store", sql.column("revision"), sql.column("base_weights", sql.JSON))
    connection.execute(store_info.update().values(revision=policy.revision if policy else 0, base_weights=base))


MIGRATION_STEPS: dict[int, Callable[[sql.Connection], None]] = {1: _migrate_format_1_to_2, 2: _migrate_format_2_to_3}
"""Maps each store format to the function that migrates it to the next one."""

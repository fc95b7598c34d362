"""The database schema.

Frequently updated rows are separate from large values, because SQLite rewrites a whole row on each update.
"""

from sqlalchemy import (
    DDL,
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    event,
    text,
)

STORE_FORMAT = 3
"""The schema version. Increment it for each change of the tables, and add a step to `migrations`."""
schema = MetaData()
_KEY_TYPE = BigInteger().with_variant(Integer, "sqlite")


def _make_integer_column(name: str) -> Column[int]:
    return Column(name, BigInteger, nullable=False, default=0)


def _make_partial_index(condition: str, name: str, *columns: str) -> Index:
    return Index(name, *columns, sqlite_where=text(condition), postgresql_where=text(condition))


store_info = Table(
    "rollout_store",
    schema,
    Column("format", Integer, nullable=False),
    Column("fingerprint", String),
    _make_integer_column("revision"),
    Column("base_weights", JSON),
)

# One row per process that uses the store. Its task claims are valid until its lease expires.
replicas = Table(
    "replicas",
    schema,
    Column("name", String, primary_key=True),
    Column("lease_until", Double, nullable=False),
    Column("report", LargeBinary, nullable=False),
)

alerts = Table("alerts", schema, Column("cause", String, primary_key=True), Column("sent_at", Double, nullable=False))

policy = Table(
    "policy",
    schema,
    _make_integer_column("version"),
    _make_integer_column("epoch"),
    Column("salt", String, nullable=False),
    Column("model", String),
    Column("weights", String),
    Column("paused", Boolean, nullable=False),
    Column("rollbacks", JSON, nullable=False),
    Column("aborts", Boolean, nullable=False),
    Column("name", String, nullable=False),
    Column("base_id", String, nullable=False),
    Column("fingerprint", String),
    Index("policies_by_name", "name", unique=True),
)

# Each body is an `EngineRecord`.
engine_records = Table(
    "engine_records", schema, Column("key", String, primary_key=True), Column("body", LargeBinary, nullable=False)
)

locks = Table("locks", schema, Column("name", String, primary_key=True), Column("owner", String, nullable=False))

# The trainer no longer updates the weights of a removed engine, so a restart must not add it again.
removed_engines = Table(
    "removed_engines", schema, Column("url", String, primary_key=True), Column("drain", Boolean, nullable=False)
)
added_engines = Table(
    "added_engines", schema, Column("name", String, primary_key=True), Column("url", String, nullable=False)
)

runs = Table(
    "runs",
    schema,
    Column("key", _KEY_TYPE, primary_key=True),
    Column("name", String, nullable=False, unique=True),
    Column("run_id", String, nullable=False),
    Column("closed", Boolean, nullable=False, default=False),
    _make_integer_column("submitted"),
    _make_integer_column("last_seq"),
    _make_integer_column("acked"),
    Column("keep_after", BigInteger),
    _make_integer_column("expired"),
    _make_integer_column("unacked_bytes"),
    # A cursor up to `inherited_seq` may belong to a deleted run, until this run has also returned it (`read_seq`).
    _make_integer_column("inherited_seq"),
    _make_integer_column("read_seq"),
    Column("max_staleness", BigInteger),
    Column("max_ahead", BigInteger),
    Column("drop_uniform", Boolean, nullable=False, default=False),
    Column("priority", Double, nullable=False, default=1.0),
    Column("claimed_at", Double, nullable=False, default=0.0),
    Column("stats", JSON, nullable=False, default={}),
    Column("policy", String, nullable=False, default="default"),
    sqlite_autoincrement=True,
)

deleted_runs = Table("deleted_runs", schema, Column("name", String, primary_key=True), _make_integer_column("last_seq"))

# The keys of the deleted runs that still have rows in other tables.
unpurged_runs = Table("unpurged_runs", schema, Column("run", BigInteger, primary_key=True, autoincrement=False))

# Keys are never reused, so that an old claim cannot match a new task.
tasks = Table(
    "tasks",
    schema,
    Column("key", _KEY_TYPE, primary_key=True),
    Column("run", BigInteger, nullable=False),
    Column("task_id", String, nullable=False),
    Column("digest", LargeBinary, nullable=False),
    Column("seq", BigInteger),
    Column("spec", LargeBinary),
    Index("tasks_by_id", "run", "task_id", unique=True),
    sqlite_autoincrement=True,
)

# One row per unfinished task. The transaction that deletes the row finishes the task.
queue = Table(
    "queue",
    schema,
    Column("task", _KEY_TYPE, primary_key=True, autoincrement=False),
    Column("run", BigInteger, nullable=False),
    Column("episodes", Integer, nullable=False),
    Column("owner", String),
    _make_integer_column("fence"),
    _make_integer_column("crashes"),
    _make_partial_index("owner IS NULL", "waiting_by_run", "run", "task"),
    _make_partial_index("owner IS NOT NULL", "running_by_run", "run"),
    _make_partial_index("owner IS NOT NULL", "running_by_owner", "owner"),
)

# One row of metadata per stored group. The serialized group is in `groups`.
log = Table(
    "log",
    schema,
    Column("run", BigInteger, primary_key=True),
    Column("seq", BigInteger, primary_key=True),
    _make_integer_column("bytes"),
    Column("acked_at", Double),
    Column("acked_version", BigInteger),
    # The lowest and highest policy version of the group's tokens, or NULL if it has no tokens.
    Column("oldest", BigInteger),
    Column("newest", BigInteger),
    Column("abandoned", Boolean, nullable=False, default=False),
    # See `summary.get_log_columns`.
    Column("task_id", String, nullable=False),
    Column("status", String, nullable=False),
    Column("env", String),
    Column("prompt", String),
    Column("reward", Double),
    Column("lowest", Double),
    Column("highest", Double),
    _make_integer_column("endings"),
    _make_integer_column("episodes"),
    _make_integer_column("turns"),
    _make_integer_column("sampled_tokens"),
    Column("finished_at", Double),
)

# Totals by the policy version of each group's oldest token, including filtered and expired groups.
version_stats = Table(
    "version_stats",
    schema,
    Column("run", BigInteger, primary_key=True),
    Column("version", BigInteger, primary_key=True),
    _make_integer_column("groups"),
    _make_integer_column("rewards"),
    Column("reward_sum", Double, nullable=False),
)

groups = Table(
    "groups",
    schema,
    Column("run", BigInteger, primary_key=True),
    Column("seq", BigInteger, primary_key=True),
    Column("body", LargeBinary, nullable=False),
)
# By default PostgreSQL would compress each body while its run is locked.
_DISABLE_COMPRESSION = DDL("ALTER TABLE groups ALTER body SET STORAGE EXTERNAL")  # type: ignore[no-untyped-call]
event.listen(groups, "after_create", _DISABLE_COMPRESSION.execute_if(dialect="postgresql"))

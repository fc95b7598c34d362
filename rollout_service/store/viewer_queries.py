"""The viewer's read-only store queries. Only `get_group_body` reads the body of a group."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlalchemy as sql

from rollout_client.types import Group, RunInfo

from ..errors import ApiError
from . import runs
from .encoding import decode_body
from .groups import get_stale_condition
from .summary import ENDINGS
from .tables import groups, log, version_stats
from .transaction import Transaction

MAX_CHART_POINTS = 200
THROUGHPUT_WINDOW_S = 600
_THROUGHPUT_WINDOW_GROUPS = 5000
_SUMMARY_COLUMNS = (
    "seq",
    "task_id",
    "prompt",
    "env",
    "reward",
    "lowest",
    "highest",
    "episodes",
    "turns",
    "sampled_tokens",
)


@dataclass(frozen=True)
class GroupFilter:
    """The conditions that a listed group must meet. A field with its default value matches every group."""

    status: str | None = None
    ending: str | None = None
    env: str | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    mixed: bool = False
    version: int | None = None
    search: str | None = None


class FinishedGroup(NamedTuple):
    """The finish time and the size of a group, from which throughput is computed."""

    finished_at: float
    episodes: int
    sampled_tokens: int


class RunOverview(NamedTuple):
    """The stored data from which the summary statistics of a run are computed."""

    info: RunInfo
    rewards_by_version: list[dict[str, Any]]
    window_start: float
    window_end: float
    recent_groups: list[FinishedGroup]
    """Every group that finished after `window_start`."""


class ViewedGroup(NamedTuple):
    """A stored group with its current status."""

    group: Group
    status: str
    first_seq: int
    last_seq: int
    """The run retains the groups from `first_seq` to `last_seq`."""


def get_run_overview(transaction: Transaction, name: str) -> RunOverview:
    """Return the counters, the rewards by version and the recent groups of the run `name`."""
    run = runs.get_run(transaction, name)
    return RunOverview(
        runs.get_run_info(transaction, name),
        _get_rewards_by_version(transaction, run),
        *_get_throughput_window(transaction, run),
    )


def list_group_summaries(
    transaction: Transaction, name: str, group_filter: GroupFilter, before: int | None, after: int | None, limit: int
) -> dict[str, Any]:
    """Return a page of at most `limit` groups of the run `name` that match `group_filter`, newest first.

    The page holds the nearest groups below the seq `before` or, if that is None, above the seq `after`.
    """
    run = runs.get_run(transaction, name)
    status = _build_status_column(transaction, run)
    conditions = [log.c.run == run.key, *_build_conditions(group_filter, status)]
    columns = (*(log.c[column] for column in (*_SUMMARY_COLUMNS, "oldest", "newest", "finished_at", "endings")), status)
    page = sql.select(*columns).where(*conditions).limit(limit)
    if before is None and after is not None:
        rows = transaction.sql.execute(page.where(log.c.seq > after).order_by(log.c.seq)).all()[::-1]
    else:
        upper_seq = run.last_seq + 1 if before is None else before
        rows = transaction.sql.execute(page.where(log.c.seq < upper_seq).order_by(log.c.seq.desc())).all()
    extent = sql.select(sql.func.count(), sql.func.min(log.c.seq), sql.func.max(log.c.seq)).where(*conditions)
    total, first, last = transaction.sql.execute(extent).one()
    envs = sql.select(log.c.env).where(log.c.run == run.key, log.c.env.is_not(None)).distinct().limit(1000)
    return {
        "groups": [row._asdict() | {"endings": _decode_endings(row.endings)} for row in rows],
        "total": total,
        "older": bool(rows) and rows[-1].seq > first,
        "newer": bool(rows) and rows[0].seq < last,
        "cursor": run.last_seq,
        "expired": run.expired,
        "envs": sorted(transaction.sql.scalars(envs)),
    }


def get_group_body(transaction: Transaction, name: str, seq: int) -> ViewedGroup:
    """Return group `seq` of the run `name` as it was stored, with its tokens even if it has since become stale."""
    run = runs.get_run(transaction, name)
    query = (
        sql.select(groups.c.body, _build_status_column(transaction, run))
        .join(log, sql.and_(log.c.run == groups.c.run, log.c.seq == groups.c.seq))
        .where(groups.c.run == run.key, groups.c.seq == seq)
    )
    row = transaction.sql.execute(query).first()
    if row:
        return ViewedGroup(decode_body(row.body), row.status, run.expired + 1, run.last_seq)
    if seq <= run.expired:
        raise ApiError(
            410, "expired", f"group {seq} of run {name!r} has expired; raise retention_s to keep groups longer"
        )
    raise ApiError(404, "unknown_group", f"run {name!r} has no group {seq}; its last is {run.last_seq}")


def _build_status_column(transaction: Transaction, run: runs.RunRow) -> sql.Label[str]:
    """Build the SQL expression for the status with which a read would deliver a group of `run`."""
    return sql.case((get_stale_condition(transaction, run), "stale"), else_=log.c.status).label("status")


def _build_conditions(group_filter: GroupFilter, status: sql.Label[str]) -> list[sql.ColumnElement[bool]]:
    """Translate `group_filter` into SQL conditions. `status` is the expression for a group's current status."""
    conditions = []
    if group_filter.status is not None:
        conditions.append(status == group_filter.status)
    if group_filter.ending is not None:
        conditions.append(log.c.endings.bitwise_and(1 << ENDINGS.index(group_filter.ending)) != 0)
    if group_filter.env is not None:
        conditions.append(log.c.env == group_filter.env)
    if group_filter.min_reward is not None:
        conditions.append(log.c.reward >= group_filter.min_reward)
    if group_filter.max_reward is not None:
        conditions.append(log.c.reward <= group_filter.max_reward)
    if group_filter.mixed:
        conditions.append(log.c.lowest < log.c.highest)
    if group_filter.version is not None:
        conditions += [log.c.oldest <= group_filter.version, log.c.newest >= group_filter.version]
    if group_filter.search:
        matches = (column.icontains(group_filter.search, autoescape=True) for column in (log.c.task_id, log.c.prompt))
        conditions.append(sql.or_(*matches))
    return conditions


def _decode_endings(endings: int) -> list[str]:
    """Return the names of the bits that are set in the bitmask `endings`."""
    return [name for bit, name in enumerate(ENDINGS) if endings >> bit & 1]


def _get_rewards_by_version(transaction: Transaction, run: runs.RunRow) -> list[dict[str, Any]]:
    """Return the mean reward of each policy version or, above `MAX_CHART_POINTS` versions, of each version range."""
    columns = version_stats.c
    has_rewards = (columns.run == run.key, columns.rewards > 0)
    extent = sql.select(sql.func.count(), sql.func.min(columns.version), sql.func.max(columns.version)).where(
        *has_rewards
    )
    count, first, last = transaction.sql.execute(extent).one()
    bucket = (
        columns.version
        if count <= MAX_CHART_POINTS
        else (columns.version - first) // ((last - first) // MAX_CHART_POINTS + 1)
    )
    sums = map(sql.func.sum, (columns.rewards, columns.reward_sum))
    points = (
        sql.select(sql.func.min(columns.version), sql.func.max(columns.version), *sums)
        .where(*has_rewards)
        .group_by(bucket)
    )
    return [
        {"first": first_version, "last": last_version, "episodes": int(rewards), "reward": total / int(rewards)}
        for first_version, last_version, rewards, total in sorted(transaction.sql.execute(points))
    ]


def _get_throughput_window(transaction: Transaction, run: runs.RunRow) -> tuple[float, float, list[FinishedGroup]]:
    """Return the start, the end and the groups of the throughput window of `run`.

    The window ends now if the run has pending tasks, and otherwise when its last group finished.
    """
    query = sql.select(log.c.finished_at, log.c.episodes, log.c.sampled_tokens).where(
        log.c.run == run.key, log.c.seq > run.last_seq - _THROUGHPUT_WINDOW_GROUPS, log.c.finished_at.is_not(None)
    )
    rows = [FinishedGroup(*row) for row in transaction.sql.execute(query)]
    if not rows:
        return 0, 0, []
    end = max(max(rows).finished_at, transaction.now() if run.submitted > run.last_seq else 0)
    start = max(min(rows).finished_at, end - THROUGHPUT_WINDOW_S)
    return start, end, [row for row in rows if row.finished_at > start]

"""The control state: the policies, their base weights, and the engines that were added or removed through the API."""

import secrets
from collections.abc import Collection
from dataclasses import asdict, replace
from typing import NamedTuple

import sqlalchemy as sql

from ..errors import ApiError
from ..policy.state import DEFAULT_POLICY, BaseWeights, Policy, Rollback
from ..policy.update import PolicyUpdate
from . import engine_records, runs, tables
from .transaction import CONTROL_STATE_CHANGED, Transaction

MAX_POLICIES = 256
_SELECT_POLICY = tables.policy.select().where(tables.policy.c.name == sql.bindparam("policy_name"))
_HAS_PENDING_TASKS = tables.runs.c.submitted > tables.runs.c.last_seq


class ControlState(NamedTuple):
    """What every replica must apply."""

    revision: int
    """Increases with each change."""
    policies: dict[str, Policy]
    base: BaseWeights
    added_engines: dict[str, str]
    """The URL of each engine, by its name."""
    removed_engines: dict[str, bool]
    """By engine name, whether its generations may finish."""

    def get_policy(self, name: str) -> Policy:
        """Return the policy `name`, or raise ApiError if there is none."""
        if name not in self.policies:
            raise ApiError(404, "unknown_policy", f"there is no policy named {name!r}; GET /v1/policies lists them")
        return self.policies[name]


def get_policy(transaction: Transaction, name: str) -> Policy:
    """Return the policy `name`. One that has been deleted reads as a new one."""
    row = transaction.sql.execute(_SELECT_POLICY, {"policy_name": name}).first()
    return _parse_policy(row._asdict()) if row else Policy(name)


def get_control_state(transaction: Transaction) -> ControlState:
    info = transaction.sql.execute(tables.store_info.select()).one()
    rows = transaction.sql.execute(tables.policy.select().order_by(tables.policy.c.name))
    policies = {row.name: _parse_policy(row._asdict()) for row in rows}
    added = {row.name: row.url for row in transaction.sql.execute(tables.added_engines.select())}
    removed = {row.url: row.drain for row in transaction.sql.execute(tables.removed_engines.select())}
    return ControlState(info.revision, policies, BaseWeights(**info.base_weights or {}), added, removed)


def ensure_policy(transaction: Transaction, name: str = DEFAULT_POLICY) -> ControlState:
    """Create the policy `name` at version 0, unless it exists."""
    state = _lock_control_state(transaction)
    if name in state.policies:
        return state
    if len(state.policies) >= MAX_POLICIES:
        raise ApiError(409, "too_many_policies", f"the store has {MAX_POLICIES} policies; delete those that are unused")
    transaction.sql.execute(tables.policy.insert().values(asdict(Policy(name, salt=secrets.token_hex(16)))))
    return _increment_revision(transaction)


def pause_policy(transaction: Transaction, name: str, aborts: bool) -> ControlState:
    policy = ensure_policy(transaction, name).policies[name]
    return _write_policy(transaction, replace(policy, paused=True, aborts=aborts))


def unpause_policy(transaction: Transaction, name: str) -> ControlState:
    return _write_policy(transaction, replace(ensure_policy(transaction, name).policies[name], paused=False))


def check_base_change(transaction: Transaction, name: str) -> None:
    """Raise ApiError if a policy other than `name` depends on the current base weights."""
    state = get_control_state(transaction)
    busy_names = set(transaction.sql.scalars(sql.select(tables.runs.c.policy).where(_HAS_PENDING_TASKS)))
    for other in state.policies.values():
        if other.name != name and other.base_id == state.base.id and (other.epoch or other.name in busy_names):
            raise ApiError(
                409,
                "base_in_use",
                f"policy {name!r} would replace the base weights, which policy {other.name!r} also samples from. "
                f"Publish a LoRA adapter instead, or DELETE /v1/policies/{other.name} first",
            )


def commit_update(transaction: Transaction, update: PolicyUpdate, present_engines: Collection[str]) -> ControlState:
    """Store the result of a `resume`. If the trainer sent the weights, the `present_engines` now hold them."""
    state = ensure_policy(transaction, update.policy.name)
    if update.base != state.base:
        check_base_change(transaction, update.policy.name)
        transaction.sql.execute(tables.store_info.update().values(base_weights=asdict(update.base)))
    if update.policy.version < state.policies[update.policy.name].version:
        _abandon_later_versions(transaction, update.policy)
    engine_records.record_resume(transaction, update, present_engines)
    return _write_policy(transaction, update.policy)


def delete_policy(transaction: Transaction, name: str) -> ControlState:
    """Delete the policy `name`, or reset it to version 0 if it is the default or an open run names it.

    Raise ApiError if it has unfinished tasks.
    """
    state = _lock_control_state(transaction)
    state.get_policy(name)
    policy_runs = [run for run in runs.lock_all_runs(transaction).values() if run.policy == name]
    for run in policy_runs:
        if run.submitted > run.last_seq:
            raise ApiError(409, "policy_in_use", f"run {run.name!r} has unfinished tasks of policy {name!r}")
    transaction.sql.execute(tables.policy.delete().where(tables.policy.c.name == name))
    if not any(other.base_id == state.base.id for other in state.policies.values() if other.name != name):
        transaction.sql.execute(tables.store_info.update().values(base_weights=asdict(BaseWeights())))
    if name == DEFAULT_POLICY or any(not run.closed for run in policy_runs):
        ensure_policy(transaction, name)
    return _increment_revision(transaction)


def add_engine(transaction: Transaction, name: str, url: str) -> ControlState:
    _delete_engine_rows(transaction, name)
    transaction.sql.execute(tables.added_engines.insert().values(name=name, url=url))
    return _increment_revision(transaction)


def remove_engine(transaction: Transaction, name: str, drain: bool) -> ControlState:
    _delete_engine_rows(transaction, name)
    transaction.sql.execute(tables.removed_engines.insert().values(url=name, drain=drain))
    return _increment_revision(transaction)


def _abandon_later_versions(transaction: Transaction, policy: Policy) -> None:
    """Mark the groups with tokens of versions above that of `policy` as stale, in its runs that have not finished."""
    # With these locks, each group is stored before this, or by a transaction that sees the rollback.
    run_keys = [
        run.key
        for run in runs.lock_all_runs(transaction).values()
        if run.policy == policy.name and not (run.closed and run.last_seq == run.submitted)
    ]
    log = tables.log
    stats = tables.version_stats
    for run_key in run_keys:
        transaction.sql.execute(
            log.update().where(log.c.run == run_key, log.c.newest > policy.version).values(abandoned=True)
        )
        transaction.sql.execute(stats.delete().where(stats.c.run == run_key, stats.c.version > policy.version))


def _parse_policy(columns: dict[str, object]) -> Policy:
    policy = Policy(**columns)  # type: ignore[arg-type]
    return replace(policy, rollbacks=tuple(Rollback(*pair) for pair in policy.rollbacks))


def _delete_engine_rows(transaction: Transaction, name: str) -> None:
    transaction.lock_store()
    transaction.sql.execute(tables.added_engines.delete().where(tables.added_engines.c.name == name))
    transaction.sql.execute(tables.removed_engines.delete().where(tables.removed_engines.c.url == name))


def _lock_control_state(transaction: Transaction) -> ControlState:
    transaction.lock_store()
    return get_control_state(transaction)


def _write_policy(transaction: Transaction, policy: Policy) -> ControlState:
    transaction.sql.execute(tables.policy.update().where(tables.policy.c.name == policy.name).values(asdict(policy)))
    return _increment_revision(transaction)


def _increment_revision(transaction: Transaction) -> ControlState:
    transaction.sql.execute(tables.store_info.update().values(revision=tables.store_info.c.revision + 1))
    transaction.changed.add(CONTROL_STATE_CHANGED)
    return get_control_state(transaction)

"""Verifies and changes the weights of one engine, and keeps its stored record true at every step."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from ..engines.handle import EngineHandle, HeldWeights
from ..engines.protocol import EngineError, EngineRejectedError
from ..policy.checkpoint import locate_published_directory
from ..policy.engine_record import (
    DEFAULT_LABEL,
    LOADING_LABEL,
    PARTLY_LOADED,
    EngineIdentity,
    EngineRecord,
    reconcile_record,
)
from ..policy.state import MANAGED_ADAPTER_PREFIX, BaseWeights, Policy
from ..store import Store, Transaction
from ..store.engine_records import get_record, replace_record
from ..store.policy import ControlState, get_control_state


class EngineObservation(NamedTuple):
    """An engine's identity, its record as corrected by that, and the control state at the time."""

    identity: EngineIdentity
    record: EngineRecord
    stored_record: EngineRecord | None
    state: ControlState

    def get_missing_adapters(self) -> list[Policy]:
        """Return the policies whose adapters the service should load into the engine."""
        return [
            policy
            for policy in self.state.policies.values()
            if policy.has_managed_adapter
            and policy.base_id == self.record.base_id == self.state.base.id
            and policy.model not in self.identity.adapters
        ]

    def get_unused_adapters(self) -> list[str]:
        """Return the adapters that the service has loaded, and that no policy samples from any more."""
        used_names = {policy.model for policy in self.state.policies.values()}
        return [name for name in self.identity.adapters - used_names if name.startswith(MANAGED_ADAPTER_PREFIX)]

    @property
    def needs_repair(self) -> bool:
        if self.record != self.stored_record or self.record.needs_label or self.record.can_restore(self.state.base):
            return True
        return bool(self.get_missing_adapters() or self.get_unused_adapters())


class EngineWeights:
    """The weights of the engine behind `handle`, whose record has the key `key`.

    Every method but `observe` and `publish` requires the cluster's lock named `key`. `on_change` is called after the
    handle has been told what its engine holds.
    """

    def __init__(
        self, handle: EngineHandle, key: str, store: Store, weights_root: Path | None, on_change: Callable[[], None]
    ) -> None:
        self.handle = handle
        self.key = key
        self._engine = handle.engine
        self._store = store
        self._weights_root = weights_root
        self._on_change = on_change

    async def observe(self) -> EngineObservation:
        state, stored_record = await self._store.read(_read_state_and_record, self.key)
        identity = await self._engine.fetch_identity()
        is_paused = any(policy.paused for policy in state.policies.values())
        return EngineObservation(identity, reconcile_record(stored_record, identity, is_paused), stored_record, state)

    def publish(self, observation: EngineObservation, error: str | None = None) -> None:
        """Tell the handle which policies the engine holds. `error` is why the last repair failed."""
        identity, record, _, state = observation
        policies = [policy for policy in state.policies.values() if policy.base_id == state.base.id]
        held = [policy for policy in policies if record.holds(policy, state.base, identity.adapters)]
        lacking = next((policy for policy in policies if policy not in held), None)
        problem = None
        if lacking and not record.needs_label:
            problem = _describe_problem(record, lacking, state.base, error)
        is_initial = state.base.source == "initial"
        survives_restart = is_initial and not any(policy.has_trainer_adapter for policy in held)
        start_time = None if survives_restart or record.has_own_label else record.process_start_time
        salts = {policy.name: policy.salt for policy in held}
        self.handle.set_held_weights(HeldWeights(salts, record.label, is_initial, start_time, problem))
        self._on_change()

    def publish_check_error(self, error: EngineError) -> None:
        """Report that the engine could not be observed, unless earlier evidence still covers its responses."""
        if not self.handle.held_weights.salts:
            self.handle.set_held_weights(HeldWeights(problem=f"its weights cannot be checked: {error}"))

    async def refresh_record(self) -> EngineObservation:
        """Observe the engine, and store its corrected record."""
        while True:
            observation = await self.observe()
            if observation.record == observation.stored_record or await self._store.write(
                replace_record, self.key, observation.stored_record, observation.record
            ):
                return observation._replace(stored_record=observation.record)

    async def repair(self) -> None:
        """Give the engine what it lacks of the stored control state, as far as the service has it."""
        observation = await self.refresh_record()
        record = observation.record
        base = observation.state.base
        if record.needs_label:
            is_current = record.base_id == base.id
            if is_current:
                await self._engine.set_weight_label(base.label)
            await self._save(
                record, replace(record, label=base.label if is_current else record.label, needs_label=False)
            )
        elif record.can_restore(base):
            await self.load_base(observation, base)
            observation = await self.refresh_record()
        for name in observation.get_unused_adapters():
            await self._engine.unload_adapter(name)
        errors = []
        for policy in observation.get_missing_adapters():
            try:
                await self.load_adapter(policy)
            except (EngineRejectedError, ValueError) as error:  # One policy's adapter must not block the others.
                errors.append(error)
        if errors:
            raise errors[0]

    async def load_base(self, observation: EngineObservation, base: BaseWeights) -> None:
        """Load `base`. After any error but EngineRejectedError, the record says that the engine is partly loaded."""
        record = observation.record
        path = await self._locate(base.directory, base.fingerprint) if base.directory else None
        loading = replace(record, base_id=PARTLY_LOADED, needs_label=False)
        await self._save(record, loading)
        self.publish(observation._replace(record=loading))
        try:
            # With this label, any response that overlaps the load is discarded, whichever replica requested it.
            await self._engine.set_weight_label(LOADING_LABEL)
            await self._engine.load_weights(path)
        except EngineRejectedError:
            if record.label is not None:
                await self._engine.set_weight_label(record.label)
            await self._save(loading, record)
            raise
        identity = await self._engine.fetch_identity()
        if (identity.label, identity.process_start_time) != (LOADING_LABEL, record.process_start_time):
            raise EngineError("the engine restarted during the load")
        if base.directory:
            await self._locate(base.directory, base.fingerprint)  # The files must not have changed during the load.
        label = base.label if base.directory else DEFAULT_LABEL
        await self._engine.set_weight_label(label)
        await self._save(loading, replace(loading, base_id=base.id, label=label, has_restarted=False))

    async def load_adapter(self, policy: Policy) -> None:
        assert policy.model and policy.weights
        await self._engine.load_adapter(policy.model, await self._locate(policy.weights, policy.fingerprint))

    async def is_reachable(self) -> bool:
        return await self._engine.check_health() != "down"

    async def _locate(self, directory: str, fingerprint: str | None) -> Path:
        return await asyncio.to_thread(locate_published_directory, self._weights_root, directory, fingerprint)

    async def _save(self, expected: EngineRecord, record: EngineRecord) -> None:
        if not await self._store.write(replace_record, self.key, expected, record):
            raise EngineError("a resume changed the engine's record in the meantime")


def _read_state_and_record(transaction: Transaction, key: str) -> tuple[ControlState, EngineRecord | None]:
    return get_control_state(transaction), get_record(transaction, key)


def _describe_problem(record: EngineRecord, policy: Policy, base: BaseWeights, error: str | None) -> str:
    if record.base_id != base.id:
        cause = record.describe_base(base)
        is_restorable = record.can_restore(base)
    else:
        cause = f"it does not hold the adapter of policy {policy.name!r}, version {policy.version}"
        is_restorable = policy.has_managed_adapter
    if error:
        return f"{cause}; loading failed: {error}"
    return f"{cause}; " + ("the service is loading it" if is_restorable else "it waits for the next resume")

"""What is known of the weights in one engine process, and the rules that update this knowledge. There is no I/O here.

There are two kinds of evidence that an engine still holds the recorded weights. Its label is one that the service has
set, which a restart would have reset. Or its process has the recorded start time.
"""

from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from .state import INITIAL_BASE_ID, BaseWeights, Policy

PARTLY_LOADED = "partly loaded"
"""The `base_id` from the start of a load until its success."""
UNANNOUNCED = "unannounced"
"""The `base_id` after someone else has changed the engine's label. The service never overwrites such weights."""
UNKNOWN = "unknown"
"""The `base_id` of an engine whose label had already been changed when the service first saw it."""
DEFAULT_LABEL = "default"
"""The label with which vLLM and SGLang start."""
LOADING_LABEL = "loading"


class EngineIdentity(NamedTuple):
    """What an engine reveals about its process and its weights."""

    label: str | None = None
    """Its weight version label, or None if the service can neither read nor set it."""
    process_start_time: float | None = None
    adapters: frozenset[str] = frozenset()


class EngineRecord(msgspec.Struct, frozen=True):
    """The stored knowledge of one engine, which all replicas share."""

    base_id: str = INITIAL_BASE_ID
    label: str | None = None
    process_start_time: float | None = None
    needs_label: bool = False
    """The trainer has announced `base_id`, and the engine's label has not been set to match yet."""
    adapter_salts: dict[str, str] = {}
    """By policy name, the salt of the epoch whose adapter the trainer loaded into this process."""
    has_restarted: bool = False
    restarted_during_pause: bool = False
    """The process may have started after the trainer sent the weights that the next `resume` announces."""

    @property
    def has_own_label(self) -> bool:
        """Whether a restart would change `label`, which every response carries."""
        return self.label not in (None, DEFAULT_LABEL)

    def holds(self, policy: Policy, base: BaseWeights, adapters: frozenset[str]) -> bool:
        """Return whether the engine, which serves `adapters`, holds the current version of `policy`."""
        if self.needs_label or not self.base_id == policy.base_id == base.id:
            return False
        if policy.has_trainer_adapter and self.adapter_salts.get(policy.name) != policy.salt:
            return False
        return policy.model is None or policy.model in adapters

    def can_restore(self, base: BaseWeights) -> bool:
        """Return whether the engine lacks `base`, and the service can and may load it."""
        if self.base_id == UNKNOWN:
            return base.source == "directory"
        return self.base_id not in (base.id, UNANNOUNCED) and base.source != "trainer"

    def describe_base(self, base: BaseWeights) -> str:
        """Return why the engine is not known to hold `base`."""
        if self.base_id in (UNANNOUNCED, UNKNOWN):
            return f"its weight label is {self.label!r}, which no call of resume has announced"
        if self.base_id == PARTLY_LOADED:
            return "a load of weights into it has not completed"
        if self.base_id == INITIAL_BASE_ID:
            event = "restarted" if self.has_restarted else "joined"
            return f"it has {event} with its initial weights, and does not hold version {base.version}"
        return f"it is not known to hold version {base.version}"


def reconcile_record(record: EngineRecord | None, identity: EngineIdentity, is_paused: bool) -> EngineRecord:
    """Return `record` as corrected by the `identity` that the engine shows now.

    `is_paused` says whether any policy is paused, so that a trainer may be sending weights.
    """
    label = identity.label
    has_default_label = label in (None, DEFAULT_LABEL)
    new_record = EngineRecord(INITIAL_BASE_ID if has_default_label else UNKNOWN, label, identity.process_start_time)
    if record is None:
        return new_record
    if identity.process_start_time != record.process_start_time or (label != record.label and has_default_label):
        return replace(new_record, has_restarted=True, restarted_during_pause=is_paused)
    if label == record.label:
        return record
    if record.needs_label or record.base_id == PARTLY_LOADED:  # The trainer or an interrupted load has set it.
        return replace(record, label=label)
    return replace(record, base_id=UNANNOUNCED, label=label)


def record_announcement(record: EngineRecord, policy: Policy, base: BaseWeights) -> EngineRecord:
    """Return `record` after the trainer has announced that it sent the weights of `policy` to the engine."""
    if record.restarted_during_pause:
        return record
    if policy.model:
        return replace(record, adapter_salts=record.adapter_salts | {policy.name: policy.salt})
    if record.label is None and record.process_start_time is None and base.source == "trainer":
        return record  # Its restart could not be detected.
    return replace(record, base_id=base.id, needs_label=record.label is not None and base.source == "trainer")

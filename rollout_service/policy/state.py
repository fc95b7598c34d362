"""Policies, and the base weights that they share."""

import hashlib
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

DEFAULT_POLICY = "default"
POLICY_NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$"
INITIAL_BASE_ID = "initial"
MANAGED_ADAPTER_PREFIX = "rollout--"
"""Starts the names of the LoRA adapters that the service loads, and that it therefore also unloads."""


class Rollback(NamedTuple):
    """In `epoch`, the trainer went back to `version`."""

    epoch: int
    version: int


@dataclass(frozen=True, slots=True)
class BaseWeights:
    """The full weights that every engine must hold. Policies are these weights, or LoRA adapters on them."""

    id: str = INITIAL_BASE_ID
    source: Literal["initial", "directory", "trainer"] = "initial"
    """`initial` weights are those that an engine starts with. Only the trainer can send `trainer` weights again."""
    version: int = 0
    directory: str | None = None
    fingerprint: str | None = None
    """Identifies the files that `directory` had when it was published."""

    @property
    def label(self) -> str:
        """The value of the engines' weight version label while they hold these weights."""
        return str(self.version)


@dataclass(frozen=True, slots=True)
class Policy:
    """The state that a trainer sets with `pause` and `resume`. The fields are the columns of the `policy` table."""

    name: str = DEFAULT_POLICY
    version: int = 0
    epoch: int = 0
    """The number of weight updates so far. Unlike `version`, it never decreases."""
    salt: str = "unset"
    """The engines' `cache_salt`, which keeps their prefix caches from mixing weights. Each epoch has a random one."""
    base_id: str = INITIAL_BASE_ID
    """The id of the base weights that this version consists of, or that its adapter applies to."""
    model: str | None = None
    """The name under which the engines serve the policy's LoRA adapter, if it has one."""
    weights: str | None = None
    """The directory from which the service loads this version, relative to `weights_root`."""
    fingerprint: str | None = None
    """Identifies the files that `weights` had when it was published."""
    paused: bool = False
    aborts: bool = True
    """Whether the pause aborts the generations in flight, instead of waiting for them."""
    rollbacks: tuple[Rollback, ...] = ()

    @property
    def has_managed_adapter(self) -> bool:
        """Whether the service loads the adapter from `weights`."""
        return bool(self.model and self.weights)

    @property
    def has_trainer_adapter(self) -> bool:
        """Whether the trainer loads the adapter into the engines itself."""
        return bool(self.model and not self.weights)

    def create_successor(self, version: int) -> "Policy":
        """Return the next epoch, unpaused and so far without weights. A lower `version` is a rollback."""
        epoch = self.epoch + 1
        rollbacks = (*self.rollbacks, Rollback(epoch, version)) if version < self.version else self.rollbacks
        return Policy(self.name, version, epoch, secrets.token_hex(16), self.base_id, rollbacks=rollbacks)

    def with_managed_adapter(self, directory: str, fingerprint: str) -> "Policy":
        """Return this epoch with the adapter in `directory`, under a name that no other weights have had."""
        model = f"{MANAGED_ADAPTER_PREFIX}{self.name}-v{self.version}-{self.salt[:8]}"
        return replace(self, model=model, weights=directory, fingerprint=fingerprint)

    def compute_weights_fingerprint(self, *model_identity: str) -> str:
        """Return a digest of `model_identity` and this epoch. Before any update, it is the same in every store."""
        parts = (*model_identity, self.salt if self.epoch else "")
        return hashlib.blake2b(ascii(parts).encode(), digest_size=16).hexdigest()

    def is_rolled_back(self, sampled: Iterable[tuple[int, int]]) -> bool:
        """Return whether a later rollback discarded any of the `sampled` pairs of epoch and version."""
        return any(
            rollback.epoch > epoch and rollback.version < version
            for epoch, version in sampled
            for rollback in self.rollbacks
        )

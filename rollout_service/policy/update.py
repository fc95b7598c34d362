"""Interprets the arguments of `resume` as a change of a policy and of the base weights."""

from dataclasses import replace
from typing import NamedTuple

from ..errors import InvalidFieldError
from .checkpoint import Checkpoint
from .state import BaseWeights, Policy


class ResumeArguments(NamedTuple):
    """A call of `resume`, with its directory already validated."""

    version: int | None = None
    checkpoint: Checkpoint | None = None
    model: str | None = None
    sets_model: bool = False
    """Whether `model` was given. If not, an adapter that the trainer loads keeps its name."""


class PolicyUpdate(NamedTuple):
    """The state after a `resume`."""

    policy: Policy
    base: BaseWeights
    is_announcement: bool = False
    """The trainer has sent these weights itself, to the engines that are up now."""


def plan_update(policy: Policy, base: BaseWeights, arguments: ResumeArguments) -> PolicyUpdate:
    """Return what `arguments` make of `policy` and `base`. The epoch stays the same if the weights do."""
    checkpoint = arguments.checkpoint
    version = policy.version if arguments.version is None else arguments.version
    successor = replace(policy.create_successor(version), base_id=base.id)
    unpaused = PolicyUpdate(replace(policy, paused=False), base)
    if checkpoint:
        if arguments.model:
            raise InvalidFieldError(
                "model", "omit it when weights is given; the service names the adapter that it loads"
            )
        published = (policy.version, policy.weights, policy.fingerprint)
        if published == (version, checkpoint.relative_path, checkpoint.fingerprint):  # The call is a retry.
            return unpaused
        if checkpoint.is_adapter:
            return PolicyUpdate(successor.with_managed_adapter(checkpoint.relative_path, checkpoint.fingerprint), base)
        base = BaseWeights(successor.salt, "directory", version, checkpoint.relative_path, checkpoint.fingerprint)
        successor = replace(successor, base_id=base.id, weights=base.directory, fingerprint=base.fingerprint)
        return PolicyUpdate(successor, base)

    inherited_model = policy.model if policy.has_trainer_adapter else None
    model = arguments.model if arguments.sets_model else inherited_model
    # The trainer may have sent other weights under the same version, unless the service loads this one.
    is_same_version = arguments.version is None or (version == policy.version and policy.weights is not None)
    if is_same_version and model == inherited_model:
        return unpaused
    if model:
        return PolicyUpdate(replace(successor, model=model), base, is_announcement=True)
    if version == 0 and base.source != "trainer":
        initial = BaseWeights()
        return PolicyUpdate(replace(successor, base_id=initial.id), initial, is_announcement=base == initial)
    base = BaseWeights(successor.salt, "trainer", version)
    return PolicyUpdate(replace(successor, base_id=base.id), base, is_announcement=True)

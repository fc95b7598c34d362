"""Identifies a function of an environment in a form that can be sent to another process."""

from typing import Literal, NamedTuple


class CallTarget(NamedTuple):
    """A hook, tool or reward function. `EnvironmentSpec.resolve_target` returns the callable."""

    kind: Literal["hook", "tool", "reward_function"]
    name: str
    reward_function_index: int = 0
    """The index in `EnvironmentSpec.reward_functions`, whose names need not be unique."""

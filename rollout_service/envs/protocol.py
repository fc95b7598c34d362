"""The public types that an environment's author may need."""

from dataclasses import dataclass, field
from typing import Any

from rollout_client.types import CallError


class EnvironmentFailure(Exception):
    """The environment failed for a reason that the model did not cause. The episode is retried with a new instance."""


@dataclass(frozen=True)
class Feedback:
    """The return value of a tool or of `respond` that carries more than text."""

    text: str | None = None
    reward: float | None = None
    """Added to this turn's reward."""
    inline: bool = False
    """For `respond` only: append the text to the assistant's turn, without template tokens and masked from the loss."""


@dataclass(frozen=True)
class FailedCallFeedback(Feedback):
    """The return value of a built-in tool whose call is recorded with `error`, while the model sees only `text`."""

    error: CallError = "raised"


@dataclass(frozen=True)
class Endpoint:
    """The argument of `run`: the API through which the agent calls the model. It is valid for one attempt."""

    base_url: str
    api_key: str = field(repr=False)
    model: str
    messages: list[dict[str, Any]]
    """The episode's first prompt."""

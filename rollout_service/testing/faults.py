"""Faults that the scripted server can inject into a completion request."""

from collections.abc import Callable
from enum import StrEnum, auto
from typing import Any

from rollout_client.invariants import PLACEHOLDER_LOGPROB


class Fault(StrEnum):
    """A fault that `ScriptedVllm.fail` injects into one completion request."""

    ABORT = auto()
    """HTTP 200 with the first half of the tokens and the finish reason `abort`."""
    ABORT_EMPTY = auto()
    """As ABORT, with no tokens."""
    NO_LOGPROBS = auto()
    SHORT_LOGPROBS = auto()
    NULL_LOGPROB = auto()
    NAN_LOGPROB = auto()
    POSITIVE_LOGPROB = auto()
    PLACEHOLDER_LOGPROB = auto()
    NO_IDS = auto()
    NO_FINISH_REASON = auto()
    WRONG_ECHO = auto()
    """`prompt_token_ids` differs from the prompt in its last token."""
    WRONG_COUNT = auto()
    """`usage.prompt_tokens` is too low by 1."""
    CUT_BODY = auto()
    """The JSON body is truncated to half its length."""
    DISCONNECT = auto()
    SERVER_ERROR = auto()
    PAUSED = auto()
    """HTTP 503, as while vLLM is paused."""
    REFUSE = auto()
    """HTTP 400."""
    UNTIL_ABORTED = auto()
    """Waits for `/abort_requests`, which requires `dev_mode`, and then responds as ABORT does."""
    HANG = auto()
    """Sends one byte per second until the client disconnects."""


FAULT_STATUS_CODES: dict[Fault | None, int] = {Fault.SERVER_ERROR: 500, Fault.PAUSED: 503, Fault.REFUSE: 400}
NAN_MARKER = "@NaN@"
"""Replaced by NaN after serialization, because orjson would write NaN as null."""


def _make_last_logprob_setter(value: object) -> Callable[[dict[str, Any]], None]:
    def set_last_logprob(body: dict[str, Any]) -> None:
        logprobs = body["choices"][0]["logprobs"]
        logprobs["token_logprobs"] = [*logprobs["token_logprobs"][:-1], value]

    return set_last_logprob


def _corrupt_prompt_echo(body: dict[str, Any]) -> None:
    body["choices"][0]["prompt_token_ids"][-1] += 1


RESPONSE_MUTATORS: dict[Fault, Callable[[dict[str, Any]], object]] = {
    Fault.NO_LOGPROBS: lambda body: body["choices"][0].update(logprobs=None),
    Fault.SHORT_LOGPROBS: lambda body: body["choices"][0]["logprobs"]["token_logprobs"].pop(),
    Fault.NULL_LOGPROB: _make_last_logprob_setter(None),
    Fault.NAN_LOGPROB: _make_last_logprob_setter(NAN_MARKER),
    Fault.POSITIVE_LOGPROB: _make_last_logprob_setter(0.5),
    Fault.PLACEHOLDER_LOGPROB: _make_last_logprob_setter(PLACEHOLDER_LOGPROB),
    Fault.NO_IDS: lambda body: body["choices"][0].update(token_ids=None),
    Fault.NO_FINISH_REASON: lambda body: body["choices"][0].update(finish_reason=None),
    Fault.WRONG_ECHO: _corrupt_prompt_echo,
    Fault.WRONG_COUNT: lambda body: body["usage"].update(prompt_tokens=body["usage"]["prompt_tokens"] - 1),
}

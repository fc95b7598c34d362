"""Checks an engine's output and assigns policy versions to its tokens, before any of it reaches a token buffer."""

from typing import Literal, NamedTuple

from rollout_client.invariants import are_logprobs_valid
from rollout_client.token_buffer import SampledSpan

from ..policy.gate import PolicyGate
from ..policy.state import Policy
from .handle import HeldWeights
from .protocol import EngineBusyError, EngineError, GenerationOutput, GenerationRequest, WeightMismatchError

StopKind = Literal["token", "string"]
_MAX_VERSION_DIGITS = 18


class ValidatedGeneration(NamedTuple):
    """The result of one successful request."""

    spans: list[SampledSpan]
    """There is at least one span, and none is empty."""
    stop_kind: StopKind | None
    """None if the output ended before a stop token or a stop string."""
    policy: Policy
    """The policy as it was when the request was sent."""
    request_count: int
    """The requests that were sent, failed ones included."""
    output: GenerationOutput


def validate_generation(output: GenerationOutput, request: GenerationRequest) -> StopKind | None:
    """Return what stopped `output`, if anything did. Raise EngineError if it is not a valid response to `request`."""
    ids = output.ids
    if not len(ids):
        if output.finish_reason == "abort":
            raise EngineBusyError("the request was aborted before its first token")
        raise EngineError("the response has no tokens")
    if len(output.logprobs) != len(ids):
        raise EngineError(f"the response has {len(ids)} ids and {len(output.logprobs)} logprobs")
    if not are_logprobs_valid(output.logprobs):
        raise EngineError("a logprob is positive, not finite, or the engine's placeholder")
    if len(ids) > request.max_tokens or ids.min() < 0:
        raise EngineError(f"the response has a negative id, or more than max_tokens ({request.max_tokens}) tokens")
    top_count = request.sampling.top_logprobs
    if top_count and (output.top is None or output.top.shape != (len(ids), top_count)):
        raise EngineError(f"the response does not have {top_count} top logprobs for each token")
    if request.scored_token_count:
        scores = output.prompt_logprobs
        if scores is None or len(scores) != request.scored_token_count or not are_logprobs_valid(scores):
            raise EngineError("the response does not have a valid logprob for each scored token of the prompt")
    if output.finish_reason == "stop":
        return "string" if output.stopped_by_string else "token"
    return "token" if int(ids[-1]) in request.stop_ids else None


def split_by_version(
    output: GenerationOutput, held: HeldWeights, policy: Policy, gate: PolicyGate
) -> list[SampledSpan]:
    """Split `output` into spans of one policy version each, by the engine's weight labels.

    When the request was sent, the engine had the `held` weights, and `gate` had `policy`. Raise WeightMismatchError
    for a label that is neither that of those weights, nor a version that the trainer has announced since.
    """
    spans: list[SampledSpan] = []
    token_count = len(output.ids)
    start = 0
    for label_end, label in (*output.weight_versions, (token_count, "")):
        end = min(label_end, token_count)
        if start < end:
            span = SampledSpan(output.ids, output.logprobs, _resolve_label(label, held, policy, gate), output.top)
            spans.append(span if end - start == token_count else span[start:end])
            start = end
    return spans


def _resolve_label(label: str, held: HeldWeights, policy: Policy, gate: PolicyGate) -> int:
    if not label or label == held.label:
        return policy.version
    is_number = label.isascii() and label.isdigit() and len(label) <= _MAX_VERSION_DIGITS
    if is_number and gate.was_announced(int(label), policy.epoch):
        return int(label)
    # A label that the service cannot set is evidence only if the trainer sets it to its version.
    if held.label is None and (held.is_initial or not is_number or int(label) == policy.version):
        return policy.version
    raise WeightMismatchError(f"its tokens have the weight label {label!r:.80}, not that of version {policy.version}")

"""The service's prefix merge for steps from any source, and per-token rewards."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from .token_buffer import CANDIDATE_DTYPE, SampledSpan, TokenBufferSet, TopCandidates
from .types import FloatArray, MaskArray, Segment, TokenIdArray, TopLogprobs, Trajectory


@dataclass(frozen=True)
class Step:
    """One model call. All fields except `prompt_ids` describe the response."""

    prompt_ids: npt.ArrayLike
    response_ids: npt.ArrayLike
    logprobs: npt.ArrayLike | None = None
    """None means not recorded. An empty list is the logprobs of an empty response."""
    rewards: npt.ArrayLike | None = None
    """One per token, or a scalar, which is assigned to the last token."""
    loss_mask: npt.ArrayLike | None = None
    """By default every response token is trained."""
    top_ids: npt.ArrayLike | None = None
    top_logprobs: npt.ArrayLike | None = None
    """With `top_ids`: a row of candidates for each response token."""


@dataclass(frozen=True)
class Merged:
    """One training sequence. The arrays have equal length and include the prompt."""

    token_ids: TokenIdArray
    loss_mask: MaskArray
    logprobs: FloatArray | None
    rewards: FloatArray | None
    prompt_length: int
    steps: list[int]
    """The indexes of the input steps that the sequence contains."""
    top: TopLogprobs | None = None


def merge_steps(steps: Iterable[Step]) -> list[Merged]:
    """Merge the `steps` of one episode into training sequences.

    A step extends a sequence if that whole sequence is a prefix of its prompt. Otherwise it starts a new sequence.
    """
    steps = list(steps)
    if len({step.logprobs is None for step in steps}) > 1:
        raise ValueError("some steps have logprobs and some have none; a missing logprob is never filled in")
    buffers = TokenBufferSet()
    response_ranges: dict[int, dict[int, slice]] = {}  # By buffer index, then by step index.
    top_widths: set[int | None] = set()
    for step_index, step in enumerate(steps):
        name = f"steps[{step_index}]"
        buffer_index = buffers.add_prompt(_parse_ids(step.prompt_ids, f"{name}.prompt_ids"))
        buffer = buffers[buffer_index]
        ids = _parse_ids(step.response_ids, f"{name}.response_ids")
        response_ranges.setdefault(buffer_index, {})[step_index] = slice(len(buffer), len(buffer) + len(ids))
        logprobs = _parse_per_token(step.logprobs, len(ids), f"{name}.logprobs", default=0)
        candidates = _parse_candidates(step, name) if len(ids) else None
        buffer.add_sampled(SampledSpan(ids, logprobs, 0, candidates))
        if len(ids):
            top_widths.add(None if candidates is None else candidates.shape[1])
    if len(top_widths) > 1:
        raise ValueError("top_logprobs must have rows of one length, in every step or in none")
    return [_build_merged(buffers[index].build_segment(), steps, ranges) for index, ranges in response_ranges.items()]


def _build_merged(segment: Segment, steps: list[Step], response_ranges: dict[int, slice]) -> Merged:
    """Apply the masks and rewards of `steps` to `segment`. `response_ranges` maps a step's index to its tokens."""
    loss_mask = segment.loss_mask.copy()
    rewards = np.zeros_like(segment.logprobs)
    for step_index, response_range in response_ranges.items():
        step = steps[step_index]
        length = response_range.stop - response_range.start
        loss_mask[response_range] = _parse_mask(step.loss_mask, length, f"steps[{step_index}].loss_mask")
        rewards[response_range] = _parse_rewards(step.rewards, length, f"steps[{step_index}].rewards")
    logprobs = segment.logprobs.copy()
    logprobs[loss_mask == 0] = 0
    top = segment.top
    if top:
        is_trained = np.repeat(loss_mask[segment.loss_mask == 1] == 1, top.k)
        top = TopLogprobs(top.k, top.token_ids[is_trained], top.logprobs[is_trained])
    return Merged(
        token_ids=segment.token_ids,
        loss_mask=loss_mask,
        logprobs=None if steps[0].logprobs is None else logprobs,
        rewards=None if all(step.rewards is None for step in steps) else rewards,
        prompt_length=segment.prompt_length,
        steps=list(response_ranges),
        top=top,
    )


def token_rewards(trajectory: Trajectory) -> list[FloatArray]:
    """Return an array of per-token rewards for each segment of `trajectory`.

    A turn's reward is assigned to its last token, and the remainder to the last token of the episode.
    """
    if trajectory.reward is None:
        raise ValueError("the trajectory has no reward")
    rewards = [np.zeros_like(segment.logprobs) for segment in trajectory.segments]
    for turn in trajectory.turns:
        rewards[turn.segment][turn.end - 1] = turn.reward or 0
    last_turn = trajectory.turns[-1]
    remainder = trajectory.reward - sum(turn.reward or 0 for turn in trajectory.turns)
    rewards[last_turn.segment][last_turn.end - 1] += remainder
    return rewards


def _parse_candidates(step: Step, name: str) -> TopCandidates | None:
    if step.top_ids is None and step.top_logprobs is None:
        return None
    logprobs = _parse_floats([] if step.top_logprobs is None else step.top_logprobs, f"{name}.top_logprobs")
    if logprobs.ndim != 2 or step.top_ids is None or np.shape(step.top_ids) != logprobs.shape:
        raise ValueError(f"{name}.top_ids and top_logprobs must both have a row for each response token")
    top = np.empty(logprobs.shape, CANDIDATE_DTYPE)
    top["id"] = _parse_ids(np.ravel(step.top_ids), f"{name}.top_ids").reshape(top.shape)
    top["logprob"] = logprobs
    return top


def _parse_ids(values: npt.ArrayLike, name: str) -> TokenIdArray:
    array = _parse_numbers(values, name)
    if array.ndim != 1 or array.dtype == bool:
        raise ValueError(f"{name} must be a flat list of token ids")
    floats = array.astype(np.float64)
    is_valid = (floats >= 0) & (floats < 2**31) & (floats == np.floor(floats))
    _validate_elements(array, is_valid, name, "a token id from 0 to 2**31 - 1")
    return array.astype(np.int32)


def _parse_mask(values: npt.ArrayLike | None, length: int, name: str) -> FloatArray:
    if values is not None:
        array = _parse_numbers(values, name)
        _validate_elements(array, (array == 0) | (array == 1), name, "0 or 1")
    return _parse_per_token(values, length, name, 1)


def _parse_rewards(values: npt.ArrayLike | None, length: int, name: str) -> FloatArray:
    if values is None or _parse_numbers(values, name).ndim:
        return _parse_per_token(values, length, name, 0)
    rewards = np.zeros(length, np.float32)
    total = _parse_floats(values, name)
    if total and not length:
        raise ValueError(f"{name} is {total}, but there is no response token to assign it to")
    rewards[-1:] = total
    return rewards


def _parse_per_token(values: npt.ArrayLike | None, length: int, name: str, default: float) -> FloatArray:
    array = np.full(length, default, np.float32) if values is None else _parse_floats(values, name)
    if array.shape != (length,):
        raise ValueError(f"{name} has {array.size} values for {length} response tokens")
    return array


def _parse_floats(values: npt.ArrayLike, name: str) -> FloatArray:
    array = _parse_numbers(values, name)
    _validate_elements(array, np.abs(array) <= np.finfo(np.float32).max, name, "a finite float32")
    return array.astype(np.float32)


def _parse_numbers(values: npt.ArrayLike, name: str) -> npt.NDArray[Any]:
    """Convert `values` to a numeric array.

    No dtype is passed, because numpy would then read None as NaN and "1" as 1, and truncate fractions.
    """
    try:
        array = np.asarray(values)
        if array.dtype == object:
            array = np.asarray(array.tolist())
    except ValueError:
        raise ValueError(f"{name} must be a flat list of numbers") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} contains something other than numbers of up to 64 bits, such as None or text")
    return array


def _validate_elements(array: npt.NDArray[Any], is_valid: npt.NDArray[np.bool_], name: str, expected: str) -> None:
    """Raise `ValueError` for the first element of `array`, the argument `name`, where `is_valid` is false."""
    if not is_valid.all():
        index = int(is_valid.argmin())
        path = f"{name}[{index}]" if array.ndim else name
        raise ValueError(f"{path} is {array.flat[index]}, not {expected}")

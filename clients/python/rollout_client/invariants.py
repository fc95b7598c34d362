"""The invariant checker. The service runs it before it stores a group; the client and `rollout check` run it again."""

import math
import zlib
from collections.abc import Iterable, Iterator

import numpy as np

from .types import TRUNCATING_STOP_REASONS, FloatArray, Group, Segment, TokenIdArray, Trajectory, Turn, VersionSpan

PLACEHOLDER_LOGPROB = -9999.0
"""What vLLM reports in place of a logprob of minus infinity or NaN."""


def compute_prompt_digest(ids: TokenIdArray, prefix_digest: int = 0) -> int:
    """Return the CRC-32 of `ids` as little-endian int32, continued from `prefix_digest`, that of the preceding ids."""
    return zlib.crc32(np.ascontiguousarray(ids, "<i4").data, prefix_digest)


def are_logprobs_valid(logprobs: FloatArray) -> bool:
    """Return whether all `logprobs` are finite, at most 0 and above `PLACEHOLDER_LOGPROB`."""
    # NaN fails both comparisons.
    return not len(logprobs) or bool(logprobs.max() <= 0 and logprobs.min() > PLACEHOLDER_LOGPROB)


def check_group(group: Group) -> list[str]:
    """Return a description of each invariant violation in `group`. An empty list means that the group is valid."""
    indexes = [trajectory.index for trajectory in group.trajectories]
    are_indexes_valid = len(set(indexes)) == len(indexes) and min(indexes, default=0) >= 0
    violations = [] if are_indexes_valid else ["status: a trajectory's index is repeated or negative"]
    if group.status != "ok":
        if any(trajectory.segments for trajectory in group.trajectories):
            violations.append(f"status: a {group.status} group carries tokens")
        return violations
    violations += [
        f"trajectory {trajectory.index}: {violation}"
        for trajectory in group.trajectories
        for violation in check_trajectory(trajectory, group.max_context_tokens, group.tokenless)
    ]
    if not any(trajectory.status == "ok" for trajectory in group.trajectories):
        violations.append("status: the group is ok but none of its trajectories is")
    if group.max_context_tokens is None and not group.tokenless:
        violations.append("budget: the group does not state its context budget")
    return violations


def check_trajectory(trajectory: Trajectory, max_context_tokens: int | None, tokenless: bool = False) -> list[str]:
    """Return a description of each violation in `trajectory`. Each starts with the name of its invariant.

    `max_context_tokens` and `tokenless` are the fields of the trajectory's group.
    """
    if trajectory.status == "failed":
        is_empty = not trajectory.segments and trajectory.reward is None and trajectory.advantage is None
        if is_empty and trajectory.error:
            return []
        return ["status: a failed trajectory must have an error, no tokens and no reward"]
    violations = [*_check_outcome(trajectory), *_check_conversations(trajectory)]
    if tokenless:
        if trajectory.segments or not trajectory.turns or any(turn.end for turn in trajectory.turns):
            violations.append("alignment: a trajectory of a tokenless group must have turns, and no tokens")
        return violations
    if not trajectory.segments:
        violations.append("alignment: an ok trajectory has no segment")
    turns_by_segment: dict[int, list[Turn]] = {index: [] for index in range(len(trajectory.segments))}
    for turn in trajectory.turns:
        if turn.segment not in turns_by_segment:
            return [*violations, f"alignment: a turn refers to segment {turn.segment}, which does not exist"]
        turns_by_segment[turn.segment].append(turn)
    for index, segment in enumerate(trajectory.segments):
        for violation in _check_segment(segment, turns_by_segment[index], max_context_tokens):
            violations.append(f"{violation} (segment {index})")
    return violations


def _check_outcome(trajectory: Trajectory) -> Iterator[str]:
    if trajectory.stop_reason is None or trajectory.truncated != (trajectory.stop_reason in TRUNCATING_STOP_REASONS):
        yield f"ending: truncated is {trajectory.truncated} but stop_reason is {trajectory.stop_reason}"
    scores = [trajectory.reward, trajectory.advantage, *trajectory.reward_parts.values()]
    scores += [turn.reward for turn in trajectory.turns]
    if not all(score is None or math.isfinite(score) for score in scores):
        yield "status: a reward or the advantage is not finite"
    if trajectory.reward is None and trajectory.advantage is not None:
        yield "status: there is an advantage but no reward"


def _check_conversations(trajectory: Trajectory) -> Iterator[str]:
    conversation_indexes = [
        index
        for index, conversation in enumerate(trajectory.conversations)
        for message in conversation.messages[conversation.prompt_messages :]
        if message.get("role") == "assistant"
    ]
    if trajectory.conversations and conversation_indexes != sorted(turn.conversation for turn in trajectory.turns):
        yield "alignment: the conversations do not contain one assistant message for each turn"


def _check_segment(segment: Segment, turns: list[Turn], max_context_tokens: int | None) -> Iterator[str]:
    ids = segment.token_ids
    mask = segment.loss_mask
    logprobs = segment.logprobs
    if not len(ids) == len(mask) == len(logprobs):
        yield f"alignment: {len(ids)} ids, {len(mask)} mask values and {len(logprobs)} logprobs"
        return
    turn_mask = _build_span_mask(turns, len(ids))
    if not turns or turn_mask is None:
        yield "alignment: the turns are missing, empty, out of order or out of range"
        return
    if ids.min() < 0:
        yield "alignment: a token id is negative"
    if any(span.version < 0 for span in segment.versions):
        yield "alignment: a version is negative"
    if mask.tobytes() != turn_mask:
        yield "alignment: the mask is not 1 on exactly the turns"
    if _build_span_mask(segment.versions, len(ids)) != turn_mask:
        yield "alignment: the version spans do not cover exactly the turns"
    if not 0 < segment.prompt_length == turns[0].start:
        yield f"alignment: prompt_length is {segment.prompt_length} but the first turn starts at {turns[0].start}"

    digest = 0
    position = 0
    for turn in turns:
        digest = compute_prompt_digest(ids[position : turn.start], digest)
        position = turn.start
        if digest != turn.prompt_digest:
            yield f"prompt: the ids before position {turn.start} are not those that the engine received"
            break

    if not are_logprobs_valid(logprobs):
        yield "logprobs: one is positive, not finite, or the engine's placeholder"
    if logprobs[mask == 0].any():
        yield "logprobs: one is not 0.0 where the mask is 0"
    yield from _check_top_and_hint_logprobs(segment)
    if max_context_tokens is not None and len(ids) > max_context_tokens:
        yield f"budget: {len(ids)} tokens exceed the context budget of {max_context_tokens}"
    if turns[-1].end != len(ids):
        yield "budget: the last token was not sampled"


def _check_top_and_hint_logprobs(segment: Segment) -> Iterator[str]:
    mask = segment.loss_mask
    hint_logprobs = segment.hint_logprobs
    top = segment.top
    if top:
        if not 0 < len(top.token_ids) == len(top.logprobs) == top.k * np.count_nonzero(mask):
            yield f"alignment: there are not {top.k} top logprobs for each trained token"
        elif top.token_ids.min() < 0 or not (top.logprobs.max() <= 0 and top.logprobs.min() >= PLACEHOLDER_LOGPROB):
            yield "logprobs: a top candidate has a negative id, or a logprob that is positive or not finite"
    if hint_logprobs is not None:
        if len(hint_logprobs) != len(mask):
            yield f"alignment: {len(mask)} ids and {len(hint_logprobs)} hint logprobs"
        elif not are_logprobs_valid(hint_logprobs) or hint_logprobs[mask == 0].any():
            yield "logprobs: a hint logprob is positive or not finite, or not 0.0 where the mask is 0"


def _build_span_mask(spans: Iterable[Turn | VersionSpan], length: int) -> bytearray | None:
    """Return the mask of `spans`, or None unless they are non-empty, ordered, disjoint and within `length`."""
    mask = bytearray(length)
    position = 0
    for span in spans:
        if not position <= span.start < span.end <= length:
            return None
        mask[span.start : span.end] = b"\1" * (span.end - span.start)
        position = span.end
    return mask

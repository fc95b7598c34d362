"""Converts groups to padded or packed arrays. Each segment is one sequence, with the advantage of its episode."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar, cast

import numpy as np
import numpy.typing as npt

from .types import Group, Segment, Trajectory

if TYPE_CHECKING:
    import torch

ArrayT = TypeVar("ArrayT")
NumpyArray = npt.NDArray[Any]


class Origin(NamedTuple):
    """Identifies the segment behind a sequence. `trajectory` is the trajectory's `index`."""

    task_id: str
    trajectory: int
    segment: int


@dataclass(frozen=True, eq=False)
class Arrays(Generic[ArrayT]):
    """The inputs of one training step.

    Unless stated otherwise, each array has the shape [rows, width], is aligned with `token_ids`, and is 0 where
    `loss_mask` is 0.
    """

    token_ids: ArrayT
    attention_mask: ArrayT | None
    """0 on padding. None when packed: given a mask, transformers lets the sequences of a row attend to each other."""
    position_ids: ArrayT
    """Positions start at 0 in each sequence."""
    sequence_ids: ArrayT
    """The index of the token's sequence in `sources`; -1 on padding."""
    loss_mask: ArrayT
    logprobs: ArrayT
    advantages: ArrayT
    rewards: ArrayT
    """The whole episode's reward, on each of its sampled tokens."""
    versions: ArrayT
    """The policy version that sampled the token; -1 if it was not sampled."""
    temperatures: ArrayT
    """Divide logits by this to compare them with `logprobs`. It is 1 for greedy and raw logprobs, and never 0."""
    hint_logprobs: ArrayT
    hint_mask: ArrayT
    """The sampled tokens that have a hint logprob."""
    top_token_ids: ArrayT | None
    top_logprobs: ArrayT | None
    """Both have the shape [rows, width, k], if the tasks requested `top_logprobs`."""
    cu_seqlens: ArrayT
    """[sequences + 1]: the cumulative sequence lengths, as variable-length attention expects them."""
    sources: list[Origin]

    def to_torch(self, device: "torch.device | str | None" = None) -> "Arrays[torch.Tensor]":
        """Return the same arrays as tensors on `device`."""
        import torch

        values = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "sources"}
        tensors: Any = {
            name: torch.as_tensor(array, device=device) for name, array in values.items() if array is not None
        }
        return cast("Arrays[torch.Tensor]", replace(self, **tensors))


class _ArraySequence(NamedTuple):
    """A segment with the group and the trajectory that contain it."""

    source: Origin
    group: Group
    trajectory: Trajectory
    segment: Segment

    @property
    def length(self) -> int:
        return len(self.segment.token_ids)


def pad(groups: Iterable[Group], pad_id: int = 0) -> Arrays[NumpyArray]:
    """Return one row for each segment of `groups`, in order, padded on the right with `pad_id`."""
    sequences = _collect_sequences(groups)
    if not sequences:
        raise ValueError("there are no groups to pad")
    return _build_arrays([[sequence] for sequence in sequences], pad_id, packed=False)


def pack(groups: Iterable[Group], max_tokens: int) -> list[Arrays[NumpyArray]]:
    """Pack the segments of `groups` into micro-batches of one row each, without padding.

    A row has at most `max_tokens` tokens. No segment is split or truncated: a longer one raises `ValueError`.
    """
    rows: list[list[_ArraySequence]] = []
    free_tokens: list[int] = []
    for sequence in sorted(_collect_sequences(groups), key=lambda sequence: -sequence.length):
        if sequence.length > max_tokens:
            problem = f"task {sequence.source.task_id} has a segment of {sequence.length} tokens"
            raise ValueError(f"{problem}; raise max_tokens ({max_tokens}), or lower budget.max_context_tokens")
        row_index = next((index for index, count in enumerate(free_tokens) if count >= sequence.length), len(rows))
        if row_index == len(rows):
            rows.append([])
            free_tokens.append(max_tokens)
        rows[row_index].append(sequence)
        free_tokens[row_index] -= sequence.length
    return [_build_arrays([row], 0, packed=True) for row in rows]


def _collect_sequences(groups: Iterable[Group]) -> list[_ArraySequence]:
    """Return the sequences of `groups`, and raise `ValueError` unless they can be trained on together."""
    groups = list(groups)
    for group in groups:
        problem = _get_untrainable_reason(group)
        if problem:
            raise ValueError(f"task {group.task_id} cannot be trained on: {problem}")
    if len({group.fingerprint for group in groups}) > 1:
        raise ValueError("the groups' fingerprints differ: they are from different tokenizers or chat templates")
    # A failed trajectory has no segments, so it contributes no sequence.
    sequences = [
        _ArraySequence(Origin(group.task_id, trajectory.index, segment_index), group, trajectory, segment)
        for group in groups
        for trajectory in group.trajectories
        for segment_index, segment in enumerate(trajectory.segments)
    ]
    if len({_get_top_k(sequence.segment) for sequence in sequences}) > 1:
        raise ValueError("the groups' tasks differ in top_logprobs; use one value, or put them in separate batches")
    return sequences


def _get_untrainable_reason(group: Group) -> str | None:
    if group.status != "ok":
        return f"its group is {group.status}, and has no tokens; keep only ok groups, as batches() does"
    if group.tokenless:
        return "a chat API generated it, so it has no token ids or logprobs; `rollout export` converts it to SFT data"
    if any(trajectory.segments and trajectory.advantage is None for trajectory in group.trajectories):
        return "it has no rewards; add get_reward or a reward function to its environment"
    return None


def _get_top_k(segment: Segment) -> int:
    return 0 if segment.top is None else segment.top.k


def _build_arrays(rows: list[list[_ArraySequence]], pad_id: int, packed: bool) -> Arrays[NumpyArray]:
    sequences = [sequence for row in rows for sequence in row]
    shape = (len(rows), max(sum(sequence.length for sequence in row) for row in rows))
    top_k = _get_top_k(rows[0][0].segment)
    arrays: Arrays[NumpyArray] = Arrays(
        token_ids=np.full(shape, pad_id, np.int64),
        attention_mask=None,
        position_ids=np.zeros(shape, np.int64),
        sequence_ids=np.full(shape, -1, np.int64),
        loss_mask=np.zeros(shape, bool),
        logprobs=np.zeros(shape, np.float32),
        advantages=np.zeros(shape, np.float32),
        rewards=np.zeros(shape, np.float32),
        versions=np.full(shape, -1, np.int64),
        temperatures=np.ones(shape, np.float32),
        hint_logprobs=np.zeros(shape, np.float32),
        hint_mask=np.zeros(shape, bool),
        top_token_ids=np.zeros((*shape, top_k), np.int64) if top_k else None,
        top_logprobs=np.zeros((*shape, top_k), np.float32) if top_k else None,
        cu_seqlens=np.cumsum([0, *(sequence.length for sequence in sequences)], dtype=np.int32),
        sources=[sequence.source for sequence in sequences],
    )
    for index, sequence in enumerate(sequences):
        if packed:
            _copy_sequence(arrays, index, sequence, row=0, start=int(arrays.cu_seqlens[index]))
        else:
            _copy_sequence(arrays, index, sequence, row=index, start=0)
    return arrays if packed else replace(arrays, attention_mask=(arrays.sequence_ids >= 0).astype(np.int64))


def _copy_sequence(
    arrays: Arrays[NumpyArray], sequence_id: int, sequence: _ArraySequence, row: int, start: int
) -> None:
    """Copy `sequence` into row `row` of `arrays`, from column `start`."""
    _, group, trajectory, segment = sequence
    all_tokens = (row, slice(start, start + sequence.length))
    sampled_tokens = (row, start + np.flatnonzero(segment.loss_mask))
    arrays.token_ids[all_tokens] = segment.token_ids
    arrays.position_ids[all_tokens] = np.arange(sequence.length)
    arrays.sequence_ids[all_tokens] = sequence_id
    arrays.loss_mask[sampled_tokens] = True
    arrays.logprobs[all_tokens] = segment.logprobs
    arrays.advantages[sampled_tokens] = trajectory.advantage
    arrays.rewards[sampled_tokens] = trajectory.reward
    for span in segment.versions:
        arrays.versions[row, start + span.start : start + span.end] = span.version
    if group.logprob_mode == "processed":
        arrays.temperatures[sampled_tokens] = group.sampling["temperature"]
    if segment.hint_logprobs is not None:
        arrays.hint_logprobs[all_tokens] = segment.hint_logprobs
        arrays.hint_mask[sampled_tokens] = True
    if segment.top is not None and arrays.top_token_ids is not None and arrays.top_logprobs is not None:
        arrays.top_token_ids[sampled_tokens] = segment.top.token_ids.reshape(-1, segment.top.k)
        arrays.top_logprobs[sampled_tokens] = segment.top.logprobs.reshape(-1, segment.top.k)

"""Converts trajectories to the lists and values that trainers expect."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..messages import decode_tool_calls
from ..types import Message, Segment, Trajectory
from .source import AdapterError


class TrainingSequence(NamedTuple):
    """A segment, split into its prompt and its response. `loss_mask` and `logprobs` cover only the response."""

    prompt_ids: list[int]
    response_ids: list[int]
    loss_mask: list[int]
    logprobs: list[float]


def split_segment(segment: Segment) -> TrainingSequence:
    """Split `segment` at the end of its prompt."""
    prompt_length = segment.prompt_length
    return TrainingSequence(
        prompt_ids=segment.token_ids[:prompt_length].tolist(),
        response_ids=segment.token_ids[prompt_length:].tolist(),
        loss_mask=segment.loss_mask[prompt_length:].tolist(),
        logprobs=segment.logprobs[prompt_length:].tolist(),
    )


def convert_top_logprobs(segment: Segment) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Return the top ids and logprobs of each response token. Those of an untrained token are -1 and -inf."""
    top = segment.top
    assert top
    is_sampled = segment.loss_mask[segment.prompt_length :].astype(bool)
    top_ids = np.full((len(is_sampled), top.k), -1, np.int64)
    top_ids[is_sampled] = top.token_ids.reshape(-1, top.k)
    top_logprobs = np.full(top_ids.shape, -np.inf, np.float32)
    top_logprobs[is_sampled] = top.logprobs.reshape(-1, top.k)
    return top_ids, top_logprobs


def require_reward(trajectory: Trajectory) -> float:
    """Return the reward of `trajectory`, or raise `AdapterError` if it has none."""
    if trajectory.reward is None:
        raise AdapterError("an episode has no reward: its task needs an env with get_reward or with reward functions")
    return trajectory.reward


def get_policy_versions(trajectory: Trajectory) -> list[int]:
    """Return the policy versions that sampled `trajectory`, in ascending order."""
    return sorted({span.version for segment in trajectory.segments for span in segment.versions})


def get_tool_duration_s(trajectory: Trajectory) -> float:
    """Return the total duration of the tool calls of `trajectory`, in seconds."""
    return sum(call.duration_s for turn in trajectory.turns for call in turn.tool_calls)


def get_completion_messages(trajectory: Trajectory) -> list[Message]:
    """Return the messages after the prompt, with tool call arguments as dicts, as chat templates and TRL expect."""
    return [decode_tool_calls(message) for message in trajectory.messages[trajectory.prompt_messages :]]

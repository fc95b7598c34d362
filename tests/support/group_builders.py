"""Builders and constants for segments, trajectories and groups that no service produced."""

import numpy as np

from rollout_client import Failure, Group, Segment, Trajectory, VersionSpan


def make_segment(ids, logprobs, hints=None, version=0, top=None):
    """Build a segment in which a logprob of None marks a token that was not sampled."""
    mask = np.array([logprob is not None for logprob in logprobs], np.uint8)
    spans = [VersionSpan(position, position + 1, version) for position in np.flatnonzero(mask)]
    hint_logprobs = None if hints is None else _make_logprob_array(hints)
    prompt_length = int(mask.argmax())
    return Segment(
        np.array(ids, np.int32), mask, _make_logprob_array(logprobs), prompt_length, spans, top, hint_logprobs
    )


def _make_logprob_array(logprobs):
    return np.array([logprob or 0 for logprob in logprobs], np.float32)


def make_trajectory(*segments, index=0, reward=1.0, advantage=0.5):
    """Build an `ok` trajectory of `segments`, without turns."""
    return Trajectory(index=index, status="ok", reward=reward, advantage=advantage, segments=list(segments))


def make_group(*trajectories, temperature=1.0, **fields):
    """Build an `ok` group of `trajectories`, with `fields` overriding the defaults."""
    defaults = {"task_id": "a", "status": "ok", "logprob_mode": "processed", "sampling": {"temperature": temperature}}
    return Group(**defaults | fields, trajectories=list(trajectories))


FAILED_TRAJECTORY = Trajectory(index=1, status="failed", error=Failure("environment", "down"))
TWO_TURN_SEGMENT = make_segment([5, 6, 7, 8], [None, -1, None, -2], version=3)
TWO_TURN_SEGMENT.versions[1].version = 4
GROUPS = [
    make_group(
        make_trajectory(TWO_TURN_SEGMENT, make_segment([9, 0], [None, -3], version=4)),
        FAILED_TRAJECTORY,
        make_trajectory(make_segment([5, 1, 2], [None, -4, -5]), index=2, reward=0.25, advantage=-0.5),
        temperature=0.5,
    ),
    make_group(
        make_trajectory(make_segment([3, 4, 2], [None, None, -6], [None, None, -0.5]), reward=3, advantage=2),
        task_id="b",
    ),
]

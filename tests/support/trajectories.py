"""Accessors and assertions for trajectories."""

import numpy as np

from rollout_service.testing import logprobs_of


def assert_exact_logprobs(trajectory):
    """Assert that each trained token has the scripted engine's logprob for exactly its preceding tokens."""
    assert trajectory.status == "ok", trajectory.error
    for segment in trajectory.segments:
        np.testing.assert_array_equal(segment.logprobs, logprobs_of(segment.token_ids) * segment.loss_mask)


def get_tool_results(trajectory):
    """Return the content of each tool message of `trajectory`."""
    return [message["content"] for message in trajectory.messages if message["role"] == "tool"]


def get_segments(groups):
    """Return the segments of all trajectories of `groups`."""
    return [segment for group in groups for trajectory in group.trajectories for segment in trajectory.segments]

"""Run 16 calculator tasks with n=4, and check the groups as the client, a JSON reader and a group file return them.

Usage: python check_calculator_run.py SERVICE_URL

This script imports only the client and its dependencies. It expects the scripted engine of run_with_service.py.
"""

import asyncio
import json
import sys
import tempfile
from pathlib import Path

import httpx
import numpy as np

from rollout_client import AsyncClient, Client, check_group, pad, read_groups, write_groups

TASK_COUNT = 16
GROUP_SIZE = 4
RUN_NAME = "compatibility"
ARRAY_DTYPES = {"token_ids": np.int32, "loss_mask": np.uint8, "logprobs": np.float32}
TASKS = [
    {
        "prompt": f"What is {factor} * 6?",
        "env": "calculator",
        "args": {"answer": factor * 6},
        "n": GROUP_SIZE,
        "budget": {"max_turns": 4},
    }
    for factor in range(11, 11 + TASK_COUNT)
]


def get_segments(groups):
    return [segment for group in groups for trajectory in group.trajectories for segment in trajectory.segments]


def assert_groups_valid(groups):
    """Assert that each task has one group, which satisfies the invariants and has only correct two-turn episodes."""
    assert len(groups) == TASK_COUNT
    assert len({group.task_id for group in groups}) == TASK_COUNT
    for group in groups:
        assert check_group(group) == []
        assert len(group.trajectories) == GROUP_SIZE, group.error
        for trajectory in group.trajectories:
            assert trajectory.status == "ok", trajectory.error
            assert trajectory.reward == 1.0, trajectory.messages
            assert len(trajectory.turns) == 2
    for segment in get_segments(groups):
        assert segment.loss_mask.any()
        for field_name, dtype in ARRAY_DTYPES.items():
            assert getattr(segment, field_name).dtype == dtype, field_name


def assert_arrays_equal(actual_groups, expected_groups):
    """Assert that two lists of groups have the same token ids, loss masks and logprobs."""
    for actual, expected in zip(get_segments(actual_groups), get_segments(expected_groups), strict=True):
        for field_name in ARRAY_DTYPES:
            np.testing.assert_array_equal(getattr(actual, field_name), getattr(expected, field_name), field_name)


def stream_groups(service_url):
    """Submit the tasks and return the streamed groups, unacknowledged so that they can be read again."""
    with Client(service_url, RUN_NAME) as client:
        client.submit(TASKS)
        client.close_run()
        return list(client.stream())


async def run_async_rollout(service_url):
    async with AsyncClient(service_url) as client:
        return await client.rollout(TASKS)


def fetch_json_groups(service_url):
    """Return the run's groups as dictionaries, read from the HTTP API without the client."""
    response = httpx.get(f"{service_url}/v1/runs/{RUN_NAME}/groups", params={"limit": TASK_COUNT}, timeout=60)
    response.raise_for_status()
    return response.json()["groups"]


def fetch_event_groups(service_url):
    """Return the run's groups as dictionaries, read from its server-sent events."""
    response = httpx.get(f"{service_url}/v1/runs/{RUN_NAME}/stream", timeout=60)
    response.raise_for_status()
    events = [event for event in response.text.split("\n\n") if event.startswith("event: group\n")]
    return [json.loads(event.partition("\ndata: ")[2]) for event in events]


def assert_file_has_groups(path, expected_groups):
    actual_groups = list(read_groups(path))
    assert_groups_valid(actual_groups)
    assert_arrays_equal(actual_groups, expected_groups)


def assert_padding_keeps_trained_tokens(groups):
    expected_count = sum(int(segment.loss_mask.sum()) for segment in get_segments(groups))
    assert pad(groups).loss_mask.sum() == expected_count


def main():
    service_url = sys.argv[1]
    groups = stream_groups(service_url)
    assert_groups_valid(groups)
    assert_padding_keeps_trained_tokens(groups)
    assert_groups_valid(asyncio.run(run_async_rollout(service_url)))

    json_groups = fetch_json_groups(service_url)
    assert fetch_event_groups(service_url) == json_groups

    with tempfile.TemporaryDirectory() as output_directory:
        json_path = Path(output_directory) / "from_http.jsonl"
        json_path.write_text("".join(f"{json.dumps(group)}\n" for group in json_groups), encoding="utf-8")
        assert_file_has_groups(json_path, groups)

        written_path = Path(output_directory) / "from_client.jsonl"
        write_groups(written_path, groups)
        assert_file_has_groups(written_path, groups)

    print(f"Checked {len(groups)} groups on Python {sys.version.split()[0]} with numpy {np.__version__}.")


if __name__ == "__main__":
    main()

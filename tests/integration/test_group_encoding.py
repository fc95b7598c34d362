"""Every stored group can be read in both formats, and a group that cannot be stored fails alone."""

import datetime
import functools
import math
from typing import Annotated

import msgspec
import numpy as np
import pytest
from pydantic import Field

from rollout_client.types import Page
from rollout_client.wire import MSGPACK, from_json, from_msgpack
from rollout_service.store import summary
from rollout_service.worker import GroupRunner
from tests.support.harness import start_service
from tests.support.trajectories import assert_exact_logprobs


class BigIntegerEnvironment:
    async def count(self, limit: Annotated[int, Field(le=10**20)]) -> str:
        """Count up to `limit`."""
        return "done"


class ExitingTimezone(datetime.tzinfo):
    def utcoffset(self, _):
        raise SystemExit(1)


def set_message_value(value):
    return lambda trajectory: trajectory.messages[0].update(extra=value)


CORRUPTIONS = {
    "object": set_message_value(object()),
    "surrogate": set_message_value("\ud800"),
    "tuple key": set_message_value({(1, 2): 3}),
    "extension": set_message_value(msgspec.msgpack.Ext(1, b"")),
    "5,000 digits": set_message_value(10**5000),
    "600 levels": set_message_value(functools.reduce(lambda value, _: [value], range(600), [])),
    "exit": set_message_value(datetime.datetime(2020, 1, 1, tzinfo=ExitingTimezone())),
    "too large": set_message_value("x" * 200_000),
    "integer for a boolean": lambda trajectory: setattr(trajectory.turns[0], "continued", 1),
    "NaN reward part": lambda trajectory: setattr(trajectory, "reward_parts", {"part": math.nan}),
    "huge reward": lambda trajectory: setattr(trajectory, "reward", 1e308),
    "infinite logprob": lambda trajectory: setattr(trajectory.segments[0], "hint_logprobs", np.float32([-np.inf])),
}


async def read_page(harness, accept):
    response = await harness.http.get("/v1/runs/test/groups?after=0", headers={"accept": accept})
    assert response.headers["content-type"] == accept
    return (from_msgpack if accept == MSGPACK else from_json)(response.content, Page).groups


async def test_big_integers_in_schemas_and_template_arguments_are_delivered():
    async with start_service(envs={"big": BigIntegerEnvironment}) as harness:
        await harness.run_group()
        group = await harness.run_group(env="big", chat_template_kwargs={"x": 2**64})
        assert group.seq == 2 and group.chat_template_kwargs == {"x": 2**64}
        assert group.tools[0]["function"]["parameters"]["properties"]["limit"]["maximum"] == 10**20
        assert_exact_logprobs(group.trajectories[0])
        assert (await read_page(harness, "application/json"))[1] == group
        msgpack_group = (await read_page(harness, MSGPACK))[1]
        assert msgpack_group.chat_template_kwargs == {"x": "18446744073709551616"}
        assert msgpack_group.trajectories == group.trajectories


async def test_unstorable_groups_fail_alone_with_their_metadata(monkeypatch):
    run_group = GroupRunner.run_group

    async def run_and_corrupt_group(self, task_id, *args):
        group, epoch = await run_group(self, task_id, *args)
        if task_id in CORRUPTIONS:
            CORRUPTIONS[task_id](group.trajectories[0])
        return group, epoch

    monkeypatch.setattr(GroupRunner, "run_group", run_and_corrupt_group)
    task_ids = ["first", *CORRUPTIONS, "last"]
    async with start_service() as harness:
        harness.store.max_group_bytes = 100_000
        await harness.client.rollout([{"id": name, "prompt": "Go.", "metadata": {"row": name}} for name in task_ids])
        groups = await read_page(harness, MSGPACK)
        assert groups == await read_page(harness, "application/json")
    assert [group.seq for group in groups] == list(range(1, len(task_ids) + 1))
    outcomes = {group.metadata["row"]: group.error.code if group.error else group.status for group in groups}
    assert outcomes == dict.fromkeys(CORRUPTIONS, "unstorable") | {"first": "ok", "last": "ok"}


@pytest.mark.parametrize("task_ids", [["rejected"], ["first", "rejected", "last"]])
async def test_group_that_the_database_rejects_fails_alone(monkeypatch, store_url, task_ids):
    get_log_columns = summary.get_log_columns

    def get_invalid_columns(group, statistics):
        is_rejected = group.task_id == "rejected" and group.status == "ok"
        return get_log_columns(group, statistics) | ({"turns": 2**70} if is_rejected else {})

    monkeypatch.setattr(summary, "get_log_columns", get_invalid_columns)
    async with start_service(store=store_url) as harness:
        groups = await harness.client.rollout([{"id": name, "prompt": "Go."} for name in task_ids])
    outcomes = {group.task_id: group.error.code if group.error else group.status for group in groups}
    assert outcomes == dict.fromkeys(task_ids, "ok") | {"rejected": "unstorable"}

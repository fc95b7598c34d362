"""`batches` yields each row once, despite dropped groups, stragglers, crashes and rollbacks."""

import asyncio
import itertools
import json
import random

import pytest

from rollout_client import AsyncClient, BatchError, Client, ServiceError
from rollout_service.store.groups import expire_groups
from tests.support.harness import start_service


class OutcomeEnvironment:
    """Makes its group end with the status `outcome`, if the run has `drop_uniform`."""

    rewards = itertools.count()

    async def reset(self, outcome):
        if outcome == "failed":
            raise RuntimeError("no sandbox")
        self.outcome = outcome

    async def get_reward(self):
        return 0 if self.outcome == "filtered" else next(self.rewards)


def make_outcome_rows(outcomes):
    for index, outcome in enumerate(outcomes):
        yield {"id": index, "prompt": "Go.", "env": "outcome", "n": 2, "args": {"outcome": outcome}}


def make_rows(count):
    return ({"id": index, "prompt": f"Row {index}."} for index in range(count))


def get_row_ids(*batches):
    return sorted(group.metadata["row_id"] for batch in batches for group in batch.groups)


async def wait_until_finished(client):
    while (info := await client.info()).pending:
        await client.pull(info.cursor, wait_s=5)


@pytest.mark.parametrize("max_ahead", [None, 1, 3])
async def test_dropped_groups_are_replaced_by_later_rows(max_ahead):
    async with start_service(envs={"outcome": OutcomeEnvironment}, max_attempts=1) as harness:
        await harness.client.configure(drop_uniform=True, max_ahead=max_ahead)
        rows = make_outcome_rows(["failed", "filtered", "ok", "ok"] * 4)
        batches = [batch async for batch in harness.client.batches(rows, 3)]
        assert (await harness.client.info()).acked == 16
    assert [len(batch.groups) for batch in batches] == [3, 3, 2]
    assert get_row_ids(*batches) == [2, 3, 6, 7, 10, 11, 14, 15]
    assert [sum(batch.dropped.get(status, 0) for batch in batches) for status in ("failed", "filtered")] == [4, 4]


async def test_split_balances_the_tokens_of_equally_many_groups():
    rows = [{"id": length, "prompt": "word " * length} for length in (400, 300, 200, 100)]
    async with start_service() as harness:
        (batch,) = [batch async for batch in harness.client.batches(rows, 4)]
    assert [get_row_ids(shard) for shard in batch.split(2)] == [[100, 400], [200, 300]]
    assert [len(shard.groups) for shard in batch.split(5)] == [1, 1, 1, 1, 0]


async def test_row_ids_may_repeat_in_each_epoch():
    def train(url):
        with Client(url) as client:
            return list(client.batches(list(make_rows(2)) * 3, groups=2))

    async with start_service() as harness:
        assert get_row_ids(*await asyncio.to_thread(train, harness.service.url)) == [0, 0, 0, 1, 1, 1]
        assert len(harness.engine.requests) == 6


@pytest.mark.parametrize(
    ("settings", "max_outstanding", "submitted"),
    [({}, None, 8), ({}, 3, 3), ({"max_staleness": 0}, None, 2), ({"max_staleness": 1}, None, 4),
     ({"max_ahead": 9}, None, 11)],
)  # fmt: skip
async def test_outstanding_task_limit_depends_on_the_run_settings(settings, max_outstanding, submitted):
    async with start_service() as harness:
        await harness.client.configure(**settings)
        await anext(harness.client.batches(itertools.repeat("Go."), 2, max_outstanding=max_outstanding))
        assert (await harness.client.info()).submitted == submitted


async def test_on_policy_run_generates_no_stale_groups():
    async with start_service() as harness:
        await harness.client.configure(max_staleness=0)
        version = 0
        async for batch in harness.client.batches(make_rows(9), 3):
            assert batch.dropped == {}
            await wait_until_finished(harness.client)
            version += 1
            await harness.client.resume(version)
        assert (version, len(harness.engine.requests)) == (3, 9)


async def test_rows_that_go_stale_during_a_step_are_run_again():
    async with start_service() as harness:
        await harness.client.configure(max_staleness=1)
        batches = harness.client.batches(make_rows(4), 2)
        first = await anext(batches)
        await wait_until_finished(harness.client)
        await harness.client.resume(2)
        (second,) = [batch async for batch in batches]
    assert (get_row_ids(first, second), second.dropped) == ([0, 1, 2, 3], {"stale": 2})
    assert {group.trajectories[0].segments[0].versions[0].version for group in second.groups} == {2}


async def test_straggler_is_yielded_in_a_later_batch():
    release = asyncio.Event()

    async def script(turn):
        if "Row 0." in turn.text:
            await release.wait()
        return "Done."

    async with start_service(script) as harness:
        batches = harness.client.batches(make_rows(5), 2)
        early = [await anext(batches), await anext(batches)]
        release.set()
        assert (get_row_ids(*early), early[1].checkpoint) == ([1, 2, 3, 4], {"drawn": 5, "open": [0]})
        assert [get_row_ids(batch) async for batch in batches] == [[0]]


@pytest.mark.parametrize(
    ("outcomes", "message"),
    [
        (itertools.repeat("failed"), "in a row.* failed.*no sandbox.*max_dropped"),
        (itertools.repeat("filtered"), "in a row.* filtered.*max_dropped"),
        (["failed"] * 2, "ended without one ok group.*no sandbox"),
    ],
)
async def test_rows_without_ok_groups_raise_batch_error(outcomes, message):
    async with start_service(envs={"outcome": OutcomeEnvironment}, max_attempts=1) as harness:
        await harness.client.configure(drop_uniform=True)
        with pytest.raises(BatchError, match=message):
            await anext(harness.client.batches(make_outcome_rows(outcomes), 2, max_dropped=5))


@pytest.mark.parametrize(
    ("option", "value"), [("groups", 0), ("max_outstanding", 1), ("max_dropped", 0), ("checkpoint", {"cursor": 1})]
)
async def test_invalid_option_is_rejected_by_name(option, value):
    async with start_service() as harness:
        with pytest.raises(ValueError, match=option):
            harness.client.batches([], **{"groups": 2, option: value})


async def test_checkpoint_beyond_the_last_row_is_rejected():
    async with start_service() as harness:
        with pytest.raises(BatchError, match="drawn 5 tasks, but there are only 3"):
            await anext(harness.client.batches(make_rows(3), 2, checkpoint={"drawn": 5, "open": []}))


async def test_error_for_an_invalid_task_names_the_row_indexes():
    async with start_service() as harness:
        with pytest.raises(ServiceError, match=r"indexes: \[1\]"):
            await anext(harness.client.batches(["Go.", {"n": 0}], 1, checkpoint={"drawn": 1, "open": []}))


async def test_groups_of_other_tasks_are_skipped_with_a_warning(caplog):
    async with start_service() as harness:
        batches = harness.client.batches(make_rows(9), 1, max_outstanding=1)
        await anext(batches)
        await harness.run_group()
        assert get_row_ids(await anext(batches)) == [1]
        assert "skips other tasks" in caplog.text


async def test_second_batches_call_takes_over_the_run():
    async with start_service() as harness:
        first = harness.client.batches(make_rows(9), 1, max_outstanding=1)
        await anext(first)
        second = harness.client.batches(make_rows(3), 1, max_outstanding=1)
        await anext(second)
        with pytest.raises(BatchError, match="another batches"):
            await anext(first)
        assert get_row_ids(*[batch async for batch in second]) == [1, 2]


async def test_slow_row_goes_stale_only_once():
    slow_row_turns = []

    async def script(turn):
        if "Row 0." in turn.text:
            slow_row_turns.append(turn)
            # The first attempt outlasts several batches. The retry would too, if new rows were still submitted.
            await (release.wait() if len(slow_row_turns) == 1 else asyncio.sleep(0.5))
        return "Done."

    release = asyncio.Event()
    async with start_service(script) as harness:
        await harness.client.configure(max_staleness=1)
        version = 0
        async for batch in harness.client.batches(make_rows(1000), 2):
            if 0 in get_row_ids(batch):
                break
            version += 1
            await harness.client.resume(version)
            if version == 3:
                release.set()
    assert len(slow_row_turns) == 2
    assert version < 10


@pytest.mark.parametrize("seed", range(4))
async def test_crashes_and_rollbacks_neither_skip_nor_repeat_a_row(seed):
    rng = random.Random(seed)
    outcomes = rng.choices(["ok", "failed", "filtered"], [6, 1, 1], k=30)
    checkpoints = [json.dumps({"version": 0, "trained_ids": [], "batches": None})]

    async def train(client, steps, version, trained_ids, batches):
        """Return the ids of all trained rows, or None if `steps` runs out, which simulates a crash."""
        await client.resume(version)
        async for batch in client.batches(make_outcome_rows(outcomes), 3, checkpoint=batches):
            steps -= 1
            if not steps:
                return None
            trained_ids += get_row_ids(batch)
            version += 1
            await client.resume(version)
            if rng.random() < 0.5:
                checkpoints.append(
                    json.dumps({"version": version, "trained_ids": trained_ids, "batches": batch.checkpoint})
                )
        return trained_ids

    async with start_service(envs={"outcome": OutcomeEnvironment}, max_attempts=1) as harness:
        await harness.client.configure(
            drop_uniform=True, max_staleness=[None, 0, 1][seed % 3], max_ahead=[None, 2][seed % 2]
        )
        for steps in [*rng.choices([1, 2, 3, 4], k=4), 1000]:
            if rng.randrange(min(2, len(checkpoints))):  # The newest checkpoint may be lost.
                checkpoints.pop()
            async with AsyncClient(harness.service.url, "test") as client:
                trained_ids = await train(client, steps, **json.loads(checkpoints[-1]))
            await harness.store.write(expire_groups, 0)
        info = await harness.client.info()
    assert sorted(trained_ids) == [row for row, outcome in enumerate(outcomes) if outcome == "ok"]
    assert info.expired == info.submitted  # No task is unfinished, and no checkpoint prevents expiry.

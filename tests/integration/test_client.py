"""The retries, acks and input validation of the synchronous and the asynchronous client."""

import asyncio
import inspect
import subprocess
import sys

import httpx
import numpy as np
import pytest

from rollout_client import AsyncClient, Client, ServiceError, Unreachable
from tests.support.harness import start_service
from tests.support.trajectories import assert_exact_logprobs
from tests.support.waiting import wait_until


class FlakyTransport(httpx.HTTPTransport):
    """Of every three requests, one loses its response and one receives a proxy's error page."""

    request_count = 0

    def handle_request(self, request):
        self.request_count += 1
        if self.request_count % 3 == 2:
            return httpx.Response(502, text="<html>Bad Gateway</html>")
        response = super().handle_request(request)
        if self.request_count % 3 == 1:
            response.close()
            raise httpx.ReadError("lost")
        return response


async def test_lost_responses_neither_repeat_nor_skip_a_task():
    def train(url):
        with Client(url, "flaky") as client:
            client._http = httpx.Client(transport=FlakyTransport())
            receipt = client.submit(["Same."] * 5)
            client.close_run()
            return receipt, list(client.stream()), client.ack(5), client.delete_run()

    async with start_service() as harness:
        receipt, groups, info, _ = await asyncio.to_thread(train, harness.service.url)
    assert [group.seq for group in groups] == [1, 2, 3, 4, 5]
    assert {group.task_id for group in groups} == set(receipt.task_ids)
    assert (info.submitted, len(harness.engine.requests)) == (5, 5)


async def test_rollout_returns_acked_groups_in_task_order():
    async def script(turn):
        await asyncio.sleep(0.2 * ("first" in turn.text))
        return "Done."

    def train(url):
        with Client(url) as client:
            tasks = [{"prompt": "first", "metadata": {"row": np.int64(0)}}, {"prompt": "second", "id": "b"}]
            return client.rollout(tasks), client.rollout(tasks), client.rollout([]), client.info(), tasks

    async with start_service(script) as harness:
        first, second, empty, info, tasks = await asyncio.to_thread(train, harness.service.url)
    assert [(group.seq, group.metadata) for group in first] == [(2, {"row": 0}), (1, {})]
    assert [group.seq for group in second] == [3, 1]  # A task without an id is new work; one with an id is not.
    assert (empty, info.acked, "id" in tasks[0]) == ([], 3, False)
    assert isinstance(first[0].trajectories[0].segments[0].token_ids, np.ndarray)
    assert_exact_logprobs(first[0].trajectories[0])


async def test_rollout_does_not_ack_groups_of_submit():
    async with start_service() as harness:
        await harness.client.submit(["Go."])
        await harness.client.rollout(["Go."])
        await harness.client.close_run()
        assert len([group async for group in harness.client.stream()]) == 2


async def test_rollout_defers_acks_with_one_warning_until_a_foreign_group_is_acked(caplog):
    async with start_service() as harness, AsyncClient(harness.service.url, "test") as other_client:
        await harness.run_group()
        await other_client.task((await other_client.submit(["Go."])).task_ids[0], wait_s=30)
        await harness.run_group()
        await harness.run_group()
        assert (await harness.client.info()).acked == 1
        assert caplog.text.count("cannot ack run 'test': group 2 ") == 1
        await other_client.ack(2)
        await harness.run_group()
        assert (await harness.client.info()).acked == 5


async def test_rollout_warns_when_a_foreign_group_stalls_it(caplog, monkeypatch):
    monkeypatch.setattr("rollout_client._requests.flows.LONG_POLL_S", 0.02)
    async with start_service() as harness:
        await harness.client.configure(max_ahead=1)
        await harness.client.task((await harness.client.submit(["Go."])).task_ids[0], wait_s=30)
        stalled = asyncio.create_task(harness.run_group())
        await wait_until(lambda: "discard them with ack(1)" in caplog.text)
        await harness.client.ack(1)
        assert ((await stalled).status, (await harness.client.info()).acked) == ("ok", 2)


async def test_overlapping_rollouts_do_not_block_each_others_acks(caplog):
    async with start_service() as harness:
        await harness.client.configure(max_ahead=2)
        await asyncio.gather(*(harness.client.rollout(["Go."] * 3) for _ in range(5)))
        assert (await harness.client.info()).acked == 15
        assert "cannot ack" not in caplog.text


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"args": {"x": [1, float("nan")]}}, r"tasks\[1\].args.x\[1\] is nan"),
        ({"metadata": {"x": np.array([np.inf], np.float32)}}, r"tasks\[1\].metadata.x\[0\] is inf"),
        ({"prompt": "é\ud800"}, r"tasks\[1\].prompt has the lone surrogate"),
        ({"args": {"\ud800": 1}}, r"a key of tasks\[1\].args has the lone surrogate"),
    ],
)
async def test_task_with_a_non_json_value_is_rejected_before_sending(task, message):
    async with start_service() as harness:
        with pytest.raises(ValueError, match=message):
            await harness.client.submit(["Go.", task])
        assert (await harness.client.configure()).submitted == 0


async def test_non_json_argument_is_rejected_by_name():
    async with start_service() as harness:
        with pytest.raises(ValueError, match="max_staleness is inf"):
            await harness.client.configure(max_staleness=float("inf"))
        with pytest.raises(ValueError, match="task_id has the lone surrogate"):
            await harness.client.task("\ud800")


@pytest.mark.parametrize("name", ["a/b", "", "..", "a\n", "é", "a" * 129])
def test_invalid_run_name_is_rejected(name):
    with pytest.raises(ValueError, match="letters, digits"):
        Client(run=name)


async def test_invalid_task_raises_service_error():
    async with start_service() as harness:
        with pytest.raises(ServiceError, match=r"tasks\[0\].n") as raised:
            await harness.client.submit([{"prompt": "Go.", "n": 0}])
    assert (raised.value.status, raised.value.code) == (422, "invalid")


async def test_single_task_outside_a_list_is_rejected():
    async with start_service() as harness:
        with pytest.raises(TypeError, match="must be a list"):
            await harness.client.submit({"prompt": "Go."})


async def test_stopped_service_raises_unreachable_after_the_retry_timeout():
    async with start_service() as harness:
        url = harness.service.url
    async with AsyncClient(url, patience_s=0.3) as client:
        with pytest.raises(Unreachable, match=url):
            await client.info()


def test_both_clients_have_the_same_methods():
    def get_public_signatures(client_class):
        methods = inspect.getmembers(client_class, inspect.isfunction)
        return {name: inspect.signature(method).parameters for name, method in methods if not name.startswith("_")}

    assert get_public_signatures(Client) == get_public_signatures(AsyncClient)


def test_client_and_cli_do_not_import_torch_transformers_or_fastapi():
    code = "import sys, rollout_service.cli; from rollout_client import pack, pad; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "rollout_client.client" in modules
    assert not {"torch", "transformers", "fastapi"} & set(modules)

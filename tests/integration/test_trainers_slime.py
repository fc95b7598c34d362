"""Tests the slime adapter. slime has no package, so fakes reproduce its fields and calls as of August 2026."""

import asyncio
import contextlib
import enum
import importlib
import sys
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import pytest
from aiohttp import test_utils, web

from rollout_client.trainers import AdapterError, Source
from rollout_service.testing import logprobs_of
from tests.support.fake_sglang import FakeSglang
from tests.support.harness import start_service
from tests.support.models import decode_ids
from tests.support.programs import ROOT
from tests.support.waiting import wait_until
from tests.trainers.environments import CoinTossEnvironment, generate_coin_completion

SAMPLING_PARAMS = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": -1,
    "max_new_tokens": 100,
    "stop": None,
    "stop_token_ids": None,
    "skip_special_tokens": False,
    "no_stop_trim": True,
    "spaces_between_special_tokens": False,
}


@dataclass
class SlimeSample:
    """A fake of slime's `Sample`."""

    Status = enum.Enum("Status", "PENDING COMPLETED TRUNCATED ABORTED")

    prompt: str = "Toss."
    label: int = 10
    group_index: int | None = 0
    status: Status = Status.PENDING
    metadata: dict = field(default_factory=dict)
    apply_chat_template_kwargs: dict = field(default_factory=dict)
    multimodal_inputs: dict | None = None
    tokens: list = field(default_factory=list)
    response: str = ""
    response_length: int = 0
    loss_mask: list | None = None
    rollout_log_probs: list | None = None
    teacher_log_probs: list | None = None
    weight_versions: list = field(default_factory=list)
    reward: float | dict | None = None
    remove_sample: bool = False


class SlimeWorker(FakeSglang):
    """An SGLang server that reports the weight version 3."""

    def __init__(self, script):
        super().__init__(script)
        self.label = "3"


@pytest.fixture(autouse=True)
def generate_state(monkeypatch):
    """Install a fake of the slime module that the adapter imports, and yield its `GenerateState`."""
    state = SimpleNamespace(aborted=False, tokenizer=SimpleNamespace(decode=decode_ids))
    monkeypatch.setitem(sys.modules, "slime.rollout.sglang_rollout", SimpleNamespace(GenerateState=lambda _: state))
    yield state
    sys.modules.pop("rollout_client.trainers.slime", None)


@contextlib.asynccontextmanager
async def start_slime(**task_fields):
    """Start a fake router with one worker, and a service without engines. `task_fields` are added to each task."""

    async def list_workers(_):
        return web.json_response({"workers": [{"url": worker.url.removeprefix("sglang+")}]})

    def make_task(row):
        args = {"answer": row["label"], "ask_again": row.get("ask_again", False)}
        return {"env": "coin", "args": args} | task_fields

    router_app = web.Application()
    router_app.router.add_get("/workers", list_workers)
    async with (
        SlimeWorker(generate_coin_completion) as worker,
        test_utils.TestServer(router_app) as router,
        start_service(envs={"coin": CoinTossEnvironment}, engine=worker) as harness,
    ):
        await harness.http.delete("/v1/engines", params={"url": worker.url})
        args = SimpleNamespace(
            sglang_router_ip=router.host,
            sglang_router_port=router.port,
            n_samples_per_prompt=2,
            apply_chat_template=False,
            apply_chat_template_kwargs={},
            use_rollout_routing_replay=False,
            rollout_top_p=1.0,
            rollout_max_context_len=None,
            eval_max_context_len=None,
            reward_key=None,
            eval_reward_key=None,
        )
        adapter = importlib.import_module("rollout_client.trainers.slime")
        generate = adapter.generate_function(Source(harness.service.url, make_task))
        yield SimpleNamespace(
            harness=harness,
            worker=worker,
            args=args,
            generate=lambda sample, **options: generate(args, sample, dict(SAMPLING_PARAMS), **options),
        )


async def list_runs(slime):
    return (await slime.harness.http.get("/v1/runs")).json()["runs"]


def assert_sample_is_exact(sample):
    length = sample.response_length
    assert length <= SAMPLING_PARAMS["max_new_tokens"]
    assert set(sample.loss_mask) == {0, 1}
    assert sample.weight_versions == ["3"]
    np.testing.assert_array_equal(sample.rollout_log_probs, logprobs_of(sample.tokens)[-length:] * sample.loss_mask)
    assert sample.response == decode_ids(sample.tokens[-length:])
    assert sample.response.startswith("<tool_call>")


async def test_sequential_samples_of_a_group_are_filled_from_one_task():
    async with start_slime() as slime:
        samples = [await slime.generate(SlimeSample()) for _ in range(2)]
        assert [run["submitted"] for run in await list_runs(slime)] == [1]
    assert [sample.status.name for sample in samples] == ["COMPLETED", "COMPLETED"]
    assert sorted(sample.reward for sample in samples) == [10, 10.5]
    for sample in samples:
        assert_sample_is_exact(sample)


async def test_evaluation_sample_that_reaches_max_new_tokens_is_truncated():
    async with start_slime() as slime:
        sample = await slime.generate(SlimeSample("Toss forever.", group_index=None), evaluation=True)
        assert [run["submitted"] for run in await list_runs(slime)] == [1]
    assert sample.status.name == "TRUNCATED"
    assert_sample_is_exact(sample)


async def test_abort_cancels_the_task_and_leaves_no_results_in_the_sample(generate_state):
    sample = SlimeSample(
        status=SlimeSample.Status.ABORTED,
        metadata={"start_rollout_id": 1},
        tokens=[1, 2],
        response="Old",
        response_length=1,
        loss_mask=[0],
        rollout_log_probs=[-1],
        teacher_log_probs=[-1],
        weight_versions=["1"],
        reward=99,
        remove_sample=True,
    )
    async with start_slime() as slime:
        slime.worker.block_until_abort = True
        call = asyncio.create_task(slime.generate(sample))
        await wait_until(lambda: slime.worker.abort_events)
        generate_state.aborted = True
        assert await call == SlimeSample(status=SlimeSample.Status.ABORTED)
        assert [run["pending"] for run in await list_runs(slime)] == [0]


async def test_retrying_an_aborted_sample_runs_one_episode(generate_state):
    sample = SlimeSample(status=SlimeSample.Status.ABORTED)
    async with start_slime() as slime:
        slime.worker.block_until_abort = True
        call = asyncio.create_task(slime.generate(sample))
        await wait_until(lambda: slime.worker.abort_events)
        generate_state.aborted = True
        await call

        generate_state.aborted = False
        slime.worker.block_until_abort = False
        earlier_request_count = len(slime.worker.requests)
        assert (await slime.generate(sample)).status.name == "COMPLETED"
        # An episode has two turns. slime does not request the finished samples of the group again.
        assert len(slime.worker.requests) - earlier_request_count == 2


async def test_reward_key_gives_a_dict_of_the_reward_parts_and_their_total():
    async with start_slime() as slime:
        slime.args.reward_key = "answer"
        reward = (await slime.generate(SlimeSample())).reward
    assert reward["answer"] == 10
    assert reward["reward"] == 10 + reward["heads"]


async def test_unknown_reward_key_is_rejected():
    async with start_slime() as slime:
        slime.args.reward_key = "score"
        with pytest.raises(AdapterError, match="'score', but the episode has only answer, heads, reward"):
            await slime.generate(SlimeSample())


async def test_first_segment_is_used_if_every_attempt_has_several():
    async with start_slime(context="rerender") as slime:
        sample = await slime.generate(SlimeSample(metadata={"ask_again": True}))
        assert [run["submitted"] for run in await list_runs(slime)] == [3]
    assert_sample_is_exact(sample)


async def test_multimodal_inputs_are_rejected():
    async with start_slime() as slime:
        with pytest.raises(AdapterError, match="text only"):
            await slime.generate(SlimeSample(multimodal_inputs={"images": ["cat.png"]}))


async def test_unsupported_flags_are_rejected_in_one_error():
    async with start_slime() as slime:
        vars(slime.args).update(apply_chat_template=True, rollout_top_p=0.9, use_rollout_routing_replay=True)
        with pytest.raises(AdapterError, match=r"--apply-chat-template.*--rollout-top-p.*--use-rollout-routing-replay"):
            await slime.generate(SlimeSample())


async def test_example_runs_episodes():
    code = (ROOT / "examples/trainers/slime_generate.py").read_text(encoding="utf-8")
    namespace = {}
    async with start_slime() as slime:
        exec(code.replace("http://127.0.0.1:8700", slime.harness.service.url), namespace)
        sample = await namespace["generate"](slime.args, SlimeSample("What is 5 * 2?"), dict(SAMPLING_PARAMS))
    assert "calculator" in decode_ids(sample.tokens)
    assert sample.reward == 0

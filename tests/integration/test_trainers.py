"""Tests the code that the trainer adapters share. tests/trainers tests each adapter with its trainer."""

import asyncio
import contextlib
import itertools
import re
import subprocess
import sys

import pytest

from rollout_client import Group, ServiceError, Trajectory
from rollout_client.trainers import AdapterError, Source, _policy_sync
from rollout_client.trainers._dispatcher import EpisodeDispatcher, GroupRequest
from rollout_client.trainers._engines import is_same_server
from rollout_client.trainers._policy_sync import TrainerState
from rollout_client.trainers.source import TrainerSettings, convert_sampling_parameters
from rollout_service.testing import Fault, ScriptedVllm, tool_call
from tests.support.harness import start_service
from tests.support.models import load_qwen_template
from tests.support.trajectories import assert_exact_logprobs
from tests.support.waiting import wait_until
from tests.trainers.environments import CoinTossEnvironment, generate_coin_completion

TASK = {"prompt": "Go."}
UNUSED_URL = "http://127.0.0.1:1"


@contextlib.asynccontextmanager
async def open_dispatcher(harness, get_state=lambda: TrainerState(0), single_segment=False, **source_options):
    async def get_trainer_state():
        return get_state()

    dispatcher = EpisodeDispatcher(Source(harness.service.url, **source_options), get_trainer_state, single_segment)
    try:
        yield dispatcher
    finally:
        await dispatcher.close()


async def get_only_run(harness):
    (run,) = (await harness.http.get("/v1/runs")).json()["runs"]
    return run


def make_flaky_environment(should_fail):
    """Return an environment class whose `get_reward` raises if `should_fail(call_index)` is true."""
    call_indices = itertools.count()

    class FlakyRewardEnvironment:
        def reset(self, row_name=""):
            pass

        def get_reward(self):
            if should_fail(next(call_indices)):
                raise RuntimeError("the grader is down")
            return 1

    return FlakyRewardEnvironment


def test_shared_modules_import_no_trainer():
    code = "import sys; from rollout_client.trainers import _conversion, _dispatcher; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "transformers", "trl", "accelerate", "skyrl", "verl", "slime"} & set(modules)


def test_row_fields_are_merged_with_the_trainer_settings():
    row_fields = {
        "sampling": {"stop": "b"},
        "budget": {"max_turns": 9, "max_turn_tokens": 5},
        "chat_template_kwargs": {"y": 2},
    }
    source = Source(UNUSED_URL, lambda row: row_fields | {"env": "coin", "args": {"answer": row["answer"]}})
    budget = {"max_turns": 3, "max_turn_tokens": 50, "max_context_tokens": None}
    settings = TrainerSettings({"temperature": 0.5, "stop": ["a"]}, budget, {"x": 1})
    assert source.build_task({"prompt": "Go.", "answer": 4, "id": 7}, settings) == {
        "prompt": "Go.",
        "env": "coin",
        "args": {"answer": 4},
        "sampling": {"temperature": 0.5, "stop": ["a", "b"]},
        "budget": {"max_turns": 3, "max_turn_tokens": 5},
        "chat_template_kwargs": {"x": 1, "y": 2},
    }
    assert row_fields["budget"] == {"max_turns": 9, "max_turn_tokens": 5}


@pytest.mark.parametrize(
    ("row_fields", "expected_message"),
    [({"n": 2}, "set n"), ({"id": "a"}, "rows repeat"), ({"sampling": {"temperature": 0.5}}, "sampling.temperature")],
)
def test_row_fields_cannot_override_the_trainer_settings(row_fields, expected_message):
    with pytest.raises(AdapterError, match=expected_message):
        Source(UNUSED_URL, lambda _: row_fields).build_task(TASK, TrainerSettings({}, {}))


def test_unset_and_ignored_sampling_parameters_are_omitted():
    parameters = {"temperature": 0, "top_k": -1, "stop": None, "ignore_eos": False, "logprobs": 1}
    assert convert_sampling_parameters(parameters, ignored={"logprobs"}) == {"temperature": 0, "top_k": -1}


def test_unsupported_sampling_parameters_are_rejected():
    with pytest.raises(AdapterError, match="unsupported sampling parameters: seed=0, ignore_eos=True"):
        convert_sampling_parameters({"seed": 0, "ignore_eos": True})


def test_chat_api_episodes_are_rejected():
    group = Group(task_id="a", status="ok", tokenless=True, trajectories=[Trajectory(index=0, status="ok")])
    with pytest.raises(AdapterError, match="no tokens to train on"):
        GroupRequest(TASK, group_size=1, max_attempts=3).add_group(group)


async def test_max_response_tokens_counts_from_the_end_of_the_prompt():
    class LongOutputEnvironment:
        def echo(self) -> str:
            return "word " * 500

    async with start_service(lambda _: tool_call("echo"), {"echo": LongOutputEnvironment}) as harness:
        for prompt, limit in itertools.product(["Go.", "Go on. " * 200], [5, 300]):
            trajectory = await harness.run_episode(prompt, env="echo", budget={"max_response_tokens": limit})
            (segment,) = trajectory.segments
            assert limit / 2 < len(segment.token_ids) - segment.prompt_length <= limit
            assert trajectory.stop_reason == "max_context"


async def test_only_failed_episodes_are_retried():
    environment = make_flaky_environment(lambda call_index: call_index in (1, 2))
    async with start_service(envs={"flaky": environment}) as harness, open_dispatcher(harness) as dispatcher:
        trajectories = await dispatcher.run_group(TASK | {"env": "flaky"}, 4)
        assert [trajectory.reward for trajectory in trajectories] == [1] * 4
        assert len(harness.engine.requests) == 6


async def test_error_after_the_last_attempt_names_the_row_and_the_cause():
    environment = make_flaky_environment(lambda _: True)
    expected_message = r"2 of 2 episodes of {'row_name': 'a'} failed in attempt 3.*grader is down"
    async with start_service(envs={"flaky": environment}) as harness, open_dispatcher(harness) as dispatcher:
        with pytest.raises(AdapterError, match=expected_message):
            await dispatcher.run_group(TASK | {"env": "flaky", "args": {"row_name": "a"}}, 2)


async def test_non_retryable_failure_is_raised_after_the_first_attempt():
    async with start_service() as harness, open_dispatcher(harness) as dispatcher:
        with pytest.raises(AdapterError, match=r"in attempt 1 .*prompt_too_long"):
            await dispatcher.run_group(TASK | {"budget": {"max_context_tokens": 4}}, 1)


async def test_rejected_submission_raises_the_service_error():
    async with start_service() as harness, open_dispatcher(harness) as dispatcher:
        with pytest.raises(ServiceError, match="nowhere"):
            await dispatcher.run_group(TASK | {"env": "nowhere"}, 1)


async def test_concurrent_calls_with_the_same_key_share_a_task():
    def echo_row_name(turn):
        return re.search(r"Row \d+", turn.text)[0]

    async with start_service(echo_row_name) as harness, open_dispatcher(harness) as dispatcher:
        calls = [dispatcher.run_episode(index // 3, {"prompt": f"Row {index // 3}"}) for index in range(300)]
        trajectories = await asyncio.gather(*calls)
        run = await get_only_run(harness)
    assert [(trajectory.messages[-1]["content"], trajectory.index) for trajectory in trajectories] == [
        (f"Row {index // 3}", index % 3) for index in range(300)
    ]
    assert (run["submitted"], run["acked"]) == (100, 100)
    assert_exact_logprobs(trajectories[0])


async def test_sequential_calls_share_a_task_until_the_group_is_full():
    async with start_service() as harness, open_dispatcher(harness) as dispatcher:
        trajectories = [await dispatcher.run_episode("key", TASK, group_size=2) for _ in range(4)]
        run = await get_only_run(harness)
    assert [trajectory.index for trajectory in trajectories] == [0, 1, 0, 1]
    assert (run["submitted"], run["acked"]) == (2, 2)


async def test_task_is_cancelled_when_its_last_caller_is_cancelled():
    async with start_service() as harness, open_dispatcher(harness) as dispatcher:
        harness.engine.fail(Fault.HANG, Fault.HANG)
        first_call = asyncio.create_task(dispatcher.run_episode("key", TASK, group_size=2))
        second_call = asyncio.create_task(dispatcher.run_episode("key", TASK, group_size=2))
        await wait_until(lambda: harness.engine.in_flight == 2)
        first_call.cancel()
        await asyncio.wait([first_call])
        assert (await get_only_run(harness))["pending"] == 1
        second_call.cancel()
        await asyncio.wait([second_call])
        assert (await get_only_run(harness))["pending"] == 0
        assert (await dispatcher.run_episode("key", TASK)).status == "ok"


async def test_deleting_the_run_fails_the_waiting_calls():
    async with start_service() as harness, open_dispatcher(harness) as dispatcher:
        harness.engine.fail(Fault.HANG)
        call = asyncio.create_task(dispatcher.run_group(TASK, 1))
        await wait_until(lambda: harness.engine.in_flight)
        run = await get_only_run(harness)
        await harness.http.delete(f"/v1/runs/{run['name']}")
        with pytest.raises(ServiceError, match="unknown_run"):
            await call


async def test_new_weights_are_applied_mid_episode(monkeypatch):
    class WeightUpdateEnvironment:
        async def update(self) -> str:
            nonlocal state
            state = TrainerState(6, "lora-v6")
            await wait_until(lambda: harness.policy.version == 6)
            return "Updated."

    def script(turn):
        return "Done." if "Updated." in turn.text else tool_call("update")

    monkeypatch.setattr(_policy_sync, "SYNC_INTERVAL_S", 0.01)
    state = TrainerState(5)
    async with (
        start_service(script, {"update": WeightUpdateEnvironment}) as harness,
        open_dispatcher(harness, lambda: state) as dispatcher,
    ):
        harness.engine.adapters = ["lora-v6"]
        (trajectory,) = await dispatcher.run_group(TASK | {"env": "update"}, 1)
        assert [span.version for span in trajectory.segments[0].versions] == [5, 6]
        assert [request["model"] for request in harness.engine.requests] == ["scripted", "lora-v6"]


async def test_only_the_first_synchronization_rolls_the_policy_back():
    state = TrainerState(6)
    async with start_service() as harness, open_dispatcher(harness, lambda: state) as dispatcher:
        harness.engine.adapters = ["previous-job"]
        await harness.client.resume(90, model="previous-job")
        (trajectory,) = await dispatcher.run_group(TASK, 1)
        assert [span.version for span in trajectory.segments[0].versions] == [6]
        assert [request["model"] for request in harness.engine.requests] == ["scripted"]
        state = TrainerState(5)
        await dispatcher.run_group(TASK, 1)
        assert (await harness.client.policy()).version == 6


async def test_trainer_engines_replace_the_other_engines():
    async with (
        start_service() as harness,
        ScriptedVllm(load_qwen_template()) as trainer_engine,
        open_dispatcher(harness, lambda: TrainerState(0, engine_urls=[trainer_engine.url])) as dispatcher,
    ):
        await dispatcher.run_group(TASK, 8)
        assert (len(harness.engine.requests), len(trainer_engine.requests)) == (0, 8)
        # A restart of the service would also remove the engine.
        await harness.http.delete("/v1/engines", params={"url": trainer_engine.url})
        await dispatcher.run_group(TASK, 1)
        assert len(trainer_engine.requests) == 9


def make_engine(**options):
    return ScriptedVllm(load_qwen_template(), dev_mode=True, **options)


async def wait_for_policy_problem(harness):
    while (await harness.client.policy()).problem is None:
        await asyncio.sleep(0.01)


async def test_only_the_policy_of_the_source_is_updated():
    async with (
        start_service() as harness,
        open_dispatcher(harness, lambda: TrainerState(4, "lora-v4"), policy="job") as dispatcher,
    ):
        harness.engine.adapters = ["lora-v4"]
        await dispatcher.run_group(TASK, 1)
        assert [request["model"] for request in harness.engine.requests] == ["lora-v4"]
        assert {policy.name: policy.version for policy in await harness.client.policies()} == {"default": 0, "job": 4}


async def test_engine_that_the_trainer_substitutes_gets_the_current_version():
    async with make_engine() as first, make_engine() as second, start_service() as harness:
        state = TrainerState(3, engine_urls=[first.url])
        async with open_dispatcher(harness, lambda: state) as dispatcher:
            await dispatcher.run_group(TASK, 1)
            state = TrainerState(3, engine_urls=[second.url])
            (trajectory,) = await dispatcher.run_group(TASK, 1)
        assert [span.version for span in trajectory.segments[0].versions] == [3]
        assert (len(first.requests), len(second.requests)) == (1, 1)


async def test_restarted_engine_is_logged_and_not_announced_until_the_next_update(monkeypatch, caplog):
    monkeypatch.setattr(_policy_sync, "SYNC_INTERVAL_S", 0.01)
    async with make_engine() as first, make_engine() as second, start_service() as harness:
        state = TrainerState(3, engine_urls=[first.url])
        async with open_dispatcher(harness, lambda: state) as dispatcher:
            await dispatcher.run_group(TASK, 1)
            first.weights.reset()
            await wait_for_policy_problem(harness)
            state = TrainerState(3, engine_urls=[first.url, second.url])
            call = asyncio.create_task(dispatcher.run_group(TASK, 1))
            expected_message = f"engine {first.url} gets no work: it has restarted"
            await wait_until(lambda: any(message.startswith(expected_message) for message in caplog.messages))
            await wait_until(lambda: "rollouts of policy 'default' are waiting" in caplog.text)
            assert len(first.requests) == 1
            state = state._replace(version=4)
            (trajectory,) = await call
        assert [span.version for span in trajectory.segments[0].versions] == [4]


async def test_service_on_a_new_store_gets_the_engines_and_the_policy_again():
    async with make_engine() as engine, contextlib.AsyncExitStack() as stack:
        engine.adapters = ["lora-v3"]
        state = TrainerState(3, "lora-v3", [engine.url])
        async with start_service() as harness:
            port = int(harness.service.url.rpartition(":")[2])
            dispatcher = await stack.enter_async_context(open_dispatcher(harness, lambda: state, policy="job"))
            await dispatcher.run_group(TASK, 1)
        async with start_service(port=port):
            (trajectory,) = await dispatcher.run_group(TASK, 1)
        assert [span.version for span in trajectory.segments[0].versions] == [3]
        assert [request["model"] for request in engine.requests] == ["lora-v3"] * 2


async def test_engine_without_a_cache_size_is_logged(monkeypatch, caplog):
    monkeypatch.setattr(_policy_sync, "SYNC_INTERVAL_S", 0.01)
    async with (
        ScriptedVllm(load_qwen_template(), cache_tokens=None) as engine,
        start_service() as harness,
        open_dispatcher(harness, lambda: TrainerState(0, engine_urls=[engine.url])) as dispatcher,
    ):
        engine.fail(Fault.HANG)
        call = asyncio.create_task(dispatcher.run_group(TASK, 1))
        await wait_until(lambda: f"engine {engine.url} does not report its KV cache size" in caplog.text)
        assert call.cancel()
        await asyncio.wait([call])


async def test_service_on_another_server_than_the_trainer_is_rejected_before_any_announcement():
    async with (
        start_service() as harness,
        open_dispatcher(harness, lambda: TrainerState(2, server_url=UNUSED_URL)) as dispatcher,
    ):
        with pytest.raises(AdapterError, match=f"weights to {UNUSED_URL}, but .* samples from {harness.engine.url}"):
            await dispatcher.run_group(TASK, 1)
        assert (await harness.client.policy()).version == 0


@pytest.mark.parametrize(
    ("server_url", "engine_url", "service_url", "expected"),
    [
        ("http://0.0.0.0:8000", "http://127.0.0.1:8000", "http://localhost:8700", True),
        ("http://192.0.2.1:8000/", "http://127.0.0.1:8000", "http://192.0.2.1:8700", True),
        ("http://192.0.2.2:8000", "http://192.0.2.2:8000", "http://192.0.2.1:8700", True),
        ("http://127.0.0.1:8000", "http://127.0.0.1:8000", "http://192.0.2.1:8700", False),
        ("http://127.0.0.1:8000", "http://127.0.0.1:8001", "http://127.0.0.1:8700", False),
        ("http://127.0.0.1:8000", "local", "http://127.0.0.1:8700", False),
    ],
)
def test_server_addresses_are_compared_from_their_own_hosts(server_url, engine_url, service_url, expected):
    assert is_same_server(server_url, engine_url, service_url) is expected


@pytest.mark.parametrize(
    ("multi_segment_count", "expected_segment_counts", "replaced_count", "partial_count"),
    [(3, [1, 1], 3, 0), (6, [2, 2], 4, 2)],
)
async def test_multi_segment_episodes_are_replaced_and_counted(
    caplog, multi_segment_count, expected_segment_counts, replaced_count, partial_count
):
    episode_indices = itertools.count()

    class EarlyMultiSegmentEnvironment(CoinTossEnvironment):
        def reset(self):
            super().reset(1, ask_again=next(episode_indices) < multi_segment_count)

    async with (
        start_service(generate_coin_completion, {"coin": EarlyMultiSegmentEnvironment}) as harness,
        open_dispatcher(harness, single_segment=True) as dispatcher,
    ):
        trajectories = await dispatcher.run_group(TASK | {"env": "coin", "context": "rerender"}, 2)
    assert [len(trajectory.segments) for trajectory in trajectories] == expected_segment_counts
    assert dispatcher.get_metrics() == {
        "service/replaced_episodes": replaced_count,
        "service/partial_episodes": partial_count,
    }
    assert f"{replaced_count} episodes with several were replaced" in caplog.text

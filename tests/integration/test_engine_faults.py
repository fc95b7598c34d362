"""Retries of failed generations, engine outages, and the checks of an engine at start-up."""

import asyncio
import collections
import threading

import pytest
import tokenizers

from rollout_client import ServiceError
from rollout_service.chat import ChatModel
from rollout_service.errors import SetupError
from rollout_service.testing import Fault, ScriptedVllm, tool_call
from tests.support.harness import make_script, start_service
from tests.support.models import decode_ids, encode_text, load_qwen_template, load_smollm
from tests.support.trajectories import assert_exact_logprobs
from tests.support.waiting import wait_until

SCRIPT = make_script(f"Let me count that up. {tool_call('count')}", "I have counted once, and that is enough.")
RETRIED_FAULTS = [fault for fault in Fault if fault not in (Fault.REFUSE, Fault.HANG, Fault.UNTIL_ABORTED)]


class CountingEnvironment:
    call_count = 0

    async def count(self) -> int:
        self.call_count += 1
        return self.call_count

    async def get_reward(self):
        return self.call_count


ENVS = {"counter": CountingEnvironment}


def get_tokens_and_mask(trajectory):
    (segment,) = trajectory.segments
    return segment.token_ids.tolist(), segment.loss_mask.tolist()


@pytest.mark.parametrize("fault", RETRIED_FAULTS)
async def test_retried_fault_changes_no_token_and_repeats_no_tool_call(fault):
    async with start_service(SCRIPT, ENVS) as harness:
        clean = await harness.run_episode(env="counter")
        harness.engine.fail(fault, None, fault, fault)
        faulty = await harness.run_episode(env="counter")
    assert_exact_logprobs(faulty)
    assert get_tokens_and_mask(faulty) == get_tokens_and_mask(clean)
    assert ([turn.requests for turn in faulty.turns], faulty.attempts, faulty.reward) == ([2, 3], 1, 1)


async def test_aborted_generation_continues_with_the_remaining_token_limit():
    async with start_service(SCRIPT, ENVS) as harness:
        harness.engine.fail(Fault.ABORT)
        trajectory = await harness.run_episode(budget={"max_turn_tokens": 10})
        first, second = harness.engine.requests
    assert_exact_logprobs(trajectory)
    assert second["prompt"] == first["prompt"] + encode_text("Let me count that up")
    assert (first["max_tokens"], second["max_tokens"], trajectory.stop_reason) == (10, 5, "max_turn_tokens")
    assert first["seed"] != second["seed"]


async def test_stop_string_matches_across_an_abort():
    async with start_service(make_script("one two three four five six")) as harness:
        harness.engine.fail(Fault.ABORT)
        trajectory = await harness.run_episode(sampling={"stop": ["two three four"]})
    assert_exact_logprobs(trajectory)
    assert (trajectory.messages[-1]["content"], trajectory.stop_reason) == ("one two three four", "answered")
    assert trajectory.turns[0].requests == 2


async def test_generation_continues_past_the_server_token_limit():
    """vLLM truncates every generation at `max_new_tokens` when it is started with such a generation config."""
    async with start_service(lambda turn: "end" if turn.text.count("more") == 3 else encode_text(" more")) as harness:
        trajectory = await harness.run_episode()
    assert (trajectory.messages[-1]["content"], trajectory.truncated) == (" more more moreend", False)


@pytest.mark.parametrize(("faults", "message"), [([Fault.SHORT_LOGPROBS] * 3, "logprobs"), ([Fault.REFUSE], "400")])
async def test_persistent_generation_error_fails_only_its_episode(faults, message):
    async with start_service(max_generation_tries=3) as harness:
        harness.engine.fail(*faults)
        failed = await harness.run_episode()
        succeeded = await harness.run_episode()
    assert (failed.error.code, failed.segments, failed.reward, succeeded.status) == ("engine", [], None, "ok")
    assert message in failed.error.message


async def test_paused_engine_does_not_consume_attempts():
    async with start_service(max_generation_tries=1) as harness:
        harness.engine.fail(*[Fault.PAUSED, Fault.ABORT_EMPTY] * 5)
        assert (await harness.run_episode()).turns[0].requests == 11


async def test_hanging_request_is_ended_by_the_generation_or_episode_timeout():
    async with start_service(generation_timeout_s=1) as harness:
        harness.engine.fail(Fault.HANG)
        assert (await harness.run_episode()).turns[0].requests == 2
        harness.engine.fail(Fault.HANG)
        timed_out = await harness.run_episode(budget={"timeout_s": 0.2})
        await wait_until(lambda: harness.engine.in_flight == 0)
    assert (timed_out.status, timed_out.error.code, timed_out.reward) == ("failed", "deadline", None)


async def test_outage_consumes_no_attempts_and_suspends_the_episode_timeout():
    crashed = asyncio.Event()

    async def script(turn):
        if "<tool_response>" in turn.text:
            await crashed.wait()
        return SCRIPT(turn)

    async with start_service(script, ENVS, max_generation_tries=1) as harness:
        rollout_task = asyncio.create_task(harness.run_group(env="counter", n=8, budget={"timeout_s": 2}))
        await wait_until(lambda: len(harness.engine.requests) == 16)
        await harness.engine.stop()
        crashed.set()
        await asyncio.sleep(2.2)
        assert [(await harness.http.get(path)).status_code for path in ("/healthz", "/readyz")] == [200, 503]
        await harness.engine.start()
        group = await rollout_task
    for trajectory in group.trajectories:
        assert_exact_logprobs(trajectory)
    assert {(trajectory.attempts, trajectory.reward) for trajectory in group.trajectories} == {(1, 1)}


async def test_tasks_stay_queued_until_the_engine_starts():
    async with ScriptedVllm(load_qwen_template()) as engine:
        await engine.stop()
        async with start_service(engine=engine, ready=False) as harness:
            await harness.client.submit([{"prompt": "Go.", "id": "a"}, {"prompt": "Go.", "sampling": {"top_k": 5}}])
            assert (await harness.http.get("/readyz")).json()["error"]["code"] == "no_engine"
            assert (await harness.client.task("a", wait_s=0.2)).state == "queued"
            await engine.start()
            await harness.client.close_run()
            errors = {group.error and group.error.code async for group in harness.client.stream()}
            assert (await harness.http.get("/readyz")).status_code == 200
    assert errors == {None, "invalid_task"}  # The second task needs processed logprobs, which this engine lacks.


async def test_groups_stay_on_one_engine_until_it_stops():
    async with (
        ScriptedVllm(load_qwen_template(), SCRIPT) as first_engine,
        ScriptedVllm(load_qwen_template(), SCRIPT) as second_engine,
        start_service(envs=ENVS, engine=[first_engine, second_engine]) as harness,
    ):
        await wait_until(lambda: not any(handle.problem for handle in harness.engine_handles))
        for index in range(30):
            await harness.run_group(f"Task {index}.", env="counter", n=2)
        for engine in (first_engine, second_engine):
            request_counts = collections.Counter(
                decode_ids(request["prompt"]).partition("Task ")[2][:3] for request in engine.requests
            )
            assert set(request_counts.values()) == {4}
        await first_engine.stop()
        assert {group.status for group in await harness.client.rollout(["Go."] * 10)} == {"ok"}


async def test_every_sampling_field_is_sent():
    async with start_service() as harness:
        await harness.run_episode()
    defaults = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0}
    assert harness.engine.requests[0].items() >= (defaults | {"frequency_penalty": 0, "watermarking": False}).items()


@pytest.mark.parametrize(
    ("engine_mode", "sampling", "expected_mode"),
    [
        ("raw", {}, "processed"),
        ("raw", {"temperature": 0, "top_p": 0.5}, "greedy"),
        ("raw", {"temperature": 0.5}, None),
        ("raw", {"top_p": 0.8}, None),
        ("raw", {"repetition_penalty": 1.1}, None),
        ("raw", {"temperature": 0.5, "logprobs": "raw"}, "raw"),
        ("processed", {"temperature": 0.5, "top_p": 0.8}, "processed"),
        ("processed", {"temperature": 0.5, "logprobs": "raw"}, None),
    ],
)
async def test_logprob_mode_is_reported_or_rejected_if_unsupported(engine_mode, sampling, expected_mode):
    async with (
        ScriptedVllm(load_qwen_template(), logprobs_mode=f"{engine_mode}_logprobs") as engine,
        start_service(engine=engine) as harness,
    ):
        if expected_mode is None:
            with pytest.raises(ServiceError, match=r"tasks\[0\].sampling: .*--logprobs-mode processed_logprobs"):
                await harness.run_group(sampling=sampling)
        else:
            group = await harness.run_group(sampling=sampling)
            assert group.logprob_mode == expected_mode
            assert group.sampling.items() >= sampling.items()


def load_smollm_with_swapped_ids():
    """Return SmolLM with the ids of two special tokens swapped."""
    text = (
        load_smollm()
        .tokenizer.reference.to_str()
        .replace('"<|im_start|>"', '"@"x')
        .replace('"<repo_name>"', '"<|im_start|>"')
    )
    tokenizer = tokenizers.Tokenizer.from_str(text.replace('"@"x', '"<repo_name>"'))
    return ChatModel(tokenizer, load_smollm().template.source, {}, [2])


@pytest.mark.parametrize(
    ("load_engine_model", "options", "message"),
    [
        (load_qwen_template, {}, "tokenizer of --model is not that of"),
        (load_smollm_with_swapped_ids, {}, "tokenizer of --model is not that of"),
        (load_smollm, {"logprobs_mode": "raw_logits"}, "reports logits"),
    ],
)
async def test_incompatible_engine_is_rejected_at_start_up(load_engine_model, options, message):
    async with ScriptedVllm(load_engine_model(), **options) as engine:
        with pytest.raises(SetupError, match=message):
            async with start_service(engine=engine, model=load_smollm()):
                pass


async def test_engine_that_restarts_with_another_logprob_mode_is_not_used():
    async with start_service() as harness:
        await harness.engine.stop()
        await wait_until(lambda: not harness.service.backend.available.is_set())
        harness.engine.logprobs_mode = "processed_logprobs"
        await harness.engine.start()
        await wait_until(lambda: "processed" in harness.engine_handles[0].problem)
        assert (await harness.http.get("/v1/engines")).json()["engines"][0]["up"] is False


async def test_1500_episodes_run_concurrently_after_repeated_cancellations():
    release = asyncio.Event()

    async def script(_):
        await release.wait()
        return "Done."

    async with start_service(script, max_episodes=1500) as harness:
        for _ in range(5):  # Cancel episodes while their requests are still connecting.
            await harness.client.submit([{"prompt": "Go.", "n": 50}] * 15)
            await wait_until(lambda: harness.engine.in_flight)
            await harness.client.cancel()
        await wait_until(lambda: harness.episode_count == harness.engine.in_flight == 0)
        rollout_task = asyncio.create_task(harness.client.rollout([{"prompt": "Go.", "n": 50}] * 32))
        await wait_until(lambda: harness.engine.in_flight == 1500, timeout=60)
        await asyncio.sleep(0.1)
        assert harness.episode_count == 1500
        release.set()
        assert {group.status for group in await rollout_task} == {"ok"}


async def test_insufficient_open_file_limit_is_rejected_at_start_up(monkeypatch):
    monkeypatch.setattr("resource.getrlimit", lambda _: (1024, 1024))
    with pytest.raises(SetupError, match="1500 episodes need more than 1024 open files"):
        async with start_service(max_episodes=1500):
            pass


async def test_long_prompts_are_encoded_in_worker_threads(monkeypatch):
    tokenizer = load_qwen_template().tokenizer
    thread_ids = set()
    original_encode = tokenizer.encode_rendered

    def record_thread_and_encode(text):
        thread_ids.add(threading.get_ident())
        return original_encode(text)

    prompts = [f"Task {index}. " + "some more words " * 8000 for index in range(16)]
    async with (
        ScriptedVllm(load_qwen_template(), context_length=50_000) as engine,
        start_service(engine=engine) as harness,
    ):
        monkeypatch.setattr(tokenizer, "encode_rendered", record_thread_and_encode)
        groups = await harness.client.rollout(prompts)
    assert thread_ids
    assert threading.get_ident() not in thread_ids
    for prompt, group in zip(prompts, groups, strict=True):
        expected_text = f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\nDone.<|im_end|>"
        assert group.trajectories[0].segments[0].token_ids.tolist() == encode_text(expected_text)

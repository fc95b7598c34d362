"""Episodes on a scripted chat API. The tests in tests/real_engines use vLLM's chat API."""

import asyncio
import itertools
import time

import pytest
from aiohttp import web
from msgspec.structs import replace

from rollout_client import BatchError, ServiceError, check_group
from rollout_client.wire import to_json
from rollout_service.engines.chat_api.client import ChatApiClient
from tests.support.scripted_chat_api import (
    API_KEY,
    CALCULATOR,
    make_chat_response,
    make_response_script,
    make_tool_call_response,
    run_calculator_script,
    start_chat_api_service,
)
from tests.support.sdk_agents import AddingAgent
from tests.support.trajectories import get_tool_results


def make_error_response(status, message="no", **headers):
    return web.json_response({"error": {"message": message}}, status=status, headers=headers)


@pytest.fixture(autouse=True)
def shorten_backoff(monkeypatch):
    monkeypatch.setattr(ChatApiClient, "initial_backoff_s", 0.001)


async def test_tool_loop_records_messages_and_rewards_but_no_tokens():
    async with start_chat_api_service(run_calculator_script, engine_extra_body={"reasoning_effort": "low"}) as harness:
        group = await harness.run_group("What is 12 * 7?", **CALCULATOR, n=2, sampling={"seed": 1, "top_p": 0.9})
        with pytest.raises(BatchError, match="no tokens"):
            await anext(harness.client.batches([{"prompt": "Go.", **CALCULATOR}], groups=1))
        assert (await harness.http.post("/v1/engines", json={"url": harness.service.url})).status_code == 409
    trajectory = group.trajectories[0]
    bodies = harness.engine.bodies[:4]
    assert (group.tokenless, trajectory.segments, trajectory.reward, trajectory.stop_reason) == (
        True,
        [],
        1,
        "answered",
    )
    assert group.sampling == {"model": "given", "temperature": 1, "top_p": 0.9, "seed": 1}
    assert trajectory.usage == {"prompt_tokens": 20, "completion_tokens": 10}
    assert trajectory.messages[trajectory.prompt_messages]["reasoning_content"] == "Multiply."
    assert set(bodies[0]) == {"model", "temperature", "top_p", "seed", "messages", "tools", "reasoning_effort"}
    assert len({body["seed"] for body in bodies}) == 4
    *_, example_call, example_result, _, _, call, result = bodies[-1]["messages"]
    assert example_call["tool_calls"][0]["id"] == example_result["tool_call_id"]
    assert (call["reasoning"], call["tool_calls"][0]["signature"], "reasoning_content" in call) == (
        "Multiply.",
        "s",
        False,
    )
    assert result == {"role": "tool", "tool_call_id": "api-call-id", "content": "84"}
    assert check_group(group) == [] and check_group(replace(group, tokenless=False)) != []


async def test_an_agent_can_run_on_an_api():
    def script(body):
        return (
            make_chat_response("It is 7.")
            if body["messages"][-1]["role"] == "tool"
            else make_tool_call_response("add", '{"a": 3, "b": 4}')
        )

    async with start_chat_api_service(script, {"adder": AddingAgent}) as harness:
        trajectory = await harness.run_episode("3 + 4?", env="adder", args={"sdk": "anthropic", "stream": True})
    assert trajectory.reward_parts == {"answered": 1, "tokens": 15}
    assert [len(conversation.messages) for conversation in trajectory.conversations] == [5]


class LongOutputEnv:
    def talk(self):
        return "word " * 1000


def make_talk_response(arguments="", **fields):
    return make_tool_call_response("talk", arguments, **fields)


def make_context_overflow_response():
    return make_error_response(400, "This model's maximum context length is 4096 tokens.")


async def test_each_budget_ends_the_episode_with_its_stop_reason():
    cases = [
        ({"max_turns": 2}, [make_talk_response(), make_talk_response()], "max_turns"),
        ({"max_turn_tokens": 5}, [make_chat_response("Half", "length")], "max_turn_tokens"),
        ({"max_turn_tokens": 9}, [make_chat_response("Half", "length")], "max_context"),
        ({"max_turn_tokens": 5}, [make_chat_response("Half", None)], "max_turn_tokens"),
        ({"max_turn_tokens": 9}, [make_chat_response("Whole.", None)], "answered"),
        ({"max_context_tokens": 100}, [make_talk_response(), make_talk_response(usage=(96, 5))], "max_context"),
        ({"max_response_tokens": 20}, [make_talk_response(), make_talk_response(usage=(26, 5))], "max_context"),
        ({}, [make_talk_response(), make_context_overflow_response()], "max_context"),
    ]
    async with start_chat_api_service(None, {"verbose": LongOutputEnv}) as harness:
        for budget, responses, expected_reason in cases:
            harness.engine.script = make_response_script(*responses)
            trajectory = await harness.run_episode(env="verbose", budget=budget)
            assert trajectory.stop_reason == expected_reason, budget


async def test_episode_continues_after_truncated_output_and_malformed_arguments():
    script = make_response_script(make_talk_response(), make_talk_response("{"))
    async with start_chat_api_service(script, {"verbose": LongOutputEnv}) as harness:
        trajectory = await harness.run_episode(env="verbose", budget={"max_tool_output_tokens": 32})
    result = get_tool_results(trajectory)[0]
    assert trajectory.stop_reason == "answered"
    assert "characters cut" in result
    assert len(result) <= 128
    assert trajectory.turns[1].tool_calls[0].error == "malformed"


async def test_context_overflow_on_the_first_turn_fails_with_prompt_too_long():
    async with start_chat_api_service(make_response_script(make_context_overflow_response())) as harness:
        assert (await harness.run_episode()).error.code == "prompt_too_long"


async def test_hint_is_rejected():
    async with start_chat_api_service(make_response_script()) as harness:
        with pytest.raises(ServiceError, match="hint: it needs tokens"):
            await harness.run_episode(hint="Psst.")


async def test_max_tokens_falls_back_to_max_completion_tokens():
    def script(body):
        return (
            make_error_response(400, "Use 'max_completion_tokens' instead.")
            if "max_tokens" in body
            else make_chat_response("Done.")
        )

    async with start_chat_api_service(script) as harness:
        trajectories = [await harness.run_episode(budget={"max_turn_tokens": 9}) for _ in range(2)]
    assert [trajectory.turns[0].requests for trajectory in trajectories] == [2, 1]
    assert harness.engine.bodies[-1]["max_completion_tokens"] == 9


async def test_retry_after_delays_all_episodes_and_counts_toward_neither_attempts_nor_timeout():
    rate_limit_responses = [
        make_error_response(429, **{"Retry-After": "1.5"}),
        *(make_error_response(429) for _ in range(3)),
    ]
    async with start_chat_api_service(make_response_script(*rate_limit_responses), max_generation_tries=1) as harness:
        first = asyncio.create_task(harness.run_episode(budget={"timeout_s": 1}))
        while not harness.engine.times:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.1)
        (other,) = await harness.client.rollout([{"prompt": "Go.", "budget": {"timeout_s": 1}}])
        assert ((await first).status, other.status) == ("ok", "ok")
    assert len(harness.engine.times) == 6 and harness.engine.times[1] - harness.engine.times[0] >= 1.5


async def test_episodes_per_engine_limits_concurrent_requests():
    active_requests = []
    concurrency_samples = []

    async def script(body):
        active_requests.append(body)
        await asyncio.sleep(0.15)
        concurrency_samples.append(len(active_requests))
        active_requests.pop()
        return make_chat_response("Done.")

    async with start_chat_api_service(script, episodes_per_engine=2, engine_requests_per_minute=6000) as harness:
        await harness.run_group(n=6)
    assert max(concurrency_samples) == 2


async def test_engine_requests_per_minute_limits_the_request_rate():
    async with start_chat_api_service(make_response_script(), engine_requests_per_minute=600) as harness:
        start_time = time.monotonic()
        await harness.run_group(n=4)
    assert all(
        request_time - start_time >= min_delay_s
        for request_time, min_delay_s in zip(harness.engine.times, itertools.count(0, 0.1))
    )


async def test_only_transient_failures_are_retried_and_errors_omit_the_api_key(caplog):
    transient_failures = [
        make_error_response(500),
        web.Response(text="{"),
        web.json_response({"choices": []}),
        make_chat_response("Half", "abort"),
    ]
    permanent_failures = [
        make_error_response(401, f"Incorrect API key: {API_KEY[:9]}***"),
        make_error_response(400, f"You sent {API_KEY}"),
        make_error_response(429, "insufficient_quota"),
        make_error_response(307, Location="/v1/chat/completions"),
        make_chat_response("", "content_filter"),
    ]
    async with start_chat_api_service(
        make_response_script(
            *transient_failures,
            make_chat_response("Done."),
            *permanent_failures,
            *(make_error_response(502, API_KEY) for _ in range(6)),
        )
    ) as harness:
        assert (await harness.run_episode()).turns[0].requests == 5
        groups = [await harness.run_group() for _ in range(len(permanent_failures) + 1)]
    assert [group.error.code for group in groups] == ["engine"] * 6 and len(harness.engine.bodies) == 16
    assert "ROLLOUT_ENGINE_API_KEY" in groups[0].error.message and "failed 6 times" in caplog.text
    assert API_KEY[:9] not in to_json(groups).decode() + caplog.text


async def test_reward_functions_get_text_with_its_reasoning():
    graded = []

    class GradedTextEnv:
        reward_funcs = (lambda completions, completion_ids, **_: graded.append((completions, completion_ids)) or [1],)

    async with start_chat_api_service(
        make_response_script(make_chat_response("4", reasoning_content="Hm.")), {"graded": GradedTextEnv}
    ) as harness:
        assert (await harness.run_episode(env="graded")).reward == 1
    assert graded == [(["<think>\nHm.\n</think>\n\n4"], [None])]

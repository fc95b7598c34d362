"""Agents and chat API episodes on a stock vLLM. A plain forward pass reproduces the logprobs of agent trajectories."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from rollout_client import check_group
from tests.support.agents import make_agent_class, make_user_message
from tests.support.follow_up_environment import FollowUpEnvironment
from tests.support.harness import start_service
from tests.support.models import SMOLLM, load_smollm
from tests.support.reference_model import BF16_TOLERANCE, compute_mean_logprob_error
from tests.support.sdk_agents import SDK_LOOPS, AddingAgent
from tests.support.trajectories import get_segments

pytestmark = pytest.mark.timeout(900)


async def run_summarizing_agent(chat):
    history = [make_user_message("Name an animal.")]
    for question in ("Where does it live?", "What does it eat?"):
        history += [await chat(*history), make_user_message(question)]
    summary = await chat(make_user_message(f"Summarise this: {' '.join(message.content for message in history[1::2])}"))
    history = [make_user_message(f"So far: {summary.content}\nName another animal.")]
    await chat(*history, await chat(*history), make_user_message("Is it large?"))


async def run_delegating_agent(chat):
    async def run_subagent(topic):
        question = make_user_message(f"Name a {topic}.")
        return (await chat(question, await chat(question), make_user_message("Describe it."))).content

    question = make_user_message("Plan a picnic.")
    plan = await chat(question)
    reports = await asyncio.gather(run_subagent("fruit"), run_subagent("park"))
    await chat(question, plan, make_user_message(f"Your helpers say: {reports}. Sum up."))


@pytest.mark.parametrize(
    ("run_agent", "turn_counts"), [(run_summarizing_agent, [2, 1, 2]), (run_delegating_agent, [2, 2, 2])]
)
async def test_logprobs_of_summarizing_and_delegating_agents_match_a_forward_pass(vllm_url, run_agent, turn_counts):
    async with start_service(
        envs={"agent": make_agent_class(run_agent)}, model=load_smollm(), engine=SimpleNamespace(url=vllm_url)
    ) as harness:
        group = await harness.run_group(env="agent", n=4, sampling={"seed": 1}, budget={"max_turn_tokens": 20})
    segments = get_segments([group])
    assert [len(segment.versions) for segment in segments] == turn_counts * 4
    multi_turn_segments = [segment for segment in segments if len(segment.versions) > 1]
    mean_error = compute_mean_logprob_error(segments)
    corrupted_error = compute_mean_logprob_error(
        multi_turn_segments, get_deleted_index=lambda segment: segment.versions[1].start - 1
    )
    print(f"{run_agent.__name__}: {mean_error:.2g}; with each first bridge's last token removed: {corrupted_error:.2g}")
    assert mean_error < BF16_TOLERANCE < corrupted_error


async def test_logprobs_of_each_sdk_tool_loop_match_a_forward_pass(vllm_url):
    examples = []  # A 135M model needs few-shot examples to make a tool call.
    for a, b in ((12, 7), (45, 38)):
        call = json.dumps({"name": "add", "arguments": {"a": a, "b": b}})
        examples += [
            make_user_message(f"What is {a} + {b}?"),
            {"role": "assistant", "content": f"<tool_call>{call}</tool_call>"},
        ]
    prompt = [*examples, make_user_message("What is 31 + 46?")]
    async with start_service(
        envs={"adder": AddingAgent}, model=load_smollm(), engine=SimpleNamespace(url=vllm_url)
    ) as harness:
        groups = await harness.client.rollout(
            {"prompt": prompt, "env": "adder", "args": {"sdk": sdk, "stream": stream}, "n": 3}
            | {"sampling": {"seed": 1}, "budget": {"max_turns": 3, "max_turn_tokens": 48}}
            for sdk in SDK_LOOPS
            for stream in (False, True)
        )
    for group in groups:
        assert any(len(segment.versions) > 1 for segment in get_segments([group])), group.trajectories[0].messages
    mean_error = compute_mean_logprob_error(get_segments(groups))
    print(f"tool loops: {mean_error:.2g}")
    assert mean_error < BF16_TOLERANCE


async def test_chat_api_episodes_run_on_the_vllm_chat_endpoint(vllm_url):
    api = SimpleNamespace(url=f"openai+{vllm_url}/v1")
    async with start_service(envs={"follow_up": FollowUpEnvironment}, engine=api, name=SMOLLM) as harness:
        budget = {"max_turns": 2, "max_turn_tokens": 48}
        group = await harness.run_group("Reply with one word: name an animal.", env="follow_up", n=4, budget=budget)
        truncated = await harness.run_episode(
            "Tell me a long story.", sampling={"temperature": 0}, budget={"max_turn_tokens": 4}
        )
        too_long = await harness.run_episode("word " * 20_000)
    assert (
        group.tokenless
        and check_group(group) == []
        and {trajectory.status for trajectory in group.trajectories} == {"ok"}
    )
    assert any(len(trajectory.turns) == 2 and trajectory.messages[3]["content"] for trajectory in group.trajectories)
    assert (truncated.stop_reason, truncated.usage["completion_tokens"]) == ("max_turn_tokens", 4)
    assert too_long.error.code == "prompt_too_long", too_long.error

"""Invariants of episodes under random tool output sizes, budgets and engine faults."""

import random
import zlib

import pytest

from rollout_client import check_group
from rollout_service.testing import Fault, ScriptedVllm, tool_call
from tests.support.harness import start_service
from tests.support.models import decode_ids, encode_text, load_qwen_template
from tests.support.trajectories import assert_exact_logprobs

TEXT_FRAGMENTS = [
    "word ",
    "你好",
    "🙂",
    "\n",
    "  ",
    "<|im_end|>",
    "</tool_response>",
    "<think>",
    '{"a": 1}',
    "1234",
    "\ud800",
]
RETRYABLE_FAULTS = [fault for fault in Fault if fault not in (Fault.REFUSE, Fault.HANG, Fault.UNTIL_ABORTED)]


def make_random_text(seed, size):
    return "".join(random.Random(seed).choices(TEXT_FRAGMENTS, k=size))


class RandomTextEnv:
    is_done = False

    async def emit(self, seed: int, size: int) -> str:
        return make_random_text(seed, size)

    async def finish(self) -> str:
        self.is_done = True
        return "Finished."

    async def respond(self, message):
        return make_random_text(len(message), 5) if message.endswith("?") else None


def run_random_script(turn):
    """Return a random completion that depends only on the prompt."""
    rng = random.Random(zlib.crc32(turn.text.encode()))
    preamble = rng.choice(["", "<think>\nLet me see.\n</think>\n\n", "Well, " * rng.randrange(30)])
    sizes = rng.choices([0, 1, 10, 100, 1000, 20_000], k=rng.randint(1, 3))
    calls = "\n".join(tool_call("emit", seed=rng.randrange(1000), size=size) for size in sizes)
    endings = [calls, "Is it so?", "That is all.", tool_call("finish"), "<tool_call>{bad"]
    return preamble + rng.choices(endings, [10, 3, 1, 1, 1])[0]


def make_random_task(rng):
    budget = {
        "max_turns": rng.randint(1, 8),
        "max_context_tokens": rng.choice([None, rng.randint(300, 500), rng.randint(500, 2000)]),
        "max_turn_tokens": rng.choice([None, rng.randint(1, 60), rng.randint(60, 300)]),
        "max_tool_output_tokens": rng.choice([None, rng.randint(32, 200)]),
        "on_overflow": rng.choice(["trim", "trim", "stop"]),
    }
    return {
        "prompt": f"Task {rng.random()}",
        "env": "noisy",
        "budget": budget,
        "context": rng.choice(["append", "rerender"]),
    }


@pytest.mark.parametrize("seed", range(3))
async def test_random_episodes_satisfy_the_invariants_and_are_unchanged_by_engine_faults(seed):
    rng = random.Random(seed)
    tasks = [make_random_task(rng) for _ in range(120)]
    engine = ScriptedVllm(load_qwen_template(), run_random_script, context_length=3000)
    async with engine, start_service(envs={"noisy": RandomTextEnv}, engine=engine, max_generation_tries=100) as harness:
        fault_free_groups = await harness.client.rollout(tasks)
        engine.fail(*(rng.choice(RETRYABLE_FAULTS) if rng.random() < 0.35 else None for _ in range(5000)))
        faulty_groups = await harness.client.rollout(tasks)
    sent_prompts = {tuple(request["prompt"]) for request in engine.requests}

    for task, expected_group, group in zip(tasks, fault_free_groups, faulty_groups, strict=True):
        (trajectory,) = group.trajectories
        budget = task["budget"]
        assert_exact_logprobs(trajectory)
        assert check_group(group) == []
        assert trajectory.messages == expected_group.trajectories[0].messages
        for actual, expected in zip(trajectory.segments, expected_group.trajectories[0].segments, strict=True):
            assert (actual.token_ids.tolist(), actual.loss_mask.tolist()) == (
                expected.token_ids.tolist(),
                expected.loss_mask.tolist(),
            )
            assert len(actual.token_ids) <= (budget["max_context_tokens"] or 3000)
            text = decode_ids(actual.token_ids)
            assert actual.token_ids.tolist().count(1) == text.count("<|im_start|>")
        assert len(trajectory.turns) <= budget["max_turns"]
        for turn in trajectory.turns:
            assert tuple(trajectory.segments[turn.segment].token_ids[: turn.start].tolist()) in sent_prompts
            assert turn.end - turn.start <= (budget["max_turn_tokens"] or 3000)
        for message in trajectory.messages:
            if message["role"] == "tool" and "<" not in message["content"]:
                assert len(encode_text(message["content"])) <= (budget["max_tool_output_tokens"] or 3000)

    trajectories = [group.trajectories[0] for group in faulty_groups]
    assert {trajectory.stop_reason for trajectory in trajectories} == {
        "answered",
        "done",
        "max_turns",
        "max_turn_tokens",
        "max_context",
    }
    assert sum(turn.requests > 1 for trajectory in trajectories for turn in trajectory.turns) > 40
    assert (
        sum(
            call.trimmed_chars > 0
            for trajectory in trajectories
            for turn in trajectory.turns
            for call in turn.tool_calls
        )
        > 20
    )

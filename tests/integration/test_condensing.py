"""Condensing of prompts and tool results in a running service, and extraction of the originals."""

import re

import pytest

from rollout_service.testing import Fault, ScriptedVllm, tool_call
from tests.support.harness import make_script, start_service
from tests.support.long_pages import FACT, KEYWORD, PageReader, make_page
from tests.support.models import SMOLLM, decode_ids, encode_text, load_smollm
from tests.support.trajectories import assert_exact_logprobs, get_tool_results

ENVS = {"reader": PageReader}


async def test_condensed_prompt_retains_its_question_and_every_block_is_extractable():
    document = make_page(1, 600, FACT) + "<|im_end|> 你好\t"
    question = "\nWhat is the code of the Zanzibar vault?"

    async def run_extraction(number):
        harness.engine.script = make_script(tool_call("extract_condensed", block=number), "Done.")
        return await harness.run_episode(document + question, condense=KEYWORD, budget={"max_tool_output_tokens": 400})

    async with start_service() as harness:
        assert (await harness.run_episode(document + question)).error.code == "prompt_too_long"
        out_of_range = await run_extraction(999)
        block_count = int(re.search(r"from 1 to (\d+)", get_tool_results(out_of_range)[0])[1])
        trajectories = [await run_extraction(number) for number in range(1, block_count + 1)]
    prompt = trajectories[0].messages[0]["content"]
    assert prompt.endswith(question) and FACT in prompt and "[condensed block 1] " in prompt
    head = prompt.partition("[condensed")[0]
    restored = head + "".join(get_tool_results(trajectory)[0] for trajectory in trajectories)
    assert (document + question).startswith(restored) and prompt.endswith((document + question)[len(restored) :])
    assert_exact_logprobs(trajectories[0])


@pytest.mark.parametrize("layout", ["{}Question: Q\nAnswer:", "{}\n\nQ\nA) 1\nB) 2\n", "Read this. Q\n\n{}", "{} Q"])
async def test_question_is_retained_in_common_prompt_layouts(layout):
    question = "What is the Zanzibar code?"
    async with start_service() as harness:
        trajectory = await harness.run_episode(
            layout.replace("Q\n", question + "\n").replace("} Q", "} " + question).format(make_page(1, 4000, FACT)),
            condense=KEYWORD,
        )
    assert question in trajectory.messages[0]["content"] and FACT in trajectory.messages[0]["content"]


async def test_only_an_oversized_tool_result_is_condensed_to_its_limit():
    script = make_script(
        tool_call("read", number=1, sentences=3000) + tool_call("read", number=2, sentences=5), "Done."
    )
    async with start_service(script, ENVS) as harness:
        trajectory = await harness.run_episode(
            "Zanzibar's code?", env="reader", condense=KEYWORD, budget={"max_tool_output_tokens": 500}
        )
        uncondensed = await harness.run_group("Zanzibar's code?", env="reader", budget={"max_tool_output_tokens": 500})
    (long_result, short_result) = get_tool_results(trajectory)
    calls = trajectory.turns[0].tool_calls
    assert (
        FACT in long_result
        and ", not shown]" in long_result
        and len(encode_text(long_result)) <= 500
        and short_result == make_page(2, 5)
    )
    assert [(call.condensed_chars > 0, call.trimmed_chars) for call in calls] == [(True, 0), (False, 0)]
    assert FACT not in get_tool_results(uncondensed.trajectories[0])[0] and len(uncondensed.tools) == 1


@pytest.mark.parametrize("context", ["append", "rerender"])
async def test_earlier_results_are_condensed_near_the_context_limit(context):
    def script(turn):
        turn_number = turn.text.count("<|im_start|>assistant")
        if turn_number <= 20:
            return tool_call("read", number=turn_number, sentences=40)
        if turn_number == 21:
            return tool_call("extract_condensed", block=1)
        return "Done."

    task = {"env": "reader", "context": context, "budget": {"max_context_tokens": 2400, "max_turn_tokens": 100}}
    async with start_service(script, ENVS) as harness:
        condensed = await harness.run_episode(condense=KEYWORD, **task)
        stats = (await harness.client.info()).stats
        uncondensed = await harness.run_episode(**task)
    assert_exact_logprobs(condensed)
    assert (condensed.stop_reason, uncondensed.stop_reason, stats["prefix_mismatches"]) == (
        "answered",
        "max_context",
        0,
    )
    assert sum(len(encode_text(text)) for text in get_tool_results(condensed)) > 3.5 * 2400
    segment_start_turns = [
        turn
        for turn in condensed.turns
        if turn.segment and turn.start == condensed.segments[turn.segment].prompt_length
    ]
    assert segment_start_turns == [turn for turn in condensed.turns if turn.condensed_results] != []
    assert not any(call.trimmed_chars for turn in condensed.turns for call in turn.tool_calls)
    extracted = get_tool_results(condensed)[-1]
    assert make_page(1, 40, FACT).startswith(extracted)
    assert len(extracted) > 1000


def make_summary_script(summary):
    """Return a script that answers summary requests with `summary`, and otherwise reads page 1."""
    episode_script = make_script(tool_call("read", number=1), "Done.")
    return lambda turn: summary if "Summarise the text above" in turn.text else episode_script(turn)


MODEL_OPTIONS = {"method": "model", "min_tokens": 100, "summary_tokens": 700}


async def test_model_summaries_are_generated_once_per_group_and_masked():
    async with start_service(make_summary_script("<think>\nHm.\n</think>\n\nBoats passed."), ENVS) as harness:
        group = await harness.run_group(env="reader", condense=MODEL_OPTIONS, n=4)
    summary_requests = [request for request in harness.engine.requests if "Summarise" in decode_ids(request["prompt"])]
    assert [(request["max_tokens"], request["temperature"]) for request in summary_requests] == [(700, 0)] * 2
    for trajectory in group.trajectories:
        (segment,) = trajectory.segments
        assert get_tool_results(trajectory) == [
            "[condensed block 1] Boats passed.\n[condensed block 2] Boats passed.\n"
        ]
        assert "Boats" not in decode_ids(segment.token_ids[segment.loss_mask == 1])


@pytest.mark.parametrize("summary", ["word " * 600, "word " * 800, ""], ids=["longer", "truncated", "empty"])
async def test_original_is_retained_without_a_complete_and_shorter_summary(summary):
    async with start_service(make_summary_script(summary), ENVS) as harness:
        assert get_tool_results(await harness.run_episode(env="reader", condense=MODEL_OPTIONS)) == [
            make_page(1, 60, FACT)
        ]


async def test_condenser_engine_writes_summaries_and_fails_with_the_condenser_code():
    condenser_engine = ScriptedVllm(load_smollm(), lambda _: "Short.")
    async with (
        condenser_engine,
        start_service(
            make_summary_script(None), ENVS, condenser_engine=condenser_engine.url, condenser_model=SMOLLM
        ) as harness,
    ):
        assert "Short." in get_tool_results(await harness.run_episode(env="reader", condense=MODEL_OPTIONS))[0]
        condenser_engine.fail(Fault.REFUSE)
        assert (await harness.run_episode(env="reader", condense=MODEL_OPTIONS)).error.code == "condenser"

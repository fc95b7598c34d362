"""The rows that `Export` builds and omits, and the errors of `rollout export`."""

import asyncio
import itertools
import re

import pytest
import typer
from msgspec.structs import replace

from rollout_client import InvariantError, read_groups, write_groups
from rollout_client.sft import Export, ExportError
from rollout_service.cli.export import export_command
from rollout_service.errors import SetupError
from rollout_service.testing import tool_call
from tests.support.agents import make_agent_class, make_user_message
from tests.support.export_groups import EXPORT_ENVIRONMENTS, SHOP_SCRIPT, generate_export_groups
from tests.support.harness import make_script, start_service
from tests.support.models import load_qwen_template
from tests.support.programs import ROOT
from tests.support.scripted_chat_api import (
    CALCULATOR,
    make_response_script,
    make_tool_call_response,
    run_calculator_script,
    start_chat_api_service,
)
from tests.support.sdk_agents import TOOLS


@pytest.fixture(scope="module")
def groups():
    return asyncio.run(generate_export_groups())


async def test_filtered_episodes_and_duplicate_rows_are_counted_by_reason():
    async with start_service(SHOP_SCRIPT, EXPORT_ENVIRONMENTS) as harness:
        groups = [
            await harness.run_group(f"Go {reward}.", env="shop", args={"reward": reward}, n=2) for reward in (1, 2, 0)
        ]
        groups += [await harness.run_group(env="shop", budget={"max_turns": 1}), await harness.run_group()]
    for form in ("chat", "tokens"):
        exporter = Export(form, min_reward=1)
        assert [(row["task_id"], row["reward"]) for row in exporter.rows(groups)] == [(groups[0].task_id, 1)]
        assert exporter.left_out == {
            "duplicate rows": 1,
            "episodes with a reward below 1": 2,
            "episodes that failed": 2,
            "episodes with the stop reason max_turns": 1,
            "episodes without a reward": 1,
        }
    (truncated_row,) = Export(stop_reasons=["max_turns"]).rows(groups)
    assert [message["role"] for message in truncated_row["completion"]] == ["assistant"]


async def test_episodes_that_chat_rows_cannot_represent_are_exported_only_as_tokens():
    async with start_service(envs=EXPORT_ENVIRONMENTS, model=load_qwen_template("qwen2_5")) as harness:
        groups = [await harness.run_group(env="shop", args={"inline": True})]
        for call in ("<tool_call>{broken</tool_call>", tool_call("count", number=2**70)):
            harness.engine.script = make_script(call, "Done.")
            groups.append(await harness.run_group(env="shop"))
    chat_export = Export()
    assert not list(chat_export.rows(groups))
    assert len(list(Export("tokens").rows(groups))) == 3
    expected_phrases = ("inline feedback", "malformed", "64 bits")
    for phrase, reason in zip(expected_phrases, chat_export.left_out, strict=True):
        assert phrase in reason


def test_chat_rows_stop_at_a_condensed_context_that_was_not_recorded(groups):
    (trajectory,) = groups[1].trajectories
    turns = [replace(turn, rewritten={}) for turn in trajectory.turns]
    old_format_group = replace(groups[1], trajectories=[replace(trajectory, turns=turns)])
    assert list(Export().rows([old_format_group])) == list(Export().rows(groups[1:2]))[:1]


async def test_dropped_reasoning_starts_a_new_row_with_the_same_template_options():
    class FollowUpEnvironment:
        def respond(self, message):
            return "Sure?" if message == "One." else None

    script = make_script("<think>\nHm.\n</think>\n\nOne.", "<think>\nWell.\n</think>\n\nTwo.")
    async with start_service(script, {"follow_up": FollowUpEnvironment}) as harness:
        group = await harness.run_group(
            env="follow_up", context="rerender", chat_template_kwargs={"enable_thinking": True}
        )
    rows = list(Export().rows([group]))
    assert [[message["reasoning_content"] for message in row["completion"]] for row in rows] == [["Hm."], ["Well."]]
    assert rows[1]["chat_template_kwargs"] == {"enable_thinking": True}
    assert len(rows[1]["prompt"]) == 3


async def test_branching_agent_conversations_train_each_completion_once():
    async def run_agent(generate):
        first = [make_user_message("Go."), await generate(make_user_message("Go."))]
        second = [*first, make_user_message("Left."), await generate(*first, make_user_message("Left."))]
        await generate(*first, make_user_message("Right."), tools=TOOLS)
        await generate(*second, make_user_message("On."))

    numbers = itertools.count()
    async with start_service(lambda _: f"Reply {next(numbers)}.", {"agent": make_agent_class(run_agent)}) as harness:
        group = await harness.run_group(env="agent")
    main, branch = Export().rows([group])
    assert [message["content"] for message in main["completion"]] == [
        "Reply 0.",
        "Left.",
        "Reply 1.",
        "On.",
        "Reply 3.",
    ]
    assert [message["content"] for message in branch["prompt"]] == ["Go.", "Reply 0.", "Right."]
    assert [message["content"] for message in branch["completion"]] == ["Reply 2."]
    assert (main["tools"], len(branch["tools"])) == ([], len(TOOLS))


async def test_truncated_completion_in_a_finished_episode_is_omitted_by_default():
    async def run_agent(generate):
        await generate(make_user_message("Briefly."), max_tokens=2)
        await generate(make_user_message("At length."))

    async with start_service(lambda _: "One two three four.", {"agent": make_agent_class(run_agent)}) as harness:
        group = await harness.run_group(env="agent")
    assert [row["completion"][0]["content"] for row in Export().rows([group])] == ["One two three four."]
    for export_all in (Export("tokens"), Export(stop_reasons={"answered", "max_turn_tokens"})):
        assert len(list(export_all.rows([group]))) == 2


async def test_chat_api_episodes_are_exported_only_as_chat():
    async with start_chat_api_service(run_calculator_script) as harness:
        group = await harness.run_group(**CALCULATOR, n=2)
        harness.engine.script = make_response_script(make_tool_call_response(arguments='{"expression": '))
        malformed = await harness.run_group(**CALCULATOR)
    call, result = group.trajectories[1].messages[-3:-1]
    call["tool_calls"][0]["id"] = "another"
    result["tool_call_id"] = "another"
    exporter = Export()
    (row,) = exporter.rows([group, malformed])
    assert row["completion"][0]["tool_calls"][0]["function"]["arguments"] == {"expression": "12 * 7"}
    assert exporter.left_out == {"duplicate rows": 1, "rows with a malformed call": 1}
    with pytest.raises(ExportError, match="chat API"):
        list(Export("tokens").rows([group]))
    del call["role"]
    with pytest.raises(ExportError, match="messages are malformed"):
        list(Export().rows([group]))


def test_format_1_groups_can_be_exported():
    old_groups = list(read_groups(ROOT / "tests/data/groups-format-1.jsonl"))
    assert len(list(Export().rows(old_groups))) == len(list(Export("tokens").rows(old_groups))) > 0


def test_group_that_violates_an_invariant_is_rejected(groups):
    with pytest.raises(InvariantError, match="budget"):
        list(Export().rows([replace(groups[0], max_context_tokens=5)]))


def test_token_export_rejects_mixed_tokenizers(groups):
    with pytest.raises(ExportError, match="different tokenizer"):
        list(Export("tokens").rows([groups[0], replace(groups[2], fingerprint="other")]))


@pytest.fixture(params=["sft.jsonl", "sft.parquet"])
def existing_output(request, tmp_path):
    if request.param.endswith(".parquet"):
        pytest.importorskip("pyarrow")
    path = tmp_path / request.param
    path.write_text("old")
    return path


def test_empty_export_keeps_the_existing_file(groups, tmp_path, existing_output):
    source = tmp_path / "groups.jsonl"
    write_groups(source, groups)
    with pytest.raises(typer.Exit) as raised:
        export_command(str(source), existing_output, min_reward=5)
    assert raised.value.exit_code == 1
    assert existing_output.read_text() == "old"
    assert set(tmp_path.iterdir()) == {source, existing_output}


def test_failed_export_keeps_the_existing_file(groups, tmp_path, existing_output):
    source = tmp_path / "groups.jsonl"
    write_groups(source, groups)
    with source.open("a") as file:
        file.write('{"task_id": "trunc')
    with pytest.raises(SetupError, match="line 4: not a group"):
        export_command(str(source), existing_output)
    assert existing_output.read_text() == "old"
    assert set(tmp_path.iterdir()) == {source, existing_output}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": "groups.jsonl"}, "choose another"),
        ({"out": "sft.csv"}, "must end in .jsonl or .parquet"),
        ({"source": "first"}, "give --url"),
        ({"url": "localhost:8700"}, "must start with http://"),
        ({"stop_reason": ["stop"]}, "'stop' is not one of answered"),
        ({"min_reward": float("nan")}, "give a number"),
        ({"tokens": True, "messages": True}, "choose one"),
    ],
)
def test_invalid_option_is_rejected_without_writing(groups, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    write_groups("groups.jsonl", groups[:1])
    with pytest.raises(SetupError, match=re.escape(message)):
        export_command(**{"source": "groups.jsonl"} | options | {"out": tmp_path / options.get("out", "sft.jsonl")})
    assert [file.name for file in tmp_path.iterdir()] == ["groups.jsonl"]
    assert list(read_groups("groups.jsonl")) == groups[:1]

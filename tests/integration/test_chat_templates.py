"""Chat templates and completion parsing in a running service, and their report by `rollout doctor`."""

import asyncio
from datetime import datetime

import pytest
import tokenizers
from typer.testing import CliRunner

from rollout_client import ServiceError
from rollout_service.chat import ChatModel
from rollout_service.chat.template import make_user_message
from rollout_service.cli import app
from rollout_service.errors import SetupError
from rollout_service.testing import ScriptedVllm
from tests.support.harness import make_script, start_service
from tests.support.models import SMOLLM, decode_ids, encode_text, load_qwen_template, load_smollm, read_template
from tests.support.template_corpus import NOW, load_stock_model, make_chat_model
from tests.support.trajectories import assert_exact_logprobs

NUMBERED_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }} {{ loop.index }}\n{{ m.content }}<|im_end|>{% endfor %}"
)
"""A template that numbers its messages, so that its bridges depend on the history."""


async def run_doctor(*options):
    return await asyncio.to_thread(CliRunner().invoke, app, ["doctor", "--model", SMOLLM, *options])


async def test_equivalent_message_formats_yield_the_same_tokens():
    def make_history(arguments, content, question):
        call = {"id": "c", "type": "function", "function": {"name": "add", "arguments": arguments}}
        turn = {"role": "assistant", "content": content, "tool_calls": [call], "refusal": None, "annotations": []}
        return [make_user_message(question), turn, {"role": "tool", "tool_call_id": "c", "content": "3"}]

    async with start_service() as harness:
        first = await harness.run_episode(make_history('{"n": 2}', None, [{"type": "text", "text": "Hi"}]))
        second = await harness.run_episode(make_history({"n": 2}, "", "Hi"))
    assert first.segments == second.segments
    assert '"arguments": {"n": 2}' in decode_ids(first.segments[0].token_ids)


@pytest.mark.parametrize(
    ("name", "reason"), [("phi3", "drops or rejects tool results"), ("muse_glimmer", "in an unknown format")]
)
async def test_a_template_without_tool_support_rejects_only_tasks_with_tools(name, reason):
    async with start_service(model=load_stock_model(name)) as harness:
        with pytest.raises(ServiceError, match=f"env: guess has tools, but the chat template .*{reason}"):
            await harness.run_episode(env="guess", args={"secret": 1})
        assert_exact_logprobs(await harness.run_episode())


async def test_the_template_renders_the_date_that_the_group_records():
    model = load_stock_model("llama3_2")
    async with start_service(model=model) as harness:
        group_with_date = await harness.run_group(date="2031-12-31T23:59:59Z")
        default_group = await harness.run_group()
    for group in (group_with_date, default_group):
        expected_date = datetime.fromisoformat(group.date).strftime("%d %b %Y")
        assert expected_date in decode_ids(group.trajectories[0].segments[0].token_ids, model)
    assert group_with_date.date == NOW.isoformat() != default_group.date


async def test_a_history_dependent_bridge_fails_start_up_with_both_texts_and_a_hint():
    with pytest.raises(SetupError, match=r"(?s)template: .*user 8.*bridge: .*user 4.*--context rerender"):
        async with start_service(model=make_chat_model("numbered", source=NUMBERED_TEMPLATE)):
            pass


async def test_a_history_dependent_bridge_allows_only_rerender():
    model = make_chat_model("numbered", source=NUMBERED_TEMPLATE)
    async with start_service(model=model, context="rerender") as harness:
        assert (await harness.run_group()).context == "rerender"
        with pytest.raises(ServiceError, match='context: use "rerender"'):
            await harness.run_group(context="append")


@pytest.mark.parametrize(
    ("name", "template_kwargs", "text", "reasoning", "content"),
    [
        ("qwen3", {"enable_thinking": False}, "a</think>b</think>c", None, "a</think>b</think>c"),
        ("qwen3", {}, "a</think>b", None, "a</think>b"),
        ("qwen3", {}, "<think>\na\n</think>\n\nb</think>c", "a", "b</think>c"),
        ("qwen3", {}, "<think>a <tool_call>{}</tool_call>", "a <tool_call>{}</tool_call>", ""),
        ("qwen3_6", {}, "a\n</think>\n\nb", "a", "b"),
        ("qwen3_6", {"enable_thinking": False}, "a</think>b", None, "a</think>b"),
    ],
)
async def test_the_end_of_the_prompt_decides_whether_a_completion_starts_in_reasoning(
    name, template_kwargs, text, reasoning, content
):
    async with start_service(make_script(text), model=load_qwen_template(name)) as harness:
        trajectory = await harness.run_episode(env="guess", args={"secret": 1}, chat_template_kwargs=template_kwargs)
    assert trajectory.messages[-1].get("reasoning_content") == reasoning
    assert trajectory.messages[-1]["content"] == content
    assert trajectory.segments[0].token_ids[trajectory.turns[0].start :].tolist() == [*encode_text(text), 2]


async def test_completions_are_parsed_with_the_response_template_of_the_model():
    pytest.importorskip("transformers.utils.chat_parsing")
    calls = {"open": "<<", "close": ">>", "repeats": True, "content": "json", "transform": {"function": "{content}"}}
    response_template = {
        "start_anchor": "<|im_start|>assistant\n",
        "fields": {"tool_calls": calls, "content": {"close": "<|im_end|>"}},
    }
    reference = tokenizers.Tokenizer.from_str(load_qwen_template().tokenizer.reference.to_str())
    model = ChatModel(reference, read_template("qwen3"), {}, [2], response_template=response_template)

    def script(turn):
        return 'Now. <<{"name": "guess", "arguments": {"number": "3"}}>>' if "malformed" in turn.text else "<<oops>>"

    async with start_service(script, model=model) as harness:
        trajectory = await harness.run_episode(env="guess", args={"secret": 3})
    assert [turn.tool_calls[0].error for turn in trajectory.turns] == ["malformed", None]
    assert trajectory.stop_reason == "done"
    assert trajectory.messages[-2]["content"] == "Now."


async def test_doctor_describes_the_template_and_a_matching_engine():
    async with ScriptedVllm(load_smollm()) as engine:
        result = await run_doctor("--engine", engine.url)
    assert result.exit_code == 0
    for phrase in ("json", "<|im_end|> (2)", r"<|im_start|>tool\nRESULT", "drops tool calls", "with this tokenizer"):
        assert phrase in result.output


async def test_doctor_fails_on_an_engine_with_another_tokenizer():
    async with ScriptedVllm(load_qwen_template()) as engine:
        result = await run_doctor("--engine", engine.url)
    assert result.exit_code == 1
    assert "tokenizer of --model is not" in result.output


async def test_doctor_fails_on_a_history_dependent_bridge(tmp_path):
    template_path = tmp_path / "numbered.jinja"
    template_path.write_text(NUMBERED_TEMPLATE)
    result = await run_doctor("--chat-template", str(template_path))
    assert result.exit_code == 1
    assert "--context rerender" in result.output

"""Rendered prompts contain every part of the submitted messages."""

import pytest

from rollout_service.chat.template import make_assistant_message, make_probe_tool, make_tool_result, make_user_message
from tests.support.models import decode_ids, load_qwen_template, load_smollm
from tests.support.template_corpus import TEMPLATE_NAMES, load_stock_model, make_renderer

TOOL_CALL = {"function": {"name": "probe", "arguments": '{"text": "ARGUMENT"}'}}


def test_every_template_with_tool_results_renders_a_whole_submitted_history():
    history = [
        {"role": "system", "content": "RULES"},
        make_user_message("QUESTION"),
        {"role": "assistant", "content": "", "tool_calls": [TOOL_CALL]},
        {"role": "tool", "content": "ZEBRA-41"},
    ]
    for name in TEMPLATE_NAMES:
        model = load_stock_model(name)
        if model.template.capabilities.renders_tool_results:
            text = decode_ids(make_renderer(model, [make_probe_tool("SCHEMA")]).render_prompt(history).ids, model)
            assert all(marker in text for marker in ("QUESTION", "ARGUMENT", "ZEBRA-41", "SCHEMA", "RULES")), name
            assert '\\"ARGUMENT' not in text, name
            assert "None" not in text, name


def test_an_empty_tool_list_renders_no_tool_instructions():
    model = load_stock_model("llama3_1")
    assert "function" not in decode_ids(make_renderer(model, []).render_prompt([make_user_message("Hi")]).ids, model)


@pytest.mark.parametrize("content", ["a</think>b</think>c", "x <think>y</think> z", "<think>never closed"])
def test_the_qwen3_template_drops_no_text_around_reasoning_markers(content):
    messages = [make_user_message("Hi"), make_assistant_message(content), make_user_message("Go on.")]
    prompt = make_renderer(load_qwen_template()).render_prompt(messages)
    assert f"<|im_start|>assistant\n{content}<|im_end|>" in decode_ids(prompt.ids)


def test_an_inline_reasoning_block_renders_like_reasoning_content():
    def render_turn(turn):
        turn |= {"tool_calls": [TOOL_CALL | {"id": "probe0000"}]}
        messages = [make_user_message("Hi"), turn, make_tool_result("7")]
        return make_renderer(load_qwen_template()).render_prompt(messages).ids.tolist()

    content = "<think>\nwhy\n</think>\n\nwhat</think>else"
    inline_ids = render_turn(make_assistant_message(content))
    assert inline_ids == render_turn(make_assistant_message("what</think>else", "why"))
    assert content in decode_ids(inline_ids)


def test_every_template_renders_later_system_messages():
    first, second, later = ({"role": "system", "content": content} for content in ("FIRST", "SECOND", "LATER"))
    question = make_user_message("QUESTION")
    tool_round = [{"role": "assistant", "content": "", "tool_calls": [TOOL_CALL]}, {"role": "tool", "content": "7"}]
    for name in TEMPLATE_NAMES:
        model = load_stock_model(name)
        histories = [[first, second, question, make_assistant_message("ANSWER"), later, question]]
        if model.template.capabilities.renders_tool_results:
            histories.append([first, second, question, *tool_round, later])
        for history in histories:
            text = decode_ids(make_renderer(model, []).render_prompt(history).ids, model)
            assert all(marker in text for marker in ("FIRST", "SECOND", "LATER")), name


@pytest.mark.parametrize("name", ["gptoss", "qwen3_5_think"])
def test_a_bridge_contains_a_system_message_that_the_template_omits_or_rejects(name):
    model = load_stock_model(name)
    new_messages = [{"role": "system", "content": "LATER"}, make_user_message("Go on.")]
    bridge = make_renderer(model, []).render_bridge([], False, new_messages, model.end_of_turn_id)
    assert "LATER\n\nGo on." in decode_ids(bridge.ids, model)


def test_a_byte_without_a_token_is_encoded_as_by_the_reference_tokenizer():
    tokenizer = load_smollm().tokenizer
    assert tokenizer.encode_text("a\x04b").tolist() == tokenizer.reference.encode("a\x04b").ids

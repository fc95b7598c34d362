"""Bridges equal the full render for every stock template, and close each turn exactly once."""

import collections

import pytest

from rollout_service.chat.bridge_check import (
    PARALLEL_TOOL_RESULTS,
    TOOL_RESULT,
    USER_MESSAGE,
    compare_bridge,
    find_bridge_mismatch,
    get_round_kinds,
)
from rollout_service.chat.template import TemplateContext, make_tool_result, make_user_message
from tests.support.models import decode_ids
from tests.support.template_corpus import NOW, PROBE_TOOLS, TEMPLATE_NAMES, load_stock_model, make_renderer


def test_bridges_equal_the_full_render_for_every_stock_template():
    template_counts = collections.Counter()
    for name in TEMPLATE_NAMES:
        model = load_stock_model(name)
        assert find_bridge_mismatch(model) is None, name
        kinds = get_round_kinds(model)
        for kind in kinds:
            for history in [(), (USER_MESSAGE, USER_MESSAGE), (kinds[-1], USER_MESSAGE), (USER_MESSAGE, kinds[-1])]:
                assert compare_bridge(model, (*history, kind)) is None, (name, history, kind)
            template_counts[kind] += 1
    assert template_counts == {TOOL_RESULT: 103, PARALLEL_TOOL_RESULTS: 101, USER_MESSAGE: 118}


def test_bridges_from_cached_fragments_equal_rendered_bridges():
    contents = [
        " edge ",
        "\n\nlines\n",
        "",
        " ",
        '"quoted" \\ é',
        "[1, 2]",
        "</s><tool_response>x</tool_response>",
        "/think",
    ]
    context = TemplateContext(PROBE_TOOLS, now=NOW)
    cacheable_count = 0
    for model in map(load_stock_model, TEMPLATE_NAMES):
        if not model.template.capabilities.renders_tool_results:
            continue
        cacheable_count += model.bridge_builder.content_transform is not None
        renderer = make_renderer(model)
        for index, content in enumerate(contents):
            results = [make_tool_result(content, index)]
            if model.template.capabilities.supports_parallel_tool_calls:
                results.append(make_tool_result("second", 50, "other"))
            has_earlier_results = index > 3
            expected_text = model.bridge_builder.render([], has_earlier_results, model.tokenizer.mask(results), context)
            actual_ids = renderer.render_bridge([], has_earlier_results, results, -1).ids
            assert actual_ids.tolist() == model.tokenizer.encode_rendered(expected_text).tolist()
    assert cacheable_count > 90


@pytest.mark.parametrize(
    ("name", "stop_token", "new_message", "expected_prefix"),
    [
        ("glm4moe", "<|observation|>", make_tool_result("7"), "\n<tool_response>"),
        ("glm4moe", "<|user|>", make_user_message("Hi"), "\nHi"),
        ("glm4moe", "<|user|>", make_tool_result("7"), "<|observation|>\n"),
        ("gemma4", "<|tool_response>", make_tool_result("7"), "response:probe"),
        ("gptoss", "<|return|>", make_user_message("Hi"), "<|start|>user"),
        ("gptoss", "<|call|>", make_tool_result("7"), "<|start|>functions.probe"),
        ("llama3_1", "<|eom_id|>", make_tool_result("7"), "<|start_header_id|>ipython"),
        ("olmo3_instruct", "</s>", make_user_message("Hi"), "\n<|im_start|>user"),
        ("qwen3", "</s>", make_user_message("Hi"), "<|im_end|>\n"),
    ],
)
def test_a_closing_token_is_added_unless_the_sampled_stop_token_is_equivalent(
    name, stop_token, new_message, expected_prefix
):
    model = load_stock_model(name)
    stop_id = model.tokenizer.control_token_ids[stop_token]
    assert stop_id in model.stop_ids
    bridge = make_renderer(model).render_bridge([], False, [new_message], stop_id)
    assert decode_ids(bridge.ids, model).startswith(expected_prefix)


def test_gpt_oss_does_not_stop_at_the_end_of_its_reasoning():
    model = load_stock_model("gptoss")
    assert model.tokenizer.control_token_ids["<|end|>"] not in model.stop_ids

"""Each tool call format parses what its own templates render, and drops no text."""

import pytest

from rollout_service.chat.parsing import ParsedCompletion, parse_completion
from rollout_service.chat.template import make_assistant_message
from rollout_service.chat.tool_call_formats import TOOL_CALL_FORMATS
from rollout_service.errors import SetupError
from tests.support.programs import ROOT
from tests.support.template_corpus import TEMPLATE_NAMES, load_stock_model, make_chat_model, render_completion

PARAMETER_TYPES = {
    "code": "string",
    "word": "string",
    "n": "integer",
    "x": "number",
    "dry": "boolean",
    "items": "array",
    "more": "object",
}
PARAMETERS = {
    "type": "object",
    "properties": {name: {"type": json_type, "description": "A."} for name, json_type in PARAMETER_TYPES.items()},
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "run", "description": "Runs.", "parameters": PARAMETERS | {"required": []}},
    }
]
ARGUMENTS = [
    {"code": "007", "word": "null", "n": 3, "x": -0.5, "dry": True},
    {"code": '  if a < b:\n    print("é {x: 1}, y:")', "items": [1, "b"], "more": {"k": "v"}},
]
FAMILIES_BY_TEMPLATE = {
    "qwen2_5": "json",
    "qwen3": "json",
    "smollm2": "json",
    "qwen3_5_think": "xml",
    "qwen3_coder": "xml",
    "nemotron_3_nano": "xml",
    "llama3_1": "llama3",
    "glm4moe": "glm",
    "glm5_3": "glm",
    "deepseekv3": "deepseek",
    "deepseekv3_v5": "deepseek",
    "deepseekv4_1_flash": "deepseek-dsml",
    "gptoss": "gpt-oss",
    "mistral_nemo": "mistral",
    "mistral_large_4": "mistral",
    "gemma4": "gemma4",
    "lfm2_2_5_v3": "lfm2",
    "lfm2_2_5": "lfm2-unescaped",
    "olmo3_instruct": "olmo3",
    "minicpm5": "minicpm",
}


def test_every_format_parses_the_tool_calls_that_its_templates_render():
    covered_families = set()
    for name in TEMPLATE_NAMES:
        model = load_stock_model(name)
        if model.get_tool_support_error():
            continue
        covered_families.add(model.tool_call_format.name)
        single_call_only = model.tool_call_format.name in ("llama3", "gpt-oss")
        batches = [[arguments] for arguments in ARGUMENTS] if single_call_only else [ARGUMENTS]
        for batch in batches:
            calls = [
                {"id": f"probe{index:04}", "type": "function", "function": {"name": "run", "arguments": arguments}}
                for index, arguments in enumerate(batch)
            ]
            text, prompt_tail = render_completion(
                model, {"role": "assistant", "content": "", "tool_calls": calls}, TOOLS
            )
            completion = parse_completion(text, prompt_tail, model.tool_call_format, TOOLS)
            actual_calls = [(call.name, call.arguments, call.error) for call in completion.calls]
            assert actual_calls == [("run", arguments, None) for arguments in batch], name
            assert completion.content.removeprefix("</think>") == "", name
    assert covered_families == TOOL_CALL_FORMATS.keys()


@pytest.mark.parametrize(("name", "family"), FAMILIES_BY_TEMPLATE.items())
def test_the_family_is_detected_from_the_template(name, family):
    assert load_stock_model(name).tool_call_format.name == family


def test_reasoning_and_content_are_parsed_as_each_template_renders_them():
    models = [load_stock_model(name) for name in FAMILIES_BY_TEMPLATE]
    reasoning_models = [model for model in models if model.template.capabilities.renders_reasoning]
    assert reasoning_models
    for model in reasoning_models:
        text, prompt_tail = render_completion(model, make_assistant_message("It is 4.", "Hm."), TOOLS)
        assert parse_completion(text, prompt_tail, model.tool_call_format, TOOLS) == ParsedCompletion(
            "It is 4.", "Hm."
        ), text


@pytest.mark.parametrize("family", TOOL_CALL_FORMATS)
def test_every_family_is_documented(family):
    assert f"| `{family}` |" in (ROOT / "docs/reference/templates.md").read_text(encoding="utf-8")


def test_the_family_setting_overrides_detection():
    assert make_chat_model("qwen3", family="xml").tool_call_format.name == "xml"


def test_an_unknown_family_is_a_setup_error():
    with pytest.raises(SetupError, match="is not one of json, xml"):
        make_chat_model("qwen3", family="yaml")


def test_an_argument_that_does_not_match_its_schema_type_stays_a_string():
    text = "<tool_call><function=run><parameter=n>\nmany\n</parameter><parameter=dry>True</parameter></function>"
    (call,) = parse_completion(text, "", TOOL_CALL_FORMATS["xml"], TOOLS).calls
    assert call.arguments == {"n": "many", "dry": True}
    assert type(call.arguments["n"]) is str


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("json", '<tool_call>{"name": "run", "argu'),
        ("xml", "<tool_call><function=run><parameter=n>3</function></tool_call>"),
        ("glm", "<tool_call>run<arg_key>n</arg_key></tool_call>"),
        ("llama3", '{"name": "run", "parameters": {"n": }}'),
        ("deepseek", "<｜tool▁call▁begin｜>run<｜tool▁sep｜>[1]<｜tool▁call▁end｜>"),
        ("deepseek-dsml", '<｜DSML｜invoke name="run">3'),
        ("gpt-oss", "<|channel|>commentary to=functions.run <|constrain|>json<|message|>{"),
        ("mistral", "[TOOL_CALLS][]"),
        ("mistral", "[TOOL_CALLS]run{}"),
        ("gemma4", '<|tool_call>call:run{code:<|"|>open}<tool_call|>'),
    ],
)
def test_invalid_call_text_becomes_a_malformed_call_that_retains_the_text(family, text):
    (call,) = parse_completion(text, "", TOOL_CALL_FORMATS[family], TOOLS).calls
    assert call.error
    assert call.arguments["text"]
    assert call.arguments["text"] in text


def test_a_gpt_oss_call_is_parsed_with_the_recipient_after_the_channel():
    text = (
        "<|channel|>analysis<|message|>Send to=me.<|end|>"
        "<|start|>assistant<|channel|>commentary<|message|>Running.<|end|>"
        '<|start|>assistant<|channel|>commentary to=functions.run <|constrain|>json<|message|>{"n":1}'
    )
    completion = parse_completion(text, "<|start|>assistant", TOOL_CALL_FORMATS["gpt-oss"], TOOLS)
    assert completion.reasoning == "Send to=me."
    assert completion.content == "Running."
    assert completion.calls[0].arguments == {"n": 1}


def test_a_llama_answer_in_json_is_not_a_tool_call():
    text = '{"name": "Ada"}'
    assert parse_completion(text, "", TOOL_CALL_FORMATS["llama3"], TOOLS) == ParsedCompletion(text)

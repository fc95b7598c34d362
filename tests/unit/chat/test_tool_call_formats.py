"""Every tool call format reads what the model meant, reports what it cannot read, and takes linear time."""

import json
import random

import pytest

from rollout_service.chat.parsing import ParsedCompletion, parse_completion
from rollout_service.chat.template import TemplateContext, make_user_message
from rollout_service.chat.tool_call_formats import TOOL_CALL_FORMATS
from tests.support.template_corpus import load_stock_model, make_chat_model, render_completion

TEMPLATES_BY_FAMILY = {
    "json": "qwen3",
    "xml": "qwen3_coder",
    "glm": "glm4moe",
    "llama3": "llama3_1",
    "deepseek": "deepseekv3",
    "deepseek-dsml": "deepseekv4_1_flash",
    "gpt-oss": "gptoss",
    "mistral": "mistral_large_4",
    "gemma4": "gemma4",
    "lfm2": "lfm2_2_5_v3",
    "lfm2-unescaped": "lfm2_2_5",
    "olmo3": "olmo3_instruct",
    "minicpm": "minicpm5",
}
FRAGMENTS = [
    *("<tool_call>", "</tool_call>", "</parameter>", "</function>", "<parameter=x>", "</arg_value>", "<arg_key>"),
    *("<｜tool▁call▁end｜>", "</｜DSML｜ parameter>", "</｜DSML｜ invoke>", "<|end|>", "<|message|>", "[TOOL_CALLS]"),
    *("<tool_call|>", '<|"|>', "<|tool_call_end|>", "</function_calls>", "</param>", "]]>", "<|python_tag|>"),
    *('"', "'", "\\n", "\n", "\n\n  ", "```", "{", "}", ")", "é🙂", "007", "null"),
]
TOOL_NAMES = ["run", "files:read", "a.b-c", "mcp/list", "größe", "get weather", "x+y"]
PARAMETER_NAMES = ["query", "max-count", "a.b", "ns:key", "type", "items", "from", "año", "two words"]


def make_tool(name, properties, **keywords):
    parameters = {"type": "object", "properties": properties, "required": [], **keywords}
    return {"type": "function", "function": {"name": name, "description": "Runs.", "parameters": parameters}}


TOOLS = [make_tool("find", {"query": {"type": "string"}, "limit": {"type": "integer"}, "filter": {"type": "array"}})]


def render_call(family, arguments, tools=TOOLS):
    """Return the text of a call of the first of `tools`, and the end of the prompt before it."""
    function = {"name": tools[0]["function"]["name"], "arguments": arguments}
    call = {"id": "probe0000", "type": "function", "function": function}
    message = {"role": "assistant", "content": "", "tool_calls": [call]}
    return render_completion(load_stock_model(TEMPLATES_BY_FAMILY[family]), message, tools)


def parse_calls(family, text, prompt_tail="", tools=TOOLS):
    """Return the name and arguments of each call in `text`, or "malformed"."""
    calls = parse_completion(text, prompt_tail, TOOL_CALL_FORMATS[family], tools).calls
    return ["malformed" if call.error else (call.name, call.arguments) for call in calls]


def generate_parameter(rng, definitions, depth=0):
    """Return a random schema, a value that matches it, and the words with which a prompt shows its type."""
    kind = rng.choice(["string", "string", "scalar", "enum", *(["object", "array", "ref", "optional"] * (depth < 3))])
    if kind == "string":
        return {"type": "string"}, " w ".join(["", *rng.sample(FRAGMENTS, 4), ""]), []
    if kind == "scalar":
        name, value = rng.choice([("integer", 10**20), ("integer", -3), ("number", 1e-07), ("boolean", False)])
        return {"type": name}, value, ["boolean"] * (name == "boolean")
    if kind == "enum":
        number = rng.randrange(1000, 9999)
        values = rng.choice([[number, number + 1], [f"3.{number}", f"{number}"]])
        return {"enum": values, "default": values[0]}, rng.choice(values), [str(value) for value in values]
    schema, value, words = generate_parameter(rng, definitions, depth + 1)
    if kind == "object":
        key = f"{rng.choice(PARAMETER_NAMES)}{rng.randrange(1000)}"
        return {"type": "object", "properties": {key: schema}}, {key: value}, [key, *words]
    if kind == "array":
        return {"type": "array", "items": schema}, [value, value], words
    if kind == "optional":
        return {"anyOf": [schema, {"type": "null"}]}, rng.choice([value, None]), words
    reference = {"$ref": f"#/$defs/Type{len(definitions)}"}
    definitions[f"Type{len(definitions)}"] = schema
    return rng.choice([reference, {"allOf": [reference]}]), value, words


@pytest.mark.parametrize("family", TOOL_CALL_FORMATS)
def test_random_calls_round_trip_and_the_prompt_shows_their_types(family):
    rng = random.Random(family)
    template = load_stock_model(TEMPLATES_BY_FAMILY[family]).template
    for _ in range(40):
        definitions = {}
        parameters = {name: generate_parameter(rng, definitions) for name in rng.sample(PARAMETER_NAMES, 3)}
        name = rng.choice(TOOL_NAMES)
        tools = [make_tool(name, {key: item[0] for key, item in parameters.items()}, **{"$defs": definitions})]
        arguments = {key: item[1] for key, item in parameters.items()}
        text, prompt_tail = render_call(family, arguments, tools)
        assert parse_calls(family, text, prompt_tail, tools) == [(name, arguments)], text
        prompt = template.render([make_user_message("Hi")], TemplateContext(template.adapt_tools(tools))).lower()
        assert [word for key, item in parameters.items() for word in (key, *item[2]) if word not in prompt] == []


@pytest.mark.parametrize("family", TOOL_CALL_FORMATS)
def test_text_after_a_call_is_content(family):
    text, prompt_tail = render_call(family, {"query": "rent"})
    if family == "gpt-oss":
        text += "<|end|><|start|>assistant<|channel|>final<|message|>"
    completion = parse_completion(f"{text}\n\nI am searching now.", prompt_tail, TOOL_CALL_FORMATS[family], TOOLS)
    assert [call.arguments for call in completion.calls] == [{"query": "rent"}]
    assert completion.content.endswith("I am searching now.")


@pytest.mark.parametrize(
    ("family", "closing_tag"),
    [
        ("xml", "</parameter>"),
        ("glm", "</arg_value>"),
        ("deepseek-dsml", "</｜DSML｜ parameter>"),
        ("minicpm", "</param>"),
        ("gemma4", '<|"|>'),
        ("lfm2", "'"),
        ("lfm2-unescaped", "'"),
        ("olmo3", '"'),
    ],
)
def test_an_unclosed_argument_is_malformed_and_the_next_call_is_parsed(family, closing_tag):
    text, _ = render_call(family, {"filter": "red fox", "query": "rent"})
    before, _, after = text.partition("red fox")
    broken = before + "red fox" + after.replace(closing_tag, "", 1)
    assert parse_calls(family, broken + text) == ["malformed", ("find", {"filter": "red fox", "query": "rent"})]


@pytest.mark.parametrize("family", ["json", "xml", "glm", "deepseek", "deepseek-dsml", "mistral", "minicpm", "olmo3"])
def test_an_argument_may_quote_a_whole_call(family):
    arguments = {"query": f"Write {render_call(family, {'limit': 3})[0]} and stop."}
    assert parse_calls(family, *render_call(family, arguments)) == [("find", arguments)]


@pytest.mark.parametrize("family", sorted(set(TOOL_CALL_FORMATS) - {"llama3"}))
def test_a_call_without_its_start_marker_is_malformed(family):
    text, _ = render_call(family, {"query": "rent"})
    assert parse_calls(family, TOOL_CALL_FORMATS[family].start_pattern.sub("", text, count=1)) == ["malformed"]


@pytest.mark.parametrize("family", TOOL_CALL_FORMATS)
@pytest.mark.parametrize("template", ["{}", "<|python_tag|>{}", "Searching.\n```json\n{}\n```"])
def test_a_bare_json_call_is_malformed(family, template):
    assert parse_calls(family, template.format('{"name": "find", "arguments": {"query": "rent"}}')) == ["malformed"]


@pytest.mark.parametrize("family", TOOL_CALL_FORMATS)
@pytest.mark.parametrize("text", ['{"name": "find"}', '{"name": "Ada", "arguments": 2}', "I ran find(query='a') once."])
def test_an_answer_that_resembles_a_call_is_content(family, text):
    assert parse_completion(text, "", TOOL_CALL_FORMATS[family], TOOLS) == ParsedCompletion(text)


@pytest.mark.parametrize("family", TOOL_CALL_FORMATS)
@pytest.mark.parametrize("depth", [100, 600, 5000])
def test_deeply_nested_arguments_are_malformed(family, depth):
    text, prompt_tail = render_call(family, {"filter": [12345]})
    assert parse_calls(family, text.replace("12345", "[" * depth + "]" * depth), prompt_tail) == ["malformed"]


@pytest.mark.parametrize("family", TOOL_CALL_FORMATS)
@pytest.mark.parametrize("value", [r'"\ud800"', r"'\ud800'", "1e999", "NaN", "9" * 5000], ids=lambda value: value[:8])
def test_a_value_that_cannot_be_stored_never_reaches_a_tool(family, value):
    text, prompt_tail = render_call(family, {"filter": [12345]})
    calls = parse_calls(family, text.replace("12345", value), prompt_tail)
    # In an untyped syntax the value stays text, which the tool's validator rejects.
    assert calls in (["malformed"], [("find", {"filter": f"[{value}]"})])


@pytest.mark.parametrize("family", TOOL_CALL_FORMATS)
def test_repetitive_turns_are_parsed_in_linear_time(family):
    """A quadratic parser needs about 10**10 steps for each of these turns, and does not finish."""
    text, _ = render_call(family, {"query": "rent"})
    call_start = text.partition("rent")[0]
    for prefix, unit in [("", "\n"), ("", call_start), (call_start, " "), (call_start[:-8], "a"), ("", '{"name": "')]:
        turn = prefix + unit * (200_000 // len(unit))
        assert set(parse_calls(family, turn)) <= {"malformed"}


def test_gpt_oss_messages_stay_apart():
    messages = [("analysis", "A"), ("commentary", "Step 1"), ("analysis", "B"), ("final", "42")]
    text = "<|end|><|start|>assistant".join(f"<|channel|>{channel}<|message|>{body}" for channel, body in messages)
    assert parse_completion(text, "", TOOL_CALL_FORMATS["gpt-oss"], TOOLS) == ParsedCompletion("Step 1\n\n42", "A\n\nB")


def test_two_llama_calls_in_one_turn_are_one_malformed_call():
    call = json.dumps({"name": "find", "parameters": {}})
    assert parse_calls("llama3", f"{call}; {call}") == ["malformed"]


def make_response_template(start, end):
    calls = {
        "open_pattern": rf"{start}\s*<function=(?P<name>[^\n>]+)>",
        "close": end,
        "repeats": True,
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\s*(?P<value>.*?)\s*</parameter>"},
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
    }
    return {"start_anchor": "<|im_start|>assistant\n", "fields": {"tool_calls": calls, "content": {}}}


def test_a_response_template_for_a_built_in_format_selects_the_built_in_parser():
    model = make_chat_model("qwen3_coder", response_template=make_response_template("<tool_call>", "</tool_call>"))
    assert model.response_template_parser is None


def test_a_response_template_keeps_indentation_and_converts_containers():
    parser = make_chat_model("qwen3", response_template=make_response_template("<<", ">>!")).response_template_parser
    text = "<<<function=find><parameter=query>\n  007\n</parameter><parameter=filter>[{'a': None}]</parameter> >>!"
    assert [call.arguments for call in parser.parse(text, "", "", TOOLS).calls] == [
        {"query": "  007", "filter": [{"a": None}]}
    ]


def test_a_response_template_keeps_a_valid_call_beside_a_broken_one():
    calls = {"open": "<<", "close": ">>", "repeats": True, "content": "json", "transform": {"function": "{content}"}}
    response_template = {"start_anchor": "assistant\n", "fields": {"tool_calls": calls, "content": {}}}
    parser = make_chat_model("qwen3", response_template=response_template).response_template_parser
    completion = parser.parse('<<oops>><<{"name": "find", "arguments": {}}>>', "", "", TOOLS)
    assert [call.name for call in completion.calls] == ["malformed_call", "find"]

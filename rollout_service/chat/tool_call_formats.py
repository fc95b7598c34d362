"""The formats in which model families write reasoning and tool calls. To support a family, add an entry at the end.

The message of each ValueError raised here is returned to the model as part of the tool result.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import msgspec

from .scanner import Scanner, TagSyntax


class UntypedArgument(str):
    """An argument in a format without types. It is converted later, according to the tool's schema."""


class RawToolCall(NamedTuple):
    """A tool call as the model wrote it, before validation and type conversion."""

    name: str
    arguments: dict[str, Any]
    id: str | None = None


@dataclass(frozen=True)
class ToolCallFormat:
    """The syntax of reasoning and tool calls, and the stop tokens, of one model family."""

    name: str
    start_pattern: re.Pattern[str]
    """Matches the marker that starts a tool call."""
    read_calls: Callable[[Scanner], list[RawToolCall]]
    """Reads the calls after a match of `start_pattern`. Raises ValueError for a malformed call."""
    end_marker: str | None = None
    """The marker that ends a tool call. It may be missing before the next call and at the end of the turn."""
    attempt_pattern: re.Pattern[str] | None = None
    """Matches content that is evidently a call with a broken start. Its group `name`, if any, is the tool's name."""
    split_messages: Callable[[str], tuple[list[str], list[str]]] | None = None
    """If a turn consists of several messages, returns those that are reasoning and those that are content."""
    allows_parallel_calls: bool = True
    markup_pattern: re.Pattern[str] | None = None
    """Matches markup around the tool calls and the content that belongs to neither."""
    reasoning_markers: tuple[str, str] = ("<think>", "</think>")
    stop_tokens: tuple[str, ...] = ()
    """Tokens that end a turn, in addition to those that the model's config files declare."""
    history_closing_tokens: tuple[str, ...] = ()
    """Tokens that close an earlier turn in the history, but do not stop sampling."""
    equivalent_stop_tokens: tuple[str, ...] = ()
    """Stop tokens that close a turn just as the token that the template renders does."""


_XML_TAGS = TagSyntax(
    call_start="<function=",
    argument_start=r"<parameter=(?P<key>[^>\n]{1,256})>",
    argument_end="</parameter>",
    call_end=r"</function>(?=\s*+(?:</?tool_call>|\Z))",
    description="<parameter=NAME>...</parameter>",
)
_GLM_TAGS = TagSyntax(
    call_start=r"<tool_call>(?=[^<\s]{1,256}\s*+<arg_key>)",
    argument_start=r"<arg_key>(?P<key>[^<]{0,256})</arg_key>\s*+<arg_value>",
    argument_end="</arg_value>",
    call_end=r"(?=</?tool_call>|\Z)",
    description="<arg_key>NAME</arg_key><arg_value>...</arg_value>",
)
_DSML_TAGS = TagSyntax(
    call_start="<｜DSML｜ ?invoke ",
    argument_start=r'<｜DSML｜ ?parameter name="(?P<key>[^"]{1,256})" string="(?P<is_string>true|false)">',
    argument_end="</｜DSML｜ ?parameter>",
    call_end="</｜DSML｜ ?invoke>",
    description="a closed parameter with name and string attributes",
)
_MINICPM_TAGS = TagSyntax(
    call_start='<function name="',
    argument_start=r'<param name="(?P<key>[^"]{1,256})">',
    argument_end="</param>",
    call_end="</function>",
    description='<param name="NAME">...</param>',
    supports_cdata=True,
)
_KEYWORD = r"""[^\s=(),'"][^\n=(),'"]{0,255}+="""
# An unescaped string ends at a quote that precedes the next keyword, the next call or the end of the list.
_UNESCAPED_STRING_ENDS = {
    quote: re.compile(
        rf"{quote}(?=\s*+(?:,\s*+{_KEYWORD}|\)\s*+(?:,\s*+[^\s(]{{1,256}}+\(|\]\s*+(?:<\|tool_call_end\|>|\Z))))"
        rf"|(?P<next_string>, \w{{1,256}}+={quote})"
    )
    for quote in "'\""
}
_HARMONY_SEPARATOR = re.compile(r"<\|end\|>|<\|start\|>assistant")
_HARMONY_HEADER = re.compile(
    r"\s*+<\|channel\|>(?:(?P<analysis>analysis)|commentary|final(?: ?<\|constrain\|> ?\w+| json)?)\s*+<\|message\|>"
)
# The recipient (`to=`) comes before or after the channel, but always in the header of a message.
_HARMONY_CALL_START = re.compile(
    r"(?:\A|<\|start\|>|(?<=<\|end\|>))\s*+(?:assistant\s*+)?(?:<\|(?:channel|constrain)\|>[^<]{0,32}?){0,3}to="
)
_PYTHONIC_ATTEMPT = re.compile(r"\A\s*+\[?(?P<name>[^\s(]{1,256})\(.*\)\]?\s*+\Z", re.DOTALL)


def _read_json_arguments(scanner: Scanner) -> dict[str, Any]:
    value = scanner.read_json()
    if not isinstance(value, dict):
        raise ValueError("the arguments must be a JSON object")
    return value


def _convert_json_call(value: Any, arguments_key: str = "arguments") -> RawToolCall:
    """Convert `value`, a decoded JSON object with `name`, `arguments_key` and optionally `id`."""
    if not (
        isinstance(value, dict) and isinstance(value.get("name"), str) and isinstance(value.get(arguments_key), dict)
    ):
        raise ValueError(f'expected {{"name": "...", "{arguments_key}": {{...}}}}')
    return RawToolCall(value["name"], value[arguments_key], value.get("id"))


def _read_json_calls(scanner: Scanner, arguments_key: str = "arguments") -> list[RawToolCall]:
    return [_convert_json_call(scanner.read_json(), arguments_key)._replace(id=None)]


def _read_untyped_call(scanner: Scanner, name: str, tags: TagSyntax) -> list[RawToolCall]:
    arguments = {tag["key"]: UntypedArgument(value) for tag, value in tags.read_arguments(scanner, name)}
    return [RawToolCall(name, arguments)]


def _read_xml_calls(scanner: Scanner) -> list[RawToolCall]:
    name = scanner.expect(r"<function=([^>\n]+)>", "<function=NAME>...</function>")[1]
    # Only one newline on each side of a value is dropped, since indentation is part of the value.
    arguments = {
        tag["key"]: UntypedArgument(value.removeprefix("\n").removesuffix("\n"))
        for tag, value in _XML_TAGS.read_arguments(scanner, name)
    }
    return [RawToolCall(name, arguments)]


def _read_glm_calls(scanner: Scanner) -> list[RawToolCall]:
    return _read_untyped_call(scanner, scanner.read_tool_name(), _GLM_TAGS)


def _read_minicpm_calls(scanner: Scanner) -> list[RawToolCall]:
    name = scanner.expect(r'name="([^"]+)">', '<function name="NAME">')[1]
    return _read_untyped_call(scanner, name, _MINICPM_TAGS)


def _read_dsml_calls(scanner: Scanner) -> list[RawToolCall]:
    name = scanner.expect(r'name="([^"]+)">', "a named invoke block")[1]
    arguments = {
        tag["key"]: value if tag["is_string"] == "true" else msgspec.json.decode(value)
        for tag, value in _DSML_TAGS.read_arguments(scanner, name)
    }
    return [RawToolCall(name, arguments)]


def _read_deepseek_calls(scanner: Scanner) -> list[RawToolCall]:
    is_fenced = scanner.accept(r"function<｜tool▁sep｜>(?!\s*+\{)")
    name = scanner.read_tool_name()
    scanner.expect("```json" if is_fenced else "<｜tool▁sep｜>", "a tool's name and its arguments")
    arguments = _read_json_arguments(scanner)
    if is_fenced:
        scanner.expect("```", "``` after the arguments")
    return [RawToolCall(name, arguments)]


def _read_harmony_calls(scanner: Scanner) -> list[RawToolCall]:
    scanner.accept(r"functions\.")
    name = scanner.read_tool_name()
    scanner.expect(r"(?s:(?!<\|(?:end|start)\|>).)*?<\|message\|>", "a recipient and a message")
    arguments = _read_json_arguments(scanner)
    scanner.accept(r"<\|call\|>")
    return [RawToolCall(name, arguments)]


def _split_harmony_messages(text: str) -> tuple[list[str], list[str]]:
    """Return the analysis messages of `text`, and its other messages. An invalid header stays in its message."""
    reasoning: list[str] = []
    content: list[str] = []
    for message in _HARMONY_SEPARATOR.split(text):
        header = _HARMONY_HEADER.match(message)
        if header and header["analysis"]:
            reasoning.append(message[header.end() :].strip("\n"))
        elif message.strip():
            content.append(message[header.end() :] if header else message)
    return reasoning, content


def _read_mistral_calls(scanner: Scanner) -> list[RawToolCall]:
    if scanner.accept(r"(?=\[)"):
        calls = scanner.read_json()
        if not calls:
            raise ValueError("expected a list of calls")
        return [_convert_json_call(call) for call in calls]
    name = scanner.read_tool_name()
    call_id = scanner.expect(r"(?:\[CALL_ID\](\w+))?\[ARGS\]", "NAME[ARGS]{...}")[1]
    return [RawToolCall(name, _read_json_arguments(scanner), call_id)]


def _read_gemma_calls(scanner: Scanner) -> list[RawToolCall]:
    scanner.expect("call:", "call:NAME{...}")
    name = scanner.read_tool_name()
    scanner.expect(r"(?=\{)", "call:NAME{...}")
    return [RawToolCall(name, scanner.read_literal())]


def _read_pythonic_call(scanner: Scanner, escapes_strings: bool = True) -> RawToolCall:
    """Read `NAME(KEY=VALUE, ...)`. Without `escapes_strings`, a backslash or a quote in a string argument is text."""

    def read_argument() -> tuple[str, Any]:
        key = scanner.expect(_KEYWORD, "KEY=VALUE")[0].removesuffix("=").rstrip()
        quote = None if escapes_strings else scanner.accept("['\"]")
        if not quote:
            return key, scanner.read_literal()
        _, end = scanner.read_until(_UNESCAPED_STRING_ENDS[quote[0]], "a closing quote")
        while end["next_string"]:
            if end["next_string"][2:-2] in scanner.parameter_names.get(name, ()):
                raise ValueError(f"expected a closing quote after the argument {key!r}")
            # The quote may be the one that closes this string.
            scanner.seek(end.end() - 1)
            _, end = scanner.read_until(_UNESCAPED_STRING_ENDS[quote[0]], "a closing quote")
        return key, scanner.text[quote.end() : end.start()]

    name = scanner.read_tool_name()
    scanner.expect(r"\(", "NAME(KEY=VALUE, ...)")
    return RawToolCall(name, dict(scanner.read_items(read_argument, ")")))


def _read_lfm_calls(scanner: Scanner, escapes_strings: bool) -> list[RawToolCall]:
    scanner.expect(r"\[(?!\s*+\])", "[NAME(KEY=VALUE, ...)]")
    return scanner.read_items(partial(_read_pythonic_call, scanner, escapes_strings), "]")


def _read_olmo_calls(scanner: Scanner) -> list[RawToolCall]:
    calls = [_read_pythonic_call(scanner)]
    while not scanner.accept(r"(?=<|\Z)"):
        calls.append(_read_pythonic_call(scanner))
    return calls


_TOOL_CALL_TAG = re.compile("<tool_call>")
_LFM_CALL_START = re.compile(r"<\|tool_call_start\|>")

TOOL_CALL_FORMATS = {
    call_format.name: call_format
    for call_format in (
        ToolCallFormat("json", _TOOL_CALL_TAG, _read_json_calls, "</tool_call>"),
        ToolCallFormat("xml", _TOOL_CALL_TAG, _read_xml_calls, "</tool_call>"),
        ToolCallFormat("glm", _TOOL_CALL_TAG, _read_glm_calls, "</tool_call>", stop_tokens=("<|observation|>",)),
        ToolCallFormat(
            "llama3",
            re.compile(r'<\|python_tag\|>|(?:\A\s*+|\n\n)(?=\{\s*+"(?:name|type)"\s*+:[^{]*"parameters")'),
            partial(_read_json_calls, arguments_key="parameters"),
            allows_parallel_calls=False,
            stop_tokens=("<|eom_id|>", "<|eot_id|>"),
            equivalent_stop_tokens=("<|eom_id|>",),
        ),
        ToolCallFormat(
            "deepseek",
            re.compile("<｜tool▁call▁begin｜>"),
            _read_deepseek_calls,
            "<｜tool▁call▁end｜>",
            attempt_pattern=re.compile(r"<｜tool▁sep｜>|<｜tool▁calls▁begin｜>\s*+\S"),
            markup_pattern=re.compile("<｜tool▁calls▁(?:begin|end)｜>"),
        ),
        ToolCallFormat(
            "deepseek-dsml",
            re.compile("<｜DSML｜ ?invoke "),
            _read_dsml_calls,
            attempt_pattern=re.compile("｜DSML｜ ?(?:invoke|parameter)"),
            markup_pattern=re.compile(r"</?｜DSML｜ ?\w*calls>"),
        ),
        ToolCallFormat(
            "gpt-oss",
            _HARMONY_CALL_START,
            _read_harmony_calls,
            "<|end|>",
            attempt_pattern=re.compile(r"<\|message\|>\s*+\{"),
            split_messages=_split_harmony_messages,
            reasoning_markers=("<|channel|>analysis<|message|>", "<|end|>"),
            stop_tokens=("<|call|>", "<|return|>"),
            history_closing_tokens=("<|end|>",),
        ),
        ToolCallFormat(
            "mistral", re.compile(r"\[TOOL_CALLS\]"), _read_mistral_calls, reasoning_markers=("[THINK]", "[/THINK]")
        ),
        ToolCallFormat(
            "gemma4",
            re.compile(r"<\|tool_call>"),
            _read_gemma_calls,
            "<tool_call|>",
            reasoning_markers=("<|channel>thought", "<channel|>"),
            stop_tokens=("<|tool_response>",),
        ),
        ToolCallFormat(
            "lfm2",
            _LFM_CALL_START,
            partial(_read_lfm_calls, escapes_strings=True),
            "<|tool_call_end|>",
            attempt_pattern=_PYTHONIC_ATTEMPT,
        ),
        ToolCallFormat(
            "lfm2-unescaped",
            _LFM_CALL_START,
            partial(_read_lfm_calls, escapes_strings=False),
            "<|tool_call_end|>",
            attempt_pattern=_PYTHONIC_ATTEMPT,
        ),
        ToolCallFormat(
            "olmo3",
            re.compile("<function_calls>"),
            _read_olmo_calls,
            "</function_calls>",
            attempt_pattern=_PYTHONIC_ATTEMPT,
        ),
        ToolCallFormat(
            "minicpm",
            re.compile(r"<function (?=name)"),
            _read_minicpm_calls,
            attempt_pattern=re.compile(r"</param>\s*+</function>"),
        ),
    )
}

"""Parses a completion into reasoning, content and tool calls.

The result is used to run tools and to store messages. It never changes the sampled tokens of a trajectory.
"""

import contextlib
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from rollout_client.types import Message

from .scanner import Scanner
from .schemas import get_alternatives, get_parameter_schemas
from .template import ToolSchema, make_assistant_message
from .tool_call_formats import RawToolCall, ToolCallFormat, UntypedArgument

MALFORMED_CALL_NAME = "malformed_call"
"""The tool name under which `messages` store a call that could not be parsed."""

_MAX_TOOL_NAME_CHARS = 256
_MAX_ARGUMENT_DEPTH = 64
_MAX_MALFORMED_CALLS = 16
"""The last of this many malformed calls includes the rest of the turn. Each may cost one pass over the turn."""
_MISTRAL_CALL_ID = re.compile("[A-Za-z0-9]{9}")
_NAME = r"(?P<name>[\w.:/-]{1,256}+)"
_CALL_HEADERS = [
    re.compile(rf'(?:<function=|(?:<function|invoke) name="|to=functions\.){_NAME}'),
    re.compile(rf"\bcall:{_NAME}\{{"),
    re.compile(rf"(?<![\w.:/-]){_NAME}(?:\[ARGS\]|\[CALL_ID\]|\s*+<arg_key>)"),
]
"""The text around a tool's name in the formats that are not plain JSON."""
_JSON_NAME = re.compile(r'"(?:name|function|tool|tool_name)"\s*+:\s*+"(?P<name>[^"]{1,256})"')
_JSON_ARGUMENTS = re.compile(r'"(?:arguments|parameters|args|params|input)"\s*+:')


@dataclass(slots=True)
class ParsedToolCall:
    """One tool call of a completion."""

    name: str
    arguments: dict[str, Any]
    id: str = ""
    error: str | None = None
    """The parse error of a malformed call. `arguments["text"]` then holds the unparsed text."""


@dataclass(slots=True)
class ParsedCompletion:
    """One assistant turn, split into content, reasoning and tool calls."""

    content: str
    reasoning: str | None = None
    calls: list[ParsedToolCall] = field(default_factory=list)
    sampled_text: str = field(default="", compare=False)
    """The unparsed text of the whole turn, without its stop token."""

    def to_message(self) -> Message:
        """Return this completion as an assistant message in the OpenAI format."""
        message = make_assistant_message(self.content, self.reasoning)
        if self.calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": msgspec.json.encode(call.arguments).decode()},
                }
                for call in self.calls
            ]
        return message


def split_reasoning(text: str, markers: tuple[str, str], starts_in_reasoning: bool) -> tuple[str | None, str]:
    """Split `text` into its reasoning (None if it has none) and its content.

    Only a block at the start of the turn is reasoning. Any other marker stays in the content.

    Args:
        text: The text of an assistant turn.
        markers: The start marker and the end marker of a reasoning block.
        starts_in_reasoning: Whether the prompt already ended with the start marker.
    """
    start_marker, end_marker = markers
    if text.lstrip().startswith(start_marker):
        text = text.lstrip().removeprefix(start_marker)
    elif not starts_in_reasoning:
        return None, text
    reasoning, _, content = text.partition(end_marker)
    return reasoning.strip("\n"), content.lstrip("\n")


def parse_completion(
    text: str, prompt_tail: str, call_format: ToolCallFormat, tools: list[ToolSchema]
) -> ParsedCompletion:
    """Parse the text of one assistant turn.

    Args:
        text: The sampled text, without its stop token.
        prompt_tail: The end of the prompt, which may have started a reasoning block.
        call_format: The model's format of reasoning and tool calls.
        tools: The available tools. If there are none, no text is parsed as a tool call.
    """
    reasoning_parts = []
    if not call_format.split_messages:
        starts_in_reasoning = prompt_tail.rstrip().endswith(call_format.reasoning_markers[0])
        reasoning, text = split_reasoning(text, call_format.reasoning_markers, starts_in_reasoning)
        reasoning_parts = [] if reasoning is None else [reasoning]
    tool_names = {tool["function"]["name"] for tool in tools}
    content_parts = []
    calls = []
    for part in scan_tool_calls(text, call_format, tools) if tools else [text]:
        if isinstance(part, ParsedToolCall):
            calls.append(part)
            continue
        reasoning_messages, messages = call_format.split_messages(part) if call_format.split_messages else ([], [part])
        reasoning_parts += reasoning_messages
        for message in messages:
            if tools and _is_call_attempt(message, call_format, tool_names):
                calls.append(make_malformed_call(message, ValueError("it does not follow the tool call format")))
            else:
                content_parts.append(message)
    if len(calls) > 1 and not call_format.allows_parallel_calls:
        calls = [make_malformed_call(text, ValueError("expected one tool call per turn"))]
        content_parts = []
    content = ("\n\n" if call_format.split_messages else "").join(content_parts)
    if call_format.markup_pattern and calls:
        content = call_format.markup_pattern.sub("", content)
    reasoning = "\n\n".join(reasoning_parts) if reasoning_parts else None
    return ParsedCompletion(content.strip() if calls else content, reasoning, calls)


def scan_tool_calls(text: str, call_format: ToolCallFormat, tools: list[ToolSchema]) -> Iterator[str | ParsedToolCall]:
    """Yield the tool calls in `text` and the text around them, in order and in linear time."""
    functions = [tool["function"] for tool in tools]
    scanner = Scanner(text, {function["name"]: get_parameter_schemas(function) for function in functions})
    # A call ends at its end marker, at the next call or at the end of the turn.
    end_marker = re.escape(call_format.end_marker) if call_format.end_marker else "(?!)"
    boundary = re.compile(rf"{end_marker}|(?={call_format.start_pattern.pattern})|\Z")
    malformed_count = 0
    while start := call_format.start_pattern.search(text, scanner.position):
        yield text[scanner.position : start.start()]
        scanner.seek(start.end())
        try:
            raw_calls = call_format.read_calls(scanner)
            if call_format.end_marker:
                scanner.expect(boundary, call_format.end_marker)
            yield from [validate_tool_call(raw_call, tools) for raw_call in raw_calls]
        except (ValueError, RecursionError) as error:
            malformed_count += 1
            # A start pattern may match the empty string, so the search starts after it.
            end = boundary.search(text, max(start.end(), start.start() + 1))
            if end is None or malformed_count == _MAX_MALFORMED_CALLS:
                yield make_malformed_call(text[start.end() :], error)
                return
            yield make_malformed_call(text[start.end() : end.start()], error)
            scanner.seek(end.end())
    yield text[scanner.position :]


def _is_call_attempt(content: str, call_format: ToolCallFormat, tool_names: Collection[str]) -> bool:
    """Return whether `content`, which has no valid start marker, is evidently a tool call and not an answer."""
    stripped = content.strip()
    if call_format.markup_pattern and not call_format.markup_pattern.sub("", stripped).strip():
        return False
    end_marker = call_format.end_marker
    if end_marker and stripped != end_marker and stripped.endswith(end_marker):
        return True
    patterns = [*_CALL_HEADERS, *filter(None, [call_format.attempt_pattern])]
    # JSON in the middle of a sentence is a quotation.
    is_json_at_edge = stripped.startswith(("{", "[", "<", "```")) or stripped.endswith(("}", "]", ">", "```"))
    if is_json_at_edge and _JSON_ARGUMENTS.search(content):
        patterns.append(_JSON_NAME)
    return any(
        "name" not in pattern.groupindex or match["name"] in tool_names
        for pattern in patterns
        for match in pattern.finditer(content)
    )


def make_malformed_call(text: str, error: Exception) -> ParsedToolCall:
    """Return a call that records the unparsable `text` and the first line of `error`."""
    return ParsedToolCall(MALFORMED_CALL_NAME, {"text": text}, error=str(error).partition("\n")[0])


def check_arguments(arguments: dict[str, Any]) -> None:
    """Raise ValueError if `arguments` are nested too deeply, or contain a value that JSON in UTF-8 cannot store."""
    containers: list[Any] = [arguments]
    for _ in range(_MAX_ARGUMENT_DEPTH):
        values = (value for item in containers for value in (item.values() if isinstance(item, dict) else item))
        containers = [value for value in values if isinstance(value, dict | list)]
        if not containers:
            json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()
            return
    raise ValueError(f"the arguments are nested more than {_MAX_ARGUMENT_DEPTH} levels deep")


def validate_tool_call(raw_call: RawToolCall, tools: list[ToolSchema]) -> ParsedToolCall:
    """Validate `raw_call`, and convert its untyped arguments according to the tool's schema in `tools`."""
    if not (isinstance(raw_call.name, str) and 0 < len(raw_call.name) <= _MAX_TOOL_NAME_CHARS):
        raise ValueError("expected a tool's name")
    arguments = raw_call.arguments
    if any(isinstance(value, UntypedArgument) for value in arguments.values()):
        function: Any = next((tool["function"] for tool in tools if tool["function"]["name"] == raw_call.name), {})
        schemas = get_parameter_schemas(function)
        root = function.get("parameters") or {}
        arguments = {
            name: _convert_argument(str(value), schemas.get(name, root.get("additionalProperties")), root)
            for name, value in arguments.items()
        }
    check_arguments(arguments)
    # Mistral models sample their own call ids, and their templates accept only this form.
    call_id = raw_call.id if isinstance(raw_call.id, str) and _MISTRAL_CALL_ID.fullmatch(raw_call.id) else ""
    return ParsedToolCall(raw_call.name, arguments, call_id)


def _convert_argument(text: str, schema: Any, root: dict[str, Any]) -> Any:
    """Convert `text` to a type that `schema` allows, or else return it, so that validation reports it to the model.

    `root` is the schema against which references are resolved.
    """
    alternatives = get_alternatives(schema, root)
    if any(text in alternative.get("enum", ()) for alternative in alternatives):
        return text
    types = {alternative.get("type") for alternative in alternatives}
    allows_any_string = any(item.get("type") == "string" and "enum" not in item for item in alternatives)
    if types == {"string"}:
        return text
    if allows_any_string and text in ("null", "None"):
        return None if "null" in types else text
    if allows_any_string and {"[": "array", "{": "object"}.get(text[:1], "") not in types:
        return text
    with contextlib.suppress(ValueError):
        return msgspec.json.decode(text)
    # Some templates render values as Python literals.
    with contextlib.suppress(ValueError):
        scanner = Scanner(text, {})
        value = scanner.read_literal()
        scanner.expect(r"\Z", "the end of the value")
        return value
    return text

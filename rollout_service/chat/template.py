"""Renders a chat template, and detects its capabilities by rendering probe messages, never by the model's name."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import product
from typing import Any

from rollout_client.types import Message

from ..errors import EpisodeError, SetupError, format_exception
from .jinja import compile_template
from .schemas import adapt_function_schema

ToolSchema = dict[str, Any]

_MAX_CACHED_TOOLS = 1024
_TOOL_CALL_INSTRUCTIONS = (
    '\n\nTo use a tool, reply with <tool_call>{"name": "<tool name>", "arguments": {<its arguments>}}</tool_call>'
)


@dataclass(frozen=True)
class TemplateContext:
    """The inputs of a chat template besides the messages. The caller has already masked them."""

    tools: list[ToolSchema] = field(default_factory=list)
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    now: datetime = datetime(2025, 1, 1, tzinfo=UTC)
    """The time that the template's `strftime_now` formats."""


@dataclass(frozen=True)
class TemplateCapabilities:
    """The message format that a chat template requires, and the parts of a conversation that it renders."""

    needs_content_parts: bool = False
    """`content` must be a list of parts instead of a string."""
    renders_system_message: bool = True
    renders_system_with_tool_results: bool = True
    """The system message is also rendered when the last message is a tool result."""
    renders_second_system_message: bool = True
    """A system message that directly follows the first one is rendered."""
    renders_later_system: bool = True
    """A system message after a message of another role is rendered."""
    renders_user_after_tool_results: bool = True
    renders_tool_schemas: bool = True
    renders_whole_schemas: bool = True
    """Every keyword of a tool's schema is rendered, including `$defs` and `anyOf`."""
    renders_tool_calls: bool = True
    needs_string_arguments: bool = False
    """The arguments of a tool call must be a JSON string instead of a dict."""
    needs_null_content_with_calls: bool = False
    """A message with tool calls must have `content=None`."""
    renders_tool_results: bool = True
    supports_parallel_tool_calls: bool = True
    renders_reasoning: bool = True
    """The reasoning of the last assistant message is rendered."""
    renders_earlier_reasoning: bool = True
    """The reasoning of assistant messages before the last user message is rendered too."""


def make_probe_tool(name: str = "probe") -> ToolSchema:
    """Return the schema of a dummy tool called `name`, with the one parameter `text`."""
    properties = {"text": {"type": "string", "description": "Any text."}}
    parameters = {"type": "object", "properties": properties, "required": ["text"]}
    return {"type": "function", "function": {"name": name, "description": "Repeats text.", "parameters": parameters}}


def make_user_message(content: str) -> Message:
    """Return a user message."""
    return {"role": "user", "content": content}


def make_assistant_message(content: str, reasoning: str | None = None) -> Message:
    """Return an assistant message. It has `reasoning_content` only if `reasoning` is not empty."""
    message = {"role": "assistant", "content": content}
    if reasoning:
        message["reasoning_content"] = reasoning
    return message


def make_tool_call_message(results: list[Message], argument: str) -> Message:
    """Return a dummy assistant message with one tool call for each of `results`, each with `text=argument`."""
    calls = [
        {
            "id": result["tool_call_id"],
            "type": "function",
            "function": {"name": result["name"], "arguments": {"text": argument}},
        }
        for result in results
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def make_tool_result(content: str, call_index: int = 0, name: str = "probe") -> Message:
    """Return a dummy result of the tool `name`, with a call id derived from `call_index`."""
    return {"role": "tool", "tool_call_id": f"probe{call_index:04}", "name": name, "content": content}


class ChatTemplate:
    """A compiled chat template. Whatever the template would drop is written into the message content instead.

    Args:
        source: The Jinja source of the template.
        special_tokens: Template variables such as `bos_token` and `eos_token`.
    """

    def __init__(self, source: str, special_tokens: Mapping[str, Any]) -> None:
        self.source = source
        self._special_tokens = special_tokens
        try:
            self._compiled = compile_template(source)
        except Exception as error:
            raise SetupError(f"the chat template does not compile: {format_exception(error)}") from None
        self.capabilities = self._detect_capabilities()
        self._adapt_tool_json = functools.lru_cache(_MAX_CACHED_TOOLS)(self._adapt_tool)

    def adapt_tools(self, tools: list[ToolSchema]) -> list[ToolSchema]:
        """Return `tools`, rewritten where the template would reject a parameter or omit a part of its type."""
        if self.capabilities.renders_whole_schemas:
            return tools
        return [self._adapt_tool_json(_dump_json(tool)) for tool in tools]

    def _adapt_tool(self, tool_json: str) -> ToolSchema:
        tool: ToolSchema = json.loads(tool_json)
        render = functools.partial(self._render_function, self.capabilities)
        return tool | {"function": adapt_function_schema(tool["function"], render)}

    def _render_function(self, capabilities: TemplateCapabilities, function: dict[str, Any]) -> str:
        """Render a prompt with the tool `function`. Return an empty string if the template raises."""
        context = TemplateContext([{"type": "function", "function": function}])
        try:
            return self._render([make_user_message("Question")], context, capabilities, True)
        except Exception:
            return ""

    def render(self, messages: list[Message], context: TemplateContext, add_generation_prompt: bool = True) -> str:
        """Render `messages`, whose tool call arguments are dicts. Raise EpisodeError if the template raises."""
        try:
            return self._render(messages, context, self.capabilities, add_generation_prompt)
        except Exception as error:
            raise EpisodeError(
                "template", f"the chat template rejected the messages: {format_exception(error)}"
            ) from None

    def _render(
        self,
        messages: list[Message],
        context: TemplateContext,
        capabilities: TemplateCapabilities,
        add_generation_prompt: bool,
    ) -> str:
        variables = {
            "documents": None,
            **self._special_tokens,
            **context.template_kwargs,
            "messages": _adapt_messages(messages, context.tools, capabilities),
            # Llama's template renders its tool instructions even for an empty list.
            "tools": context.tools or None,
            "add_generation_prompt": add_generation_prompt,
            "strftime_now": context.now.strftime,
        }
        return self._compiled.render(variables)

    def _render_probe(
        self,
        capabilities: TemplateCapabilities,
        messages: list[Message],
        with_tools: bool = False,
        add_generation_prompt: bool = True,
    ) -> str:
        """Render `messages` assuming `capabilities`. Return an empty string if the template raises."""
        context = TemplateContext([make_probe_tool("MARK")] if with_tools else [])
        try:
            return self._render(messages, context, capabilities, add_generation_prompt)
        except Exception:
            return ""

    def _detect_capabilities(self) -> TemplateCapabilities:
        """Detect each capability by whether a marker in the probe messages occurs in the rendered text."""
        render = self._render_probe
        system = {"role": "system", "content": "MARK"}
        question = make_user_message("Question")
        answer = make_assistant_message("Answer", "REASON")
        results = [make_tool_result("RESULT"), make_tool_result("SECOND", 1)]
        single_call = [question, make_tool_call_message(results[:1], "VALUE"), results[0]]
        parallel_calls = [question, make_tool_call_message(results, "VALUE"), *results]

        # Each step renders with the capabilities that the earlier steps detected.
        detected = self._detect_content_format()
        detected = replace(detected, renders_system_message="MARK" in render(detected, [system, question]))
        detected = replace(detected, renders_tool_schemas="MARK" in render(detected, [question], with_tools=True))
        detected = self._detect_tool_call_format(detected, single_call)
        later = {"role": "system", "content": "LATER"}
        later_texts = [
            render(detected, [*start, question, answer, later, *end])
            for start, end in product(([], [system]), ([], [question]))
        ]
        second_text = render(detected, [system, later, question])
        parameters = {
            "type": "object",
            "properties": {"text": {"description": "Any text.", "anyOf": [{"const": "UNION"}, {"$ref": "#/$defs/A"}]}},
            "required": [],
            "$defs": {"A": {"const": "DEFINITION"}},
        }
        schema_text = self._render_function(detected, make_probe_tool()["function"] | {"parameters": parameters})
        return replace(
            detected,
            renders_second_system_message="MARK" in second_text and "LATER" in second_text,
            renders_later_system=all("LATER" in text for text in later_texts) and "MARK" in later_texts[-1],
            renders_user_after_tool_results="LATER" in render(detected, [*single_call, make_user_message("LATER")]),
            renders_whole_schemas="UNION" in schema_text and "DEFINITION" in schema_text,
            renders_tool_results="RESULT" in render(detected, single_call, with_tools=True),
            renders_system_with_tool_results="MARK" in render(detected, [system, *single_call]),
            supports_parallel_tool_calls="SECOND" in render(detected, parallel_calls, with_tools=True),
            renders_reasoning="REASON" in render(detected, [question, answer], add_generation_prompt=False),
            renders_earlier_reasoning="REASON" in render(detected, [question, answer, question]),
        )

    def _detect_content_format(self) -> TemplateCapabilities:
        """Return default capabilities with `needs_content_parts` set so that content renders as text, not a repr."""
        for needs_content_parts in (False, True):
            candidate = TemplateCapabilities(needs_content_parts=needs_content_parts)
            text = self._render_probe(candidate, [make_user_message("MARK")])
            if "MARK" in text and "'MARK'" not in text:
                return candidate
        raise SetupError("the chat template does not render user messages; pass another template with --chat-template")

    def _detect_tool_call_format(
        self, capabilities: TemplateCapabilities, messages: list[Message]
    ) -> TemplateCapabilities:
        """Return `capabilities` with a message format in which the tool call in `messages` renders, if there is one."""
        for string_arguments, null_content in product((False, True), repeat=2):
            candidate = replace(
                capabilities, needs_string_arguments=string_arguments, needs_null_content_with_calls=null_content
            )
            text = self._render_probe(candidate, messages, with_tools=True)
            if "VALUE" in text and "{'text': 'VALUE'}" not in text:
                return candidate
        return replace(capabilities, renders_tool_calls=False)


def _adapt_messages(
    messages: list[Message], tools: list[ToolSchema], capabilities: TemplateCapabilities
) -> list[Message]:
    """Return copies of `messages` in the format that a template with `capabilities` renders without loss."""
    adapted = [part for message in messages for part in _adapt_tool_calls(dict(message), capabilities)]
    system_count = next((index for index, message in enumerate(adapted) if message["role"] != "system"), len(adapted))
    if not capabilities.renders_later_system:
        adapted[system_count:] = _convert_system_messages(adapted[system_count:], capabilities)
    if system_count > 1 and not capabilities.renders_second_system_message:
        adapted[:system_count] = [functools.reduce(_append_content, adapted[:system_count])]
    if tools and not capabilities.renders_tool_schemas:
        _add_tools_to_system_message(adapted, tools, with_instructions=not capabilities.renders_tool_calls)
    # Two Mistral templates render the system message only if the last message is a user message.
    renders_system = capabilities.renders_system_message and (
        capabilities.renders_system_with_tool_results or adapted[-1]["role"] != "tool"
    )
    if not renders_system and adapted[0]["role"] == "system":
        _merge_system_into_user_message(adapted)
    for message in adapted:
        if "reasoning_content" in message:
            message["thinking"] = message["reasoning_content"]
        if capabilities.needs_content_parts and message["content"] is not None:
            message["content"] = [{"type": "text", "text": message["content"]}]
    return adapted


def _convert_system_messages(messages: list[Message], capabilities: TemplateCapabilities) -> list[Message]:
    """Return `messages` with each system message as user text.

    The text is merged with adjacent user messages, since some templates require alternating roles. It is appended to
    a preceding tool result if the template renders no user message there.
    """
    mergeable_roles = ("user",) if capabilities.renders_user_after_tool_results else ("user", "tool")
    converted: list[Message] = []
    follows_system = False
    for message in messages:
        is_system = message["role"] == "system"
        is_merged = is_system or (follows_system and message["role"] == "user")
        if is_merged and converted and converted[-1]["role"] in mergeable_roles:
            converted[-1] = _append_content(converted[-1], message)
        else:
            converted.append(message | {"role": "user"} if is_system else message)
        follows_system = is_system
    return converted


def _append_content(message: Message, next_message: Message) -> Message:
    return message | {"content": f"{message['content']}\n\n{next_message['content']}"}


def _add_tools_to_system_message(messages: list[Message], tools: list[ToolSchema], with_instructions: bool) -> None:
    listing = "You have these tools:\n" + "\n".join(_dump_json(tool["function"]) for tool in tools)
    if with_instructions:
        listing += _TOOL_CALL_INSTRUCTIONS
    if not messages or messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": ""})
    messages[0]["content"] = f"{messages[0]['content']}\n\n{listing}".removeprefix("\n\n")


def _merge_system_into_user_message(messages: list[Message]) -> None:
    if len(messages) > 1 and messages[1]["role"] == "user":
        messages[:2] = [make_user_message(f"{messages[0]['content']}\n\n{messages[1]['content']}")]
    else:
        messages[0]["role"] = "user"


def _adapt_tool_calls(message: Message, capabilities: TemplateCapabilities) -> list[Message]:
    """Return `message` as one or two messages whose tool calls the template renders. May modify `message`."""
    calls = message.get("tool_calls")
    if not calls:
        return [message]
    if not capabilities.renders_tool_calls:
        del message["tool_calls"]
        call_texts = [f"<tool_call>{_dump_json(call['function'])}</tool_call>" for call in calls]
        return [message | {"content": "\n".join(filter(None, [message["content"], *call_texts]))}]
    if capabilities.needs_string_arguments:
        message["tool_calls"] = [
            call | {"function": call["function"] | {"arguments": _dump_json(call["function"]["arguments"])}}
            for call in calls
        ]
    if capabilities.needs_null_content_with_calls:
        text_messages = [make_assistant_message(message["content"])] if message["content"] else []
        return [*text_messages, message | {"content": None}]
    return [message]


def _dump_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)

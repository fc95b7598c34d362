"""Renders and encodes the prompts and bridges of one group, and parses its completions."""

from collections.abc import Hashable
from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from rollout_client.messages import decode_arguments
from rollout_client.types import Message, TokenIdArray

from .model import ChatModel
from .parsing import ParsedCompletion, parse_completion, split_reasoning
from .template import TemplateContext, ToolSchema

_MAX_CACHED_BRIDGES = 256
_MAX_CACHED_TOOL_LISTS = 16
_TAIL_CHARS = 200


class EncodedPrompt(NamedTuple):
    """A prompt or a bridge, which ends where generation starts."""

    ids: TokenIdArray
    tail: str
    """The last characters of the text. They tell the parser whether the completion starts inside a reasoning block."""


class PromptRenderer:
    """Converts messages to token ids and back, with the template inputs that the episodes of a group share.

    Args:
        model: The tokenizer and chat template.
        tools: The schemas of the available tools.
        template_kwargs: The task's `chat_template_kwargs`.
        now: The time that the template sees. It is fixed for the group.
    """

    def __init__(
        self, model: ChatModel, tools: list[ToolSchema], template_kwargs: dict[str, Any], now: datetime
    ) -> None:
        self.model = model
        self.tools = tools
        self._template_kwargs = template_kwargs
        self._mask = model.tokenizer.mask
        self._context = TemplateContext(model.template.adapt_tools(self._mask(tools)), self._mask(template_kwargs), now)
        self._first_prompt_cache: tuple[list[Message], EncodedPrompt] | None = None
        self._bridge_fragments: dict[Hashable, list[str]] = {}
        self._renderers_by_tools: dict[bytes, PromptRenderer] = {}

    def with_tools(self, tools: list[ToolSchema]) -> "PromptRenderer":
        """Return a renderer for other `tools`, such as those of an agent's request. The group's episodes share it."""
        if tools is self.tools:
            return self
        key = msgspec.json.encode(tools)
        renderer = self._renderers_by_tools.get(key)
        if renderer is None:
            renderer = PromptRenderer(self.model, tools, self._template_kwargs, self._context.now)
            if len(self._renderers_by_tools) < _MAX_CACHED_TOOL_LISTS:
                self._renderers_by_tools[key] = renderer
        return renderer

    def render_first_prompt(self, messages: list[Message]) -> EncodedPrompt:
        """Render the first prompt of an episode. Episodes that start with the same `messages` share one encoding."""
        cached = self._first_prompt_cache
        if cached is None or cached[0] != messages:
            cached = (list(messages), self.render_prompt(messages))
            self._first_prompt_cache = cached
        return cached[1]

    def render_prompt(self, messages: list[Message]) -> EncodedPrompt:
        """Render and encode the whole conversation `messages`, followed by the generation prompt."""
        return self._encode(self.model.template.render(self._prepare_messages(messages), self._context))

    def render_bridge(
        self,
        system_messages: list[Message],
        has_earlier_results: bool,
        new_messages: list[Message],
        last_sampled_id: int,
    ) -> EncodedPrompt:
        """Render and encode the bridge after a turn whose last token is `last_sampled_id`.

        The bridge starts with the token that closes the turn, unless the model has sampled it or an equivalent one.
        The other parameters are those of `BridgeBuilder.render`, but unmasked.
        """
        ids, tail = self._encode(self._render_bridge_text(system_messages, has_earlier_results, new_messages))
        if self.model.is_turn_closed(last_sampled_id, int(ids[0])):
            ids = ids[1:]
        return EncodedPrompt(ids, tail)

    def parse_completion(
        self, ids: list[int], prompt_tail: str, ended_on_stop_token: bool, allow_tool_calls: bool
    ) -> ParsedCompletion:
        """Decode and parse one sampled turn.

        Args:
            ids: The sampled token ids.
            prompt_tail: The `tail` of the prompt or bridge before the turn.
            ended_on_stop_token: Whether the last of `ids` is a stop token.
            allow_tool_calls: If False, text in the tool call format stays content.
        """
        model = self.model
        tools = self.tools if allow_tool_calls else []
        # A token in the task's own `stop_token_ids` may be an ordinary word, which belongs to the content.
        drop_last_token = ended_on_stop_token and (
            ids[-1] in model.stop_ids or ids[-1] in model.tokenizer.control_token_ids.values()
        )
        text = model.tokenizer.decode(ids[:-1] if drop_last_token else ids)
        if model.response_template_parser:
            stop_token = model.tokenizer.decode(ids[-1:]) if drop_last_token else ""
            completion = model.response_template_parser.parse(text, stop_token, prompt_tail, tools)
        else:
            completion = parse_completion(text, prompt_tail, model.completion_format, tools)
        return ParsedCompletion(completion.content, completion.reasoning, completion.calls, sampled_text=text)

    def _render_bridge_text(
        self, system_messages: list[Message], has_earlier_results: bool, new_messages: list[Message]
    ) -> str:
        """Return the masked text of a bridge, from cached fragments where the template allows it."""
        builder = self.model.bridge_builder
        new_messages = self._mask(new_messages)
        key = builder.get_fragments_key(has_earlier_results, new_messages)
        if key is None or builder.content_transform is None:
            return builder.render(self._mask(system_messages), has_earlier_results, new_messages, self._context)
        key = (key, *(message["content"] for message in system_messages))
        fragments = self._bridge_fragments.get(key)
        if fragments is None:
            fragments = builder.render_fragments(
                self._mask(system_messages), has_earlier_results, new_messages, self._context
            )
            if len(self._bridge_fragments) < _MAX_CACHED_BRIDGES:
                self._bridge_fragments[key] = fragments
        return fragments[0] + "".join(
            builder.content_transform(message["content"]) + fragment
            for message, fragment in zip(new_messages, fragments[1:], strict=True)
        )

    def _encode(self, text: str) -> EncodedPrompt:
        return EncodedPrompt(self.model.tokenizer.encode_rendered(text), text[-_TAIL_CHARS:])

    def _prepare_messages(self, messages: list[Message]) -> list[Message]:
        """Return masked copies of `messages`, with linked tool results and with tool call arguments as dicts."""
        prepared = link_tool_results(messages)
        for message in prepared:
            if message["role"] == "assistant":
                self._extract_inline_reasoning(message)
                for call in message.get("tool_calls", ()):
                    call["function"] = {"name": call["function"]["name"], "arguments": decode_arguments(call)}
        return [self._mask(message) for message in prepared]

    def _extract_inline_reasoning(self, message: Message) -> None:
        """Move a complete reasoning block at the start of `content` to `reasoning_content`, if that is rendered."""
        markers = self.model.completion_format.reasoning_markers
        if self.model.template.capabilities.renders_reasoning and "reasoning_content" not in message:
            reasoning, content = split_reasoning(message["content"], markers, starts_in_reasoning=False)
            if reasoning is not None and markers[1] in message["content"]:
                message |= {"reasoning_content": reasoning, "content": content}


def link_tool_results(messages: list[Message]) -> list[Message]:
    """Return copies of `messages` in which each tool call has an id, and each result has its call's id and name."""
    copies = [dict(message) for message in messages]
    pending_call_names: dict[str, str] = {}
    for message_index, message in enumerate(copies):
        if message["role"] == "assistant":
            calls = [
                {
                    "id": call.get("id", f"{message_index:05}{call_index:04}"),
                    "type": "function",
                    "function": call["function"],
                }
                for call_index, call in enumerate(message.pop("tool_calls", []))
            ]
            pending_call_names = {call["id"]: call["function"]["name"] for call in calls}
            if calls:
                message["tool_calls"] = calls
        elif message["role"] == "tool":
            call_id = message.setdefault("tool_call_id", next(iter(pending_call_names), f"{message_index:09}"))
            message.setdefault("name", pending_call_names.pop(call_id, "tool"))
    return copies

"""Derives bridges from the chat template. A bridge is the text between one sampled turn and the next.

The template renders a short dummy conversation whose last assistant turn contains a sentinel. The bridge is the text
after the sentinel, starting at the token that closes the turn. So the cost does not grow with the history, and sampled
text is never rendered again.
"""

import json
import re
import secrets
from collections.abc import Callable, Hashable, Iterable

from rollout_client.types import Message

from ..errors import EpisodeError
from .template import (
    ChatTemplate,
    TemplateContext,
    make_assistant_message,
    make_probe_tool,
    make_tool_call_message,
    make_tool_result,
    make_user_message,
)

_SENTINEL = f"s{secrets.token_hex(8)}x"
_CONTENT_PLACEHOLDER = f"c{secrets.token_hex(8)}x"
_CONTENT_TRANSFORMS: list[Callable[[str], str]] = [
    str,
    str.strip,
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
]
"""The known ways in which templates render the content of a tool result: unchanged, stripped or JSON-escaped."""
_PROBE_CONTENTS = [
    " a ",
    "\nb\n\n",
    '{"a": [1]}',
    "[1, 2]",
    "7",
    'it\'s \\ "é" <b> & 你\t',
    "null",
    "a\r\nb",
    "long " * 3000,
]
_STRING_LITERAL = re.compile(r"'([^'\n]{1,40})'|\"([^\"\n]{1,40})\"")


class BridgeBuilder:
    """Renders bridges for one chat template. All inputs and outputs are masked text (see `Tokenizer.mask`).

    Args:
        template: The chat template.
        closing_tokens: The strings of the tokens that can close an assistant turn.
    """

    def __init__(self, template: ChatTemplate, closing_tokens: Iterable[str]) -> None:
        self._template = template
        longest_first = sorted(closing_tokens, key=len, reverse=True)
        self.closing_token_pattern = re.compile("|".join(map(re.escape, longest_first)))
        self.content_transform: Callable[[str], str] | None = None
        """The transform that the template applies to the content of every tool result, or None if it has no single one.

        With a transform, a bridge can be built from cached fragments without running the template.
        """
        self._renders_call_ids = True
        if template.capabilities.renders_tool_results:
            self._detect_content_transform()

    def render(
        self,
        system_messages: list[Message],
        has_earlier_results: bool,
        new_messages: list[Message],
        context: TemplateContext,
    ) -> str:
        """Render the bridge from the end of an assistant turn, through `new_messages`, to the next generation prompt.

        Args:
            system_messages: The system messages of the conversation, which some templates repeat.
            has_earlier_results: Whether the conversation already has a tool result. Some templates render the first
                result differently.
            new_messages: The messages that follow the assistant turn.
            context: The other inputs of the template.
        """
        history = [*system_messages, make_user_message("Question")]
        results = [message for message in new_messages if message["role"] == "tool"]
        if has_earlier_results:
            earlier_result = make_tool_result("Result", 9999, results[0]["name"] if results else "probe")
            history += [make_tool_call_message([earlier_result], "Value"), earlier_result]
        # Three DeepSeek templates close a turn only if it has a second tool call.
        for calls in (results, results * 2):
            turn = make_tool_call_message(calls, _SENTINEL) if calls else make_assistant_message(_SENTINEL)
            _, sentinel, suffix = self._template.render([*history, turn, *new_messages], context).rpartition(_SENTINEL)
            closing_token = self.closing_token_pattern.search(suffix)
            if sentinel and closing_token:
                bridge = suffix[closing_token.start() :]
                if all(_is_content_rendered(message["content"], bridge) for message in new_messages):
                    return bridge
        raise EpisodeError(
            "template", "the chat template renders no stop token between an assistant turn and the messages after it"
        )

    def render_fragments(
        self,
        system_messages: list[Message],
        has_earlier_results: bool,
        new_messages: list[Message],
        context: TemplateContext,
    ) -> list[str]:
        """Render the fixed text before, between and after the contents of `new_messages`. See `render`."""
        placeholders = [message | {"content": _CONTENT_PLACEHOLDER} for message in new_messages]
        return self.render(system_messages, has_earlier_results, placeholders, context).split(_CONTENT_PLACEHOLDER)

    def get_fragments_key(self, has_earlier_results: bool, new_messages: list[Message]) -> Hashable | None:
        """Return a cache key for `render_fragments`, or None if the bridge cannot be built from fragments.

        The key is valid for one list of system messages and one context.
        """
        if self.content_transform is None:
            return None
        if not all(message["role"] == "tool" and message["content"].strip() for message in new_messages):
            return None
        calls = ((message["name"], self._renders_call_ids and message["tool_call_id"]) for message in new_messages)
        return has_earlier_results, *calls

    def _detect_content_transform(self) -> None:
        """Find the transform with which fragments reproduce the template's own bridge for every probe."""
        context = TemplateContext([make_probe_tool()])
        # A template that treats some results specially compares them with its own string literals.
        literals = {single or double for single, double in _STRING_LITERAL.findall(self._template.source)}
        probes = [
            probe
            for probe in [*_PROBE_CONTENTS, *sorted(literals)]
            if probe.strip() and not self.closing_token_pattern.search(probe)
        ]
        try:
            fragments = self.render_fragments([], False, [make_tool_result("")], context)
            bridges = [self.render([], False, [make_tool_result(probe)], context) for probe in probes]
        except EpisodeError:
            return
        self._renders_call_ids = make_tool_result("")["tool_call_id"] in "".join(fragments)
        for transform in _CONTENT_TRANSFORMS:
            if len(fragments) == 2 and bridges == [transform(probe).join(fragments) for probe in probes]:
                self.content_transform = transform
                return


def _is_content_rendered(content: str, bridge: str) -> bool:
    """Return whether `bridge` contains the first word of `content`, which no template strips or escapes."""
    first_word = re.search(r"(?<![\w/<|])[A-Za-z0-9]+", content)
    return first_word is None or first_word[0] in bridge

"""Everything about a model except its weights: tokenizer, chat template, stop tokens and tool call format."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import tokenizers

from rollout_client.types import Message

from ..errors import EpisodeError, SetupError, format_exception
from .bridge import BridgeBuilder
from .loader import load_pretrained_tokenizer
from .parsing import ParsedToolCall, scan_tool_calls
from .response_template import ResponseTemplateParser
from .template import (
    ChatTemplate,
    TemplateContext,
    make_assistant_message,
    make_probe_tool,
    make_tool_call_message,
    make_tool_result,
    make_user_message,
)
from .tokenizer import Tokenizer
from .tool_call_formats import TOOL_CALL_FORMATS, ToolCallFormat

_PROBE_ARGUMENT = r"VALUE\n"
"""The backslash shows whether a template escapes strings."""


class ChatModel:
    """A model's tokenizer and chat template, with the stop tokens, bridges and parser that follow from them.

    Args:
        tokenizer: The model's unmodified tokenizer.
        template_source: The Jinja source of the chat template.
        special_tokens: Template variables such as `bos_token` and `eos_token`.
        stop_ids: The EOS ids that the model's config files declare.
        family: A key of `TOOL_CALL_FORMATS`. By default, the format is detected from the template.
        response_template: The tokenizer's `response_template`. It parses formats without a built-in parser.
        tokenizer_json: `tokenizer.to_str()`, if the caller already has it.
    """

    def __init__(
        self,
        tokenizer: tokenizers.Tokenizer,
        template_source: str,
        special_tokens: Mapping[str, Any],
        stop_ids: Iterable[int],
        family: str | None = None,
        response_template: Mapping[str, Any] | None = None,
        tokenizer_json: str | None = None,
    ) -> None:
        if family is not None and family not in TOOL_CALL_FORMATS:
            raise SetupError(f"family: {family!r} is not one of {', '.join(TOOL_CALL_FORMATS)}")
        self.template = ChatTemplate(template_source, special_tokens)
        declared_stop_tokens = {token for token in map(tokenizer.id_to_token, stop_ids) if token}
        self.tool_call_format = (
            TOOL_CALL_FORMATS[family] if family else self._detect_tool_call_format(declared_stop_tokens)
        )
        """The model's tool call format, or None if the template renders tool calls in an unknown format."""
        self.completion_format = self.tool_call_format or TOOL_CALL_FORMATS["json"]
        """The format in which completions are parsed."""
        self.response_template_parser = (
            self._select_response_template_parser(response_template, declared_stop_tokens)
            if response_template and not family
            else None
        )
        self.tokenizer = Tokenizer(tokenizer, template_source, self.completion_format.reasoning_markers, tokenizer_json)
        self.fingerprint = hashlib.sha256(f"{self.tokenizer.digest}{template_source}".encode()).hexdigest()[:16]

        control_ids = self.tokenizer.control_token_ids
        stop_tokens = control_ids.keys() & {*declared_stop_tokens, *self.completion_format.stop_tokens}
        closing_tokens = stop_tokens | (control_ids.keys() & self.completion_format.history_closing_tokens)
        history_closing_token = self._find_closing_token([make_user_message("Next")], closing_tokens)
        if history_closing_token is None:
            raise SetupError(
                "the chat template does not end an assistant turn with a control token of this tokenizer; "
                "pass a --chat-template that was written for the model"
            )
        if history_closing_token not in closing_tokens:  # A base model's config declares only the end of a document.
            stop_tokens.add(history_closing_token)
        self.stop_ids = frozenset({*stop_ids, *(control_ids[token] for token in stop_tokens)})
        self.bridge_builder = BridgeBuilder(self.template, stop_tokens | closing_tokens)

        final_closing_token = self._find_closing_token([], closing_tokens) or history_closing_token
        self.end_of_turn_id = control_ids[final_closing_token]
        """The id of the token with which the template closes the last assistant turn."""
        equivalent_tokens = {history_closing_token, final_closing_token, *self.completion_format.equivalent_stop_tokens}
        self._equivalent_closing_ids = {control_ids[token] for token in equivalent_tokens if token in control_ids}

    @classmethod
    def load(cls, name: str, chat_template: str | None = None, family: str | None = None) -> Self:
        """Load a model without its weights. Raise SetupError on failure.

        Args:
            name: A local directory or a Hugging Face Hub id.
            chat_template: The path of a template file, or the name of one of the model's templates.
            family: A key of `TOOL_CALL_FORMATS`. By default, the format is detected from the template.
        """
        pretrained = load_pretrained_tokenizer(name)
        return cls(
            pretrained.build_backend(),
            _select_template(pretrained.chat_template, chat_template),
            pretrained.special_tokens,
            pretrained.stop_ids,
            family,
            response_template=None if chat_template else pretrained.response_template,
            tokenizer_json=pretrained.backend_json,
        )

    def is_turn_closed(self, last_sampled_id: int, closing_id: int) -> bool:
        """Return whether `last_sampled_id` can replace `closing_id`, with which the template closes the turn."""
        if last_sampled_id == closing_id:
            return True
        return last_sampled_id in self._equivalent_closing_ids and closing_id in self._equivalent_closing_ids

    def get_tool_support_error(self) -> str | None:
        """Return the reason why this model cannot use tools, or None if it can."""
        if not self.template.capabilities.renders_tool_results:
            return "the chat template drops or rejects tool results; pass another template with --chat-template FILE"
        if self.tool_call_format is None and self.response_template_parser is None:
            return (
                f"the chat template renders tool calls in an unknown format (known: {', '.join(TOOL_CALL_FORMATS)}); "
                "add a response_template to the tokenizer, or serve with --family or --chat-template"
            )
        return None

    def _detect_tool_call_format(self, stop_tokens: set[str]) -> ToolCallFormat | None:
        """Return the first format that correctly parses a tool call rendered by the template, or None."""
        if not self.template.capabilities.renders_tool_calls:
            return TOOL_CALL_FORMATS["json"]
        for candidate in TOOL_CALL_FORMATS.values():
            turn_text = self._render_probe_call({*stop_tokens, *candidate.stop_tokens})
            parts = scan_tool_calls(turn_text, candidate, [make_probe_tool()])
            calls = [(part.name, part.arguments) for part in parts if isinstance(part, ParsedToolCall)]
            if calls == [("probe", {"text": _PROBE_ARGUMENT})]:
                return candidate
        return None

    def _render_probe_call(self, stop_tokens: set[str]) -> str:
        """Return the template's text from the end of a question to the first of `stop_tokens` after a tool call."""
        results = [make_tool_result("RESULT")]
        messages = [make_user_message("QUESTION"), make_tool_call_message(results, _PROBE_ARGUMENT), *results]
        text = self.template.render(messages, TemplateContext([make_probe_tool()]))
        before_argument, _, after_argument = text.rpartition("QUESTION")[2].partition("VALUE")
        turn_end_pattern = "|".join(map(re.escape, ["RESULT", *stop_tokens]))
        return before_argument + "VALUE" + re.split(turn_end_pattern, after_argument)[0]

    def _select_response_template_parser(
        self, response_template: Mapping[str, Any], stop_tokens: set[str]
    ) -> ResponseTemplateParser | None:
        """Return a parser for `response_template`, or None if it describes the detected built-in format.

        A built-in parser is preferred because a response template cannot tell a marker from the same text in a value.
        """
        parser = ResponseTemplateParser(response_template)
        if self.tool_call_format is None or not self.template.capabilities.renders_tool_calls:
            return parser
        turn_text = self._render_probe_call({*stop_tokens, *self.tool_call_format.stop_tokens})
        start = self.tool_call_format.start_pattern.search(turn_text)
        calls = parser.parse(turn_text[start.start() if start else 0 :], "", "", [make_probe_tool()]).calls
        return None if [call.name for call in calls] == ["probe"] else parser

    def _find_closing_token(self, next_messages: list[Message], candidates: set[str]) -> str | None:
        """Return the token that closes an assistant turn followed by `next_messages`.

        That is the first of `candidates` after the turn's content, or else the first control token there.
        """
        messages = [make_user_message("Question"), make_assistant_message("ANSWER"), *next_messages]
        try:
            text = self.template.render(messages, TemplateContext(), add_generation_prompt=bool(next_messages))
        except EpisodeError as error:
            raise SetupError(f"{error}; pass another template with --chat-template") from None
        separator = text.partition("ANSWER")[2].partition("Next")[0]
        matches = [token for token in candidates if token in separator]
        if matches:
            return min(matches, key=separator.index)
        return self.tokenizer.find_first_control_token(separator)


def _select_template(model_template: str | dict[str, str] | None, requested: str | None) -> str:
    """Return the template source. `requested` is a key of `model_template`, a file path, or None for the default."""
    if isinstance(model_template, dict) and requested in model_template:
        return model_template[requested]
    if requested is not None:
        try:
            return Path(requested).read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise SetupError(f"--chat-template: {format_exception(error)}") from None
    if isinstance(model_template, dict):
        names = ", ".join(model_template)
        raise SetupError(f"the model has several chat templates ({names}); select one with --chat-template")
    if not model_template:
        raise SetupError("the model has no chat template; pass one with --chat-template FILE")
    return model_template

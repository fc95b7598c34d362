"""Parses completions with the `response_template` of a tokenizer, through transformers."""

import copy
from collections.abc import Mapping
from typing import Any

from .parsing import ParsedCompletion, ParsedToolCall, make_malformed_call, validate_tool_call
from .template import ToolSchema
from .tool_call_formats import RawToolCall, UntypedArgument

_PARSE_ERRORS = (ValueError, KeyError, TypeError, AttributeError, RecursionError)


class ResponseTemplateParser:
    """Parses completions with `response_template`, which a model provides in its tokenizer config."""

    def __init__(self, response_template: Mapping[str, Any]) -> None:
        # Imported here, since few models have a response template and transformers is slow to import.
        from transformers.utils.chat_parsing.response_parser import ResponseParser
        from transformers.utils.chat_parsing.response_templates import load_response_template

        class CallIsolatingParser(ResponseParser):
            """Records a call that does not parse as a malformed call, and continues after it."""

            def _close_current(self, events: list[dict[str, Any]]) -> None:
                try:
                    super()._close_current(events)
                except _PARSE_ERRORS as error:
                    if self._current != "tool_calls":
                        raise
                    self._output.setdefault("tool_calls", []).append(make_malformed_call(self._body, error))
                    self._reset_to_implicit()

        specification = copy.deepcopy(dict(response_template))
        call_field = specification.get("fields", {}).get("tool_calls", {})
        options = call_field.get("content_args", {})
        self._has_untyped_arguments = call_field.get("content") == "xml-inline" and "value_parser_by" not in options
        if self._has_untyped_arguments:
            # Each value keeps its indentation, and the tool's schema decides its type.
            options["value_parser"] = {"name": "text", "args": {"strip": False}}
            options["tag_pattern"] = options["tag_pattern"].replace(r"\s*(?P<value>.*?)\s*", r"\n?(?P<value>.*?)\n?")
        self._parser_class = CallIsolatingParser
        self._template = load_response_template(specification)

    def parse(self, text: str, stop_token: str, prompt_tail: str, tools: list[ToolSchema]) -> ParsedCompletion:
        """Parse `text`, which ended with `stop_token` (empty if none). See `parse_completion`."""
        try:
            typed_tools = None if self._has_untyped_arguments else list(tools)
            parser = self._parser_class(self._template, prefix=prompt_tail, tools=typed_tools)  # type: ignore[arg-type]
            parser.feed(text + stop_token)
            parsed, _ = parser.finalize()
        except _PARSE_ERRORS as error:
            return ParsedCompletion("", calls=[make_malformed_call(text, error)]) if tools else ParsedCompletion(text)
        calls = [self._convert_call(call, text, tools) for call in parsed.get("tool_calls", [])]
        if calls and not tools:
            return ParsedCompletion(text)
        reasoning = parsed.get("reasoning_content") or parsed.get("thinking")
        return ParsedCompletion(parsed.get("content", ""), reasoning, calls)

    def _convert_call(self, call: Any, text: str, tools: list[ToolSchema]) -> ParsedToolCall:
        """Validate `call`, one of the calls that transformers found in `text`."""
        if isinstance(call, ParsedToolCall):
            return call
        try:
            arguments = dict(call["function"]["arguments"])
            if self._has_untyped_arguments:
                arguments = {name: UntypedArgument(value) for name, value in arguments.items()}
            return validate_tool_call(RawToolCall(call["function"]["name"], arguments), tools)
        except _PARSE_ERRORS as error:
            return make_malformed_call(text, error)

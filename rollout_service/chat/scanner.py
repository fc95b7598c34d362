"""Reads the values of tool calls from a completion: JSON, Python-like literals and text between tags.

Each method takes time linear in the text that it consumes, or, if it raises, linear in the remaining text. The message
of each ValueError is returned to the model as part of the tool result.
"""

import json
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import msgspec

GEMMA_QUOTE = '<|"|>'

_JSON_DECODER = json.JSONDecoder()
_WHITESPACE = re.compile(r"\s*+")
_TOOL_NAME = re.compile(r"[\w.:/-]{1,256}")
_SCALAR = re.compile(r"[\w.+-]+")
_CONSTANTS = {"None": None, "True": True, "False": False}
_QUOTED_STRING = re.compile(r"""("{3}|'{3}|"|')((?:(?!\1)[^\\]|\\.)*+)\1""", re.DOTALL)
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|U0010[0-9a-fA-F]{4}|.)", re.DOTALL)
_ESCAPED_CHARACTERS = dict(zip("nrtbf\\'\"/", "\n\r\t\b\f\\'\"/", strict=True))
# A key without quotes may contain a colon, so it ends only at a colon that precedes a value.
_BARE_KEY = re.compile(
    r"""([^{}<\n]{1,256}?):(?=\s*+(?:[<{\["']|(?:-?\d[\d.eE+-]*+|true|false|null|True|False|None)\s*+[,}]))"""
)
_GEMMA_STRING_END = re.compile(r'<\|"\|>(?=\s*+[,:}\]])|(?P<next_string>(?<=[:,])<\|"\|>)')


class Scanner:
    """A cursor over the text of one turn.

    Args:
        text: The text.
        parameter_names: The parameter names of each declared tool, by tool name.
    """

    def __init__(self, text: str, parameter_names: Mapping[str, Collection[str]]) -> None:
        self.text = text
        self.parameter_names = parameter_names
        self.position = 0

    def seek(self, position: int) -> None:
        """Move the cursor to the index `position`."""
        self.position = position

    def accept(self, pattern: str | re.Pattern[str]) -> re.Match[str] | None:
        """Consume whitespace and a match of `pattern`. Without a match, consume nothing and return None."""
        match = re.compile(pattern).match(self.text, self._find_non_whitespace())
        if match:
            self.position = match.end()
        return match

    def expect(self, pattern: str | re.Pattern[str], expected: str) -> re.Match[str]:
        """Consume whitespace and a match of `pattern`, or raise ValueError with the description `expected`."""
        match = self.accept(pattern)
        if not match:
            raise ValueError(f"expected {expected}")
        return match

    def read_until(self, pattern: re.Pattern[str], expected: str) -> tuple[str, re.Match[str]]:
        """Consume the next match of `pattern`. Return the text before it, and the match."""
        match = pattern.search(self.text, self.position)
        if not match:
            raise ValueError(f"expected {expected}")
        text = self.text[self.position : match.start()]
        self.position = match.end()
        return text, match

    def read_tool_name(self) -> str:
        """Read the longest of the declared names and the identifier at the cursor."""
        start = self._find_non_whitespace()
        names = [name for name in self.parameter_names if self.text.startswith(name, start)]
        identifier = _TOOL_NAME.match(self.text, start)
        if identifier:
            names.append(identifier[0])
        if not names:
            raise ValueError("expected a tool's name")
        name = max(names, key=len)
        self.position = start + len(name)
        return name

    def read_json(self) -> Any:
        """Read one JSON value. A marker inside one of its strings is text."""
        start = self._find_non_whitespace()
        try:
            _, self.position = _JSON_DECODER.raw_decode(self.text, start)
        except json.JSONDecodeError as error:
            raise ValueError(f"invalid JSON: {error.msg} (character {error.pos - start})") from None
        # Unlike `json`, msgspec rejects NaN, infinite numbers and lone surrogates.
        return msgspec.json.decode(self.text[start : self.position])

    def read_items(self, read_item: Callable[[], Any], closing_bracket: str) -> list[Any]:
        """Read comma-separated items with `read_item`, up to and including `closing_bracket`."""
        closing_pattern = re.escape(closing_bracket)
        items = []
        while not self.accept(closing_pattern):
            items.append(read_item())
            self.expect(f",|(?={closing_pattern})", f"a comma or {closing_bracket}")
        return items

    def read_literal(self) -> Any:
        """Read a value in the syntax of JSON, of Python or of Gemma. Templates mix them within one call."""
        if self.accept(r"\{"):
            return dict(self.read_items(self._read_entry, "}"))
        if self.accept(r"\["):
            return self.read_items(self.read_literal, "]")
        if self.accept(r"\("):
            return self.read_items(self.read_literal, ")")
        string = self._read_string()
        if string is not None:
            return string
        scalar = self.expect(_SCALAR, "a value")[0]
        return _CONSTANTS[scalar] if scalar in _CONSTANTS else msgspec.json.decode(scalar)

    def _read_entry(self) -> tuple[str, Any]:
        key = self._read_string()
        if key is None:
            key = self.expect(_BARE_KEY, "KEY:VALUE")[1].rstrip()
        else:
            self.expect(":", "a colon after the key")
        return key, self.read_literal()

    def _read_string(self) -> str | None:
        """Read a string, or return None if none starts at the cursor."""
        if self.accept(re.escape(GEMMA_QUOTE)):
            text, end = self.read_until(_GEMMA_STRING_END, f"a closing {GEMMA_QUOTE}")
            if end["next_string"]:
                raise ValueError(f"expected a closing {GEMMA_QUOTE} before the next value")
            return text
        match = self.accept(_QUOTED_STRING)
        if not match:
            return None
        # The round trip through UTF-16 joins escaped surrogate pairs, and rejects lone surrogates.
        return _ESCAPE.sub(_decode_escape, match[2]).encode("utf-16", "surrogatepass").decode("utf-16")

    def _find_non_whitespace(self) -> int:
        match = _WHITESPACE.match(self.text, self.position)
        return match.end() if match else self.position


def _decode_escape(match: re.Match[str]) -> str:
    escape = match[1]
    return chr(int(escape[1:], 16)) if len(escape) > 1 else _ESCAPED_CHARACTERS.get(escape, match[0])


class TagSyntax:
    """A syntax that writes each argument between two tags, without escaping.

    Args:
        call_start: The pattern that starts a call.
        argument_start: The pattern that starts an argument. Its group `key` is the parameter name.
        argument_end: The pattern that ends an argument.
        call_end: The pattern that follows the last argument.
        description: The syntax of an argument, for error messages.
        supports_cdata: Whether a value may be wrapped in a CDATA section.
    """

    def __init__(
        self,
        call_start: str,
        argument_start: str,
        argument_end: str,
        call_end: str,
        description: str,
        supports_cdata: bool = False,
    ) -> None:
        self._argument_start = re.compile(argument_start)
        self._call_end = re.compile(call_end)
        self._tag = re.compile(f"(?P<call>{call_start})|(?P<end>{argument_end})|{argument_start}")
        self._after_argument = re.compile(rf"\s*+(?:{argument_start}|{call_end})")
        self._cdata_end = re.compile(rf"\]\]>\s*+{argument_end}") if supports_cdata else None
        self._description = description

    def read_arguments(self, scanner: Scanner, tool_name: str) -> list[tuple[re.Match[str], str]]:
        """Read the rest of a call of `tool_name`. Return the start tag and the text of each argument."""
        parameter_names = scanner.parameter_names.get(tool_name, ())
        arguments = []
        while not scanner.accept(self._call_end):
            start_tag = scanner.expect(self._argument_start, f"{self._description}, or the end of the call")
            if self._cdata_end and scanner.accept(r"<!\[CDATA\["):
                value, _ = scanner.read_until(self._cdata_end, "]]>")
            else:
                value = self._read_value(scanner, start_tag["key"], parameter_names)
            arguments.append((start_tag, value))
        return arguments

    def _read_value(self, scanner: Scanner, key: str, parameter_names: Collection[str]) -> str:
        """Read the value of `key`, up to an end tag that precedes another argument or the end of the call.

        A start tag in the value that could start another argument needs an end tag of its own. So a value may quote a
        whole call, but a value without an end tag never absorbs the next argument.
        """
        text = scanner.text
        open_tag_count = 0
        contains_call = False
        for tag in self._tag.finditer(text, scanner.position):
            if tag["call"]:
                contains_call = True
            elif not tag["end"]:
                is_other_parameter = tag["key"] != key and tag["key"] in parameter_names
                open_tag_count += contains_call or is_other_parameter or text[tag.start() - 1] == "\n"
            elif open_tag_count:
                open_tag_count -= 1
            elif self._after_argument.match(text, tag.end()):
                value = text[scanner.position : tag.start()]
                scanner.seek(tag.end())
                return value
        raise ValueError(f"the argument {key!r} is not closed; expected {self._description}")

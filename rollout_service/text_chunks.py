"""Split text into chunks of bounded length at natural boundaries."""

import re
from collections.abc import Iterator, Sequence


def compile_boundaries(*patterns: str) -> list[re.Pattern[str]]:
    """Compile `patterns` for `split_into_chunks`. Each result matches up to the last occurrence of its pattern."""
    return [re.compile(rf".*(?:{pattern})", re.DOTALL) for pattern in patterns]


# The end of a paragraph, a line, a sentence and a word, in order of preference.
_DEFAULT_BOUNDARIES = compile_boundaries(r"\n\s*\n", r"\n", r"[.!?]\s|[。！？；]", r"[\s，、]")


def split_into_chunks(
    text: str, max_chars: int, boundaries: Sequence[re.Pattern[str]] = _DEFAULT_BOUNDARIES
) -> Iterator[str]:
    """Yield chunks of at most `max_chars` characters whose concatenation is `text`.

    A chunk ends at the first kind of `boundaries` that occurs in its second half, or at `max_chars` if none does.
    """
    start = 0
    while len(text) - start > max_chars:
        matches = (boundary.match(text, start + max_chars // 2, start + max_chars) for boundary in boundaries)
        end = next((match.end() for match in matches if match), start + max_chars)
        yield text[start:end]
        start = end
    if text:
        yield text[start:]

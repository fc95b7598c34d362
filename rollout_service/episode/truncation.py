"""Truncates the middle of a text to a token limit. The cost depends on the limit, not on the length of the text."""

from collections.abc import Sequence
from typing import Protocol

_ESTIMATED_CHARS_PER_TOKEN = 8


class TokenCounter(Protocol):
    """A tokenizer, or an estimate of one."""

    def count_tokens(self, text: str) -> int: ...


def count_tokens_up_to(tokenizer: TokenCounter, text: str, limit: int) -> int:
    """Return the token count of `text`, or any number above `limit` if the count exceeds `limit`."""
    prefix_chars = _ESTIMATED_CHARS_PER_TOKEN * (limit + 16)
    while True:
        token_count = tokenizer.count_tokens(text[:prefix_chars])
        # A prefix that ends inside a word can have a few more tokens than it has with the whole word.
        if token_count > limit + 8 or prefix_chars >= len(text):
            return token_count
        prefix_chars *= 4


def truncate_middle(tokenizer: TokenCounter, text: str, limit: int) -> tuple[str, int]:
    """Replace the middle of `text` with a marker, so that it has at most `limit` tokens.

    Return the result and the number of characters removed. If the marker exceeds `limit`, only it remains.
    """
    if len(text) * 4 <= limit or count_tokens_up_to(tokenizer, text, limit) <= limit:
        return text, 0
    retained_chars = min(len(text) - 1, _ESTIMATED_CHARS_PER_TOKEN * limit)
    while True:
        head_chars = (retained_chars + 1) // 2
        removed_chars = len(text) - retained_chars
        marker = f"\n[... {removed_chars} characters cut ...]\n"
        truncated = text[:head_chars] + marker + text[head_chars + removed_chars :]
        token_count = tokenizer.count_tokens(truncated)
        if token_count <= limit or not retained_chars:
            return (truncated, removed_chars) if len(truncated) < len(text) or retained_chars else (text, 0)
        retained_chars = max(0, min(retained_chars - 1, retained_chars * limit // token_count))


def compute_fair_limit(token_counts: Sequence[int], total_tokens: int) -> int:
    """Return the largest per-text limit under which `token_counts` sum to at most `total_tokens` (max-min fairness)."""
    remaining_tokens = total_tokens
    for index, token_count in enumerate(sorted(token_counts)):
        remaining_texts = len(token_counts) - index
        if token_count * remaining_texts > remaining_tokens:
            return max(0, remaining_tokens // remaining_texts)
        remaining_tokens -= token_count
    return max(token_counts, default=0)

"""Splits text into sentences and terms, including in scripts that have no spaces."""

import re

from ...text_chunks import split_into_chunks

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[。！？；\n])")
_CJK_RANGES = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[^\W_{_CJK_RANGES}]+")
_CJK_BIGRAM = re.compile(rf"(?=([{_CJK_RANGES}]{{2}}))")


def split_sentences(text: str, max_chars: int) -> list[str]:
    """Return the stripped, non-empty sentences of `text`. A sentence longer than `max_chars` is split further."""
    chunks = (chunk for sentence in _SENTENCE_END.split(text) for chunk in split_into_chunks(sentence, max_chars))
    return list(filter(None, map(str.strip, chunks)))


def split_head_and_tail(text: str, edge_chars: int) -> tuple[str, str, str]:
    """Split `text` into head, body and tail at sentence or line boundaries within `edge_chars` of its ends."""
    edge_chars = min(edge_chars, len(text) // 3)
    body_start = max((match.end() for match in _SENTENCE_END.finditer(text, 0, edge_chars)), default=0)
    tail_boundary = _SENTENCE_END.search(text, len(text) - edge_chars, len(text.rstrip()))
    body_end = tail_boundary.end() if tail_boundary else len(text) - edge_chars
    return text[:body_start], text[body_start:body_end], text[body_end:]


def extract_question(text: str, edge_chars: int) -> str:
    """Return the part of `text` that most likely states the question; all of it if it has at most `edge_chars`.

    For a longer text, this is the questions within `edge_chars` of either end, or the first sentence if there are none,
    followed by the last sentence.
    """
    if len(text) <= edge_chars:
        return text
    sentences = split_sentences(f"{text[:edge_chars]}\n{text[-edge_chars:]}", edge_chars)
    questions = [sentence for sentence in sentences if sentence[-1] in "?？"]
    return " ".join(dict.fromkeys((questions or sentences[:1]) + sentences[-1:]))


def extract_terms(text: str) -> set[str]:
    """Return the lowercase words of `text`, and its character bigrams where the script has no spaces."""
    words = set(_WORD.findall(text.lower()))
    return words if text.isascii() else words.union(_CJK_BIGRAM.findall(text))

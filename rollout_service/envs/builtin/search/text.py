"""Tokenization for retrieval and grading. Chinese and Japanese have no spaces, so each character counts as a word."""

import re
import string
import unicodedata
from collections import Counter
from itertools import pairwise

_CJK_RANGES = "\u3005\u3007\u3041-\u3096\u30a1-\u30fa\u30fc\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"
_TERM_PATTERN = re.compile(rf"([{_CJK_RANGES}]+)|([^\W_{_CJK_RANGES}]+)")
_WORD_PATTERN = re.compile(rf"[{_CJK_RANGES}]|[^\s{_CJK_RANGES}]+")
_ARTICLES = ("a", "an", "the")


def extract_index_terms(text: str) -> list[str]:
    """Return the BM25 terms of `text`: its words, and the unigrams and bigrams of its CJK characters."""
    terms = []
    for characters, word in _TERM_PATTERN.findall(_fold_case(text)):
        # Character bigrams approximate dictionary-based word segmentation.
        terms += [word] if word else [*characters, *map("".join, pairwise(characters))]
    return terms


def normalize_answer(text: str) -> list[str]:
    """Return the words of `text` without case, punctuation and articles, as in SQuAD.

    An answer that consists only of articles keeps them.
    """
    characters = (
        char
        for char in _fold_case(text)
        if char not in string.punctuation and not unicodedata.category(char).startswith("P")
    )
    words = _WORD_PATTERN.findall("".join(characters))
    return [word for word in words if word not in _ARTICLES] or words


def compute_f1(predicted: list[str], gold: list[str]) -> float:
    """Return the word-level F1 score of `predicted` against `gold`."""
    return 2 * (Counter(predicted) & Counter(gold)).total() / (len(predicted) + len(gold))


def _fold_case(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()

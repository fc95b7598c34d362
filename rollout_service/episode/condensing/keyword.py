"""Extractive summaries, which need no model."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from .text import extract_terms, split_sentences

_MIN_SUMMARY_CHARS = 80


def score_relevance(term_sets: Sequence[set[str]], query_terms: set[str]) -> list[float]:
    """Return, for each of `term_sets`, the summed inverse document frequency of the `query_terms` that it contains."""
    matches = [terms & query_terms for terms in term_sets]
    frequencies = Counter(term for terms in matches for term in terms)
    return [math.fsum(math.log((1 + len(term_sets)) / frequencies[term]) for term in terms) for terms in matches]


class KeywordCondenser:
    """Selects sentences up to `ratio` of a passage's length, ranked by relevance to the question, then by novelty."""

    def __init__(self, ratio: float) -> None:
        self._ratio = ratio

    async def summarise(self, passage: str, question: str) -> str | None:
        """Return the selected sentences of `passage` in their original order, or None if there are none."""
        remaining_chars = max(_MIN_SUMMARY_CHARS, int(len(passage) * self._ratio))
        sentences = split_sentences(passage, remaining_chars)
        term_sets = [extract_terms(sentence) for sentence in sentences]
        frequencies = Counter(term for terms in term_sets for term in terms)
        scores = score_relevance(term_sets, extract_terms(question))
        ranked_indices = sorted(
            range(len(sentences)), key=lambda index: (-scores[index], -_score_novelty(term_sets[index], frequencies))
        )
        selected_indices = []
        for index in ranked_indices:
            if len(sentences[index]) <= remaining_chars:
                selected_indices.append(index)
                remaining_chars -= len(sentences[index]) + 1
        return " ".join(sentences[index] for index in sorted(selected_indices)) or None


def _score_novelty(terms: Iterable[str], frequencies: Counter[str]) -> float:
    """Score a sentence by its numbers and by its `terms` that are rare in the passage. Both indicate a fact."""
    weights = [(1 if term.isalpha() else 4) / frequencies[term] for term in terms]
    return math.fsum(weights) / (1 + len(weights))

"""Question answering over the user's documents, with BM25."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from ....errors import SetupError
from ....task import format_validation_error
from ..extras import require_extras
from .documents import Passage, read_passages
from .text import compute_f1, extract_index_terms, normalize_answer

_MAX_QUERY_CHARS = 1000


class SearchOptions(BaseModel):
    """The `options` table of the `search` environment."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    documents: str | Path
    encoding: str = "utf-8"
    passages: PositiveInt = 3
    passage_chars: int = Field(800, ge=20)
    exact_match_weight: float = 1.0
    f1_weight: float = 1.0
    instructions: str = (
        "Use the search tool to find what you need. Then give a short answer between <answer> and </answer>."
    )


class PassageIndex:
    """An in-memory BM25 index of the passages in `options.documents`."""

    def __init__(self, options: SearchOptions) -> None:
        import bm25s  # type: ignore[import-untyped]

        logging.getLogger("bm25s").setLevel(logging.NOTSET)  # Importing bm25s enables its debug logging.
        path = Path(options.documents).expanduser()
        self._passages = read_passages(path, options.encoding, options.passage_chars)
        # Store term IDs, because a string for each word of the corpus would use several times the memory.
        vocabulary: dict[str, int] = {}
        term_ids = [
            [vocabulary.setdefault(term, len(vocabulary)) for term in extract_index_terms(f"{title} {text}")]
            for title, text in self._passages
        ]
        if not vocabulary:
            hint = "expected a directory of .txt or .md files, or a JSON Lines file"
            raise SetupError(f"documents: {path} has no text; {hint}")
        self._bm25 = bm25s.BM25()
        self._bm25.index((term_ids, vocabulary), show_progress=False)

    def retrieve(self, query: str, count: int) -> list[Passage]:
        """Return the top `count` passages that share a term with `query`. Ties keep the corpus order."""
        terms = extract_index_terms(query)
        if not terms:
            return []
        scores = self._bm25.get_scores(terms)
        rank = min(count, len(scores))
        indices = np.flatnonzero((scores > 0) & (scores >= np.partition(scores, -rank)[-rank]))
        ranked_indices = indices[np.argsort(-scores[indices], kind="stable")]
        return [self._passages[index] for index in ranked_indices[:count]]


class SearchEnvironment:
    """Question answering. The reward parts are the best exact match and the best F1 over the gold answers."""

    _index: PassageIndex
    _options: SearchOptions

    async def reset(self, answer: str | float | list[str | float], **_: object) -> None:
        answers = answer if isinstance(answer, list) else [answer]
        self._gold_answers = [
            normalize_answer(str(item)) if isinstance(item, str | int | float) else [] for item in answers
        ]
        self._gold_answers = [words for words in self._gold_answers if words]
        if not self._gold_answers:
            raise ValueError(f"answer must be text that contains a word, or a list of them, not {answer!r:.80}")
        self._final_message = ""

    async def search(self, query: str) -> str:
        """Find the passages that best match some keywords."""
        if len(query) > _MAX_QUERY_CHARS:
            raise ValueError(f"the query is longer than {_MAX_QUERY_CHARS} characters")
        matches = await asyncio.to_thread(self._index.retrieve, query, self._options.passages)
        entries = [f"[{rank}] {title}".rstrip() + f"\n{text}" for rank, (title, text) in enumerate(matches, 1)]
        return "\n\n".join(entries) or "No passage matches."

    async def respond(self, message: str) -> None:
        self._final_message = message

    async def get_reward(self) -> dict[str, float]:
        predicted = normalize_answer(self._final_message.rpartition("<answer>")[2].partition("</answer>")[0])
        return {
            "exact_match": self._options.exact_match_weight * (predicted in self._gold_answers),
            "f1": self._options.f1_weight * max(compute_f1(predicted, gold) for gold in self._gold_answers),
        }


@contextlib.asynccontextmanager
async def open_search(**raw_options: Any) -> AsyncIterator[type[SearchEnvironment]]:
    """Build the index that `raw_options` describes, and yield an environment class whose instances share it."""
    require_extras(search="bm25s")
    try:
        options = SearchOptions(**raw_options)
    except ValidationError as error:
        raise SetupError(format_validation_error(error, "options")) from None
    index = await asyncio.to_thread(PassageIndex, options)

    class ConfiguredSearchEnvironment(SearchEnvironment):
        _index = index
        _options = options
        preamble = [{"role": "system", "content": options.instructions}] if options.instructions else []

    yield ConfiguredSearchEnvironment

"""The numbered blocks of an episode, and the cache of summaries that its group shares."""

import asyncio
import re
from itertools import groupby
from typing import Any, Protocol

from rollout_client.types import Message

from ...chat import Tokenizer
from ...runtime.deadline import Deadline
from ...task import Condense
from ...text_chunks import split_into_chunks
from ..truncation import count_tokens_up_to
from .keyword import score_relevance
from .text import extract_question, extract_terms, split_head_and_tail

EXTRACT_TOOL_NAME = "extract_condensed"
EXTRACT_TOOL_SCHEMA = {
    "type": "function",
    "function": {
        "name": EXTRACT_TOOL_NAME,
        "description": "Return the original text of a condensed block.",
        "parameters": {
            "type": "object",
            "properties": {"block": {"type": "integer", "description": "The block's number."}},
            "required": ["block"],
        },
    },
}
_MAX_TEXT_CHARS = 2**23
_EDGE_CHARS = 800
_LABEL_TOKENS = 24
"""The tokens of a block's label plus those of the label for the hidden blocks that may follow it."""


class Condenser(Protocol):
    """A method of summarising passages."""

    async def summarise(self, passage: str, question: str) -> str | None:
        """Return a summary of `passage` for `question`, or None if no complete summary is available."""


class SummaryCache:
    """Summarises each passage once, even if several episodes of a group request it concurrently."""

    def __init__(self, condenser: Condenser) -> None:
        self._condenser = condenser
        self._tasks: dict[tuple[str, str], asyncio.Task[str | None]] = {}

    def request_summary(self, passage: str, question: str) -> asyncio.Task[str | None]:
        """Return the task that summarises `passage` for `question`. The first request starts it."""
        key = (passage, question)
        if key not in self._tasks:
            self._tasks[key] = asyncio.create_task(self._condenser.summarise(passage, question))
        return self._tasks[key]

    def close(self) -> None:
        """Cancel the unfinished summaries."""
        for task in self._tasks.values():
            if not task.cancel() and not task.cancelled():
                task.exception()  # Marks the exception as retrieved. The episodes have already reported it.


class CondensedBlockStore:
    """Splits an episode's long texts into numbered blocks, condenses them, and retains the originals.

    `max_result_tokens` limits a tool result, whether it is condensed text or an extracted original.
    """

    def __init__(
        self,
        options: Condense,
        summaries: SummaryCache,
        tokenizer: Tokenizer,
        deadline: Deadline,
        max_result_tokens: int,
    ) -> None:
        self._options = options
        self._summaries = summaries
        self._tokenizer = tokenizer
        self._deadline = deadline
        self.max_result_tokens = max_result_tokens
        self._question = ""
        self._blocks: list[str] = []
        """The original texts. Block numbers start at 1."""
        self._number_by_block: dict[str, int] = {}
        self._numbers_by_condensed_text: dict[str, list[int]] = {}

    def extract(self, arguments: dict[str, Any]) -> str:
        """Return the original text of `arguments["block"]`, or raise ValueError with a message for the model."""
        number = str(arguments.get("block"))
        if not (re.fullmatch("[0-9]{1,9}", number) and 1 <= int(number) <= len(self._blocks)):
            raise ValueError(
                f"block must be a number from 1 to {len(self._blocks)}" if self._blocks else "no block yet"
            )
        return self._blocks[int(number) - 1]

    async def condense_prompt(self, messages: list[Message], max_tokens: int) -> list[Message]:
        """Condense the long user and tool `messages`, which share `max_tokens` equally.

        System messages are unchanged. So are the head and tail of a user message, which usually contain the question.
        """
        threshold = min(self._options.min_tokens, max_tokens)
        long_flags = [
            message["role"] in ("user", "tool") and self._exceeds_tokens(message["content"], threshold)
            for message in messages
        ]
        tokens_per_message = max_tokens // max(1, sum(long_flags))
        edge_chars = min(_EDGE_CHARS, tokens_per_message // 4)
        last_user_text = next((message["content"] for message in reversed(messages) if message["role"] == "user"), "")
        self._question = extract_question(last_user_text, _EDGE_CHARS)
        condensed = []
        for message, is_long in zip(messages, long_flags, strict=True):
            if is_long:
                preserved_chars = edge_chars if message["role"] == "user" else 0
                head, body, tail = split_head_and_tail(message["content"], preserved_chars)
                body_tokens = max(_LABEL_TOKENS, tokens_per_message - self._tokenizer.count_tokens(head + tail))
                message = message | {"content": head + await self.condense(body, body_tokens) + tail}
            condensed.append(message)
        return condensed

    async def condense_result(self, text: str) -> str:
        """Condense the tool result `text` if it is oversized. The extracted original of a block is never condensed."""
        threshold = min(self._options.min_tokens, self.max_result_tokens)
        if text in self._number_by_block or not self._exceeds_tokens(text, threshold):
            return text
        return await self.condense(text, self.max_result_tokens)

    async def condense(self, text: str, max_tokens: int) -> str:
        """Summarise the most relevant blocks of `text` within `max_tokens`, and list the others by number."""
        if text in self._numbers_by_condensed_text or not self._exceeds_tokens(text, 2 * _LABEL_TOKENS):
            return text
        numbers = await self._add_blocks(text)
        ranked_numbers = await self._rank_blocks(numbers)
        tokens_per_summary = int(self._chunk_tokens * self._options.ratio) + _LABEL_TOKENS
        summary_tasks = {}
        for number in ranked_numbers[: max_tokens // tokens_per_summary + 1]:
            summary_tasks[number] = self._summaries.request_summary(self._blocks[number - 1], self._question)
            await asyncio.sleep(0)
        with self._deadline.suspend():  # Model summaries queue for an engine.
            await asyncio.wait(summary_tasks.values())

        visible_texts = {}
        remaining_tokens = max_tokens - _LABEL_TOKENS
        for number, task in summary_tasks.items():
            summary = task.result()
            candidates = [self._blocks[number - 1]]
            if summary:
                candidates.append(f"[condensed block {number}] {summary}\n")
            token_counts = [self._tokenizer.count_tokens(candidate) for candidate in candidates]
            token_count = min(token_counts)
            required_tokens = token_count + _LABEL_TOKENS // 2
            if required_tokens <= remaining_tokens:
                visible_texts[number] = candidates[token_counts.index(token_count)]
                remaining_tokens -= required_tokens
            await asyncio.sleep(0)
        return self._render_blocks(numbers, visible_texts, text)

    async def hide_blocks(self, text: str) -> str:
        """Replace `text`, which may already be condensed, with a list of its block numbers."""
        if text not in self._numbers_by_condensed_text and not self._exceeds_tokens(text, _LABEL_TOKENS):
            return text
        numbers = self._numbers_by_condensed_text.get(text) or await self._add_blocks(text)
        return self._render_blocks(numbers, {}, text)

    @property
    def _chunk_tokens(self) -> int:
        return min(self._options.chunk_tokens, self.max_result_tokens)

    def _exceeds_tokens(self, text: str, limit: int) -> bool:
        return len(text) * 4 > limit and count_tokens_up_to(self._tokenizer, text, limit) > limit

    async def _rank_blocks(self, numbers: list[int]) -> list[int]:
        """Return the distinct block `numbers` in descending order of relevance to the question."""
        distinct_numbers = list(dict.fromkeys(numbers))
        term_sets = []
        for number in distinct_numbers:
            term_sets.append(extract_terms(self._blocks[number - 1]))
            await asyncio.sleep(0)  # A thread would delay other episodes for longer, by contending for the GIL.
        scores = dict(zip(distinct_numbers, score_relevance(term_sets, extract_terms(self._question)), strict=True))
        return sorted(distinct_numbers, key=lambda number: -scores[number])

    async def _add_blocks(self, text: str) -> list[int]:
        """Split `text` into blocks that can each be extracted untruncated. Store them and return their numbers."""
        if text in self._number_by_block:
            return [self._number_by_block[text]]
        if len(text) > _MAX_TEXT_CHARS:
            half = _MAX_TEXT_CHARS // 2
            text = f"{text[:half]}\n[... {len(text) - _MAX_TEXT_CHARS} characters cut ...]\n{text[-half:]}"
        sample = text[:4000]
        sample_tokens = max(1, self._tokenizer.count_tokens(sample))
        chunk_chars = max(16, len(sample) * self._chunk_tokens * 9 // (10 * sample_tokens))
        numbers = []
        chunk_stack = list(split_into_chunks(text, chunk_chars))[::-1]
        while chunk_stack:
            chunk = chunk_stack.pop()
            if len(chunk) > 1 and self._exceeds_tokens(chunk, self._chunk_tokens):
                chunk_stack += list(split_into_chunks(chunk, len(chunk) * 2 // 3))[::-1]
                continue
            if chunk not in self._number_by_block:
                self._blocks.append(chunk)
                self._number_by_block[chunk] = len(self._blocks)
            numbers.append(self._number_by_block[chunk])
            await asyncio.sleep(0)
        return numbers

    def _render_blocks(self, numbers: list[int], visible_texts: dict[int, str], original: str) -> str:
        """Render each of `visible_texts` at the first occurrence of its block in `numbers`, and list the other blocks.

        Return `original` if the result is not shorter. `visible_texts` is consumed.
        """
        parts = []
        hidden_numbers: list[int] = []
        for number in numbers:
            if number in visible_texts:
                parts += [_format_hidden_blocks(hidden_numbers), visible_texts.pop(number)]
                hidden_numbers = []
            else:
                hidden_numbers.append(number)
        parts.append(_format_hidden_blocks(hidden_numbers))
        condensed_text = "".join(parts)
        if len(condensed_text) >= len(original):
            return original
        self._numbers_by_condensed_text[condensed_text] = numbers
        return condensed_text


def _format_hidden_blocks(numbers: list[int]) -> str:
    """Return a label such as `[condensed blocks 1-3, 7, not shown]`, or an empty string if `numbers` is empty."""
    if not numbers:
        return ""
    ranges = []
    for _, pairs in groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0]):
        consecutive = [number for _, number in pairs]
        ranges.append(f"{consecutive[0]}-{consecutive[-1]}" if len(consecutive) > 1 else str(consecutive[0]))
    label = ", ".join(ranges)
    return f"[condensed {'block' if label.isdigit() else 'blocks'} {label}, not shown]\n"

"""Fits new messages into the token budgets by truncating tool results."""

from collections.abc import Callable

from rollout_client.types import Message

from ..chat import EncodedPrompt, PromptRenderer
from ..task import Budget
from .conversation import PendingMessage
from .truncation import compute_fair_limit, count_tokens_up_to, truncate_middle

DEFAULT_COMPLETION_TOKENS = 1024
"""The tokens reserved for the next completion if the task does not set `max_turn_tokens`."""


class ToolOutputTruncator:
    """Truncates tool results to `budget` and to a context of `max_context_tokens`."""

    def __init__(self, renderer: PromptRenderer, budget: Budget, max_context_tokens: int) -> None:
        self._tokenizer = renderer.model.tokenizer
        self._budget = budget
        self._max_context_tokens = max_context_tokens

    def truncate_results(self, pending: list[PendingMessage], limit: int | None = None) -> list[Message]:
        """Return the `pending` messages with each tool result truncated, and record `trimmed_chars` on its call.

        The token limit is the smallest of `limit`, `max_tool_output_tokens` and `max_context_tokens`.
        """
        limits = (limit, self._budget.max_tool_output_tokens, self._max_context_tokens)
        max_tokens = min(value for value in limits if value is not None)
        messages = []
        for item in pending:
            message = item.message
            if item.call:
                text, item.call.trimmed_chars = truncate_middle(self._tokenizer, message["content"], max_tokens)
                message = message | {"content": text}
            messages.append(message)
        return messages

    def truncate_final_results(self, pending: list[PendingMessage]) -> list[Message]:
        """Return the `pending` messages that no turn follows. Their tool results share `max_context_tokens`."""
        contents = [item.message["content"] for item in pending if item.call]
        if len(contents) < 2:
            return self.truncate_results(pending)
        token_counts = [count_tokens_up_to(self._tokenizer, text, self._max_context_tokens) for text in contents]
        return self.truncate_results(pending, compute_fair_limit(token_counts, self._max_context_tokens))

    def fit_to_context(
        self, pending: list[PendingMessage], prefix_length: int, encode: Callable[[list[Message]], EncodedPrompt]
    ) -> tuple[list[Message], EncodedPrompt | None]:
        """Truncate the tool results in `pending` until the context has capacity for another completion.

        `prefix_length` is the number of context tokens before those that `encode` returns. Return the truncated
        messages and their encoding. The encoding is None if no tokens remain for a completion.
        """
        messages = self.truncate_results(pending)
        prompt = encode(messages)
        remaining_tokens = self._max_context_tokens - prefix_length
        results = [message for message, item in zip(messages, pending, strict=True) if item.call]
        requested_tokens = min(self._budget.max_turn_tokens or DEFAULT_COMPLETION_TOKENS, remaining_tokens)
        is_trimmed = False
        if results and self._budget.on_overflow == "trim" and remaining_tokens - len(prompt.ids) < requested_tokens:
            token_counts = [
                count_tokens_up_to(self._tokenizer, message["content"], self._max_context_tokens) for message in results
            ]
            shared_tokens = remaining_tokens - (len(prompt.ids) - sum(token_counts))
            # The completion gets at most half of the tokens that it shares with the tool results.
            completion_tokens = min(requested_tokens, (shared_tokens + 1) // 2)
            result_tokens = shared_tokens - completion_tokens
            while len(prompt.ids) + completion_tokens > remaining_tokens and result_tokens >= 0:
                messages = self.truncate_results(pending, compute_fair_limit(token_counts, result_tokens))
                is_trimmed = True
                prompt = encode(messages)
                # The template's escaping can add tokens to a result, so a further iteration uses a lower limit.
                result_tokens = result_tokens * 9 // 10 if result_tokens else -1
        if len(prompt.ids) < remaining_tokens:
            return messages, prompt
        return (messages if is_trimmed else self.truncate_final_results(pending)), None

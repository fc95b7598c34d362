"""Builds each turn's prompt: by appending a bridge, by rendering all messages again, or after condensing some."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from rollout_client.token_buffer import SampledSpan, TokenBuffer
from rollout_client.types import Message, TokenIdArray

from ..chat import EncodedPrompt, PromptRenderer
from ..errors import EpisodeError
from ..runtime.deadline import Deadline
from .budgets import DEFAULT_COMPLETION_TOKENS, ToolOutputTruncator
from .condensing.blocks import CondensedBlockStore
from .config import EpisodeConfig
from .conversation import BudgetExceededError, ConversationState, PendingMessage
from .truncation import count_tokens_up_to

T = TypeVar("T")
_MAX_CHARS_ON_EVENT_LOOP = 100_000
_CHARS_PER_TOKEN = 4
_MESSAGE_OVERHEAD_TOKENS = 32


class PreparedPrompt(NamedTuple):
    """A turn's whole prompt. It is written to a token buffer only together with the sampled turn."""

    ids: TokenIdArray
    tail: str
    renderer: PromptRenderer
    extended_buffer: TokenBuffer | None = None
    """The buffer whose tokens are a prefix of `ids`, if a bridge was appended."""
    condensed_result_count: int = 0


class PromptBuilder:
    """Builds the prompts of one episode, and owns its token buffers."""

    def __init__(self, config: EpisodeConfig, deadline: Deadline) -> None:
        self.buffers: list[TokenBuffer] = []
        self.condensed_blocks: CondensedBlockStore | None = None
        self._first_prompts: list[tuple[PromptRenderer, list[Message]]] = []
        """For each buffer, the renderer and the messages of its first prompt."""
        self._config = config
        self._tokenizer = config.target.model.tokenizer
        if config.task.condense and config.summaries:
            output_limit = config.task.budget.max_tool_output_tokens or config.max_context_tokens
            max_result_tokens = min(max(32, config.max_context_tokens // 4), output_limit)
            self.condensed_blocks = CondensedBlockStore(
                config.task.condense, config.summaries, self._tokenizer, deadline, max_result_tokens
            )

    async def build_prompt(self, conversation: ConversationState, pending: list[PendingMessage]) -> PreparedPrompt:
        """Add `pending` to `conversation`, and return the prompt of its next turn.

        Raise BudgetExceededError if no token of the context would remain. The messages are then recorded alone.
        """
        renderer = self._config.renderer.with_tools(conversation.tools)
        buffer = conversation.current_buffer
        if buffer is None:
            return await self._build_first_prompt(conversation, renderer, pending)
        is_inline = pending[0].inline
        condensed_count = 0
        if self.condensed_blocks and not is_inline:
            pending = [await _condense_tool_result(self.condensed_blocks, item) for item in pending]
            condensed_count = await self._condense_history(self.condensed_blocks, conversation, pending, len(buffer))

        def encode_bridge(messages: list[Message]) -> EncodedPrompt:
            if is_inline:
                return EncodedPrompt(self._tokenizer.encode_text(messages[0]["content"]), "")
            return renderer.render_bridge(
                conversation.system_messages, conversation.has_tool_results, messages, conversation.last_token_id
            )

        def encode_conversation(messages: list[Message]) -> EncodedPrompt:
            return renderer.render_prompt(conversation.get_visible_messages() + messages)

        is_appended = is_inline or (self._config.context == "append" and not condensed_count)
        prefix_length = len(buffer) if is_appended else 0
        encode = encode_bridge if is_appended else encode_conversation
        char_count = _count_chars(pending) + _CHARS_PER_TOKEN * (len(buffer) - prefix_length)
        truncator = self._create_truncator(conversation)
        messages, encoded = await _run_in_thread_if_large(
            char_count, lambda: truncator.fit_to_context(pending, prefix_length, encode)
        )
        _add_messages(conversation, pending, messages)
        if encoded is None:
            raise BudgetExceededError("max_context")
        if not is_appended:
            return PreparedPrompt(encoded.ids, encoded.tail, renderer, None, condensed_count)
        return PreparedPrompt(np.concatenate([buffer.get_token_ids(), encoded.ids]), encoded.tail, renderer, buffer)

    def commit_turn(self, conversation: ConversationState, prompt: PreparedPrompt, spans: list[SampledSpan]) -> int:
        """Write `prompt` and its sampled `spans` to a token buffer, and return that buffer's index."""
        buffer = prompt.extended_buffer
        if buffer is not None:
            buffer.add_context(prompt.ids[len(buffer) :])
        else:
            buffer = conversation.buffers[conversation.buffers.add_prompt(prompt.ids)]
            if buffer not in self.buffers:
                self.buffers.append(buffer)
                self._first_prompts.append((prompt.renderer, conversation.get_visible_messages()))
        for span in spans:
            buffer.add_sampled(span)
        conversation.record_turn(buffer, int(spans[-1].ids[-1]))
        return self.buffers.index(buffer)

    def get_context_limit(self, conversation: ConversationState) -> int:
        return conversation.max_context_tokens or self._config.max_context_tokens

    async def record_messages(self, conversation: ConversationState, pending: list[PendingMessage]) -> None:
        """Add `pending` messages that no turn follows."""
        truncator = self._create_truncator(conversation)
        messages = await _run_in_thread_if_large(
            _count_chars(pending), lambda: truncator.truncate_final_results(pending)
        )
        _add_messages(conversation, pending, messages)

    async def render_hinted_prompt(self, buffer_index: int, hint: str) -> EncodedPrompt:
        """Return the first prompt of a buffer, with `hint` appended to its last user message."""
        renderer, original_messages = self._first_prompts[buffer_index]
        messages = list(original_messages)
        user_indices = [index for index, message in enumerate(messages) if message["role"] == "user"]
        if user_indices:
            last = messages[user_indices[-1]]
            messages[user_indices[-1]] = last | {"content": f"{last['content']}\n\n{hint}"}
        else:
            messages.append({"role": "user", "content": hint})
        char_count = _CHARS_PER_TOKEN * len(self.buffers[buffer_index])
        return await _run_in_thread_if_large(char_count, lambda: renderer.render_prompt(messages))

    def _create_truncator(self, conversation: ConversationState) -> ToolOutputTruncator:
        return ToolOutputTruncator(
            self._config.renderer, self._config.task.budget, self.get_context_limit(conversation)
        )

    async def _build_first_prompt(
        self, conversation: ConversationState, renderer: PromptRenderer, pending: list[PendingMessage]
    ) -> PreparedPrompt:
        limit = self._config.max_context_tokens
        messages = [item.message for item in pending]
        if any(item.call for item in pending):  # The budgets apply to the tool results in an agent's history.
            truncator = self._create_truncator(conversation)
            messages, _ = await _run_in_thread_if_large(
                _count_chars(pending), lambda: truncator.fit_to_context(pending, 0, renderer.render_first_prompt)
            )
        if self.condensed_blocks:
            messages = await self.condensed_blocks.condense_prompt(messages, limit // 2)
        char_count = sum(len(message["content"]) for message in messages)
        encoded = await _run_in_thread_if_large(char_count, lambda: renderer.render_first_prompt(messages))
        length = len(encoded.ids)
        if length >= limit:
            raise EpisodeError(
                "prompt_too_long",
                f"the first prompt has {length} tokens, {length + 1 - limit} too many for a completion to fit "
                f"in a context of {limit}",
            )
        conversation.add_messages(messages)
        conversation.set_context_limit(min(limit, length + (self._config.task.budget.max_response_tokens or limit)))
        return PreparedPrompt(encoded.ids, encoded.tail, renderer)

    async def _condense_history(
        self, blocks: CondensedBlockStore, conversation: ConversationState, pending: list[PendingMessage], length: int
    ) -> int:
        """If the next turn would not fit after `length` tokens, condense earlier tool results, then hide the oldest.

        Return the number of results that changed.
        """
        limit = self.get_context_limit(conversation)
        count_tokens = self._tokenizer.count_tokens
        pending_tokens = sum(
            count_tokens_up_to(self._tokenizer, item.message["content"], limit) + _MESSAGE_OVERHEAD_TOKENS
            for item in pending
        )
        completion_tokens = min(self._config.task.budget.max_turn_tokens or DEFAULT_COMPLETION_TOKENS, limit // 4)
        required_tokens = length + pending_tokens + completion_tokens
        if required_tokens <= limit:
            return 0
        messages = conversation.get_visible_messages()
        before = {index: message["content"] for index, message in enumerate(messages) if message["role"] == "tool"}
        after = {index: await blocks.condense(text, blocks.max_result_tokens) for index, text in before.items()}
        required_tokens -= sum(count_tokens(before[index]) - count_tokens(after[index]) for index in before)
        for index, text in after.items():
            # Free enough tokens for several turns, since each new segment repeats the whole prompt.
            if required_tokens > limit * 3 // 4:
                after[index] = await blocks.hide_blocks(text)
                required_tokens -= count_tokens(text) - count_tokens(after[index])
        changed = {index: text for index, text in after.items() if text != before[index]}
        conversation.condensed_contents.update(changed)
        return len(changed)


async def _condense_tool_result(blocks: CondensedBlockStore, pending: PendingMessage) -> PendingMessage:
    if pending.call is None:
        return pending
    original = pending.message["content"]
    text = await blocks.condense_result(original)
    pending.call.condensed_chars = len(original) - len(text)
    return replace(pending, message=pending.message | {"content": text})


def _add_messages(conversation: ConversationState, pending: list[PendingMessage], messages: list[Message]) -> None:
    if pending and pending[0].inline:
        conversation.extend_last_message(messages[0])
    else:
        conversation.add_messages(messages)


def _count_chars(pending: list[PendingMessage]) -> int:
    return sum(len(item.message["content"]) for item in pending)


async def _run_in_thread_if_large(char_count: int, function: Callable[[], T]) -> T:
    return await asyncio.to_thread(function) if char_count > _MAX_CHARS_ON_EVENT_LOOP else function()

"""An episode on token engines. This is the only module that samples a turn and records its tokens."""

import contextlib
import time
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from rollout_client.invariants import compute_prompt_digest
from rollout_client.token_buffer import SampledSpan
from rollout_client.types import Message, Segment, TokenIdArray, Turn

from ..chat.template import ToolSchema
from ..engines import GenerationRequest
from ..engines.scheduler import ScheduledEpisode
from ..runtime.deadline import Deadline
from ..task import Sampling
from .base import Episode, TruncationReason, TurnOptions, TurnResult
from .config import EpisodeConfig
from .conversation import ConversationState, PendingMessage
from .prompt_builder import PromptBuilder


class PolicyRollbackError(Exception):
    """The episode has tokens from weights that the trainer has rolled back."""


class _SampledTurn(NamedTuple):
    """The tokens of one turn, from one or more requests."""

    spans: list[SampledSpan]
    ids: list[int]
    end_kind: Literal["token", "string", "length"]
    request_count: int
    cached_tokens: int | None


class TokenEpisode(Episode):
    """An episode whose turns are sampled as token ids. With `is_urgent`, the scheduler admits it at once."""

    def __init__(self, config: EpisodeConfig, index: int, deadline: Deadline, is_urgent: bool = False) -> None:
        super().__init__(config.task, index)
        self._config = config
        self._engines = config.target.engines
        self._gate = config.target.gate
        self._prompt_builder = PromptBuilder(config, deadline)
        self._deadline = deadline
        self._is_urgent = is_urgent
        self.condensed_blocks = self._prompt_builder.condensed_blocks
        self._idle_slot: ScheduledEpisode | None = None
        self._active_slot_count = 0

    def validate_request(self, messages: list[Message], tools: list[ToolSchema], options: TurnOptions) -> str | None:
        model = self._config.target.model
        has_results = any(message["role"] == "tool" for message in messages)
        if tools or (has_results and not model.template.capabilities.renders_tool_results):
            reason = model.get_tool_support_error()
            if reason:
                return f"tools: {reason}"
        return super().validate_request(messages, tools, options)

    async def record_messages(self, conversation: ConversationState, pending: list[PendingMessage]) -> None:
        await self._prompt_builder.record_messages(conversation, pending)

    async def build_segments(self) -> list[Segment]:
        segments = [buffer.build_segment() for buffer in self._prompt_builder.buffers]
        if self.task.hint:
            for index, segment in enumerate(segments):
                hinted_prompt = await self._prompt_builder.render_hinted_prompt(index, self.task.hint)
                await self._score_after_hint(segment, hinted_prompt.ids)
        return segments

    def close(self) -> None:
        """Release the episode's blocks of a KV cache."""
        slot = self._idle_slot
        self._idle_slot = None
        if slot:
            self._engines.remove_episode(slot)

    async def _run_turn(
        self, conversation: ConversationState, pending: list[PendingMessage], options: TurnOptions
    ) -> TurnResult:
        prompt = await self._prompt_builder.build_prompt(conversation, pending)
        prompt_length = len(prompt.ids)
        prompt_digest = compute_prompt_digest(prompt.ids)
        start_time = time.monotonic()
        suspended_before_s = self._deadline.suspended_s
        remaining_tokens = self._prompt_builder.get_context_limit(conversation) - prompt_length
        turn_limit = self._get_turn_token_limit(options)
        sampling = self.task.sampling
        if options.stop:
            sampling = sampling.model_copy(update={"stop": self._get_stop_strings(options)})
        with self._acquire_slot(prompt_digest, prompt_length) as slot:
            max_tokens = min(remaining_tokens, turn_limit or remaining_tokens)
            sampled = await self._sample_turn(prompt.ids, max_tokens, sampling, slot)

        token_count = len(sampled.ids)
        truncation_reason: TruncationReason | None = None
        if sampled.end_kind == "length":
            truncation_reason = "max_turn_tokens" if token_count == turn_limit else "max_context"
        parses_calls = options.calls and not truncation_reason
        completion = prompt.renderer.parse_completion(
            sampled.ids, prompt.tail, sampled.end_kind == "token", parses_calls
        )
        turn = Turn(
            segment=self._prompt_builder.commit_turn(conversation, prompt, sampled.spans),
            start=prompt_length,
            end=prompt_length + token_count,
            finish_reason="length" if truncation_reason else "stop",
            prompt_digest=prompt_digest,
            requests=sampled.request_count,
            condensed_results=prompt.condensed_result_count,
            cached_tokens=sampled.cached_tokens,
            rewritten=dict(conversation.condensed_contents) if prompt.condensed_result_count else {},
        )
        self._record_durations(turn, start_time, self._deadline.suspended_s - suspended_before_s)
        return TurnResult(turn, completion, truncation_reason, prompt_length, token_count)

    @contextlib.contextmanager
    def _acquire_slot(self, prompt_digest: int, prompt_length: int) -> Iterator[ScheduledEpisode]:
        """Yield the scheduler's record for one turn.

        Concurrent turns have one each. Only the last to finish keeps its blocks, or the others could wait for them.
        """
        slot = self._idle_slot or ScheduledEpisode(
            self._config.scheduled_group,
            self._config.max_context_tokens,
            self._is_urgent,
            (prompt_digest, prompt_length),
        )
        self._idle_slot = None
        self._active_slot_count += 1
        has_succeeded = False
        try:
            yield slot
            has_succeeded = True
        finally:
            self._active_slot_count -= 1
            if has_succeeded and not self._active_slot_count:
                self._idle_slot = slot
            else:
                self._engines.remove_episode(slot)

    async def _sample_turn(
        self, prompt: TokenIdArray, max_tokens: int, sampling: Sampling, slot: ScheduledEpisode
    ) -> _SampledTurn:
        """Sample until a stop or `max_tokens`. After an abort, the next request continues from the partial output."""
        turn_number = self._allocate_turn_number()
        request_count = 0
        cached_tokens = None
        spans: list[SampledSpan] = []
        ids: list[int] = []
        while True:
            seed = self._derive_seed(self._config.seed, turn_number, len(ids))
            request = GenerationRequest(prompt, max_tokens - len(ids), sampling, seed, self._config.stop_ids)
            generation = await self._engines.generate(request, self._gate, slot, self._deadline)
            new_spans = generation.spans
            stop_kind = generation.stop_kind
            if not ids:
                cached_tokens = generation.output.cached_tokens
            elif sampling.stop:
                stop_length = self._find_split_stop_string(ids, new_spans, sampling.stop)
                if stop_length:
                    new_spans = _truncate_spans(new_spans, stop_length)
                    stop_kind = "string"
            for span in new_spans:
                spans.append(span)
                ids += span.ids.tolist()
                self.sampled_policies.add((generation.policy.epoch, span.version))
            if self._gate.policy.is_rolled_back(self.sampled_policies):
                raise PolicyRollbackError
            request_count += generation.request_count
            if stop_kind or len(ids) == max_tokens:
                return _SampledTurn(spans, ids, stop_kind or "length", request_count, cached_tokens)
            prompt = np.concatenate([prompt, *(span.ids for span in new_spans)])

    def _find_split_stop_string(self, earlier_ids: list[int], spans: list[SampledSpan], stops: list[str]) -> int | None:
        """Return how many tokens of `spans` complete a stop string that began in `earlier_ids`, before an abort.

        The engine cannot detect such a string, because its beginning is part of the prompt.
        """
        max_length = max(len(stop.encode()) for stop in stops)
        window = earlier_ids[-max_length:]
        tokenizer = self._config.target.model.tokenizer
        for count, token in enumerate(np.concatenate([span.ids for span in spans])[:max_length].tolist(), 1):
            window.append(token)
            if token not in self._config.stop_ids and tokenizer.ends_with_stop_string(window, stops):
                return count
        return None

    async def _score_after_hint(self, segment: Segment, hinted_prompt: TokenIdArray) -> None:
        """Set the `hint_logprobs` of `segment`: its tokens' logprobs if its first prompt were `hinted_prompt`."""
        response_ids = segment.token_ids[segment.prompt_length :]
        ids = np.concatenate([hinted_prompt, response_ids])
        request = GenerationRequest(ids, 1, Sampling(), 0, (), scored_token_count=len(response_ids))
        with self._acquire_slot(compute_prompt_digest(ids), len(ids)) as slot:
            generation = await self._engines.generate(request, self._gate, slot, self._deadline)
        segment.hint_version = generation.spans[0].version
        segment.hint_logprobs = np.zeros_like(segment.logprobs)
        segment.hint_logprobs[segment.prompt_length :] = generation.output.prompt_logprobs
        segment.hint_logprobs[segment.loss_mask == 0] = 0
        self.sampled_policies.add((generation.policy.epoch, segment.hint_version))


def _truncate_spans(spans: list[SampledSpan], token_count: int) -> list[SampledSpan]:
    """Return the spans of the first `token_count` tokens."""
    retained = []
    for span in spans:
        if token_count > 0:
            retained.append(span[:token_count])
        token_count -= len(span.ids)
    return retained

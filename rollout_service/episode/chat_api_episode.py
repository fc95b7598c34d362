"""Runs turns on a chat API. There is no tokenizer, so token budgets use the reported usage or an estimate."""

import math
import time
from collections import Counter
from typing import Any

from rollout_client.types import Message, Segment, Turn

from ..chat import link_tool_results
from ..engines.chat_api.client import ChatApiClient
from ..engines.chat_api.wire import ChatCompletion
from ..errors import EpisodeError
from ..runtime.deadline import Deadline
from ..task import Sampling, Task
from .base import Episode, TruncationReason, TurnOptions, TurnResult
from .conversation import BudgetExceededError, ConversationState, PendingMessage
from .truncation import truncate_middle

_OPTIONAL_SAMPLING_FIELDS = {
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "seed",
    "stop",
    "stop_token_ids",
}
_BYTES_PER_TOKEN = 4


def get_sampling_fields(model: str, sampling: Sampling) -> dict[str, Any]:
    """Return the request fields for `model` and `sampling`. Unset fields are omitted, as APIs reject unknown ones."""
    provided = sampling.model_dump(include=_OPTIONAL_SAMPLING_FIELDS, exclude_unset=True)
    optional_fields = {name: value for name, value in provided.items() if value not in (None, [])}
    return {"model": model, "temperature": sampling.temperature} | optional_fields


class _TokenEstimator:
    """Estimates token counts from the UTF-8 length."""

    def count_tokens(self, text: str) -> int:
        return math.ceil(len(text.encode()) / _BYTES_PER_TOKEN)


class ChatApiEpisode(Episode):
    """An episode on a chat API. It records messages and usage, but no tokens."""

    def __init__(
        self, client: ChatApiClient, task: Task, sampling_fields: dict[str, Any], index: int, deadline: Deadline
    ) -> None:
        super().__init__(task, index)
        self._client = client
        self._sampling_fields = sampling_fields
        self._deadline = deadline
        self._responses: dict[ConversationState, dict[int, ChatCompletion]] = {}
        """The API responses of each conversation, by the index of their assistant message."""

    async def record_messages(self, conversation: ConversationState, pending: list[PendingMessage]) -> None:
        """Add `pending` to `conversation`, truncating tool results to an estimated `max_tool_output_tokens`."""
        limit = self.task.budget.max_tool_output_tokens
        for item in pending:
            message = item.message
            if item.call and limit:
                text, item.call.trimmed_chars = truncate_middle(_TokenEstimator(), message["content"], limit)
                message = message | {"content": text}
            if item.inline:
                conversation.extend_last_message(message)
            else:
                conversation.add_messages([message])

    async def build_segments(self) -> list[Segment]:
        return []

    def close(self) -> None:
        """Do nothing, because a chat API has no per-episode state."""

    def get_usage(self) -> dict[str, int]:
        """Return the token counts that the API reported, summed over all turns."""
        usage = Counter[str]()
        for responses in self._responses.values():
            for response in responses.values():
                usage.update(prompt_tokens=response.prompt_tokens, completion_tokens=response.sampled_tokens)
        return dict(usage)

    async def _run_turn(
        self, conversation: ConversationState, pending: list[PendingMessage], options: TurnOptions
    ) -> TurnResult:
        if pending[0].inline:
            raise EpisodeError("environment", "a chat API cannot continue a turn, which Feedback(inline=True) requires")
        await self.record_messages(conversation, pending)
        responses = self._responses.setdefault(conversation, {})
        if responses and self._is_budget_exhausted(list(responses.values())):
            raise BudgetExceededError("max_context")
        max_tokens = self._get_turn_token_limit(options)
        start_time = time.monotonic()
        suspended_before_s = self._deadline.suspended_s
        try:
            body = self._build_request_body(conversation, options)
            response, request_count = await self._client.complete(body, max_tokens, self._deadline)
        except EpisodeError as error:
            if responses and error.code == "prompt_too_long":
                raise BudgetExceededError("max_context") from None
            raise
        if response.finish_reason == "content_filter":
            raise EpisodeError("engine", f"the content filter of {self._client.name} blocked a completion")
        responses[len(conversation.messages)] = response
        truncation_reason = _get_truncation_reason(response, max_tokens)
        turn = Turn(0, 0, 0, "length" if truncation_reason else "stop", 0, requests=request_count)
        self._record_durations(turn, start_time, self._deadline.suspended_s - suspended_before_s)
        return TurnResult(turn, response.completion, truncation_reason, response.prompt_tokens, response.sampled_tokens)

    def _is_budget_exhausted(self, responses: list[ChatCompletion]) -> bool:
        """Return whether the usage in `responses` has reached `max_context_tokens` or `max_response_tokens`."""
        context_tokens = responses[-1].prompt_tokens + responses[-1].sampled_tokens
        response_tokens = context_tokens - responses[0].prompt_tokens
        max_context_tokens = self.task.budget.max_context_tokens or math.inf
        max_response_tokens = self.task.budget.max_response_tokens or math.inf
        return context_tokens >= max_context_tokens or response_tokens >= max_response_tokens

    def _build_request_body(self, conversation: ConversationState, options: TurnOptions) -> dict[str, Any]:
        responses = self._responses[conversation]
        messages = [
            _to_api_message(message, responses.get(index))
            for index, message in enumerate(link_tool_results(conversation.messages))
        ]
        optional_fields = {
            "tools": conversation.tools,
            "tool_choice": "none" if conversation.tools and not options.calls else None,
            "stop": self._get_stop_strings(options),
            "chat_template_kwargs": self.task.chat_template_kwargs,
        }
        body = self._sampling_fields | {"messages": messages}
        body |= {name: value for name, value in optional_fields.items() if value}
        if "seed" in body:  # With one shared seed, all episodes of a group would be identical.
            body["seed"] = self._derive_seed(self._sampling_fields["seed"], self._allocate_turn_number(), 0) % 2**31
        return body


def _get_truncation_reason(response: ChatCompletion, max_tokens: int | None) -> TruncationReason | None:
    """Return the limit that truncated `response`, if any. Without a finish reason, infer it from the token count."""
    is_inferred = response.finish_reason is None and response.sampled_tokens >= (max_tokens or math.inf)
    if response.finish_reason != "length" and not is_inferred:
        return None
    if max_tokens and (response.sampled_tokens or max_tokens) >= max_tokens:
        return "max_turn_tokens"
    return "max_context"


def _to_api_message(message: Message, response: ChatCompletion | None) -> Message:
    """Convert `message` for a request. `response` is the API response that produced it, if any.

    Reasoning and signatures are sent back under the API's own field names, because some APIs require their own fields
    and reject those of other APIs.
    """
    api_message = {name: value for name, value in message.items() if name != "reasoning_content"}
    if message["role"] == "tool":
        del api_message["name"]
    if response is None:
        return api_message
    api_calls = response.message.get("tool_calls") or []
    recorded_calls = api_message.get("tool_calls", [])
    if api_calls and len(api_calls) == len(recorded_calls):
        api_message["tool_calls"] = [
            api_call | recorded_call for api_call, recorded_call in zip(api_calls, recorded_calls, strict=True)
        ]
    return {name: value for name, value in response.message.items() if value and name != "tool_calls"} | api_message

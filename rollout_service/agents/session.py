"""Runs an agent's requests as turns of its episode. Each request continues a conversation or starts a new one."""

import asyncio
import contextvars
import secrets
import time
from dataclasses import dataclass, replace
from typing import NamedTuple

from rollout_client.types import Message, StopReason, ToolCall

from ..chat import link_tool_results
from ..episode import Episode, TurnResult
from ..episode.conversation import BudgetExceededError, ConversationState, PendingMessage
from ..errors import ApiError, EpisodeError
from .formats.base import AgentRequest, AgentResponse, make_invalid_request_error
from .history import NormalizedHistory


class _BudgetErrorText(NamedTuple):
    """The error code and message that an agent receives when it exceeds a budget."""

    code: str
    message: str


_BUDGET_ERRORS: dict[StopReason, _BudgetErrorText] = {
    "max_turns": _BudgetErrorText("max_turns_exceeded", "the episode has used all its turns (budget.max_turns)"),
    "max_context": _BudgetErrorText(
        "context_length_exceeded", "the messages leave no tokens to generate within the model's maximum context length"
    ),
}


def make_invalid_key_error() -> ApiError:
    """Return the error for a request whose API key is unknown or whose episode has ended."""
    return ApiError(
        401, "invalid_api_key", "the API key does not belong to a running episode; a key expires when its episode ends"
    )


@dataclass(eq=False)
class _IdleConversation:
    """A conversation without a turn in progress, which a later request can continue."""

    state: ConversationState
    history: NormalizedHistory
    last_message: Message
    """The assistant message that the agent received last."""
    last_tool_calls: list[ToolCall]


class AgentSession:
    """The conversations of one agent during one attempt of `episode`."""

    def __init__(self, episode: Episode) -> None:
        self._episode = episode
        self._idle_conversations: list[_IdleConversation] = []
        self._turn_tasks: set[asyncio.Task[AgentResponse | ApiError]] = set()
        self._is_closed = False
        self._log_context = contextvars.copy_context()  # The log records of each turn name the episode.
        self.fatal_error: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        """Resolves to an error of the service that ends the attempt, even if the agent would catch it."""
        self.exceeded_budget: StopReason | None = None
        """The budget that rejected or truncated the last request."""
        self.last_request_error: ApiError | None = None

    def start_turn(self, request: AgentRequest) -> asyncio.Task[AgentResponse | ApiError]:
        """Start a task that runs `request`. It continues if the client disconnects, so that a retry can await it."""
        if self._is_closed:
            raise make_invalid_key_error()
        task = asyncio.create_task(self._run_turn_or_get_error(request), context=self._log_context.copy())
        self._turn_tasks.add(task)
        task.add_done_callback(self._turn_tasks.discard)
        return task

    async def close(self) -> None:
        """Reject new requests and cancel the turns in progress. None of their tokens enter the trajectory."""
        self._is_closed = True
        for task in self._turn_tasks:
            task.cancel()
        if self._turn_tasks:
            await asyncio.wait(self._turn_tasks)

    def record_request_error(self, error: ApiError) -> None:
        """Record that a request of the agent was rejected with `error`."""
        self.last_request_error = error

    def find_budget_for_crash(self, traceback_text: str) -> StopReason | None:
        """Return the budget that explains a crash of the agent, or None.

        That is the budget that the last request exceeded, or else one whose error message is in `traceback_text`. The
        text is the only link to the error, because an agent may wrap it in any exception or run in another process.
        """
        if self.exceeded_budget:
            return self.exceeded_budget
        return next((reason for reason, error in _BUDGET_ERRORS.items() if error.message in traceback_text), None)

    async def _run_turn_or_get_error(self, request: AgentRequest) -> AgentResponse | ApiError:
        """Run `request`, and convert any exception to the error that the agent receives."""
        try:
            return await self._run_turn(request)
        except ApiError as error:
            return error
        except BudgetExceededError as error:
            return self._reject_over_budget(error.reason)
        except Exception as error:
            if isinstance(error, EpisodeError) and error.code == "prompt_too_long":
                return self._reject_over_budget("max_context", f": {error}")
            if isinstance(error, EpisodeError) and error.code == "template":
                return make_invalid_request_error(str(error))
            if not self.fatal_error.done():
                self.fatal_error.set_result(error)
            return make_invalid_key_error()

    def _reject_over_budget(self, reason: StopReason, detail: str = "") -> ApiError:
        self._update_exceeded_budget(reason)
        code, message = _BUDGET_ERRORS[reason]
        return ApiError(400, code, message + detail)

    def _update_exceeded_budget(self, reason: StopReason | None) -> None:
        if self.exceeded_budget != "max_turns":  # An agent can recover from every other budget.
            self.exceeded_budget = reason

    async def _run_turn(self, request: AgentRequest) -> AgentResponse:
        """Sample one turn, in the idle conversation that `request` continues or else in a new conversation."""
        validation_error = self._episode.validate_request(request.messages, request.tools, request.turn_options)
        if validation_error:
            raise make_invalid_request_error(validation_error)
        history = NormalizedHistory.from_messages(request.messages)
        idle = self._find_idle_conversation(history, request)
        result = await self._continue_conversation(idle, request) if idle else None
        if idle and result:
            conversation = idle.state
            # Retain the reasoning that was served, which the agent may have omitted.
            served_reasoning = idle.history.reasoning
            history = history._replace(reasoning=served_reasoning + history.reasoning[len(served_reasoning) :])
        else:
            conversation = ConversationState(tools=request.tools)
            new_messages = _make_pending_messages(link_tool_results(request.messages), [])
            result = await self._episode.step(conversation, new_messages, request.turn_options)

        self._update_exceeded_budget(result.truncation_reason)
        tool_calls = result.turn.tool_calls
        tool_calls.extend(
            ToolCall(call.id, call.name, "malformed" if call.error else None) for call in result.completion.calls
        )
        response = _make_response(result, request.turn_options.stop)
        conversation.replace_last_message(response.message)
        self._idle_conversations.append(
            _IdleConversation(conversation, history.with_message(response.message), response.message, tool_calls)
        )
        return response

    def _find_idle_conversation(self, history: NormalizedHistory, request: AgentRequest) -> _IdleConversation | None:
        for idle in self._idle_conversations:
            if idle.history.is_continued_by(history) and idle.state.tools == request.tools:
                return idle
        return None

    async def _continue_conversation(self, idle: _IdleConversation, request: AgentRequest) -> TurnResult | None:
        """Sample the next turn of `idle`. Return None if the template has no bridge to the new messages."""
        self._idle_conversations.remove(idle)  # A second request with the same prefix starts a new conversation.
        prefix_length = len(idle.history.message_keys)
        idle.state.rewind(prefix_length)  # A rejected request may have appended messages.
        linked_messages = link_tool_results([idle.last_message, *request.messages[prefix_length:]])[1:]
        new_messages = _make_pending_messages(linked_messages, idle.last_tool_calls)
        try:
            return await self._episode.step(idle.state, new_messages, request.turn_options)
        except (BudgetExceededError, EpisodeError) as error:
            self._idle_conversations.append(idle)
            if isinstance(error, EpisodeError) and error.code == "template":
                return None
            raise


def _make_pending_messages(messages: list[Message], tool_calls: list[ToolCall]) -> list[PendingMessage]:
    """Pair each tool result in `messages` with its record in `tool_calls`.

    A result whose call was not sampled in this conversation gets an empty record, so that budgets still apply to it.
    """
    calls_by_id = {call.id: call for call in tool_calls}
    pending_messages = []
    for message in messages:
        call = None
        if message["role"] == "tool":
            call = calls_by_id.get(message["tool_call_id"]) or ToolCall("", "")
        pending_messages.append(PendingMessage(message, call))
    return pending_messages


def _make_response(result: TurnResult, stop_strings: tuple[str, ...]) -> AgentResponse:
    """Build the response as an inference server does: without the stop string, and with malformed calls as content."""
    completion = result.completion
    valid_calls = [call for call in completion.calls if not call.error]
    malformed_texts = [call.arguments["text"] for call in completion.calls if call.error]
    content = "\n".join(filter(None, [completion.content, *malformed_texts]))
    stop_string = min((stop for stop in stop_strings if stop in content), key=content.index, default=None)
    if stop_string:
        content = content.partition(stop_string)[0]
    return AgentResponse(
        id=secrets.token_hex(12),
        created=int(time.time()),
        message=replace(completion, content=content, calls=valid_calls).to_message(),
        finish_reason=result.truncation_reason
        or ("tool_calls" if valid_calls else "stop_string" if stop_string else "end_of_turn"),
        stop_string=stop_string,
        prompt_tokens=result.prompt_tokens,
        completion_tokens=result.sampled_tokens,
    )

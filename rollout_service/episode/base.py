"""The interface of an episode for the tool loop and for agents, on token engines and chat APIs alike."""

import hashlib
import time
from abc import ABC, abstractmethod
from typing import Literal, NamedTuple

import numpy as np

from rollout_client.types import Message, Segment, Turn

from ..chat import ParsedCompletion
from ..chat.template import ToolSchema
from ..task import MAX_STOP_LENGTH, MAX_STOPS, Task
from .condensing.blocks import CondensedBlockStore
from .conversation import BudgetExceededError, ConversationState, PendingMessage

TruncationReason = Literal["max_turn_tokens", "max_context"]


class TurnOptions(NamedTuple):
    """What an agent may request for one turn. None of it changes the sampling distribution."""

    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    calls: bool = True
    """Whether tool calls are parsed from the completion."""


class TurnResult(NamedTuple):
    """One turn of the model: its record, and its parsed text."""

    turn: Turn
    completion: ParsedCompletion
    truncation_reason: TruncationReason | None
    prompt_tokens: int
    sampled_tokens: int


_DEFAULT_OPTIONS = TurnOptions()


class Episode(ABC):
    """One attempt of the episode with this `index` in the group of `task`."""

    def __init__(self, task: Task, index: int) -> None:
        self.task = task
        self.index = index
        self.turns: list[Turn] = []
        self.conversations: list[ConversationState] = []
        """The conversations that have a turn, in the order of their first turns."""
        self.latest_conversation = ConversationState()
        """The conversation that was last passed to `step`."""
        self.condensed_blocks: CondensedBlockStore | None = None
        self.sampled_policies: set[tuple[int, int]] = set()
        """The epoch and version of every span that was sampled so far."""
        self._running_turn_count = 0
        self._started_turn_count = 0
        self._call_ids: set[str] = set()

    async def step(
        self, conversation: ConversationState, pending: list[PendingMessage], options: TurnOptions = _DEFAULT_OPTIONS
    ) -> TurnResult:
        """Add the `pending` messages to `conversation`, and sample the model's next turn.

        Steps of different conversations may overlap. Raise BudgetExceededError if a budget allows no further turn; the
        messages are then recorded, but no tokens are. A cancelled step records no tokens either.
        """
        self.latest_conversation = conversation
        if len(self.turns) + self._running_turn_count >= self.task.budget.max_turns:
            await self.record_messages(conversation, pending)
            raise BudgetExceededError("max_turns")
        self._running_turn_count += 1
        try:
            result = await self._run_turn(conversation, pending, options)
        finally:
            self._running_turn_count -= 1
        if conversation not in self.conversations:
            self.conversations.append(conversation)
            conversation.end_first_prompt()
        result.turn.conversation = self.conversations.index(conversation)
        self.turns.append(result.turn)
        self._assign_call_ids(result.completion)
        if pending[0].inline:
            conversation.extend_last_message(result.completion.to_message())
        else:
            conversation.add_messages([result.completion.to_message()])
        return result

    def validate_request(self, messages: list[Message], tools: list[ToolSchema], options: TurnOptions) -> str | None:
        """Return why an agent's request cannot be served, or None. The task itself was validated at submission."""
        stops = self._get_stop_strings(options)
        if len(stops) > MAX_STOPS or not all(0 < len(stop) <= MAX_STOP_LENGTH for stop in stops):
            return f"stop: at most {MAX_STOPS} strings, with those of the task, of 1 to {MAX_STOP_LENGTH} characters"
        return None

    def get_usage(self) -> dict[str, int]:
        """Return the token counts of an episode that has no segments."""
        return {}

    @abstractmethod
    async def record_messages(self, conversation: ConversationState, pending: list[PendingMessage]) -> None:
        """Add `pending` messages that no turn follows."""

    @abstractmethod
    async def build_segments(self) -> list[Segment]:
        """Return the training sequences. Call this after the last turn."""

    @abstractmethod
    def close(self) -> None:
        """Release what is held for further turns."""

    @abstractmethod
    async def _run_turn(
        self, conversation: ConversationState, pending: list[PendingMessage], options: TurnOptions
    ) -> TurnResult:
        """Add `pending` to `conversation` and sample a turn, whose message `step` adds.

        An implementation must not await anything after it has recorded a token.
        """

    def _get_turn_token_limit(self, options: TurnOptions) -> int | None:
        return min(filter(None, (self.task.budget.max_turn_tokens, options.max_tokens)), default=None)

    def _get_stop_strings(self, options: TurnOptions) -> list[str]:
        task_stops = self.task.sampling.stop
        return [*task_stops, *(stop for stop in options.stop if stop not in task_stops)]

    def _allocate_turn_number(self) -> int:
        """Return a number that no other turn has, even one that is sampled concurrently."""
        self._started_turn_count += 1
        return self._started_turn_count - 1

    def _derive_seed(self, task_seed: int, turn_number: int, token_offset: int) -> int:
        # The values are hashed, since vLLM's random streams for consecutive seeds collide.
        key = np.array([task_seed, self.index, turn_number, token_offset], "<i8")
        return int.from_bytes(hashlib.blake2b(key.data, digest_size=8).digest()) >> 1

    @staticmethod
    def _record_durations(turn: Turn, start_time: float, wait_s: float) -> None:
        turn.wait_s = round(wait_s, 6)
        turn.generate_s = round(max(0, time.monotonic() - start_time - wait_s), 6)

    def _assign_call_ids(self, completion: ParsedCompletion) -> None:
        for call in completion.calls:
            if not call.id or call.id in self._call_ids:
                call.id = f"call{len(self._call_ids):05}"  # Mistral's templates require nine letters and digits.
            self._call_ids.add(call.id)

"""Converts groups to rows for supervised fine-tuning.

A row trains an assistant message only in the context in which the model sampled it.
"""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal, get_args

import msgspec
import numpy as np
import orjson

from .errors import InvariantError, RolloutError
from .invariants import check_group
from .messages import decode_tool_calls
from .types import TRUNCATING_STOP_REASONS, Conversation, Group, Message, StopReason, Trajectory, Turn, conversations_of

SftRow = dict[str, Any]
RowFormat = Literal["chat", "messages", "tokens"]
COMPLETE_STOP_REASONS: frozenset[StopReason] = frozenset(get_args(StopReason)) - TRUNCATING_STOP_REASONS
"""The stop reasons of episodes that were not truncated."""
IGNORED_LABEL = -100
_TOKEN_LIMIT_STOP_REASONS = frozenset({"max_turn_tokens", "max_context"})
_MESSAGE_COLUMNS = ("prompt", "completion", "messages")
_CANONICAL_JSON_OPTIONS = orjson.OPT_SORT_KEYS | orjson.OPT_SERIALIZE_NUMPY


class ExportError(RolloutError):
    """The groups cannot be exported in the requested format, or to the requested file."""


@dataclass
class Export:
    """One export of groups as SFT rows. It omits duplicate rows, and counts all that it omits by reason.

    Args:
        form: The row format: "chat" (prompt and completion), "messages" (one list) or "tokens" (ids and labels).
        min_reward: If given, only episodes with at least this reward are exported.
        stop_reasons: Only episodes with one of these stop reasons are exported.
    """

    form: RowFormat = "chat"
    min_reward: float | None = None
    stop_reasons: Collection[str] = COMPLETE_STOP_REASONS
    episode_count: int = field(default=0, init=False)
    """The number of episodes that produced at least one row."""
    max_row_tokens: int = field(default=0, init=False)
    """The number of tokens in the longest row of the format "tokens"."""
    left_out: Counter[str] = field(default_factory=Counter, init=False)
    """The number of omitted groups, episodes and rows, by reason."""
    _row_digests: set[bytes] = field(default_factory=set, init=False)
    _fingerprint: str | None = field(default=None, init=False)

    def rows(self, groups: Iterable[Group]) -> Iterator[SftRow]:
        """Yield the rows of `groups`. Raises `InvariantError` or `ExportError` at a group that is not trainable."""
        for group in groups:
            self._validate_group(group)
            if not group.trajectories:
                self._count_omission(f"{group.status} groups without episodes")
            for trajectory in group.trajectories:
                try:
                    rows = self._build_rows(group, trajectory)
                except (LookupError, TypeError, ValueError, msgspec.DecodeError) as error:
                    raise ExportError(f"task {group.task_id}: its messages are malformed ({error!r})") from None
                self.episode_count += bool(rows)
                yield from (row | _get_source_columns(group, trajectory) for row in rows)

    def _count_omission(self, reason: str) -> None:
        self.left_out[reason] += 1

    def _validate_group(self, group: Group) -> None:
        violations = check_group(group)
        if violations:
            raise InvariantError(f"task {group.task_id}: {'; '.join(violations)}")
        if self.form != "tokens":
            return
        if group.tokenless:
            raise ExportError(f"task {group.task_id} ran on a chat API, so it has no tokens; export it as chat")
        if group.status == "ok":
            self._fingerprint = self._fingerprint or group.fingerprint
            if group.fingerprint != self._fingerprint:
                raise ExportError(
                    f"task {group.task_id} has a different tokenizer or template than the groups before it; "
                    "export them separately, or as chat"
                )

    def _build_rows(self, group: Group, trajectory: Trajectory) -> list[SftRow]:
        reason = self._get_episode_omission_reason(group, trajectory)
        if reason:
            self._count_omission(f"episodes {reason}")
            return []
        rows = self._build_token_rows(trajectory) if self.form == "tokens" else self._build_chat_rows(group, trajectory)
        return list(filter(self._register_row, rows))

    def _get_episode_omission_reason(self, group: Group, trajectory: Trajectory) -> str | None:
        if trajectory.status != "ok":
            return "that failed"
        if trajectory.stop_reason not in self.stop_reasons:
            return f"with the stop reason {trajectory.stop_reason}"
        if self.min_reward is not None and trajectory.reward is None:
            return "without a reward"
        if self.min_reward is not None and (trajectory.reward or 0) < self.min_reward:
            return f"with a reward below {self.min_reward:g}"
        if self.form == "tokens":
            return None if trajectory.segments else f"of {group.status} groups, which keep only their messages"
        # Older groups have no `continued` field: inline feedback shows only as several turns in one message.
        has_shared_message = any(len(indexes) < len(turns) for _, indexes, turns in _split_turns(group, trajectory))
        if has_shared_message or any(turn.continued for turn in trajectory.turns):
            return "with inline feedback in an assistant message, which only token rows can mask"
        return None

    def _build_token_rows(self, trajectory: Trajectory) -> Iterator[SftRow]:
        for segment in trajectory.segments:
            ids = segment.token_ids
            mask = segment.loss_mask
            self.max_row_tokens = max(self.max_row_tokens, len(ids))
            yield {"input_ids": ids, "loss_mask": mask, "labels": np.where(mask, ids, np.int32(IGNORED_LABEL))}

    def _build_chat_rows(self, group: Group, trajectory: Trajectory) -> Iterator[SftRow]:
        """Yield a row for each sequence of consecutive turns whose context was only appended to."""
        for conversation, message_indexes, turns in _split_turns(group, trajectory):
            messages = [decode_tool_calls(message) for message in conversation.messages]
            is_context_known = True
            for _, pairs in groupby(zip(message_indexes, turns, strict=True), lambda pair: pair[1].segment):
                row_indexes, row_turns = zip(*pairs, strict=True)
                for turn in row_turns:
                    if turn.condensed_results and not turn.rewritten:
                        is_context_known = False
                    for index, content in turn.rewritten.items():
                        messages[index] = messages[index] | {"content": content}
                reason = self._get_row_omission_reason(row_turns, is_context_known)
                if reason:
                    self._count_omission(f"rows {reason}")
                    continue
                start = row_indexes[0]
                end = row_indexes[-1] + 1
                columns = self._build_message_columns(messages[:start], messages[start:end])
                yield columns | {"tools": conversation.tools, "chat_template_kwargs": group.chat_template_kwargs}

    def _get_row_omission_reason(self, turns: Collection[Turn], is_context_known: bool) -> str | None:
        if not is_context_known:
            return "whose condensed context an earlier release did not record; token rows include it"
        if any(call.error == "malformed" for turn in turns for call in turn.tool_calls):
            return "with a malformed call"
        is_truncated = any(turn.finish_reason == "length" for turn in turns)
        if is_truncated and _TOKEN_LIMIT_STOP_REASONS.isdisjoint(self.stop_reasons):
            return "with a truncated completion after which the agent continued"
        return None

    def _build_message_columns(self, prompt: list[Message], completion: list[Message]) -> SftRow:
        if self.form == "chat":
            return {"prompt": prompt, "completion": completion}
        masked_prompt = [message | {"weight": 0} if message["role"] == "assistant" else message for message in prompt]
        return {"messages": masked_prompt + completion}

    def _register_row(self, row: SftRow) -> bool:
        """Record the digest of `row`. Return False if the row is a duplicate or cannot be serialized."""
        content = row | {name: list(map(_remove_call_ids, row[name])) for name in _MESSAGE_COLUMNS if name in row}
        try:
            digest = hashlib.blake2b(orjson.dumps(content, option=_CANONICAL_JSON_OPTIONS), digest_size=16).digest()
        except orjson.JSONEncodeError:  # One such row would prevent `datasets` from reading the file.
            self._count_omission("rows with an integer of over 64 bits, or nested too deeply")
            return False
        if digest in self._row_digests:
            self._count_omission("duplicate rows")
            return False
        self._row_digests.add(digest)
        return True


def _split_turns(group: Group, trajectory: Trajectory) -> Iterator[tuple[Conversation, list[int], list[Turn]]]:
    """Yield each conversation of `trajectory`, with the indexes of its sampled messages and with its turns."""
    for conversation_index, conversation in enumerate(conversations_of(group, trajectory)):
        after_prompt = enumerate(conversation.messages[conversation.prompt_messages :], conversation.prompt_messages)
        message_indexes = [index for index, message in after_prompt if message["role"] == "assistant"]
        turns = [turn for turn in trajectory.turns if turn.conversation == conversation_index]
        yield conversation, message_indexes, turns


def _remove_call_ids(message: Message) -> Message:
    """Return `message` without tool call ids, which some models and APIs generate at random."""
    return message | {"tool_call_id": None, "tool_calls": [call["function"] for call in message.get("tool_calls", ())]}


def _get_source_columns(group: Group, trajectory: Trajectory) -> SftRow:
    return {
        "task_id": group.task_id,
        "trajectory": trajectory.index,
        "reward": trajectory.reward,
        "stop_reason": trajectory.stop_reason,
        "metadata": msgspec.json.encode(group.metadata).decode(),
    }

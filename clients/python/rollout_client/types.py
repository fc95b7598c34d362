"""The data types that the service, its store and its clients share. Field names are part of the wire format."""

from typing import Any, Literal

import numpy as np
from msgspec import Struct

GROUP_FORMAT = 1
"""The version of the group format, in the store, on the wire and in files."""

# msgspec passes an annotation to the decoding hook after it has expanded type aliases. Since numpy 2.5,
# `numpy.typing.NDArray` is such an alias, so these annotations are written in their expanded form.
TokenIdArray = np.ndarray[tuple[Any, ...], np.dtype[np.int32]]
MaskArray = np.ndarray[tuple[Any, ...], np.dtype[np.uint8]]
FloatArray = np.ndarray[tuple[Any, ...], np.dtype[np.float32]]
Message = dict[str, Any]

StopReason = Literal["answered", "done", "max_turns", "max_turn_tokens", "max_context"]
TRUNCATING_STOP_REASONS: frozenset[StopReason] = frozenset({"max_turns", "max_turn_tokens", "max_context"})
GroupStatus = Literal["ok", "failed", "cancelled", "filtered", "stale"]
LogprobMode = Literal["processed", "raw", "greedy"]
CallError = Literal["malformed", "unknown_tool", "bad_arguments", "raised", "timeout", "not_run"]


class Failure(Struct):
    """The error that ended a trajectory or a group without tokens."""

    code: str
    message: str


class VersionSpan(Struct):
    """The policy version that sampled `token_ids[start:end]`."""

    start: int
    end: int
    version: int


class _ArrayStruct(Struct):
    """A struct whose equality compares numpy arrays by value."""

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and all(
            np.array_equal(getattr(self, name), getattr(other, name)) for name in self.__struct_fields__
        )


class TopLogprobs(_ArrayStruct):
    """The top `k` candidates of each trained token, most probable first. `reshape(-1, k)` gives one row per token."""

    k: int
    token_ids: TokenIdArray
    logprobs: FloatArray


class Segment(_ArrayStruct):
    """One training sequence. The arrays have equal length and include the prompt."""

    token_ids: TokenIdArray
    loss_mask: MaskArray
    logprobs: FloatArray
    prompt_length: int
    versions: list[VersionSpan]
    top: TopLogprobs | None = None
    hint_logprobs: FloatArray | None = None
    """Like `logprobs`, but conditioned on a prompt with the task's hint, under the weights of `hint_version`."""
    hint_version: int | None = None


class ToolCall(Struct):
    """The outcome of one tool call. Its arguments and result are in the messages, under the same id."""

    id: str
    name: str
    error: CallError | None = None
    duration_s: float = 0.0
    trimmed_chars: int = 0
    condensed_chars: int = 0
    """The number of characters that condensing removed from the result."""


class Turn(Struct):
    """One completion of the model: `segments[segment].token_ids[start:end]`."""

    segment: int
    start: int
    end: int
    finish_reason: Literal["stop", "length"]
    prompt_digest: int
    """CRC-32 of the prompt that the engine received, as little-endian int32."""
    tool_calls: list[ToolCall] = []
    reward: float | None = None
    requests: int = 1
    """The number of engine requests for this turn: more than one after an abort or a retry."""
    condensed_results: int = 0
    """The number of earlier tool results condensed to free context for this turn, which then starts a segment."""
    wait_s: float = 0.0
    generate_s: float = 0.0
    cached_tokens: int | None = None
    """The number of prompt tokens that hit the prefix cache, if the engine reports it."""
    rewritten: dict[int, str] = {}
    """With `condensed_results`: the content of each rewritten message from this turn on, by message index."""
    continued: bool = False
    """Whether the environment's text was appended to this turn's message as inline feedback."""
    conversation: int = 0
    """An index into the trajectory's `conversations`."""


class Conversation(Struct):
    """One linear message history of an agent. Each assistant message after the prompt is a turn."""

    messages: list[Message]
    tools: list[dict[str, Any]] = []
    prompt_messages: int = 0


class Trajectory(Struct, kw_only=True):
    """The record of one episode."""

    index: int
    status: Literal["ok", "failed"]
    error: Failure | None = None
    attempts: int = 1
    stop_reason: StopReason | None = None
    truncated: bool = False
    reward: float | None = None
    reward_parts: dict[str, float] = {}
    advantage: float | None = None
    duration_s: float = 0.0
    score_s: float = 0.0
    messages: list[Message] = []
    prompt_messages: int = 0
    """The number of messages in the first prompt."""
    turns: list[Turn] = []
    segments: list[Segment] = []
    conversations: list[Conversation] = []
    """All conversations of an agent; `messages` repeats the one with the last turn. Empty for the tool loop."""
    usage: dict[str, int] = {}
    """The token counts that a chat API reported."""


class Group(Struct, kw_only=True):
    """A task's result: its `n` trajectories, with what is needed to interpret them."""

    format: int = GROUP_FORMAT
    seq: int = 0
    task_id: str
    status: GroupStatus
    error: Failure | None = None
    metadata: dict[str, Any] = {}
    env: str | None = None
    tools: list[dict[str, Any]] = []
    sampling: dict[str, Any] = {}
    logprob_mode: LogprobMode | None = None
    context: Literal["append", "rerender"] = "append"
    chat_template_kwargs: dict[str, Any] = {}
    max_context_tokens: int | None = None
    fingerprint: str | None = None
    date: str | None = None
    """The date and time that were passed to the chat template."""
    tokenless: bool = False
    """Whether a chat API generated the group, which then has messages and rewards but no segments."""
    policy: str | None = None
    """The name of the policy that the group was sampled from."""
    model: str | None = None
    """The served model or LoRA adapter of that policy when the last episode ended."""
    trajectories: list[Trajectory] = []


def conversations_of(group: Group, trajectory: Trajectory) -> list[Conversation]:
    """Return the list that `Turn.conversation` indexes, whether an agent or the tool loop ran `trajectory`."""
    return trajectory.conversations or [Conversation(trajectory.messages, group.tools, trajectory.prompt_messages)]


class Receipt(Struct):
    """The response to a submission."""

    task_ids: list[str]
    duplicates: list[str]
    cursor: int
    """The run's last `seq` before this submission: the new tasks' groups come after it."""
    run_id: str


class Page(Struct):
    """Consecutive groups of a run's log."""

    groups: list[Group]
    cursor: int
    pending: int
    ended: bool
    """Whether the run is closed and no group follows this page."""
    run_id: str


class TaskState(Struct):
    """The state of one task, with its group once it has finished."""

    task_id: str
    state: Literal["queued", "running", "finished"]
    group: Group | None = None


class RunInfo(Struct, kw_only=True):
    """The counters, settings and statistics of a run."""

    name: str
    run_id: str
    closed: bool
    submitted: int
    pending: int
    cursor: int
    """The last `seq`, which is also the number of finished tasks."""
    acked: int
    keep_after: int | None
    expired: int
    unacked_bytes: int
    max_staleness: int | None
    max_ahead: int | None
    drop_uniform: bool
    priority: float
    policy: str = "default"
    stats: dict[str, float]
    blocker: str | None = None
    """Why its pending tasks cannot progress. Only `Client.info` sets this."""


class PolicyInfo(Struct):
    """The state of one policy."""

    version: int
    paused: bool
    model: str | None
    weights: str | None
    in_flight: int
    name: str = "default"
    base_weights: str | None = None
    """The directory of the full weights, if the service has loaded them. An adapter in `weights` applies to them."""
    problem: str | None = None
    """Why no engine samples from the policy, apart from a pause."""
    fingerprint: str | None = None
    """Changes with the service's model and with each weight update, even one that repeats a version."""

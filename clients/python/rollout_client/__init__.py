"""The Python client of rollout-service: it submits tasks and streams validated groups of trajectories."""

from .arrays import Arrays, Origin, pack, pad
from .batches import Batch, BatchShard
from .client import AsyncClient, Client
from .errors import BatchError, FormatError, InvariantError, RolloutError, ServiceError, Unreachable
from .invariants import check_group
from .merge import Merged, Step, merge_steps, token_rewards
from .types import (
    Conversation,
    Failure,
    Group,
    Page,
    PolicyInfo,
    Receipt,
    RunInfo,
    Segment,
    TaskState,
    ToolCall,
    TopLogprobs,
    Trajectory,
    Turn,
    VersionSpan,
    conversations_of,
)
from .wire import read_groups, write_groups

__all__ = [
    "Arrays",
    "AsyncClient",
    "Batch",
    "BatchError",
    "BatchShard",
    "Client",
    "Conversation",
    "Failure",
    "FormatError",
    "Group",
    "InvariantError",
    "Merged",
    "Origin",
    "Page",
    "PolicyInfo",
    "Receipt",
    "RolloutError",
    "RunInfo",
    "Segment",
    "ServiceError",
    "Step",
    "TaskState",
    "ToolCall",
    "TopLogprobs",
    "Trajectory",
    "Turn",
    "Unreachable",
    "VersionSpan",
    "check_group",
    "conversations_of",
    "merge_steps",
    "pack",
    "pad",
    "read_groups",
    "token_rewards",
    "write_groups",
]

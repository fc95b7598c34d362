"""A task, resolved against the model and the engines."""

from dataclasses import dataclass
from typing import NamedTuple

from ..chat import ChatModel, PromptRenderer
from ..engines import EnginePool
from ..engines.scheduler import ScheduledGroup
from ..policy.gate import PolicyGate
from ..task import ContextMode, Task
from .condensing.blocks import SummaryCache


class SamplingTarget(NamedTuple):
    """Where turns are sampled: `engines` serve `model`, with the weights of the policy at `gate`."""

    model: ChatModel
    engines: EnginePool
    gate: PolicyGate


@dataclass(frozen=True)
class EpisodeConfig:
    """The values that all episodes of one task share."""

    task: Task
    seed: int
    context: ContextMode
    max_context_tokens: int
    stop_ids: tuple[int, ...]
    renderer: PromptRenderer
    target: SamplingTarget
    scheduled_group: ScheduledGroup
    summaries: SummaryCache | None = None

"""The interface through which the rest of the service uses token engines and chat APIs alike."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple, Protocol

from rollout_client.types import Group

from ..chat import ChatModel
from ..engines.scheduler import RunShare
from ..engines.status import PoolStatus
from ..envs.spec import EnvironmentSpec
from ..episode import Episode
from ..episode.condensing.blocks import SummaryCache
from ..policy.state import Policy
from ..runtime.deadline import Deadline
from ..task import Task

BackgroundLoop = Callable[[], Coroutine[Any, Any, None]]


class PreparedTask(NamedTuple):
    """A task whose episodes are ready to be run."""

    task: Task
    create_episode: Callable[[int, Deadline], Episode]
    """Creates an attempt of the episode with this index."""
    group: Group
    """The result, so far without trajectories."""
    model: ChatModel | None = None
    summaries: SummaryCache | None = None


class GenerationBackend(Protocol):
    """Creates the episodes of tasks, and reports on the servers that sample them."""

    fingerprint: str
    """Identifies the tokenizer and chat template. Replicas on one store must have the same."""
    available: asyncio.Event
    """Set while the backend can sample."""

    def validate_task(self, task: Task, environment: EnvironmentSpec) -> None:
        """Raise InvalidFieldError if the backend cannot run `task` in `environment`."""

    def prepare_task(self, task_id: str, task: Task, environment: EnvironmentSpec, run: RunShare) -> PreparedTask:
        """Resolve a valid `task` of `run`. The backend must have been available at least once."""

    def can_serve(self, policy_name: str) -> bool:
        """Return whether a reachable server is known to hold the policy's current version."""

    def get_model_name(self, policy: Policy) -> str | None:
        """Return the name under which the model or adapter of `policy` is served."""

    async def wait_until_idle(self, policy_name: str, abort: bool) -> None:
        """Return when no generation of a paused policy is in flight. With `abort`, end them early."""

    def drop_requests(self) -> None:
        """Cancel the generations in flight. Each is sent again when the gate is open."""

    def get_status(self) -> PoolStatus: ...

    def get_background_loops(self) -> dict[str, BackgroundLoop]:
        """Return, by name and in start order, the loops that must run while the backend is in use."""

    async def aclose(self) -> None: ...

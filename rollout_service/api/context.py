"""The components that the routes use."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from ..backends import GenerationBackend
from ..chat import ChatModel
from ..cluster import EngineMembership, Heartbeat, Lease, PolicyController, PolicyUpdater, StatePropagator
from ..envs.registry import EnvironmentRegistry
from ..errors import ApiError
from ..monitoring import Monitor
from ..policy.gate import PolicyRegistry
from ..runtime.supervisor import TaskSupervisor
from ..settings import Settings
from ..store import Store
from ..task import Task


@dataclass(frozen=True)
class ApiContext:
    """The components of one service. `model` and `membership` are None if its backend is a chat API."""

    settings: Settings
    store: Store
    model: ChatModel | None
    backend: GenerationBackend
    membership: EngineMembership | None
    environments: EnvironmentRegistry
    validate_task: Callable[[Task], None]
    controller: PolicyController
    policies: PolicyRegistry
    updater: PolicyUpdater
    propagator: StatePropagator
    lease: Lease
    heartbeat: Heartbeat
    monitor: Monitor
    supervisor: TaskSupervisor


async def _get_context(request: Request) -> ApiContext:
    context: ApiContext = request.app.state.context
    # A request that waited while this replica was frozen has been retried elsewhere. A late `resume` is a rollback.
    if context.lease.is_expired and request.method != "GET":
        raise ApiError(503, "store_unavailable", "this replica's lease in the store has expired; try again")
    return context


Context = Annotated[ApiContext, Depends(_get_context)]

"""Keeps this replica's pool in step with the engines that were added and removed through the API."""

import asyncio
from collections.abc import Callable

from ..engine_spec import EngineSpec, parse_engine_url
from ..engines import Engine, EnginePool
from ..engines.handle import EngineHandle
from ..store.policy import ControlState


class EngineMembership:
    """Adds engines from `create_engine` to `pool`, and removes them."""

    def __init__(self, pool: EnginePool, create_engine: Callable[[EngineSpec], Engine]) -> None:
        self._pool = pool
        self._create_engine = create_engine
        self._removals: set[tuple[EngineHandle, bool]] = set()

    def get_engine_names(self) -> list[str]:
        return [handle.engine.name for handle in self._pool.handles]

    def create_engine(self, url: str) -> Engine:
        return self._create_engine(parse_engine_url(url))

    async def check_engine(self, engine: Engine) -> None:
        """Raise SetupError if `engine` is up and incompatible with the pool."""
        await self._pool.check_engine(engine)

    def initialize(self, state: ControlState) -> None:
        """Exclude the configured engines that were removed earlier. Call this before the pool runs."""
        self._pool.exclude_engines(state.removed_engines.keys())

    def apply(self, state: ControlState, task_group: asyncio.TaskGroup, on_removed: Callable[[], None]) -> None:
        """Add the new engines of `state`. Removals run in `task_group`, and each then calls `on_removed`."""
        handles = {handle.engine.name: handle for handle in self._pool.handles}
        for name, url in state.added_engines.items():
            if name not in handles:
                self._pool.add_engine(self.create_engine(url))
        for name, drain in state.removed_engines.items():
            if name in handles and (handles[name], drain) not in self._removals:
                self._removals.add((handles[name], drain))
                task_group.create_task(self._remove_engine(handles[name], drain, on_removed))

    async def _remove_engine(self, handle: EngineHandle, drain: bool, on_removed: Callable[[], None]) -> None:
        await self._pool.remove_engine(handle, drain)
        self._removals.remove((handle, drain))
        on_removed()

"""A whole service on the test's event loop, with a scripted engine."""

import contextlib
import tempfile
from dataclasses import dataclass

import httpx

from rollout_client import AsyncClient
from rollout_service.app import Service
from rollout_service.engines import EnginePool
from rollout_service.envs.spec import EnvironmentSpec
from rollout_service.settings import Settings
from rollout_service.testing import ScriptedVllm
from tests.support.models import (
    load_qwen_template,
)

# Tests should not wait for the intervals that suit a real cluster.
EnginePool.health_check_interval_s = 0.1
EnginePool.initial_backoff_s = 0.002


def make_script(*turns):
    """Return a script whose completions are `turns` in order, and then the last one again."""
    return lambda turn: turns[min(turn.text.count("<|im_start|>assistant") - 1, len(turns) - 1)]


@dataclass
class ServiceHarness:
    """A running service with its engine, a client for the run `test`, and a plain HTTP client."""

    service: Service
    engine: ScriptedVllm
    client: AsyncClient
    http: httpx.AsyncClient

    @property
    def store(self):
        return self.service.store

    @property
    def policy(self):
        return self.service.policies.get_gate("default").policy

    @property
    def engine_handles(self):
        return self.service.backend.pool.handles

    @property
    def episode_count(self):
        """The episodes that the service is running."""
        return self.service.dispatcher.episode_count

    @property
    def admitted_episode_count(self):
        """The episodes that hold blocks of a KV cache."""
        return sum(len(cache.episodes) for cache in self.service.backend.scheduler.caches)

    async def run_group(self, prompt="Go.", **task):
        (group,) = await self.client.rollout([{"prompt": prompt, **task}])
        return group

    async def run_episode(self, prompt="Go.", **task):
        group = await self.run_group(prompt, **task)
        assert group.trajectories, group.error
        return group.trajectories[0]


@contextlib.asynccontextmanager
async def start_service(
    script=lambda _: "Done.", envs=None, *, model=None, engine=None, ready=True, name="given", **settings
):
    """`envs` maps names to classes. The setting `env` takes targets and tables, as the config file does."""
    model = model or load_qwen_template()
    async with contextlib.AsyncExitStack() as stack:
        engine = engine or await stack.enter_async_context(ScriptedVllm(model, script))
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        defaults = {"store": f"sqlite:///{directory}/test.db", "port": 0, "drain_s": 0, "model": name}
        urls = [server.url for server in (engine if isinstance(engine, list) else [engine])]
        service = Service(Settings(**defaults | {"engine": urls} | settings), model)
        await stack.enter_async_context(service.running())
        service.environments.update({name: EnvironmentSpec(name, cls) for name, cls in (envs or {}).items()})
        if ready:
            await service.wait_until_ready()
        key = settings.get("api_key")
        client = await stack.enter_async_context(AsyncClient(service.url, "test", api_key=key, patience_s=5))
        http = await stack.enter_async_context(httpx.AsyncClient(base_url=service.url, timeout=60))
        yield ServiceHarness(service, engine, client, http)

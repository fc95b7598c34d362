"""Builds the service's components, and starts and stops them in order."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Coroutine
from typing import Any

from .api import ApiContext
from .api.server import create_listener, get_listener_url, serve_api
from .backends import ChatApiBackend, GenerationBackend, TokenBackend
from .chat import ChatModel
from .cluster import (
    CapacityAllocator,
    ClusterLocks,
    EngineMembership,
    Heartbeat,
    Lease,
    PolicyController,
    PolicyUpdater,
    StatePropagator,
    StoreMaintenance,
    WeightSynchronizer,
    get_engine_key,
)
from .engine_spec import EngineKind
from .envs.executors.base import wait_for_closes
from .envs.registry import open_environments
from .errors import SetupError, register_secrets
from .monitoring import Monitor
from .policy.gate import PolicyRegistry
from .runtime.file_limit import raise_file_limit
from .runtime.supervisor import TaskSupervisor, cancel_task
from .runtime.throttle import EventLoopThrottle
from .settings import Settings
from .store import Store, StoreUnavailableError
from .worker import GroupPublisher, GroupRunner, TaskDispatcher

log = logging.getLogger(__name__)


class Service:
    """One replica. `model` replaces the one that `settings.model` names, which is otherwise loaded here."""

    def __init__(self, settings: Settings, model: ChatModel | None = None) -> None:
        register_secrets(*settings.get_secrets())
        self.settings = settings
        self.model: ChatModel | None = None
        """None if the backend is a chat API."""
        if not settings.uses_engine(EngineKind.CHAT_API):
            self.model = model or ChatModel.load(settings.model, settings.chat_template, settings.family)
        self.url = ""
        self.supervisor = TaskSupervisor()
        self.policies = PolicyRegistry()
        self._throttle = EventLoopThrottle()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Serve inside this context. The exit drains, and raises the error of a background task that failed."""
        settings = self.settings
        raise_file_limit(settings.max_episodes)
        async with contextlib.AsyncExitStack() as stack:  # It stops the components in the reverse order.

            async def supervise(name: str, loop: Coroutine[Any, Any, None]) -> None:
                await stack.enter_async_context(self.supervisor.supervise(name, loop))

            self.store = stack.enter_context(contextlib.closing(Store(settings.store, settings.lease_s)))
            listener = stack.enter_context(create_listener(settings.host, settings.port))
            self.url = get_listener_url(listener, settings.host)
            self.backend = self._create_backend()
            stack.push_async_callback(self.backend.aclose)
            self.environments = await stack.enter_async_context(open_environments(settings.env))
            runner = GroupRunner(settings, self.backend, self.policies, self._throttle, self.environments)
            stack.push_async_callback(runner.aclose)
            context = self._create_api_context(runner)
            self._controller = context.controller
            self.heartbeat = context.heartbeat
            self.monitor = context.monitor
            publisher = GroupPublisher(self.store, self.monitor.record_group)
            maintenance = StoreMaintenance(self.store, self.heartbeat, settings.retention_s, self.monitor.record_group)
            self.dispatcher = TaskDispatcher(
                settings, self.store, self.heartbeat, runner, publisher, self._throttle, self.backend, self.policies
            )

            try:
                await self.heartbeat.start()
            except StoreUnavailableError as error:
                raise SetupError(f"--store: cannot write to it: {error}") from None
            stack.push_async_callback(context.lease.release)
            await maintenance.recover_dead_replicas()
            for name, loop in self.backend.get_background_loops().items():
                await supervise(name, loop())
            await stack.enter_async_context(serve_api(context, listener))
            await supervise("the monitor", self.monitor.run())
            await supervise("the store's listener", self.store.listen())
            await supervise("the policy controller", context.controller.run_update_loop())
            await supervise("the heartbeat", self.heartbeat.run())
            await supervise("the lease expiry loop", self.heartbeat.run_expiry_loop())
            await supervise("the publisher", publisher.run())
            await supervise("the claim revocation loop", self.dispatcher.run_revocation_loop())
            await supervise("the replica recovery loop", maintenance.run_recovery_loop())
            await supervise("the retention loop", maintenance.run_retention_loop())
            stack.push_async_callback(self._drain)
            await supervise("the dispatcher", self.dispatcher.run_dispatch_loop())
            stack.callback(self.supervisor.start_draining)
            log.info("listening on %s", self.url)
            yield
        if self.supervisor.failure:
            raise self.supervisor.failure

    async def wait_until_ready(self) -> None:
        """Return once an engine is up and its weights have been checked, or a stop is requested."""
        await self.run_until_stopped(self.backend.available.wait())
        while self._controller.is_synchronizing and not self.supervisor.stop_requested.is_set():
            await asyncio.sleep(0.005)

    async def run_until_stopped(self, coroutine: Coroutine[Any, Any, object]) -> None:
        """Run `coroutine`, and cancel it if a stop is requested first."""
        task = asyncio.create_task(coroutine)
        stop_waiter = asyncio.create_task(self.supervisor.stop_requested.wait())
        try:
            await asyncio.wait([task, stop_waiter], return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                task.result()
        finally:
            await cancel_task(stop_waiter)
            await cancel_task(task)

    def _create_backend(self) -> GenerationBackend:
        if self.model is None:
            return ChatApiBackend(self.settings.engine[0].url, self.settings)
        return TokenBackend(self.settings, self.model, self.policies, self._throttle, self.store.shared)

    def _create_api_context(self, runner: GroupRunner) -> ApiContext:
        settings = self.settings
        store = self.store
        backend = self.backend
        membership = None
        allocator = None
        synchronizer = None
        locks = ClusterLocks(store)
        if isinstance(backend, TokenBackend):
            membership = EngineMembership(backend.pool, backend.create_engine)
            backend.pool.set_isolation_lock(functools.partial(locks.hold, "crash isolation"))
            get_key = functools.partial(get_engine_key, settings, store)
            synchronizer = WeightSynchronizer(backend.pool, self.policies, store, locks, settings.weights_root, get_key)
            if store.shared:
                allocator = CapacityAllocator(
                    backend.scheduler, store.replica_id, get_key, backend.pool.admit_waiting_episodes
                )
        controller = PolicyController(store, self.policies, backend, membership, synchronizer)
        propagator = StatePropagator(store, controller, self.supervisor)
        lease = Lease(store, self.policies, settings.lease_s, backend.fingerprint)
        return ApiContext(
            settings=settings,
            store=store,
            model=self.model,
            backend=backend,
            membership=membership,
            environments=self.environments,
            validate_task=runner.validate_task,
            controller=controller,
            policies=self.policies,
            updater=PolicyUpdater(settings, store, locks, propagator, synchronizer),
            propagator=propagator,
            lease=lease,
            heartbeat=Heartbeat(store, lease, backend, controller, allocator, self.supervisor),
            monitor=Monitor(
                settings, store, backend, self.policies, self.environments, lambda: self.dispatcher.episode_count
            ),
            supervisor=self.supervisor,
        )

    async def _drain(self) -> None:
        can_finish = not (self.supervisor.failure or all(policy.paused for policy in self.policies))
        await self.dispatcher.drain(self.settings.drain_s if can_finish else 0)
        await wait_for_closes(1)

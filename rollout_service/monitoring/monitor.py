"""One replica's monitor. It counts the stored groups, polls the engines and runs, and sends notifications."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import GaugeMetricFamily

from rollout_client.types import Group

from ..backends import GenerationBackend
from ..engines.status import EngineStatus
from ..envs.spec import EnvironmentSpec
from ..policy.gate import PolicyRegistry
from ..policy.state import DEFAULT_POLICY
from ..settings import Settings
from ..store import Store, StoreUnavailableError, alerts
from .alert_rules import BrokenToolRule, FailureRule, Notification, OutageRule, PauseRule, StallRule
from .blockers import describe_blocker
from .metrics import GroupMetrics
from .notifications import NotificationChannel

log = logging.getLogger(__name__)
_LAG_INTERVAL_S = 0.1
_LAG_BUCKETS_S = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class Monitor:
    """Owns the Prometheus `registry` and the notification channels. `get_episode_count` gives those in flight."""

    poll_interval_s = 5.0
    outage_threshold_s = 30.0

    def __init__(
        self,
        settings: Settings,
        store: Store,
        backend: GenerationBackend,
        policies: PolicyRegistry,
        environments: Mapping[str, EnvironmentSpec],
        get_episode_count: Callable[[], int],
    ) -> None:
        self._settings = settings
        self._store = store
        self._backend = backend
        self._policies = policies
        self._environments = environments
        self._get_episode_count = get_episode_count
        self._failure_rule = FailureRule()
        self._broken_tool_rule = BrokenToolRule(settings.notify_every_s)
        self._outage_rule = OutageRule()
        self._stall_rule = StallRule(settings.stall_s)
        self._pause_rule = PauseRule(settings.stall_s)
        self._blockers: dict[str, tuple[str, int, float]] = {}
        """By run id: its blocker, its number of finished tasks, and when that should be logged."""
        self._runs: list[alerts.RunProgress] = []

        disable_created_metrics()  # type: ignore[no-untyped-call]  # They would double the number of series.
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self._group_metrics = GroupMetrics(self.registry, environments)
        self._event_loop_lag = Histogram(
            "rollout_event_loop_lag_seconds",
            "How late a timer of 0.1 s fires.",
            registry=self.registry,
            buckets=_LAG_BUCKETS_S,
        )
        counter = Counter("rollout_notifications", "Messages to `notify` URLs.", ["result"], registry=self.registry)
        counters = {result: counter.labels(result) for result in ("sent", "failed")}
        self._channels = [
            NotificationChannel(
                f"notify[{index}]",
                url.get_secret_value(),
                store,
                settings.notify_every_s,
                lambda result: counters[result].inc(),
            )
            for index, url in enumerate(settings.notify)
        ]

    def record_group(self, run_name: str, group: Group) -> None:
        """Count `group`. Call this once for each group, when it is stored."""
        self._group_metrics.record_group(group)
        env_label = self._group_metrics.get_env_label(group)
        if env_label in self._environments:
            tools = self._environments[env_label].tools
            notifications = self._broken_tool_rule.evaluate(run_name, env_label, tools, group, time.monotonic())
            for notification in notifications:
                log.warning("%s", notification.body)
            self._notify(notifications)
        if self._channels:
            self._notify(self._failure_rule.evaluate(run_name, env_label, group, time.monotonic()))

    async def run(self) -> None:
        loops = (self._run_lag_loop, self._run_outage_loop, self._run_stall_loop)
        async with asyncio.TaskGroup() as task_group:
            for loop in (*loops, *(channel.run for channel in self._channels)):
                task_group.create_task(loop())

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Yield the gauges. The registry calls this at each scrape."""
        status = self._backend.get_status()
        policy = self._policies.get_gate(DEFAULT_POLICY).policy
        for name, description, value in (
            ("episodes_in_flight", "Episodes that this replica is running.", self._get_episode_count()),
            ("episodes_limit", "The setting max_episodes.", self._settings.max_episodes),
            ("episodes_held_back", "Episodes that wait for an engine's capacity.", status.waiting_episode_count),
            ("policy_version", "The version that new tokens get.", policy.version),
            ("policy_paused", "1 while the policy is paused.", policy.paused),
            ("pending_tasks", "Unfinished tasks in the store.", sum(run.pending for run in self._runs)),
            ("unacked_bytes", "Unacknowledged groups in the store.", sum(run.unacked_bytes for run in self._runs)),
            ("stalled_runs", "Runs that have finished no task for stall_s.", len(self._stall_rule.stalled_runs)),
        ):
            yield GaugeMetricFamily(f"rollout_{name}", description, value)
        engine_gauges: tuple[tuple[str, str, Callable[[EngineStatus], float]], ...] = (
            ("engine_up", "1 while the engine accepts requests.", lambda engine: engine.is_up),
            ("engine_requests", "Generations in flight.", lambda engine: engine.request_counts.total()),
            ("engine_fill_ratio", "The fraction of its capacity that this replica's episodes use.", _get_fill_ratio),
        )
        for name, description, get_value in engine_gauges:
            yield _make_gauge(
                name, description, "engine", {engine.name: get_value(engine) for engine in status.engines}
            )
        stuck_calls = {name: environment.limiter.stuck_call_count for name, environment in self._environments.items()}
        yield _make_gauge("stuck_calls", "Calls that are still running after their timeout.", "env", stuck_calls)

    def _notify(self, notifications: Iterable[Notification]) -> None:
        for notification in notifications:
            for channel in self._channels:
                channel.enqueue(notification)

    async def _run_lag_loop(self) -> None:
        while True:
            expected_time = time.monotonic() + _LAG_INTERVAL_S
            await asyncio.sleep(_LAG_INTERVAL_S)
            self._event_loop_lag.observe(max(0, time.monotonic() - expected_time))

    async def _run_outage_loop(self) -> None:
        startup_threshold_s = max(self.outage_threshold_s, self._settings.stall_s)
        while True:
            engines = self._backend.get_status().engines
            now = time.monotonic()
            self._notify(self._outage_rule.evaluate(engines, now, self.outage_threshold_s, startup_threshold_s))
            await asyncio.sleep(self.poll_interval_s)

    def _log_blockers(self) -> None:
        """Log once why a run cannot progress, when it has finished no task for `outage_threshold_s`."""
        now = time.monotonic()
        previous = self._blockers
        self._blockers = {}
        for run in self._runs:
            blocker = describe_blocker(run, self._policies, self._backend)
            if blocker:
                entry = previous.get(run.run_id)
                log_time = entry[2] if entry and entry[:2] == (blocker, run.finished) else now + self.outage_threshold_s
                if now >= log_time:
                    log.warning("run %s cannot progress: %s", run.name, blocker)
                    log_time = math.inf
                self._blockers[run.run_id] = blocker, run.finished, log_time

    async def _run_stall_loop(self) -> None:
        interval_s = min(self.poll_interval_s, self._settings.stall_s)
        while True:
            with contextlib.suppress(StoreUnavailableError):
                self._runs = await self._store.read(alerts.get_run_progress, self._settings.max_unacked_bytes)
            self._log_blockers()
            self._notify(self._pause_rule.evaluate(self._policies, self._runs, time.monotonic()))
            # An outage of all engines has its own notification.
            engines = self._backend.get_status().engines
            are_engines_idle = bool(engines) and all(not engine.is_up or engine.is_paused for engine in engines)
            self._notify(
                self._stall_rule.evaluate(
                    self._runs, interval_s, are_engines_idle or all(policy.paused for policy in self._policies)
                )
            )
            await asyncio.sleep(interval_s)


def _get_fill_ratio(engine: EngineStatus) -> float:
    capacity_blocks = sum(cache.capacity_blocks for cache in engine.caches)
    return sum(cache.used_blocks for cache in engine.caches) / max(1, capacity_blocks)


def _make_gauge(name: str, description: str, label: str, values: Mapping[str, float]) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(f"rollout_{name}", description, labels=[label])
    for label_value, value in values.items():
        gauge.add_metric([label_value], value)
    return gauge

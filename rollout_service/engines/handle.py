"""One engine in the pool: its health, the weights that it is known to hold, and its requests in flight."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field

from ..errors import SetupError
from ..policy.state import Policy
from ..runtime.deadline import Deadline
from ..runtime.supervisor import wait_for_event
from .circuit_breaker import CircuitBreaker
from .protocol import (
    Engine,
    EngineBusyError,
    EngineError,
    EngineInfo,
    EngineRejectedError,
    GenerationOutput,
    GenerationRequest,
    WeightMismatchError,
)

log = logging.getLogger(__name__)
_ABORT_TIMEOUT_S = 3.0
_IDLE_POLL_INTERVAL_S = 0.01
_PROCESS_CHECK_INTERVAL_S = 0.05


@dataclass(frozen=True, slots=True)
class HeldWeights:
    """What an engine is known to hold. The default knows of nothing."""

    salts: Mapping[str, str] = field(default_factory=dict)
    """By policy name, the salt of the epoch that the engine holds."""
    label: str | None = None
    """The weight label that its responses must carry, or None if the service cannot read the label."""
    is_initial: bool = True
    """Whether its base weights are those that it starts with."""
    process_start_time: float | None = None
    """Set if only the start time of its process shows that it has not restarted."""
    problem: str | None = None
    """Why it lacks a policy's current version."""


@dataclass(eq=False, slots=True)
class InflightRequest:
    """A request that has been sent to an engine, with its own `timeout` and its episode's `deadline`."""

    policy_name: str
    timeout: asyncio.Timeout
    deadline: Deadline
    is_dropped: bool = False

    def drop(self) -> None:
        """Cancel the request, so that it is sent again. This does not count as a failed attempt."""
        if not self.timeout.expired():
            self.is_dropped = True
            self.timeout.reschedule(0)

    def exclude_time(self, seconds: float) -> None:
        """Extend both timeouts by `seconds`."""
        if not (self.is_dropped or self.timeout.expired()):
            self.timeout.reschedule((self.timeout.when() or 0) + seconds)
            self.deadline.exclude_time(seconds)


class EngineHandle:
    """Sends requests to `engine`, and tracks whether it is usable.

    If `is_required`, an engine that is incompatible when it is first reached stops the service.
    """

    def __init__(self, engine: Engine, is_required: bool) -> None:
        self.engine = engine
        self.info: EngineInfo | None = None
        self.problem: str | None = "the first connection checks have not finished"
        """Why the engine is unusable, or None while it accepts requests."""
        self.is_paused = False
        self.is_draining = False
        self.inflight_requests: set[InflightRequest] = set()
        self.outage_count = 0
        self.circuit_breaker = CircuitBreaker()
        self.held_weights = HeldWeights()
        self.weight_check_requested = asyncio.Event()
        self._is_required = is_required
        self._reservation_count = 0
        self._reservation_lock = asyncio.Lock()
        self._unreserved = asyncio.Event()
        self._check_requested = asyncio.Event()
        self._check_waiters: list[asyncio.Future[None]] = []
        self._process_check_lock = asyncio.Lock()
        self._last_process_check: tuple[float, float | None] = (-math.inf, None)
        """When the last check of the process began, and the start time that it read."""

    @property
    def is_usable(self) -> bool:
        return not (self.problem or self.is_draining)

    @property
    def is_reserved(self) -> bool:
        """Whether a request is waiting to run alone, or is doing so."""
        return self._reservation_count > 0

    @contextlib.asynccontextmanager
    async def reserve(self) -> AsyncIterator[None]:
        """Enter when no request is in flight. Others must `wait_until_unreserved` before they are sent."""
        self._reservation_count += 1
        try:
            async with self._reservation_lock:
                await self.wait_until_idle(None, abort=False)
                yield
        finally:
            self._reservation_count -= 1
            if not self._reservation_count:
                self._unreserved.set()

    async def wait_until_unreserved(self) -> None:
        while self.is_reserved:
            self._unreserved.clear()
            await self._unreserved.wait()

    async def generate(
        self, request: GenerationRequest, policy: Policy, rank: int | None, timeout_s: float, deadline: Deadline
    ) -> GenerationOutput:
        """Send one request. Raise EngineBusyError if it is dropped, and EngineError after `timeout_s`."""
        inflight = InflightRequest(policy.name, asyncio.timeout(timeout_s), deadline)
        try:
            async with inflight.timeout:
                self.inflight_requests.add(inflight)
                return await self.engine.generate(request, policy, rank)
        except TimeoutError:
            if inflight.is_dropped:
                raise EngineBusyError("the request was dropped") from None
            raise EngineError(f"no response within generation_timeout_s ({timeout_s:g} s)") from None
        finally:
            self.inflight_requests.discard(inflight)

    async def run_health_loop(
        self,
        interval_s: float,
        check_info: Callable[[EngineInfo], None],
        on_change: Callable[[], None],
    ) -> None:
        """Connect, check the engine every `interval_s`, and reconnect after an outage, until cancelled.

        `check_info` raises SetupError for an incompatible engine. `on_change` follows a change of `problem`.
        """
        last_check_time = time.monotonic()
        try:
            while True:
                self._check_requested.clear()
                waiter_count = len(self._check_waiters)
                previous_problem = self.problem
                if self.problem:
                    self.problem = await self._connect(check_info)
                else:
                    await self._check_health(time.monotonic() - last_check_time)
                if self.problem != previous_problem:
                    name = self.engine.name
                    log.info(f"waiting for {name}: {self.problem}" if self.problem else f"{name} is up")
                    self.invalidate_weights()
                    on_change()
                # A caller that arrived during a successful check needs a check that began after its own failure.
                self._wake_check_waiters(len(self._check_waiters) if self.problem else waiter_count)
                last_check_time = time.monotonic()
                is_interrupted = self.problem or self.is_paused
                await wait_for_event(self._check_requested, interval_s / 4 if is_interrupted else interval_s)
        finally:
            self.problem = "it has been disconnected"
            self._record_outage()
            self._wake_check_waiters(len(self._check_waiters))
            await self.engine.disconnect()

    def set_held_weights(self, held_weights: HeldWeights) -> None:
        self.held_weights = held_weights

    def invalidate_weights(self) -> None:
        """Forget what the engine holds, and request a new check."""
        self.held_weights = HeldWeights()
        self.weight_check_requested.set()

    async def confirm_process(self, start_time: float) -> None:
        """Raise WeightMismatchError unless a check that begins after this call finds a process with `start_time`.

        Concurrent callers share one check.
        """
        call_time = time.monotonic()
        async with self._process_check_lock:
            if self._last_process_check[0] <= call_time:
                await asyncio.sleep(max(0, self._last_process_check[0] + _PROCESS_CHECK_INTERVAL_S - time.monotonic()))
                check_time = time.monotonic()
                try:
                    self._last_process_check = check_time, await self.engine.fetch_process_start_time()
                except EngineError:
                    self._last_process_check = check_time, None
        if self._last_process_check[1] != start_time:
            raise WeightMismatchError("its process is not the one that received the weights")

    async def has_stayed_healthy(self, outage_count: int) -> bool:
        """Return whether a new health check passes, with no outage since the engine had `outage_count` of them."""
        if self.outage_count == outage_count and not self.problem:
            waiter = asyncio.get_running_loop().create_future()
            self._check_waiters.append(waiter)
            self._check_requested.set()
            await waiter
        return self.outage_count == outage_count and not self.problem

    async def wait_until_idle(self, policy_name: str | None, abort: bool) -> None:
        """Return when no request of a policy, or of any if `policy_name` is None, is in flight.

        With `abort`, end them early. The caller must prevent new ones.
        """
        abort_expiry = time.monotonic() + _ABORT_TIMEOUT_S
        while requests := [item for item in self.inflight_requests if policy_name in (None, item.policy_name)]:
            # The abort is repeated, since a request may still have been on its way to the engine.
            for name in {request.policy_name for request in requests} if abort else ():
                if not (time.monotonic() < abort_expiry and await self.engine.abort_requests(name)):
                    for request in self.inflight_requests.intersection(requests):
                        request.drop()
            await asyncio.sleep(_IDLE_POLL_INTERVAL_S)

    def start_draining(self) -> None:
        self.is_draining = True

    def drop_requests(self) -> None:
        for request in self.inflight_requests:
            request.drop()

    async def _check_health(self, elapsed_s: float) -> None:
        health = await self.engine.check_health()
        self.is_paused = health == "paused"
        if self.is_paused:
            for request in self.inflight_requests:
                request.exclude_time(elapsed_s)
        elif health == "down":
            self.problem = "it fails its health check"
            self._record_outage()

    async def _connect(self, check_info: Callable[[EngineInfo], None]) -> str | None:
        try:
            info = await self.engine.connect()
            check_info(info)
        except (EngineError, EngineRejectedError, SetupError) as error:
            if isinstance(error, SetupError) and self._is_required:
                raise
            return str(error)
        self.info = info
        self._is_required = False
        return None

    def _record_outage(self) -> None:
        self.outage_count += 1
        self.drop_requests()

    def _wake_check_waiters(self, count: int) -> None:
        for waiter in self._check_waiters[:count]:
            if not waiter.done():
                waiter.set_result(None)
        del self._check_waiters[:count]

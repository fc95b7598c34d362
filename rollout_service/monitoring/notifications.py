"""Sends notifications to an Apprise URL, and deduplicates them across replicas through the store."""

import asyncio
import contextlib
import hashlib
import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from rollout_client.backoff import compute_backoff_s

from ..errors import SetupError, redact_secrets
from ..store import Store, StoreUnavailableError, alerts
from .alert_rules import Notification

log = logging.getLogger(__name__)
_MAX_ATTEMPTS = 3
_MAX_QUEUE_SIZE = 100


class NotificationChannel:
    """Sends notifications to `url` in order, at most one for each cause in `interval_s` across all replicas.

    `url` is a secret, so errors and logs show `name` instead. `record_result` is called with "sent" or "failed" for
    each notification that this replica tried to send.
    """

    initial_backoff_s = 10.0
    max_backoff_s = 20.0
    recheck_interval_s = 60.0
    """How long this replica suppresses a cause after another replica has claimed it, or after sending has failed."""

    def __init__(
        self, name: str, url: str, store: Store, interval_s: float, record_result: Callable[[str], None]
    ) -> None:
        self._name = name
        self._store = store
        self._interval_s = interval_s
        self._record_result = record_result
        self._send = _create_sender(name, url)
        self._url_digest = hashlib.sha256(url.encode()).hexdigest()[:8]
        self._queue: asyncio.Queue[Notification] = asyncio.Queue()
        self._suppressed_until: dict[str, float] = {}

    def enqueue(self, notification: Notification) -> None:
        """Queue `notification` without blocking. Drop it if its cause is suppressed or the queue is full."""
        is_suppressed = self._suppressed_until.get(notification.cause, 0) > time.monotonic()
        if not is_suppressed and self._queue.qsize() < _MAX_QUEUE_SIZE:
            self._suppressed_until[notification.cause] = math.inf  # `run` sets the expiry after the delivery.
            self._queue.put_nowait(notification)

    async def run(self) -> None:
        """Deliver the queued notifications until cancelled."""
        while True:
            notification = await self._queue.get()
            was_sent = await self._deliver(notification)
            suppression_s = self._interval_s if was_sent else min(self._interval_s, self.recheck_interval_s)
            now = time.monotonic()
            self._suppressed_until = {cause: expiry for cause, expiry in self._suppressed_until.items() if expiry > now}
            self._suppressed_until[notification.cause] = now + suppression_s

    async def _deliver(self, notification: Notification) -> bool:
        """Claim the cause of `notification` in the store and send it. Return whether this replica sent it."""
        alert_key = f"{self._url_digest} {notification.cause}"
        # Without the store, every replica sends the notification: duplicates are preferable to a missed alert.
        with contextlib.suppress(StoreUnavailableError):
            if not await self._store.write(alerts.claim_alert, alert_key, self._interval_s):
                return False
        if await self._send_with_retries(notification):
            self._record_result("sent")
            return True
        log.warning(
            "sending to %s failed after %d attempts: %s. %s",
            self._name,
            _MAX_ATTEMPTS,
            notification.title,
            notification.body,
        )
        with contextlib.suppress(StoreUnavailableError):
            await self._store.write(alerts.release_alert, alert_key)
        self._record_result("failed")
        return False

    async def _send_with_retries(self, notification: Notification) -> bool:
        """Send `notification` in at most `_MAX_ATTEMPTS` attempts. Return whether one succeeded."""
        for failure_count in range(_MAX_ATTEMPTS):
            if failure_count:
                await asyncio.sleep(compute_backoff_s(failure_count, self.initial_backoff_s, self.max_backoff_s))
            if await _run_in_daemon_thread(lambda: self._send(notification)):
                return True
        return False


def _create_sender(name: str, url: str) -> Callable[[Notification], bool]:
    """Return a blocking function that sends a notification to `url` and returns whether it succeeded.

    Raise SetupError if Apprise is not installed or rejects `url`. The error shows `name` instead of `url`.
    """
    try:
        import apprise
    except ImportError:
        raise SetupError("the setting notify requires Apprise: pip install 'rollout-service[notify]'") from None
    logging.getLogger("apprise").disabled = True  # Its redaction of URLs is heuristic, so its logs can leak secrets.
    # With async_mode or a service_timeout, Apprise uses a thread pool, which would block the interpreter's exit.
    client = apprise.Apprise(asset=apprise.AppriseAsset(async_mode=False, service_timeout=0))
    if not client.add([url]):
        raise SetupError(f"{name} is not a URL that Apprise accepts; run `apprise -vv --dry-run URL` for the reason")

    def send_notification(notification: Notification) -> bool:
        body = redact_secrets(notification.body)
        return bool(client.notify(body, notification.title, apprise.NotifyType.FAILURE, apprise.NotifyFormat.TEXT))

    return send_notification


async def _run_in_daemon_thread(send: Callable[[], bool]) -> bool:
    """Return the result of `send`, or False if it raises. A daemon thread runs it, so it cannot block the exit."""
    future: Future[bool] = Future()
    future.set_running_or_notify_cancel()

    def resolve_future() -> None:
        was_sent = False
        with contextlib.suppress(Exception):
            was_sent = send()
        future.set_result(was_sent)

    try:
        threading.Thread(target=resolve_future, name="notify", daemon=True).start()
    except RuntimeError:  # Environments have exhausted the process's thread limit.
        return False
    return await asyncio.wrap_future(future)

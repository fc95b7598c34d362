"""Tests notifications with the real Apprise and a webhook on loopback."""

import asyncio
import contextlib
import subprocess
import sys
import threading

import pytest
from aiohttp import web

from rollout_client import Failure, Group
from rollout_service.errors import SetupError
from rollout_service.monitoring import Monitor
from rollout_service.monitoring.alert_rules import Notification, StallRule
from rollout_service.monitoring.notifications import NotificationChannel
from rollout_service.store import Store, alerts
from tests.support.harness import start_service
from tests.support.waiting import wait_until

BURST_TITLE = "A burst of failures"
CRASH_TITLE = "A task crashed"
OUTAGE_TITLE = "An engine is down"
STALL_TITLE = "A run has stalled"
VIOLATION_TITLE = "An invariant was violated"


class RecordingWebhook:
    """Rejects the next `rejection_count` requests, and records the others. It responds while `can_respond` is set."""

    def __init__(self):
        self.url = None
        self.messages = []
        self.rejection_count = 0
        self.can_respond = asyncio.Event()
        self.can_respond.set()
        self._barrier_count = 0

    @contextlib.asynccontextmanager
    async def serve(self):
        app = web.Application()
        app.router.add_post("/{path}", self._handle_request)
        runner = web.AppRunner(app, shutdown_timeout=0.01, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self.url = f"json://127.0.0.1:{runner.addresses[0][1]}/hook-secret?rto=600"
        try:
            yield self
        finally:
            await runner.cleanup()

    async def collect_titles(self, *monitors):
        """Return the received titles, once `monitors` have sent all their queued notifications.

        A channel sends in order, so the arrival of a barrier notification shows that its queue is flushed.
        """
        for monitor in monitors:
            self._barrier_count += 1
            title = f"barrier{self._barrier_count}"
            monitor._notify([Notification(title, title, title)])
            await wait_until(lambda title=title: any(message["title"] == title for message in self.messages))
        return [message["title"] for message in self.messages if not message["title"].startswith("barrier")]

    async def _handle_request(self, request):
        if self.rejection_count:
            self.rejection_count -= 1
            return web.Response(status=500)
        self.messages.append(await request.json())
        await self.can_respond.wait()
        return web.Response()


class SecretLeakingEnvironment:
    """Fails each episode with an error that contains a secret."""

    def reset(self):
        raise ConnectionError("https://api.example/?key=env-secret")


ENVIRONMENTS = {"broken": SecretLeakingEnvironment}


@pytest.fixture
async def webhook(monkeypatch):
    """A running webhook. The monitor's intervals are shortened."""
    monkeypatch.setattr(Monitor, "poll_interval_s", 0.02)
    monkeypatch.setattr(Monitor, "outage_threshold_s", 0.1)
    monkeypatch.setattr(NotificationChannel, "initial_backoff_s", 0)
    async with RecordingWebhook().serve() as webhook:
        yield webhook


def make_crashed_group():
    return Group(task_id="t", status="failed", error=Failure("crashed", "It failed."))


def get_metric(harness, name, **labels):
    return harness.service.monitor.registry.get_sample_value(f"rollout_{name}", labels)


async def block_forever(_turn):
    await asyncio.Event().wait()


async def test_identical_failures_send_one_notification_without_secrets_or_markup(webhook):
    tasks = [{"id": f"<!channel> @everyone [x](y) {index}", "prompt": "Go.", "env": "broken"} for index in range(100)]
    async with start_service(envs=ENVIRONMENTS, notify=[webhook.url], max_attempts=1) as harness:
        assert {group.error.code for group in await harness.client.rollout(tasks)} == {"environment"}
        await wait_until(lambda: get_metric(harness, "groups_total", status="failed") == 100)
        assert await webhook.collect_titles(harness.service.monitor) == [BURST_TITLE]
        body = webhook.messages[0]["message"]
        linked_task = (await harness.http.get(body.partition("GET ")[2])).json()
    assert "env-secret" in linked_task["group"]["error"]["message"]
    assert linked_task["task_id"].startswith("<!channel>")
    assert "environment broken" in body
    assert "secret" not in body
    assert not set("<>@[]") & set(body)


async def test_violations_and_crashes_are_reported_once_without_a_burst_threshold(webhook, monkeypatch):
    async with start_service(notify=[webhook.url]) as harness:
        monkeypatch.setattr("rollout_service.episode.token_episode.compute_prompt_digest", lambda _: 0)
        await harness.run_episode()
        await wait_until(lambda: webhook.messages)
        monkeypatch.setattr("rollout_service.episode.token_episode.compute_prompt_digest", None)
        assert (await harness.run_episode(n=100)).error.code == "internal"
        await wait_until(lambda: get_metric(harness, "crashes_total") == 100)
        assert await webhook.collect_titles(harness.service.monitor) == [VIOLATION_TITLE, CRASH_TITLE]


async def test_notifications_are_deduplicated_across_replicas(webhook, postgres):
    settings = {"store": postgres.new_database(), "notify": [webhook.url]}
    async with start_service(**settings) as first, start_service(engine=first.engine, **settings) as second:
        monitors = [first.service.monitor, second.service.monitor]
        for monitor in monitors * 50:
            monitor.record_group("run", make_crashed_group())
        await first.engine.stop()
        await wait_until(lambda: len(webhook.messages) > 1)
        await wait_until(lambda: all(len(monitor._channels[0]._suppressed_until) == 2 for monitor in monitors))
        assert await webhook.collect_titles(*monitors) == [CRASH_TITLE, OUTAGE_TITLE]


async def test_alert_can_be_claimed_again_after_its_interval_or_its_release(store_url):
    with contextlib.closing(Store(store_url, 60)) as store:
        claims = [("a", 3600), ("a", 3600), ("b", 3600), ("a", 0)]
        assert [await store.write(alerts.claim_alert, *claim) for claim in claims] == [True, False, True, True]
        await store.write(alerts.release_alert, "b")
        assert [await store.write(alerts.claim_alert, cause, 3600) for cause in "ab"] == [False, True]


async def test_only_one_concurrent_claim_of_an_alert_succeeds(store_url):
    with contextlib.closing(Store(store_url, 60)) as store:
        assert sum(await asyncio.gather(*(store.write(alerts.claim_alert, "c", 3600) for _ in range(20)))) == 1


async def test_stall_is_not_reported_during_an_engine_outage(webhook):
    async with start_service(block_forever, notify=[webhook.url], stall_s=0.02) as harness:
        await harness.engine.stop()
        await wait_until(lambda: not harness.service.backend.available.is_set())
        await harness.client.submit(["Go."])
        await wait_until(lambda: webhook.messages and get_metric(harness, "pending_tasks") == 1)
        assert await webhook.collect_titles(harness.service.monitor) == [OUTAGE_TITLE]
        assert harness.engine.url in webhook.messages[0]["message"]
        await harness.engine.start()
        await wait_until(lambda: get_metric(harness, "stalled_runs") == 1)
        assert await webhook.collect_titles(harness.service.monitor) == [OUTAGE_TITLE, STALL_TITLE]


@pytest.mark.parametrize("wait_reason", ["pause", "max_ahead", "max_unacked_bytes"])
async def test_run_that_waits_for_its_trainer_is_not_stalled(webhook, wait_reason, monkeypatch):
    polls = []
    get_run_progress = alerts.get_run_progress

    def record_poll(*arguments):
        polls.append(arguments)
        return get_run_progress(*arguments)

    def generate_completion(turn):
        return block_forever(turn) if "Hang" in turn.text else "Done."

    monkeypatch.setattr(alerts, "get_run_progress", record_poll)
    settings = {"max_unacked_bytes": 1} if wait_reason == "max_unacked_bytes" else {}
    async with start_service(generate_completion, notify=[webhook.url], max_episodes=1, **settings) as harness:
        await harness.client.configure(max_ahead=1 if wait_reason == "max_ahead" else None)
        await harness.client.submit(["Go.", "Hang."])
        await harness.client.pull(wait_s=30)
        if wait_reason == "pause":
            await harness.client.pause()
        polls.clear()
        await wait_until(lambda: len(polls) > 2)
        monkeypatch.setattr(harness.service.monitor, "_stall_rule", StallRule(0.02))
        await wait_until(lambda: len(polls) > 8)
        assert await webhook.collect_titles(harness.service.monitor) == []
        assert get_metric(harness, "pending_tasks") == 1

        await (harness.client.resume() if wait_reason == "pause" else harness.client.ack(1))
        await wait_until(lambda: get_metric(harness, "stalled_runs") == 1)
        assert await webhook.collect_titles(harness.service.monitor) == [STALL_TITLE]
        assert "Run test " in webhook.messages[1]["message"]


async def test_notification_that_exhausts_its_attempts_is_logged_and_can_fire_again(webhook, monkeypatch, caplog):
    monkeypatch.setattr(NotificationChannel, "recheck_interval_s", 0)
    webhook.rejection_count = 5
    async with start_service(notify=[webhook.url]) as harness:
        for result in ("failed", "sent"):
            harness.service.monitor.record_group("run", make_crashed_group())
            await wait_until(lambda result=result: get_metric(harness, "notifications_total", result=result) == 1)
    assert len(webhook.messages) == 1
    assert "sending to notify[0] failed after 3 attempts: A task crashed" in caplog.text
    assert "hook-secret" not in caplog.text


async def test_unresponsive_webhook_blocks_neither_episodes_nor_other_urls_nor_exit(webhook):
    initial_threads = set(threading.enumerate())
    async with RecordingWebhook().serve() as unresponsive_webhook:
        unresponsive_webhook.can_respond.clear()
        urls = [unresponsive_webhook.url, webhook.url]
        async with start_service(envs=ENVIRONMENTS, notify=urls, max_attempts=1) as harness:
            await harness.run_episode(env="broken", n=20)
            await wait_until(lambda: unresponsive_webhook.messages)
            await wait_until(lambda: get_metric(harness, "notifications_total", result="sent"))
            assert (await harness.run_episode()).status == "ok"
        new_threads = set(threading.enumerate()) - initial_threads
        remaining_threads = [thread for thread in new_threads if not thread.name.startswith("asyncio")]
        assert any(thread.name == "notify" for thread in remaining_threads)
        assert all(thread.daemon for thread in remaining_threads)


async def test_invalid_url_fails_startup_without_being_disclosed(caplog):
    with pytest.raises(SetupError, match=r"notify\[0\] is not a URL") as raised:
        async with start_service(notify=["slak://hunter/secret"]):
            pass
    assert "hunter" not in str(raised.value) + caplog.text


def test_apprise_is_not_imported_without_a_url():
    code = "import sys, rollout_service.monitoring; sys.exit('apprise' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

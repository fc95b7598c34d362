"""Long pauses and engines without the current weights cause notifications."""

from rollout_service.engines.status import EngineStatus
from rollout_service.monitoring.alert_rules import OutageRule, PauseRule
from rollout_service.policy.state import Policy
from rollout_service.store.alerts import RunProgress

RUNS = [RunProgress("run", "id", finished=0, pending=3, unacked_bytes=0, waits_for_ack=False)]


def test_pause_is_reported_once_it_has_lasted_for_the_threshold():
    rule = PauseRule(100)
    assert [len(rule.evaluate([Policy(paused=True)], RUNS, now)) for now in (0, 99, 100)] == [0, 0, 1]


def test_pauses_of_consecutive_versions_are_timed_separately():
    rule = PauseRule(100)
    assert [rule.evaluate([Policy(epoch=epoch, paused=True)], RUNS, 80 * epoch) for epoch in range(4)] == [[]] * 4


def test_pause_without_pending_tasks_is_not_reported():
    rule = PauseRule(100)
    assert [rule.evaluate([Policy("idle", paused=True)], RUNS, now) for now in (0, 1000)] == [[], []]


def test_engine_without_the_current_weights_is_reported():
    rule = OutageRule()
    engines = [EngineStatus("http://engine", None, has_connected=True, weight_problem="it has restarted")]
    assert rule.evaluate(engines, 0, 30, 900) == []
    assert [notification.title for notification in rule.evaluate(engines, 30, 30, 900)] == [
        "An engine lacks the current weights"
    ]

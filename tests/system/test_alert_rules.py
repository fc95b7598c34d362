"""Tests the Prometheus alert rules and the dashboard's queries with promtool."""

import json
import re
from typing import NamedTuple

from tests.support.prometheus import ALERT_RULES_PATH, load_queries, run_promtool


class InputSeries(NamedTuple):
    """A series in promtool's notation. It has `faulty_values` in the test of `alert`, else `healthy_values`."""

    alert: str | None
    metric: str
    labels: str
    healthy_values: str
    faulty_values: str | None


INPUT_SERIES = [
    InputSeries("ReplicaDown", "up", "", "1x30", "0x30"),
    InputSeries("InvariantViolated", "rollout_invariant_violations_total", "", "3x30", "0x20 1x10"),
    InputSeries("TaskCrashed", "rollout_crashes_total", "", "0x30", "0x20 1x10"),
    InputSeries("EngineDown", "rollout_engine_up", 'engine="e"', "1x28 0x2", "0x30"),
    InputSeries("EpisodesFailing", "rollout_episodes_total", 'env="e",ending="failed"', "0+5x30", "0+50x30"),
    InputSeries(None, "rollout_episodes_total", 'env="e",ending="done"', "0+100x30", None),
    InputSeries("RunStalled", "rollout_stalled_runs", "", "0x30", "1x30"),
    InputSeries("EventLoopLagging", "rollout_event_loop_lag_seconds_sum", "", "0+1x30", "0+40x30"),
    InputSeries(None, "rollout_event_loop_lag_seconds_count", "", "0+200x30", None),
    InputSeries("CallsStuck", "rollout_stuck_calls", 'env="e"', "0x28 1x2", "1x30"),
    InputSeries("NotificationsFailing", "rollout_notifications_total", 'result="failed"', "0x30", "0x20 1x10"),
]
ALERTS = [series.alert for series in INPUT_SERIES if series.alert]


def assert_only_alert_fires(directory, alert):
    """Assert that the fault of `alert` fires exactly that alert. If `alert` is None, assert that no alert fires."""
    input_series = [
        {
            "series": f'{series.metric}{{job="rollout",{series.labels}}}',
            "values": series.faulty_values if alert and series.alert == alert else series.healthy_values,
        }
        for series in INPUT_SERIES
    ]
    expression_test = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "30m",
        "exp_samples": [{"labels": f'{{alertname="Rollout{alert}"}}', "value": 1}] if alert else [],
    }
    rule_test = {"interval": "1m", "input_series": input_series, "promql_expr_test": [expression_test]}
    (directory / "tests.yml").write_text(json.dumps({"rule_files": [str(ALERT_RULES_PATH)], "tests": [rule_test]}))
    run_promtool("test", "rules", directory / "tests.yml")


def test_promtool_accepts_the_queries(tmp_path):
    rules = [
        {"record": f"q{index}", "expr": re.sub(r"\$__\w+", "5m", query)} for index, query in enumerate(load_queries())
    ]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    run_promtool("check", "rules", tmp_path / "rules.yml", ALERT_RULES_PATH)


def test_each_fault_fires_only_its_alert(tmp_path):
    assert sorted(re.findall(r"alert: Rollout(\w+)", ALERT_RULES_PATH.read_text())) == sorted(ALERTS)
    for alert in ALERTS:
        assert_only_alert_fires(tmp_path, alert)


def test_no_alert_fires_for_a_healthy_service(tmp_path):
    assert_only_alert_fires(tmp_path, None)

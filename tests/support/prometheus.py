"""Runs promtool, and reads the dashboard and the alert rules."""

import json
import subprocess

import yaml

from tests.support.programs import ROOT, require_program

ALERT_RULES_PATH = ROOT / "deploy/monitoring/alerts.yml"
DASHBOARD_PATH = ROOT / "deploy/monitoring/dashboard.json"


def run_promtool(*arguments, **options):
    """Run promtool with `arguments` and assert that it succeeds. `options` go to `subprocess.run`."""
    result = subprocess.run([require_program("promtool"), *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


def load_queries():
    """Return the PromQL expressions of all dashboard panels and alert rules."""
    panels = json.loads(DASHBOARD_PATH.read_text())["panels"]
    (rule_group,) = yaml.safe_load(ALERT_RULES_PATH.read_text())["groups"]
    panel_queries = [target["expr"] for panel in panels for target in panel["targets"]]
    return panel_queries + [rule["expr"] for rule in rule_group["rules"]]

"""Tests `/metrics`, and that the dashboard, the alert rules and the documentation agree with it."""

import asyncio
import re
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from rollout_client import Failure, Group
from rollout_service.testing import tool_call
from tests.support.harness import make_script, start_service
from tests.support.programs import ROOT
from tests.support.prometheus import load_queries, run_promtool
from tests.support.waiting import wait_until

PROMQL_KEYWORDS = {"sum", "min", "max", "by", "and", "rate", "increase", "round", "histogram_quantile"}


class ShopEnvironment:
    """Its reward is `1 / divisor`, so a divisor of 0 fails the episode with the code `reward`."""

    def reset(self, divisor=1.0):
        self.divisor = divisor

    def buy(self, item: str) -> str:
        return "Sold."

    def get_reward(self):
        return 1 / self.divisor


class MetricsSnapshot:
    """A parsed response of `/metrics`."""

    def __init__(self, text):
        self.text = text
        self.families = list(text_string_to_metric_families(text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def get_total(self, name, **labels):
        """Return the sum of the series of `rollout_{name}` that have `labels`. At least one must exist."""
        values = [
            sample.value
            for sample in self.samples
            if sample.name == f"rollout_{name}" and labels.items() <= sample.labels.items()
        ]
        assert values, name
        return sum(values)


async def scrape_metrics(harness):
    return MetricsSnapshot((await harness.http.get("/metrics")).text)


async def wait_for_group_count(harness, group_count):
    """Wait until `group_count` groups are counted. A client can read a group shortly before it is counted."""
    get_value = harness.service.monitor.registry.get_sample_value
    await wait_until(
        lambda: sum(get_value("rollout_groups_total", {"status": status}) for status in ("ok", "failed")) == group_count
    )


async def run_shop_tasks():
    """Return the groups and metrics of tasks with a positive, a negative and a failing reward, and of one crash."""
    script = make_script(tool_call("buy", item="tea") + tool_call("made_up_tool"), "Done.")
    tasks = [
        {"id": f"my-task{divisor}", "prompt": "Go.", "env": "shop", "args": {"divisor": divisor}, "n": 2}
        for divisor in (2, -4, 0)
    ]
    async with start_service(script, {"shop": ShopEnvironment}) as harness:
        groups = await harness.client.rollout(tasks)
        await wait_for_group_count(harness, 3)
        crashed_group = Group(task_id="t", status="failed", env="my-env", error=Failure("crashed", ""))
        harness.service.monitor.record_group("run", crashed_group)
        return groups, await scrape_metrics(harness)


async def test_counters_agree_with_the_groups():
    groups, metrics = await run_shop_tasks()
    trajectories = [trajectory for group in groups for trajectory in group.trajectories]
    segments = [segment for trajectory in trajectories for segment in trajectory.segments]
    turns = [turn for trajectory in trajectories for turn in trajectory.turns]
    assert metrics.get_total("sampled_tokens_total") == sum(segment.loss_mask.sum() for segment in segments)
    assert metrics.get_total("generate_seconds_sum") == pytest.approx(sum(turn.generate_s for turn in turns))
    assert metrics.get_total("episodes_total", env="shop", ending="answered") == 4
    assert metrics.get_total("episodes_total", env="shop", ending="failed") == 2
    assert metrics.get_total("reward_total", sign="positive") == 1
    assert metrics.get_total("reward_total", sign="negative") == 0.5
    assert metrics.get_total("scored_episodes_total") == 4
    assert metrics.get_total("failures_total", env="shop", code="reward") == 2
    assert metrics.get_total("tool_calls_total", tool="buy", outcome="ok") == 4
    assert metrics.get_total("crashes_total") == 1
    assert metrics.get_total("invariant_violations_total") == 0


async def test_no_label_value_comes_from_a_task():
    _, metrics = await run_shop_tasks()
    assert metrics.get_total("tool_calls_total", tool="other", outcome="unknown_tool") == 4
    assert metrics.get_total("failures_total", env="other") == 1
    assert not re.search('made_up_tool|my-task|my-env|"test"', metrics.text)


async def test_invariant_violations_are_counted(monkeypatch):
    monkeypatch.setattr("rollout_service.episode.token_episode.compute_prompt_digest", lambda _: 0)
    async with start_service() as harness:
        assert (await harness.run_episode(n=3)).error.code == "invariant"
        await wait_for_group_count(harness, 1)
        assert (await scrape_metrics(harness)).get_total("invariant_violations_total") == 3


async def test_metrics_require_the_api_key():
    async with start_service(api_key="key") as harness:
        assert (await harness.http.get("/metrics")).status_code == 401
        assert (await harness.http.get("/metrics", headers={"authorization": "Bearer key"})).status_code == 200


async def test_gauges_report_the_engine_and_policy_state():
    async def block_forever(_):
        await asyncio.Event().wait()

    async with start_service(block_forever, episodes_per_engine=2) as harness:
        await harness.client.resume(7)
        await harness.client.submit([{"prompt": "Go.", "n": 5}])
        await wait_until(lambda: harness.engine.in_flight == 2)
        metrics = await scrape_metrics(harness)
        expected_values = {
            "episodes_in_flight": 5,
            "episodes_held_back": 3,
            "engine_requests": 2,
            "engine_fill_ratio": 1,
            "engine_up": 1,
            "policy_version": 7,
        }
        assert {name: metrics.get_total(name) for name in expected_values} == expected_values

        await harness.client.pause()
        await harness.engine.stop()
        await wait_until(lambda: not harness.service.backend.available.is_set())
        metrics = await scrape_metrics(harness)
        assert metrics.get_total("engine_up", engine=harness.engine.url) == 0
        assert metrics.get_total("policy_paused") == 1


async def test_blocked_event_loop_is_reported_as_lag():
    async with start_service() as harness:
        get_value = harness.service.monitor.registry.get_sample_value
        initial_lag_s = get_value("rollout_event_loop_lag_seconds_sum")
        time.sleep(0.5)
        await asyncio.sleep(0.01)
        assert get_value("rollout_event_loop_lag_seconds_sum") - initial_lag_s >= 0.39


async def test_queries_use_only_exported_metrics_and_labels():
    _, metrics = await run_shop_tasks()
    # Prometheus adds the labels `job` and `instance`, and the series `up`.
    all_series = [(sample.name, sample.labels | {"job": "", "instance": ""}) for sample in metrics.samples]
    all_series.append(("up", {"job": "rollout"}))
    for query in load_queries():
        identifiers = re.findall(r"([a-z_]+)(\{.*?\})?", re.sub(r"\[.*?\]|by \(.*?\)", "", query))
        selectors = [(name, matchers) for name, matchers in identifiers if name not in PROMQL_KEYWORDS]
        assert selectors, query
        grouping_labels = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))
        for metric_name, matchers in selectors:
            required_labels = {*re.findall(r"(\w+)[=!]", matchers), *grouping_labels}
            required_values = dict(re.findall(r'(\w+)="(.*?)"', matchers))
            assert any(
                name == metric_name and required_labels <= labels.keys() and required_values.items() <= labels.items()
                for name, labels in all_series
            ), query


async def test_documented_metrics_equal_the_exported_metrics():
    _, metrics = await run_shop_tasks()
    exported_names = {family.name + ("_total" if family.type == "counter" else "") for family in metrics.families}
    section = (ROOT / "docs/operations/monitoring.md").read_text().partition("## Metrics")[2]
    name_cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)[1:]
    documented_names = {f"rollout_{name}" for cell in name_cells for name in re.findall(r"\w+", cell)}
    assert documented_names == {name for name in exported_names if name.startswith("rollout_")}


@pytest.mark.external
async def test_promtool_accepts_the_metrics():
    async with start_service() as harness:
        await harness.run_episode()
        run_promtool("check", "metrics", input=(await scrape_metrics(harness)).text)

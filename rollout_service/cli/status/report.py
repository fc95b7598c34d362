"""Fetches a service's statistics from the viewer's routes and renders them in a terminal."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

import httpx
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from ...errors import SetupError

_MAX_RUNS = 4
_SPARKLINE_LEVELS = "▁▂▃▄▅▆▇█"
_MAX_SPARKLINE_POINTS = 30


def show_status(url: str, api_key: str | None, run_name: str | None, interval_s: float | None) -> None:
    """Print the status of the service at `url`, once if `interval_s` is None, or else every `interval_s` seconds."""
    console = Console(highlight=False)
    try:
        client = httpx.Client(
            base_url=url, headers={"authorization": f"Bearer {api_key}"} if api_key else {}, timeout=30
        )
    except (httpx.InvalidURL, UnicodeError) as error:
        raise SetupError(f"--url or --api-key: {error}") from None
    with client, contextlib.suppress(KeyboardInterrupt):
        report = _fetch_report(client, run_name)
        if interval_s is None:
            console.print(report)
        elif console.is_terminal:
            with Live(report, console=console, auto_refresh=False) as live:
                for updated_report in _poll_reports(client, run_name, interval_s):
                    live.update(updated_report, refresh=True)
        else:
            console.print(report)
            for updated_report in _poll_reports(client, run_name, interval_s):
                console.print("", updated_report)


def _poll_reports(client: httpx.Client, run_name: str | None, interval_s: float) -> Iterator[RenderableType]:
    while True:
        time.sleep(interval_s)
        try:
            yield _fetch_report(client, run_name)
        except SetupError as error:  # A restart of the service should not end the watch.
            yield Text(f"{time.strftime('%X')} {error}; retrying", "red")


def _get_json(client: httpx.Client, path: str) -> Any:
    """Return the JSON response to GET `path`. Raise `SetupError` on any failure."""
    try:
        response = client.get(path)
    except httpx.UnsupportedProtocol:
        raise SetupError("--url must start with http:// or https://") from None
    except httpx.LocalProtocolError:  # The exception's message would contain the API key.
        raise SetupError("--api-key contains a character that is invalid in an HTTP header") from None
    except httpx.RequestError as error:
        raise SetupError(
            f"no answer from {client.base_url} ({error}); check --url, and that the service is running"
        ) from None
    if response.status_code == 401:
        problem = "rejected the API key" if "authorization" in client.headers else "requires an API key"
        raise SetupError(f"the service {problem}; set ROLLOUT_API_KEY or --api-key")
    try:
        if response.is_success:
            return response.json()
        raise SetupError(response.json()["error"]["message"])
    except (ValueError, LookupError, TypeError):
        raise SetupError(
            f"{client.base_url} returned status {response.status_code} with a body that is not from rollout-service"
        ) from None


def _fetch_report(client: httpx.Client, run_name: str | None) -> RenderableType:
    """Fetch and render the policy, the engines and the run `run_name`, or several runs if it is None."""
    policies = {policy["name"]: policy for policy in _get_json(client, "/v1/policies")["policies"]}
    policy = policies.pop("default")
    engines = _get_json(client, "/v1/engines")["engines"]
    policy_state = f"policy version {policy['version']}{', paused' if policy['paused'] else ''}"
    engine_health = f"{sum(engine['up'] for engine in engines)} of {len(engines)} engines up"
    parts: list[RenderableType] = [
        Text(f"{policy_state}; {engine_health}; {policy['in_flight']:,} generations in flight")
    ]
    parts += [
        Text(f"policy {name}: version {other['version']}{', paused' if other['paused'] else ''}")
        for name, other in policies.items()
    ]
    parts += [Text(f"{engine['url']}: {engine['problem']}", "red") for engine in engines if engine["problem"]]
    active_first = (
        [] if run_name else sorted(_get_json(client, "/v1/browse")["runs"], key=lambda info: not info["pending"])
    )
    run_names = [run_name] if run_name else [info["name"] for info in active_first]
    for name in run_names[:_MAX_RUNS]:
        quoted_name = quote(name, safe="").replace(".", "%2E")
        statistics = _get_json(client, f"/v1/browse/{quoted_name}")
        blocker = _get_json(client, f"/v1/runs/{quoted_name}")["blocker"]
        table = Table.grid(padding=(0, 2))
        for label, text in _format_rows(statistics):
            table.add_row(Text(f"  {label}", "dim"), Text(text))
        if blocker:
            table.add_row(Text("  blocked", "dim"), Text(blocker, "red"))
        parts += [Text(f"\n{name}", "bold"), table]
    omitted_names = run_names[_MAX_RUNS:]
    if omitted_names:
        examples = ", ".join(omitted_names[:3])
        parts.append(Text(f"\n{len(omitted_names):,} more, such as {examples}; `rollout status NAME` shows one"))
    return Group(*parts, *([] if run_names else [Text("no runs yet")]))


def _format_rows(statistics: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield a (label, text) pair for each of the `statistics` of one run."""
    run_info = statistics["run"]
    stats = run_info["stats"]
    throughput = statistics["throughput"]
    finished = f"{run_info['cursor']:,} of {run_info['submitted']:,} tasks finished"
    yield "progress", f"{finished}, {run_info['acked']:,} acked{', closed' if run_info['closed'] else ''}"
    yield "groups", _format_counts(statistics["statuses"])
    scored_count = stats.get("rewards")
    yield "mean reward", f"{stats['reward_mean']:.4g} over {scored_count:,.0f} episodes" if scored_count else "none"
    points = statistics["versions"][-_MAX_SPARKLINE_POINTS:]
    if len(points) > 1:
        first = f"v{points[0]['first']} {points[0]['reward']:.3g}"
        last = f"{points[-1]['reward']:.3g}"
        sparkline = _format_sparkline([point["reward"] for point in points])
        yield "by version", f"{first} {sparkline} {last} v{points[-1]['last']}"
    yield "stop reasons", _format_counts(statistics["stop_reasons"])
    yield "failures", _format_counts(statistics["failures"])
    if throughput:
        rate = f"{throughput['tokens_per_s']:,.0f} sampled tokens/s, {throughput['episodes_per_s']:,.2f} episodes/s"
        yield "throughput", f"{rate} over {throughput['window_s']:,.0f} s"
    hit_rate = statistics["cache_hit_rate"]
    yield "cache hits", "not reported" if hit_rate is None else f"{hit_rate:.0%} of prompt tokens"
    total_s = sum(statistics["seconds"].values())
    if total_s:
        yield "time", ", ".join(f"{seconds / total_s:.0%} {phase}" for phase, seconds in statistics["seconds"].items())


def _format_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items()) or "none"


def _format_sparkline(values: list[float]) -> str:
    minimum = min(values)
    value_range = max(values) - min(values) or 1
    return "".join(
        _SPARKLINE_LEVELS[round((value - minimum) / value_range * (len(_SPARKLINE_LEVELS) - 1))] for value in values
    )

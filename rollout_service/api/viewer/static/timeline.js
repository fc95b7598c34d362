// The timeline tab: an episode's turns as a waterfall chart. Only durations are recorded, so the bars are contiguous.

import { renderBarList } from "./charts.js";
import { renderCard, renderEmpty, renderTable } from "./components.js";
import { h } from "./dom.js";
import { formatCount, formatDuration, formatPercent, MISSING, sum } from "./format.js";
import { formatVersions } from "./group_data.js";

const PHASES = ["waiting", "generating", "tools", "scoring"];

export function renderTimeline(trajectory, getTurnUrl) {
  if (!trajectory.turns.length) return h("div.card", renderEmpty("No turn is recorded."));
  let elapsedSeconds = 0;
  const appendSpan = (phase, seconds, name = phase, failed = false) => {
    const start = elapsedSeconds;
    elapsedSeconds += seconds;
    return { phase, seconds, name, failed, start };
  };
  const rows = trajectory.turns.map((turn) => ({
    turn,
    spans: [
      appendSpan("waiting", turn.wait_s),
      appendSpan("generating", turn.generate_s),
      ...turn.tool_calls.map((call) =>
        appendSpan(
          "tools",
          call.duration_s,
          call.error ? `${call.name} (${call.error})` : call.name,
          Boolean(call.error),
        ),
      ),
    ],
  }));
  if (trajectory.score_s) rows.push({ spans: [appendSpan("scoring", trajectory.score_s)] });

  const spans = rows.flatMap((row) => row.spans);
  const totals = PHASES.map((name) => ({
    name,
    variant: name,
    value: sum(spans.filter((span) => span.phase === name).map((span) => span.seconds)),
  }));
  const otherTotal = { name: "other", variant: "neutral", value: Math.max(0, trajectory.duration_s - elapsedSeconds) };
  return [
    renderTable(getColumns(trajectory, getTurnUrl, elapsedSeconds || 1), rows),
    renderCard(
      "Time by phase",
      renderBarList([...totals, otherTotal], formatDuration),
      h("p.muted", "Other includes the environment's reset and responses, tokenization, and any earlier attempts."),
    ),
  ];
}

function getColumns(trajectory, getTurnUrl, totalSeconds) {
  const requireTurn =
    (renderCell) =>
    ({ turn }, index) =>
      turn && renderCell(turn, index);
  const renderBar = ({ phase, seconds, name, failed, start }) =>
    seconds > 0 &&
    h(`span.bar.${failed ? "error" : phase}`, {
      title: `${name}: ${formatDuration(seconds)}`,
      style: { left: `${(100 * start) / totalSeconds}%`, width: `${(100 * seconds) / totalSeconds}%` },
    });
  const renderTitle = ({ turn }, index) =>
    !turn
      ? "Scoring"
      : h(getTurnUrl(turn) ? "a.name" : "span", { href: getTurnUrl(turn), "data-navigable": true }, `Turn ${index}`);
  const getTurnVersionSpans = (turn) =>
    trajectory.segments[turn.segment]?.versions.filter((span) => span.start < turn.end && span.end > turn.start) ?? [];
  const renderCalls = (turn) =>
    turn.tool_calls.map((call, index) => [
      index > 0 && ", ",
      h(call.error ? "code.error" : "code", { title: call.error }, call.name),
    ]);
  return [
    ["Turn", "", renderTitle],
    [`0 to ${formatDuration(totalSeconds)}`, "wide", (row) => h("div.track.waterfall", row.spans.map(renderBar))],
    ["Time", "numeric", (row) => formatDuration(sum(row.spans.map((span) => span.seconds)))],
    ["Calls", "", requireTurn((turn) => h("div.truncate.calls", renderCalls(turn)))],
    ["Prompt", "numeric secondary", requireTurn((turn) => formatCount(turn.start || null))],
    [
      "Cached",
      "numeric secondary",
      requireTurn((turn) =>
        turn.cached_tokens == null || !turn.start ? MISSING : formatPercent(turn.cached_tokens / turn.start),
      ),
    ],
    ["Sampled", "numeric", requireTurn((turn) => formatCount(turn.end - turn.start || null))],
    ["Version", "numeric secondary", requireTurn((turn) => formatVersions(getTurnVersionSpans(turn)))],
    ["Requests", "numeric secondary", requireTurn((turn) => formatCount(turn.requests))],
  ];
}

// The group view: a table of its trajectories, and the selected ones side by side below their shared prompt.

import {
  renderBadge,
  renderCollapsible,
  renderEmpty,
  renderJson,
  renderPager,
  renderProperties,
  renderTable,
} from "./components.js";
import { getConversations, renderConversations, renderFailure, renderPrompt } from "./conversation.js";
import { h, setChildren } from "./dom.js";
import { formatCount, formatDuration, formatNumber, formatSigned, MISSING } from "./format.js";
import {
  countSampledTokens,
  formatTrajectorySize,
  formatVersions,
  getVersionSpans,
  loadGroup,
  makeTurnUrlGetter,
  renderScore,
  renderStatusNotice,
  renderStopReason,
} from "./group_data.js";
import { buildUrl, updateQuery } from "./router.js";

export async function renderGroupView({ path, query, signal }) {
  const response = await loadGroup(path, signal, true);
  const { group } = response;
  const trajectories = group.trajectories;
  const buildGroupUrl = (seq) => seq >= response.first && seq <= response.last && buildUrl([...path.slice(0, 2), seq]);
  const selectedIndices = new Set(
    query.show
      ?.split(",")
      .filter((index) => /^\d+$/.test(index) && trajectories[+index])
      .map(Number) ?? getDefaultSelection(trajectories),
  );
  const comparison = h("div.stack");

  function updateComparison() {
    const sortedIndices = [...selectedIndices].sort((a, b) => a - b);
    setChildren(
      comparison,
      sortedIndices.length
        ? renderComparison(path, trajectories, sortedIndices)
        : renderEmpty("Select trajectories to compare them."),
    );
  }

  function toggleSelection(index) {
    if (!selectedIndices.delete(index)) selectedIndices.add(index);
    updateQuery({ show: [...selectedIndices].join() || "none" });
    updateComparison();
  }

  updateComparison();
  return [
    h(
      "div.heading",
      h("h1", `Group ${group.seq}`),
      renderBadge(response.status),
      h("span.muted.truncate", [group.env, group.task_id].filter(Boolean).join(" · ")),
      renderPager(["Previous", buildGroupUrl(group.seq - 1)], ["Next", buildGroupUrl(group.seq + 1)]),
    ),
    renderStatusNotice(response),
    trajectories.length
      ? [
          renderTable(
            getColumns(path, trajectories, selectedIndices, toggleSelection),
            trajectories,
            "trajectory-table",
          ),
          comparison,
        ]
      : renderFailure(group.error),
    renderTaskDetails(group),
  ];
}

/** Returns the indices to compare by default: all of at most 3 `trajectories`, else the highest and lowest reward. */
function getDefaultSelection(trajectories) {
  const indices = [...trajectories.keys()];
  if (trajectories.length <= 3) return indices;
  const ranked = indices
    .filter((index) => trajectories[index].reward != null)
    .sort((a, b) => trajectories[b].reward - trajectories[a].reward);
  return ranked.length > 1 ? [ranked[0], ranked.at(-1)] : [0, 1];
}

function getColumns(path, trajectories, selectedIndices, toggleSelection) {
  const maxAdvantage = Math.max(...trajectories.map((trajectory) => Math.abs(trajectory.advantage ?? 0))) || 1;
  const renderAdvantage = ({ advantage: value }) =>
    value == null
      ? MISSING
      : h(
          "span.advantage",
          h(
            "span.track",
            h(value < 0 ? "span.bar.error" : "span.bar.success", {
              style: { width: `${(50 * Math.abs(value)) / maxAdvantage}%` },
            }),
          ),
          formatSigned(value),
        );
  const countToolErrors = (trajectory) =>
    trajectory.turns.flatMap((turn) => turn.tool_calls).filter((call) => call.error).length;
  return [
    [
      "Compare",
      "checkbox",
      (_, index) =>
        h("input", {
          type: "checkbox",
          checked: selectedIndices.has(index),
          "aria-label": `Compare trajectory ${index}`,
          onchange: () => toggleSelection(index),
        }),
    ],
    [
      "Trajectory",
      "",
      (_, index) => h("a.name", { href: buildUrl([...path, index]), "data-navigable": true }, `Trajectory ${index}`),
    ],
    [
      "Stop reason",
      "",
      (trajectory) =>
        h("span.badges", renderStopReason(trajectory), trajectory.error && h("span.error", trajectory.error.code)),
    ],
    ["Reward", "numeric", (trajectory) => formatNumber(trajectory.reward)],
    ["Advantage", "numeric", renderAdvantage],
    ["Turns", "numeric", (trajectory) => formatCount(trajectory.turns.length)],
    ["Tokens", "numeric", (trajectory) => formatCount(countSampledTokens(trajectory))],
    [
      "Tool errors",
      "numeric secondary",
      (trajectory) =>
        h(countToolErrors(trajectory) ? "span.error" : "span.muted", formatCount(countToolErrors(trajectory))),
    ],
    ["Version", "numeric secondary", (trajectory) => formatVersions(getVersionSpans(trajectory))],
    ["Time", "numeric secondary", (trajectory) => formatDuration(trajectory.duration_s)],
  ];
}

function renderComparison(path, trajectories, sortedIndices) {
  const firstConversations = sortedIndices.map((index) => getConversations(trajectories[index])[0]);
  const prompts = firstConversations.map(({ messages, prompt, tools }) =>
    JSON.stringify([messages.slice(0, prompt), tools]),
  );
  const isPromptShared = new Set(prompts).size === 1; // An environment may give each episode a different prompt.
  const renderColumn = (trajectory, index) =>
    h(
      "section.message-list",
      h(
        "header.trajectory-header",
        h("a.name", { href: buildUrl([...path, index]) }, `Trajectory ${index}`),
        renderStopReason(trajectory),
        renderScore("reward", trajectory.reward),
        trajectory.turns.length > 0 && h("span.muted", formatTrajectorySize(trajectory)),
      ),
      renderConversations(trajectory, makeTurnUrlGetter([...path, index], trajectory), !isPromptShared),
      renderFailure(trajectory.error),
    );
  return [
    isPromptShared && h("div.message-list", renderPrompt(firstConversations[0])),
    h(
      "div.comparison",
      sortedIndices.map((index) => renderColumn(trajectories[index], index)),
    ),
  ];
}

function renderTaskDetails(group) {
  const renderObject = (value) => Object.keys(value).length > 0 && renderJson(value);
  return renderCollapsible(
    "Task metadata, sampling parameters and tools",
    h(
      "div.card",
      renderProperties(
        ["Task", group.task_id],
        ["Metadata", renderObject(group.metadata)],
        [
          "Context",
          group.max_context_tokens && `${group.context}, at most ${formatCount(group.max_context_tokens)} tokens`,
        ],
        ["Logprobs", group.logprob_mode],
        ["Fingerprint", group.fingerprint],
        ["Date", group.date],
        ["Sampling", renderObject(group.sampling)],
        ["Tools", renderObject(group.tools)],
      ),
    ),
  );
}

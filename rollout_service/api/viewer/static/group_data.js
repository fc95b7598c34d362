// Loading and summaries of a group and its trajectories, shared by the group view and the trajectory view.

import { fetchJson } from "./api.js";
import { renderBadge, renderNotice } from "./components.js";
import { h } from "./dom.js";
import { formatNumber, formatVersionRange, pluralize, sum } from "./format.js";
import { buildUrl } from "./router.js";

export const countSampledTokens = (trajectory) =>
  trajectory.usage?.completion_tokens ?? sum(trajectory.turns.map((turn) => turn.end - turn.start));
export const renderStopReason = (trajectory) => renderBadge(trajectory.stop_reason ?? trajectory.status);
export const renderScore = (name, value, formatValue = formatNumber) =>
  value != null && h("span", `${name} `, h("strong", formatValue(value)));
export const formatTrajectorySize = (trajectory) =>
  `${pluralize(trajectory.turns.length, "turn")}, ${pluralize(countSampledTokens(trajectory), "token")}`;

export const getVersionSpans = (trajectory) => trajectory.segments.flatMap((segment) => segment.versions);

/** Returns the distinct policy versions of `spans`, in ascending order. */
export const getVersions = (spans) => [...new Set(spans.map((span) => span.version))].sort((a, b) => a - b);

export function formatVersions(spans) {
  const sorted = getVersions(spans);
  return formatVersionRange(sorted[0], sorted.at(-1));
}

/** Returns a function that maps a turn to the URL of its first token, or to null if `trajectory` has no tokens. */
export const makeTurnUrlGetter = (path, trajectory) => (turn) =>
  trajectory.segments.length ? buildUrl(path, { view: "tokens", segment: turn.segment, at: turn.start }) : null;

const CACHE_TTL_MS = 30_000;
let cachedGroup = {};

/** Fetches a group. It is cached for navigation between its trajectories and tabs; `forceReload` bypasses the cache. */
export async function loadGroup([run, , seq], signal, forceReload) {
  const path = `browse/${run}/groups/${seq}`;
  if (forceReload || cachedGroup.path !== path || Date.now() - cachedGroup.loadedAt > CACHE_TTL_MS) {
    cachedGroup = { response: await fetchJson(path, signal), path, loadedAt: Date.now() };
  }
  return cachedGroup.response;
}

/** Returns the reason why a trainer receives no tokens for the group, or null if it receives them. */
function getStatusMessage({ group, status }) {
  if (status === "stale" && group.status !== "stale")
    return "A trainer that reads this group now receives it as stale, without the tokens shown here.";
  if (status === "stale")
    return "This group is stale: its tokens were sampled by a rolled-back or outdated policy version, and were not stored.";
  if (status === "filtered")
    return "All rewards were equal and the run sets drop_uniform, so the tokens were not stored.";
  if (status === "cancelled") return "The task was cancelled.";
  return group.tokenless ? "A chat API generated this group, so it has no tokens." : null;
}

export function renderStatusNotice(response) {
  const text = getStatusMessage(response);
  return text && renderNotice("warning", text);
}

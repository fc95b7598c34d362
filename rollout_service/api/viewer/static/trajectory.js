// The trajectory view, with its conversation, tokens and timeline tabs.

import { renderCard, renderEmpty, renderPager, renderProperties, renderTabs } from "./components.js";
import { renderConversations, renderFailure } from "./conversation.js";
import { h } from "./dom.js";
import { capitalize, formatCount, formatDuration, formatNumber, formatSigned } from "./format.js";
import {
  countSampledTokens,
  formatVersions,
  getVersionSpans,
  loadGroup,
  makeTurnUrlGetter,
  renderScore,
  renderStatusNotice,
  renderStopReason,
} from "./group_data.js";
import { buildUrl } from "./router.js";
import { renderTimeline } from "./timeline.js";
import { renderTokensTab } from "./tokens.js";

const TABS = ["conversation", "tokens", "timeline"];
const STOP_REASON_DESCRIPTIONS = {
  answered: "The model made no tool call, and the environment returned no message.",
  done: "The environment ended the episode.",
  max_turns: "The episode reached max_turns.",
  max_turn_tokens: "A turn was truncated at max_turn_tokens. Its tool calls were not executed.",
  max_context: "The episode reached the context limit.",
};

export async function renderTrajectoryView(request) {
  const { path, query, signal } = request;
  const response = await loadGroup(path, signal);
  const index = Number(path[3]);
  const trajectory = response.group.trajectories[index];
  if (!trajectory) throw new Error(`Group ${path[2]} has no trajectory ${index}.`);
  const tabIndex = Math.max(0, TABS.indexOf(query.view));
  const buildSiblingUrl = (siblingIndex) =>
    response.group.trajectories[siblingIndex] &&
    buildUrl([...path.slice(0, 3), siblingIndex], { view: query.view, colour: query.colour });
  const tabRenderers = [
    () => renderConversationTab(trajectory, makeTurnUrlGetter(path, trajectory)),
    () =>
      trajectory.segments.length
        ? renderTokensTab(request, response.group, trajectory)
        : h("div.card", renderEmpty("This trajectory has no tokens.")),
    () => renderTimeline(trajectory, makeTurnUrlGetter(path, trajectory)),
  ];
  return [
    h(
      "div.heading",
      h("h1", `Trajectory ${index}`),
      renderStopReason(trajectory),
      renderScore("reward", trajectory.reward),
      renderScore("advantage", trajectory.advantage, formatSigned),
      renderPager(["Previous", buildSiblingUrl(index - 1)], ["Next", buildSiblingUrl(index + 1)]),
    ),
    renderStatusNotice(response),
    renderFailure(trajectory.error),
    renderTabs(
      TABS.map((view) => [capitalize(view), buildUrl(path, { view })]),
      tabIndex,
    ),
    await tabRenderers[tabIndex](),
  ];
}

function renderConversationTab(trajectory, getTurnUrl) {
  const turnRewards = trajectory.turns.flatMap((turn, index) =>
    turn.reward == null ? [] : [[`turn ${index}`, formatSigned(turn.reward)]],
  );
  const rewardParts = [
    ...Object.entries(trajectory.reward_parts).map(([name, value]) => [name, formatSigned(value)]),
    ...turnRewards,
  ];
  return h(
    "div.split",
    h(
      "div.message-list",
      renderConversations(trajectory, getTurnUrl),
      trajectory.stop_reason && h("p.divider", STOP_REASON_DESCRIPTIONS[trajectory.stop_reason]),
      !trajectory.messages.length && h("div.card", renderEmpty("This trajectory has no messages.")),
    ),
    h(
      "aside.stack",
      renderCard(
        "Episode",
        renderProperties(
          ["Turns", formatCount(trajectory.turns.length)],
          ["Sampled tokens", formatCount(countSampledTokens(trajectory))],
          ["Segments", formatCount(trajectory.segments.length)],
          ["Versions", formatVersions(getVersionSpans(trajectory))],
          ["Time", formatDuration(trajectory.duration_s)],
          ["Attempts", formatCount(trajectory.attempts)],
        ),
      ),
      rewardParts.length > 0 &&
        renderCard("Reward", renderProperties(...rewardParts, ["total", h("strong", formatNumber(trajectory.reward))])),
    ),
  );
}

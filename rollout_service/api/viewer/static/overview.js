// The overview of a run: statistics that refresh periodically, and link to the matching groups.

import { fetchJson, startPolling } from "./api.js";
import { renderBarList, renderColumnChart, renderLineChart } from "./charts.js";
import {
  getRunState,
  getVariant,
  renderBadge,
  renderCard,
  renderEmpty,
  renderProgress,
  renderRunTabs,
  renderTile,
} from "./components.js";
import { h, updateChildren } from "./dom.js";
import {
  formatCompact,
  formatCount,
  formatDuration,
  formatNumber,
  formatPercent,
  formatVersionRange,
  pluralize,
  sum,
} from "./format.js";
import { buildUrl } from "./router.js";

export async function renderOverviewView({ path: [name], signal, file }) {
  const view = h("div.stack");
  const refresh = async () => updateChildren(view, renderOverview(await fetchJson(`browse/${name}`, signal), file));
  await refresh();
  if (!file) startPolling(signal, refresh);
  return view;
}

function renderOverview(statistics, file) {
  const { run, throughput } = statistics;
  const buildGroupsUrl = (filter) => buildUrl([run.name, "groups"], filter);
  const buildCountRows = (values, getFilter, getRowVariant = getVariant) =>
    Object.entries(values).map(([name, value]) => ({
      name,
      value,
      variant: getRowVariant(name),
      href: buildGroupsUrl(getFilter(name)),
    }));
  const renderBars = (rows, emptyMessage, formatValue, total) =>
    sum(rows.map((row) => row.value)) ? renderBarList(rows, formatValue, total) : renderEmpty(emptyMessage);
  const phases = Object.entries(statistics.seconds).map(([name, value]) => ({ name, value, variant: name }));
  return [
    h("div.heading", h("h1", file ?? run.name), !file && renderBadge(getRunState(run))),
    renderRunTabs(run.name, 0),
    renderTiles(statistics, file),
    (!file || statistics.versions.length > 1) &&
      h(
        "div.grid",
        renderCard("Reward by policy version", renderRewardChart(statistics.versions, buildGroupsUrl)),
        !file &&
          renderCard(
            "Sampled tokens per second",
            throughput
              ? renderColumnChart(throughput.bars, formatCompact, [
                  `${formatDuration(throughput.window_s)} earlier`,
                  run.pending ? "now" : "last group",
                ])
              : renderEmpty("Throughput requires groups that finished at least a second apart."),
          ),
      ),
    h(
      "div.grid",
      renderCard(
        "Stop reasons",
        renderBars(
          buildCountRows(statistics.stop_reasons, (ending) => ({ ending })),
          "No episode has ended.",
        ),
      ),
      renderCard("Episode time by phase", renderBars(phases, "No time is recorded.", formatDuration)),
      renderCard(
        "Groups",
        renderBars(
          buildCountRows(statistics.statuses, (status) => ({ status })),
          "No task has finished.",
        ),
      ),
      renderCard(
        "Failures as a share of all episodes",
        renderBars(
          buildCountRows(
            statistics.failures,
            () => ({ ending: "failed" }),
            () => "error",
          ),
          "No episode has failed.",
          formatCount,
          run.stats.trajectories,
        ),
      ),
    ),
  ];
}

function renderTiles({ run, throughput, cache_hit_rate: cacheHitRate }, file) {
  const { trajectories = 0, rewards = 0, turns = 0, sampled_tokens: tokens = 0 } = run.stats;
  return h(
    "div.tiles",
    file
      ? renderTile("Groups", formatCount(run.cursor), `${formatCompact(tokens)} sampled tokens`)
      : renderTile("Tasks finished", formatCount(run.cursor), [
          `of ${formatCount(run.submitted)}; ${formatCount(run.acked)} acked`,
          renderProgress(run),
        ]),
    renderTile("Mean reward", formatNumber(run.stats.reward_mean), `over ${pluralize(rewards, "episode")}`),
    renderTile(
      "Episodes",
      formatCount(trajectories),
      trajectories > 0 &&
        `${(turns / trajectories).toFixed(1)} turns, ${formatCount(tokens / trajectories)} tokens each`,
    ),
    !file &&
      renderTile(
        "Tokens per second",
        formatCompact(throughput?.tokens_per_s),
        throughput && `${formatCompact(throughput.episodes_per_s)} episodes per second`,
      ),
    renderTile("Cache hits", formatPercent(cacheHitRate), cacheHitRate == null ? "not reported" : "of prompt tokens"),
  );
}

function renderRewardChart(points, buildGroupsUrl) {
  if (!points.length) return renderEmpty("No episode has both a reward and a version.");
  const dots = points.map(({ first, last, reward, episodes }) => ({
    x: first,
    y: reward,
    label: `${formatVersionRange(first, last)}: ${formatNumber(reward)} over ${pluralize(episodes, "episode")}`,
    href: buildGroupsUrl({ version: first }),
  }));
  return renderLineChart(
    dots,
    [...new Set([points[0].first, points.at(-1).last])].map((version) => `v${version}`),
  );
}

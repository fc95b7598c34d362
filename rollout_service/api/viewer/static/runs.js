// The run list view, with the status of the policy and the engines above it.

import { fetchJson, startPolling } from "./api.js";
import {
  getRunState,
  renderBadge,
  renderEmpty,
  renderNotice,
  renderProgress,
  renderTable,
  renderTile,
} from "./components.js";
import { h, updateChildren } from "./dom.js";
import { formatCompact, formatCount, formatNumber, pluralize, sum } from "./format.js";
import { buildUrl } from "./router.js";

const MAX_VISIBLE_RUNS = 100;
const countFailures = (run) =>
  sum(
    Object.entries(run.stats)
      .filter(([name]) => name.startsWith("failed_"))
      .map(([, count]) => count),
  );
const COLUMNS = [
  ["Run", "wide", (run) => h("a.name", { href: buildUrl([run.name]), "data-navigable": true }, run.name)],
  ["State", "", (run) => renderBadge(getRunState(run))],
  ["Progress", "secondary", renderProgress],
  ["Tasks", "numeric", (run) => `${formatCount(run.cursor)} / ${formatCount(run.submitted)}`],
  ["Mean reward", "numeric", (run) => formatNumber(run.stats.reward_mean)],
  ["Episodes", "numeric secondary", (run) => formatCount(run.stats.trajectories ?? 0)],
  ["Failed", "numeric", (run) => h(countFailures(run) ? "span.error" : "span.muted", formatCount(countFailures(run)))],
  ["Sampled tokens", "numeric secondary", (run) => formatCompact(run.stats.sampled_tokens ?? 0)],
];

export async function renderRunListView({ signal }) {
  const servicePanel = h("div.stack");
  const runList = h("div.stack");
  const searchInput = h("input", {
    type: "search",
    placeholder: "Find a run",
    "aria-label": "Find a run",
    "data-key": "/",
    oninput: updateRunList,
  });
  let runs;

  function updateRunList() {
    const matches = runs.filter((run) => run.name.toLowerCase().includes(searchInput.value.toLowerCase()));
    matches.sort((a, b) => Boolean(b.pending) - Boolean(a.pending));
    const emptyMessage = runs.length
      ? "No run name matches the search."
      : ["No runs yet. ", h("code", "POST /v1/runs/NAME/tasks"), " starts one."];
    updateChildren(
      runList,
      matches.length
        ? renderTable(COLUMNS, matches.slice(0, MAX_VISIBLE_RUNS))
        : h("div.card", renderEmpty(emptyMessage)),
      matches.length > MAX_VISIBLE_RUNS &&
        h("p.muted", `${pluralize(matches.length - MAX_VISIBLE_RUNS, "older run")} not shown. Search to find one.`),
    );
  }

  async function refresh() {
    const [runListing, policy, pool] = await Promise.all(
      ["browse", "policy", "engines"].map((path) => fetchJson(path, signal)),
    );
    runs = runListing.runs;
    const downEngines = pool.engines.filter((engine) => !engine.up);
    updateChildren(
      servicePanel,
      h(
        "div.tiles",
        renderTile(
          "Policy version",
          formatCount(policy.version),
          policy.paused ? renderBadge("paused", "warning") : (policy.model ?? pool.model),
        ),
        renderTile(
          "Engines up",
          `${pool.engines.length - downEngines.length} / ${pool.engines.length}`,
          pool.context_length && `context length ${formatCount(pool.context_length)}`,
        ),
        renderTile("Generating", formatCount(policy.in_flight), `${formatCount(pool.held_back)} queued`),
        renderTile(
          "Pending tasks",
          formatCount(sum(runs.map((run) => run.pending))),
          `in ${pluralize(runs.filter((run) => run.pending).length, "run")}`,
        ),
      ),
      downEngines.map((engine) => renderNotice("error", h("strong", engine.url), ` ${engine.problem}`)),
    );
    updateRunList();
  }

  await refresh();
  startPolling(signal, refresh);
  return [h("div.heading", h("h1", "Runs"), searchInput), servicePanel, runList];
}

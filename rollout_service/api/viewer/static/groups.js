// The group list view of a run. The service filters and paginates it. New groups are loaded only on request.

import { fetchJson, startPolling } from "./api.js";
import { renderBadge, renderEmpty, renderNotice, renderPager, renderRunTabs, renderTable } from "./components.js";
import { h, setChildren } from "./dom.js";
import { formatCount, formatNumber, formatTimestamp, formatVersionRange, MISSING, pluralize } from "./format.js";
import { buildQueryString, buildUrl, saveGroupListQuery, updateQuery } from "./router.js";

const STATUSES = ["ok", "failed", "cancelled", "filtered", "stale"];
const STOP_REASONS = ["answered", "done", "max_turns", "max_turn_tokens", "max_context", "failed"];

export async function renderGroupListView({ path: [run], query, signal, file }) {
  const results = h("div.stack");
  const refreshButton = h("button.primary", { hidden: true, onclick: () => applyFilters({}) });
  let page = await fetchJson(`browse/${run}/groups${buildQueryString(query)}`, signal);
  let requestController = null;

  /** Merges `filters` into the query, aborts any pending request, and loads the first page. */
  async function applyFilters(filters) {
    query = { ...query, ...filters, before: null, after: null };
    updateQuery(query);
    requestController?.abort();
    requestController = new AbortController();
    const requestSignal = AbortSignal.any([signal, requestController.signal]);
    try {
      page = await fetchJson(`browse/${run}/groups${buildQueryString(query)}`, requestSignal);
      updateResults();
    } catch (error) {
      if (!requestSignal.aborted) setChildren(results, renderNotice("error", error.message));
    }
  }

  function updateResults() {
    saveGroupListQuery(run, query);
    refreshButton.hidden = true;
    const buildPageUrl = (cursor) => buildUrl([run, "groups"], { ...query, before: null, after: null, ...cursor });
    setChildren(
      results,
      h(
        "div.heading",
        h(
          "span.muted",
          { role: "status" },
          pluralize(page.total, "group"),
          page.expired > 0 && `; ${formatCount(page.expired)} older ones have expired`,
        ),
        refreshButton,
        renderPager(
          ["Newer", page.newer && buildPageUrl({ after: page.groups[0].seq })],
          ["Older", page.older && buildPageUrl({ before: page.groups.at(-1).seq })],
        ),
      ),
      page.groups.length
        ? renderTable(getColumns(run, file), page.groups)
        : h("div.card", renderEmpty(page.cursor ? "No group matches." : "No task has finished.")),
    );
  }

  updateResults();
  if (!file) {
    startPolling(signal, async () => {
      const newGroupCount = (await fetchJson(`runs/${run}`, signal)).cursor - page.cursor;
      setChildren(refreshButton, `${formatCount(newGroupCount)} more finished`);
      refreshButton.hidden = newGroupCount <= 0;
    });
  }
  return [
    h("div.heading", h("h1", file ?? run)),
    renderRunTabs(run, 1),
    renderFilterForm(query, page.envs, applyFilters),
    results,
  ];
}

function renderFilterForm(query, envs, applyFilters) {
  const renderField = (label, control) => h("label", label, control);
  const renderSelect = (name, values) =>
    h(
      "select",
      { name },
      h("option", { value: "" }, "any"),
      [...new Set([...values, query[name]])]
        .filter(Boolean)
        .map((value) => h("option", { value, selected: value === query[name] }, value)),
    );
  const renderInput = (name, attributes) =>
    h("input", { name, value: query[name], type: "number", step: "any", ...attributes });
  let debounceTimer;
  const form = h(
    "form.filters",
    {
      onsubmit: (event) => event.preventDefault(),
      oninput: ({ target }) => {
        clearTimeout(debounceTimer);
        const submitFilters = () =>
          form.isConnected &&
          form.checkValidity() &&
          applyFilters({ mixed: null, ...Object.fromEntries(new FormData(form)) });
        debounceTimer = setTimeout(submitFilters, target.matches("select, [type=checkbox]") ? 0 : 200);
      },
    },
    renderField(
      "Search",
      renderInput("search", {
        type: "search",
        step: null,
        maxlength: 256,
        placeholder: "Task ID or prompt",
        "data-key": "/",
      }),
    ),
    renderField("Status", renderSelect("status", STATUSES)),
    renderField("Stop reason", renderSelect("ending", STOP_REASONS)),
    renderField("Environment", renderSelect("env", envs)),
    renderField("Min reward", renderInput("min_reward")),
    renderField("Max reward", renderInput("max_reward")),
    renderField("Version", renderInput("version", { min: 0, step: 1 })),
    h(
      "label.checkbox",
      h("input", { type: "checkbox", name: "mixed", value: "true", checked: query.mixed === "true" }),
      "Rewards differ",
    ),
  );
  return form;
}

function getColumns(run, file) {
  const renderRewardRange = ({ lowest, highest }) =>
    lowest < highest && h("small.muted", `${formatNumber(lowest)} to ${formatNumber(highest)}`);
  return [
    [
      "#",
      "numeric",
      (group) => h("a.name", { href: buildUrl([run, "groups", group.seq]), "data-navigable": true }, String(group.seq)),
    ],
    [
      "Task",
      "wide",
      (group) => [
        h("div.truncate", group.prompt ?? group.task_id),
        group.prompt != null && h("small.truncate.muted", group.task_id),
      ],
    ],
    ["Environment", "secondary", (group) => group.env ?? MISSING],
    ["Status", "", (group) => renderBadge(group.status)],
    ["Reward", "numeric", (group) => [h("div", formatNumber(group.reward)), renderRewardRange(group)]],
    [
      "Stop reasons",
      "stop-reasons",
      (group) =>
        h(
          "span.badges",
          group.endings.map((name) => renderBadge(name)),
        ),
    ],
    ["Trajectories", "numeric secondary", (group) => formatCount(group.episodes)],
    ["Turns", "numeric secondary", (group) => formatCount(group.turns)],
    ["Tokens", "numeric secondary", (group) => formatCount(group.sampled_tokens)],
    ["Version", "numeric secondary", (group) => formatVersionRange(group.oldest, group.newest)],
    !file && [
      "Finished",
      "numeric secondary muted",
      (group) => (group.finished_at ? formatTimestamp(group.finished_at) : MISSING),
    ],
  ];
}

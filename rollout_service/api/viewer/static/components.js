// UI components that several views share. A `variant` is the CSS class that selects a component's color.

import { h } from "./dom.js";
import { formatCount } from "./format.js";
import { buildGroupListUrl, buildUrl } from "./router.js";

const VARIANTS_BY_STATUS = new Map(
  Object.entries({
    ok: "success",
    done: "success",
    answered: "info",
    running: "info",
    failed: "error",
    stale: "warning",
    "waiting for acks": "warning",
    max_turns: "warning",
    max_turn_tokens: "warning",
    max_context: "warning",
  }),
);

export const getVariant = (status) => VARIANTS_BY_STATUS.get(status) ?? "neutral";
export const renderBadge = (text, variant = getVariant(text)) => h(`span.badge.${variant}`, text);
export const renderCard = (title, ...content) => h("section.card", h("h2", title), content);
export const renderEmpty = (...text) => h("p.empty", text);
export const renderNotice = (variant, ...text) => h(`div.notice.${variant}`, text);
export const renderJson = (value) => h("pre", JSON.stringify(value, null, 2));
export const renderCollapsible = (title, ...content) =>
  h("details.collapsible", h("summary", { "data-navigable": true }, title), content);

export function renderTile(label, value, detail) {
  return h("div.tile", h("span.label", label), h("strong", value), detail && h("span.muted", detail));
}

/** Renders [name, value] `pairs` as a description list. Pairs whose value is null or false are omitted. */
export function renderProperties(...pairs) {
  const definedPairs = pairs.filter(([, value]) => value != null && value !== false);
  return h(
    "dl.properties",
    definedPairs.map(([name, value]) => [h("dt", name), h("dd", value)]),
  );
}

/**
 * Renders `rows` as a table. Each of `columns` is [title, className, renderCell(row, index)], or false to omit it.
 * A click anywhere in a row follows the row's `data-navigable` link.
 */
export function renderTable(columns, rows, tableClass = "neutral") {
  const visibleColumns = columns.filter(Boolean);
  const onclick = ({ target }) => {
    if (target.closest("a, label, input") || !getSelection().isCollapsed) return;
    target.closest("tr")?.querySelector("a[data-navigable]")?.click();
  };
  const renderRow = (row, index) =>
    h(
      "tr",
      visibleColumns.map(([, className, renderCell]) => h("td", { class: className }, renderCell(row, index))),
    );
  return h(
    `div.card.table.${tableClass}`,
    h(
      "table",
      h(
        "thead",
        h(
          "tr",
          visibleColumns.map(([title, className]) => h("th", { class: className, scope: "col" }, title)),
        ),
      ),
      h("tbody", { onclick }, rows.map(renderRow)),
    ),
  );
}

/** Renders [title, href] `tabs`, and marks the one at `selectedIndex`. */
export function renderTabs(tabs, selectedIndex) {
  return h(
    "nav.tabs",
    tabs.map(([title, href], index) =>
      h("a", { href, "data-key": index + 1, "aria-current": index === selectedIndex && "page" }, title),
    ),
  );
}

export function renderRunTabs(run, selectedIndex) {
  return renderTabs(
    [
      ["Overview", buildUrl([run])],
      ["Groups", buildGroupListUrl(run)],
    ],
    selectedIndex,
  );
}

/** Renders the previous and next `links`, each [title, href]. A link without an href is disabled. */
export function renderPager(...links) {
  return h(
    "nav.pager",
    links.map(([title, href], index) =>
      h("a.button", href ? { href, "data-key": "[]"[index] } : { "aria-disabled": "true" }, title),
    ),
  );
}

export function getRunState(run) {
  if (!run.pending) return run.closed ? "complete" : "idle";
  return run.cursor - run.acked >= (run.max_ahead ?? Infinity) ? "waiting for acks" : "running";
}

export function renderProgress(run) {
  const label = `${formatCount(run.cursor)} of ${formatCount(run.submitted)} tasks finished`;
  return h("progress", { value: run.cursor, max: run.submitted || 1, "aria-label": label });
}

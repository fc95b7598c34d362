// Charts. Their coordinates are percentages, so they resize with the window without being rendered again.

import { h } from "./dom.js";
import { formatCount, formatNumber, formatPercent, sum } from "./format.js";

const toCssPercent = (fraction) => `${(100 * fraction).toFixed(2)}%`;

/** Returns evenly spaced round values that enclose the range from `min` to `max`. */
function computeTicks(min, max) {
  if (max - min < 1e-9 * Math.max(1, Math.abs(max))) {
    max = Math.max(max, min < 0 ? 0 : 1);
    min = Math.min(0, min);
  }
  const minStep = (max - min) / 4;
  const magnitude = 10 ** Math.floor(Math.log10(minStep));
  const step = magnitude * [1, 2, 2.5, 5, 10].find((factor) => factor * magnitude >= minStep * (1 - 1e-9));
  const first = Math.floor(min / step);
  const last = Math.ceil(max / step);
  return Array.from({ length: last - first + 1 }, (_, index) => (first + index) * step);
}

/** Renders `content` over a gridline for each of `ticks`, with `xLabels` below it. */
function renderAxes(ticks, formatTick, xLabels, ...content) {
  const gridlines = ticks.map((tick, index) =>
    h("div.gridline", { style: { bottom: toCssPercent(index / (ticks.length - 1)) } }, h("span", formatTick(tick))),
  );
  return h(
    "div.chart",
    h("div.plot", gridlines, content),
    h(
      "div.axis",
      xLabels.map((text) => h("span", text)),
    ),
  );
}

/** Renders a line chart of `points`, each {x, y, label, href}, sorted by x. */
export function renderLineChart(points, xLabels) {
  const yValues = points.map((point) => point.y);
  const ticks = computeTicks(Math.min(...yValues), Math.max(...yValues));
  const scaleX = ({ x }) => (points.length > 1 ? (x - points[0].x) / (points.at(-1).x - points[0].x) : 0.5);
  const scaleY = ({ y }) => (y - ticks[0]) / (ticks.at(-1) - ticks[0]);
  const path = `M${points.map((point) => `${scaleX(point)} ${1 - scaleY(point)}`).join("L")}`;
  const svg = h(
    "svg",
    { viewBox: "0 0 1 1", preserveAspectRatio: "none", "aria-hidden": "true" },
    points.length > 1 && h("path.area", { d: `${path}V1H0Z` }),
    h("path.line", { d: path }),
  );
  const dots = points.map((point) =>
    h(points.length > 40 ? "a.dot.small" : "a.dot", {
      href: point.href,
      title: point.label,
      "aria-label": point.label,
      tabindex: -1,
      style: { left: toCssPercent(scaleX(point)), bottom: toCssPercent(scaleY(point)) },
    }),
  );
  return renderAxes(ticks, formatNumber, xLabels, svg, dots);
}

export function renderColumnChart(values, formatValue, xLabels) {
  const ticks = computeTicks(0, Math.max(...values));
  const columns = values.map((value) =>
    h("div", { title: formatValue(value), style: { height: toCssPercent(value / ticks.at(-1)) } }),
  );
  return renderAxes(ticks, formatValue, xLabels, h("div.columns", columns));
}

/** Renders a bar for each of `rows`, {name, value, variant, href}. Its length is the value's fraction of `total`. */
export function renderBarList(rows, formatValue = formatCount, total = sum(rows.map((row) => row.value)) || 1) {
  return h(
    "div.bars",
    rows.map(({ name, value, variant, href }) =>
      h(
        href ? "a" : "div",
        { href, "data-navigable": Boolean(href) },
        h("span.truncate", name),
        h("span.track", h(`span.bar.${variant}`, { style: { width: toCssPercent(value / total) } })),
        h("span.numeric", formatValue(value)),
        h("span.numeric.muted", formatPercent(value / total)),
      ),
    ),
  );
}

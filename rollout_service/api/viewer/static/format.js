// Formatting of numbers, times and message content.

export const MISSING = "–";

const INTEGER_FORMAT = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const COMPACT_FORMAT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const DECIMAL_FORMAT = new Intl.NumberFormat("en", {
  maximumFractionDigits: 3,
  maximumSignificantDigits: 2,
  roundingPriority: "morePrecision",
});

export const formatCount = (value) => (value == null ? MISSING : INTEGER_FORMAT.format(value));
export const formatCompact = (value) => (value == null ? MISSING : COMPACT_FORMAT.format(value));
export const formatSigned = (value) => (value > 0 ? "+" : "") + formatNumber(value);
export const pluralize = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
export const capitalize = (text) => text[0].toUpperCase() + text.slice(1);
export const sum = (values) => values.reduce((total, value) => total + value, 0);

export function formatPercent(fraction) {
  if (fraction == null) return MISSING;
  return fraction > 0 && fraction < 0.005 ? "<1%" : `${Math.round(100 * fraction)}%`;
}

export function formatNumber(value) {
  if (value == null) return MISSING;
  const needsExponent = value && (Math.abs(value) < 1e-4 || Math.abs(value) >= 1e9);
  return needsExponent ? value.toExponential(1) : DECIMAL_FORMAT.format(value || 0);
}

export function formatDuration(seconds) {
  if (seconds < 0.9995) return seconds > 0 && seconds < 0.001 ? "<1 ms" : `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${formatCount(seconds / 3600)} h`;
}

export function formatVersionRange(oldest, newest) {
  if (oldest == null) return MISSING;
  return oldest === newest ? `v${oldest}` : `v${oldest}–${newest}`;
}

/** Formats `unixSeconds` as a time if it is today, and otherwise as a date. */
export function formatTimestamp(unixSeconds) {
  const time = new Date(unixSeconds * 1000);
  const isToday = time.toDateString() === new Date().toDateString();
  return isToday
    ? time.toLocaleTimeString("en-GB")
    : time.toLocaleDateString("en-GB", { day: "numeric", month: "short" });
}

/** Converts message `content` to text. It is a string or, from an agent, a list of content parts. */
export function formatContent(content) {
  if (Array.isArray(content)) return content.map((part) => formatContent(part?.text ?? part)).join("\n");
  if (content == null) return "";
  return typeof content === "string" ? content : JSON.stringify(content, null, 2);
}

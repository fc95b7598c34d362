// The URL fragment holds the whole state of a view, so every view can be linked to: #/RUN/groups/SEQ/TRAJECTORY?query

// These patterns match only text that needs no escaping. No other text may reach the path of a request.
const PATH_PATTERNS = [/^[A-Za-z0-9][\w.-]*$/, /^groups$/, /^\d+$/, /^\d+$/];
const groupListQueries = new Map();

/** Returns the `path` components (null if invalid) and the `query` parameters of the URL fragment. */
export function parseRoute() {
  const [pathText, queryText] = location.hash.replace(/^#\/?/, "").split(/\?(.*)/);
  const path = pathText.split("/").filter(Boolean);
  const isValid = path.length <= PATH_PATTERNS.length && path.every((part, index) => PATH_PATTERNS[index].test(part));
  return { path: isValid ? path : null, query: Object.fromEntries(new URLSearchParams(queryText)) };
}

/** Returns `query` as a query string, without its null and empty values. */
export function buildQueryString(query) {
  const entries = Object.entries(query).filter(([, value]) => value != null && value !== "");
  return entries.length ? `?${new URLSearchParams(entries)}` : "";
}

export const buildUrl = (path, query = {}) => `#/${path.join("/")}${buildQueryString(query)}`;

/** Merges `changes` into the query of the current URL, without rendering the view again. */
export function updateQuery(changes) {
  const { path, query } = parseRoute();
  history.replaceState(null, "", buildUrl(path, { ...query, ...changes }));
}

/** Returns the URL of the group list of `run`, with the filters and the page that were last saved. */
export const buildGroupListUrl = (run) => buildUrl([run, "groups"], groupListQueries.get(run));
export const saveGroupListQuery = (run, query) => groupListQueries.set(run, query);

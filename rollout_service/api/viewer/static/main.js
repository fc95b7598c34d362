// The entry point: renders the view that the URL selects.
// A view is an async function of {path, query, signal, file} that returns nodes.

import { fetchJson, hasApiKey, setApiKey } from "./api.js";
import { h, setChildren } from "./dom.js";
import { renderGroupView } from "./group.js";
import { renderGroupListView } from "./groups.js";
import { renderOverviewView } from "./overview.js";
import { buildGroupListUrl, buildUrl, parseRoute } from "./router.js";
import { renderRunListView } from "./runs.js";
import { handleShortcut } from "./shortcuts.js";
import { renderTrajectoryView } from "./trajectory.js";

const VIEWS_BY_PATH_LENGTH = [
  renderRunListView,
  renderOverviewView,
  renderGroupListView,
  renderGroupView,
  renderTrajectoryView,
];
const root = document.documentElement;
const main = document.querySelector("main");
let viewController;
let dataSource;

/** Aborts the current view, renders the view of the current URL, and dispatches a `rendered` event on <main>. */
async function renderRoute() {
  viewController?.abort();
  viewController = new AbortController();
  const { signal } = viewController;
  const { path, query } = parseRoute();
  main.ariaBusy = "true";
  let content;
  try {
    if (!path) throw new Error("Page not found.");
    dataSource ??= await fetchJson("browse", signal);
    if (dataSource.file && !path.length) return location.replace(buildUrl([dataSource.runs[0].name]));
    content = await VIEWS_BY_PATH_LENGTH[path.length]({ path, query, signal, file: dataSource.file });
  } catch (error) {
    content = error.status === 401 ? renderApiKeyForm() : renderErrorPage(error);
  }
  if (signal.aborted) return;
  updateBreadcrumbs(path ?? []);
  document.getElementById("offline").hidden = true;
  setChildren(main, content);
  main.ariaBusy = "false";
  scrollTo(0, 0);
  (main.querySelector("[type=password]") ?? main).focus({ preventScroll: true });
  main.dispatchEvent(new Event("rendered"));
}

/** Sets the breadcrumbs and the document title from the route's path. */
function updateBreadcrumbs([run, groups, seq, trajectoryIndex]) {
  const breadcrumbs = [
    !dataSource?.file && ["Runs", buildUrl([])],
    run && [dataSource?.file ?? run, buildUrl([run])],
    groups && ["Groups", buildGroupListUrl(run)],
    seq && [`#${seq}`, buildUrl([run, groups, seq])],
    trajectoryIndex && [`Trajectory ${trajectoryIndex}`, location.hash],
  ].filter(Boolean);
  const lastIndex = breadcrumbs.length - 1;
  const links = breadcrumbs.map(([text, href], index) =>
    h("a", { href, "data-key": index === lastIndex - 1 && "u", "aria-current": index === lastIndex && "page" }, text),
  );
  setChildren(document.getElementById("breadcrumbs"), links);
  document.title = [...breadcrumbs.map(([text]) => text).reverse(), "rollout"].join(" · ");
}

function renderApiKeyForm() {
  const input = h("input", { type: "password", required: true, pattern: "[ -~]+", autocomplete: "off" });
  const onsubmit = (event) => {
    event.preventDefault();
    setApiKey(input.value.trim());
    renderRoute();
  };
  return h(
    "form.card.centered",
    { onsubmit },
    h("h1", "This service requires an API key"),
    h("p.muted", "A read-only key is sufficient. It is stored until this tab closes."),
    hasApiKey() && h("p.notice.error", { role: "alert" }, "The service rejected that key."),
    h("label", "API key", input),
    h("button.primary", "Open"),
  );
}

function renderErrorPage(error) {
  return h(
    "section.card.centered",
    { role: "alert" },
    h("h1", "Cannot load this page"),
    h("p", error.message),
    h("button", { onclick: renderRoute }, "Retry"),
  );
}

/** Switches between the light and dark themes. The empty string selects the system's theme. */
function toggleTheme() {
  const systemTheme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const nextTheme = (root.dataset.theme || systemTheme) === "dark" ? "light" : "dark";
  root.dataset.theme = nextTheme === systemTheme ? "" : nextTheme;
  localStorage.setItem("theme", root.dataset.theme);
}

root.dataset.theme = localStorage.getItem("theme") ?? "";
document.getElementById("theme").addEventListener("click", toggleTheme);
addEventListener("hashchange", renderRoute);
addEventListener("keydown", handleShortcut);
renderRoute();

// The tokens tab: the tokens of one segment, with their loss mask, logprobs and policy versions.

import { fetchJson } from "./api.js";
import { renderNotice, renderProperties } from "./components.js";
import { h, setChildren } from "./dom.js";
import { capitalize, formatCount, formatNumber, pluralize, sum } from "./format.js";
import { renderTokenDetails, renderTopLogprobs } from "./inspector.js";
import { buildUrl, updateQuery } from "./router.js";
import { MIN_COLOR_LOGPROB, SegmentModel } from "./segment.js";
import { isShortcut } from "./shortcuts.js";
import { renderMinimap, renderTokenText, TokenList } from "./token_list.js";

const COLOR_MODES = ["mask", "logprob", "version"];
let colorMode = COLOR_MODES[0]; // Persists across trajectories.

export async function renderTokensTab({ path, query, signal }, group, trajectory) {
  const segmentIndex = Number(query.segment ?? 0);
  if (!trajectory.segments[segmentIndex]) throw new Error(`This trajectory has no segment ${query.segment}.`);
  const segmentPath = `browse/${path[0]}/groups/${path[2]}/trajectories/${path[3]}/segments/${segmentIndex}`;
  const segment = new SegmentModel(trajectory, segmentIndex, await fetchJson(segmentPath, signal));
  if (!segment.length) throw new Error("This segment is empty.");
  const tokenList = new TokenList(segment, signal);
  const details = h("div.stack", { "aria-live": "polite" });
  const topLogprobsPanel = h("div");
  const legend = h("span.legend");
  const minimapNode = renderMinimap(segment, selectToken);
  const positionsByLogprob = segment.sortPositionsByLogprob();
  let selectedPosition;
  let debounceTimer;

  /** Selects the token at `position` and scrolls to it. A null `alignment` skips scrolling and the URL update. */
  function selectToken(position, alignment = "center") {
    if (selectedPosition !== undefined) tokenList.getTokenNode(selectedPosition).classList.remove("selected");
    selectedPosition = Math.max(0, Math.min(segment.length - 1, position));
    tokenList.getTokenNode(selectedPosition).classList.add("selected");
    if (alignment) tokenList.scrollToToken(selectedPosition, alignment);
    minimapNode.style.setProperty("--position", `${(100 * (selectedPosition + 0.5)) / segment.length}%`);
    setChildren(topLogprobsPanel);
    updateInspector(selectedPosition);
    clearTimeout(debounceTimer);
    // A held arrow key must not send a request for each token.
    if (alignment) debounceTimer = setTimeout(commitSelection, 120);
    else loadTopLogprobs();
  }

  function commitSelection() {
    if (signal.aborted) return;
    updateQuery({ at: selectedPosition });
    loadTopLogprobs();
  }

  async function loadTopLogprobs(position = selectedPosition) {
    if (!trajectory.segments[segmentIndex].has_top || !segment.loss_mask[position]) return;
    const content = await fetchJson(`${segmentPath}/top/${position}`, signal).then(
      ({ top }) => renderTopLogprobs(top, segment.token_ids[position]),
      (error) => renderNotice("error", error.message),
    );
    if (position === selectedPosition) setChildren(topLogprobsPanel, content);
  }

  function updateInspector(position) {
    setChildren(details, renderTokenDetails(segment, position));
    topLogprobsPanel.hidden = position !== selectedPosition;
  }

  function setColorMode(name) {
    colorMode = name;
    view.dataset.color = name;
    for (const button of modeButtons.children) button.ariaPressed = String(button.value === name);
    setChildren(legend, renderLegend(name, segment));
  }

  function handleArrowKey(event) {
    const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!direction || !isShortcut(event)) return;
    event.preventDefault();
    const turnStarts = segment.ranges.filter((range) => range.sampled).map((range) => range.start);
    const nextTurnStart =
      direction > 0
        ? turnStarts.find((start) => start > selectedPosition)
        : turnStarts.findLast((start) => start < selectedPosition);
    selectToken(event.shiftKey ? (nextTurnStart ?? selectedPosition) : selectedPosition + direction, "nearest");
  }

  const getTargetPosition = (event) => event.target.closest("[data-position]")?.dataset.position;
  tokenList.node.addEventListener(
    "click",
    (event) => getTargetPosition(event) && selectToken(Number(getTargetPosition(event)), "nearest"),
  );
  tokenList.node.addEventListener(
    "mousemove",
    (event) =>
      getTargetPosition(event) &&
      (event.movementX || event.movementY) &&
      updateInspector(Number(getTargetPosition(event))),
  );
  tokenList.node.addEventListener("mouseleave", () => updateInspector(selectedPosition));
  addEventListener("keydown", handleArrowKey, { signal });

  function handleModeClick(name) {
    setColorMode(name);
    updateQuery({ colour: name });
  }

  let rank = -1;
  function selectNextLeastLikely() {
    rank = (rank + 1) % positionsByLogprob.length;
    selectToken(positionsByLogprob[rank] ?? 0);
  }

  const modeButtons = h(
    "div.toggle-group",
    { role: "group", "aria-label": "Color by" },
    COLOR_MODES.map((name) =>
      h("button", { value: name, "data-key": name[0], onclick: () => handleModeClick(name) }, capitalize(name)),
    ),
  );
  const nextButton = h("button", { "data-key": "n", onclick: selectNextLeastLikely }, "Next least likely");
  const view = h(
    "div.stack",
    trajectory.segments.length > 1 && renderSegmentLinks(path, trajectory, segmentIndex),
    renderTokenizerNotice(segment, group),
    segment.divergence && renderDivergenceNotice(segment.divergence, segmentIndex, group, trajectory, selectToken),
    h("div.toolbar", h("div.heading", modeButtons, legend, nextButton), minimapNode),
    h(
      "div.split",
      tokenList.node,
      h(
        "aside.stack.inspector",
        h("section.card.stack", details, topLogprobsPanel),
        renderSegmentSummary(segment, positionsByLogprob, group),
      ),
    ),
  );
  setColorMode(COLOR_MODES.includes(query.colour) ? query.colour : colorMode);
  const hasPosition = /^\d+$/.test(query.at ?? "");
  const selectInitialToken = () =>
    selectToken(
      hasPosition ? Number(query.at) : (segment.ranges.find((range) => range.sampled)?.start ?? 0),
      hasPosition ? "center" : null,
    );
  document.querySelector("main").addEventListener("rendered", selectInitialToken, { once: true, signal });
  return view;
}

function renderSegmentLinks(path, trajectory, segmentIndex) {
  return h(
    "nav.segments",
    { "aria-label": "Segments" },
    h("span.muted", "Segment"),
    trajectory.segments.map(({ length }, segment) =>
      h(
        "a.button",
        {
          href: buildUrl(path, { view: "tokens", segment }),
          "aria-current": segment === segmentIndex && "true",
          title: pluralize(length, "token"),
        },
        String(segment),
      ),
    ),
  );
}

function renderTokenizerNotice(segment, group) {
  if (!segment.texts)
    return renderNotice(
      "info",
      "These are token IDs. To see their text, restart with ",
      h("code", "rollout view FILE --model NAME_OR_DIRECTORY"),
      ".",
    );
  return (
    segment.other_model &&
    renderNotice(
      "warning",
      `This group was generated with a different tokenizer or chat template (fingerprint ${group.fingerprint}), so the token text may be wrong. IDs, masks and logprobs are as stored.`,
    )
  );
}

/** Returns the reason why the segment at `segmentIndex` was started, as a clause. */
function describeSegmentStart(segmentIndex, group, trajectory) {
  const firstTurn = trajectory.turns.find((turn) => turn.segment === segmentIndex) ?? {};
  const { condensed_results: condensedCount, conversation } = firstTurn;
  if (condensedCount)
    return `${pluralize(condensedCount, "earlier tool result")} ${condensedCount > 1 ? "were" : "was"} condensed to fit the context limit`;
  if (conversation && trajectory.turns.find((turn) => turn.conversation === conversation) === firstTurn) {
    return `the agent started conversation ${conversation}, which does not extend an earlier one`;
  }
  if (group.context === "rerender")
    return "rendering the history again with the chat template produced tokens that differ from the previous prompt and completion";
  return "its prompt does not extend an earlier segment";
}

function renderDivergenceNotice(
  { segment: parentIndex, shared_token_count: sharedCount, parent_text: parentText, text: segmentText },
  segmentIndex,
  group,
  trajectory,
  selectToken,
) {
  return renderNotice(
    "info",
    h(
      "p",
      `A new segment begins because ${describeSegmentStart(segmentIndex, group, trajectory)}. It shares its first ${pluralize(sharedCount, "token")} with segment ${parentIndex}. `,
      h("button.link", { onclick: () => selectToken(sharedCount) }, "Go to the first differing token"),
    ),
    parentText != null &&
      renderProperties(
        ...[
          [parentIndex, parentText],
          [segmentIndex, segmentText],
        ].map(([index, text]) => [`Segment ${index} continues`, renderTokenText(text)]),
      ),
  );
}

function renderLegend(name, segment) {
  const renderLegendItem = (text, color) => h("span", h("i.swatch", { style: { background: color } }), text);
  if (name === "mask")
    return [renderLegendItem("trained", "var(--trained)"), renderLegendItem("context", "var(--context)")];
  if (name === "logprob") return h("span", "0", h("i.swatch.gradient"), `${MIN_COLOR_LOGPROB} or less`);
  const segmentVersions = segment.versions.filter((version) =>
    segment.versionSpans.some((span) => span.version === version),
  );
  return segmentVersions.map((version) => renderLegendItem(`v${version}`, segment.getVersionColor(version)));
}

function renderSegmentSummary(segment, sampledPositions, group) {
  return h(
    "section.card",
    h("h2", "Segment"),
    renderProperties(
      ["Tokens", formatCount(segment.length)],
      ["Trained", formatCount(sampledPositions.length)],
      [
        "Mean logprob",
        formatNumber(
          sum(sampledPositions.map((position) => segment.logprobs[position])) / (sampledPositions.length || 1),
        ),
      ],
      ["Logprobs", group.logprob_mode],
    ),
  );
}

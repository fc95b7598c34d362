// The tokens of a segment, and their minimap.

import { h, setChildren } from "./dom.js";
import { formatCount } from "./format.js";

const MIN_BLOCK_TOKENS = 400;
const MIN_COLLAPSED_PROMPT_TOKENS = 150;
const SCROLL_MARGIN_TOKENS = 3000;
const MAX_MINIMAP_BINS = 300;

/**
 * A virtualized list of a segment's tokens. All text is in the DOM, so that the browser's search finds it, but only
 * blocks near the viewport have an element per token.
 */
export class TokenList {
  constructor(segment, signal) {
    this.segment = segment;
    this.blocks = [];
    const rows = segment.ranges.map((range) =>
      h(
        "div.token-range",
        { "data-sampled": Boolean(range.sampled) },
        h("div.gutter", h("strong", range.name), formatCount(range.end - range.start)),
        h("div.blocks", this.#createBlocks(range)),
      ),
    );
    this.#collapsePrompt(rows[0]);
    this.node = h(
      "div.card.token-list",
      { tabindex: 0, role: "group", "aria-label": "Tokens. Use the arrow keys to select one." },
      rows,
    );
    const blocksByNode = new Map(this.blocks.map((block) => [block.node, block]));
    const observer = new IntersectionObserver(
      (entries) =>
        entries.forEach((entry) => entry.isIntersecting && this.#renderTokens(blocksByNode.get(entry.target))),
      { rootMargin: "600px" },
    );
    for (const block of this.blocks) observer.observe(block.node);
    signal.addEventListener("abort", () => observer.disconnect());
  }

  /** Returns the element of the token at `position`, and renders its block if necessary. */
  getTokenNode(position) {
    if (position < this.segment.ranges[0].end) this.expandPrompt();
    const block = this.blocks.find(({ end }) => position < end);
    this.#renderTokens(block);
    return block.node.children[position - block.start];
  }

  /**
   * Scrolls to the token at `position`; `alignment` is the `block` option of scrollIntoView. Nearby blocks are laid out
   * first, because their change of height would otherwise push the token out of the viewport.
   */
  scrollToToken(position, alignment) {
    for (const { start, end, node } of this.blocks)
      node.classList.toggle(
        "force-render",
        start < position + SCROLL_MARGIN_TOKENS && end > position - SCROLL_MARGIN_TOKENS,
      );
    this.getTokenNode(position).scrollIntoView({ block: alignment });
  }

  /** Collapses a long prompt to its last lines, so that the first turn is visible. */
  #collapsePrompt(row) {
    const button = h("button.link", { onclick: () => this.expandPrompt() }, "Show all");
    this.expandPrompt = () => {
      row.classList.remove("collapsed");
      button.remove();
    };
    if (this.segment.ranges[0].sampled || this.segment.ranges[0].end < MIN_COLLAPSED_PROMPT_TOKENS) return;
    row.classList.add("collapsed");
    row.firstChild.append(button);
  }

  /** Splits a token range into blocks. A block ends at a newline where possible, and never inside a character. */
  #createBlocks({ start, end }) {
    const nodes = [];
    let text = "";
    for (let position = start; position < end; position++) {
      const tokenText = this.segment.getText(position);
      text += tokenText;
      const tokenCount = position + 1 - start;
      if (
        position + 1 === end ||
        (tokenCount >= MIN_BLOCK_TOKENS && tokenText.endsWith("\n")) ||
        (tokenCount >= 4 * MIN_BLOCK_TOKENS && tokenText)
      ) {
        nodes.push(h("div.block", { style: { "--lines": Math.ceil(tokenCount / 16) } }, text));
        this.blocks.push({ start, end: position + 1, node: nodes.at(-1) });
        start = position + 1;
        text = "";
      }
    }
    return nodes;
  }

  #renderTokens(block) {
    if (block.isRendered) return;
    block.isRendered = true;
    const { segment } = this;
    setChildren(
      block.node,
      Array.from({ length: block.end - block.start }, (_, offset) => {
        const position = block.start + offset;
        const id = segment.token_ids[position];
        const sampled = segment.loss_mask[position];
        const classes = [
          "token",
          sampled && "sampled",
          position % 2 && "odd",
          segment.controls.has(id) && "control",
          id in segment.bytes && "partial",
        ];
        return h(
          "span",
          {
            class: classes.filter(Boolean).join(" "),
            "data-position": position,
            style: sampled ? segment.getTokenStyle(position) : null,
          },
          renderWithSymbols(segment.getText(position)),
        );
      }),
    );
  }
}

/**
 * Renders `text` with a symbol for each non-printing character. Only those in `retainedCharacters` also stay in the
 * text. The stylesheet generates the symbols, so they are not copied to the clipboard.
 */
function renderWithSymbols(text, retainedCharacters = "\n\t") {
  return text.split(/([\p{Cc}\p{Cf}\u2028\u2029])/u).map((part, index) => {
    if (index % 2 === 0) return part || null;
    const symbol = { "\n": "↵", "\t": "→" }[part] ?? `‹${part.codePointAt(0).toString(16).toUpperCase()}›`;
    return [h("i.symbol", { "data-symbol": symbol }), retainedCharacters.includes(part) ? part : null];
  });
}

/** Renders the `text` of a few tokens on one line, with a symbol for each space too. */
export const renderTokenText = (text) => h("span.token-text", renderWithSymbols(text.replaceAll(" ", "␣"), ""));

/** Renders the whole `segment` as a row of bins. Each shows its least likely token, and a click selects it. */
export function renderMinimap(segment, selectToken) {
  const binCount = Math.min(MAX_MINIMAP_BINS, segment.length);
  return h(
    "div.minimap",
    { "aria-hidden": "true" },
    Array.from({ length: binCount }, (_, bin) => {
      const start = Math.floor((bin * segment.length) / binCount);
      const end = Math.floor(((bin + 1) * segment.length) / binCount);
      const [position] = segment.sortPositionsByLogprob(start, end);
      return h(position === undefined ? "span" : "span.sampled", {
        style: position === undefined ? null : segment.getTokenStyle(position),
        onclick: () => selectToken(position ?? start),
      });
    }),
    h("b"),
  );
}

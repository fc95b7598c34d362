// The token inspector: the properties and the top logprobs of one token.

import { renderProperties } from "./components.js";
import { h } from "./dom.js";
import { formatCount, formatNumber } from "./format.js";
import { renderTokenText } from "./token_list.js";

const formatProbability = (logprob) => `${formatNumber(Number((100 * Math.exp(logprob)).toPrecision(3)))}%`;

export function renderTokenDetails(segment, position) {
  const id = segment.token_ids[position];
  const isSampled = segment.loss_mask[position] > 0;
  const bytes = segment.bytes[id];
  return [
    h("div.token-preview", segment.texts ? renderTokenText(segment.getText(position) || "…") : `id ${id}`),
    bytes &&
      h(
        "p.muted",
        "This token contains a partial UTF-8 character. A character is shown on the token that completes it.",
      ),
    renderProperties(
      ["Position", formatCount(position)],
      ["ID", String(id)],
      ["Bytes", bytes && h("code", bytes)],
      ["Kind", segment.controls.has(id) && "control token"],
      ["Part of", segment.ranges[segment.findRangeIndex(position)].name],
      ["Mask", isSampled ? "1, trained" : "0, context"],
      ["Logprob", isSampled && formatNumber(segment.logprobs[position])],
      ["Probability", isSampled && formatProbability(segment.logprobs[position])],
      ["Hint logprob", isSampled && segment.hint_logprobs && formatNumber(segment.hint_logprobs[position])],
      ["Version", isSampled && formatCount(segment.getVersion(position))],
    ),
  ];
}

export function renderTopLogprobs(topLogprobs, sampledId) {
  return (
    topLogprobs.length > 0 && [
      h("h2", "Top tokens"),
      h(
        "ol.candidates",
        topLogprobs.map(({ id, text, logprob }) =>
          h(
            "li",
            { "aria-current": id === sampledId && "true", style: { "--probability": `${100 * Math.exp(logprob)}%` } },
            text == null ? `id ${id}` : renderTokenText(text),
            h("span.numeric", formatProbability(logprob)),
          ),
        ),
      ),
    ]
  );
}

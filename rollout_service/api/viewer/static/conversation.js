// Rendering of messages: reasoning, tool calls with their arguments, and tool results with errors and truncation.

import { renderBadge, renderCollapsible, renderJson, renderNotice } from "./components.js";
import { h } from "./dom.js";
import { formatContent, formatCount, formatDuration, formatSigned, pluralize } from "./format.js";

const PREVIEW_CHARS = 3000;
const ROLES = new Set(["system", "user", "assistant", "tool"]);

/** Returns the conversations of `trajectory`, each with its indexed turns. Only an agent can have several. */
export function getConversations(trajectory) {
  const turns = trajectory.turns.map((turn, index) => ({ ...turn, index }));
  return (trajectory.conversations?.length ? trajectory.conversations : [trajectory]).map(
    ({ messages, prompt_messages: prompt, tools }, index) => ({
      messages,
      prompt,
      tools,
      turns: turns.filter((turn) => (turn.conversation ?? 0) === index),
    }),
  );
}

/** Renders every conversation of `trajectory`. `getTurnUrl` returns the URL of a turn's tokens, or null. */
export function renderConversations(trajectory, getTurnUrl, includePrompt = true) {
  return getConversations(trajectory).map((conversation, index, conversations) => [
    conversations.length > 1 &&
      h(
        "h2.conversation-title",
        `Conversation ${index}`,
        h("span", ` · ${pluralize(conversation.turns.length, "turn")}`),
      ),
    (includePrompt || index > 0) && renderPrompt(conversation),
    renderMessages(conversation, conversation.prompt, undefined, getTurnUrl),
  ]);
}

/** Renders the prompt of `conversation`. The tools and the messages before the last user message are collapsed. */
export function renderPrompt(conversation) {
  const { messages, prompt, tools } = conversation;
  const questionIndex = Math.max(
    0,
    messages.slice(0, prompt).findLastIndex((message) => message.role === "user"),
  );
  return [
    tools?.length > 0 && renderCollapsible(pluralize(tools.length, "tool"), h("div.card", renderJson(tools))),
    questionIndex > 0 &&
      renderCollapsible(
        `${pluralize(questionIndex, "earlier message")} of the prompt`,
        h("div.message-list", renderMessages(conversation, 0, questionIndex)),
      ),
    renderMessages(conversation, questionIndex, prompt),
  ];
}

/** Renders the messages of `conversation` from index `start` up to `end`. */
function renderMessages(conversation, start, end, getTurnUrl) {
  const callsById = new Map(conversation.turns.flatMap((turn) => turn.tool_calls).map((call) => [call.id, call]));
  const turns = mapMessagesToTurns(conversation);
  return conversation.messages.slice(start, end).map((message, offset) => {
    const messageTurns = turns.get(start + offset) ?? [];
    const call = start + offset >= conversation.prompt ? callsById.get(message.tool_call_id) : undefined;
    const reasoning = message.reasoning_content ?? message.reasoning;
    const text = formatContent(message.content);
    return [
      messageTurns.map((turn) => renderSegmentDivider(turn, conversation)),
      h(
        "article.message",
        {
          "data-role": ROLES.has(message.role) && message.role,
          "data-error": Boolean(call?.error),
          "data-navigable": true,
          tabindex: -1,
        },
        h(
          "header",
          h("strong", formatContent(message.role)),
          message.name && h("code", formatContent(message.name)),
          call && renderCallBadges(call),
          messageTurns.map((turn) => renderTurnBadges(turn, getTurnUrl(turn))),
        ),
        reasoning &&
          h("details.reasoning", { open: true }, h("summary", "Reasoning"), renderLongText(formatContent(reasoning))),
        text
          ? renderTruncatedText(text, call?.trimmed_chars)
          : !reasoning && !message.tool_calls?.length && h("p.muted", "(empty)"),
        message.tool_calls?.map(renderToolCall),
      ),
    ];
  });
}

/**
 * Maps the index of each assistant message to its turns. A message is one turn unless the environment continued it
 * inline. In that case the map is empty unless the assignment is unambiguous.
 */
function mapMessagesToTurns({ messages, prompt, turns }) {
  const assistantIndices = [...messages.keys()].filter(
    (index) => index >= prompt && messages[index].role === "assistant",
  );
  if (assistantIndices.length === turns.length)
    return new Map(assistantIndices.map((index, turnIndex) => [index, [turns[turnIndex]]]));
  return new Map(assistantIndices.length === 1 ? [[assistantIndices[0], turns]] : []);
}

function renderSegmentDivider(turn, { turns }) {
  const { segment, condensed_results: condensedCount } = turn;
  if (segment === (turns[turns.indexOf(turn) - 1] ?? turn).segment) return null;
  return h(
    "p.divider",
    `segment ${segment}`,
    condensedCount > 0 && `, after condensing ${pluralize(condensedCount, "earlier result")}`,
  );
}

function renderTurnBadges(turn, href) {
  return [
    h(
      href ? "a" : "span.muted",
      { href },
      `turn ${turn.index}`,
      turn.end > 0 && ` · ${pluralize(turn.end - turn.start, "token")}`,
    ),
    turn.tool_calls.some((call) => call.error === "malformed") && renderBadge("malformed call", "error"),
    turn.finish_reason === "length" && renderBadge("truncated at the token limit", "warning"),
    turn.reward != null && renderBadge(`reward ${formatSigned(turn.reward)}`, "info"),
  ];
}

function renderCallBadges(call) {
  return [
    call.duration_s > 0 && h("span.muted", formatDuration(call.duration_s)),
    call.error && renderBadge(call.error, "error"),
    call.trimmed_chars > 0 && renderBadge(`${formatCount(call.trimmed_chars)} characters truncated`, "warning"),
    call.condensed_chars > 0 && renderBadge(`condensed by ${formatCount(call.condensed_chars)} characters`, "info"),
  ];
}

function renderToolCall(call) {
  const { name, arguments: rawArguments } = call.function ?? call;
  const parsedArguments = parseArguments(rawArguments);
  return h(
    "div.call",
    h("div", h("span.muted", "calls "), h("code.name", formatContent(name))),
    parsedArguments
      ? h(
          "dl",
          Object.entries(parsedArguments).map(([key, value]) => [
            h("dt", key),
            h("dd", renderLongText(formatArgument(value))),
          ]),
        )
      : renderLongText(formatContent(rawArguments)),
  );
}

/** Parses `rawArguments` into an object, or returns null. Numbers keep their digits instead of being rounded. */
function parseArguments(rawArguments) {
  const preserveNumber = (_, value, context) =>
    typeof value === "number" && context ? JSON.rawJSON(context.source) : value;
  try {
    const value = typeof rawArguments === "string" ? JSON.parse(rawArguments, preserveNumber) : rawArguments;
    return value && Object.getPrototypeOf(value) === Object.prototype ? value : null;
  } catch {
    return null;
  }
}

/** Formats an argument `value`. A single-line string is quoted, to distinguish "7" from 7. */
const formatArgument = (value) => (typeof value === "string" && value.includes("\n") ? value : JSON.stringify(value));

/** Renders `text` and highlights the service's truncation marker, which the recorded `truncatedChars` identifies. */
function renderTruncatedText(text, truncatedChars) {
  const marker = `\n[... ${truncatedChars} characters cut ...]\n`;
  const index = truncatedChars ? text.indexOf(marker) : -1;
  if (index < 0) return renderLongText(text);
  return [
    renderLongText(text.slice(0, index)),
    h("mark.truncation-marker", marker.trim()),
    renderLongText(text.slice(index + marker.length)),
  ];
}

/** Renders `text`. Long text is collapsed to its start and its end, where an answer or an error usually is. */
function renderLongText(text) {
  if (text.length < 1.5 * PREVIEW_CHARS) return h("div.text", text);
  const alignToCodePoint = (index) => index + /[\udc00-\udfff]/.test(text[index]);
  const headEnd = alignToCodePoint((PREVIEW_CHARS * 2) / 3);
  const tailStart = alignToCodePoint(text.length - PREVIEW_CHARS / 3);
  const expandButton = h(
    "button.show-more",
    { onclick: () => node.replaceChildren(text) },
    `Show ${formatCount(tailStart - headEnd)} more characters`,
  );
  const node = h("div.text", text.slice(0, headEnd), expandButton, text.slice(tailStart));
  return node;
}

export const renderFailure = (error) =>
  error && renderNotice("error", h("strong", error.code), h("div.text", error.message));

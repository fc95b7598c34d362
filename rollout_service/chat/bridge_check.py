"""The start-up check that compares bridges with the template's render of whole conversations, as text and as ids."""

import os
from collections.abc import Iterator
from itertools import product

from rollout_client.types import Message

from ..errors import EpisodeError
from .model import ChatModel
from .template import (
    TemplateContext,
    make_assistant_message,
    make_probe_tool,
    make_tool_call_message,
    make_tool_result,
    make_user_message,
)

BRIDGE_MISMATCH_HINT = "Serve with --context rerender, which needs no bridge, or with another --chat-template"

# The kinds of round. A round is an assistant turn and the messages that follow it.
USER_MESSAGE = "user message"
TOOL_RESULT = "tool result"
PARALLEL_TOOL_RESULTS = "parallel tool results"

_SYSTEM_MESSAGES = [{"role": "system", "content": "Be brief."}]
_EXCERPT_CHARS = 120
_EXCERPT_CONTEXT_CHARS = 40


def get_round_kinds(model: ChatModel) -> list[str]:
    """Return the kinds of round that the template of `model` can render."""
    kinds = [USER_MESSAGE]
    if model.template.capabilities.renders_tool_results:
        kinds.append(TOOL_RESULT)
    if model.template.capabilities.supports_parallel_tool_calls:
        kinds.append(PARALLEL_TOOL_RESULTS)
    return kinds


def find_bridge_mismatch(model: ChatModel) -> str | None:
    """Check each kind of round as the first and as the third round. Describe the first mismatch, or return None."""
    for round_kinds in _generate_round_sequences(get_round_kinds(model)):
        try:
            mismatch = compare_bridge(model, round_kinds)
        except EpisodeError as error:
            mismatch = str(error)
        if mismatch:
            rounds = ", ".join(round_kinds)
            return f"the bridge differs from the chat template's full render for the rounds ({rounds}): {mismatch}"
    return None


def compare_bridge(model: ChatModel, round_kinds: tuple[str, ...]) -> str | None:
    """Compare the bridge of the last of `round_kinds` with the full render. Describe the mismatch, or return None."""
    context = TemplateContext([make_probe_tool()] if model.template.capabilities.renders_tool_results else [])
    messages: list[Message] = [*_SYSTEM_MESSAGES, make_user_message("Begin.")]
    for round_index, kind in enumerate(round_kinds):
        marker = f"said{round_index}here"
        turn, *new_messages = _make_round(kind, round_index, marker)
        messages += [turn, *new_messages]
    full_text = model.template.render(messages, context)
    has_earlier_results = any(kind != USER_MESSAGE for kind in round_kinds[:-1])
    bridge = model.bridge_builder.render(_SYSTEM_MESSAGES, has_earlier_results, new_messages, context)

    suffix = full_text.rpartition(marker)[2]
    closing_token = model.bridge_builder.closing_token_pattern.search(suffix)
    if closing_token is None:  # The template does not close a turn with a single tool call, but the model does.
        bridge = model.bridge_builder.closing_token_pattern.sub("", bridge, count=1)
        expected_text = suffix[-len(bridge) :]
    else:
        expected_text = suffix[closing_token.start() :]
    if bridge != expected_text:
        return _format_text_mismatch(expected_text, bridge)

    actual_ids = model.tokenizer.encode_rendered(bridge).tolist()
    expected_ids = model.tokenizer.reference.encode(full_text, add_special_tokens=False).ids[-len(actual_ids) :]
    if actual_ids != expected_ids:
        return f"the text {bridge!r} matches, but its token ids are {actual_ids} instead of {expected_ids}"
    return None


def _generate_round_sequences(kinds: list[str]) -> Iterator[tuple[str, ...]]:
    for last_kind in kinds:
        yield (last_kind,)
        for earlier_kinds in product(kinds[:2], repeat=2):
            yield (*earlier_kinds, last_kind)


def _make_round(kind: str, round_index: int, marker: str) -> list[Message]:
    """Return an assistant turn that contains `marker`, and the messages that follow it."""
    if kind == USER_MESSAGE:
        return [make_assistant_message(marker, "Thought."), make_user_message(f"Reply {round_index}.")]
    results = [
        make_tool_result(f"Result {round_index}.{index}", 2 * round_index + index)
        for index in range(1 if kind == TOOL_RESULT else 2)
    ]
    return [make_tool_call_message(results, marker), *results]


def _format_text_mismatch(expected_text: str, bridge: str) -> str:
    """Return an excerpt of both strings around their first difference."""
    common_length = len(os.path.commonprefix([bridge, expected_text]))  # noqa: RUF071
    start = max(0, common_length - _EXCERPT_CONTEXT_CHARS)
    end = start + _EXCERPT_CHARS
    return f"\n  template: {expected_text[start:end]!r}\n  bridge:   {bridge[start:end]!r}"

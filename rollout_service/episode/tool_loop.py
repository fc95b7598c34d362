"""Runs an episode to its trajectory. The tool loop alternates between the model's turns and the environment's."""

import contextlib
import time
from collections.abc import Awaitable, Callable

from rollout_client.types import TRUNCATING_STOP_REASONS, Message, StopReason, ToolCall, Trajectory, Turn

from ..chat import ParsedCompletion, ParsedToolCall
from ..chat.template import ToolSchema
from ..envs.instance import EnvironmentInstance, ToolResult, validate_reward
from ..errors import EpisodeError
from .base import Episode
from .condensing.blocks import EXTRACT_TOOL_NAME, CondensedBlockStore
from .conversation import BudgetExceededError, ConversationState, PendingMessage

EpisodeDriver = Callable[[Episode, EnvironmentInstance, list[Message]], Awaitable[StopReason]]
"""Runs an episode from its first prompt to its end, with at least one turn: the tool loop, or an agent."""
_NOT_RUN_RESULT = ToolResult("Not run: the episode is over.", "not_run")


async def run_episode(episode: Episode, instance: EnvironmentInstance, driver: EpisodeDriver) -> Trajectory:
    """Reset `instance`, let `driver` run `episode`, and return its scored trajectory.

    After an EnvironmentFailure or EpisodeError, `episode` holds the messages so far.
    """
    prompt = await instance.start(episode.task)
    with contextlib.closing(episode):  # Scoring needs no KV cache.
        stop_reason = await driver(episode, instance, prompt)
        segments = await episode.build_segments()

    scoring_start_time = time.monotonic()
    conversation = episode.conversations[episode.turns[-1].conversation]
    final_reward = await instance.compute_reward(conversation.messages)
    reward_parts = final_reward if isinstance(final_reward, dict) else {}
    final_rewards = reward_parts.values() if isinstance(final_reward, dict) else [final_reward]
    rewards = [reward for reward in (*final_rewards, *(turn.reward for turn in episode.turns)) if reward is not None]
    return Trajectory(
        index=episode.index,
        status="ok",
        stop_reason=stop_reason,
        truncated=stop_reason in TRUNCATING_STOP_REASONS,
        reward=validate_reward(sum(rewards), "the sum of the rewards") if rewards else None,
        reward_parts=reward_parts,
        score_s=round(time.monotonic() - scoring_start_time, 6),
        messages=conversation.messages,
        prompt_messages=conversation.prompt_messages,
        turns=episode.turns,
        segments=segments,
        usage=episode.get_usage(),
    )


async def run_tool_loop(
    tools: list[ToolSchema], episode: Episode, instance: EnvironmentInstance, prompt: list[Message]
) -> StopReason:
    """Sample a turn, then run its tool calls or pass it to `respond`, until the episode ends. Return why it ended."""
    if not prompt:
        raise EpisodeError("no_prompt", "the task has no prompt, and its environment's reset returned none")
    conversation = ConversationState(tools)
    pending = [PendingMessage(message) for message in prompt]
    while True:
        try:
            result = await episode.step(conversation, pending)
        except BudgetExceededError as error:
            return error.reason
        if result.truncation_reason:
            return result.truncation_reason
        if result.completion.calls:
            pending, is_done = await _run_tool_calls(episode, instance, result.turn, result.completion.calls)
        else:
            pending = await _get_feedback(instance, result.turn, result.completion)
            is_done = await instance.is_done()
        if is_done:
            await episode.record_messages(conversation, pending)
            return "done"
        if not pending:
            return "answered"


async def _run_tool_calls(
    episode: Episode, instance: EnvironmentInstance, turn: Turn, calls: list[ParsedToolCall]
) -> tuple[list[PendingMessage], bool]:
    """Run `calls` in order. Return their results, and whether the environment is done."""
    results = []
    is_done = False
    for call in calls:
        start_time = time.monotonic()
        result = _NOT_RUN_RESULT if is_done else await _run_tool_call(episode.condensed_blocks, instance, call)
        record = ToolCall(call.id, call.name, result.error, round(time.monotonic() - start_time, 6))
        turn.tool_calls.append(record)
        message = {"role": "tool", "tool_call_id": call.id, "name": call.name, "content": result.text}
        results.append(PendingMessage(message, record))
        _add_turn_reward(turn, result.reward)
        is_done = is_done or await instance.is_done()
    return results, is_done


async def _run_tool_call(
    blocks: CondensedBlockStore | None, instance: EnvironmentInstance, call: ParsedToolCall
) -> ToolResult:
    if blocks is None or call.name != EXTRACT_TOOL_NAME:
        return await instance.call_tool(call)
    try:
        return ToolResult(blocks.extract(call.arguments))
    except ValueError as error:
        return ToolResult(f"Error: {error}", "bad_arguments")


async def _get_feedback(
    instance: EnvironmentInstance, turn: Turn, completion: ParsedCompletion
) -> list[PendingMessage]:
    feedback = await instance.respond(completion.content, completion.sampled_text)
    _add_turn_reward(turn, feedback.reward)
    if feedback.text is None:
        return []
    turn.continued = feedback.inline
    message = {"role": "assistant" if feedback.inline else "user", "content": feedback.text}
    return [PendingMessage(message, inline=feedback.inline)]


def _add_turn_reward(turn: Turn, reward: float | None) -> None:
    if reward is not None:
        turn.reward = (turn.reward or 0.0) + reward

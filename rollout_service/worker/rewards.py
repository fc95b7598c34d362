"""The steps that need a whole group: reward functions, and advantages."""

import asyncio
import copy
import logging
import math
from collections.abc import Mapping, Set
from typing import Any

from rollout_client.backoff import compute_backoff_s
from rollout_client.messages import decode_tool_calls
from rollout_client.types import Failure, Message, Trajectory

from ..backends import PreparedTask
from ..envs.call_target import CallTarget
from ..envs.containment import convert_base_exceptions
from ..envs.executors.alarm_guard import MainThreadRequiredError
from ..envs.executors.base import CallTimeoutError, Executor, StuckCallError
from ..envs.executors.snapshot import take_snapshot
from ..envs.executors.subprocess import SubprocessExecutor
from ..envs.instance import create_executor, validate_reward
from ..envs.spec import EnvironmentSpec
from ..errors import EpisodeError, format_exception, get_exception_message

log = logging.getLogger(__name__)
_INITIAL_BACKOFF_S = 0.5
_MAX_BACKOFF_S = 25


async def apply_reward_functions(
    prepared: PreparedTask,
    environment: EnvironmentSpec,
    trajectories: list[Trajectory],
    states: list[object],
    max_attempts: int,
) -> dict[int, Exception]:
    """Add the rewards of the environment's reward functions to `trajectories`, whose final `states` they may read.

    Return the errors of the trajectories that have no valid reward, by index. Raise EpisodeError if a function fails
    `max_attempts` times.
    """
    errors: dict[int, Exception] = {}
    for function_index, function in enumerate(environment.reward_functions):
        name = function.name
        target = CallTarget("reward_function", name, function_index)
        values = await _call_with_retries(prepared, environment, target, trajectories, states, max_attempts)
        if len(values) != len(trajectories):
            raise EpisodeError("reward", f"{name} gave {len(values)} rewards for {len(states)} completions")
        for trajectory, value in zip(trajectories, values, strict=True):
            if value is None:  # As in TRL, the function does not apply to this completion.
                continue
            try:
                with convert_base_exceptions():
                    part = function.weight * validate_reward(value.item() if hasattr(value, "item") else value, name)
            except Exception as error:
                errors[trajectory.index] = EpisodeError("reward", get_exception_message(error))
                continue
            trajectory.reward_parts[name] = trajectory.reward_parts.get(name, 0) + part
            trajectory.reward = (trajectory.reward or 0) + part
    no_reward = EpisodeError("reward", "every reward function gave None")
    return {trajectory.index: no_reward for trajectory in trajectories if trajectory.reward is None} | errors


async def _call_with_retries(
    prepared: PreparedTask,
    environment: EnvironmentSpec,
    target: CallTarget,
    trajectories: list[Trajectory],
    states: list[object],
    max_attempts: int,
) -> list[Any]:
    """Return the values of the reward function `target`. Call it again if it raises, but not after a timeout."""
    timeout_s = prepared.task.budget.tool_timeout_s
    attempt = 1
    while True:
        needs_process = target.reward_function_index in environment.isolated_reward_indices
        executor: Executor = (
            SubprocessExecutor(environment.name, environment.reward_fork_server)
            if needs_process
            else create_executor(environment)
        )
        try:
            with convert_base_exceptions():
                instances = await asyncio.to_thread(list, map(take_snapshot, states)) if needs_process else states
                arguments = _build_arguments(prepared, environment, trajectories) | {"environments": instances}
                values = await executor.call(target, (), arguments, timeout_s)
                if isinstance(values, Mapping | Set | str | bytes | bytearray):
                    raise TypeError(f"it returned a {type(values).__name__}, not a list with one reward per completion")
                return list(values)
        except MainThreadRequiredError:
            environment.isolated_reward_indices.add(target.reward_function_index)
            continue
        except Exception as error:
            message = f"reward function {target.name}: {format_exception(error)}"
            if attempt >= max_attempts or isinstance(error, CallTimeoutError | StuckCallError):
                raise EpisodeError("reward", message) from error
            log.warning("%.300s; retrying after attempt %d of %d", message, attempt, max_attempts)
        finally:
            await executor.close(timeout_s, on_closed=lambda: None)
        await asyncio.sleep(compute_backoff_s(attempt, _INITIAL_BACKOFF_S, _MAX_BACKOFF_S))
        attempt += 1


def _build_arguments(
    prepared: PreparedTask, environment: EnvironmentSpec, trajectories: list[Trajectory]
) -> dict[str, Any]:
    """Return new copies of TRL's keyword arguments: one list for each column, with one item for each completion."""
    task = prepared.task
    model = prepared.model
    is_plain_chat = not (prepared.group.tools or environment.is_agent)
    is_text_format = isinstance(task.original_prompt, str) and is_plain_chat
    prompts: list[Any] = []
    completions: list[Any] = []
    completion_ids = [_get_completion_ids(trajectory) for trajectory in trajectories]
    for trajectory, ids in zip(trajectories, completion_ids, strict=True):
        # The copy precedes the decoding, since arguments may be nested too deeply for `deepcopy`.
        messages = [decode_tool_calls(message) for message in copy.deepcopy(trajectory.messages)]
        prompt = messages[: trajectory.prompt_messages]
        completion = messages[trajectory.prompt_messages :]
        # Without tools TRL does not parse a completion, so its reward functions expect the reasoning in the text.
        if is_text_format or (len(completion) == 1 and is_plain_chat):
            if model:
                text = model.tokenizer.decode(ids[:-1] if ids[-1] in model.stop_ids else ids)
            else:
                text = "\n".join(map(_format_with_reasoning, completion))
            completion = [{"role": "assistant", "content": text}]
        prompts.append(prompt[-1]["content"] if is_text_format else prompt)
        completions.append(completion[0]["content"] if is_text_format else completion)
    columns = {name: [value] * len(trajectories) for name, value in task.args.items()}
    arguments = copy.deepcopy(columns) | {"prompts": prompts, "completions": completions}
    # For a chat API, an empty list could be mistaken for a short completion.
    arguments["completion_ids"] = completion_ids if model else [None] * len(trajectories)
    return arguments | {"trainer_state": None, "log_extra": _ignore_arguments, "log_metric": _ignore_arguments}


def _ignore_arguments(*_: object, **__: object) -> None:
    """Replace the logging callbacks that TRL passes to reward functions."""


def _get_completion_ids(trajectory: Trajectory) -> list[int]:
    return [token for segment in trajectory.segments for token in segment.token_ids[segment.prompt_length :].tolist()]


def _format_with_reasoning(message: Message) -> str:
    """Join the reasoning that a chat API returns separately, with the markers that most reward functions expect."""
    reasoning = message.get("reasoning_content")
    return f"<think>\n{reasoning}\n</think>\n\n{message['content']}" if reasoning else str(message["content"])


def make_failed_trajectory(trajectory: Trajectory, failure: Failure) -> Trajectory:
    """Return `trajectory` with `failure`, and without its tokens and rewards."""
    retained = ("index", "attempts", "duration_s", "messages", "prompt_messages", "conversations", "usage")
    return Trajectory(status="failed", error=failure, **{name: getattr(trajectory, name) for name in retained})


def set_advantages(trajectories: list[Trajectory], divide_by_std: bool) -> None:
    """Set each advantage to the reward minus the group's mean. A trajectory without a reward is left out."""
    rewards = [trajectory.reward for trajectory in trajectories if trajectory.reward is not None]
    if not rewards:
        return
    # Equal rewards must give exactly 0, which a rounded mean might not.
    mean = rewards[0] if len(set(rewards)) == 1 else math.fsum(rewards) / len(rewards)
    std = math.sqrt(math.fsum((reward - mean) ** 2 for reward in rewards) / max(1, len(rewards) - 1))
    for trajectory in trajectories:
        if trajectory.reward is not None:
            trajectory.advantage = (trajectory.reward - mean) / (std + 1e-6 if divide_by_std else 1)

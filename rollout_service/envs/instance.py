"""An episode's interface to one environment instance. It separates the model's mistakes from environment failures."""

import copy
import logging
import math
import numbers
from collections.abc import Awaitable, Mapping
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from rollout_client.types import CallError, Message

from ..chat import ParsedToolCall
from ..errors import EpisodeError, format_exception, replace_surrogates
from ..task import Task
from .call_target import CallTarget
from .containment import convert_base_exceptions
from .executors.base import CallTimeoutError, Executor, StuckCallError
from .executors.cpu_queue import CpuBoundExecutor
from .executors.in_process import InProcessExecutor
from .executors.subprocess import SubprocessExecutor
from .messages import append_observation, convert_to_text, insert_preamble, validate_messages
from .protocol import Endpoint, EnvironmentFailure, FailedCallFeedback, Feedback
from .spec import EnvironmentSpec

log = logging.getLogger(__name__)
T = TypeVar("T")


class ToolResult(NamedTuple):
    """The text that the model sees for a tool call, the kind of error if it failed, and the turn's reward if any."""

    text: str
    error: CallError | None = None
    reward: float | None = None


class EnvironmentInstance:
    """One instance of the environment `spec`, for one attempt at an episode. `timeout_s` limits each call into it.

    The caller acquires a slot from `spec.limiter` first, and `close` releases it.
    """

    def __init__(self, spec: EnvironmentSpec, timeout_s: float) -> None:
        self._spec = spec
        self._timeout_s = timeout_s
        self._executor = create_executor(spec)
        self._has_stuck_tool_call = False
        self.state: Any = None
        """The instance, or a snapshot of it, at the end of the episode. Reward functions receive it."""

    async def start(self, task: Task) -> list[Message]:
        """Create the instance, reset it with the args of `task`, and return the episode's first prompt."""
        prompt = [message.to_dict() for message in task.prompt]
        await _wrap_environment_errors("__init__", self._executor.create_instance(self._timeout_s))
        observation = await self._call_hook("reset", **copy.deepcopy(self._spec.bind_reset_arguments(task)))
        await self._check_ignored_attributes()
        if isinstance(observation, str):
            prompt = append_observation(prompt, replace_surrogates(observation))
        elif observation is not None:
            messages = validate_messages(observation, "reset")
            prompt = messages if self._spec.has_hook_parameter("reset", "prompt") else prompt + messages
        preamble = await self._read_attribute("preamble")
        return insert_preamble(prompt, validate_messages(preamble, "preamble")) if preamble and prompt else prompt

    async def run_agent(self, endpoint: Endpoint) -> None:
        """Run the agent against `endpoint`.

        Only the episode timeout applies, because that one is suspended while the agent waits for an engine.
        """
        await self._executor.call(CallTarget("hook", "run"), (), {"endpoint": endpoint}, math.inf)

    async def call_tool(self, call: ParsedToolCall) -> ToolResult:
        """Execute a tool call. An invalid call, a timeout or an exception in the tool becomes text for the model."""
        if call.error is not None:
            return ToolResult(f"Error: the tool call is malformed: {call.error}", "malformed")
        tool = self._spec.tools.get(call.name)
        if tool is None:
            names = ", ".join(self._spec.tools)
            return ToolResult(f"Error: there is no tool named {call.name!r}. The tools are: {names}", "unknown_tool")
        try:
            arguments = tool.validate(call.arguments)
        except Exception as error:
            return ToolResult(replace_surrogates(f"Error: bad arguments for {call.name}: {error}"), "bad_arguments")
        try:
            value = await self._executor.call(CallTarget("tool", call.name), (), arguments, self._timeout_s)
        except StuckCallError as error:
            self._has_stuck_tool_call = True
            return ToolResult(f"Error: {error}", "timeout")
        except (EnvironmentFailure, EpisodeError):
            raise
        except CallTimeoutError as error:
            return ToolResult(f"Error: {error}", "timeout")
        except Exception as error:
            self._log_first_tool_error(call.name, error)
            return ToolResult(f"Error: {format_exception(error)}", "raised")
        try:
            with convert_base_exceptions():
                feedback = _convert_to_feedback(value)
        except EpisodeError:
            raise
        except Exception as error:  # The model's call was valid, so it must not be shown an error.
            message = f"the result of tool {call.name} cannot be converted to text: {format_exception(error)}"
            raise EpisodeError("environment", message) from error
        call_error = value.error if isinstance(value, FailedCallFeedback) else None
        return ToolResult(feedback.text or "", call_error, feedback.reward)

    async def respond(self, content: str, sampled_text: str) -> Feedback:
        """Call the `respond` hook with an assistant message's parsed `content` and, if it takes it, `sampled_text`."""
        kwargs = {"sampled_text": sampled_text} if self._spec.has_hook_parameter("respond", "sampled_text") else {}
        value = await self._call_hook("respond", content, **kwargs)
        if not isinstance(value, str | Feedback | None):
            raise EpisodeError("environment", f"respond must return str, Feedback or None, not {type(value).__name__}")
        return _convert_to_feedback(value)

    async def is_done(self) -> bool:
        """Return whether the environment has ended the episode. A tool call that is stuck also ends it."""
        return self._has_stuck_tool_call or bool(await self._read_attribute("is_done"))

    async def compute_reward(self, messages: list[Message]) -> dict[str, float] | float | None:
        """Return the result of `get_reward` for the final `messages`, or None if the class has no such hook.

        If the environment has reward functions, also capture `state` for them.
        """
        if self._spec.reward_functions:
            self.state = await _wrap_environment_errors("reading the state", self._executor.get_state(self._timeout_s))
        if not hasattr(self._spec.cls, "get_reward"):
            return None
        takes_messages = self._spec.has_hook_parameter("get_reward", "messages")
        kwargs = {"messages": copy.deepcopy(messages)} if takes_messages else {}
        try:
            value = await self._executor.call(CallTarget("hook", "get_reward"), (), kwargs, self._timeout_s)
        except EnvironmentFailure:
            raise
        except Exception as error:
            raise EpisodeError("reward", f"get_reward raised {format_exception(error)}") from error
        if isinstance(value, Mapping) and value:
            return {
                replace_surrogates(str(name)): validate_reward(part, f"get_reward's {name!r}")
                for name, part in value.items()
            }
        return validate_reward(value, "get_reward")

    async def close(self, timeout_s: float) -> None:
        """Close the instance, and release its slot once it is closed."""
        await self._executor.close(timeout_s, self._spec.limiter.release)

    def _log_first_tool_error(self, tool_name: str, error: Exception) -> None:
        if self._spec.record_tool_error(tool_name, type(error).__name__):
            message = "environment %s: tool %s raised %.300s (later errors of this type are not logged)"
            log.warning(message, self._spec.name, tool_name, format_exception(error), exc_info=error)

    async def _call_hook(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call the hook `name`, or return None if the class does not define it."""
        if not hasattr(self._spec.cls, name):
            return None
        call = self._executor.call(CallTarget("hook", name), args, kwargs, self._timeout_s)
        return await _wrap_environment_errors(name, call)

    async def _read_attribute(self, name: str) -> Any:
        return await _wrap_environment_errors(name, self._executor.read_attribute(name, self._timeout_s))

    async def _check_ignored_attributes(self) -> None:
        call = self._executor.find_ignored_attributes(self._timeout_s)
        names = await _wrap_environment_errors("reading the state", call)
        if names:
            hint = "define them on the class, or rename them if they have another meaning"
            raise EpisodeError("environment", f"the attributes {names} are ignored when set on the instance; {hint}")


def create_executor(spec: EnvironmentSpec) -> Executor:
    """Return an executor for one instance of `spec`, in a subprocess if the environment is isolated."""
    if spec.fork_server and getattr(spec.cls, "_is_cpu_bound", False):
        return CpuBoundExecutor(spec.name, spec.fork_server)
    return SubprocessExecutor(spec.name, spec.fork_server) if spec.fork_server else InProcessExecutor(spec)


def validate_reward(value: Any, source: str) -> float:
    """Return `value` as a float, or raise an `EpisodeError` that names `source` if it is not a valid reward."""
    # The bound also keeps a group's sums and squares finite.
    if not (isinstance(value, numbers.Real | np.bool_) and -1e30 < cast(float, value) < 1e30):
        message = f"{source} returned {value!r:.80}, which is not a finite number between -1e30 and 1e30"
        raise EpisodeError("reward", replace_surrogates(message))
    return float(value)


async def _wrap_environment_errors(name: str, call: Awaitable[T]) -> T:
    """Await a `call` that the model did not request, and raise any error in it as an `EnvironmentFailure`."""
    try:
        return await call
    except EnvironmentFailure:
        raise
    except Exception as error:
        raise EnvironmentFailure(f"{name} raised {format_exception(error)}") from error


def _convert_to_feedback(value: Any) -> Feedback:
    if not isinstance(value, Feedback):
        return Feedback(convert_to_text(value))
    reward = None if value.reward is None else validate_reward(value.reward, "Feedback.reward")
    return Feedback(convert_to_text(value.text), reward, bool(value.inline))

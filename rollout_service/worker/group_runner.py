"""Runs the episodes of a task and scores its group. An episode's error is recorded in that episode's trajectory."""

import asyncio
import functools
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Set
from typing import NamedTuple

from rollout_client.backoff import compute_backoff_s
from rollout_client.invariants import check_trajectory
from rollout_client.types import Conversation, Failure, Group, Trajectory

from ..agents import AgentServer, run_agent
from ..backends import GenerationBackend, PreparedTask
from ..engines.scheduler import RunShare
from ..envs import EnvironmentFailure
from ..envs.containment import convert_base_exceptions
from ..envs.instance import EnvironmentInstance
from ..envs.registry import EnvironmentRegistry
from ..envs.spec import EnvironmentSpec
from ..episode import Episode, EpisodeDriver, PolicyRollbackError, run_episode, run_tool_loop
from ..errors import (
    EpisodeError,
    FailureCode,
    InvalidFieldError,
    format_exception,
    get_exception_message,
    redact_secrets,
    replace_surrogates,
)
from ..policy.gate import PolicyGate, PolicyRegistry
from ..runtime.deadline import Deadline
from ..runtime.logs import bind_log_fields
from ..runtime.throttle import EventLoopThrottle
from ..settings import Settings
from ..task import Task
from .rewards import apply_reward_functions, make_failed_trajectory, set_advantages

log = logging.getLogger(__name__)
_NO_ENVIRONMENT = EnvironmentSpec("none", object)
_INITIAL_BACKOFF_S = 0.2
_MAX_BACKOFF_S = 25
_MAX_FAILURE_MESSAGE_LENGTH = 4000
MAX_CONCURRENT_SCORINGS = 64
"""The number of groups of one environment whose reward functions may run at once."""


class EpisodeResult(NamedTuple):
    """The last attempt of one episode."""

    trajectory: Trajectory
    final_state: object = None
    """The environment instance as the episode left it, for reward functions."""
    sampled_policies: Set[tuple[int, int]] = frozenset()


class GroupRunner:
    """Turns tasks into groups, with episodes from `backend` and instances of `environments`."""

    def __init__(
        self,
        settings: Settings,
        backend: GenerationBackend,
        policies: PolicyRegistry,
        throttle: EventLoopThrottle,
        environments: EnvironmentRegistry,
    ) -> None:
        self._settings = settings
        self._backend = backend
        self._policies = policies
        self._throttle = throttle
        self._environments = environments
        self._agent_server = AgentServer(settings.max_body_bytes)
        self._scoring_slots: dict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(MAX_CONCURRENT_SCORINGS)
        )
        self._logged_failure_kinds: set[tuple[str, str]] = set()

    async def aclose(self) -> None:
        await self._agent_server.aclose()

    def validate_task(self, task: Task) -> None:
        """Raise InvalidFieldError if this service cannot run `task`."""
        environment = self._get_environment(task)
        try:
            environment.bind_reset_arguments(task)
        except TypeError as error:
            raise InvalidFieldError("args", f"they do not match reset of environment {task.env}: {error}") from None
        self._backend.validate_task(task, environment)

    async def run_group(
        self,
        task_id: str,
        task: Task,
        run: RunShare,
        update_episode_count: Callable[[int], None],
        update_waiting_count: Callable[[int], None],
    ) -> tuple[Group, int]:
        """Return the group of `task`, and a policy epoch at which none of its tokens had been rolled back.

        `update_episode_count` is called with each change in the number of the task's episodes in flight, and
        `update_waiting_count` with each change in the number of those that wait for an instance.
        """
        try:
            self.validate_task(task)  # At submission the engines may have been down, or the settings different.
        except InvalidFieldError as error:
            failure = Failure("invalid_task", str(error))
            return Group(task_id=task_id, status="failed", error=failure, env=task.env, metadata=task.metadata), 0
        environment = self._get_environment(task)
        gate = self._policies.get_gate(run.policy_name)
        prepared = self._backend.prepare_task(task_id, task, environment, run)
        results = await self._run_episodes(prepared, environment, gate, update_episode_count, update_waiting_count)
        policy = gate.policy
        trajectories = [result.trajectory for result in results]
        if environment.reward_functions:
            update_episode_count(task.n)  # Slow scoring must stop new claims, or unscored groups would accumulate.
            async with self._scoring_slots[environment.name]:
                await self._score_group(prepared, environment, trajectories, [result.final_state for result in results])
            update_episode_count(-task.n)
        set_advantages(trajectories, self._settings.divide_by_std)
        group = prepared.group
        group.policy = policy.name
        group.model = self._backend.get_model_name(policy)
        group.env = task.env
        group.metadata = task.metadata
        group.chat_template_kwargs = task.chat_template_kwargs
        group.trajectories = trajectories
        if not any(trajectory.status == "ok" for trajectory in trajectories):
            group.status = "failed"
            group.error = trajectories[0].error
        return group, policy.epoch

    def _get_environment(self, task: Task) -> EnvironmentSpec:
        if task.env is None:
            return _NO_ENVIRONMENT
        environment = self._environments.get(task.env)
        if environment is None:
            names = ", ".join(sorted(self._environments))
            hint = self._environments.unavailable_reasons.get(task.env, "add it with --env NAME=FILE.py:Class")
            raise InvalidFieldError("env", f"{task.env!r:.80} is not registered (known: {names}); {hint}")
        return environment

    async def _run_episodes(
        self,
        prepared: PreparedTask,
        environment: EnvironmentSpec,
        gate: PolicyGate,
        update_episode_count: Callable[[int], None],
        update_waiting_count: Callable[[int], None],
    ) -> list[EpisodeResult]:
        """Run all episodes concurrently. Those whose tokens are rolled back run again, even if they had finished."""
        results: dict[int, EpisodeResult] = {}
        pending_indices = list(range(prepared.task.n))

        async def run_one_episode(index: int) -> None:
            bind_log_fields(episode=index)
            await self._throttle.wait()
            results[index] = await self._run_with_retries(prepared, environment, index, update_waiting_count)
            update_episode_count(-1)

        try:
            while pending_indices:
                async with asyncio.TaskGroup() as task_group:
                    for index in pending_indices:
                        task_group.create_task(run_one_episode(index))
                policy = gate.policy
                pending_indices = [
                    index for index, result in results.items() if policy.is_rolled_back(result.sampled_policies)
                ]
                update_episode_count(len(pending_indices))
        finally:
            if prepared.summaries:
                prepared.summaries.close()
        return [results[index] for index in range(prepared.task.n)]

    async def _run_with_retries(
        self,
        prepared: PreparedTask,
        environment: EnvironmentSpec,
        index: int,
        update_waiting_count: Callable[[int], None],
    ) -> EpisodeResult:
        start_time = time.monotonic()
        deadline = Deadline(prepared.task.budget.timeout_s)
        attempt = 1
        first_message = ""
        while True:
            episode = prepared.create_episode(index, deadline)
            try:
                with convert_base_exceptions():
                    result = await self._run_attempt(prepared, environment, episode, deadline, update_waiting_count)
                break
            except PolicyRollbackError:  # This counts neither as an attempt nor toward the timeout.
                deadline = Deadline(prepared.task.budget.timeout_s)
                continue
            except Exception as error:
                failure = self._record_failure(environment, error)
                # A stuck call of an earlier attempt can be why the environment rejects this one.
                if first_message and isinstance(error, EpisodeError) and error.code == "environment":
                    failure = Failure(failure.code, f"{first_message}; then: {failure.message}")
                first_message = first_message or failure.message
                messages = episode.latest_conversation.messages
                result = EpisodeResult(
                    Trajectory(
                        index=index, status="failed", error=failure, messages=messages, usage=episode.get_usage()
                    )
                )
                if not isinstance(error, EnvironmentFailure) or attempt == self._settings.max_attempts:
                    break
            await asyncio.sleep(compute_backoff_s(attempt, _INITIAL_BACKOFF_S, _MAX_BACKOFF_S))
            attempt += 1
        result.trajectory.attempts = attempt
        result.trajectory.duration_s = round(time.monotonic() - start_time, 6)
        return result

    async def _run_attempt(
        self,
        prepared: PreparedTask,
        environment: EnvironmentSpec,
        episode: Episode,
        deadline: Deadline,
        update_waiting_count: Callable[[int], None],
    ) -> EpisodeResult:
        driver: EpisodeDriver = functools.partial(run_tool_loop, prepared.group.tools)
        if environment.is_agent:
            driver = functools.partial(run_agent, self._agent_server)
        await environment.limiter.acquire(self._settings.max_stuck_calls, update_waiting_count)
        instance = EnvironmentInstance(environment, prepared.task.budget.tool_timeout_s)
        try:
            async with deadline.enforce():
                trajectory = await run_episode(episode, instance, driver)
        finally:
            await instance.close(self._settings.close_timeout_s)
        if environment.is_agent:
            trajectory.conversations = [
                Conversation(state.messages, state.tools, state.prompt_messages) for state in episode.conversations
            ]
        violations = check_trajectory(trajectory, prepared.group.max_context_tokens, prepared.group.tokenless)
        if violations:
            raise EpisodeError("invariant", "; ".join(violations))
        return EpisodeResult(trajectory, instance.state, episode.sampled_policies)

    async def _score_group(
        self, prepared: PreparedTask, environment: EnvironmentSpec, trajectories: list[Trajectory], states: list[object]
    ) -> None:
        """Apply the reward functions. A trajectory that they cannot score is replaced by a failed one."""
        completed = [trajectory for trajectory in trajectories if trajectory.status == "ok"]
        errors: dict[int, Exception] = {}
        start_time = time.monotonic()
        try:
            environment.limiter.check_stuck_call_limit(self._settings.max_stuck_calls)
            if completed:
                completed_states = [states[trajectory.index] for trajectory in completed]
                errors = await apply_reward_functions(
                    prepared, environment, completed, completed_states, self._settings.max_attempts
                )
        except EpisodeError as error:
            errors = {trajectory.index: error for trajectory in completed}
        for trajectory in completed:
            trajectory.score_s = round(trajectory.score_s + time.monotonic() - start_time, 6)
        for index, cause in errors.items():
            trajectories[index] = make_failed_trajectory(trajectories[index], self._record_failure(environment, cause))

    def _record_failure(self, environment: EnvironmentSpec, error: Exception) -> Failure:
        """Log `error`, and return it as a trajectory's failure."""
        code: FailureCode
        if isinstance(error, EpisodeError):
            code = error.code
            message = str(error)
        elif isinstance(error, EnvironmentFailure):
            code = "environment"
            message = redact_secrets(get_exception_message(error)) or format_exception(error)
        else:
            code = "internal"
            message = format_exception(error)
        # Only the first failure of each kind has a traceback, since a broken environment fails every episode.
        cause = None
        if (environment.name, code) not in self._logged_failure_kinds:
            self._logged_failure_kinds.add((environment.name, code))
            cause = error if code == "internal" else error.__cause__
        log.warning("an attempt in %s failed (%s): %.300s", environment.name, code, message, exc_info=cause)
        return Failure(code, replace_surrogates(message[:_MAX_FAILURE_MESSAGE_LENGTH]))

"""The adapter for TRL's `AsyncGRPOTrainer`: a `loop_cls` that runs episodes on the service."""

from collections.abc import Iterator
from typing import Any, ClassVar

from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, Rollout, TurnRecord

from ..types import Segment
from ._conversion import convert_top_logprobs, get_completion_messages, require_reward, split_segment
from ._dispatcher import EpisodeDispatcher
from ._policy_sync import TrainerState
from ._trl_common import TRAINER_TOOLS_ERROR, convert_trl_config, reject_images
from .source import Source, reject_unsupported


class ServiceRolloutLoop(AsyncRolloutLoop):  # type: ignore[misc]
    """An `AsyncRolloutLoop` that runs its rollouts on the service.

    Subclass it and set `source`. Define the subclass at module level, because TRL instantiates it in another process.
    """

    source: ClassVar[Source]

    async def setup(self) -> None:
        """Validate the trainer's config and create the dispatcher."""
        reject_unsupported({TRAINER_TOOLS_ERROR: self.tools or self.environment_factories})
        self._settings = convert_trl_config(self.config, "max_turn_tokens", {"top_logprobs": self.num_sampler_logprobs})
        self._dispatcher = EpisodeDispatcher(self.source, self._get_trainer_state)
        self._tasks_by_group_id: dict[int, dict[str, Any]] = {}
        self._started_episode_counts: dict[int, int] = {}

    async def close(self) -> None:
        """Close the dispatcher."""
        await self._dispatcher.close()

    async def generate_one(self, prompt: Any, tools: Any, group_id: int = 0) -> Any:
        """Return one episode of the group `group_id` as a TRL `Rollout`. `prompt` and `tools` are unused."""
        task = self._tasks_by_group_id[group_id]
        group_size = self.config.num_generations
        self._started_episode_counts[group_id] += 1
        if self._started_episode_counts[group_id] == group_size:
            del self._tasks_by_group_id[group_id]
            del self._started_episode_counts[group_id]

        trajectory = await self._dispatcher.run_episode(group_id, task, group_size)
        executed_calls = [call for turn in trajectory.turns for call in turn.tool_calls if call.error != "not_run"]
        return Rollout(
            completion=get_completion_messages(trajectory),
            completion_ids=[
                token_id
                for turn in trajectory.turns
                for token_id in trajectory.segments[turn.segment].token_ids[turn.start : turn.end].tolist()
            ],
            turns=[_make_turn_record(segment) for segment in trajectory.segments],
            tool_call_count=len(executed_calls),
            tool_failure_count=sum(call.error is not None for call in executed_calls),
            reward=trajectory.reward if self.reward_funcs else require_reward(trajectory),
        )

    def _repeat_iterator(self) -> Iterator[tuple[int, int, dict[str, Any] | None]]:
        """Build each group's task from its dataset row as TRL iterates over the rows.

        `generate_one` cannot do this: it receives only the prompt, which two rows may share.
        """
        for group_id, row_index, row in super()._repeat_iterator():
            if row is not None and group_id not in self._tasks_by_group_id:
                reject_images(row)
                self._tasks_by_group_id[group_id] = self.source.build_task(row, self._settings)
                self._started_episode_counts[group_id] = 0
            yield group_id, row_index, row

    async def _get_trainer_state(self) -> TrainerState:
        # Read the version once. TRL's `_request_model` reads it again, and could name the next version's adapter.
        version = self.model_version
        return TrainerState(version, self.lora_name and f"{self.lora_name}-v{version}", server_url=self.vllm_server_url)

    async def _check_sampling_replay(self) -> None:
        """Do nothing: the service validates its engines' logprobs, and `setup` rejects settings that need a replay."""

    async def _init_kv_cap(self) -> None:
        """Do nothing: the service admits episodes by KV cache capacity."""

    async def _control_loop(self, stop_event: object) -> None:
        """Do nothing, so that TRL's concurrency limit stays at `max_concurrent_rollouts`."""


def _make_turn_record(segment: Segment) -> Any:
    """Convert `segment` to a TRL `TurnRecord`. Tokens that were not sampled get top ids -1 and top logprobs -inf."""
    sequence = split_segment(segment)
    top_ids, top_logprobs = convert_top_logprobs(segment) if segment.top else (None, None)
    return TurnRecord(
        prompt_ids=sequence.prompt_ids,
        output_ids=sequence.response_ids,
        output_log_probs=sequence.logprobs,
        output_mask=sequence.loss_mask,
        output_sampler_ids=top_ids,
        output_sampler_logprobs=top_logprobs,
    )

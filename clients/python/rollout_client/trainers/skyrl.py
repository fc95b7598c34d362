"""The adapter for SkyRL: a `GeneratorInterface` that runs episodes on the service."""

import itertools
from typing import Any

from skyrl.backends.skyrl_train.inference_servers.engine_utils import get_vllm_sampling_params
from skyrl.backends.skyrl_train.inference_servers.remote_inference_client import SKYRL_LORA_ADAPTER_NAME
from skyrl.train.generators.base import GeneratorInterface
from skyrl.train.generators.utils import apply_overlong_filtering, get_rollout_metrics

from ..merge import token_rewards
from ..types import Trajectory
from ._conversion import TrainingSequence, require_reward, split_segment
from ._dispatcher import EpisodeDispatcher, get_shared_dispatcher
from ._policy_sync import TrainerState
from .source import AdapterError, Source, TrainerSettings, convert_sampling_parameters, reject_unsupported

_IGNORED_SAMPLING_PARAMETERS = {"max_tokens", "logprobs", "skip_special_tokens", "include_stop_str_in_output"}


class ServiceGenerator(GeneratorInterface):  # type: ignore[misc]
    """A SkyRL generator that runs its rollouts on the service. Return it from `BasePPOExp.get_generator`.

    Args:
        source: The service to use, and the function that turns a dataset row into a task.
        generator_cfg: SkyRL's `cfg.generator`.
        inference_engine_client: SkyRL's engine client, which provides the engine URLs and the weight version.
        per_token_rewards: If True, put each turn's reward on its last token. Otherwise return one reward per episode.
    """

    def __init__(
        self, source: Source, generator_cfg: Any, inference_engine_client: Any, *, per_token_rewards: bool = False
    ) -> None:
        self._source = source
        self._config = generator_cfg
        self._engine_client = inference_engine_client
        self._per_token_rewards = per_token_rewards
        self._is_step_wise = generator_cfg.step_wise_trajectories
        engine_config = generator_cfg.inference_engine
        reject_unsupported(
            {
                "the service supports text only: unset vision_language_generator": (
                    generator_cfg.vision_language_generator
                ),
                "the service does not record expert routing: unset enable_return_routed_experts": (
                    engine_config.enable_return_routed_experts
                ),
                "the service does not record candidate sets: unset enable_return_sample_support_set": (
                    getattr(engine_config, "enable_return_sample_support_set", False)  # SkyRL 0.3 lacks it.
                ),
                "the service needs engines that both prefill and decode: unset enable_pd": engine_config.enable_pd,
                "the service renders the prompts: pass generator.chat_template to it with --chat-template instead": (
                    generator_cfg.chat_template.name_or_path
                ),
                "step-wise training reads only the last step's reward: unset per_token_rewards": (
                    self._is_step_wise and per_token_rewards
                ),
            }
        )
        self._build_settings(None)  # Reject unsupported sampling parameters now rather than at the first step.

    async def generate(self, input_batch: dict[str, Any]) -> dict[str, Any]:
        """Run one episode for each prompt of the `GeneratorInput` `input_batch`, and return a `GeneratorOutput`.

        The output has one row per episode or, with `step_wise_trajectories`, one row per segment.
        """
        dispatcher = get_shared_dispatcher(self._source, self, self._get_trainer_state, not self._is_step_wise)
        trajectories = await self._run_batch(dispatcher, input_batch)
        trajectory_ids = input_batch.get("trajectory_ids")
        reject_unsupported(
            {"step-wise training needs trajectory_ids in the input": self._is_step_wise and not trajectory_ids}
        )

        # These lists have one item per output row.
        sequences: list[TrainingSequence] = []
        trajectory_indices: list[int] = []
        rewards: list[float | list[float]] = []
        is_last_step: list[bool] = []
        for index, trajectory in enumerate(trajectories):
            self._validate_layout(trajectory)
            steps = self._get_steps(trajectory)
            sequences += steps
            trajectory_indices += [index] * len(steps)
            rewards += [0.0] * (len(steps) - 1)
            rewards.append(self._compute_reward(trajectory))
            is_last_step += [False] * (len(steps) - 1) + [True]

        stop_reasons = ["length" if trajectories[index].truncated else "stop" for index in trajectory_indices]
        loss_masks = [sequence.loss_mask for sequence in sequences]
        if self._config.apply_overlong_filtering:
            loss_masks = apply_overlong_filtering(loss_masks, stop_reasons)
        # Compute the metrics per episode. Otherwise step-wise rows would count as short episodes without a reward.
        episode_responses = [_concatenate_response_ids(trajectory) for trajectory in trajectories]
        episode_rewards = list(itertools.compress(rewards, is_last_step))
        return {
            "prompt_token_ids": [sequence.prompt_ids for sequence in sequences],
            "response_ids": [sequence.response_ids for sequence in sequences],
            "rewards": rewards,
            "loss_masks": loss_masks,
            "stop_reasons": stop_reasons,
            "rollout_logprobs": [sequence.logprobs for sequence in sequences],
            "rollout_metrics": get_rollout_metrics(episode_responses, episode_rewards) | dispatcher.get_metrics(),
            "trajectory_ids": [trajectory_ids[index] for index in trajectory_indices] if trajectory_ids else None,
            "trajectory_generation_times": [trajectories[index].duration_s for index in trajectory_indices],
            "rollout_expert_indices": None,
            "is_last_step": is_last_step if self._is_step_wise else None,
        }

    async def _run_batch(self, dispatcher: EpisodeDispatcher, batch: dict[str, Any]) -> list[Trajectory]:
        """Return one trajectory per prompt of `batch`. Consecutive prompts with one `instance_id` form a group."""
        settings = self._build_settings(batch.get("sampling_params"))
        prompt_count = len(batch["prompts"])
        trajectory_ids = batch.get("trajectory_ids")
        env_extras = batch.get("env_extras") or [{}] * prompt_count
        group_keys = [item.instance_id for item in trajectory_ids] if trajectory_ids else range(prompt_count)

        tasks_and_sizes = []
        for _, group_indices in itertools.groupby(range(prompt_count), group_keys.__getitem__):
            indices = list(group_indices)
            first = indices[0]
            row = {**env_extras[first], "prompt": batch["prompts"][first], "env_class": batch["env_classes"][first]}
            tasks_and_sizes.append((self._source.build_task(row, settings), len(indices)))
        return await dispatcher.run_groups(tasks_and_sizes)

    def _build_settings(self, sampling_params: dict[str, Any] | None) -> TrainerSettings:
        """Return the task settings for a batch's `sampling_params`, which default to those of the config."""
        config = self._config
        parameters = dict(sampling_params or get_vllm_sampling_params(config.sampling_params))
        if parameters.get("min_tokens") == 1:  # SkyRL sets this to prevent empty responses. A turn is never empty.
            del parameters["min_tokens"]
        max_turn_tokens = parameters.get("max_tokens")
        max_context_tokens = None
        if config.max_input_length and max_turn_tokens:
            max_context_tokens = config.max_input_length + max_turn_tokens
        budget = {
            "max_turns": config.max_turns,
            "max_turn_tokens": max_turn_tokens,
            "max_context_tokens": max_context_tokens,
        }
        sampling = convert_sampling_parameters(parameters, _IGNORED_SAMPLING_PARAMETERS)
        return TrainerSettings(sampling, budget, config.chat_template_kwargs)

    def _get_steps(self, trajectory: Trajectory) -> list[TrainingSequence]:
        segments = trajectory.segments if self._is_step_wise else trajectory.segments[:1]
        return [split_segment(segment) for segment in segments]

    def _validate_layout(self, trajectory: Trajectory) -> None:
        """Raise `AdapterError` if `trajectory` has messages between its turns, and the config forbids them."""
        messages_before_last = trajectory.messages[trajectory.prompt_messages : -1]
        roles = {message["role"] for message in messages_before_last} - {"assistant"}
        if roles and not self._config.use_conversation_multi_turn:
            raise AdapterError(
                f"generator.use_conversation_multi_turn is false, but an episode has a {min(roles)} message between "
                "its turns; set it to true, or give the environment the option inline = true"
            )

    def _compute_reward(self, trajectory: Trajectory) -> float | list[float]:
        """Return the reward of `trajectory`: a number or, with `per_token_rewards`, one for each response token."""
        total_reward = require_reward(trajectory)
        keeps_reward = not (trajectory.truncated and self._config.zero_reward_on_non_stop)
        if not self._per_token_rewards:
            return total_reward if keeps_reward else 0.0
        response_rewards = token_rewards(trajectory)[0][trajectory.segments[0].prompt_length :]
        if len(trajectory.segments) > 1:  # The trainer gets only the first, which must carry the whole reward.
            response_rewards[-1] += total_reward - response_rewards.sum()
        rewards: list[float] = (response_rewards * keeps_reward).tolist()
        return rewards

    async def _get_trainer_state(self) -> TrainerState:
        client = self._engine_client
        return TrainerState(
            client.weight_version,
            lora_name=SKYRL_LORA_ADAPTER_NAME if client.uses_lora_weight_sync else None,
            engine_urls=[url.rstrip("/") for url in client.server_urls],
        )


def _concatenate_response_ids(trajectory: Trajectory) -> list[int]:
    return [token_id for segment in trajectory.segments for token_id in split_segment(segment).response_ids]

"""The adapter for TRL's `GRPOTrainer`: a subclass whose `rollout_func` runs episodes on the service."""

import asyncio
import functools
import threading
from collections.abc import Coroutine
from os import PathLike
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

from accelerate.utils import broadcast_object_list, gather_object, is_peft_model
from trl import GRPOTrainer

from ..client import Client
from ..types import Trajectory
from ._conversion import get_completion_messages, get_policy_versions, require_reward, split_segment
from ._dispatcher import EpisodeDispatcher
from ._policy_sync import TrainerState
from ._trl_common import TRAINER_TOOLS_ERROR, convert_trl_config, reject_images
from .source import AdapterError, Source, reject_unsupported

T = TypeVar("T")


def service(service_reward: list[float | None], **_: object) -> list[float | None]:
    """Return the service's rewards. This is a TRL reward function, and TRL logs the rewards under its name."""
    return service_reward


class ServiceGRPOTrainer(GRPOTrainer):  # type: ignore[misc]
    """A `GRPOTrainer` that runs its rollouts on the service.

    It accepts the arguments of `GRPOTrainer`. `reward_funcs` is optional, and the service's reward is appended to it.

    Args:
        source: The service to use, and the function that turns a dataset row into a task.
        weights_root: The directory of the service's `weights_root` setting. The model or its LoRA adapter is saved
            there, and the service loads it into every engine. If None, TRL must send the weights to a vLLM server: set
            `use_vllm=True, vllm_mode="server"`.
    """

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        *,
        source: Source,
        weights_root: str | PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        use_vllm = args is not None and args.use_vllm
        has_weights_root = weights_root is not None
        reject_unsupported(
            {
                "the engine would never receive the updated weights: set weights_root, "
                'or set use_vllm=True and vllm_mode="server"': not use_vllm and not has_weights_root,
                "TRL and the service would both update the weights: unset either weights_root or use_vllm": (
                    use_vllm and has_weights_root
                ),
                'the service cannot reach a colocated vLLM: set vllm_mode="server"': (
                    use_vllm and args.vllm_mode != "server"
                ),
                TRAINER_TOOLS_ERROR: options.get("tools") or options.get("environment_factory"),
            }
        )
        if not isinstance(reward_funcs, list):
            reward_funcs = [reward_funcs] if reward_funcs else []
        super().__init__(model, [*reward_funcs, service], args, rollout_func=self._run_rollouts, **options)

        extra_sampling = {"vllm_structured_outputs_regex": self.args.vllm_structured_outputs_regex}
        extra_sampling |= self.args.generation_kwargs or {}
        self._settings = convert_trl_config(self.args, "max_response_tokens", extra_sampling)
        self._source = source
        get_trainer_state = None if has_weights_root else self._get_trainer_state
        self._dispatcher = EpisodeDispatcher(source, get_trainer_state, single_segment=True)
        self._weights_root = None if weights_root is None else Path(weights_root)
        self._published_step: int | None = None
        self._current_rows: list[dict[str, Any]] = []

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Any:
        """Save the dataset rows `inputs` for `_run_rollouts`, to which TRL passes only their prompts."""
        # TRL writes each episode's reward into its row, and one dict may occur several times in `inputs`.
        self._current_rows = [dict(row) for row in inputs]
        return super()._generate_and_score_completions(self._current_rows)

    def _run_rollouts(self, prompts: list[Any], _trainer: object) -> dict[str, list[Any]]:
        """Return one episode for each of this process's `prompts`, in the format of TRL's `rollout_func`."""
        if self._weights_root and self._published_step != self.state.global_step:
            self._publish_weights(self._weights_root)
        # A group may span several processes, so the main process runs the episodes of all of them.
        all_rows = gather_object(self._current_rows)
        main_result = self._run_groups(all_rows) if self.accelerator.is_main_process else None
        (all_trajectories,) = broadcast_object_list([main_result])
        start = self.accelerator.process_index * len(prompts)
        trajectories = all_trajectories[start : start + len(prompts)]

        sequences = [split_segment(trajectory.segments[0]) for trajectory in trajectories]
        has_other_reward_funcs = len(self.reward_funcs) > 1
        return {
            "prompt_ids": [sequence.prompt_ids for sequence in sequences],
            "completion_ids": [sequence.response_ids for sequence in sequences],
            "env_mask": [sequence.loss_mask for sequence in sequences],
            "logprobs": [sequence.logprobs for sequence in sequences],
            "service_reward": [
                trajectory.reward if has_other_reward_funcs else require_reward(trajectory)
                for trajectory in trajectories
            ],
            "service_messages": [get_completion_messages(trajectory) for trajectory in trajectories],
        }

    def _run_groups(self, rows: list[dict[str, Any]]) -> list[Trajectory]:
        """Return one trajectory for each of `rows`, in which TRL repeats every dataset row once per episode."""
        group_size = self.num_generations if self.model.training else self.num_generations_eval
        for row in rows:
            reject_images(row)
        tasks_and_sizes = [(self._source.build_task(row, self._settings), group_size) for row in rows[::group_size]]
        trajectories = _run_coroutine(self._dispatcher.run_groups(tasks_and_sizes))
        step = self.state.global_step
        other_versions = {version for trajectory in trajectories for version in get_policy_versions(trajectory)} - {
            step
        }
        if other_versions:
            raise AdapterError(
                f"episodes of step {step} were sampled by version {min(other_versions)} of policy "
                f"{self._source.policy!r}; if another job updates that policy, set Source.policy to another name"
            )
        for name, value in self._dispatcher.get_metrics().items():
            self._metrics["train" if self.model.training else "eval"][name] = [value]
        return trajectories

    async def _get_trainer_state(self) -> TrainerState:
        """Return what TRL has sent to its vLLM server. It does that before each call of `_run_rollouts`."""
        generation = self.vllm_generation
        return TrainerState(self.state.global_step, generation.lora_name, server_url=generation.vllm_client.base_url)

    def _publish_weights(self, weights_root: Path) -> None:
        """Make the service load the current weights, with the global step as the policy version.

        This also runs before the first step, because the engines may still have the weights of another job.
        """
        if self.accelerator.is_main_process:
            with Client(self._source.url, self._dispatcher.run_name) as client:
                client.configure(policy=self._source.policy)
                if self._published_step is None and is_peft_model(self.model):
                    self._discard_earlier_full_weights(client)
                model = SimpleNamespace(save_pretrained=self._save_on_all_processes)
                client.publish_weights(model, self.state.global_step, weights_root)
        else:
            self._save_on_all_processes(None)
        self._published_step = self.state.global_step

    def _save_on_all_processes(self, main_process_directory: str | None) -> None:
        """Save the model to the main process's directory. A sharded model needs every process for that."""
        (directory,) = broadcast_object_list([main_process_directory])
        self.save_model(directory, _internal_call=True)

    def _discard_earlier_full_weights(self, client: Client) -> None:
        """Restore the initial weights if the policy is a full checkpoint other than the base of this job's adapter."""
        policy = client.policy()
        is_full_checkpoint = policy.weights == policy.base_weights
        if policy.weights and is_full_checkpoint and Path(policy.weights).name != Path(self.model.name_or_path).name:
            client.resume(0)


@functools.cache
def _start_event_loop() -> asyncio.AbstractEventLoop:
    """Start an event loop in its own thread, because the trainer's thread may already run one, as in a notebook."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rollout-client", daemon=True).start()
    return loop


def _run_coroutine(coroutine: Coroutine[Any, Any, T]) -> T:
    future = asyncio.run_coroutine_threadsafe(coroutine, _start_event_loop())
    try:
        return future.result()
    finally:
        future.cancel()

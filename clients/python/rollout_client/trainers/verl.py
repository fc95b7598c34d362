"""The adapter for verl: an `AgentLoopBase` that runs episodes on the service."""

import uuid
from dataclasses import dataclass
from typing import Any, ClassVar

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopMetrics, AgentLoopOutput
from verl.trainer.ppo.score_centering import dummy_rollout_topk

from ..bodies import encode_json_body
from ..types import Segment, Trajectory
from ._conversion import convert_top_logprobs, get_policy_versions, get_tool_duration_s, split_segment
from ._dispatcher import get_shared_dispatcher
from ._policy_sync import TrainerState
from .source import AdapterError, Source, TrainerSettings, convert_sampling_parameters, reject_unsupported

_URL_SCHEMES_BY_ENGINE = {"vllm": "http", "sglang": "sglang+http"}
MAX_CONSECUTIVE_FAILURES = 256
_MAX_TURN_COUNT_WITH_TOP_LOGPROBS = 2


@dataclass
class _FailureStreak:
    """The episodes that have failed in this process since the last one that succeeded."""

    count: int = 0
    last_error: str = ""

    def record(self, error: Exception | None) -> None:
        self.count = self.count + 1 if error else 0
        self.last_error = repr(error)


_failure_streak = _FailureStreak()


def check_worker_health(_worker: object) -> None:
    """Raise `AdapterError` if the last `MAX_CONSECUTIVE_FAILURES` episodes in this worker process have failed."""
    if _failure_streak.count >= MAX_CONSECUTIVE_FAILURES:
        raise AdapterError(
            f"{_failure_streak.count} episodes in a row failed, the last with {_failure_streak.last_error}"
        )


class ServiceAgentLoop(AgentLoopBase):  # type: ignore[misc]
    """A verl agent loop that runs its rollouts on the service.

    Subclass it, set `source`, and list the subclass in the file at `rollout.agent.agent_loop_config_path`.
    """

    source: ClassVar[Source]

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> Any:
        """Run one episode of the dataset row `row` with `sampling_params`.

        Returns:
            An `AgentLoopOutput`, or a list with one per segment if the episode has several and verl accepts that.
        """
        try:
            self._validate_config()
            outputs = await self._run_episode(sampling_params, row)
        except Exception as error:
            _failure_streak.record(error)
            raise
        _failure_streak.record(None)
        return outputs if len(outputs) > 1 else outputs[0]

    def _validate_config(self) -> None:
        rollout_config = self.rollout_config
        model_config = self.config.actor_rollout_ref.model
        lora_config = model_config.get("lora") or {}
        reject_unsupported(
            {
                f"rollout.name must be vllm or sglang, got {rollout_config.name}": (
                    rollout_config.name not in _URL_SCHEMES_BY_ENGINE
                ),
                "KV-aware scheduling needs the cache size in vLLM's /metrics: set rollout.disable_log_stats=False": (
                    rollout_config.name == "vllm" and rollout_config.disable_log_stats
                ),
                "the service does not record expert routing: unset enable_rollout_routing_replay": (
                    rollout_config.enable_rollout_routing_replay
                ),
                "the service needs engines that both prefill and decode: unset disaggregation.enabled": (
                    rollout_config.disaggregation.enabled
                ),
                "the service ends a turn at its stop token: unset ignore_eos": rollout_config.ignore_eos,
                "the service renders the prompts: pass custom_chat_template to it with --chat-template instead": (
                    model_config.get("custom_chat_template")
                ),
                "verl's engines serve only the base model over HTTP, not its LoRA adapter: set model.lora.merge": (
                    (model_config.get("lora_rank") or lora_config.get("rank")) and not lora_config.get("merge")
                ),
            }
        )

    async def _run_episode(self, sampling_params: dict[str, Any], row: dict[str, Any]) -> list[Any]:
        is_v1_trainer = self.config.trainer.use_v1
        single_segment = not (is_v1_trainer and self.config.algorithm.adv_estimator == "grpo")
        settings = self._build_settings(sampling_params)
        task = self.source.build_task(row | {"prompt": list(row["raw_prompt"])}, settings)
        # The key includes the sampling parameters, because a greedy baseline has the same uid as the sampled episodes.
        group_key = (row.get("uid") or uuid.uuid4().hex, encode_json_body(settings.sampling))
        dispatcher = get_shared_dispatcher(self.source, self.server_manager, self._get_trainer_state, single_segment)
        trajectory = await dispatcher.run_episode(group_key, task)

        segments = trajectory.segments[:1] if single_segment else trajectory.segments
        prompt_length = segments[0].prompt_length
        if prompt_length > self.rollout_config.prompt_length:
            raise AdapterError(
                f"a prompt has {prompt_length} tokens including its tool schemas, but rollout.prompt_length is "
                f"{self.rollout_config.prompt_length}; increase data.max_prompt_length"
            )
        # The older trainer fails on a batch whose episodes have different keys here.
        reward_extra_info = trajectory.reward_parts if is_v1_trainer else {}
        return [_make_output(trajectory, segment, reward_extra_info) for segment in segments]

    def _build_settings(self, sampling_params: dict[str, Any]) -> TrainerSettings:
        config = self.rollout_config
        budget = {
            "max_response_tokens": config.response_length,
            "max_context_tokens": config.prompt_length + config.response_length,
            "max_turns": config.multi_turn.max_assistant_turns,
        }
        parameters = sampling_params | {"top_logprobs": sampling_params.get("topk_log_probs")}
        sampling = convert_sampling_parameters(parameters, ignored={"logprobs", "topk_log_probs"})
        return TrainerSettings(sampling, budget, self.apply_chat_template_kwargs)

    async def _get_trainer_state(self) -> TrainerState:
        """Generate one token to read the policy version, which verl's engines report only with a generation."""
        scheme = _URL_SCHEMES_BY_ENGINE[self.rollout_config.name]
        addresses = await self.server_manager._load_balancer.get_all_servers.remote()
        probe_output = await self.server_manager.generate(
            uuid.uuid4().hex, prompt_ids=[self.tokenizer.eos_token_id], sampling_params={"max_tokens": 1}
        )
        version = probe_output.extra_fields.get("max_global_steps") or 0
        return TrainerState(version, engine_urls=[f"{scheme}://{address}" for address in addresses])


def _make_output(trajectory: Trajectory, segment: Segment, reward_extra_info: dict[str, float]) -> Any:
    """Return the `AgentLoopOutput` for one `segment` of `trajectory`."""
    sequence = split_segment(segment)
    versions = get_policy_versions(trajectory)
    turn_count = 2 * len(trajectory.turns)  # verl also counts the prompt and each set of tool results as turns.
    top_fields = {}
    if segment.top:
        top_fields = _make_top_logprob_fields(segment)
        # verl rejects a higher count, because its own multi-turn loops have no rows for the tool results.
        turn_count = _MAX_TURN_COUNT_WITH_TOP_LOGPROBS
    return AgentLoopOutput(
        prompt_ids=sequence.prompt_ids,
        response_ids=sequence.response_ids,
        response_mask=sequence.loss_mask,
        response_logprobs=sequence.logprobs,
        reward_score=trajectory.reward,
        num_turns=turn_count,
        metrics=AgentLoopMetrics(
            generate_sequences=sum(turn.generate_s for turn in trajectory.turns),
            tool_calls=get_tool_duration_s(trajectory),
        ),
        extra_fields={
            "min_global_steps": versions[0],
            "max_global_steps": versions[-1],
            "stop_reason": trajectory.stop_reason,
            "reward_parts": trajectory.reward_parts,
            "reward_extra_info": dict(reward_extra_info),
            "turn_scores": [],
            "tool_rewards": [],
            **top_fields,
        },
    )


def _make_top_logprob_fields(segment: Segment) -> dict[str, Any]:
    """Return the extra fields for score centering. An untrained token gets verl's uniform placeholder row."""
    top_ids, top_logprobs = convert_top_logprobs(segment)
    is_untrained = segment.loss_mask[segment.prompt_length :] == 0
    placeholder_ids, placeholder_logprobs = dummy_rollout_topk(1, top_ids.shape[1])
    top_ids[is_untrained] = placeholder_ids.numpy()
    top_logprobs[is_untrained] = placeholder_logprobs.numpy()
    return {"response_topk_ids": top_ids, "response_topk_log_probs": top_logprobs}

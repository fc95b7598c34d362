"""The adapter for slime: a custom generate function that runs episodes on the service.

slime has no package to test against, so this module targets its source code of August 2026.
"""

import asyncio
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Coroutine
from typing import Any

import httpx
from slime.rollout.sglang_rollout import GenerateState

from ..bodies import encode_json_body
from ..types import Trajectory
from ._conversion import get_policy_versions, get_tool_duration_s, split_segment
from ._dispatcher import get_shared_dispatcher
from ._policy_sync import TrainerState
from .source import AdapterError, Source, TrainerSettings, convert_sampling_parameters, reject_unsupported

_ABORT_POLL_INTERVAL_S = 0.05
_ROUTER_TIMEOUT_S = 30
_IGNORED_SAMPLING_PARAMETERS = {
    "max_new_tokens",
    "skip_special_tokens",
    "spaces_between_special_tokens",
    "no_stop_trim",
}
_SAMPLE_RESULT_FIELDS = {
    "tokens",
    "response",
    "response_length",
    "loss_mask",
    "rollout_log_probs",
    "weight_versions",
    "reward",
    "rollout_top_p_token_ids",
    "rollout_top_p_token_offsets",
    "rollout_routed_experts",
    "teacher_log_probs",
    "remove_sample",
    "non_generation_time",
    "spec_info",
    "prefix_cache_info",
}


def generate_function(source: Source) -> Callable[..., Coroutine[Any, Any, Any]]:
    """Return a slime generate function that runs its rollouts on the service of `source`.

    Assign the result to a module-level name, and pass that name to `--custom-generate-function-path`.
    """

    async def generate(args: Any, sample: Any, sampling_params: dict[str, Any], evaluation: bool = False) -> Any:
        """Run one episode, write its results into `sample`, and return `sample`."""
        _validate_request(args, sample, evaluation)
        # slime requests every sample of a new group, although its semaphore may delay some of the calls. Of a retried
        # group, it may request only some samples.
        is_new_group = not evaluation and sample.status is sample.Status.PENDING and sample.group_index is not None
        _reset_sample(sample)
        row = sample.metadata | {"prompt": sample.prompt, "label": sample.label}
        task = source.build_task(row, _build_settings(args, sample, sampling_params, evaluation))

        router_url = f"http://{args.sglang_router_ip}:{args.sglang_router_port}"
        dispatcher = get_shared_dispatcher(
            source, router_url, _RouterClient(router_url).get_trainer_state, single_segment=True
        )
        if is_new_group:
            episode = dispatcher.run_episode(sample.group_index, task, args.n_samples_per_prompt)
        else:
            episode = dispatcher.run_episode((sample.group_index, encode_json_body(task)), task)
        state = GenerateState(args)
        trajectory = await _run_unless_aborted(episode, state)
        if trajectory is None:
            sample.status = sample.Status.ABORTED
        else:
            reward_key = (evaluation and args.eval_reward_key) or args.reward_key
            _fill_sample(sample, trajectory, state.tokenizer, reward_key)
        return sample

    return generate


def _validate_request(args: Any, sample: Any, evaluation: bool) -> None:
    reject_unsupported(
        {
            "the service renders the prompts: remove --apply-chat-template": args.apply_chat_template,
            "the service does not record candidate sets: remove --rollout-top-p": (
                args.rollout_top_p != 1 and not evaluation
            ),
            "the service does not record expert routing: remove --use-rollout-routing-replay": (
                args.use_rollout_routing_replay
            ),
            "the service supports text only, but a sample has multimodal_inputs": any(
                (sample.multimodal_inputs or {}).values()
            ),
        }
    )


def _build_settings(args: Any, sample: Any, sampling_params: dict[str, Any], evaluation: bool) -> TrainerSettings:
    budget = {
        "max_response_tokens": sampling_params["max_new_tokens"],
        "max_context_tokens": args.eval_max_context_len if evaluation else args.rollout_max_context_len,
    }
    chat_template_kwargs = (args.apply_chat_template_kwargs or {}) | sample.apply_chat_template_kwargs
    sampling = convert_sampling_parameters(sampling_params, _IGNORED_SAMPLING_PARAMETERS)
    return TrainerSettings(sampling, budget, chat_template_kwargs)


def _reset_sample(sample: Any) -> None:
    """Remove the results of any earlier attempt from `sample`, because an episode always starts from its prompt."""
    default_sample = type(sample)()
    for field in dataclasses.fields(sample):
        if field.name in _SAMPLE_RESULT_FIELDS:
            setattr(sample, field.name, getattr(default_sample, field.name))
    for key in ("service", "start_rollout_id"):
        sample.metadata.pop(key, None)


async def _run_unless_aborted(episode: Coroutine[Any, Any, Trajectory], state: Any) -> Trajectory | None:
    """Return the result of `episode`, or cancel it and return None once `state.aborted` is set.

    When slime has enough samples, it aborts its engines' requests and waits for the remaining calls. Without the
    cancellation, the service would continue the aborted turns.
    """
    task = asyncio.create_task(episode)
    try:
        while not (task.done() or state.aborted):
            await asyncio.wait([task], timeout=_ABORT_POLL_INTERVAL_S)
    finally:
        if task.cancel():
            await asyncio.wait([task])
    return None if task.cancelled() else task.result()


def _fill_sample(sample: Any, trajectory: Trajectory, tokenizer: Any, reward_key: str | None) -> None:
    """Write `trajectory` into `sample`. With a `reward_key`, the reward is a dict of its parts and their total."""
    sequence = split_segment(trajectory.segments[0])
    sample.tokens = sequence.prompt_ids + sequence.response_ids
    sample.response_length = len(sequence.response_ids)
    sample.loss_mask = sequence.loss_mask
    sample.rollout_log_probs = sequence.logprobs
    sample.response = tokenizer.decode(sequence.response_ids)
    sample.weight_versions = [str(version) for version in get_policy_versions(trajectory)]
    sample.non_generation_time = get_tool_duration_s(trajectory)
    sample.metadata["service"] = {"stop_reason": trajectory.stop_reason, "messages": trajectory.messages}
    sample.reward = trajectory.reward  # If it is None, slime's reward model scores the sample.
    if reward_key and trajectory.reward is not None:
        sample.reward = trajectory.reward_parts | {"reward": trajectory.reward}
        if reward_key not in sample.reward:
            raise AdapterError(f"--reward-key is {reward_key!r}, but the episode has only {', '.join(sample.reward)}")
    sample.status = sample.Status.TRUNCATED if trajectory.truncated else sample.Status.COMPLETED


@dataclasses.dataclass
class _RouterClient:
    """An HTTP client for slime's SGLang router at `url`, and for the workers behind it."""

    url: str

    @functools.cached_property
    def _http_client(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(timeout=_ROUTER_TIMEOUT_S, trust_env=False)

    async def get_trainer_state(self) -> TrainerState:
        """Return the latest weight version among the router's workers, and the URLs of those that hold it."""
        response = await self._get_json(f"{self.url}/workers")
        worker_urls = [worker["url"] for worker in response["workers"]]
        results = await asyncio.gather(*map(self._get_weight_version, worker_urls))
        versions = {url: version for url, version in zip(worker_urls, results, strict=True) if version is not None}
        if not versions:
            raise AdapterError(f"none of the {len(worker_urls)} workers of slime's router at {self.url} responds")
        latest_version = max(versions.values())
        engine_urls = [f"sglang+{url}" for url, version in versions.items() if version == latest_version]
        return TrainerState(latest_version, engine_urls=engine_urls)

    async def _get_weight_version(self, worker_url: str) -> int | None:
        """Return the weight version of a worker, or None if it has failed, in which case slime will replace it."""
        with contextlib.suppress(httpx.HTTPError):
            label = str((await self._get_json(f"{worker_url}/model_info")).get("weight_version"))
            return int(label) if label.isdecimal() else 0
        return None

    async def _get_json(self, url: str) -> Any:
        response = await self._http_client.get(url)
        return response.raise_for_status().json()

"""Runs `ServiceRolloutLoop` in TRL's AsyncRolloutWorker. AsyncGRPOTrainer itself needs a GPU."""

import contextlib
import importlib
import queue
from types import SimpleNamespace

import numpy as np
import pytest
from accelerate import PartialState
from datasets import Dataset
from transformers import AutoTokenizer
from trl import AsyncGRPOConfig
from trl.trainer.async_grpo_trainer import AsyncRolloutWorker, RolloutSample

from rollout_client.trainers import Source
from rollout_client.trainers.trl_async import ServiceRolloutLoop

ENGINE_KIND = "scripted"
ROWS = [{"prompt": [{"role": "user", "content": "Toss."}], "answer": 10 * index} for index in range(1000)]


def make_two_segment_task(row):
    return {"env": "coin", "args": {"answer": row["answer"], "ask_again": True}, "context": "rerender"}


class CoinRolloutLoop(ServiceRolloutLoop):
    """Reads the service's URL from `run_name`, because the port is known only at run time."""

    async def setup(self):
        self.source = Source(self.config.run_name, make_two_segment_task)
        await super().setup()


@contextlib.contextmanager
def start_worker(service, loop_class=CoinRolloutLoop, lora_name=None, **config_overrides):
    """Yield a running AsyncRolloutWorker whose model version is 3."""
    PartialState(cpu=True)
    defaults = {"use_cpu": True, "bf16": False, "report_to": [], "num_generations": 8, "run_name": service.url}
    defaults["vllm_server_base_url"] = service.engine_urls[0]
    config = AsyncGRPOConfig(str(service.directory / "output"), **defaults | config_overrides)
    worker = AsyncRolloutWorker(
        config,
        loop_class,
        processing_class=AutoTokenizer.from_pretrained(service.model_path),
        lora_name=lora_name,
        model_name="scripted",
        dataset=Dataset.from_list(ROWS),
        reward_funcs=[],
        eos_token_ids=[2],
    )
    worker.model_version = 3
    worker.start()
    try:
        yield worker
    finally:
        worker.stop()


def iterate_buffer(worker):
    """Yield the items of the worker's rollout buffer, and raise if the worker fails."""
    while True:
        worker.check_health(120)
        with contextlib.suppress(queue.Empty):
            yield worker.rollout_buffer.get(timeout=0.1)


def take_samples(worker, count, predicate=lambda sample: True):
    matches = (item for item in iterate_buffer(worker) if isinstance(item, RolloutSample) and predicate(item))
    return [next(matches) for _ in range(count)]


@pytest.fixture(scope="module")
def finished_job(module_service):
    """The results of taking 32 samples at model version 3, and then updating the version to 4."""
    module_service.pop_groups()
    # The concurrency limit is below the group size, so a loop that waited for all calls of a group would hang.
    with start_worker(module_service, lora_name="policy", max_concurrent_rollouts=3, temperature=0.7) as worker:
        samples = take_samples(worker, 32)
        policies = [module_service.get_json("policy")]
        worker.update_model_version(4)
        take_samples(worker, 1, lambda sample: sample.model_version == 4)
        policies.append(module_service.get_json("policy"))
    return SimpleNamespace(samples=samples, policies=policies, groups=module_service.pop_groups())


def test_service_follows_the_model_version_and_lora_name(finished_job):
    assert [(policy["version"], policy["model"]) for policy in finished_job.policies] == [
        (3, "policy-v3"),
        (4, "policy-v4"),
    ]


def test_samples_have_exact_tokens_and_logprobs(finished_job, module_service):
    for sample in finished_job.samples:
        start = int(sample.completion_mask.argmax())
        module_service.assert_exact(
            sample.input_ids[:start].tolist(),
            sample.input_ids[start:].tolist(),
            sample.completion_mask[start:].tolist(),
            sample.old_log_probs[start:].tolist(),
        )


def test_samples_have_top_logprobs_for_their_trained_tokens(finished_job):
    for sample in finished_job.samples:
        is_trained = sample.completion_mask == 1
        assert sample.sampler_ids.shape == (len(sample.input_ids), 8)
        # The scripted engine always samples its most likely token.
        np.testing.assert_array_equal(sample.sampler_ids[:, 0], np.where(is_trained, sample.input_ids, -1))
        expected_logprobs = np.where(is_trained, sample.old_log_probs, -np.inf)
        np.testing.assert_array_equal(sample.sampler_log_probs[:, 0], expected_logprobs)


def test_samples_have_the_reward_of_their_row(finished_job):
    for sample in finished_job.samples:
        assert sample.metrics["reward_trained"] - 10 * sample.group_id in (0, 0.5)


def test_tool_call_arguments_are_dicts(finished_job):
    for sample in finished_job.samples:
        assert sample.completion[0]["tool_calls"][0]["function"] == {"name": "toss", "arguments": {}}


def test_each_segment_is_a_sample_with_the_advantage_of_its_episode(finished_job):
    samples = finished_job.samples
    assert [sample.group_id for sample in samples].count(samples[0].group_id) == 16
    for first_segment, second_segment in zip(samples[::2], samples[1::2], strict=True):
        assert first_segment.advantage == second_segment.advantage != 0


def test_trainer_config_sets_the_group_size_and_the_temperature(finished_job):
    ok_groups = [group for group in finished_job.groups if group.status == "ok"]
    assert {(len(group.trajectories), group.sampling["temperature"]) for group in ok_groups} == {(8, 0.7)}


def test_adapter_error_reaches_the_trainer_process(service):
    with start_worker(service, top_k=50) as worker, pytest.raises(RuntimeError) as error_info:
        take_samples(worker, 1)
    assert "sampled with top_k" in f"{error_info.value} {error_info.value.__cause__}"


def test_vllm_server_that_the_service_does_not_sample_from_stops_the_trainer(service):
    with (
        start_worker(service, vllm_server_base_url=service.engine_urls[1]) as worker,
        pytest.raises(RuntimeError) as error_info,
    ):
        take_samples(worker, 1)
    assert "the same vLLM URL" in f"{error_info.value} {error_info.value.__cause__}"


def test_example_runs_episodes(service, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(service.copy_example("trl_async_grpo.py", tmp_path).parent)
    example = importlib.import_module("trl_async_grpo")
    with start_worker(service, example.CalculatorTrainer.loop_cls, score_centering=False) as worker:
        assert next(iterate_buffer(worker)) == 0  # No answer is correct, so TRL drops the group and reports its id.
    assert service.pop_groups()[0].env == "calculator"

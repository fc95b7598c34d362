"""Runs `ServiceAgentLoop` in verl's AgentLoopWorker. Plain objects replace verl's Ray actors."""

import asyncio
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import ray
import verl
from omegaconf import OmegaConf
from verl.experimental.agent_loop.agent_loop import AgentLoopOutput, AgentLoopWorker
from verl.protocol import DataProto
from verl.workers.rollout.llm_server import LLMServerClient
from verl.workers.rollout.replica import TokenOutput
from verl.workers.rollout.router import GlobalRequestLoadBalancer

from rollout_client.trainers import AdapterError
from rollout_client.trainers.verl import MAX_CONSECUTIVE_FAILURES, ServiceAgentLoop
from rollout_client.trainers.verl_manager import ServiceAgentLoopManager

ENGINE_KIND = "later"
PROMPT_LENGTH = 600
RESPONSE_LENGTH = 120
TWO_SEGMENT_FIELDS = {"ask_again": True, "context": "rerender"}


class CoinAgentLoop(ServiceAgentLoop):
    """`make_worker` sets its `source`."""


class FakeRayActor:
    """Exposes the methods of `instance` with Ray's calling convention, `actor.method.remote(...)`."""

    def __init__(self, instance):
        self._instance = instance

    def __getattr__(self, name):
        def remote(*args, **kwargs):
            future = asyncio.Future()
            future.set_result(getattr(self._instance, name)(*args, **kwargs))
            return future

        return SimpleNamespace(remote=remote)


class FakeVerlServer:
    """An inference server that reports `global_steps` as its weight version."""

    global_steps = 7

    def generate(self, **_):
        return TokenOutput(token_ids=[1], extra_fields={"global_steps": self.global_steps})


def make_worker(service, directory, server=None, target=f"{__name__}.CoinAgentLoop", task=None, overrides=None):
    """Return an AgentLoopWorker that runs the agent loop class `target`, with the config `overrides` by dotted name."""
    CoinAgentLoop.source = service.make_coin_source(lambda row: row["reward_model"]["ground_truth"], **task or {})
    loops_path = directory / "loops.yaml"
    loops_path.write_text(f"[{{name: service, _target_: {target}}}]")
    config = OmegaConf.load(Path(verl.__file__).parent / "trainer/config/_generated_ppo_trainer.yaml")
    config.actor_rollout_ref.model.path = service.model_path
    config.algorithm.adv_estimator = "grpo"
    rollout_config = config.actor_rollout_ref.rollout
    rollout_config.name = "vllm"
    rollout_config.disable_log_stats = False
    rollout_config.prompt_length = PROMPT_LENGTH
    rollout_config.response_length = RESPONSE_LENGTH
    rollout_config.temperature = 0.7
    rollout_config.agent.agent_loop_config_path = str(loops_path)
    rollout_config.agent.default_agent_loop = "service"
    for name, value in (overrides or {}).items():
        OmegaConf.update(config, name, value)
    servers = {url.removeprefix("http://"): FakeRayActor(server or FakeVerlServer()) for url in service.engine_urls}
    return AgentLoopWorker(config, LLMServerClient(config, FakeRayActor(GlobalRequestLoadBalancer(servers))))


def make_batch(*prompts):
    """Return a batch with three rows for each of `prompts`, whose answers are 10, 20 and so on."""
    rows = [
        {
            "raw_prompt": [{"role": "user", "content": prompt}],
            "reward_model": {"ground_truth": 10 * (index + 1)},
            "uid": f"row{index}",
        }
        for index, prompt in enumerate(prompts)
        for _ in range(3)
    ]
    columns = {key: np.fromiter((row[key] for row in rows), object) for key in rows[0]}
    return DataProto(non_tensor_batch=columns)


def get_sizes_and_temperatures(groups):
    return sorted((len(group.trajectories), group.sampling["temperature"]) for group in groups)


async def test_padded_output_has_the_exact_tokens_and_the_result_of_each_episode(service, tmp_path):
    output = await make_worker(service, tmp_path).generate_sequences(make_batch("Toss.", "Toss.", "Toss forever."))
    output.check_consistency()
    tensors = output.batch
    assert tensors["responses"].shape == (9, RESPONSE_LENGTH)
    assert tensors["rm_scores"].sum(1).int().tolist() == [10] * 3 + [20] * 3 + [30] * 3
    assert output.non_tensor_batch["stop_reason"].tolist() == ["answered"] * 6 + ["max_context"] * 3
    for row in tensors:
        prompt_ids = row["prompts"][row["attention_mask"][:PROMPT_LENGTH] == 1]
        length = row["attention_mask"][PROMPT_LENGTH:].sum()
        response_columns = [row[key][:length].tolist() for key in ("responses", "response_mask", "rollout_log_probs")]
        service.assert_exact(prompt_ids.tolist(), *response_columns)
    segments = [trajectory.segments[0] for group in service.pop_groups() for trajectory in group.trajectories]
    assert tensors["response_mask"].sum() == sum(segment.loss_mask.sum() for segment in segments)


async def test_rows_with_the_same_uid_form_one_group(service, tmp_path):
    await make_worker(service, tmp_path).generate_sequences(make_batch("Toss.", "Toss.", "Toss forever."))
    assert get_sizes_and_temperatures(service.pop_groups()) == [(3, 0.7)] * 3


async def test_greedy_baseline_is_a_separate_group(service, tmp_path):
    batch = make_batch("Toss.")
    batch.non_tensor_batch["__do_sample__"] = np.array([True, True, False])
    await make_worker(service, tmp_path).generate_sequences(batch)
    assert get_sizes_and_temperatures(service.pop_groups()) == [(1, 0), (2, 0.7)]


async def test_service_follows_the_engines_and_version_of_the_trainer(service, tmp_path):
    server = FakeVerlServer()
    worker = make_worker(service, tmp_path, server)
    for global_steps in (7, 8):
        server.global_steps = global_steps
        output = await worker.generate_sequences(make_batch("Toss."))
        assert set(output.non_tensor_batch["min_global_steps"]) == {global_steps}
        assert set(output.non_tensor_batch["max_global_steps"]) == {global_steps}
    assert set(service.get_registered_engine_urls()) == set(service.engine_urls)


async def run_v1_episode(worker, **sampling_params):
    """Return what the agent loop gives to the v1 trainer's worker, which would write it to a queue that needs Ray."""

    async def return_outputs(outputs, validate, **_):
        return outputs

    worker._agent_loop_postprocess = return_outputs
    row = {key: column[0] for key, column in make_batch("Toss.").non_tensor_batch.items()}
    trajectory_info = {"step": 1, "sample_index": 0, "rollout_n": 0, "validate": False}
    sampling_params["temperature"] = 1.0
    return await worker._run_agent_loop(sampling_params, trajectory_info, agent_name="service", **row)


async def test_reward_parts_are_available_as_group_filter_metrics(service, tmp_path):
    output = await run_v1_episode(make_worker(service, tmp_path))
    assert output.as_dict()["extra_fields"]["reward_extra_info"] == {"answer": 10, "heads": output.reward_score - 10}


async def test_top_logprobs_are_aligned_with_the_logits_that_predict_the_trained_tokens(service, tmp_path):
    output = await run_v1_episode(make_worker(service, tmp_path), topk_log_probs=4)
    fields = output.as_dict()
    is_trained = fields["response_mask"] == 1
    rows = slice(len(output.prompt_ids) - 1, -1)
    # The scripted engine always samples its most likely token.
    assert fields["rollout_topk_ids"][rows][is_trained, 0].tolist() == fields["responses"][is_trained].tolist()
    assert fields["rollout_topk_log_probs"][rows][is_trained, 0].equal(fields["rollout_log_probs"][is_trained])
    assert fields["rollout_topk_ids"][rows][~is_trained].unique(dim=0).tolist() == [[0, 1, 2, 3]]


async def test_manager_raises_only_while_the_episodes_of_a_worker_keep_failing(service, tmp_path, monkeypatch):
    monkeypatch.setattr(ray, "get", list)
    actor = Mock(__ray_call__=SimpleNamespace(remote=lambda function: function(None)))
    manager = ServiceAgentLoopManager.__new__(ServiceAgentLoopManager)
    manager.agent_loop_workers = [actor]
    prompts = SimpleNamespace(chunk=lambda count: ["chunk"] * count)
    worker = make_worker(service, tmp_path)
    for _ in range(MAX_CONSECUTIVE_FAILURES):
        with pytest.raises(AdapterError):
            await run_v1_episode(worker, seed=1)
    with pytest.raises(AdapterError, match=r"episodes in a row failed.*seed=1"):
        manager.generate_sequences(prompts)
    await run_v1_episode(worker)
    manager.generate_sequences(prompts)
    actor.generate_sequences.remote.assert_called_once_with("chunk")


async def test_v1_trainer_receives_one_output_per_segment(service, tmp_path):
    outputs = await run_v1_episode(make_worker(service, tmp_path, task=TWO_SEGMENT_FIELDS))
    assert [type(output) for output in outputs] == [AgentLoopOutput] * 2
    for output in outputs:
        service.assert_exact(output.prompt_ids, output.response_ids, output.response_mask, output.response_logprobs)
        assert int(output.as_dict()["rm_scores"][-1]) == 10


async def test_older_trainer_receives_one_row_per_episode_with_several_segments(service, tmp_path):
    worker = make_worker(service, tmp_path, task=TWO_SEGMENT_FIELDS, overrides={"trainer.use_v1": False})
    output = await worker.generate_sequences(make_batch("Toss."))
    assert output.batch["rm_scores"].sum(1).int().tolist() == [10] * 3
    assert len(service.pop_groups()) == 3


@pytest.mark.parametrize(
    ("name", "value", "expected_message"),
    [
        ("rollout.prompt_length", 100, "increase data.max_prompt_length"),
        ("rollout.enable_rollout_routing_replay", True, "expert routing"),
        ("rollout.disable_log_stats", True, "set rollout.disable_log_stats=False"),
        ("model.lora_rank", 8, "only the base model"),
    ],
)
async def test_unsupported_settings_are_rejected(service, tmp_path, name, value, expected_message):
    worker = make_worker(service, tmp_path, overrides={f"actor_rollout_ref.{name}": value})
    with pytest.raises(AdapterError, match=expected_message):
        await worker.generate_sequences(make_batch("Toss."))


async def test_example_runs_episodes(service, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(service.copy_example("verl_loop.py", tmp_path).parent)
    worker = make_worker(service, tmp_path, target="verl_loop.CalculatorAgentLoop")
    assert len(await worker.generate_sequences(make_batch("What is 5 * 2?"))) == 3
    assert [group.env for group in service.pop_groups()] == ["calculator"]

"""Trains a small model with TRL's GRPOTrainer and the embedded engine."""

from types import SimpleNamespace

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM

from rollout_client.trainers import AdapterError, Source
from rollout_client.trainers._dispatcher import EpisodeDispatcher
from rollout_client.trainers.trl import ServiceGRPOTrainer
from tests.trainers.service_handle import start_service_subprocess
from tests.trainers.trl_training import ROWS, TEMPERATURE, RecordingTrainer, make_grpo_config, make_length_task

ENGINE_KIND = "local"
# With these fields the template puts an empty reasoning block before the current turn but not before earlier turns,
# so each turn starts a new segment.
MULTI_SEGMENT_FIELDS = {
    "context": "rerender",
    "chat_template_kwargs": {"enable_thinking": False},
    "budget": {"max_turns": 3},
}


def make_trainer(service, **options):
    return RecordingTrainer(service.url, service.model_path, service.weights_root, **options)


@pytest.fixture(scope="module")
def finished_job(module_service, tmp_path_factory):
    """The results of training for four steps. The engine then has this job's weights."""
    reward_inputs = []

    def record_inputs(answer, service_reward, service_messages, **_):
        reward_inputs.extend(zip(answer, service_reward, service_messages, strict=True))
        return [None] * len(answer)

    module_service.pop_groups()
    config = make_grpo_config(tmp_path_factory.mktemp("output"))
    trainer = make_trainer(module_service, reward_funcs=record_inputs, args=config)
    trainer.train()
    groups = module_service.pop_groups()
    return SimpleNamespace(
        trainer=trainer,
        reward_inputs=reward_inputs,
        groups=groups,
        segments=[trajectory.segments[0] for group in groups for trajectory in group.trajectories],
        saved_weights=[path.name for path in module_service.weights_root.iterdir()],
        policy=module_service.get_json("policy"),
    )


def test_trainer_logprobs_match_the_service_logprobs_at_every_step(finished_job):
    assert len(finished_job.trainer.logprob_errors) == 4
    assert max(finished_job.trainer.logprob_errors) < 1e-3


def test_initial_weights_do_not_reproduce_the_logprobs_of_the_last_step(finished_job, module_service):
    """This shows that the comparison of logprobs would detect an engine with stale weights."""
    batch = finished_job.trainer.batches[-1]
    prompt_ids = batch["prompt_ids"][0][batch["prompt_mask"][0] == 1]
    completion_ids = batch["completion_ids"][0]
    token_ids = torch.cat([prompt_ids, completion_ids])
    initial_model = AutoModelForCausalLM.from_pretrained(module_service.model_path)
    logits = initial_model(token_ids[None]).logits[0, -len(completion_ids) - 1 : -1] / TEMPERATURE
    initial_logprobs = logits.log_softmax(-1).gather(1, completion_ids[:, None])[:, 0]
    loss_mask = batch["completion_mask"][0] * batch["tool_mask"][0]
    assert ((initial_logprobs - batch["sampling_per_token_logps"][0]) * loss_mask).abs().max() > 0.1


def test_reward_functions_receive_the_service_reward_and_messages_of_their_row(finished_job):
    assert len(finished_job.reward_inputs) == 32
    assert all(answer <= reward < answer + 1 for answer, reward, _ in finished_job.reward_inputs)
    assert any({"role": "user", "content": "Again."} in messages for *_, messages in finished_job.reward_inputs)


def test_environment_tokens_are_masked(finished_job):
    batch = finished_job.trainer.batches[-1]
    assert (batch["completion_mask"] > batch["tool_mask"]).any()


def test_trainer_config_sets_the_group_size_and_the_response_length(finished_job):
    assert [len(group.trajectories) for group in finished_job.groups] == [4] * 8
    assert max(len(segment.token_ids) - segment.prompt_length for segment in finished_job.segments) <= 40


def test_policy_version_is_the_global_step(finished_job):
    versions = [{span.version for span in segment.versions} for segment in finished_job.segments]
    assert versions == [{step} for step in range(4) for _ in range(8)]


def test_only_the_latest_weights_stay_on_disk(finished_job):
    assert finished_job.saved_weights == [finished_job.policy["weights"]]


@pytest.mark.usefixtures("finished_job")
def test_new_job_replaces_the_weights_of_the_previous_job(service, tmp_path):
    trainer = make_trainer(service, args=make_grpo_config(tmp_path, max_steps=1))
    trainer.train()
    assert max(trainer.logprob_errors) < 1e-3


def test_episodes_of_a_streamed_row_keep_separate_rewards(service, tmp_path):
    dataset = Dataset.from_list(ROWS).to_iterable_dataset()
    trainer = make_trainer(service, args=make_grpo_config(tmp_path, max_steps=1), train_dataset=dataset)
    trainer.train()
    assert len(trainer.batches[0]["advantages"].unique()) > 2


def test_evaluation_uses_the_latest_weights_and_its_own_group_size(service, tmp_path):
    config = make_grpo_config(tmp_path, max_steps=1, num_generations_eval=2, per_device_eval_batch_size=4)
    trainer = make_trainer(service, args=config)
    trainer.train()
    trainer.evaluate(Dataset.from_list(ROWS[:2]))
    assert len(trainer.logprob_errors) == 2
    assert max(trainer.logprob_errors) < 1e-3
    assert [len(group.trajectories) for group in service.pop_groups()] == [4, 4, 2, 2]


def make_server_mode_trainer(service, output_directory, server_url, make_task):
    """Return a trainer at step 2 that has sent an adapter to `server_url`. TRL's own transfer needs a GPU."""
    trainer = make_trainer(service, make_task=make_task, args=make_grpo_config(output_directory))
    trainer._dispatcher = EpisodeDispatcher(trainer._source, trainer._get_trainer_state)
    trainer.vllm_generation = SimpleNamespace(lora_name="policy-v3", vllm_client=SimpleNamespace(base_url=server_url))
    trainer.state.global_step = 2
    return trainer


def test_with_a_vllm_server_the_step_and_the_lora_name_are_sent_to_the_service(tmp_path):
    with start_service_subprocess(tmp_path, "scripted") as service:
        make_task = service.make_coin_source().task
        make_server_mode_trainer(service, tmp_path, service.engine_urls[0], make_task)._run_groups(ROWS[:1])
        policy = service.get_json("policy")
    assert (policy["version"], policy["model"]) == (2, "policy-v3")


def test_vllm_server_that_the_service_does_not_sample_from_is_rejected(service, tmp_path):
    trainer = make_server_mode_trainer(service, tmp_path, service.engine_urls[0], make_length_task)
    with pytest.raises(AdapterError, match="give the trainer and the service the same vLLM URL"):
        trainer._run_groups(ROWS[:1])


def echo_word(word: str) -> str:
    return word


@pytest.mark.parametrize(
    ("config_overrides", "trainer_options", "expected_message"),
    [
        ({}, {"weights_root": None}, "would never receive the updated weights"),
        ({"use_vllm": True, "vllm_mode": "colocate"}, {"weights_root": None}, "colocated"),
        ({}, {"tools": [echo_word]}, "the service runs the tools"),
        ({"top_p": 0.9, "top_k": 5}, {}, "sampled with top_p, top_k"),
        ({"repetition_penalty": 1.1}, {}, "sampled with repetition_penalty"),
        ({"generation_kwargs": {"temperature": 0.5}}, {}, "its own temperature"),
        ({"generation_kwargs": {"num_beams": 2}}, {}, "unsupported sampling parameters: num_beams=2"),
    ],
)
def test_constructor_rejects_unsupported_settings(
    service, tmp_path, config_overrides, trainer_options, expected_message
):
    options = {"weights_root": tmp_path, "train_dataset": Dataset.from_list(ROWS)} | trainer_options
    config = make_grpo_config(tmp_path, **config_overrides)
    with pytest.raises(AdapterError, match=expected_message):
        ServiceGRPOTrainer(service.model_path, args=config, source=Source(service.url), **options)


def test_multi_segment_episodes_are_counted_and_do_not_stop_training(service, tmp_path):
    config = make_grpo_config(tmp_path, max_steps=1, logging_steps=1)
    trainer = make_trainer(service, make_task=lambda row: make_length_task(row) | MULTI_SEGMENT_FIELDS, args=config)
    trainer.train()
    assert max(trainer.logprob_errors) < 1e-3
    assert trainer.state.log_history[0]["service/replaced_episodes"] > 0


def test_episode_without_a_reward_stops_training(service, tmp_path):
    with pytest.raises(AdapterError, match="has no reward"):
        make_trainer(service, make_task=lambda row: {}, args=make_grpo_config(tmp_path)).train()

"""Tests `ServiceGenerator` with SkyRL's input builder, validator and post-processing. Ray is not started."""

import runpy
import sys
import typing
from types import SimpleNamespace

import pydantic  # noqa: F401
import pytest
import typing_extensions

if sys.version_info < (3, 12):  # SkyRL passes a typing.TypedDict to pydantic, which accepts one only from Python 3.12.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(typing, "TypedDict", typing_extensions.TypedDict)
        import skyrl.tinker.types  # noqa: F401

from skyrl.backends.skyrl_train.inference_servers.engine_utils import get_vllm_sampling_params
from skyrl.backends.skyrl_train.inference_servers.remote_inference_client import RemoteInferenceClient
from skyrl.train.config import GeneratorConfig, SamplingParams
from skyrl.train.generators.base import GeneratorInterface, GeneratorOutput
from skyrl.train.generators.utils import concatenate_generator_outputs, merge_stepwise_output, prepare_generator_input
from skyrl.train.utils.trainer_utils import validate_generator_output

from rollout_client.trainers import AdapterError
from rollout_client.trainers.skyrl import ServiceGenerator

ENGINE_KIND = "later"


def make_config(**overrides):
    return GeneratorConfig(**{"max_turns": 4, "max_input_length": 1000} | overrides)


def make_engine_client(urls, **options):
    return RemoteInferenceClient(proxy_url=urls[0], server_urls=urls, data_parallel_size=1, **options)


def make_generator(service, config=None, source=None, **options):
    source = source or service.make_coin_source()
    return ServiceGenerator(source, config or make_config(), make_engine_client(service.engine_urls), **options)


def make_batch(*prompts, **sampling):
    """Return a GeneratorInput with two episodes for each of `prompts`, whose answers are 10, 20 and so on."""
    rows = [
        {
            "prompt": [{"role": "user", "content": prompt}],
            "env_class": None,
            "env_extras": {"answer": 10 * (index + 1)},
            "uid": str(index),
        }
        for index, prompt in enumerate(prompts)
    ]
    return prepare_generator_input(rows, 2, get_vllm_sampling_params(SamplingParams(**sampling)), "any", "train", 1)[0]


def assert_valid_output(service, output, prompt_count, step_wise=False):
    """Assert that SkyRL accepts `output`, and that its tokens and logprobs are exact."""
    validate_generator_output(prompt_count, output, step_wise)
    concatenate_generator_outputs([output], step_wise)
    assert output.keys() <= GeneratorOutput.__annotations__.keys()
    columns = [output[key] for key in ("prompt_token_ids", "response_ids", "loss_masks", "rollout_logprobs")]
    for row in zip(*columns, strict=True):
        service.assert_exact(*row)


def test_generator_implements_the_skyrl_interface(service):
    assert isinstance(make_generator(service), GeneratorInterface)


async def test_output_is_valid_and_in_input_order(service):
    batch = make_batch("Toss.", "Toss.", "Toss forever.", temperature=0.7, max_generate_length=99)
    output = await make_generator(service).generate(batch)
    assert_valid_output(service, output, 6)
    assert [int(reward) for reward in output["rewards"]] == [10, 10, 20, 20, 30, 30]
    assert output["stop_reasons"] == ["stop"] * 4 + ["length"] * 2
    assert output["trajectory_ids"] == batch["trajectory_ids"]
    assert 0 in output["loss_masks"][0]


async def test_tasks_use_the_trainer_settings(service):
    batch = make_batch("Toss.", "Toss.", "Toss forever.", temperature=0.7, max_generate_length=99)
    await make_generator(service).generate(batch)
    groups = service.pop_groups()
    settings = [(len(group.trajectories), group.sampling["temperature"], group.max_context_tokens) for group in groups]
    assert settings == [(2, 0.7, 1099)] * 3
    assert max(len(trajectory.turns) for group in groups for trajectory in group.trajectories) == 4


async def test_service_follows_the_engines_version_and_lora_name_of_the_trainer(service):
    await make_generator(service).generate(make_batch("Toss."))
    service.pop_groups()
    engine_client = make_engine_client(service.engine_urls[1:], uses_lora_weight_sync=True)
    generator = ServiceGenerator(service.make_coin_source(), make_config(), engine_client)
    for _ in range(2):
        engine_client.increment_weight_version()
        await generator.generate(make_batch("Toss."))
    assert [group.trajectories[0].segments[0].versions[0].version for group in service.pop_groups()] == [1, 2]
    assert service.get_registered_engine_urls() == service.engine_urls[1:]
    assert service.get_json("policy")["model"] == "skyrl-lora"


@pytest.mark.parametrize("per_token_rewards", [False, True])
async def test_several_segments_are_replaced_and_counted_without_step_wise_trajectories(service, per_token_rewards):
    source = service.make_coin_source(ask_again=True, context="rerender")
    output = await make_generator(service, source=source, per_token_rewards=per_token_rewards).generate(
        make_batch("Toss.")
    )
    assert_valid_output(service, output, 2)
    assert [int(sum(reward) if per_token_rewards else reward) for reward in output["rewards"]] == [10, 10]
    metrics = output["rollout_metrics"]
    assert (metrics["service/replaced_episodes"], metrics["service/partial_episodes"]) == (4, 2)


async def test_messages_between_turns_are_rejected_without_use_conversation_multi_turn(service):
    generator = make_generator(service, make_config(use_conversation_multi_turn=False))
    with pytest.raises(AdapterError, match="use_conversation_multi_turn is false, but an episode has a tool message"):
        await generator.generate(make_batch("Toss."))


async def test_step_wise_output_has_one_row_per_segment_with_the_reward_on_the_last(service):
    source = service.make_coin_source(ask_again=True, context="rerender")
    generator = make_generator(service, make_config(step_wise_trajectories=True), source)
    output = await generator.generate(make_batch("Toss.", "Toss."))
    assert_valid_output(service, output, 4, step_wise=True)
    assert output["is_last_step"] == [False, True] * 4
    assert [int(reward) for reward in output["rewards"]] == [0, 10, 0, 10, 0, 20, 0, 20]
    trajectories = [trajectory for group in service.pop_groups() for trajectory in group.trajectories]
    sampled_token_count = sum(turn.end - turn.start for trajectory in trajectories for turn in trajectory.turns)
    assert sum(map(sum, output["loss_masks"])) == sampled_token_count
    assert sum(map(sum, merge_stepwise_output(output)["loss_masks"])) == sampled_token_count


@pytest.mark.parametrize("per_token_rewards", [False, True])
async def test_config_can_zero_the_reward_and_loss_mask_of_truncated_episodes(service, per_token_rewards):
    config = make_config(zero_reward_on_non_stop=True, apply_overlong_filtering=True)
    generator = make_generator(service, config, per_token_rewards=per_token_rewards)
    output = await generator.generate(make_batch("Toss.", "Toss forever."))
    validate_generator_output(4, output)
    assert [int(reward[-1] if per_token_rewards else reward) for reward in output["rewards"]] == [10, 10, 0, 0]
    assert [any(mask) for mask in output["loss_masks"]] == [True, True, False, False]


def test_constructor_rejects_unsupported_settings(service):
    replay_config = make_config()
    replay_config.inference_engine.enable_return_routed_experts = True
    replay_config.inference_engine.enable_return_sample_support_set = True
    seeded_sampling = SamplingParams(additional_kwargs={"seed": 5})
    for config, expected_message in [
        (replay_config, "expert routing.*candidate sets"),
        (make_config(vision_language_generator=True), "text only"),
        (make_config(sampling_params=seeded_sampling), "unsupported sampling parameters: seed=5"),
    ]:
        with pytest.raises(AdapterError, match=expected_message):
            make_generator(service, config)


async def test_example_runs_episodes(service, tmp_path):
    experiment_class = runpy.run_path(service.copy_example("skyrl_main.py", tmp_path))["CalculatorExperiment"]
    config = SimpleNamespace(generator=make_config())
    generator = experiment_class.get_generator(None, config, None, make_engine_client(service.engine_urls))
    assert_valid_output(service, await generator.generate(make_batch("What is 5 * 2?")), 2)

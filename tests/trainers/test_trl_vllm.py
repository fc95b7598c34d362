"""Trains a small model with TRL's GRPOTrainer on a real vLLM, into which the service loads the weights."""

import os

import pytest
from peft import LoraConfig

from tests.trainers.trl_training import RecordingTrainer, make_grpo_config

ENGINE_KIND = "vllm"
TOLERANCE = 1e-3
pytestmark = [
    pytest.mark.skipif(not os.environ.get("ROLLOUT_TEST_VLLM_COMMAND"), reason="ROLLOUT_TEST_VLLM_COMMAND is not set"),
    pytest.mark.timeout(900),
]


# The LoRA job comes second, so the engine has the full weights of another job when it starts.
@pytest.mark.parametrize("peft_config", [None, LoraConfig(r=8, target_modules="all-linear")], ids=["full", "lora"])
def test_logprobs_match_the_weights_of_their_step_and_not_those_of_the_next(service, tmp_path, peft_config):
    config = make_grpo_config(tmp_path, max_completion_length=24)
    trainer = RecordingTrainer(
        service.url, service.model_path, service.weights_root, args=config, peft_config=peft_config
    )
    trainer.train()
    print(f"same step: {trainer.logprob_errors}; next step: {trainer.previous_batch_errors}")
    assert len(trainer.logprob_errors) == 4
    assert max(trainer.logprob_errors) < TOLERANCE
    assert min(trainer.previous_batch_errors) > 10 * TOLERANCE
    policy = service.get_json("policy")
    assert (policy["version"], policy["model"] is not None) == (3, peft_config is not None)
    assert [path.name for path in service.weights_root.iterdir()] == [policy["weights"]]

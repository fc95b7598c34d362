"""A dataset, a config and an instrumented trainer for the tests of TRL's GRPOTrainer.

Run as a module, it is one rank of a distributed training job:
python -m tests.trainers.trl_training SERVICE_URL MODEL_PATH WEIGHTS_ROOT OUTPUT_DIRECTORY
"""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from trl import GRPOConfig

from rollout_client.trainers import Source
from rollout_client.trainers.trl import ServiceGRPOTrainer

TEMPERATURE = 0.8
# All rows have the same prompt, so an adapter that identified rows by their prompts would mix up the answers.
ROWS = [{"prompt": [{"role": "user", "content": "Go."}], "answer": 10 * index} for index in range(8)]


def make_length_task(row):
    # A model with random weights never ends its turn, but it soon samples one of these stop strings.
    return {"env": "length", "args": {"answer": row["answer"]}, "sampling": {"stop": ["a", "o"]}}


def make_grpo_config(output_directory, **overrides):
    defaults = {
        "use_cpu": True,
        "bf16": False,
        "report_to": [],
        "save_strategy": "no",
        "disable_tqdm": True,
        "gradient_checkpointing": False,
        "num_generations": 4,
        "per_device_train_batch_size": 8,
        "max_completion_length": 40,
        "max_steps": 4,
        "learning_rate": 0.02,
        "lr_scheduler_type": "constant",
        "temperature": TEMPERATURE,
    }
    return GRPOConfig(str(output_directory), **defaults | overrides)


class RecordingTrainer(ServiceGRPOTrainer):
    """Records each batch, and the largest difference in it between the trainer's logprobs and the service's.

    `previous_batch_errors` has that difference for each batch under the weights of the following step.
    """

    def __init__(self, service_url, model_path, weights_root, make_task=make_length_task, **options):
        options = {"train_dataset": Dataset.from_list(ROWS), "weights_root": weights_root} | options
        super().__init__(model_path, source=Source(service_url, make_task), **options)
        self.batches = []
        self.logprob_errors = []
        self.previous_batch_errors = []

    def _compute_loss(self, model, inputs):
        self.logprob_errors.append(self._compute_logprob_error(model, inputs))
        self.previous_batch_errors += [self._compute_logprob_error(model, batch) for batch in self.batches[-1:]]
        self.batches.append(inputs)
        return super()._compute_loss(model, inputs)

    def _compute_logprob_error(self, model, inputs):
        token_ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
        attention_mask = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1)
        completion_length = inputs["completion_ids"].size(1)
        with torch.no_grad():
            logprobs, *_ = self._get_per_token_logps_and_entropies(model, token_ids, attention_mask, completion_length)
        loss_mask = inputs["completion_mask"] * inputs["tool_mask"]
        return ((logprobs - inputs["sampling_per_token_logps"]) * loss_mask).abs().max().item()


def train_one_rank(service_url, model_path, weights_root, output_directory):
    """Train, then write this rank's logprob errors and service rewards to `output_directory`/RANK.json."""
    rewards_by_step = []

    def record_rewards(service_reward, **_):
        rewards_by_step.append(service_reward)
        return [0.0] * len(service_reward)

    config = make_grpo_config(output_directory, per_device_train_batch_size=2, ddp_backend="gloo")
    trainer = RecordingTrainer(service_url, model_path, weights_root, reward_funcs=record_rewards, args=config)
    trainer.train()
    result = {"logprob_errors": trainer.logprob_errors, "rewards_by_step": rewards_by_step}
    Path(output_directory, f"{config.process_index}.json").write_text(json.dumps(result))
    torch.distributed.destroy_process_group()  # Otherwise Gloo's threads may abort the process at exit.


if __name__ == "__main__":
    train_one_rank(*sys.argv[1:])

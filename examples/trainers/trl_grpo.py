"""Train with TRL's GRPOTrainer on the embedded engine. This example needs no GPU.

rollout serve --model HuggingFaceTB/SmolLM2-135M-Instruct --engine local --set weights_root=weights
python examples/trainers/trl_grpo.py

To sample from vLLM instead, start the service with `--engine vllm`. This script stays the same.
"""

import torch
from datasets import Dataset
from trl import GRPOConfig

from rollout_client.trainers import Source
from rollout_client.trainers.trl import ServiceGRPOTrainer

rows = [{"prompt": f"What is {a} * {b}?", "answer": a * b} for a in range(11, 20) for b in range(3, 10)]
source = Source("http://127.0.0.1:8700", lambda row: {"env": "calculator", "args": {"answer": row["answer"]}})
config = GRPOConfig(
    "trained",
    max_steps=3,
    num_generations=4,
    per_device_train_batch_size=4,
    max_completion_length=96,
    logging_steps=1,
    bf16=torch.cuda.is_available(),
)
ServiceGRPOTrainer(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    args=config,
    train_dataset=Dataset.from_list(rows),
    source=source,
    weights_root="weights",
).train()

"""Train with TRL's AsyncGRPOTrainer. Start vLLM on port 8000 as TRL's documentation describes, then run:

rollout serve --model Qwen/Qwen3-0.6B --engine http://127.0.0.1:8000
accelerate launch examples/trainers/trl_async_grpo.py
"""

from datasets import Dataset
from trl import AsyncGRPOConfig, AsyncGRPOTrainer

from rollout_client.trainers import Source
from rollout_client.trainers.trl_async import ServiceRolloutLoop


class CalculatorRolloutLoop(ServiceRolloutLoop):
    """Runs each dataset row in the service's calculator environment."""

    source = Source("http://127.0.0.1:8700", lambda row: {"env": "calculator", "args": {"answer": row["answer"]}})


class CalculatorTrainer(AsyncGRPOTrainer):
    """An AsyncGRPOTrainer whose rollouts run on the service."""

    loop_cls = CalculatorRolloutLoop


if __name__ == "__main__":
    rows = [{"prompt": f"What is {a} * {b}?", "answer": a * b} for a in range(11, 99) for b in range(3, 99)]
    config = AsyncGRPOConfig("trained", vllm_server_base_url="http://127.0.0.1:8000", max_completion_length=512)
    CalculatorTrainer("Qwen/Qwen3-0.6B", args=config, train_dataset=Dataset.from_list(rows)).train()

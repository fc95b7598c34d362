"""A SkyRL entry point that replaces `skyrl.train.entrypoints.main_base`. Dataset rows have `prompt` and `answer`.

rollout serve --model Qwen/Qwen3-0.6B --engine later
python examples/trainers/skyrl_main.py trainer.policy.model.path=Qwen/Qwen3-0.6B generator.max_turns=8 \
    generator.inference_engine.enable_ray_prometheus_stats=false ...
"""

import sys

import ray
from skyrl.train.config import SkyRLTrainConfig
from skyrl.train.entrypoints.main_base import BasePPOExp
from skyrl.train.utils import initialize_ray, validate_cfg

from rollout_client.trainers import Source
from rollout_client.trainers.skyrl import ServiceGenerator

source = Source("http://127.0.0.1:8700", lambda row: {"env": "calculator", "args": {"answer": row["answer"]}})


class CalculatorExperiment(BasePPOExp):
    """A SkyRL experiment whose rollouts run on the service."""

    def get_generator(self, cfg, tokenizer, inference_engine_client):
        return ServiceGenerator(source, cfg.generator, inference_engine_client)


@ray.remote(num_cpus=1)
def run_experiment(cfg):
    CalculatorExperiment(cfg).run()


if __name__ == "__main__":
    cfg = SkyRLTrainConfig.from_cli_overrides(sys.argv[1:])
    validate_cfg(cfg)
    initialize_ray(cfg)
    ray.get(run_experiment.remote(cfg))

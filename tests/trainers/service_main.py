"""Runs a service for the trainer tests until stdin closes. It needs the service's virtual environment.

Usage: python -m tests.trainers.service_main DIRECTORY scripted|later|local|vllm

It writes a small model to DIRECTORY/model, and prints the URLs of the service and of two scripted engines as JSON.
"""

import asyncio
import json
import os
import sys
from pathlib import Path

import transformers

from rollout_service.app import Service
from rollout_service.envs.spec import EnvironmentSpec
from rollout_service.settings import Settings
from rollout_service.testing import ScriptedVllm
from tests.support.models import load_qwen_template, read_template
from tests.support.small_models import make_small_model
from tests.support.vllm_server import start_vllm
from tests.trainers.environments import CoinTossEnvironment, LengthRewardEnvironment, generate_coin_completion

VLLM_FLAGS = ["--dtype", "float32", "--max-model-len", "512", "--logprobs-mode", "processed_logprobs", "--enable-lora"]
LORA_NAMES = ["skyrl-lora", "policy-v3", "policy-v4"]
ENVIRONMENTS = {"coin": CoinTossEnvironment, "length": LengthRewardEnvironment}


def write_model(chat_model, model_directory, model_type="qwen3", **config):
    """Write a model with random weights and the tokenizer of `chat_model` to `model_directory`."""
    config |= {"vocab_size": chat_model.tokenizer.vocab_size, "eos_token_id": 2, "bos_token_id": 1}
    model = make_small_model(model_type, **config)
    model.save_pretrained(model_directory)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=chat_model.tokenizer.reference,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=read_template("qwen3"),
    ).save_pretrained(model_directory)


async def run_service(directory, chat_model, engine_kind, vllm_url):
    (directory / "weights").mkdir()
    async with (
        ScriptedVllm(chat_model, generate_coin_completion, logprobs_mode="processed_logprobs") as first_engine,
        ScriptedVllm(chat_model, generate_coin_completion, logprobs_mode="processed_logprobs") as second_engine,
    ):
        first_engine.adapters = LORA_NAMES
        second_engine.adapters = LORA_NAMES
        engine_settings = {
            "scripted": {"engine": [first_engine.url], "model": "given"},
            "later": {"engine": ["later"], "model": "given"},
            "local": {"engine": ["local"], "model": str(directory / "model"), "weights_root": directory / "weights"},
            "vllm": {"engine": [vllm_url], "model": str(directory / "model"), "weights_root": directory / "weights"},
        }[engine_kind]
        service = Service(Settings(**engine_settings, store=f"sqlite:///{directory}/db", port=0, drain_s=0), chat_model)
        async with service.running():
            service.environments.update({name: EnvironmentSpec(name, cls) for name, cls in ENVIRONMENTS.items()})
            print(json.dumps({"url": service.url, "engine_urls": [first_engine.url, second_engine.url]}), flush=True)
            await asyncio.to_thread(sys.stdin.read)


def main(directory, engine_kind):
    chat_model = load_qwen_template()
    if engine_kind != "vllm":
        write_model(chat_model, directory / "model")
        asyncio.run(run_service(directory, chat_model, engine_kind, None))
        return
    write_model(chat_model, directory / "model", "llama", head_dim=64, hidden_size=64, initializer_range=0.1)
    os.environ["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    command = os.environ["ROLLOUT_TEST_VLLM_COMMAND"]
    with start_vllm(command, directory, directory / "model", VLLM_FLAGS, dev_mode=True) as vllm_url:
        asyncio.run(run_service(directory, chat_model, engine_kind, vllm_url))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])

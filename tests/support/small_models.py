"""Small transformers models with random weights."""

import torch
import transformers

from tests.support.models import SMOLLM

SMALL_MODEL_CONFIG = {
    "vocab_size": 49152,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 2048,
    "initializer_range": 0.3,
}
VLLM_FLAGS = ("--dtype", "float32", "--max-model-len", "1024")
"""With these flags, the logprobs of `make_vllm_model` in vLLM are within FP32_TOLERANCE of a forward pass."""


def make_small_model(model_type="llama", seed=0, **config_overrides):
    """Return a model of `model_type` with SmolLM2's vocabulary size and weights initialized from `seed`."""
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **SMALL_MODEL_CONFIG | config_overrides)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def make_vllm_model(seed):
    """Return a small Llama whose head size vLLM's attention kernels support."""
    return make_small_model(seed=seed, hidden_size=128, intermediate_size=128, head_dim=64, initializer_range=0.08)


def save_with_tokenizer(model, directory):
    """Save `model` and SmolLM2's tokenizer to `directory`, and return that."""
    model.save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(directory)
    return directory

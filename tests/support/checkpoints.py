"""Directories that have the form of checkpoints and LoRA adapters, for engines that do not read them."""

import json

import numpy as np
from safetensors.numpy import save_file

TENSOR_NAMES = ("model.embed_tokens.weight", "model.layers.0.mlp.up_proj.weight", "model.norm.weight")


def write_checkpoint(directory, names=TENSOR_NAMES, shape=(4, 2)):
    """Write a full checkpoint with the tensors `names` to `directory`, and return that."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text("{}")
    save_file({name: np.zeros(shape, np.float32) for name in names}, directory / "model.safetensors")
    return directory


def write_adapter(directory, names=("q_proj.lora_A.weight", "q_proj.lora_B.weight"), peft_type="LORA"):
    """Write a PEFT adapter with the tensors `names` to `directory`, and return that."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "adapter_config.json").write_text(json.dumps({"peft_type": peft_type}))
    save_file({name: np.zeros((2, 2), np.float32) for name in names}, directory / "adapter_model.safetensors")
    return directory

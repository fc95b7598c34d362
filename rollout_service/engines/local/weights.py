"""Reads and validates a checkpoint before the embedded engine replaces its weights."""

from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM

from ...errors import format_exception
from ..protocol import EngineRejectedError


def read_weights(model: Any, source: Path | str) -> dict[str, Any]:
    """Return the state dict of the checkpoint at `source`, a directory or a model name.

    Raise `EngineRejectedError` if it cannot be loaded or if its tensors do not match those of `model`.
    """
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            source, dtype=model.dtype, use_safetensors=True, output_loading_info=True
        )
    except Exception as error:
        raise EngineRejectedError(format_exception(error)) from None
    new_model, loading_info = loaded
    state_dict: dict[str, Any] = new_model.state_dict()
    # transformers initializes missing tensors randomly instead of raising an error.
    if loading_info["missing_keys"] or _get_shapes(state_dict) != _get_shapes(model.state_dict()):
        raise EngineRejectedError("the checkpoint lacks tensors of the served model, or has different shapes")
    return state_dict


def _get_shapes(state_dict: dict[str, Any]) -> dict[str, Any]:
    return {name: tensor.shape for name, tensor in state_dict.items()}

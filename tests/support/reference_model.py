"""The reference forward pass with which the logprobs of real engines are compared."""

import functools

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from tests.support.models import SMOLLM

FP32_TOLERANCE = 0.001
BF16_TOLERANCE = 0.07


@functools.cache
def load_smollm_weights():
    """Return SmolLM2 with its real weights in float32."""
    return AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32).eval()


@torch.inference_mode()
def recompute_logprobs(model, ids, mask, temperature=1.0):
    """Return the logprobs of the tokens in `ids` that `mask` selects, as a trainer computes them."""
    tokens = torch.tensor(np.asarray(ids, np.int64))
    trained_indices = torch.tensor(np.flatnonzero(mask))
    logits = model(input_ids=tokens[None], logits_to_keep=trained_indices - 1).logits[0] / temperature
    return logits.log_softmax(-1).gather(1, tokens[trained_indices, None])[:, 0].numpy()


@functools.cache
def _recompute_smollm_logprobs(id_bytes, mask_bytes, temperature):
    ids = np.frombuffer(id_bytes, np.int32)
    mask = np.frombuffer(mask_bytes, np.uint8)
    return recompute_logprobs(load_smollm_weights(), ids, mask, temperature)


def compute_mean_logprob_error(segments, temperature=1.0, get_deleted_index=None):
    """Return the mean absolute error of the trained tokens, without the token at `get_deleted_index(segment)`."""
    errors = []
    for segment in segments:
        deleted_index = get_deleted_index(segment) if get_deleted_index else []
        ids = np.delete(segment.token_ids, deleted_index)
        mask = np.delete(segment.loss_mask, deleted_index)
        expected = _recompute_smollm_logprobs(ids.tobytes(), mask.tobytes(), temperature)
        errors.append(np.abs(expected - segment.logprobs[segment.loss_mask == 1]))
    return float(np.concatenate(errors).mean())

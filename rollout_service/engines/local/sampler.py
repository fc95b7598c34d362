"""Token sampling, with vLLM's order of logits processors: penalties, temperature, min-p, top-k, top-p."""

import math

import torch

from ...task import Sampling


def sample_token(
    logits: torch.Tensor, sampling: Sampling, prompt_ids: list[int], output_ids: list[int], uniform: float
) -> tuple[int, torch.Tensor]:
    """Sample a token from `logits`. Return it and the logprobs of the whole vocabulary.

    The penalties in `sampling` apply to `prompt_ids` and `output_ids`. `uniform` is a random number in [0, 1).
    """
    processed = _apply_penalties(logits, sampling, prompt_ids, output_ids)
    if sampling.temperature == 0:
        token = int(processed.argmax())
    else:
        processed = _truncate_distribution(processed / sampling.temperature, sampling)
        cumulative = processed.softmax(-1).double().cumsum(-1)
        token = min(int(torch.searchsorted(cumulative, cumulative[-1] * uniform, right=True)), len(logits) - 1)
    return token, (logits if sampling.logprobs == "raw" else processed).log_softmax(-1)


def _apply_penalties(
    logits: torch.Tensor, sampling: Sampling, prompt_ids: list[int], output_ids: list[int]
) -> torch.Tensor:
    penalty = sampling.repetition_penalty
    if penalty != 1:
        seen_ids = torch.tensor(prompt_ids + output_ids, device=logits.device)
        logits = logits.clone()
        logits[seen_ids] = torch.where(logits[seen_ids] > 0, logits[seen_ids] / penalty, logits[seen_ids] * penalty)
    if output_ids and (sampling.presence_penalty or sampling.frequency_penalty):
        counts = torch.bincount(torch.tensor(output_ids, device=logits.device), minlength=len(logits))
        logits = logits - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)
    return logits


def _truncate_distribution(logits: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """Set the logits of the tokens that `min_p`, `top_k` and `top_p` exclude to negative infinity."""
    if sampling.min_p > 0:
        logits = logits.masked_fill(logits < logits.max() + math.log(sampling.min_p), -math.inf)
    if 0 < sampling.top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[-1], -math.inf)
    if sampling.top_p < 1:
        probabilities, sorted_ids = logits.softmax(-1).sort(descending=True)
        logits = logits.index_fill(0, sorted_ids[probabilities.cumsum(-1) - probabilities >= sampling.top_p], -math.inf)
    return logits

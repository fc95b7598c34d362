"""GRPO's clipped loss with an entropy and an oracle bonus, and its diagnostics. This module requires torch.

Trained tokens are selected, never multiplied by a mask, so a NaN at another position cannot reach the loss.
"""

import math
import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from .arrays import Arrays, Origin

_MAX_LOG_RATIO = 20.0  # Prevents one outlier token from making the loss infinite. Diagnostics are not clamped.


@dataclass(frozen=True)
class WorstToken:
    """A trained token whose logprob differs strongly from its rollout logprob."""

    source: Origin
    position: int
    """The position in its segment."""
    token_id: int
    logprob: float
    rollout_logprob: float
    kl: float


@dataclass(frozen=True)
class LossOutput:
    """The loss and the diagnostics that `grpo_loss` returns."""

    loss: Tensor
    metrics: dict[str, float]
    """Computed over the trained tokens. All are 0 if there are none."""
    worst_tokens: list[WorstToken]
    """The tokens with the largest KL, in descending order."""


def before_trained(values: Tensor, arrays: Arrays[Tensor]) -> Tensor:
    """Select the logits or hidden states that predict the trained tokens of `arrays`.

    `values` has the shape [rows, width, ...], and the result has the shape [trained tokens, ...].
    """
    return values[:, :-1][arrays.loss_mask[:, 1:]]


def grpo_loss(
    logits: Tensor,
    arrays: Arrays[Tensor],
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    entropy_bonus: float = 0.0,
    oracle_bonus: float = 0.0,
    correct_reward: float = 1.0,
    total_tokens: int | None = None,
    worst: int = 5,
) -> LossOutput:
    """Compute the mean over trained tokens of -min(ratio * A, clipped ratio * A) - entropy_bonus * entropy.

    Args:
        logits: The model's logits, neither shifted nor scaled: [rows, width, vocabulary], or only the rows that
            `before_trained` selects.
        arrays: The output of `pad` or `pack`, after `to_torch`.
        clip_low: The ratio of a token's current probability to its rollout probability has the lower clip bound
            1 - clip_low.
        clip_high: The upper clip bound is 1 + clip_high.
        entropy_bonus: The coefficient of the entropy.
        oracle_bonus: In correct episodes, oracle_bonus * (hint logprob - rollout logprob) is added to a token's A.
        correct_reward: The minimum reward of a correct episode.
        total_tokens: The denominator of the mean. Pass the number of trained tokens in all micro-batches, so that
            their losses sum to the loss of the batch.
        worst: The length of `worst_tokens` in the result.
    """
    if not (0 <= clip_low <= 1 and clip_high >= 0):
        raise ValueError(f"clip_low and clip_high are distances from 1, such as 0.2; not {clip_low} and {clip_high}")
    logprobs, entropy = _compute_logprobs_and_entropy(logits, arrays, entropy_requires_grad=bool(entropy_bonus))
    mask = arrays.loss_mask
    token_count = len(logprobs)
    if total_tokens is not None and total_tokens < token_count:
        raise ValueError(f"total_tokens is {total_tokens}, but these arrays alone have {token_count} trained tokens")
    if oracle_bonus and token_count and not arrays.hint_mask.any():
        warnings.warn("oracle_bonus has no effect: none of these tasks has a `hint`", stacklevel=2)

    has_oracle_bonus = arrays.hint_mask & (arrays.rewards >= correct_reward)
    bonus = oracle_bonus * torch.where(has_oracle_bonus, arrays.hint_logprobs - arrays.logprobs, 0)[mask]
    advantages = arrays.advantages[mask] + bonus
    ratio = (logprobs - arrays.logprobs[mask]).clamp(max=_MAX_LOG_RATIO).exp()
    objective = torch.minimum(ratio * advantages, ratio.clamp(1 - clip_low, 1 + clip_high) * advantages)
    loss = -(objective + entropy_bonus * entropy).sum() / max(1, total_tokens or token_count)

    # In float64, since near a ratio of 1 the KL is the difference of almost equal numbers.
    current_logprobs = logprobs.detach().cpu().double()
    rollout_logprobs = arrays.logprobs[mask].cpu().double()
    log_ratio = current_logprobs - rollout_logprobs
    kl = log_ratio.expm1() - log_ratio
    clipped_low = (ratio < 1 - clip_low) & (advantages < 0)
    clipped_high = (ratio > 1 + clip_high) & (advantages > 0)
    token_metrics = {
        "confidence": current_logprobs.exp(),
        "entropy": entropy,
        "approx_kl": kl,
        "oracle_bonus": bonus,
        "clip_fraction": clipped_low | clipped_high,
        "clip_fraction_low": clipped_low,
        "clip_fraction_high": clipped_high,
    }
    metrics = {"loss": loss.item(), "tokens": float(token_count)}
    metrics |= {name: values.sum().item() / max(1, token_count) for name, values in token_metrics.items()}
    for name, values in (("max_token_kl", kl), ("max_ratio", log_ratio.exp())):
        metrics[name] = values.max().item() if token_count else 0.0
    return LossOutput(loss, metrics, _find_worst_tokens(arrays, current_logprobs, kl, worst))


def _compute_logprobs_and_entropy(
    logits: Tensor, arrays: Arrays[Tensor], entropy_requires_grad: bool
) -> tuple[Tensor, Tensor]:
    """Return the logprob and the entropy of each trained token, at the temperature of its rollout logprob."""
    mask = arrays.loss_mask
    if not isinstance(mask, Tensor):
        raise TypeError("arrays holds numpy arrays, not tensors; pass arrays.to_torch(device)")
    token_count = int(mask.sum())
    if logits.shape[:-1] == mask.shape:
        logits = before_trained(logits, arrays)
    elif logits.shape[:-1] != (token_count,):
        expected = f"{list(mask.shape)} positions or {token_count} trained tokens"
        raise ValueError(f"logits of shape {list(logits.shape)} do not match {expected}; pass them unshifted")
    # The temperature applies to logits. A logprob divided by it is no longer a logprob.
    distribution = (logits.float() / arrays.temperatures[mask][:, None]).log_softmax(-1)
    logprobs = distribution.gather(1, arrays.token_ids[mask][:, None])[:, 0]
    if not entropy_requires_grad:
        distribution = distribution.detach()
    return logprobs, -(distribution.exp() * distribution.masked_fill(distribution == -math.inf, 0)).sum(-1)


def _find_worst_tokens(arrays: Arrays[Tensor], logprobs: Tensor, kl: Tensor, limit: int) -> list[WorstToken]:
    """Return up to `limit` tokens with the largest `kl`. `logprobs` and `kl` have one value per trained token."""
    trained_coordinates = arrays.loss_mask.nonzero()
    worst_tokens = []
    for index in kl.topk(min(limit, len(kl))).indices.tolist():
        row, column = trained_coordinates[index].tolist()
        worst_tokens.append(
            WorstToken(
                source=arrays.sources[int(arrays.sequence_ids[row, column])],
                position=int(arrays.position_ids[row, column]),
                token_id=int(arrays.token_ids[row, column]),
                logprob=float(logprobs[index]),
                rollout_logprob=float(arrays.logprobs[row, column]),
                kl=float(kl[index]),
            )
        )
    return worst_tokens

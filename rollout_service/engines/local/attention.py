"""An attention implementation for transformers that reads and writes the rows of `RowCache` in place."""

from typing import Any

import torch
from transformers import AttentionInterface

ATTENTION_IMPLEMENTATION = "rollout_rows"


class AttentionMetadata:
    """The attention inputs of one forward pass over consecutive cache rows with equally many new tokens.

    Args:
        kv_cache: A view of those rows of `RowCache.tensor`.
        positions: The position of each new token, with the shape (rows, new tokens).
        max_length: The length of the longest row, including its new tokens.
    """

    def __init__(self, kv_cache: torch.Tensor, positions: torch.Tensor, max_length: int) -> None:
        self.kv_cache = kv_cache
        self.positions = positions
        self.max_length = max_length
        self.row_indices = torch.arange(len(positions), device=positions.device)[:, None]
        self._masks_by_window: dict[int | None, torch.Tensor] = {}

    def get_mask(self, sliding_window: int | None, queries_per_kv_head: int) -> torch.Tensor:
        """Return the causal mask for `sliding_window`, repeated `queries_per_kv_head` times along the query axis."""
        if sliding_window not in self._masks_by_window:
            distance = self.positions[:, :, None] - torch.arange(self.max_length, device=self.positions.device)
            visible = (distance >= 0) & (distance < (sliding_window or self.max_length))
            self._masks_by_window[sliding_window] = visible.repeat(1, queries_per_kv_head, 1)[:, None]
        return self._masks_by_window[sliding_window]


def _compute_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    _attention_mask: Any,
    *,
    attention_metadata: AttentionMetadata,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Write `key` and `value` to the cache, then attend from `query` to the cached tokens of each row."""
    key_cache, value_cache = attention_metadata.kv_cache[module.layer_idx]
    key_cache[attention_metadata.row_indices, :, attention_metadata.positions] = key.transpose(1, 2)
    value_cache[attention_metadata.row_indices, :, attention_metadata.positions] = value.transpose(1, 2)
    batch_size, head_count, query_length, head_dim = query.shape
    kv_head_count = key.shape[1]
    queries_per_kv_head = head_count // kv_head_count
    # Query heads that share a KV head are stacked along the token axis, so the cache is never copied.
    output = torch.nn.functional.scaled_dot_product_attention(
        query.reshape(batch_size, kv_head_count, queries_per_kv_head * query_length, head_dim),
        key_cache[:, :, : attention_metadata.max_length],
        value_cache[:, :, : attention_metadata.max_length],
        attn_mask=attention_metadata.get_mask(options.get("sliding_window"), queries_per_kv_head),
        scale=options.get("scaling"),
    )
    return output.reshape(batch_size, head_count, query_length, head_dim).transpose(1, 2).contiguous(), None


AttentionInterface.register(ATTENTION_IMPLEMENTATION, _compute_attention)

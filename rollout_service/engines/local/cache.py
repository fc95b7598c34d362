"""The embedded engine's KV cache, with one row per sequence and prefix caching.

A row retains its tokens after its request ends, so the next turn or another episode of the group can reuse them.
"""

from typing import Any

import numpy as np
import torch

from rollout_client.types import TokenIdArray

_MIN_ROW_CAPACITY = 256


class RowCache:
    """Keys and values for up to `max_rows` sequences, in one tensor of at most `max_bytes`.

    `config` is the model's text config. The tensor has the dtype and device of `model_weight`.
    """

    def __init__(self, config: Any, model_weight: torch.Tensor, max_rows: int, max_bytes: int) -> None:
        kv_head_count = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self.tensor = model_weight.new_zeros(config.num_hidden_layers, 2, 0, kv_head_count, 0, head_dim)
        """The dimensions are layer, key or value, row, head, position and channel."""
        bytes_per_token = config.num_hidden_layers * 2 * kv_head_count * head_dim * model_weight.element_size()
        self.max_tokens: int = max_bytes // bytes_per_token
        self.token_ids: list[list[int]] = []
        """For each row, the tokens whose keys and values it stores."""
        self._max_rows = max_rows
        self.resize(1)

    @property
    def row_count(self) -> int:
        return len(self.token_ids)

    @property
    def row_capacity(self) -> int:
        """The number of tokens that fit in one row."""
        return self.tensor.shape[4]

    def compute_shape(self, sequence_length: int) -> tuple[int, int]:
        """Return the row count and row capacity for sequences of up to `sequence_length` tokens."""
        capacity = min(max(_MIN_ROW_CAPACITY, 1 << (sequence_length - 1).bit_length()), self.max_tokens)
        return min(self._max_rows, self.max_tokens // capacity), capacity

    def resize(self, sequence_length: int) -> None:
        """Reallocate the cache for `sequence_length` tokens per row. Evict the last rows if they no longer fit."""
        row_count, capacity = self.compute_shape(sequence_length)
        old_tensor = self.tensor
        layer_count, _, old_row_count, kv_head_count, old_capacity, head_dim = old_tensor.shape
        self.tensor = old_tensor.new_zeros(layer_count, 2, row_count, kv_head_count, capacity, head_dim)
        copied_rows = min(row_count, old_row_count)
        copied_length = min(capacity, old_capacity)
        self.tensor[:, :, :copied_rows, :, :copied_length] = old_tensor[:, :, :copied_rows, :, :copied_length]
        self.token_ids = [row_ids[:capacity] for row_ids in self.token_ids[:row_count]]
        self.token_ids += [[] for _ in range(row_count - copied_rows)]

    def append_token_ids(self, rows: slice, new_ids: list[list[int]]) -> None:
        """Record that a forward pass has written the keys and values of `new_ids` to `rows`."""
        for row_ids, new_row_ids in zip(self.token_ids[rows], new_ids, strict=True):
            row_ids.extend(new_row_ids)

    def swap_rows(self, first: int, second: int) -> None:
        """Exchange the contents of the rows `first` and `second`."""
        if first == second:
            return
        first_ids = self.token_ids[first]
        second_ids = self.token_ids[second]
        length = max(len(first_ids), len(second_ids))
        self.tensor[:, :, [first, second], :, :length] = self.tensor[:, :, [second, first], :, :length]
        self.token_ids[first] = second_ids
        self.token_ids[second] = first_ids

    def load_longest_prefix(self, row: int, prompt: TokenIdArray) -> None:
        """Fill `row`, which must be the first idle row, with the longest prefix of `prompt` that any row stores."""
        prefix_lengths = [_get_common_prefix_length(prompt, row_ids) for row_ids in self.token_ids]
        source_row = max(range(self.row_count), key=lambda index: (prefix_lengths[index], index >= row))
        length = prefix_lengths[source_row]
        # Overwrite the idle row that loses the fewest cached tokens.
        evicted_row = min(
            range(row, self.row_count),
            key=lambda index: (len(self.token_ids[index]) - prefix_lengths[index], -prefix_lengths[index]),
        )
        if prefix_lengths[evicted_row] < length:
            self.tensor[:, :, evicted_row, :, :length] = self.tensor[:, :, source_row, :, :length]
        self.token_ids[evicted_row] = prompt[:length].tolist()
        self.swap_rows(row, evicted_row)

    def clear(self) -> None:
        """Empty all rows."""
        self.tensor.zero_()  # A stale NaN would propagate even from a masked position.
        self.token_ids = [[] for _ in self.token_ids]


def _get_common_prefix_length(prompt: TokenIdArray, token_ids: list[int]) -> int:
    length = min(len(prompt), len(token_ids))
    mismatches = np.flatnonzero(prompt[:length] != np.array(token_ids[:length], np.int32))
    return int(mismatches[0]) if len(mismatches) else length

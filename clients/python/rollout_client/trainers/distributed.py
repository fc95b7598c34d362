"""Shards the batches of `Client.batches` across the ranks of a `torch.distributed` job."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch.distributed

from ..batches import Batch, BatchShard
from ..errors import BatchError


def scatter_batches(batches: Iterable[Batch], process_group: Any = None) -> Iterator[BatchShard]:
    """Yield this rank's shard of each batch. Every rank must iterate, and all of them stop at the same step.

    Args:
        batches: The result of `Client.batches`. Only the first rank iterates over it, so the others send no request.
        process_group: The data-parallel ranks. Defaults to all ranks.

    Raises:
        BatchError: On the other ranks, if `batches` raised an exception on the first rank.
    """
    world_size = torch.distributed.get_world_size(process_group)
    source_rank = torch.distributed.get_global_rank(process_group, 0) if process_group else 0

    def scatter(items: list[Any] | None) -> Any:
        received: list[Any] = [None]
        torch.distributed.scatter_object_list(received, items, source_rank, process_group)
        return received[0]

    if torch.distributed.get_rank() != source_rank:
        while (item := scatter(None)) is not None:
            if isinstance(item, BatchError):
                raise item
            yield item
        return
    iterator = iter(batches)
    while True:
        try:
            batch = next(iterator, None)
        except Exception as error:
            scatter([BatchError(f"rank {source_rank} could not read a batch: {error!r}")] * world_size)
            raise
        if batch is None:
            scatter([None] * world_size)
            return
        yield scatter(batch.split(world_size))

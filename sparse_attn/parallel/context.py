"""Context parallelism: each rank caches, scores and attends to a share of the tokens.

Of P ranks, rank ``c % P`` stores column ``c`` as its column ``c // P``. So the shares are even at every
length, and a window of columns is a window of each share. Every rank plans for the whole context.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sparse_attn import ops
from sparse_attn.batch import PAGE_SIZE, Batch, Group, slots_of
from sparse_attn.cache import Buffers, GrowingPlanner
from sparse_attn.modules import Indexer, SparseMLA
from sparse_attn.parallel.checks import check_inference, check_together
from sparse_attn.parallel.ranks import Ranks
from sparse_attn.parallel.topk import global_topk
from sparse_attn.selectors import Dense, IndexerSelector
from sparse_attn.selectors.indexer import Index

SCORES_AT_ONCE = 1 << 27  # 512 MiB
OFFER_COST = 12  # the memory that an offer takes in the global top-k, in scores


def shard_context(layer: SparseMLA, *, group: "dist.ProcessGroup | None" = None) -> SparseMLA:
    """Make a layer cache only this rank's share of the tokens, in place.

    Every rank calls this with the same layer. They then call the layer with the same arguments, each with a
    cache of its own, and each gets the whole output.

    Args:
        layer: One without a gate.
        group: The ranks, by default all.

    Returns:
        The layer.
    """
    ranks = Ranks.of(group)
    check_together("shard_context", layer, (SparseMLA,), ranks, _check_selection)
    layer.__class__, vars(layer)["_ranks"] = ContextShardedMLA, ranks
    if (indexer := layer.indexer) is not None:
        indexer.__class__, vars(indexer)["_ranks"] = ContextShardedIndexer, ranks
        layer.selector = indexer.selector = ShardedIndexerSelector(indexer.selector, ranks)
    return layer


class _Share:
    """What a layer and its indexer do alike."""

    _ranks: Ranks
    selector: Any

    @property
    def stamp(self) -> str:
        return f"{self.selector.stamp} (the share of {self._ranks})"

    def pages_needed(self, planner: Any) -> int:
        if not isinstance(planner, GrowingPlanner):
            raise ValueError(_NEEDS_PLAIN_CACHE)
        return planner.rows * -(-planner.pages // max(1, planner.rows * self._ranks.count))

    def _share(self, batch: Batch, buffers: Buffers) -> Batch:
        """Return ``batch`` with the slots, windows and page tables of a share, but the whole's lengths."""
        if buffers.offload:
            raise ValueError(_NEEDS_PLAIN_CACHE)
        own, count = self._ranks.own, self._ranks.count
        groups, slots = [], [batch.slots[:0]]
        for group in batch.groups:
            pages = -(-group.page_table.shape[1] // count)
            table = group.page_table[:, :pages].clone(memory_format=torch.contiguous_format)
            groups.append(Group(group.tokens, table, group.length, chunked=group.chunked))
            columns = (batch.ends[group.tokens] - 1).where(batch.slots[group.tokens] >= 0, -1)
            slots.append(_own_slots(columns[:, None], table, self._ranks)[:, 0].long())
        starts, ends = ((bound + (count - 1 - own)) // count for bound in (batch.starts, batch.ends))
        return replace(batch, slots=torch.cat(slots), starts=starts, ends=ends, groups=tuple(groups))


_NEEDS_PLAIN_CACHE = "a sharded context needs a cache without pool or offload"


class ContextShardedMLA(_Share, SparseMLA):
    def run(self, x: Tensor, batch: Batch, buffers: Buffers, shared: Any = None) -> Tensor:
        check_inference(self, x)
        with torch.no_grad():
            return super().run(x, self._share(batch, buffers), buffers, shared)

    def _finish(self, values: Tensor, lse: Tensor) -> Tensor:
        """Merges values, not latents: the map between them is linear, and values are the narrower."""
        return ops.merge_attention(self._ranks.gather(values), self._ranks.gather(lse), backend=self.backend)[
            0
        ]


class ContextShardedIndexer(_Share, Indexer):
    def run(self, x: Tensor, q_latent: Tensor, batch: Batch, buffers: Buffers) -> Tensor:
        return super().run(x, q_latent, self._share(batch, buffers), buffers)


class ShardedIndexerSelector(IndexerSelector):
    def __init__(self, whole: IndexerSelector, ranks: Ranks) -> None:
        super().__init__(whole.budget, whole.width, whole.backend)
        self._ranks = ranks

    def best(self, index: Index, batch: Batch, group: Group, buffers: Buffers, **options: Any) -> Tensor:
        """Return the best columns of the whole context, or with ``slots`` this rank's slots for them."""
        ranks, width = self._ranks, group.page_table.shape[1] * PAGE_SIZE
        per_query = width + OFFER_COST * ranks.count * min(self.budget, width)

        def choose(chunk: Group) -> Tensor:
            q, weights = index.quantized_q[chunk.tokens], index.scaled_weights[chunk.tokens]
            keys, windows = (buffers["index_keys"], buffers["index_scale"]), batch.windows(chunk)
            scores = ops.index_scores(q, *keys, weights, **windows, backend=self.backend)
            return global_topk(scores, self.budget, windows["starts"], windows["ends"], ranks, self.backend)

        columns = torch.cat([choose(chunk) for chunk in group.chunks(max(1, SCORES_AT_ONCE // per_query))])
        return _own_slots(columns, group.page_table, ranks) if options["slots"] else columns


def _own_slots(columns: Tensor, table: Tensor, ranks: Ranks) -> Tensor:
    """Return this rank's slots for the context's ``columns`` [T, k], and -1 for others' and for -1."""
    slots = slots_of(columns.clamp(min=0) // ranks.count, table)
    return slots.masked_fill_((columns < 0) | (columns % ranks.count != ranks.own), -1)


def _check_selection(layer: SparseMLA, _: Ranks) -> None:
    if type(layer.selector) not in (Dense, IndexerSelector):
        raise ValueError(
            "layer must have no gate to shard its context, got one, whose blocks no rank would hold whole; "
            "make the layer without it, or use shard_heads"
        )
    if layer.indexer is not None and type(layer.indexer) is not Indexer:
        raise ValueError(
            f"layer.indexer must be a plain Indexer, got {type(layer.indexer).__name__}; "
            "give the layer one of its own"
        )

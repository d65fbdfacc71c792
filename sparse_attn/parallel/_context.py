"""Context parallelism: each rank caches, scores and attends to a share of the tokens."""

from dataclasses import replace
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from sparse_attn import ops
from sparse_attn.cache import LatentCache
from sparse_attn.cache.pages import PAGE_SIZE
from sparse_attn.modules import Indexer, SparseMLA
from sparse_attn.modules.indexer import Prepared
from sparse_attn.modules.lesson import Attended
from sparse_attn.modules.mla import Picks
from sparse_attn.modules.plan import Chunk, Plan
from sparse_attn.parallel._checks import check_inference, check_together
from sparse_attn.parallel._ranks import Ranks
from sparse_attn.parallel._share import ShareCache, SharePlan, own_slots, share_of
from sparse_attn.parallel._topk import global_topk

SCORES_AT_ONCE = 1 << 27  # 512 MiB
OFFER_COST = 12  # the memory that an offer takes in the global top-k, in scores


def shard_context(layer: SparseMLA, *, group: "dist.ProcessGroup | None" = None) -> SparseMLA:
    """Make ``layer`` cache only this rank's share of the tokens, in place, and return the layer.

    Every rank of ``group``, by default all, calls this with the same layer. They then call the layer with
    the same arguments, each with a cache of its own, and each gets the whole output.
    """
    ranks = Ranks.of(group)
    check_together("shard_context", layer, (SparseMLA,), ranks, _check_selection)
    for module, kind in ((layer, ContextShardedMLA), (layer.indexer, ContextShardedIndexer)):
        if module is not None:
            module.__class__, vars(module)["_ranks"] = kind, ranks
    return layer


class ContextShardedMLA(SparseMLA):
    _ranks: Ranks

    def _run(
        self, x: Tensor, plan: Plan, cache: LatentCache, *rest: Any, **options: Any
    ) -> tuple[Tensor, Picks | None]:
        check_inference(self, x)
        share = SharePlan(plan, self._ranks), ShareCache(cache, self._ranks)
        with torch.no_grad():
            return super()._run(x, *share, *rest, **options)

    def _gate(self, q: Tensor, codes: Tensor | None, chunk: Chunk) -> Tensor:
        return replace(chunk, length=share_of(chunk.length, self._ranks)).window_slots()

    def _attend(self, *arguments: Any, **options: Any) -> tuple[Tensor, Attended]:
        """Merges values, not latents: the map between them is linear, and values are the narrower."""
        values, attended = super()._attend(*arguments, **options)
        parts = (self._ranks.gather(part) for part in (values, cast(Tensor, attended.lse)))
        return ops.merge_attention(*parts, backend=self.backend)[0], attended


class ContextShardedIndexer(Indexer):
    _ranks: Ranks

    def _run(self, x: Tensor, q_latent: Tensor, plan: Plan, cache: LatentCache) -> Tensor:
        return super()._run(x, q_latent, SharePlan(plan, self._ranks), ShareCache(cache, self._ranks))

    def select(self, index: Prepared, chunk: Chunk, *, slots: bool) -> Tensor:  # type: ignore[override]
        """Return the best columns of the whole context, or with ``slots`` this rank's slots for them."""
        ranks, table = self._ranks, chunk.page_table
        batch, width = len(table), table.shape[1] * PAGE_SIZE
        per_query = width + OFFER_COST * ranks.count * min(self.budget, width)
        step = max(1, SCORES_AT_ONCE // (batch * per_query))

        def pick(*rows: Tensor) -> Tensor:
            q, weights, starts, ends = (part.flatten(0, 1) for part in rows)
            inputs = q, index.pages, index.page_scales, weights
            scores = ops.index_scores(
                *inputs, starts=starts, ends=ends, page_table=table, backend=self.backend
            )
            return global_topk(scores, self.budget, starts, ends, ranks, self.backend).unflatten(
                0, (batch, -1)
            )

        queries = index.quantized_q, index.scaled_weights, chunk.starts, chunk.ends
        pieces = zip(*(rows.unflatten(0, (batch, -1)).split(step, 1) for rows in queries), strict=True)
        columns = torch.cat([pick(*piece) for piece in pieces], 1).flatten(0, 1)
        return own_slots(columns, table, ranks) if slots else columns


def _check_selection(layer: SparseMLA, _: Ranks) -> None:
    if layer.gating is not None:
        raise ValueError(
            "layer must have no gate to shard its context, got one, whose blocks no rank would hold whole; "
            "make the layer without it, or use shard_heads"
        )
    if layer.indexer is not None and type(layer.indexer) is not Indexer:
        raise ValueError(
            f"layer.indexer must be a plain Indexer, got {type(layer.indexer).__name__}; "
            "give the layer one of its own"
        )

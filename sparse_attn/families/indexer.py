"""An indexer whose keys each pool several tokens, and the losses of the families' indexers."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sparse_attn import ops
from sparse_attn.batch import Group
from sparse_attn.cache import GrowingPlanner
from sparse_attn.families.pooling import FinishedGroups, Pooling, ScratchTail, in_rows, page_rows
from sparse_attn.modules.indexer import Indexer, LayerInputs
from sparse_attn.modules.indexer_loss import IndexerLoss
from sparse_attn.ops.cache import store_rows
from sparse_attn.ops.grouped import as_latent_queries
from sparse_attn.ops.rope import Rotation
from sparse_attn.selectors.base import every_block
from sparse_attn.selectors.indexer import Index


class PooledIndexer(Indexer):
    """An indexer with a key for each group of tokens. A family overrides ``pooled_keys``."""

    config: Any  # with an ``index_ratio``

    @property
    def span(self) -> int:
        """The tokens that a key pools: its group's, and maybe earlier ones."""
        return self.config.index_ratio

    def pooled_keys(self, x: Tensor, rotation: Rotation, pooling: Pooling) -> Tensor:
        """Return [n, D], the keys of the groups that the call finishes."""
        raise NotImplementedError

    def keys(self, x: Tensor, rotation: Any) -> Tensor:
        """Give each of the tokens ``x`` the key of the last group that it sees, or zeros, to teach a gate."""
        ratio, planner, opens = self.config.index_ratio, GrowingPlanner(), rotation.positions[None] == 0
        if not opens[0, 0]:
            raise ValueError("index keys that pool several tokens need a text from its position 0 on")
        batch = planner.plan(opens.shape, x.device, opens=opens, backend=self.backend).batch
        groups = FinishedGroups.of(batch, batch, ratio, self.span)
        pooling = Pooling(groups, batch, ScratchTail(planner.pages), self.backend)
        pooled = self.pooled_keys(x, rotation, pooling)
        pages = pooled.new_zeros(planner.pages, page_rows(ratio), pooled.shape[1])
        rows, seen = store_rows(pooled, groups.rows.slots, pages, self.backend), in_rows(batch, ratio)
        return (rows.flatten(0, 1)[seen.ends - 1] * (seen.ends > seen.starts)[:, None])[:, None]

    @torch.no_grad()
    def prepare(self, inputs: LayerInputs, queries: bool = True, for_gate: bool = False) -> Index:
        keys = self.pooled_keys(inputs.x, inputs.rotation, inputs.pooling)[:, None]
        rows = inputs.pooling.groups.rows
        if queries:
            q, weights = self.queries(inputs.x, inputs.q_latent, inputs.rotation)
        else:
            q, weights = keys[:0], keys[:0, :, 0]
        return self._index(keys, rows.slots, q, weights, inputs.buffers)._replace(rows=rows)


class PooledRowsLoss(IndexerLoss):
    """For attention to pooled rows: the indexer learns how that is spread over the selected ones."""

    _indexer: PooledIndexer

    def _index_keys(self, inputs: LayerInputs) -> tuple[Tensor, Tensor]:
        scratch = ScratchTail(inputs.pooling.tail.pages)  # so that the cache gets no graph
        pooling = replace(inputs.pooling, tail=scratch)
        return self._indexer.pooled_keys(inputs.x, inputs.rotation, pooling), pooling.groups.rows.slots


class PooledTokensLoss(PooledRowsLoss):
    """For attention to the tokens of selected groups: the indexer learns each group's share of it.

    Each token gets its group's key. The loss then differs from that over groups only by a term that the
    indexer cannot change. The unfinished group has no key, and is left out.
    """

    def _index_keys(self, inputs: LayerInputs) -> tuple[Tensor, Tensor]:
        tokens = inputs.pooling.groups.tokens
        return super()._index_keys(inputs)[0].repeat_interleave(tokens.shape[1], 0), tokens.flatten()

    def add(
        self, values: Tensor, group: Group, q: Tensor, slots: Tensor | None = None, lse: Tensor | None = None
    ) -> Tensor:
        batch, config = self._batch, self._indexer.config
        if slots is None:
            everything = every_block(group.length, batch.starts[group.tokens])
            slots = everything.to_slots(batch, group, self._indexer.backend)
        seen = (batch.ends - batch.starts)[group.tokens, None]
        scored = (seen - seen % config.index_ratio).clamp(max=config.index_topk)  # these come first in a list
        slots = slots.where(torch.arange(slots.shape[1], device=slots.device) < scored, -1)
        return super().add(values, group, q, slots, None)


class GroupedLoss(IndexerLoss):
    """For grouped-query attention: the mean of each KV head's loss. Each may have its own slots."""

    def _by_group(self, index_q: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the index heads [T * G, I, D] that score for each KV head, and their weights."""
        groups = self._latents.shape[2]
        return index_q.repeat_interleave(groups, 0), weights.repeat_interleave(groups, 0)

    def _divergence(self, index_q: Tensor, weights: Tensor, q: Tensor, **seen: Any) -> Tensor:
        groups, scale = self._latents.shape[2], self._indexer.config.softmax_scale
        q, slots = as_latent_queries(q, seen["indices"], groups)
        index_q, weights = self._by_group(index_q, weights)
        index = index_q, self._keys.repeat_interleave(groups, 1), weights
        attention = q, self._latents.flatten(1, 2), scale
        return ops.indexer_loss(*index, *attention, indices=slots, backend=self._indexer.backend) / groups


class GroupedTokensLoss(PooledTokensLoss, GroupedLoss):
    """For one indexer over groups of tokens. It gets the gradient of the loss against all heads' mean."""


class OwnHeadLoss(GroupedLoss):
    """For an index head of each KV head, whose score is a plain product: ``relu(x) - relu(-x)``."""

    def _by_group(self, index_q: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        index_q, weights = index_q.flatten(0, 1), weights.flatten()
        return torch.stack([index_q, -index_q], 1), torch.stack([weights, -weights], 1)

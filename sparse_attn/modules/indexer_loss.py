"""The sparse stage of an indexer's training: it learns its layer's attention over the selected tokens."""

from typing import Any

import torch
from torch import Tensor

from sparse_attn import ops
from sparse_attn.batch import Batch, Group, split
from sparse_attn.cache import Buffers
from sparse_attn.modules.aux_loss import AuxLoss
from sparse_attn.modules.indexer import Indexer, LayerInputs
from sparse_attn.ops.cache import store_rows


def has_loss(batch: Batch, buffers: Buffers) -> bool:
    """The loss needs unquantised latents, and the index keys of all tokens, which a cache has in FP8."""
    whole = all(group.length == group.new_tokens for group in batch.groups)
    return whole and len(batch) > 0 and not buffers.no_gradient


class IndexerLoss:
    """One call's loss, chunk by chunk. It is the mean over the tokens that have more than one key to rank."""

    def __init__(self, indexer: Indexer, aux_loss: AuxLoss, inputs: LayerInputs, chunks: list[Group]) -> None:
        x, q_latent, rotation, batch, buffers, _ = inputs
        self._indexer, self._aux_loss, self._batch = indexer, aux_loss, batch
        x, rotation, config = x.detach(), rotation.part(Tensor.detach), indexer.config
        self._latents = buffers["latents"].data  # a frozen layer's kernel appends to them unseen by autograd
        q, weights = indexer.queries(x, q_latent.detach(), rotation)
        weights = weights.to(torch.promote_types(weights.dtype, torch.float32))
        weights = weights * (config.index_n_heads * config.index_head_dim) ** -0.5
        pages = self._latents.new_zeros(*self._latents.shape[:2], config.index_head_dim)
        keys, slots = self._index_keys(inputs._replace(x=x, rotation=rotation))
        self._keys, self._total = store_rows(keys, slots, pages, indexer.backend), weights.new_zeros(())
        self._queries = zip(split(q.to(pages.dtype), chunks), split(weights, chunks), strict=True)
        self._tokens = (batch.ends - batch.starts).gt(1).sum().clamp(min=1)

    def _index_keys(self, inputs: LayerInputs) -> tuple[Tensor, Tensor]:
        """Return the call's index keys [n, D], and the slots of the latents that they stand for."""
        return self._indexer.keys(inputs.x, inputs.rotation)[:, 0], inputs.batch.slots

    def add(
        self, values: Tensor, group: Group, q: Tensor, slots: Tensor | None = None, lse: Tensor | None = None
    ) -> Tensor:
        """Return the next chunk's ``values``, with its loss riding on them.

        Its absorbed queries ``q`` attended to ``slots``, or without them to their whole windows.
        """
        seen: dict[str, Any] = self._batch.windows(group) if slots is None else {"indices": slots}
        loss = self._divergence(*next(self._queries), q.detach(), **seen, lse=lse) / self._tokens
        self._total = self._total + loss.detach()
        if group.tokens.stop == len(self._batch):
            self._aux_loss.loss = self._total
        return self._aux_loss.carry(values, loss)

    def _divergence(self, index_q: Tensor, weights: Tensor, q: Tensor, **seen: Any) -> Tensor:
        attention, backend = (q, self._latents, self._indexer.config.softmax_scale), self._indexer.backend
        return ops.indexer_loss(index_q, self._keys, weights, *attention, **seen, backend=backend)

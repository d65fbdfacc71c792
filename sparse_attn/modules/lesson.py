"""The sparse stage of an indexer's training: it learns its layer's attention over the selected tokens."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_attn import ops
from sparse_attn.cache import PagedCache
from sparse_attn.modules.indexer import Indexer
from sparse_attn.modules.ledger import Ledger
from sparse_attn.modules.plan import Chunk


class Attended(NamedTuple):
    """What a chunk's attention was made of, in the terms of ``ops.sparse_mla``."""

    q: Tensor
    latents: Tensor
    indices: Tensor | None = None  # None for whole windows
    lse: Tensor | None = None


class Answer(NamedTuple):
    """What the indexer makes of a chunk, unquantised and differentiable."""

    q: Tensor
    keys: Tensor
    weights: Tensor


class Lesson:
    """One call's loss, chunk by chunk. It is the mean over the tokens that have more than one key to rank."""

    def __init__(self, indexer: Indexer, ledger: Ledger, chunks: list[Chunk]) -> None:
        self._indexer, self._ledger, self._keys = indexer, ledger, PagedCache()
        self._tokens = torch.cat([chunk.ends - chunk.starts for chunk in chunks]).gt(1).sum().clamp(min=1)
        self._losses: list[Tensor] = []
        self._chunks = len(chunks)

    def ask(self, tokens: Tensor, q_latent: Tensor, chunk: Chunk) -> Answer:
        """Call this before the indexer picks: autocast may keep the weights that it casts without a graph."""
        indexer, config, tokens = self._indexer, self._indexer.config, tokens.detach()
        q, weights = indexer.queries(tokens, q_latent.detach(), chunk.rotation)
        weights = weights.to(torch.promote_types(weights.dtype, torch.float32))
        factor = (config.index_n_heads * config.index_head_dim) ** -0.5
        return Answer(q, indexer.keys(tokens, chunk.rotation)[:, 0], weights * factor)

    def mark(self, answer: Answer, attended: Attended, chunk: Chunk, carrier: Tensor) -> Tensor:
        """Return ``carrier``, a part of the layer's output, with the chunk's loss riding on it."""
        q, latents, indices, lse = attended
        window = {"starts": chunk.starts, "ends": chunk.ends, "page_table": chunk.page_table}
        seen: dict[str, Any] = window if indices is None else {"indices": indices}
        total = ops.indexer_loss(
            answer.q.to(q.dtype),
            chunk.store(self._keys, "index keys", answer.keys.to(q.dtype)),
            answer.weights,
            q.detach(),
            latents.data,  # a frozen layer's kernel appends to them, which autograd takes for a change
            self._indexer.config.softmax_scale,
            **seen,
            lse=None if lse is None else lse.detach(),
            backend=self._indexer.backend,
        )
        loss = total / self._tokens
        self._losses.append(loss.detach())
        if len(self._losses) == self._chunks:
            self._ledger.loss = torch.stack(self._losses).sum()
        return self._ledger.carry(carrier, loss)

"""Selecting single tokens by an indexer's scores: among all, or among the blocks that a gate passes on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_attn import ops
from sparse_attn.batch import PAGE_SIZE, Batch, Group
from sparse_attn.cache import Buffers, BufferSpec
from sparse_attn.gates import GateLayer
from sparse_attn.layout import native_fp8
from sparse_attn.selectors.base import Inputs, Selector, Tokens
from sparse_attn.selectors.gate import GateSelector


class Index(NamedTuple):
    """What an indexer has made of T tokens, whose keys it has stored."""

    keys: Tensor  # [T, 1, D], after RoPE and before Hadamard: what a gate sees
    q: Tensor  # [T, H, D] likewise, if they were prepared for a gate
    quantized_q: Tensor
    scaled_weights: Tensor  # float32 [T, H], with the queries' scales
    weights: Tensor
    read_keys: Callable[[Tensor], Tensor]
    rows: Batch | None = None  # describes the keys, if there is not one for each token


class IndexerSelector(Selector):
    """Keeps the tokens that the layer's indexer scores highest.

    Args:
        budget: How many.
        width: That of an index key.
        backend: Handed to the ops.
    """

    stamp = "an indexer"
    block_size = 1
    mixes = True

    def __init__(self, budget: int, width: int, backend: str = "auto") -> None:
        self.budget, self.width, self.backend = budget, width, backend

    def __repr__(self) -> str:
        return f"indexer(budget={self.budget})"

    def cache_spec(self, dtype: torch.dtype) -> dict[str, BufferSpec]:
        keys = BufferSpec((self.width,), native_fp8())
        return {"index_keys": keys, "index_scale": BufferSpec((), torch.float32)}

    def dense_up_to(self, group: Group) -> int:
        return self.budget

    def entries(self, group: Group) -> int:
        return min(self.budget, group.length)

    def update(self, inputs: Inputs, batch: Batch, buffers: Buffers) -> Any:
        return inputs.index(queries=batch.length > self.budget)

    def choose(self, q: Tensor, state: Any, batch: Batch, group: Group, buffers: Buffers) -> Tokens:
        return Tokens(self.best_keys(state, batch, group, buffers, slots=True))

    def best_keys(self, state: Any, batch: Batch, group: Group, buffers: Buffers, *, slots: bool) -> Tensor:
        return self.best(state, batch, group, buffers, slots=slots)

    def best(self, index: Index, batch: Batch, group: Group, buffers: Buffers, **options: Any) -> Tensor:
        """Return int32 [tokens, budget]: the best keys in each window. See ``ops.select_tokens``."""
        q, weights = index.quantized_q[group.tokens], index.scaled_weights[group.tokens]
        keys = buffers["index_keys"], buffers["index_scale"]
        options = {"blocks": None, "block_size": PAGE_SIZE} | options | batch.windows(group)
        return ops.select_tokens(q, *keys, weights, self.budget, **options, backend=self.backend)


class GatedIndexerSelector(IndexerSelector):
    """An indexer that searches only a gate's blocks.

    Args:
        indexer: What chooses among the candidates.
        gate: What chooses the candidates, from the indexer's queries and keys.
    """

    def __init__(self, indexer: IndexerSelector, gate: GateSelector) -> None:
        super().__init__(indexer.budget, indexer.width, indexer.backend)
        self.gate, self.stamp, self.mixes = gate, f"an indexer behind {gate.stamp}", gate.mixes

    def __repr__(self) -> str:
        return f"{self.gate} -> {super().__repr__()}"

    def cache_spec(self, dtype: torch.dtype) -> dict[str, BufferSpec]:
        return super().cache_spec(dtype) | self.gate.cache_spec(torch.float32)

    def update(self, inputs: Inputs, batch: Batch, buffers: Buffers) -> tuple[Index, GateLayer]:
        index = inputs.index(queries=batch.length > self.budget, for_gate=True)
        return index, self.gate.update(Inputs(index.keys, index.read_keys), index.rows or batch, buffers)

    def best_keys(self, state: Any, batch: Batch, group: Group, buffers: Buffers, *, slots: bool) -> Tensor:
        index, layer = state
        if group.length <= self.gate.dense_up_to(group):
            return super().best_keys(index, batch, group, buffers, slots=slots)
        q, weights = index.q[group.tokens], index.weights[group.tokens]
        blocks, size, *_ = self.gate.choose(q, layer, batch, group, buffers, weights)
        return self.best(index, batch, group, buffers, slots=slots, blocks=blocks[:, 0], block_size=size)

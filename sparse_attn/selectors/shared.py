"""Layers that attend to an earlier layer's selected indices, and so need no indexer of their own."""

from typing import Any

import torch
from torch import Tensor

from sparse_attn.batch import Batch, Group
from sparse_attn.cache import Buffers, BufferSpec
from sparse_attn.selectors.base import Inputs, Selector, Tokens


class SharedIndices(Selector):
    """Reads what another layer selected in the same forward pass.

    Args:
        source: That layer's selector. It must be wrapped in ``Sharing``.
        name: What tells it from other sources.
    """

    def __init__(self, source: Selector, name: int) -> None:
        self.source, self.name, self.block_size = source, name, source.block_size
        self.stamp, self.mixes = f"the indices of layer {name}", source.mixes

    def __repr__(self) -> str:
        return self.stamp

    def dense_up_to(self, group: Group) -> int:
        return self.source.dense_up_to(group)

    def entries(self, group: Group) -> int:
        return self.source.entries(group)  # so both layers take the same chunks

    def update(self, inputs: Inputs, batch: Batch, buffers: Buffers) -> Any:
        return inputs.indices(self.name)

    def choose(self, q: Tensor, state: Any, batch: Batch, group: Group, buffers: Buffers) -> Tokens:
        return Tokens(state[group.tokens.start].to(q.device))


class Sharing(SharedIndices):
    """The source's side: it selects as ``source`` does, and leaves the indices for later layers.

    Args:
        source: The layer's own selector.
        name: The one that the ``SharedIndices`` of those layers are given.
    """

    def __init__(self, source: Selector, name: int) -> None:
        super().__init__(source, name)
        self.stamp = source.stamp

    def __repr__(self) -> str:
        return f"{self.source}, shared"

    def cache_spec(self, dtype: torch.dtype) -> dict[str, BufferSpec]:
        return self.source.cache_spec(dtype)

    def update(self, inputs: Inputs, batch: Batch, buffers: Buffers) -> Any:
        return inputs.indices(self.name), self.source.update(inputs, batch, buffers)

    def choose(self, q: Tensor, state: Any, batch: Batch, group: Group, buffers: Buffers) -> Tokens:
        shared, own = state
        shared[group.tokens.start] = self.source.choose(q, own, batch, group, buffers).to_slots(batch, group)
        return Tokens(shared[group.tokens.start])

"""What a layer does in one of vLLM's steps, on vLLM's pages: GQA attention, or a gated indexer's search."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sparse_attn.batch import Batch, Group
from sparse_attn.cache import Buffers
from sparse_attn.modules import GQAAttention, Indexer
from sparse_attn.modules.indexer import LayerInputs
from sparse_attn.ops.rope import Rotation
from sparse_attn.selectors import GateSelector, Inputs
from sparse_attn.vllm.pages import split_pages

WORKING_BYTES = 2 << 30  # bounds what the kernels allocate in a step, beside its inputs and results


class _Step:
    """Keeps the views of a layer's pages for as long as vLLM keeps the pages, which it may replace."""

    def __init__(self, kv_cache: str = "auto") -> None:
        self.kv_cache = kv_cache
        self._buffers = WeakIdKeyDictionary()

    def buffers(self, pages: Tensor, dtype: torch.dtype) -> Buffers:
        if pages not in self._buffers:
            tensors = split_pages(pages.detach(), self.cache_spec(dtype, pages.device))
            self._buffers[pages] = Buffers(tensors, kv_cache=self.kv_cache)
        return self._buffers[pages]

    def cache_spec(self, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
        raise NotImplementedError


class AttentionStep(_Step):
    """Stores a step's keys, values and codes, and attends.

    Args:
        attention: The layer's.
        kv_cache: ``"auto"`` or ``"fp8"``.
        logits: ``scale``, ``logit_cap`` and ``sinks``, as for ``GQAAttention.attend``.
    """

    def __init__(self, attention: GQAAttention, kv_cache: str = "auto", **logits: Any) -> None:
        super().__init__(kv_cache)
        self.attention, self.logits = attention, logits

    def cache_spec(self, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
        return self.attention.cache_spec(self.kv_cache, dtype=dtype, device=device)

    def run(self, q: Tensor, keys: Tensor, values: Tensor, batch: Batch, pages: Tensor, out: Tensor) -> None:
        """Fill ``out``, which is shaped like ``q``. Rows past the batch's are padding, and are left."""
        tokens, buffers = len(batch), self.buffers(pages, values.dtype)
        inputs = q[:tokens], keys[:tokens], values[:tokens]
        out[:tokens] = self.attention.attend(*inputs, batch, buffers, **self.logits)


class IndexerStep(_Step):
    """Stores a step's index keys and codes, and searches the blocks that the gate passes on.

    Args:
        indexer: The layer's.
        gate: What chooses its candidates.
    """

    def __init__(self, indexer: Indexer, gate: GateSelector) -> None:
        super().__init__()
        self.indexer, self.gate = indexer, gate

    def cache_spec(self, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
        return self.indexer.selector.cache_spec(dtype) | self.gate.cache_spec(torch.float32)

    def run(
        self,
        x: Tensor,
        q_latent: Tensor,
        rope: Tensor,
        batch: Batch,
        pages: Tensor,
        *,
        out: Tensor,
        queries: NDArray[np.int64] | None = None,
    ) -> None:
        """List each query's tokens, numbered within its request, and then -1.

        Args:
            x: [T, hidden], the attention's input.
            q_latent: [T, q_lora_rank], its normed query latent.
            rope: [T, rope_dim], each token's cosines and then its sines.
            batch: Describes the tokens. Rows past its own are padding.
            pages: The indexer's cache.
            out: int32 [T or more, budget], for the lists.
            queries: Ascending, if only these tokens search, as when ranks divide a prompt. Their lists come
                first in ``out``.
        """
        tokens, buffers = len(batch), self.buffers(pages, x.dtype)
        cos, sin = rope[:tokens, None, None].float().chunk(2, dim=3)
        rotation = Rotation(cos, torch.cat([-sin, sin], dim=2))
        inputs = LayerInputs(x[:tokens], q_latent[:tokens], rotation, batch, buffers)
        index = self.indexer.prepare(inputs, for_gate=True)
        gate = self.gate.update(Inputs(index.keys, index.read_keys), batch, buffers)
        listed = 0
        for group in batch.groups if queries is None else _groups_of(queries, batch):
            candidates = {}
            if group.length > self.gate.dense_up_to(group):
                q, weights = index.q[group.tokens], index.weights[group.tokens]
                chosen = self.gate.choose(q, gate, batch, group, buffers, weights)
                candidates = {"blocks": chosen.blocks[:, 0], "block_size": chosen.size}
            lists = self.indexer.selector.best(index, batch, group, buffers, **candidates)
            out[listed : listed + group.size] = lists
            listed += group.size
        out[listed : len(x)] = -1


def _groups_of(queries: NDArray[np.int64], batch: Batch) -> Iterator[Group]:
    """Yield the groups that ``queries`` fill, and of the others each run of them within a sequence."""
    for group in batch.groups:
        own = queries[(group.tokens.start <= queries) & (queries < group.tokens.stop)]
        if len(own) == group.size:
            yield group
            continue
        rows = (own - group.tokens.start) // group.new_tokens
        firsts = np.flatnonzero(np.diff(own + rows, prepend=-2) != 1).tolist()  # a new row makes a gap too
        for first, stop in pairwise([*firsts, len(own)]):
            tokens, table = slice(int(own[first]), int(own[stop - 1]) + 1), group.page_table[rows[first]]
            yield Group(tokens, table[None], group.length, chunked=True)

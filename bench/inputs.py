"""Random inputs of DeepSeek-V3.2's sizes, made on the default device."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from sparse_attn import reference
from sparse_attn.layout import FP8, KEY_DIM, PACKED_BYTES

TOPK = 2048
SCALE = 192**-0.5
PAGE_SIZE = 64
INDEX_HEADS = 64
INDEX_DIM = 128
PACK_PAGES = 4096  # the reference packs in float32, so a large cache is filled in parts


@dataclass(frozen=True)
class IndexerInputs:
    q: Tensor
    keys: Tensor
    key_scale: Tensor
    weights: Tensor
    ends: Tensor
    page_table: Tensor | None = None
    pages: Tensor | None = None  # DeepGEMM's cache, of which paged keys and key_scale are views

    @property
    def arguments(self) -> dict[str, Any]:
        """The keyword arguments of ``index_scores``."""
        return {name: value for name, value in vars(self).items() if name != "pages"}

    def take(self, rows: Tensor) -> Self:
        """Return the inputs of only these queries."""
        table = None if self.page_table is None else self.page_table[rows]
        return replace(
            self, q=self.q[rows], weights=self.weights[rows], ends=self.ends[rows], page_table=table
        )

    def columns(self, picks: Tensor) -> Tensor:
        """Return the logical column of each cache slot in ``picks``; -1 for another sequence's."""
        if self.page_table is None:
            return picks
        match = self.page_table[:, None] == (picks // PAGE_SIZE)[..., None]
        return torch.where(match.any(-1), match.byte().argmax(-1) * PAGE_SIZE + picks % PAGE_SIZE, -1)


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def causal_ends(queries: int, keys: int) -> Tensor:
    """Return how many keys each query sees, when the queries are the last tokens."""
    return torch.arange(keys - queries + 1, keys + 1, dtype=torch.int32)


def uniform_indices(ends: Tensor) -> Tensor:
    """Return ``TOPK`` distinct columns below each of ``ends``."""
    keys = int(ends.max())
    draws = torch.rand(len(ends), keys).masked_fill_(torch.arange(keys) >= ends[:, None], -1)
    return draws.topk(TOPK, sorted=False).indices.int()


def packed_cache(tokens: int) -> Tensor:
    cache = torch.empty(tokens // PAGE_SIZE, PAGE_SIZE, PACKED_BYTES, dtype=torch.uint8)
    for part in cache.split(PACK_PAGES):
        part.copy_(reference.pack_kv(normal(len(part), PAGE_SIZE, KEY_DIM)))
    return cache


def windowed_indexer(queries: int, keys: int) -> IndexerInputs:
    """A prefill: the last ``queries`` tokens of one sequence."""
    return IndexerInputs(
        q=normal(queries, INDEX_HEADS, INDEX_DIM).to(FP8),
        keys=normal(keys, INDEX_DIM).to(FP8),
        key_scale=torch.rand(keys),
        weights=torch.randn(queries, INDEX_HEADS),
        ends=causal_ends(queries, keys),
    )


def paged_indexer(batch: int, keys: int) -> IndexerInputs:
    """A decode step: one token of each sequence, whose pages are shuffled through one cache."""
    count, key_bytes = batch * keys // PAGE_SIZE, PAGE_SIZE * INDEX_DIM
    page_keys, page_scales = normal(count, key_bytes).to(FP8), torch.rand(count, PAGE_SIZE)
    pages = torch.cat([page_keys.view(torch.uint8), page_scales.view(torch.uint8)], dim=1)
    return IndexerInputs(
        q=normal(batch, INDEX_HEADS, INDEX_DIM).to(FP8),
        keys=pages[:, :key_bytes].view(FP8).unflatten(1, (PAGE_SIZE, INDEX_DIM)),
        key_scale=pages[:, key_bytes:].view(torch.float32),
        weights=torch.randn(batch, INDEX_HEADS),
        ends=torch.full((batch,), keys, dtype=torch.int32),
        page_table=torch.randperm(count).int().view(batch, -1),
        pages=pages.view(count, PAGE_SIZE, 1, -1),
    )

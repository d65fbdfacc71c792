"""Inputs of DeepSeek-V3.2's sizes, made on the default device."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from bench.sources import INDEX_DIM, RANDOM, Random, normal
from sparse_attn import reference
from sparse_attn.gates.spec import GateInputs
from sparse_attn.layout import FP8, KEY_DIM, PACKED_BYTES

TOPK = 2048
SCALE = 192**-0.5
PAGE_SIZE = 64
PACK_PAGES = 4096  # the reference packs in float32, so a large cache is filled in parts


@dataclass(frozen=True)
class IndexerInputs:
    q: Tensor
    keys: Tensor
    key_scale: Tensor
    weights: Tensor
    shown: GateInputs  # to a gate: one sequence's keys, and every query
    ends: Tensor
    page_table: Tensor | None = None
    pages: Tensor | None = None  # DeepGEMM's cache, of which paged keys and key_scale are views

    @property
    def arguments(self) -> dict[str, Any]:
        """The keyword arguments of ``index_scores``."""
        return {name: value for name, value in vars(self).items() if name not in ("pages", "shown")}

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


def causal_ends(queries: int, keys: int) -> Tensor:
    """Return how many keys each query sees, when the queries are the last tokens."""
    return torch.arange(keys - queries + 1, keys + 1, dtype=torch.int32)


def packed_cache(tokens: int) -> Tensor:
    cache = torch.empty(tokens // PAGE_SIZE, PAGE_SIZE, PACKED_BYTES, dtype=torch.uint8)
    for part in cache.split(PACK_PAGES):
        part.copy_(reference.pack_kv(normal(len(part), PAGE_SIZE, KEY_DIM)))
    return cache


def decode_step(
    batch: int, tokens: int, heads: int, keys: int, source: Random = RANDOM
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the queries of ``tokens`` tokens of each sequence, an FP8 cache, and the slots they pick."""
    q, cache = normal(batch * tokens, heads, KEY_DIM), packed_cache(batch * keys)
    first_slots = keys * torch.arange(batch, dtype=torch.int32).repeat_interleave(tokens)
    return q, cache, first_slots[:, None] + source.picks(torch.full((len(q),), keys), TOPK)


def in_pages(rows: Tensor, table: Tensor) -> Tensor:
    """Return a pool in which every sequence of ``table`` holds its own copy of ``rows``."""
    pool = rows.new_empty(table.numel(), PAGE_SIZE, *rows.shape[1:])
    pool[table] = rows.unflatten(0, (-1, PAGE_SIZE))
    return pool


def windowed_indexer(queries: int, keys: int, source: Random = RANDOM) -> IndexerInputs:
    """A prefill: the last ``queries`` tokens of one sequence."""
    return IndexerInputs(*source.draw(queries, keys), ends=causal_ends(queries, keys))


def paged_indexer(batch: int, keys: int, source: Random = RANDOM) -> IndexerInputs:
    """A decode step: one token of each sequence, whose pages are shuffled through one cache."""
    drawn, table = source.draw(batch, keys), torch.randperm(batch * keys // PAGE_SIZE).int().view(batch, -1)
    parts = (in_pages(part, table).flatten(1) for part in (drawn.keys.view(torch.uint8), drawn.key_scale))
    pages, key_bytes = torch.cat([part.view(torch.uint8) for part in parts], dim=1), PAGE_SIZE * INDEX_DIM
    return IndexerInputs(
        q=drawn.q,
        keys=pages[:, :key_bytes].view(FP8).unflatten(1, (PAGE_SIZE, INDEX_DIM)),
        key_scale=pages[:, key_bytes:].view(torch.float32),
        weights=drawn.weights,
        shown=drawn.shown,
        ends=torch.full((batch,), keys, dtype=torch.int32),
        page_table=table,
        pages=pages.view(len(pages), PAGE_SIZE, 1, -1),
    )

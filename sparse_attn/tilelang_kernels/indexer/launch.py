"""Launching the index-score kernels. Other GPUs than Hopper run Triton's."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_attn.tilelang_kernels.indexer.columns import Columns
from sparse_attn.tilelang_kernels.indexer.common import TILE
from sparse_attn.tilelang_kernels.indexer.key_loads import RUN
from sparse_attn.tilelang_kernels.indexer.scores_sm90 import index_scores_hopper_kernel
from sparse_attn.tilelang_kernels.runtime.jit import Variant
from sparse_attn.tilelang_kernels.runtime.launch import (
    aligned,
    as_pages,
    choose_splits,
    optional,
    require_span,
    sm_count,
)

WARPGROUPS, WARPGROUP_COLUMNS = 4, 128  # of a Hopper block that scores several queries
SHARED_FROM = 4  # queries per sequence; fewer get a block each
SPLIT_OVERHEAD = 8  # starting a block of several queries, in tiles' worth of time
SINGLE_RESIDENT, SINGLE_TILES = 4, 64  # one-query blocks: how many share an SM, and their most tiles
CANDIDATES_RESIDENT = 3  # over candidates: with 4, a step of 16 sequences takes a fourteenth longer
PLANNED_CANDIDATES = 8192  # longer lists are mostly padding, and a plan for all of it would split too finely
SHORTEST_LIST = 112  # pairs; nearly twice what a list is offered on average if it is one of only TILE


class Indexer(NamedTuple):
    """What is scored, as the kernels take it."""

    q: Tensor
    keys: Tensor
    key_scale: Tensor
    weights: Tensor
    hopper: bool

    @staticmethod
    def of(q: Tensor, keys: Tensor, key_scale: Tensor, weights: Tensor, hopper: bool) -> "Indexer":
        key_scale = key_scale if key_scale.stride(-1) == 1 else key_scale.contiguous()
        require_span("key_scale", key_scale, key_scale.element_size())
        buffers = as_pages("keys", keys, keys.ndim == 3), torch.atleast_2d(key_scale)
        return Indexer(aligned(q), *buffers, weights.contiguous(), hopper)

    def part(self, rows: slice) -> "Indexer":
        return self._replace(q=self.q[rows], weights=self.weights[rows])

    def shares_tiles(self, columns: Columns) -> bool:
        """Whether a thread block can score each key tile for several queries."""
        pages, page_size = self.key_scale.shape
        in_runs = page_size % RUN == 0 or (pages == 1 and not len(columns.table))
        several = len(self.q) // columns.sequences >= SHARED_FROM and not len(columns.origins)
        return self.hopper and in_runs and several


def padded_heads(heads: int) -> int:
    return max(16, 1 << (heads - 1).bit_length())


def block_queries(heads: int) -> int:
    return WARPGROUPS * WARPGROUP_COLUMNS // padded_heads(heads)


def shared_variant(heads: int, width: int, *, filtering: bool) -> Variant:
    """Return Hopper's kernel whose thread blocks score several queries."""
    group_queries = block_queries(heads) // WARPGROUPS
    return index_scores_hopper_kernel(width, padded_heads(heads), group_queries, WARPGROUPS, filtering)


def single_variant(heads: int, width: int) -> Variant:
    """Return Hopper's kernel whose thread blocks score one query."""
    return index_scores_hopper_kernel(
        width, padded_heads(heads), group_queries=1, warpgroups=1, filtering=False
    )


def variants(heads: int, width: int, hopper: bool) -> Iterator[Variant]:
    """Yield what ``score`` can launch of TileLang's."""
    if hopper:
        yield single_variant(heads, width)
        yield shared_variant(heads, width, filtering=False)


def index_scores(
    q: Tensor,
    keys: Tensor,
    key_scale: Tensor,
    weights: Tensor,
    starts: Tensor | None,
    ends: Tensor | None,
    page_table: Tensor | None,
    hopper: bool,
    scores: Tensor,
) -> None:
    indexer = Indexer.of(q, keys, key_scale, weights, hopper)
    score(indexer, Columns.all(starts, ends, page_table, q), scores, fill=True)


def score(indexer: Indexer, columns: Columns, scores: Tensor, *, fill: bool) -> None:
    """Write the scores inside the windows, and with ``fill`` -inf outside them."""
    if not indexer.hopper:
        _score_on_triton(indexer, columns, scores, fill)
        return
    tokens, heads, width = indexer.q.shape
    if indexer.shares_tiles(columns):
        kernel = shared_variant(heads, width, filtering=False)
        blocks, splits = _shared_grid(indexer, columns, scores.shape[1], scores.shape[1])
    else:
        kernel = single_variant(heads, width)
        per_sm = CANDIDATES_RESIDENT if len(columns.origins) else SINGLE_RESIDENT
        tiles, resident = math.ceil(scores.shape[1] / TILE), per_sm * sm_count(scores.device)
        # Short blocks even out sequences of unlike lengths.
        planned = min(tiles, PLANNED_CANDIDATES // TILE) if len(columns.origins) else tiles
        blocks, splits = tokens, min(tiles, max(resident // tokens, math.ceil(planned / SINGLE_TILES)), 65535)
    group = tokens // columns.sequences
    extras = scores.new_empty(0), optional(None, 2, scores)
    kernel(
        *indexer[:4], *columns.tensors, scores, group, blocks, splits, columns.block_bits, int(fill), *extras
    )


def _score_on_triton(indexer: Indexer, columns: Columns, scores: Tensor, fill: bool) -> None:
    from sparse_attn.triton_kernels import index_scores, paging

    starts, ends, origins, table = (tensor if len(tensor) else None for tensor in columns.tensors)
    windows = paging.Windows.of(len(indexer.q), indexer.key_scale.shape, starts, ends, table)
    index_scores.score(*indexer[:4], windows, scores, fill=fill, origins=origins)


def score_into_lists(indexer: Indexer, columns: Columns, thresholds: Tensor, scores: Tensor) -> Tensor:
    """Fill ``scores`` with lists of those that reach the ``thresholds``, and return the lists' counts."""
    (tokens, heads, width), length = indexer.q.shape, scores.shape[1]
    blocks, splits = _shared_grid(indexer, columns, length, length // (2 * TILE * SHORTEST_LIST))
    counts = scores.new_empty(tokens, splits * TILE, dtype=torch.int32)
    kernel = shared_variant(heads, width, filtering=True)
    group = tokens // columns.sequences
    kernel(*indexer[:4], *columns.tensors, scores, group, blocks, splits, 0, 0, thresholds, counts)
    return counts


def _shared_grid(indexer: Indexer, columns: Columns, length: int, most_splits: int) -> tuple[int, int]:
    tokens, heads, _ = indexer.q.shape
    blocks = columns.sequences * math.ceil(tokens // columns.sequences / block_queries(heads))
    sms = sm_count(indexer.q.device)
    return blocks, choose_splits(blocks, math.ceil(length / TILE), sms, SPLIT_OVERHEAD, most_splits)

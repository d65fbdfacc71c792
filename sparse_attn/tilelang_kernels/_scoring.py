"""Launching the index-score kernels."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_attn.tilelang_kernels._columns import Columns
from sparse_attn.tilelang_kernels._indexer_steps import TILE
from sparse_attn.tilelang_kernels._key_streams import RUN
from sparse_attn.tilelang_kernels._launch import (
    aligned,
    as_pages,
    choose_splits,
    optional,
    processor_count,
    require_span,
)
from sparse_attn.tilelang_kernels.index_scores_hopper import index_scores_hopper_kernel
from sparse_attn.tilelang_kernels.index_scores_portable import index_scores_portable_kernel

WARPGROUPS, WARPGROUP_COLUMNS = 4, 128  # of a Hopper block that scores several queries
SHARED_FROM = 4  # queries per sequence; fewer get a block each
SPLIT_OVERHEAD = 8  # starting a block of several queries, in tiles' worth of time
SINGLE_RESIDENT, SINGLE_TILES = 4, 64  # one-query blocks: how many share a processor, and their most tiles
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
        pools = as_pages("keys", keys, keys.ndim == 3), torch.atleast_2d(key_scale)
        return Indexer(aligned(q), *pools, weights.contiguous(), hopper)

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


def shared_variant(heads: int, width: int, filtering: bool) -> tuple[int, int, int, int, bool]:
    return width, padded_heads(heads), block_queries(heads) // WARPGROUPS, WARPGROUPS, filtering


def single_variant(heads: int, width: int) -> tuple[int, int, int, int, bool]:
    return width, padded_heads(heads), 1, 1, False


def score(indexer: Indexer, columns: Columns, scores: Tensor, *, fill: bool) -> None:
    """Write the scores inside the windows, and with ``fill`` -inf outside them."""
    tokens, heads, width = indexer.q.shape
    if indexer.shares_tiles(columns):
        kernel = index_scores_hopper_kernel(*shared_variant(heads, width, False))
        blocks, splits = _shared_grid(indexer, columns, scores.shape[1], scores.shape[1])
    else:
        if indexer.hopper:
            kernel = index_scores_hopper_kernel(*single_variant(heads, width))
        else:
            kernel = index_scores_portable_kernel(width, padded_heads(heads))
        tiles, resident = math.ceil(scores.shape[1] / TILE), SINGLE_RESIDENT * processor_count(scores.device)
        # Short blocks even out sequences of unlike lengths.
        blocks, splits = tokens, min(tiles, max(resident // tokens, math.ceil(tiles / SINGLE_TILES)), 65535)
    group = tokens // columns.sequences
    extras = (scores.new_empty(0), optional(None, 2, scores)) if indexer.hopper else ()
    kernel(
        *indexer[:4], *columns.tensors, scores, group, blocks, splits, columns.block_bits, int(fill), *extras
    )


def score_into_lists(indexer: Indexer, columns: Columns, pivots: Tensor, scores: Tensor) -> Tensor:
    """Fill ``scores`` with lists of those that reach the ``pivots``, and return the lists' counts."""
    (tokens, heads, width), length = indexer.q.shape, scores.shape[1]
    blocks, splits = _shared_grid(indexer, columns, length, length // (2 * TILE * SHORTEST_LIST))
    counts = scores.new_empty(tokens, splits * TILE, dtype=torch.int32)
    kernel = index_scores_hopper_kernel(*shared_variant(heads, width, True))
    group = tokens // columns.sequences
    kernel(*indexer[:4], *columns.tensors, scores, group, blocks, splits, 0, 0, pivots, counts)
    return counts


def _shared_grid(indexer: Indexer, columns: Columns, length: int, most_splits: int) -> tuple[int, int]:
    tokens, heads, _ = indexer.q.shape
    blocks = columns.sequences * math.ceil(tokens // columns.sequences / block_queries(heads))
    processors = processor_count(indexer.q.device)
    return blocks, choose_splits(blocks, math.ceil(length / TILE), processors, SPLIT_OVERHEAD, most_splits)

"""Launching the selection kernels: index scores, top-k, and the two in turn over bounded scratch memory."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_attn.tilelang_kernels import _launch
from sparse_attn.tilelang_kernels._indexer_steps import TILE
from sparse_attn.tilelang_kernels._launch import (
    aligned,
    as_pages,
    as_table,
    choose_splits,
    optional,
    processor_count,
    require_span,
    row_chunks,
)
from sparse_attn.tilelang_kernels.index_scores_hopper import index_scores_hopper_kernel
from sparse_attn.tilelang_kernels.index_scores_portable import index_scores_portable_kernel
from sparse_attn.tilelang_kernels.topk import topk_kernel
from sparse_attn.tilelang_kernels.topk_short import topk_short_kernel

WARPGROUPS, WARPGROUP_COLUMNS = 4, 128  # of a Hopper block that scores several queries
SHARED_FROM = 4  # queries per sequence; fewer get a block each
SPLIT_OVERHEAD = 8  # starting a block of several queries, in tiles' worth of time
SINGLE_RESIDENT, SINGLE_TILES = 4, 64  # one-query blocks: how many share a processor, and their most tiles
SHORT_ROWS = (1024, 2048)  # the widths that topk_short is compiled for


class _Columns(NamedTuple):
    """Which columns each query scores, and where they are stored. An empty tensor is an absent one."""

    starts: Tensor
    ends: Tensor
    origins: Tensor
    table: Tensor
    block_bits: int = 0

    def part(self, rows: slice, sequences: slice) -> "_Columns":
        return _Columns(
            self.starts[rows], self.ends[rows], self.origins[rows], self.table[sequences], self.block_bits
        )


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
    columns = _all_columns(starts, ends, page_table, q)
    _score(aligned(q), *_pools(keys, key_scale), weights.contiguous(), columns, scores, hopper, fill=True)


def topk(scores: Tensor, k: int, starts: Tensor | None, ends: Tensor | None, picks: Tensor) -> None:
    if not scores.numel():
        picks.fill_(-1)
        return
    scores = scores if scores.stride(1) == 1 and scores.stride(0) < 2**31 else scores.contiguous()
    _pick(scores, _all_columns(starts, ends, None, scores), 1, scores.shape[1], picks)


def select_tokens(
    q: Tensor,
    keys: Tensor,
    key_scale: Tensor,
    weights: Tensor,
    k: int,
    starts: Tensor | None,
    ends: Tensor | None,
    page_table: Tensor | None,
    slots: bool,
    blocks: Tensor | None,
    block_size: int,
    hopper: bool,
    picks: Tensor,
) -> None:
    keys, key_scale = _pools(keys, key_scale)
    pages, page_size = key_scale.shape
    width = length = page_size * (pages if page_table is None else page_table.shape[-1])
    columns = _all_columns(starts, ends, page_table, q)
    if blocks is not None:
        width, columns = blocks.shape[1] * block_size, _candidates(columns, length, blocks, block_size)
    if not (width and length and pages):
        picks.fill_(-1)
        return
    q, weights = aligned(q), weights.contiguous()
    stride = math.ceil(width / 32) * 32  # rows start on a cache line
    most = _rows_that_fit(stride, _block_queries(q.shape[1]) * processor_count(q.device))
    scratch = weights.new_empty(min(len(q), most), stride)
    for rows, sequences in row_chunks(len(q), max(len(columns.table), 1), most):
        part, scores = columns.part(rows, sequences), scratch[: rows.stop - rows.start, :width]
        _score(q[rows], keys, key_scale, weights[rows], part, scores, hopper, fill=False)
        if slots and page_table is not None:
            _pick(scores, part, pages, page_size, picks[rows])
        else:
            _pick(scores, part._replace(table=part.table[:0]), 1, length, picks[rows])


def _all_columns(
    starts: Tensor | None, ends: Tensor | None, page_table: Tensor | None, like: Tensor
) -> _Columns:
    return _Columns(
        optional(starts, 1, like),
        optional(ends, 1, like),
        optional(None, 2, like),
        as_table(page_table, like),
    )


def _candidates(columns: _Columns, length: int, blocks: Tensor, block_size: int) -> _Columns:
    """Lay each query's blocks end to end. They ascend, so those of its columns that it may see come first."""
    origins = blocks.contiguous() * block_size
    if len(columns.starts):
        origins += columns.starts.clamp(0, length)[:, None]
    ends = columns.ends.clamp(0, length)[:, None] if len(columns.ends) else length
    visible = torch.where(blocks >= 0, ends - origins, 0).clamp_(0, block_size).sum(1, dtype=torch.int32)
    return _Columns(columns.starts[:0], visible, origins, columns.table, block_size.bit_length() - 1)


def _rows_that_fit(columns: int, wave: int) -> int:
    """How many rows of scores to hold at once: whole waves of thread blocks, where one fits."""
    rows = max(1, _launch.SCRATCH_BYTES // (4 * columns))
    return rows // wave * wave or rows


def _pools(keys: Tensor, key_scale: Tensor) -> tuple[Tensor, Tensor]:
    key_scale = key_scale if key_scale.stride(-1) == 1 else key_scale.contiguous()
    require_span("key_scale", key_scale, key_scale.element_size())
    return as_pages("keys", keys, keys.ndim == 3), torch.atleast_2d(key_scale)


def _padded_heads(heads: int) -> int:
    return max(16, 1 << (heads - 1).bit_length())


def _block_queries(heads: int) -> int:
    return WARPGROUPS * WARPGROUP_COLUMNS // _padded_heads(heads)


def _score(
    q: Tensor,
    keys: Tensor,
    key_scale: Tensor,
    weights: Tensor,
    columns: _Columns,
    scores: Tensor,
    hopper: bool,
    *,
    fill: bool,
) -> None:
    """Write the scores inside the windows, and with ``fill`` -inf outside them."""
    tokens, heads, width = q.shape
    sequences = max(len(columns.table), 1)
    group, tiles = tokens // sequences, math.ceil(scores.shape[1] / TILE)
    processors = processor_count(q.device)
    if hopper and group >= SHARED_FROM and not len(columns.origins):
        queries = _block_queries(heads)
        kernel = index_scores_hopper_kernel(width, _padded_heads(heads), queries // WARPGROUPS, WARPGROUPS)
        blocks = sequences * math.ceil(group / queries)
        splits = choose_splits(blocks, tiles, processors, SPLIT_OVERHEAD)
    else:
        if hopper:
            kernel = index_scores_hopper_kernel(width, _padded_heads(heads), 1, 1)
        else:
            kernel = index_scores_portable_kernel(width, _padded_heads(heads))
        # Short blocks even out sequences of unlike lengths.
        blocks = tokens
        splits = min(
            tiles, max(SINGLE_RESIDENT * processors // blocks, math.ceil(tiles / SINGLE_TILES)), 65535
        )
    starts, ends, origins, table, block_bits = columns
    kernel(
        q,
        keys,
        key_scale,
        weights,
        starts,
        ends,
        origins,
        table,
        scores,
        group,
        blocks,
        splits,
        block_bits,
        int(fill),
    )


def _pick(scores: Tensor, columns: _Columns, pages: int, page_size: int, picks: Tensor) -> None:
    rows, width = scores.shape
    few = rows <= processor_count(scores.device)  # then wider blocks keep more of each row in flight
    if width <= SHORT_ROWS[-1] and not few:
        kernel = topk_short_kernel(min(most for most in SHORT_ROWS if width <= most) // 32)
    else:
        kernel = topk_kernel(1024 if few else 512, 32)
    starts, ends, origins, table, block_bits = columns
    kernel(
        scores, starts, ends, origins, table, picks, pages, page_size, block_bits, rows // max(len(table), 1)
    )

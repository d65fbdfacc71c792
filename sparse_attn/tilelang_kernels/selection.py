"""Launching the selection kernels: index scores, top-k, and the two in turn over bounded scratch memory."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_attn.tilelang_kernels._indexer_steps import TILE
from sparse_attn.tilelang_kernels._launch import (
    aligned,
    choose_splits,
    optional,
    processor_count,
    require_aligned,
)
from sparse_attn.tilelang_kernels.index_scores_hopper import index_scores_hopper_kernel
from sparse_attn.tilelang_kernels.index_scores_portable import index_scores_portable_kernel
from sparse_attn.tilelang_kernels.topk import topk_kernel

SCRATCH_BYTES = 9 << 26  # 576 MiB: at 128K keys, eight queries for each of an H100's 132 processors
WARPGROUPS, WARPGROUP_COLUMNS = 4, 128  # of a Hopper block that scores several queries
SHARED_FROM = 4  # queries per sequence; fewer get a block each
SPLIT_OVERHEAD = 8  # starting a block of several queries, in tiles' worth of time
SINGLE_RESIDENT, SINGLE_TILES = 4, 64  # one-query blocks: how many share a processor, and their most tiles


class _Keys(NamedTuple):
    keys: Tensor  # [pages, page_size, width]
    scales: Tensor  # [pages, page_size]
    table: Tensor  # [sequences, pages], or empty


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
    windows = optional(starts, 1, q), optional(ends, 1, q)
    _score(
        aligned(q),
        _paged(keys, key_scale, page_table),
        weights.contiguous(),
        *windows,
        scores,
        hopper,
        fill=True,
    )


def topk(scores: Tensor, k: int, starts: Tensor | None, ends: Tensor | None, picks: Tensor) -> None:
    if not scores.numel():
        picks.fill_(-1)
        return
    scores = scores if scores.stride(1) == 1 else scores.contiguous()
    windows = optional(starts, 1, scores), optional(ends, 1, scores)
    _pick(scores, *windows, optional(None, 2, scores), 1, scores.shape[1], picks)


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
    hopper: bool,
    picks: Tensor,
) -> None:
    paged = _paged(keys, key_scale, page_table)
    pages, page_size = paged.scales.shape
    columns = page_size * (pages if page_table is None else page_table.shape[-1])
    if not columns or not pages:
        picks.fill_(-1)
        return
    q, weights, starts, ends = aligned(q), weights.contiguous(), optional(starts, 1, q), optional(ends, 1, q)
    stride = math.ceil(columns / 32) * 32  # rows start on a cache line
    most = _rows_that_fit(stride, _block_queries(q.shape[1]) * processor_count(q.device))
    scratch = weights.new_empty(min(len(q), most), stride)
    for rows, sequences in _row_chunks(len(q), max(len(paged.table), 1), most):
        table, windows = paged.table[sequences], (starts[rows], ends[rows])
        scores = scratch[: rows.stop - rows.start, :columns]
        _score(q[rows], paged._replace(table=table), weights[rows], *windows, scores, hopper, fill=False)
        lookup = (table, pages, page_size) if slots else (table[:0], 1, columns)
        _pick(scores, *windows, *lookup, picks[rows])


def _rows_that_fit(columns: int, wave: int) -> int:
    """How many rows of scores to hold at once: whole waves of thread blocks, where one fits."""
    rows = max(1, SCRATCH_BYTES // (4 * columns))
    return rows // wave * wave or rows


def _row_chunks(rows: int, sequences: int, most: int) -> Iterator[tuple[slice, slice]]:
    """Yield up to ``most`` rows, and their sequences: several whole ones, or part of one."""
    group = rows // sequences
    together = max(1, most // group)
    for sequence in range(0, sequences, together):
        last = min(sequence + together, sequences) * group
        for first in range(sequence * group, last, most):
            yield slice(first, min(first + most, last)), slice(sequence, sequence + together)


def _paged(keys: Tensor, key_scale: Tensor, page_table: Tensor | None) -> _Keys:
    require_aligned("keys", keys)
    if key_scale.stride(-1) != 1:
        key_scale = key_scale.contiguous()
    if keys.ndim == 2:  # one page, whose stride must not be left to overflow 32 bits
        keys, key_scale = keys.as_strided((1, *keys.shape), (0, keys.shape[1], 1)), key_scale[None]
    return _Keys(keys, key_scale, torch.atleast_2d(optional(page_table, 2, keys)))


def _padded_heads(heads: int) -> int:
    return max(16, 1 << (heads - 1).bit_length())


def _block_queries(heads: int) -> int:
    return WARPGROUPS * WARPGROUP_COLUMNS // _padded_heads(heads)


def _score(
    q: Tensor,
    paged: _Keys,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    scores: Tensor,
    hopper: bool,
    *,
    fill: bool,
) -> None:
    """Write the scores inside the windows, and with ``fill`` -inf outside them."""
    tokens, heads, width = q.shape
    pages, page_size = paged.scales.shape
    sequences = max(len(paged.table), 1)
    group, tiles = tokens // sequences, math.ceil(scores.shape[1] / TILE)
    processors = processor_count(q.device)
    whole_tiles = page_size % TILE == 0 or (pages == 1 and not len(paged.table))
    if hopper and whole_tiles and group >= SHARED_FROM:
        queries = _block_queries(heads)
        kernel = index_scores_hopper_kernel(width, _padded_heads(heads), queries // WARPGROUPS, WARPGROUPS)
        blocks = sequences * math.ceil(group / queries)
        splits = choose_splits(blocks, tiles, processors, SPLIT_OVERHEAD)
    else:
        if hopper and whole_tiles:
            kernel = index_scores_hopper_kernel(width, _padded_heads(heads), 1, 1)
        else:
            kernel = index_scores_portable_kernel(width, _padded_heads(heads))
        # Short blocks even out sequences of unlike lengths.
        blocks = tokens
        splits = min(tiles, max(SINGLE_RESIDENT * processors // blocks, math.ceil(tiles / SINGLE_TILES)))
    kernel(
        q,
        paged.keys,
        paged.scales,
        weights,
        starts,
        ends,
        paged.table,
        scores,
        group,
        blocks,
        splits,
        int(fill),
    )


def _pick(
    scores: Tensor, starts: Tensor, ends: Tensor, table: Tensor, pages: int, page_size: int, picks: Tensor
) -> None:
    """With fewer rows than processors, wider blocks keep more of each row in flight."""
    threads = 1024 if len(scores) <= processor_count(scores.device) else 512
    topk_kernel(threads, 32)(
        scores, starts, ends, table, picks, pages, page_size, len(scores) // max(len(table), 1)
    )

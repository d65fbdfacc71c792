"""Launching the kernels over blocks: code scores, their ranks, and block-sparse attention with its plan."""

import math

import torch
from torch import Tensor

from sparse_attn.layout import SECTOR
from sparse_attn.tilelang_kernels import (
    _launch,
    block_attention_hopper,
    block_scores_hopper,
    block_scores_portable,
    block_union,
)
from sparse_attn.tilelang_kernels._columns import Columns
from sparse_attn.tilelang_kernels._launch import (
    aligned,
    as_loadable,
    as_pages,
    as_table,
    choose_splits,
    optional,
    processor_count,
    row_chunks,
    row_tiles,
    with_positive_scale,
)
from sparse_attn.tilelang_kernels._picking import team_for
from sparse_attn.tilelang_kernels.block_attention_portable import KEYS as PORTABLE_KEYS
from sparse_attn.tilelang_kernels.block_attention_portable import block_attention_portable_kernel
from sparse_attn.tilelang_kernels.merge_attention import split_results
from sparse_attn.tilelang_kernels.rank_blocks import rank_blocks_kernel
from sparse_attn.tilelang_kernels.topk import topk_kernel

SCORE_ROWS = (64, 512)  # (query, head) pairs of a Hopper block that scores codes
DECODE_ROWS = 32  # (query, head) pairs of a sequence and group up to which attention is split over keys
DECODE_RESIDENT = 4  # one-warp blocks on a processor
DECODE_OVERHEAD = 4  # starting one, in tiles' worth of time


def block_scores(
    q: Tensor,
    codes: Tensor,
    block_size: int,
    starts: Tensor | None,
    ends: Tensor,
    page_table: Tensor | None,
    hopper: bool,
    scores: Tensor,
) -> None:
    codes, table = as_pages("codes", codes, codes.ndim == 4), as_table(page_table, q)
    (tokens, heads, width), groups = q.shape, codes.shape[2]
    sequences, columns = max(len(table), 1), _columns(codes, page_table)
    pairs = tokens // sequences * heads // groups
    if hopper and pairs > 1:  # for a lone query and head, a warp's own loads take fewer instructions
        rows, resident = SCORE_ROWS[pairs > SCORE_ROWS[0]], 3
        kernel = block_scores_hopper.block_scores_hopper_kernel(width, block_size, rows)
        keys = max(block_scores_hopper.KEYS, SECTOR * block_size)
    else:
        rows, resident, keys = block_scores_portable.ROWS, 16, block_scores_portable.KEYS
        kernel = block_scores_portable.block_scores_portable_kernel(width, block_size)
    thread_blocks = groups * row_tiles(tokens, sequences, heads // groups, rows)[2]
    splits = choose_splits(thread_blocks, math.ceil(columns / keys), resident * processor_count(q.device), 1)
    windows = optional(starts, 1, q), ends.contiguous()
    kernel(
        aligned(q),
        codes,
        *windows,
        table,
        _padded(scores).flatten(0, 1),
        columns,
        tokens // sequences,
        thread_blocks,
        splits,
    )


def rank_blocks(
    scores: Tensor, block_size: int, groups: int, starts: Tensor | None, ends: Tensor, ranks: Tensor
) -> None:
    blocks, ranks = ranks.shape[2], _padded(ranks).flatten(0, 1)
    scores = _padded(scores).view(len(ranks), -1, ranks.shape[1])
    windows = optional(starts, 1, scores), ends.contiguous()
    rank_blocks_kernel(scores.dtype)(scores, *windows, ranks, groups, block_size.bit_length() - 1, blocks)


def best_blocks(
    scores: Tensor,
    count: int,
    block_size: int,
    starts: Tensor | None,
    ends: Tensor,
    hopper: bool,
    best: Tensor,
) -> None:
    _, heads, width = scores.shape
    rows, columns = _padded(scores).flatten(0, 1)[:, :width], Columns.all(starts, ends, None, scores)
    kernel = topk_kernel(*team_for(rows, hopper), True)
    kernel(rows, *columns.tensors, best.flatten(0, 1), 1, width, block_size.bit_length() - 1, heads, 1)


def block_sparse_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    blocks: Tensor,
    block_size: int,
    starts: Tensor | None,
    ends: Tensor,
    scale: float,
    page_table: Tensor | None,
    hopper: bool,
    out: Tensor,
    lse: Tensor,
) -> None:
    keys, values = as_pages("keys", keys, keys.ndim == 4), as_pages("values", values, values.ndim == 4)
    columns = _columns(keys, page_table)
    if not (keys.numel() and blocks.numel() and columns):
        out.zero_()
        lse.fill_(-math.inf)
        return
    q, scale = with_positive_scale(q, scale)
    q = as_loadable(q)
    table = as_table(page_table, q)
    starts = optional(starts, 1, q)
    ends = ends.contiguous()
    blocks = blocks if blocks.stride(2) == 1 else blocks.contiguous()
    (tokens, heads, width), (_, lists, listed) = q.shape, blocks.shape
    sequences, list_heads = max(len(table), 1), heads // lists

    splits = 1
    if tokens // sequences * list_heads <= DECODE_ROWS:
        rows, resident = 16, DECODE_RESIDENT * processor_count(q.device)
        thread_blocks = lists * row_tiles(tokens, sequences, list_heads, rows)[2]
        if thread_blocks < 2 * resident:
            tiles = math.ceil(min(listed * block_size, columns) / PORTABLE_KEYS)
            splits = choose_splits(thread_blocks, tiles, resident, DECODE_OVERHEAD)
        kernel = block_attention_portable_kernel(width, q.dtype, block_size, 1, splits > 1)
    elif hopper and width in block_attention_hopper.WIDTHS:
        rows = block_attention_hopper.ROWS
        kernel = block_attention_hopper.block_attention_hopper_kernel(width, q.dtype, block_size)
    else:
        rows, kernel = 64, block_attention_portable_kernel(width, q.dtype, block_size, 4, False)

    # A plan has room for every query of a tile to list blocks of its own, so a long call is planned in parts.
    tile_queries = row_tiles(tokens, sequences, list_heads, rows)[0]
    queries = min(tile_queries, tokens // sequences)
    shape = (
        lists,
        queries * min(listed, math.ceil(columns / block_size)),
        block_union.BITS + math.ceil(queries / 32),
    )
    most = tokens if splits > 1 else max(1, _launch.SCRATCH_BYTES // (4 * math.prod(shape))) * queries
    for part, own in row_chunks(tokens, sequences, most):
        count, own_sequences = part.stop - part.start, max(len(table[own]), 1)
        _, tiles, thread_blocks = row_tiles(count, own_sequences, list_heads, rows)
        entries, counts = blocks.new_empty(tiles, *shape), blocks.new_empty(tiles, lists)
        per_sequence, block_bits = count // own_sequences, block_size.bit_length() - 1
        block_union.block_union_kernel()(
            blocks[part],
            starts[part],
            ends[part],
            entries,
            counts,
            columns,
            per_sequence,
            tile_queries,
            block_bits,
        )
        inputs = q[part], keys, values, ends[part], table[own], entries, counts
        with split_results(out[part], lse[part], splits) as results:
            kernel(*inputs, *results, scale, per_sequence, thread_blocks)


def _columns(cache: Tensor, page_table: Tensor | None) -> int:
    return (len(cache) if page_table is None else page_table.shape[-1]) * cache.shape[1]


def _padded(rows: Tensor) -> Tensor:
    """Return ``rows`` [T, H, n] contiguous, with n rounded up to whole sectors: in place, if it lies so."""
    tokens, heads, count = rows.shape
    padded = math.ceil(count / SECTOR) * SECTOR
    strides = heads * padded, padded, 1
    stored = rows.untyped_storage().nbytes() // rows.element_size() - rows.storage_offset()
    if rows.stride() == strides and stored >= tokens * strides[0] and rows.data_ptr() % 16 == 0:
        return rows.as_strided((tokens, heads, padded), strides)
    return aligned(torch.nn.functional.pad(rows, (0, padded - count)))

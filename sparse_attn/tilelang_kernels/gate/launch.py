"""Launching the kernels over blocks: code scores and their ranks."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from sparse_attn.layout import SECTOR
from sparse_attn.tilelang_kernels.gate import scores_sm80, scores_sm90
from sparse_attn.tilelang_kernels.gate.rank_blocks import rank_blocks_kernel
from sparse_attn.tilelang_kernels.indexer.columns import Columns
from sparse_attn.tilelang_kernels.runtime.jit import Variant
from sparse_attn.tilelang_kernels.runtime.launch import (
    aligned,
    as_pages,
    as_table,
    choose_splits,
    column_count,
    optional,
    row_tiles,
    sm_count,
)
from sparse_attn.tilelang_kernels.topk.launch import shape_for
from sparse_attn.tilelang_kernels.topk.radix import topk_kernel

SCORE_ROWS = (64, 512)  # (query, head) pairs of a Hopper block that scores codes


def score_variants(width: int, block_size: int, hopper: bool) -> Iterator[Variant]:
    """Yield what ``block_scores`` can launch."""
    yield scores_sm80.block_scores_portable_kernel(width, block_size)
    for rows in SCORE_ROWS if hopper else ():
        yield scores_sm90.block_scores_hopper_kernel(width, block_size, rows)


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
    sequences, columns = max(len(table), 1), column_count(codes, page_table)
    pairs = tokens // sequences * heads // groups
    if hopper and pairs > 1:  # for a lone query and head, a warp's own loads take fewer instructions
        rows, resident = SCORE_ROWS[pairs > SCORE_ROWS[0]], 3
        kernel = scores_sm90.block_scores_hopper_kernel(width, block_size, rows)
        keys = max(scores_sm90.KEYS, SECTOR * block_size)
    else:
        rows, resident, keys = scores_sm80.ROWS, 16, scores_sm80.KEYS
        kernel = scores_sm80.block_scores_portable_kernel(width, block_size)
    thread_blocks = groups * row_tiles(tokens, sequences, heads // groups, rows)[2]
    splits = choose_splits(thread_blocks, math.ceil(columns / keys), resident * sm_count(q.device), 1)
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
    kernel = topk_kernel(*shape_for(rows, hopper), of_blocks=True)
    kernel(rows, *columns.tensors, best.flatten(0, 1), 1, width, block_size.bit_length() - 1, heads, 1)


def _padded(rows: Tensor) -> Tensor:
    """Return ``rows`` [T, H, n] contiguous, with n rounded up to whole sectors: in place, if it lies so."""
    tokens, heads, count = rows.shape
    padded = math.ceil(count / SECTOR) * SECTOR
    strides = heads * padded, padded, 1
    stored = rows.untyped_storage().nbytes() // rows.element_size() - rows.storage_offset()
    if rows.stride() == strides and stored >= tokens * strides[0] and rows.data_ptr() % 16 == 0:
        return rows.as_strided((tokens, heads, padded), strides)
    return aligned(torch.nn.functional.pad(rows, (0, padded - count)))

"""Launching the kernels over blocks: code scores, their ranks, and the choice among them."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from sparse_attn.layout import SECTOR
from sparse_attn.tilelang_kernels.gate import scores_sm80, scores_sm90
from sparse_attn.tilelang_kernels.gate.choose_blocks import (
    HELD,
    NO_SHARE,
    THREAD_COUNTS,
    choose_blocks_kernel,
)
from sparse_attn.tilelang_kernels.gate.common import Format
from sparse_attn.tilelang_kernels.gate.key_codes import query_codes
from sparse_attn.tilelang_kernels.gate.rank_blocks import rank_blocks_kernel
from sparse_attn.tilelang_kernels.gate.ranks import IN_FLIGHT
from sparse_attn.tilelang_kernels.gate.sample_blocks import sample_blocks_kernel
from sparse_attn.tilelang_kernels.runtime.jit import Variant
from sparse_attn.tilelang_kernels.runtime.launch import (
    aligned,
    as_pages,
    as_table,
    as_words,
    choose_splits,
    column_count,
    optional,
    row_tiles,
    sm_count,
)

SPLIT_OVERHEAD = 0.25  # starting a thread block that scores, in rounds' worth of time
# Threads, and the vectors that each takes at once: for a group of few heads, for one of many, whose loads
# must be neighbours, and for rows that are too few to fill the GPU otherwise.
SAMPLING_SHAPES = FEW_HEADS, MANY_HEADS, FEW_ROWS = (128, 2), (128, 1), (1024, 1)
DECODE_THREADS = 512  # the fewest where there is no more than a row for each SM


def score_variants(width: int, block_size: int, hopper: bool, *, four_bit: bool) -> Iterator[Variant]:
    """Yield the kernels that score codes of ``width`` channels."""
    for rows in scores_sm80.row_counts(Format(width, four_bit)):
        yield scores_sm80.block_scores_portable_kernel(width, four_bit, block_size, rows)
    if hopper:
        yield scores_sm90.block_scores_hopper_kernel(width, four_bit, block_size)


def choice_variants(dtype: torch.dtype) -> Iterator[Variant]:
    """Yield what ``best_blocks`` and ``threshold_blocks`` can launch."""
    for threads in THREAD_COUNTS:
        yield choose_blocks_kernel(dtype, threads)


def sampling_variants(dtype: torch.dtype) -> Iterator[Variant]:
    """Yield what ``sample_blocks`` can launch."""
    for shape in SAMPLING_SHAPES:
        yield sample_blocks_kernel(dtype, *shape)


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
    """``codes`` are FP8, or else 4-bit."""
    form = Format(q.shape[2], four_bit=codes.dtype == torch.uint8)
    codes, table = as_pages("codes", codes, codes.ndim == 4), as_table(page_table, q)
    (tokens, heads, _), groups = q.shape, codes.shape[2]
    sequences, columns = max(len(table), 1), column_count(codes, page_table)
    pairs = tokens // sequences * heads // groups
    few, several = scores_sm80.row_counts(form)
    if hopper and pairs > several:
        rows, resident, blocks = scores_sm90.block_rows(form), scores_sm90.resident(form), scores_sm90.ROUND
        kernel = scores_sm90.block_scores_hopper_kernel(*form, block_size)
    else:
        rows = few if pairs <= few else several
        resident, blocks = scores_sm80.resident(form, rows), scores_sm80.round_blocks(form, block_size, rows)
        kernel = scores_sm80.block_scores_portable_kernel(*form, block_size, rows)
    thread_blocks = groups * row_tiles(tokens, sequences, heads // groups, rows)[2]
    rounds = math.ceil(columns / (blocks * block_size))
    splits = choose_splits(thread_blocks, rounds, resident * sm_count(q.device), SPLIT_OVERHEAD)
    inputs = as_words(aligned(q)), as_words(codes), optional(starts, 1, q), ends.contiguous(), table
    kernel(*inputs, _padded(scores).flatten(0, 1), columns, tokens // sequences, thread_blocks, splits)


def key_scores(
    q: Tensor,
    codes: Tensor,
    block_size: int,
    scale: float,
    starts: Tensor | None,
    ends: Tensor,
    page_table: Tensor | None,
    hopper: bool,
    scores: Tensor,
) -> None:
    pages, ends = as_pages("codes", codes, codes.ndim == 4), ends.contiguous()
    columns = column_count(pages, page_table)
    coded = query_codes(q, as_words(pages), ends, as_table(page_table, q), scale, columns)
    block_scores(coded, pages, block_size, starts, ends, page_table, hopper, scores)


def rank_blocks(
    scores: Tensor, block_size: int, groups: int, starts: Tensor | None, ends: Tensor, ranks: Tensor
) -> None:
    rows, sizes = _rows_of(scores, block_size, groups, starts, ends)
    rank_blocks_kernel(scores.dtype)(*rows, _padded(ranks).flatten(0, 1), *sizes)


def best_blocks(
    scores: Tensor,
    count: int,
    block_size: int,
    groups: int,
    starts: Tensor | None,
    ends: Tensor,
    lists: Tensor,
) -> None:
    threshold_blocks(scores, NO_SHARE, block_size, groups, starts, ends, count, lists)


def threshold_blocks(
    scores: Tensor,
    threshold: float,
    block_size: int,
    groups: int,
    starts: Tensor | None,
    ends: Tensor,
    at_least: int,
    lists: Tensor,
) -> None:
    blocks, lists = scores.shape[2], lists.flatten(0, 1)
    # A decode step has too few rows to fill the GPU, and is faster with more threads for each.
    fewest = max(math.ceil(blocks / HELD), DECODE_THREADS if len(lists) <= sm_count(scores.device) else 0)
    threads = next((threads for threads in THREAD_COUNTS if threads >= fewest), THREAD_COUNTS[-1])
    rows, sizes = _rows_of(scores, block_size, groups, starts, ends)
    choose_blocks_kernel(scores.dtype, threads)(*rows, lists, *sizes, min(at_least, blocks), threshold)


def sample_blocks(
    scores: Tensor,
    share: float,
    block_size: int,
    groups: int,
    starts: Tensor | None,
    ends: Tensor,
    lists: Tensor,
    log_weights: Tensor,
) -> None:
    shape = FEW_HEADS if scores.shape[1] // groups <= IN_FLIGHT else MANY_HEADS
    shape = FEW_ROWS if len(scores) * groups <= 4 * sm_count(scores.device) else shape
    rows, sizes = _rows_of(scores, block_size, groups, starts, ends)
    sample_blocks_kernel(scores.dtype, *shape)(*rows, lists.flatten(1, 2), log_weights, *sizes, share)


def _rows_of(
    scores: Tensor, block_size: int, groups: int, starts: Tensor | None, ends: Tensor
) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
    """Return the tensors and the sizes by which a kernel finds the scores of each (query, group)."""
    rows = _padded(scores).unflatten(1, (groups, -1)).flatten(0, 1)
    sizes = groups, block_size.bit_length() - 1, scores.shape[2]
    return (rows, optional(starts, 1, scores), ends.contiguous()), sizes


def _padded(rows: Tensor) -> Tensor:
    """Return ``rows`` [T, H, n] contiguous, with n rounded up to whole sectors: in place, if it lies so."""
    tokens, heads, count = rows.shape
    padded = math.ceil(count / SECTOR) * SECTOR
    strides = heads * padded, padded, 1
    stored = rows.untyped_storage().nbytes() // rows.element_size() - rows.storage_offset()
    if rows.stride() == strides and stored >= tokens * strides[0] and rows.data_ptr() % 16 == 0:
        return rows.as_strided((tokens, heads, padded), strides)
    return aligned(torch.nn.functional.pad(rows, (0, padded - count)))

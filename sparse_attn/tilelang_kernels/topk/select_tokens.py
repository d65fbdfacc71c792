"""Launching index scores and top-k together, over bounded scratch memory."""

import math
from collections.abc import Iterator

from torch import Tensor

from sparse_attn.tilelang_kernels.indexer.candidates import candidates
from sparse_attn.tilelang_kernels.indexer.columns import Columns
from sparse_attn.tilelang_kernels.indexer.launch import (
    Indexer,
    block_queries,
    score,
    score_into_lists,
    shared_variant,
)
from sparse_attn.tilelang_kernels.indexer.launch import variants as score_variants
from sparse_attn.tilelang_kernels.runtime import launch
from sparse_attn.tilelang_kernels.runtime.jit import Variant
from sparse_attn.tilelang_kernels.runtime.launch import row_chunks, sm_count
from sparse_attn.tilelang_kernels.topk.filtered import topk_filtered_kernel
from sparse_attn.tilelang_kernels.topk.launch import Target, select, select_from_lists, select_unsettled
from sparse_attn.tilelang_kernels.topk.launch import variants as topk_variants
from sparse_attn.tilelang_kernels.topk.threshold import estimate_thresholds, sample_keys

# From here on, filtering scores as they are made repays its sample and its extra launches.
FILTER_COLUMNS, FILTER_QUERIES = 96 << 10, 256
FILTER_MOST_K = 3072  # for more, the scores that pass could outgrow shared memory


def variants(heads: int, width: int, hopper: bool) -> Iterator[Variant]:
    """Yield what ``select_tokens`` can launch without ``blocks``. With them it adds ``candidates_kernel``."""
    yield from score_variants(heads, width, hopper)
    yield from topk_variants(hopper)
    if hopper:
        yield shared_variant(heads, width, filtering=True)
        yield topk_filtered_kernel()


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
    selected: Tensor,
) -> None:
    indexer = Indexer.of(q, keys, key_scale, weights, hopper)
    columns = Columns.all(starts, ends, page_table, q)
    pages, page_size = indexer.key_scale.shape
    length = page_size * (pages if page_table is None else page_table.shape[-1])
    width = length if blocks is None else blocks.shape[1] * block_size
    if not (width and length and pages):
        selected.fill_(-1)
        return
    if blocks is not None:
        columns = candidates(columns, length, blocks, block_size)
    many = width >= FILTER_COLUMNS and len(q) // columns.sequences >= FILTER_QUERIES
    filtering = many and k <= FILTER_MOST_K and indexer.shares_tiles(columns)
    if filtering:
        sample, sampled = sample_keys(indexer, columns, length)

    stride = math.ceil(width / 32) * 32  # rows start on a cache line
    most = _rows_that_fit(stride, block_queries(q.shape[1]) * sm_count(q.device))
    scratch = weights.new_empty(min(len(q), most), stride)
    for rows, sequences in row_chunks(len(q), columns.sequences, most):
        own, part = indexer.part(rows), columns.part(rows, sequences)
        scores = scratch[: len(own.q), :width]
        target, reported = Target(selected[rows], pages, page_size), part
        if not slots or page_table is None:
            target, reported = Target(selected[rows], 1, length), part._replace(table=part.table[:0])
        if filtering:
            thresholds = estimate_thresholds(sample.part(rows), sampled.part(rows, sequences), k)
            counts = score_into_lists(own, part, thresholds, scores)
            reported = select_from_lists(scores, counts, reported, target)
            score(own, part._replace(ends=reported.ends), scores, fill=False)
            select_unsettled(scores, reported, target)
        else:
            score(own, part, scores, fill=False)
            select(scores, reported, target, hopper)


def _rows_that_fit(columns: int, wave: int) -> int:
    """How many rows of scores to hold at once: whole waves of thread blocks, where one fits."""
    rows = max(1, launch.SCRATCH_BYTES // (4 * columns))
    return rows // wave * wave or rows

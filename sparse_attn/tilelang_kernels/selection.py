"""The selection ops: index scores, top-k, and the two together over bounded scratch memory."""

import math

from torch import Tensor

from sparse_attn.tilelang_kernels import _launch
from sparse_attn.tilelang_kernels._columns import Columns
from sparse_attn.tilelang_kernels._launch import processor_count, row_chunks
from sparse_attn.tilelang_kernels._picking import Target, pick, pick_from_lists, pick_unsettled
from sparse_attn.tilelang_kernels._pivots import estimate_pivots, sample_keys
from sparse_attn.tilelang_kernels._scoring import Indexer, block_queries, score, score_into_lists
from sparse_attn.tilelang_kernels.candidates import candidates

# From here on, filtering scores as they are made repays its sample and its extra launches.
FILTER_COLUMNS, FILTER_QUERIES = 96 << 10, 256
FILTER_MOST_PICKS = 3072  # for more, the scores that pass could outgrow shared memory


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


def topk(
    scores: Tensor, k: int, starts: Tensor | None, ends: Tensor | None, hopper: bool, picks: Tensor
) -> None:
    mapped_topk(scores, k, starts, ends, None, None, hopper, picks)


def mapped_topk(
    scores: Tensor,
    k: int,
    starts: Tensor | None,
    ends: Tensor | None,
    shifts: Tensor | None,
    table: Tensor | None,
    hopper: bool,
    picks: Tensor,
) -> None:
    if not scores.numel() or (table is not None and not table.numel()):
        picks.fill_(-1)
        return
    scores = scores if scores.stride(1) == 1 and scores.stride(0) < 2**31 else scores.contiguous()
    columns = Columns.all(starts, ends, table, scores)
    if shifts is not None:  # the whole row is one block of candidates, whose origin is the shift
        columns = columns._replace(
            origins=shifts.contiguous().view(-1, 1), block_bits=scores.shape[1].bit_length()
        )
    target = Target(picks, 1, scores.shape[1]) if table is None else Target(picks, 2**31 - 1, 1)
    pick(scores, columns, target, hopper)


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
    indexer = Indexer.of(q, keys, key_scale, weights, hopper)
    columns = Columns.all(starts, ends, page_table, q)
    pages, page_size = indexer.key_scale.shape
    length = page_size * (pages if page_table is None else page_table.shape[-1])
    width = length if blocks is None else blocks.shape[1] * block_size
    if not (width and length and pages):
        picks.fill_(-1)
        return
    if blocks is not None:
        columns = candidates(columns, length, blocks, block_size)
    many = width >= FILTER_COLUMNS and len(q) // columns.sequences >= FILTER_QUERIES
    filtering = many and k <= FILTER_MOST_PICKS and indexer.shares_tiles(columns)
    if filtering:
        sample, sampled = sample_keys(indexer, columns, length)

    stride = math.ceil(width / 32) * 32  # rows start on a cache line
    most = _rows_that_fit(stride, block_queries(q.shape[1]) * processor_count(q.device))
    scratch = weights.new_empty(min(len(q), most), stride)
    for rows, sequences in row_chunks(len(q), columns.sequences, most):
        own, part = indexer.part(rows), columns.part(rows, sequences)
        scores = scratch[: len(own.q), :width]
        target, reported = Target(picks[rows], pages, page_size), part
        if not slots or page_table is None:
            target, reported = Target(picks[rows], 1, length), part._replace(table=part.table[:0])
        if filtering:
            pivots = estimate_pivots(sample.part(rows), sampled.part(rows, sequences), k)
            reported = pick_from_lists(scores, score_into_lists(own, part, pivots, scores), reported, target)
            score(own, part._replace(ends=reported.ends), scores, fill=False)
            pick_unsettled(scores, reported, target)
        else:
            score(own, part, scores, fill=False)
            pick(scores, reported, target, hopper)


def _rows_that_fit(columns: int, wave: int) -> int:
    """How many rows of scores to hold at once: whole waves of thread blocks, where one fits."""
    rows = max(1, _launch.SCRATCH_BYTES // (4 * columns))
    return rows // wave * wave or rows

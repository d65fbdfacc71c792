"""What both index-score kernels share: their arguments, and how a thread block finds its columns.

A thread block takes a few consecutive queries of one sequence, and one split of the tiles that
their windows touch. So the work follows the windows, not the width of the result.
"""

from typing import NamedTuple

import tilelang.language as T

from sparse_attn.tilelang_kernels._ptx import once
from sparse_attn.tilelang_kernels._windows import window

TILE = 64  # keys


class Signature(NamedTuple):
    """The tensor arguments of an index-score kernel."""

    q: T.Buffer
    keys: T.Buffer
    key_scale: T.Buffer
    weights: T.Buffer
    starts: T.Buffer
    ends: T.Buffer
    table: T.Buffer
    scores: T.Buffer


class Share(NamedTuple):
    """A thread block's queries and tiles."""

    sequence: T.PrimExpr
    first_query: T.PrimExpr
    queries: T.PrimExpr
    first_tile: T.PrimExpr
    tiles: T.PrimExpr
    covered_start: T.PrimExpr  # the columns that all splits of these queries write between them
    covered_end: T.PrimExpr


def signature(width: int) -> Signature:
    tokens, heads, columns, pages, page_size = T.dynamic("tokens, heads, columns, pages, page_size")
    key_stride, scale_stride, score_stride = T.dynamic("key_stride, scale_stride, score_stride")
    start_count, end_count, sequences, table_width = T.dynamic(
        "start_count, end_count, sequences, table_width"
    )
    return Signature(
        q=T.Tensor((tokens, heads, width), T.float8_e4m3fn),
        keys=T.StridedTensor((pages, page_size, width), (key_stride, width, 1), T.float8_e4m3fn),
        key_scale=T.StridedTensor((pages, page_size), (scale_stride, 1), T.float32),
        weights=T.Tensor((tokens, heads), T.float32),
        starts=T.Tensor((start_count,), T.int32),
        ends=T.Tensor((end_count,), T.int32),
        table=T.Tensor((sequences, table_width), T.int32),
        scores=T.StridedTensor((tokens, columns), (score_stride, 1), T.float32),
    )


def locate(
    args: Signature,
    block: T.PrimExpr,
    split: T.PrimExpr,
    splits: T.PrimExpr,
    group: T.PrimExpr,
    block_queries: int,
) -> Share:
    """``group`` queries make a sequence, and a block has 32 at most. Whole warps must call this."""
    blocks = T.ceildiv(group, block_queries)
    sequence = once(T.truncdiv(block, blocks))
    within = once((block - sequence * blocks) * block_queries)
    first_query, queries = once(sequence * group + within), once(T.min(group - within, block_queries))
    columns = args.scores.shape[1]
    query = first_query + T.min(T.get_thread_binding() % 32, queries - 1)
    start, end = window(args.starts, args.ends, query, columns)
    last_tile = once(T.warp_reduce_max(T.Select(start < end, T.ceildiv(end, TILE), 0)))
    first_tile = once(T.warp_reduce_min(T.Select(start < end, start // TILE, last_tile)))
    each = once(T.truncdiv(last_tile - first_tile + splits - 1, splits))
    own_first = once(first_tile + split * each)
    tiles = once(T.clamp(last_tile - own_first, 0, each))
    return Share(
        sequence, first_query, queries, own_first, tiles, first_tile * TILE, T.min(last_tile * TILE, columns)
    )


@T.macro
def fill_uncovered(scores: T.Buffer, share: Share, worker: T.PrimExpr, workers: T.PrimExpr) -> None:
    """Write -inf to the columns that no split scores."""
    skipped = once(share.covered_end - share.covered_start)
    at = T.alloc_var(T.int32, init=worker)
    while at < scores.shape[1] - skipped:
        column = once(T.Select(at < share.covered_start, at, at + skipped))
        for query in T.serial(share.queries):
            scores[share.first_query + query, column] = -T.infinity(T.float32)
        at += workers

"""The index-score kernel's arguments, and how a thread block finds its columns.

A thread block takes a few consecutive queries of one sequence, and one split of the tiles that
their windows touch. So the work follows the windows, not the width of the result.

With ``origins``, a query scores only its candidate blocks, laid end to end: ``origins[t, i]`` is the first
column of its i-th. Windows are then positions among the candidates.
"""

from typing import NamedTuple

import tilelang.language as T

from sparse_attn.tilelang_kernels.primitives import paging
from sparse_attn.tilelang_kernels.primitives.ptx import once
from sparse_attn.tilelang_kernels.primitives.windows import Windows, bounds, query_tile, split_of

TILE = 64  # keys


class Signature(NamedTuple):
    """The tensor arguments of an index-score kernel."""

    q: T.Buffer
    keys: T.Buffer
    key_scale: T.Buffer
    weights: T.Buffer
    starts: T.Buffer
    ends: T.Buffer
    origins: T.Buffer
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


def candidate_origins() -> T.Buffer:
    """The annotation of ``origins``, which is empty when all columns are candidates."""
    return T.Tensor(T.dynamic("origin_rows, origin_count"), T.int32)


def candidate_column(
    origins: T.Buffer, query: T.PrimExpr, position: T.PrimExpr, block_bits: T.PrimExpr
) -> T.PrimExpr:
    block = once(position >> block_bits)
    return once(
        T.if_then_else(
            origins.shape[0] > 0, origins[query, block] + position - (block << block_bits), position
        )
    )


def list_counts() -> T.Buffer:
    """The annotation of ``counts``: the scores offered to each of a query's lists, ``TILE`` a split."""
    return T.Tensor(T.dynamic("count_rows, lists"), T.int32)


def list_length(scores: T.Buffer, counts: T.Buffer) -> T.PrimExpr:
    """How many (score, column) pairs fit each list. Between them the lists fill a row of ``scores``."""
    return once(T.truncdiv(scores.shape[1], 2 * counts.shape[1]))


def signature(width: int) -> Signature:
    tokens, heads, columns, pages, page_size = T.dynamic("tokens, heads, columns, pages, page_size")
    key_stride, scale_stride, score_stride = T.dynamic("key_stride, scale_stride, score_stride")
    starts, ends = bounds()
    return Signature(
        q=T.Tensor((tokens, heads, width), T.float8_e4m3fn),
        keys=T.StridedTensor((pages, page_size, width), (key_stride, width, 1), T.float8_e4m3fn),
        key_scale=T.StridedTensor((pages, page_size), (scale_stride, 1), T.float32),
        weights=T.Tensor((tokens, heads), T.float32),
        starts=starts,
        ends=ends,
        origins=candidate_origins(),
        table=paging.page_table(),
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
    sequence, first_query, queries = query_tile(block, group, block_queries)
    columns = args.scores.shape[1]
    query = first_query + T.min(T.get_thread_binding() % 32, queries - 1)
    start, end = Windows(args.starts, args.ends, columns).of(query)
    last_tile = once(T.warp_reduce_max(T.Select(start < end, T.ceildiv(end, TILE), 0)))
    first_tile = once(T.warp_reduce_min(T.Select(start < end, start // TILE, last_tile)))
    skipped, tiles = split_of(last_tile - first_tile, split, splits)
    covered = first_tile * TILE, T.min(last_tile * TILE, columns)
    return Share(sequence, first_query, queries, once(first_tile + skipped), tiles, *covered)


def find_key(
    args: Signature, share: Share, tile: T.PrimExpr, row: T.PrimExpr, block_bits: T.PrimExpr
) -> paging.Place:
    """Return where the key in ``row`` of one of the share's tiles is stored."""
    pages, page_size = args.key_scale.shape
    position = once((share.first_tile + tile) * TILE + row)
    column = candidate_column(
        args.origins, share.first_query, T.min(position, args.scores.shape[1] - 1), block_bits
    )
    stored = T.Select(args.table.shape[0] > 0, args.table.shape[1], pages) * page_size
    wanted = T.And(position < args.scores.shape[1], T.cast(column, T.uint32) < T.cast(stored, T.uint32))
    return paging.find(args.table, share.sequence, column, once(wanted), pages, page_size)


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

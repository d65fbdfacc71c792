"""What both block-score kernels share: their arguments, their rows' bookkeeping and the closing fill."""

from typing import NamedTuple

import tilelang.language as T

from sparse_attn.layout import SECTOR
from sparse_attn.tilelang_kernels.primitives import paging
from sparse_attn.tilelang_kernels.primitives.ptx import once
from sparse_attn.tilelang_kernels.primitives.query_rows import Rows, locate
from sparse_attn.tilelang_kernels.primitives.windows import Windows, bounds


class Signature(NamedTuple):
    """The tensor arguments of a block-score kernel."""

    q: T.Buffer
    codes: T.Buffer
    starts: T.Buffer
    ends: T.Buffer
    table: T.Buffer
    scores: T.Buffer  # [tokens * heads, blocks], padded to whole sectors


def signature(width: int) -> Signature:
    tokens, heads, rows, sectors = T.dynamic("tokens, heads, rows, sectors")
    q = T.Tensor((tokens, heads, width), T.float8_e4m3fn)
    codes = paging.cache_with_heads("code", width, T.float8_e4m3fn, T.dynamic("pages, page_size, groups"))
    return Signature(q, codes, *bounds(), paging.page_table(), T.Tensor((rows, sectors * SECTOR), T.float16))


def locate_rows(args: Signature, block: T.PrimExpr, per_sequence: T.PrimExpr, rows: int) -> Rows:
    """Neighbouring thread blocks take neighbouring groups, whose codes share cache lines."""
    groups = args.codes.shape[2]
    tile = once(T.truncdiv(block, groups))
    return locate(
        tile, once(block - tile * groups), once(T.truncdiv(args.q.shape[1], groups)), per_sequence, rows
    )


def scored_blocks(start: T.PrimExpr, end: T.PrimExpr, block_size: int) -> T.PrimExpr:
    """How many blocks lie before that of a window's last column."""
    return once(T.max(end - start - 1, 0) // block_size)


def row_facts(
    args: Signature, windows: Windows, rows: Rows, row: T.PrimExpr, block_size: int
) -> tuple[T.PrimExpr, T.PrimExpr, T.PrimExpr]:
    """Return a row's query, its row in ``scores`` (-1 if it is spare), and how many blocks it scores."""
    query, head, real = rows.at(row)
    query = once(rows.first_query + query)
    return (
        query,
        once(T.Select(real, query * args.q.shape[1] + head, -1)),
        scored_blocks(*windows.of(query), block_size),
    )


def find_code(
    args: Signature, rows: Rows, start: T.PrimExpr, position: T.PrimExpr, count: T.PrimExpr
) -> paging.Place:
    """Return where the code at ``position`` of the ``count`` from ``start`` on is stored."""
    return paging.find(
        args.table, rows.sequence, start + position, once(position < count), *args.codes.shape[:2]
    )


@T.macro
def fill_row(
    scores: T.Buffer, row: T.PrimExpr, scored: T.PrimExpr, worker: T.PrimExpr, workers: T.PrimExpr
) -> None:
    at = T.alloc_var(T.int32, init=scored + worker)
    while row >= 0 and at < scores.shape[1]:
        scores[row, at] = -T.infinity(T.float16)
        at += workers

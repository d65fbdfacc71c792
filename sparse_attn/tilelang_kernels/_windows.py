"""Windows and page tables as kernels read them. An absent argument arrives as an empty tensor."""

import tilelang.language as T

from sparse_attn.tilelang_kernels._ptx import once


def window(
    starts: T.Buffer, ends: T.Buffer, row: T.PrimExpr, width: T.PrimExpr
) -> tuple[T.PrimExpr, T.PrimExpr]:
    """Return the window of ``row``, with ``0 <= start <= end <= width``."""
    start = once(T.if_then_else(starts.shape[0] > 0, starts[row], 0))
    end = once(T.if_then_else(ends.shape[0] > 0, ends[row], width))
    start = once(T.clamp(start, 0, width))
    return start, once(T.clamp(end, start, width))


def page_of(
    table: T.Buffer, sequence: T.PrimExpr, column: T.PrimExpr, pages: T.PrimExpr, page_size: T.PrimExpr
) -> tuple[T.PrimExpr, T.PrimExpr, T.PrimExpr]:
    """Return a column's page (0 if there is no such page), its offset there, and whether the page exists."""
    entry = once(T.truncdiv(column, page_size))
    page = once(T.if_then_else(table.shape[0] > 0, table[sequence, entry], entry))
    exists = once(T.cast(page, T.uint32) < T.cast(pages, T.uint32))
    return once(T.Select(exists, page, 0)), once(column - entry * page_size), exists

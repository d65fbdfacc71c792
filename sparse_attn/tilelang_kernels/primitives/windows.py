"""Windows as kernels read them. An absent ``starts`` or ``ends`` arrives as an empty tensor."""

from typing import NamedTuple

import tilelang.language as T

from sparse_attn.tilelang_kernels.primitives.ptx import once


class Windows(NamedTuple):
    starts: T.Buffer
    ends: T.Buffer
    columns: T.PrimExpr

    def of(self, query: T.PrimExpr) -> tuple[T.PrimExpr, T.PrimExpr]:
        """Return the window of ``query``, with ``0 <= start <= end <= columns``."""
        start = once(T.if_then_else(self.starts.shape[0] > 0, self.starts[query], 0))
        end = once(T.if_then_else(self.ends.shape[0] > 0, self.ends[query], self.columns))
        start = once(T.clamp(start, 0, self.columns))
        return start, once(T.clamp(end, start, self.columns))


def bounds() -> tuple[T.Buffer, T.Buffer]:
    """The annotations of ``starts`` and ``ends``."""
    start_count, end_count = T.dynamic("start_count, end_count")
    return T.Tensor((start_count,), T.int32), T.Tensor((end_count,), T.int32)


def query_tile(
    tile: T.PrimExpr, group: T.PrimExpr, size: T.PrimExpr
) -> tuple[T.PrimExpr, T.PrimExpr, T.PrimExpr]:
    """Return the sequence, first query and count of a tile, of ``size`` out of each ``group`` queries."""
    tiles = once(T.truncdiv(group + size - 1, size))
    sequence = once(T.truncdiv(tile, tiles))
    within = once((tile - sequence * tiles) * size)
    return sequence, once(sequence * group + within), once(T.min(group - within, size))


def split_of(count: T.PrimExpr, split: T.PrimExpr, splits: T.PrimExpr) -> tuple[T.PrimExpr, T.PrimExpr]:
    """Return the first of ``count`` steps that ``split`` takes, and how many (maybe 0)."""
    each = once(T.truncdiv(count + splits - 1, splits))
    return once(split * each), once(T.clamp(count - split * each, 0, each))


@T.macro
def find_run(
    windows: Windows, first: T.PrimExpr, last: T.PrimExpr, stop: T.Ref, start: T.Ref, end: T.Ref
) -> None:
    """Find the queries ``[first, stop)``, before ``last``, that share a ``start``, and their last ``end``.

    Such queries have the same blocks. Whole warps must call this.
    """
    start, end = windows.of(first)
    stop = last
    at = T.alloc_var(T.int32, init=first)
    while at < stop:
        query = once(T.min(at + T.get_thread_binding() % 32, last - 1))
        own_start, own_end = windows.of(query)
        stop = T.warp_reduce_min(T.Select(own_start == start, last, query))
        end = T.max(end, T.warp_reduce_max(T.Select(query < stop, own_end, 0)))
        at += 32

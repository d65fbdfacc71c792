"""Reading a row's window of scores. A warp takes 1024 neighbours: lane ``l`` those at ``32 * j + l``."""

from typing import NamedTuple

import tilelang.language as T

from sparse_attn.tilelang_kernels.primitives.ptx import once
from sparse_attn.tilelang_kernels.topk.common import not_a_number

HELD = 32  # scores in a thread


class Row(NamedTuple):
    """Positions count from the window's ``start``."""

    scores: T.Buffer
    index: T.PrimExpr
    start: T.PrimExpr
    length: T.PrimExpr

    def at(self, position: T.PrimExpr) -> T.PrimExpr:
        return self.scores[self.index, self.start + position]


@T.macro
def load(row: Row, first: T.PrimExpr, values: T.Buffer) -> None:
    """Read the warp's scores from position ``first`` on. Those past the end rank no higher than any other."""
    own = once(first + T.get_thread_binding() % 32)
    left, source = once(row.length - own), once(row.start + own)
    for j in T.unroll(HELD):
        values[j] = T.if_then_else(j * 32 < left, row.scores[row.index, source + j * 32], not_a_number())


@T.macro
def find_reaching(held: T.Buffer, bar: T.PrimExpr, left: T.PrimExpr, word: T.Ref) -> None:
    """Give lane ``j`` a bit for each of the warp's scores from ``32 * j`` on: whether it reaches ``bar``.

    Only the first ``left`` of the warp's scores count.
    """
    word = T.uint32(0)
    for j in T.unroll(HELD):
        word = word | T.Select(held[j] >= bar, T.uint32(1) << T.cast(j, T.uint32), T.uint32(0))
    inside = once(T.clamp(left - T.get_thread_binding() % 32 * 32, 0, 32))
    window = once(T.cast((T.uint64(1) << T.cast(inside, T.uint64)) - 1, T.uint32))
    word = T.call_extern(T.uint32, "transpose_bits", word) & window

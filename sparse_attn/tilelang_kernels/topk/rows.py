"""Reading a row's window of scores. A warp takes 1024 neighbours: lane ``l`` those at ``32 * j + l``."""

from typing import NamedTuple

import tilelang.language as T

from sparse_attn.tilelang_kernels.gate.forced_blocks import as_logit, with_forced
from sparse_attn.tilelang_kernels.primitives.ptx import once
from sparse_attn.tilelang_kernels.topk.common import not_a_number

HELD = 32  # scores in a thread
BELOW_FORCED = 2.0**-16  # brings any float16 under 1


class Row(NamedTuple):
    """Positions count from the window's ``start``. Block scores are ranked as ``rank_blocks`` would."""

    scores: T.Buffer
    index: T.PrimExpr
    start: T.PrimExpr
    length: T.PrimExpr
    own_block: T.PrimExpr | None = None  # the query's, in a row of block scores
    block_bits: T.PrimExpr | None = None

    def at(self, position: T.PrimExpr) -> T.PrimExpr:
        score = self.scores[self.index, self.start + position]
        if self.own_block is None:
            return score
        return with_forced(position, self.own_block, self.block_bits, as_logit(score) * BELOW_FORCED)


@T.macro
def load(row: Row, first: T.PrimExpr, values: T.Buffer) -> None:
    """Read the warp's scores from position ``first`` on. Those past the end rank no higher than any other."""
    own = once(first + T.get_thread_binding() % 32)
    left, source = once(row.length - own), once(row.start + own)
    for j in T.unroll(HELD):
        values[j] = T.if_then_else(j * 32 < left, row.scores[row.index, source + j * 32], not_a_number())
    if row.own_block is not None:
        # Forced blocks are among the first four and the last eight, so only a lane's first and last can be.
        last = once(left - 1 >> 5)
        forced = once(with_forced(own + last * 32, row.own_block, row.block_bits, T.float32(-1)))
        for j in T.unroll(HELD):
            values[j] = T.max(as_logit(values[j]) * BELOW_FORCED, T.Select(j == last, forced, T.float32(-1)))
        values[0] = T.Select(left > 0, with_forced(own, row.own_block, row.block_bits, values[0]), values[0])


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

"""Attention sinks, which whatever writes a query's final result applies.

A head's sink is one more logit in its softmax, and has the value 0.
"""

from typing import NamedTuple

import tilelang.language as T
from tvm import tirx

from sparse_attn.tilelang_kernels.primitives.lse_merge import Merged
from sparse_attn.tilelang_kernels.primitives.online_softmax import LOG2_E, Softmax
from sparse_attn.tilelang_kernels.primitives.ptx import exp2, once, prefetch_line, when


def annotation() -> T.Buffer:
    return T.Tensor((T.dynamic("sink_count"),), T.float32)


class Sinks(NamedTuple):
    logits: tirx.Buffer | None  # one for each head. Empty, or None, if there are none
    mark_empty: T.PrimExpr  # 1 for FlashMLA's LSE, which leaves the sink out, and is +inf without keys

    @property
    def present(self) -> T.PrimExpr:
        return False if self.logits is None else self.logits.shape[0] > 0

    def of(self, head: T.PrimExpr) -> T.PrimExpr:
        """Heads past the last, which pad a tile, repeat it."""
        assert self.logits is not None
        return once(self.logits[T.min(head, self.logits.shape[0] - 1)])

    def lead(self, head: T.PrimExpr, lse: T.PrimExpr) -> T.PrimExpr:
        """The base-2 log of the sink's weight over that of the keys, whose LSE is ``lse``."""
        sink = self.of(head)
        return once(T.Select(sink == -T.infinity(T.float32), sink, (sink - lse) * LOG2_E))

    def share_of_keys(self, head: T.PrimExpr, lse: T.PrimExpr) -> T.PrimExpr:
        return once(1 / (1 + exp2(self.lead(head, lse))))


@T.macro
def prefetch(sinks: Sinks, head: T.PrimExpr) -> None:
    if sinks.logits is not None and head < sinks.logits.shape[0]:
        prefetch_line(sinks.logits[head])


@T.macro
def final_lse(sinks: Sinks, head: T.PrimExpr, of_keys: T.PrimExpr) -> T.PrimExpr:
    """Return the LSE to write."""
    lse = T.alloc_var(T.float32, init=of_keys)
    if sinks.mark_empty != 0:
        lse = T.Select(lse == -T.infinity(T.float32), T.infinity(T.float32), lse)
    elif sinks.present:
        lead = sinks.lead(head, lse)
        lse = T.Select(lead > 0, sinks.of(head), lse) + T.log(1 + exp2(-T.abs(lead)))
    return lse


@T.macro
def apply_to_rows(sinks: Sinks, state: Softmax, head: T.PrimExpr) -> None:
    """After ``online_softmax.finish``, for its rows ``head`` and ``head + 8``."""
    for r in T.unroll(2):
        if sinks.present:
            state.rescale[r] *= sinks.share_of_keys(head + 8 * r, state.row_max[r])
        state.row_max[r] = final_lse(sinks, head + 8 * r, state.row_max[r])


@T.macro
def apply_to_merged(sinks: Sinks, merged: Merged, head: T.PrimExpr) -> None:
    """After ``lse_merge.finish``, for its values."""
    if sinks.logits is not None:
        with when(sinks.present):
            share = sinks.share_of_keys(head, merged.lse)
            for i in T.unroll(merged.values.shape[0]):
                merged.values[i] *= share

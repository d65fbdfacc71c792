"""Merging a few channels of partial attention results in a thread's registers."""

from typing import NamedTuple

import tilelang.language as T

from sparse_attn.tilelang_kernels.primitives.online_softmax import LOG2_E, LOWEST
from sparse_attn.tilelang_kernels.primitives.ptx import exp2, once


class Merged(NamedTuple):
    values: T.Buffer
    sums: T.Buffer  # the highest LSE so far, and the total of the weights against it

    @property
    def lse(self) -> T.PrimExpr:
        return self.sums[0] + T.log(self.sums[1])


def begin(channels: int) -> Merged:
    merged = Merged(T.alloc_local((channels,), T.float32), T.alloc_local((2,), T.float32))
    _clear(merged)
    return merged


@T.macro
def _clear(merged: Merged) -> None:
    T.clear(merged.values)
    merged.sums[0], merged.sums[1] = LOWEST, 0.0


@T.macro
def add(merged: Merged, lses: T.Buffer, values: T.Buffer) -> None:
    """Add the parts ``values`` [parts, channels]. An empty one, whose LSE is -inf, may hold anything."""
    before = once(merged.sums[0])
    for p in T.unroll(lses.shape[0]):
        merged.sums[0] = T.max(merged.sums[0], lses[p])
    rescale = once(exp2((before - merged.sums[0]) * LOG2_E))
    merged.sums[1] *= rescale
    for i in T.unroll(values.shape[1]):
        merged.values[i] *= rescale
    for p in T.unroll(lses.shape[0]):
        weight = once(exp2((lses[p] - merged.sums[0]) * LOG2_E))
        merged.sums[1] += weight
        for i in T.unroll(values.shape[1]):
            merged.values[i] += weight * T.Select(
                lses[p] == -T.infinity(T.float32), T.float32(0), values[p, i]
            )


@T.macro
def finish(merged: Merged) -> None:
    factor = once(1 / T.max(merged.sums[1], 1.0))  # the total is 0, or 1 at least
    for i in T.unroll(merged.values.shape[0]):
        merged.values[i] *= factor

"""Online softmax in base 2, on a thread's two rows of GEMM accumulators (``mma`` gives their layout).

A row's reference ``row_max`` moves only when a logit passes it by ``HEADROOM``. After the first tile it
seldom does, so most tiles need no shuffle and no rescaling of the output. The result is the same: any
reference will do that keeps the weights in range.
"""

import math
from typing import NamedTuple

import tilelang.language as T
import torch
from tvm import tirx

from sparse_attn.tilelang_kernels.primitives.ptx import exp2, once

LOG2_E = math.log2(math.e)
LOWEST = torch.finfo(torch.float32).min  # a finite first maximum: an empty row then sums to 0, not NaN
HEADROOM = 8


class Softmax(NamedTuple):
    """Three float32 registers for each of the two rows."""

    row_max: T.Buffer
    total: T.Buffer  # of this thread's columns only, until ``finish``
    rescale: T.Buffer  # what the output so far must be multiplied by


def allocate() -> Softmax:
    return Softmax(*(T.alloc_local((2,), T.float32) for _ in Softmax._fields))


@T.macro
def begin(state: Softmax) -> None:
    for r in T.unroll(2):
        state.row_max[r] = LOWEST
        state.total[r] = 0.0


@T.macro
def apply_cap(logits: T.Buffer, scale: T.PrimExpr, cap: T.PrimExpr, capped: bool) -> None:
    """The tanh of a soft cap. Mask the logits afterwards, since it turns -inf into -1."""
    if capped:
        for i in T.unroll(logits.shape[0]):
            logits[i] = T.tanh(logits[i] * (scale / cap))


def remaining_scale(scale: T.PrimExpr, cap: T.PrimExpr, capped: bool) -> T.PrimExpr:
    """What ``step`` must multiply the logits by, after ``apply_cap``."""
    return (cap if capped else scale) * LOG2_E


@T.macro
def keep_columns(
    logits: T.Buffer, word: int, bits: T.PrimExpr, lane: T.PrimExpr, row: int | None = None
) -> None:
    """Of the 32 columns from ``32 * word``, hide those whose bit is clear: in one ``row``, or in both."""
    own = once(bits >> T.cast(lane % 4 * 2, T.uint32))
    for i in T.unroll(16):
        kept = own & T.uint32(1) << T.cast(i // 4 * 8 + i % 2, T.uint32) != 0
        if row is None or i // 2 % 2 == row:
            logits[word * 16 + i] = T.Select(kept, logits[word * 16 + i], -T.infinity(T.float32))


@T.macro
def step(state: Softmax, logits: T.Buffer, scale: T.PrimExpr, highest: tirx.Buffer | None = None) -> None:
    """Turn ``logits`` into the weights ``2 ** (scale * logits - row_max)``. ``scale`` must be positive.

    ``highest`` tracks the true maximum of this thread's scaled logits in each row, unlike ``row_max``.
    """
    partial = T.alloc_local((4,), T.float32)  # two chains a row, for the pipelines' sake
    for i in T.unroll(logits.shape[0]):
        partial[i % 4] = T.Select(i < 4, logits[i], T.max(partial[i % 4], logits[i]))
    for r in T.unroll(2):
        partial[r] = T.max(partial[2 * r], partial[2 * r + 1]) * scale
        state.rescale[r] = 1.0
        if highest is not None:
            highest[r] = T.max(highest[r], partial[r])
    if once(T.any_sync(T.max(partial[0] - state.row_max[0], partial[1] - state.row_max[1]) > HEADROOM) != 0):
        for r in T.unroll(2):
            for bit in T.unroll(2):
                partial[r] = T.max(partial[r], T.shfl_xor(partial[r], 1 << bit))
            row_max = once(T.Select(partial[r] - state.row_max[r] > HEADROOM, partial[r], state.row_max[r]))
            state.rescale[r] = exp2(state.row_max[r] - row_max)
            state.total[r] *= state.rescale[r]
            state.row_max[r] = row_max
    for i in T.unroll(logits.shape[0]):
        logits[i] = exp2(logits[i] * scale - state.row_max[i // 2 % 2])
        partial[i % 4] = T.Select(i < 4, logits[i], partial[i % 4] + logits[i])
    for r in T.unroll(2):
        state.total[r] += partial[2 * r] + partial[2 * r + 1]


def begin_highest() -> T.Buffer:
    highest = T.alloc_local((2,), T.float32)
    _lower(highest)
    return highest


@T.macro
def _lower(highest: T.Buffer) -> None:
    for r in T.unroll(2):
        highest[r] = -T.infinity(T.float32)


@T.macro
def write_highest(highest: T.Buffer, max_logits: T.Buffer, token: T.PrimExpr, head: T.PrimExpr) -> None:
    """Write the maxima of the rows ``head`` and ``head + 8``, as natural logits. Whole warps call this."""
    for r in T.unroll(2):
        for bit in T.unroll(2):
            highest[r] = T.max(highest[r], once(T.shfl_xor(highest[r], 1 << bit)))
        if T.get_thread_binding() % 4 == 0 and head + 8 * r < max_logits.shape[1]:
            max_logits[token, head + 8 * r] = highest[r] * (1 / LOG2_E)


def any_rescaled(first: T.PrimExpr, second: T.PrimExpr) -> T.PrimExpr:
    """Whether any lane's factors differ from 1."""
    return once(T.any_sync(T.min(first, second) < 1) != 0)


@T.macro
def rescale_rows(state: Softmax, result: T.Buffer) -> None:
    for i in T.unroll(result.shape[0]):
        result[i] *= state.rescale[i // 2 % 2]


@T.macro
def finish(state: Softmax) -> None:
    """Leave the natural-log LSE in ``row_max``, and in ``rescale`` what normalises the output."""
    for r in T.unroll(2):
        for bit in T.unroll(2):
            state.total[r] += T.shfl_xor(state.total[r], 1 << bit)
        state.rescale[r] = T.Select(state.total[r] == 0, T.float32(0), 1 / state.total[r])
        state.row_max[r] = (state.row_max[r] + T.log2(state.total[r])) * (1 / LOG2_E)

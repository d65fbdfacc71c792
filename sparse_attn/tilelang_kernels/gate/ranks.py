"""From each head's block scores to what its group wants: softmax, mean, and the forced blocks.

A thread block takes one (query, group). Its warps first find the heads' softmax denominators, then its
threads share out the blocks. Rows are padded to a multiple of 16 entries, for vector loads.
"""

from typing import NamedTuple

import tilelang.language as T
import torch

from sparse_attn.layout import FORCED_SPAN, SECTOR
from sparse_attn.tilelang_kernels.primitives.online_softmax import LOG2_E
from sparse_attn.tilelang_kernels.primitives.ptx import exp2, once, when
from sparse_attn.tilelang_kernels.primitives.windows import Windows

LIMIT = torch.finfo(torch.float16).max
BELOW_FORCED = 2.0**-16  # brings any float16 under 1
MAX_HEADS = 1024
VECTOR = 8  # neighbouring blocks that a thread takes at once
IN_FLIGHT = 4  # vectors that it loads together


class Row(NamedTuple):
    """One group's scores for one query."""

    scores: T.Buffer
    index: T.PrimExpr
    block_bits: T.PrimExpr
    own: T.PrimExpr  # the query's block
    scored: T.PrimExpr  # how many blocks have a score
    terms: T.Buffer  # shared float32 [MAX_HEADS, 2]: a head's maximum in powers of two, and a factor
    parts: T.PrimExpr  # the warps that share a head, and how far apart two heads lie in ``terms``

    @property
    def heads(self) -> T.PrimExpr:
        return self.scores.shape[1]


def annotation(dtype: torch.dtype) -> T.Buffer:
    rows, group_heads, sectors = T.dynamic("rows, group_heads, sectors")
    return T.Tensor((rows, group_heads, sectors * SECTOR), T.dtype(dtype))


def locate(
    scores: T.Buffer,
    index: T.PrimExpr,
    window: tuple[T.PrimExpr, T.PrimExpr],
    block_bits: T.PrimExpr,
    blocks: T.PrimExpr,
    threads: int,
) -> Row:
    own = once(window[1] - window[0] - 1 >> block_bits)
    parts = once(T.max(T.truncdiv(threads // 32, scores.shape[1]), 1))
    terms = T.alloc_shared((MAX_HEADS, 2), T.float32)
    return Row(scores, index, block_bits, own, once(T.clamp(own, 0, blocks)), terms, parts)


def window_of(starts: T.Buffer, ends: T.Buffer, query: T.PrimExpr) -> tuple[T.PrimExpr, T.PrimExpr]:
    return Windows(starts, ends, 2**31 - 1).of(once(query))


def as_logit(score: T.PrimExpr) -> T.PrimExpr:
    """Infinities become the limits of float16, and NaN the lower."""
    return T.min(T.max(T.cast(score, T.float32), -LIMIT), LIMIT)


def with_forced(block: T.PrimExpr, own: T.PrimExpr, block_bits: T.PrimExpr, wanted: T.PrimExpr) -> T.PrimExpr:
    """The rank of ``block`` for a query in block ``own``: ``wanted``, at most 1, unless it is forced."""
    span_bits = T.max(FORCED_SPAN.bit_length() - 1 - block_bits, 0)
    span, own_span = once(block >> span_bits), once(own >> span_bits)
    nearness = T.cast(block - (span << span_bits), T.float32) * 0.125
    wanted = T.Select(span == 0, T.float32(3), T.Select(span == own_span - 1, 2 + nearness, wanted))
    return T.Select(block > own, -T.infinity(T.float32), T.Select(span == own_span, 4 + nearness, wanted))


@T.macro
def _add_up(row: Row, head: T.PrimExpr, part: T.PrimExpr, to: T.PrimExpr) -> None:
    """Leave in ``terms[to]`` the maximum of a warp's ``part`` of a head, and its sum of exponentials."""
    lane, stride = T.get_thread_binding() % 32, row.parts * 32
    loaded, logits = T.alloc_local((IN_FLIGHT, VECTOR), row.scores.dtype), T.alloc_local((VECTOR,), T.float32)
    top, total = T.alloc_var(T.float32, init=-LIMIT * LOG2_E), T.alloc_var(T.float32, init=0.0)
    vector = T.alloc_var(T.int32, init=part * 32 + lane)
    while vector * VECTOR < row.scored:
        for j in T.unroll(IN_FLIGHT):
            at = once(T.min(vector + j * stride, (row.scored - 1) // VECTOR))
            for i in T.vectorized(VECTOR):
                loaded[j, i] = row.scores[row.index, head, at * VECTOR + i]
        for j in T.unroll(IN_FLIGHT):
            left = once(row.scored - (vector + j * stride) * VECTOR)
            with when(left > 0):
                for i in T.unroll(VECTOR):
                    logits[i] = as_logit(loaded[j, i])
                with when(left < VECTOR):
                    for i in T.unroll(VECTOR):
                        logits[i] = T.Select(i < left, logits[i], -T.infinity(T.float32))
                before, highest = once(top), T.alloc_var(T.float32, init=logits[0])
                for i in T.unroll(1, VECTOR):
                    highest = T.max(highest, logits[i])
                top = T.max(top, highest * LOG2_E)
                total *= exp2(before - top)
                for i in T.unroll(VECTOR):
                    total += exp2(logits[i] * LOG2_E - top)
        vector += IN_FLIGHT * stride
    warp_top = once(T.warp_reduce_max(top))
    total = T.warp_reduce_sum(total * exp2(top - warp_top))
    if lane == 0:
        row.terms[to, 0], row.terms[to, 1] = warp_top, total


@T.macro
def prepare(row: Row, threads: int) -> None:
    """Work out every head's softmax terms. The whole thread block must call this."""
    thread, warps = T.get_thread_binding(), threads // 32
    for turn in T.serial(T.ceildiv(row.heads * row.parts - thread // 32, warps)):
        at = once(turn * warps + thread // 32)
        head = once(T.truncdiv(at, row.parts))
        _add_up(row, head, at - head * row.parts, at)
    T.sync_threads()
    for turn in T.serial(T.ceildiv(row.heads - thread, threads)):
        first = once((turn * threads + thread) * row.parts)
        top, total = T.alloc_var(T.float32, init=row.terms[first, 0]), T.alloc_var(T.float32, init=0.0)
        for part in T.unroll(row.parts, unroll_factor=1):
            before = once(top)
            top = T.max(top, row.terms[first + part, 0])
            total = total * exp2(before - top) + row.terms[first + part, 1] * exp2(
                row.terms[first + part, 0] - top
            )
        row.terms[first, 0], row.terms[first, 1] = top, 1 / (total * T.cast(row.heads, T.float32))
    T.sync_threads()


@T.macro
def rank(row: Row, vector: T.PrimExpr, ranks: T.Buffer, by_logit: T.PrimExpr = False) -> None:
    """Fill ``ranks`` for one vector of blocks.

    ``by_logit`` is for a group of one head, whose scores have the order of their softmax, and never
    underflow. It needs no ``prepare``.
    """
    loaded, first = T.alloc_local((VECTOR,), row.scores.dtype), vector * VECTOR
    T.clear(ranks)
    if by_logit:
        if first < row.scored:
            for i in T.vectorized(VECTOR):
                loaded[i] = row.scores[row.index, 0, first + i]
            for i in T.unroll(VECTOR):
                ranks[i] = as_logit(loaded[i]) * BELOW_FORCED
    else:
        for head in T.unroll(T.Select(first < row.scored, row.heads, 0), unroll_factor=IN_FLIGHT):
            for i in T.vectorized(VECTOR):
                loaded[i] = row.scores[row.index, head, first + i]
            top, factor = once(row.terms[head * row.parts, 0]), once(row.terms[head * row.parts, 1])
            for i in T.unroll(VECTOR):
                ranks[i] += exp2(as_logit(loaded[i]) * LOG2_E - top) * factor
    with when(first == 0 or first + 2 * VECTOR > row.own):  # a span has four blocks at most
        for i in T.unroll(VECTOR):
            ranks[i] = with_forced(first + i, row.own, row.block_bits, ranks[i])

"""Scans and reductions across the lanes of a warp, and the warps of a block."""

import operator
from collections.abc import Callable

import tilelang.language as T

from sparse_attn.tilelang_kernels.primitives.ptx import once


def trade(
    first: T.PrimExpr,
    second: T.PrimExpr,
    bit: int,
    combine: Callable[[T.PrimExpr, T.PrimExpr], T.PrimExpr] = operator.add,
) -> T.PrimExpr:
    """Of two lanes ``bit`` apart, the lower gets their ``first`` combined and the higher their ``second``.

    That is two reductions for the price of one shuffle.
    """
    higher = T.get_thread_binding() & bit != 0
    return combine(T.Select(higher, second, first), T.shfl_xor(T.Select(higher, first, second), bit))


def count_bits(bits: T.PrimExpr) -> T.PrimExpr:
    return T.cast(T.popcount(T.cast(bits, T.uint32)), T.int32)


def lowest_bit(word: T.PrimExpr) -> T.PrimExpr:
    return once(word & T.uint32(0) - word)


def ballot(condition: T.PrimExpr) -> T.PrimExpr:
    return once(T.cast(T.ballot(condition), T.uint32))


def warp_scan(value: T.PrimExpr) -> T.PrimExpr:
    """The sum of ``value`` over this lane and the lower ones."""
    for step in (1, 2, 4, 8, 16):
        value = once(value)
        value += T.Select(T.get_thread_binding() % 32 >= step, once(T.shfl_up(value, step)), 0)
    return once(value)


@T.macro
def block_scan(counts: T.Buffer, warp_sums: T.Buffer, before: T.Ref, total: T.Ref) -> None:
    """Sum every thread's ``counts``: ``before`` over lower threads, ``total`` over all.

    ``warp_sums`` is shared memory with an entry for each warp. A barrier must part two calls.
    """
    lane, warp = T.get_thread_binding() % 32, T.get_thread_binding() // 32
    own = T.alloc_var(T.int32, init=0)
    for j in T.unroll(counts.shape[0]):
        own += counts[j]
    running = warp_scan(own)
    if lane == 31:
        warp_sums[warp] = running
    T.sync_threads()
    warp_sum = once(T.if_then_else(lane < warp_sums.shape[0], warp_sums[lane], 0))
    total = T.warp_reduce_sum(warp_sum)  # noqa: F841
    before = T.warp_reduce_sum(T.Select(lane < warp, warp_sum, 0)) + running - own  # noqa: F841

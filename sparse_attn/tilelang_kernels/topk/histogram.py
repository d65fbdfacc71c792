"""A radix select over orders held in registers, a byte at a time, by a thread block or a cluster of them.

Each pass has a histogram of its own in ``bins``, with one spare bin. The blocks of a cluster add theirs
up through distributed shared memory.
"""

import functools

import tilelang.language as T

from sparse_attn.tilelang_kernels.primitives import pdl_cluster
from sparse_attn.tilelang_kernels.primitives.ptx import once, when
from sparse_attn.tilelang_kernels.primitives.warp import warp_scan

GROUP = 8  # orders that a pass skips together, if none is still in question
BINS = 256
PASSES = 4
BINS_SHAPE = PASSES + 1, BINS + 4


@T.macro
def clear(bins: T.Buffer, threads: int) -> None:
    for first in T.unroll(0, PASSES * BINS, 4 * threads):
        at = (first + 4 * T.get_thread_binding()) % (PASSES * BINS)
        for j in T.vectorized(4):
            bins[at // BINS, at % BINS + j] = 0


@T.macro
def count(orders: T.Buffer, used: T.PrimExpr, prefix: T.PrimExpr, bins: T.Buffer, turn: T.PrimExpr) -> None:
    """Count digit number ``turn`` of the orders that begin with ``prefix``, in groups up to ``used``."""
    shift = _shift(turn)
    for first in tuple(range(0, int(orders.shape[0]), GROUP)):
        rests = [once(orders[first + j] - prefix) for j in range(GROUP)]
        wanted = T.And(first < used, functools.reduce(T.min, rests) >> shift < BINS)
        with when(once(T.any_sync(wanted)) != 0):
            for rest in rests:
                T.atomic_add(bins[turn, once(T.cast(T.min(rest >> shift, BINS), T.int32))], 1)


@T.macro
def settle(bins: T.Buffer, cluster: int, turn: T.Ref, prefix: T.Ref, wanted: T.Ref) -> None:
    """End a pass: add the digit of the ``wanted``-th best to ``prefix``.

    ``wanted`` becomes how many are wanted of the orders with that prefix, or 0 if all are.
    """
    thread = T.get_thread_binding()
    pdl_cluster.sync(cluster)
    if cluster > 1:  # which has a thread for each bin
        theirs = T.alloc_local((cluster,), T.int32)
        for rank in T.unroll(cluster):
            theirs[rank] = pdl_cluster.read_remote(bins[turn, thread], rank)
        bins[PASSES, thread] = sum(theirs[rank] for rank in range(cluster))
        T.sync_threads()

    # Every warp searches the histogram for itself, from the highest bins down.
    counts, lowest = T.alloc_local((BINS // 32,), T.int32), BINS - BINS // 32 * (thread % 32 + 1)
    for j in T.vectorized(BINS // 32):
        counts[j] = bins[PASSES if cluster > 1 else turn, lowest + j]
    own = once(sum(counts[j] for j in range(BINS // 32)))
    left, digit = T.alloc_var(T.int32, init=wanted - warp_scan(own) + own), T.alloc_var(T.int32, init=0)
    wanted = 0
    for j in tuple(reversed(range(BINS // 32))):
        if left > 0 and left <= counts[j]:
            wanted, digit = T.Select(left == counts[j], 0, left), lowest + j
        left -= counts[j]
    wanted = T.warp_reduce_max(wanted)
    prefix += T.cast(T.warp_reduce_max(digit), T.uint32) << _shift(turn)
    turn += 1


@T.macro
def select(orders: T.Buffer, used: T.PrimExpr, bins: T.Buffer, prefix: T.Ref, wanted: T.Ref) -> None:
    """Run the passes over what one thread block holds. ``bins`` must be clear."""
    turn = T.alloc_var(T.int32, init=0)
    prefix = T.uint32(0)
    while wanted > 0 and turn < PASSES:
        count(orders, used, prefix, bins, turn)
        settle(bins, 1, turn, prefix, wanted)


def _shift(turn: T.PrimExpr) -> T.PrimExpr:
    return once(T.cast(24 - 8 * turn, T.uint32))

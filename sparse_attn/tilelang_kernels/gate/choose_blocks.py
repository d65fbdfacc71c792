"""From block scores to a list of blocks in one launch: those over a threshold, and the best few.

A thread block takes one (query, group), and holds its ranks in registers, so they never reach memory. A radix
select finds the rank of the last of the best, and a scan places what reaches that or the threshold. A row too
long for the registers is ranked anew for each pass, piece by piece.

Compiles once per dtype and thread count.
"""

import tilelang.language as T
import torch

from sparse_attn.tilelang_kernels.gate import ranks
from sparse_attn.tilelang_kernels.gate.ranks import VECTOR, Row
from sparse_attn.tilelang_kernels.primitives.pdl_cluster import pdl_wait
from sparse_attn.tilelang_kernels.primitives.ptx import once, when
from sparse_attn.tilelang_kernels.primitives.warp import block_scan, count_bits, lowest_bit
from sparse_attn.tilelang_kernels.primitives.windows import bounds
from sparse_attn.tilelang_kernels.runtime.jit import portable_jit
from sparse_attn.tilelang_kernels.topk import histogram
from sparse_attn.tilelang_kernels.topk.common import PRELUDE, order

VECTORS = 2  # that a thread holds
HELD = VECTORS * VECTOR
NO_SHARE = -1.0  # in the place of a threshold: only the best are kept


@T.macro
def _hold(
    row: Row, first: T.PrimExpr, length: T.PrimExpr, by_logit: T.PrimExpr, orders: T.Buffer, threads: int
) -> None:
    """Rank the piece from vector ``first`` on. Blocks from ``length`` on get order 0, below any other."""
    own = T.alloc_local((VECTOR,), T.float32)
    T.clear(orders)
    for j in T.unroll(VECTORS):
        vector = once(first + j * threads + T.get_thread_binding())
        with when(vector * VECTOR < length):
            ranks.rank(row, vector, own, by_logit)
            for i in T.unroll(VECTOR):
                orders[j * VECTOR + i] = T.Select(vector * VECTOR + i < length, order(own[i]), T.uint32(0))


def _reaching(orders: T.Buffer, j: int, bar: T.PrimExpr) -> T.PrimExpr:
    """Return a bit for each order of vector ``j`` that is ``bar`` or more."""
    return once(
        sum(T.Select(orders[j * VECTOR + i] >= bar, T.uint32(1 << i), T.uint32(0)) for i in range(VECTOR))
    )


@portable_jit
def choose_blocks_kernel(dtype: torch.dtype, threads: int) -> T.PrimFunc:
    Scores, (Starts, Ends) = ranks.annotation(dtype), bounds()
    rows, room = Scores.shape[0], T.dynamic("room")

    @T.prim_func
    def choose_blocks(
        scores: Scores,
        starts: Starts,
        ends: Ends,
        lists: T.Tensor((rows, room), T.int32),
        groups: T.int32,
        block_bits: T.int32,
        blocks: T.int32,
        best: T.int32,
        share: T.float32,
    ) -> None:
        with T.Kernel(rows, threads=threads, prelude=PRELUDE) as index:
            T.annotate_min_blocks_per_sm(1024 // threads)
            bins = T.alloc_shared(histogram.BINS_SHAPE, T.int32)
            warp_sums = [T.alloc_shared((threads // 32,), T.int32) for _ in range(VECTORS)]
            thread, orders = T.get_thread_binding(), T.alloc_local((HELD,), T.uint32)
            if best > 0:
                histogram.clear(bins, threads)
            pdl_wait()
            window = ranks.window_of(starts, ends, T.truncdiv(index, groups))
            row = ranks.locate(scores, index, window, block_bits, blocks, threads)
            length = once(T.min(row.own + 1, blocks))
            pieces = once(T.ceildiv(length, threads * HELD))
            by_logit = once(share < 0 and row.heads == 1)
            if by_logit:
                T.sync_threads()
            else:
                ranks.prepare(row, threads)

            bar, turn = T.alloc_var(T.uint32, init=0), T.alloc_var(T.int32, init=0)
            ties = T.alloc_var(T.int32, init=T.Select(length > best, best, 0))
            # The order of a float16 ends in a byte of zeros.
            passes = once(histogram.PASSES - T.Select(by_logit, int(dtype == torch.float16), 0))
            while ties > 0 and turn < passes:
                for piece in T.serial(pieces):
                    with when(turn == 0 or pieces > 1):
                        _hold(row, piece * VECTORS * threads, length, by_logit, orders, threads)
                    used = once(T.ceildiv(length - piece * HELD * threads, VECTOR * threads) * VECTOR)
                    histogram.count(orders, used, bar, bins, turn)
                histogram.settle(bins, 1, turn, bar, ties)
            threshold = once(order(share / T.cast(T.max(row.own, 1), T.float32)))
            if best == 0 or (share >= 0 and threshold <= bar):
                bar, ties = threshold, 0

            # All that are above the bar are kept. With ``ties``, only so many of those on it.
            written, counts = T.alloc_var(T.int32, init=0), T.alloc_local((1,), T.int32)
            before, total = T.alloc_var(T.int32), T.alloc_var(T.int32)
            above = once(T.Select(ties > 0, bar + 1, T.max(bar, T.uint32(1))))
            for piece in T.serial(pieces):
                with when(turn == 0 or pieces > 1):
                    _hold(row, piece * VECTORS * threads, length, by_logit, orders, threads)
                for j in tuple(range(VECTORS)):
                    first = once((piece * VECTORS + j) * threads * VECTOR)
                    with when(first < length):
                        kept, tied = (
                            T.alloc_var(T.uint32, init=_reaching(orders, j, above)),
                            T.alloc_var(T.uint32, init=0),
                        )
                        with when(ties > 0):
                            tied = _reaching(orders, j, bar) ^ kept
                        counts[0] = count_bits(kept) + (count_bits(tied) << 16)
                        block_scan(counts, warp_sums[j], before, total)
                        for _ in T.unroll(
                            once(T.min(count_bits(tied), ties - (before >> 16))), unroll_factor=1
                        ):
                            bit = lowest_bit(tied)
                            kept, tied = kept | bit, tied ^ bit
                        place = once(written + (before & 0xFFFF) + T.min(before >> 16, ties))
                        for i in T.unroll(once(count_bits(kept)), unroll_factor=1):
                            bit = lowest_bit(kept)
                            lists[index, place + i] = first + thread * VECTOR + count_bits(bit - 1)
                            kept ^= bit
                        written += (total & 0xFFFF) + T.min(total >> 16, ties)
                        ties -= T.min(total >> 16, ties)
            for step in T.serial(T.ceildiv(room - written - thread, threads)):
                lists[index, written + step * threads + thread] = -1

    return choose_blocks

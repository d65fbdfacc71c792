"""Exact top-k of rows short enough for a warp's registers, such as a gate's blocks.

The threshold is found bit by bit, and picks come out in ascending order, as from ``topk``.
Compiles once for each ``per_lane``, which serves rows of up to 32 times as many columns.
"""

import tilelang.language as T

from sparse_attn.tilelang_kernels import _topk_steps as steps
from sparse_attn.tilelang_kernels._compile import portable_jit
from sparse_attn.tilelang_kernels._ptx import once
from sparse_attn.tilelang_kernels._warp import ballot, count_bits, count_bits_below
from sparse_attn.tilelang_kernels._windows import Windows

ROWS = 4
BATCH = 8  # registers that are skipped together when they lie past the window


@T.macro
def _count_reaching(orders: T.Buffer, length: T.PrimExpr, bar: T.PrimExpr, count: T.Ref) -> None:
    count = 0
    for first in T.unroll(0, orders.shape[0], BATCH):
        if first * 32 < length:
            for j in T.unroll(BATCH):
                count += T.cast(orders[first + j] >= bar, T.int32)
    count = T.warp_reduce_sum(count)


@portable_jit
def topk_short_kernel(per_lane: int) -> T.PrimFunc:
    args = steps.signature()
    (rows, width), k = args.scores.shape, args.picks.shape[1]

    @T.prim_func
    def topk_short(
        scores: args.scores,
        starts: args.starts,
        ends: args.ends,
        origins: args.origins,
        table: args.table,
        picks: args.picks,
        pages: T.int32,
        page_size: T.int32,
        block_bits: T.int32,
        rows_per_sequence: T.int32,
    ) -> None:
        with T.Kernel(T.ceildiv(rows, ROWS), threads=32 * ROWS) as block:
            chosen = T.alloc_shared((ROWS, 32 * per_lane), T.int16)
            orders = T.alloc_local((per_lane,), T.uint32)
            warp, lane = T.get_thread_binding() // 32, T.get_thread_binding() % 32
            row = once(block * ROWS + warp)
            threshold, bit = T.alloc_var(T.uint32, init=0), T.alloc_var(T.int32, init=31)
            count, ties, written = T.alloc_var(T.int32), T.alloc_var(T.int32), T.alloc_var(T.int32, init=0)
            if row < rows:
                start, end = Windows(starts, ends, width).of(row)
                length = once(end - start)
                for first in T.unroll(0, per_lane, BATCH):
                    if first * 32 < length:
                        for j in T.unroll(BATCH):
                            at = (first + j) * 32 + lane
                            order = steps.order(scores[row, start + T.min(at, length - 1)])
                            orders[first + j] = T.Select(at < length, order, T.uint32(0))

                # Keep the highest threshold that k scores reach, and stop as soon as exactly k do.
                count = length
                while count != k and length > k and bit >= 0:
                    bar = once(threshold | T.uint32(1) << T.cast(bit, T.uint32))
                    _count_reaching(orders, length, bar, count)
                    threshold = T.Select(count >= k, bar, threshold)
                    bit -= 1
                threshold = T.max(threshold, T.uint32(1))
                _count_reaching(orders, length, threshold + 1, count)
                ties = k - count

                for first in T.unroll(0, per_lane, BATCH):
                    if first * 32 < length:
                        for j in T.unroll(BATCH):
                            tied = ballot(orders[first + j] == threshold)
                            wins = once(
                                orders[first + j] + T.cast(count_bits_below(tied, lane) < ties, T.uint32)
                                > threshold
                            )
                            winners = ballot(wins)
                            if wins:
                                chosen[warp, written + count_bits_below(winners, lane)] = T.cast(
                                    (first + j) * 32 + lane, T.int16
                                )
                            ties -= count_bits(tied)
                            written += count_bits(winners)
                T.sync_warp()
                report = steps.Report(
                    args, row, once(T.truncdiv(row, rows_per_sequence)), pages, page_size, block_bits
                )
                for turn in T.serial(T.ceildiv(written, 32)):
                    place = turn * 32 + lane
                    if place < written:
                        picks[row, place] = report.pick(start + T.cast(chosen[warp, place], T.int32))
                steps.pad(report, written, lane, 32)

    return topk_short

"""Exact, deterministic top-k. A row goes to a group of threads: a warp, a thread block, or a cluster.

The group holds the row in registers, finds the k-th score by a radix select, and writes the indices in
ascending order. With a cluster, a lone row of 128K keeps 16 SMs busy.

A row too long for the registers passes ``prefilter`` first: a sample gives a threshold that almost surely
lies a little below the k-th score, and the group holds only the scores that reach it. If those are too few or
too many, each pass of the select reads the row again, piece by piece. The sample thus decides the speed
and never the result.

Compiles once per shape of group, for any length and k.
"""

from functools import partial
from typing import NamedTuple

import tilelang.language as T

from sparse_attn.tilelang_kernels.primitives import pdl_cluster
from sparse_attn.tilelang_kernels.primitives.ptx import once, when
from sparse_attn.tilelang_kernels.primitives.warp import block_scan, count_bits, lowest_bit
from sparse_attn.tilelang_kernels.primitives.windows import Windows
from sparse_attn.tilelang_kernels.runtime.jit import portable_jit
from sparse_attn.tilelang_kernels.topk import common, histogram, prefilter, rows
from sparse_attn.tilelang_kernels.topk.rows import HELD, Row


class ThreadGroup(NamedTuple):
    """The threads that share a row, and this block's shared memory for counting."""

    threads: int
    cluster: int
    rank: T.PrimExpr
    bins: T.Buffer
    warp_sums: T.Buffer
    block_sum: T.Buffer


class Share(NamedTuple):
    """What a thread block selects from: its part of each piece of the row, or the candidates that it kept."""

    row: Row
    kept: prefilter.Kept | None
    prefiltered: T.PrimExpr
    first: T.PrimExpr  # of this block's scores, in the first piece
    length: T.PrimExpr
    pieces: T.PrimExpr
    piece: int

    def warp_first(self, piece: T.PrimExpr) -> T.PrimExpr:
        warp = T.shfl_sync(T.get_thread_binding() // 32, 0)  # so that the compiler knows it for uniform
        return once(self.first + piece * self.piece + warp * 32 * HELD)

    def column(self, piece: T.PrimExpr, chosen: T.Buffer, place: T.PrimExpr) -> T.PrimExpr:
        offset = once(T.cast(chosen[place], T.int32))
        position = self.first + piece * self.piece + offset
        if self.kept is not None:
            position = T.if_then_else(self.prefiltered, self.kept.positions[offset], position)
        return self.row.start + position


@T.macro
def _hold(share: Share, first: T.PrimExpr, turn: T.PrimExpr, orders: T.Buffer) -> None:
    """Read the warp's scores, unless it has held them since an earlier ``turn``."""
    with when(turn == 0 or share.pieces > 1):
        _read(share, first, orders)


@T.macro
def _read(share: Share, first: T.PrimExpr, orders: T.Buffer) -> None:
    if share.kept is not None and share.prefiltered:
        own = first + T.get_thread_binding() % 32
        for j in T.unroll(HELD):
            stored = T.reinterpret(once(share.kept.orders[own + j * 32]), T.uint32)
            orders[j] = T.Select(own + j * 32 < share.length, stored, T.uint32(0))
    else:
        values = T.alloc_local((HELD,), T.float32)
        rows.load(share.row, first, values)
        for j in T.unroll(HELD):
            orders[j] = common.order(values[j])


@T.macro
def _add_across_blocks(group: ThreadGroup, pair: T.PrimExpr, lower: T.Buffer, sums: T.Buffer) -> None:
    """Add both 16-bit halves of every block's ``pair`` to ``sums``; ``lower`` stops before this block.

    ``pdl_cluster.cluster_wait`` must follow, before the next call or the block's end.
    """
    lane, cluster, shared = T.get_thread_binding() % 32, group.cluster, group.block_sum
    theirs = T.alloc_var(T.int32, init=T.Select(lane == 0, pair, 0))
    if cluster > 1:
        shared[0] = pair
        pdl_cluster.sync(cluster)
        if lane < cluster:
            theirs = pdl_cluster.read_remote(shared[0], lane)
    for half in T.unroll(2):
        count = once(theirs >> 16 * half & 0xFFFF)
        lower[half] = sums[half] + T.warp_reduce_sum(T.Select(lane < group.rank, count, 0))
        sums[half] += T.warp_reduce_sum(count)
    if cluster > 1:
        pdl_cluster.cluster_arrive()


@T.macro
def _list_chosen(
    above: T.PrimExpr, reached: T.Ref, before: T.PrimExpr, ties: T.PrimExpr, chosen: T.Buffer
) -> None:
    """List the offsets that a thread selects: those ``above`` the bar, and the block's first ``ties``."""
    place = T.alloc_var(T.int32, init=(before & 0xFFFF) + T.min(before >> 16, ties))
    own_ties = T.alloc_var(T.int32, init=ties - (before >> 16))
    for _ in T.serial(once(count_bits(reached))):
        bit = lowest_bit(reached)
        if once(above & bit != 0 or own_ties > 0):
            chosen[place] = T.cast(T.get_thread_binding() * HELD + count_bits(bit - 1), chosen.dtype)
            place += 1
        own_ties -= T.cast(above & bit == 0, T.int32)
        reached ^= bit


@T.macro
def _prefilter(
    group: ThreadGroup,
    row: Row,
    k: T.PrimExpr,
    pieces: T.PrimExpr,
    kept: prefilter.Kept,
    count: T.Ref,
    served: T.Ref,
) -> None:
    """Keep the candidates of this block's stretch of the row. They serve if all fit, and there are enough."""
    threshold, lower, sums = (
        T.alloc_var(T.float32),
        T.alloc_local((2,), T.int32),
        T.alloc_local((2,), T.int32),
    )
    prefilter.estimate_threshold(row, k, group.bins, threshold)
    prefilter.collect(
        row, once(group.rank * pieces * prefilter.CAPACITY), pieces, threshold, kept, group.warp_sums, count
    )
    histogram.clear(group.bins, group.threads)
    T.clear(sums)
    _add_across_blocks(group, once(T.Select(count <= prefilter.CAPACITY, count, 1 << 16)), lower, sums)
    served = sums[0] >= k and sums[1] == 0  # noqa: F841
    if group.cluster > 1:
        pdl_cluster.cluster_wait()
    T.sync_threads()


@T.macro
def _emit(
    group: ThreadGroup,
    share: Share,
    orders: T.Buffer,
    turn: T.PrimExpr,
    bar: T.PrimExpr,
    wanted: T.PrimExpr,
    chosen: T.Buffer,
    report: common.Report,
) -> None:
    """Select the scores that reach the ``bar``; if some are still ``wanted``, only so many that equal it."""
    counts, so_far, lower = [T.alloc_local((n,), T.int32) for n in (1, 2, 2)]  # above the bar, and on it
    above, reached = T.alloc_var(T.uint32), T.alloc_var(T.uint32)
    before, total = T.alloc_var(T.int32), T.alloc_var(T.int32)
    T.clear(so_far)
    for piece in T.serial(share.pieces):
        first = share.warp_first(piece)
        above, reached = T.uint32(0), T.uint32(0)
        with when(first < share.length):
            _hold(share, first, turn, orders)
            rows.find_reaching(orders, bar, share.length - first, reached)
            above = reached
            with when(wanted > 0):
                rows.find_reaching(orders, bar + 1, share.length - first, above)
        counts[0] = count_bits(above) + (count_bits(reached ^ above) << 16)
        block_scan(counts, group.warp_sums, before, total)
        _add_across_blocks(group, total, lower, so_far)
        ties = once(T.max(wanted - lower[1], 0))  # left for this block and later ones
        _list_chosen(above, reached, before, ties, chosen)
        T.sync_threads()
        count = once((total & 0xFFFF) + T.min(total >> 16, ties))
        at = once(lower[0] + T.min(lower[1], wanted))
        common.write(report, partial(share.column, piece, chosen), count, at, group.threads)
        if group.cluster > 1:
            pdl_cluster.cluster_wait()


@portable_jit
def topk_kernel(threads: int, cluster: int, with_prefilter: bool) -> T.PrimFunc:
    """A ``cluster`` of several needs Hopper; it and ``with_prefilter`` need 256 ``threads``.

    Unless ``pad_empty``, the indices of a row with an empty window stay as they are.
    """
    args = common.signature()
    (row_count, width), k = args.scores.shape, args.selected.shape[1]
    room = threads * HELD

    @T.prim_func
    def topk(
        scores: args.scores,
        starts: args.starts,
        ends: args.ends,
        origins: args.origins,
        table: args.table,
        selected: args.selected,
        pages: T.int32,
        page_size: T.int32,
        block_bits: T.int32,
        rows_per_sequence: T.int32,
        pad_empty: T.int32,
    ) -> None:
        with T.ClusterKernel(
            row_count * cluster, cluster_dims=cluster, threads=threads, prelude=common.PRELUDE
        ) as block:
            T.annotate_min_blocks_per_sm(3 if with_prefilter else 1024 // threads)
            index, shapes = block // cluster, (histogram.BINS_SHAPE, (threads // 32,), (1,))
            group = ThreadGroup(
                threads, cluster, block % cluster, *[T.alloc_shared(n, T.int32) for n in shapes]
            )
            # It holds the kept orders first, and the chosen offsets once those have left it.
            chosen = T.alloc_shared((room,), T.int32 if with_prefilter else T.int16)
            kept = prefilter.Kept(chosen, T.alloc_shared((room,), T.int32)) if with_prefilter else None
            histogram.clear(group.bins, threads)
            pdl_cluster.pdl_wait()
            sequence = once(T.truncdiv(index, rows_per_sequence))
            start, end = Windows(starts, ends, width).of(index)
            row = Row(scores, index, start, once(end - start))
            pieces = once(T.ceildiv(row.length, cluster * room))
            T.sync_threads()

            prefiltered, candidates = T.alloc_var(T.bool, init=False), T.alloc_var(T.int32, init=0)
            if with_prefilter:
                with when(pieces > 1 and k < cluster * room):
                    _prefilter(group, row, k, pieces, kept, candidates, prefiltered)
            own, length = (
                T.Select(prefiltered, 0, group.rank * room),
                T.Select(prefiltered, candidates, row.length),
            )
            sizes = once(own), once(length), once(T.Select(prefiltered, 1, pieces))
            share = Share(row, kept, prefiltered, sizes[0], sizes[1], sizes[2], cluster * room)

            orders, prefix = T.alloc_local((HELD,), T.uint32), T.alloc_var(T.uint32, init=0)
            wanted = T.alloc_var(T.int32, init=T.Select(row.length > k, k, 0))
            turn = T.alloc_var(T.int32, init=0)
            while wanted > 0 and turn < histogram.PASSES:
                for piece in T.serial(share.pieces):
                    first = share.warp_first(piece)
                    with when(first < share.length):
                        _hold(share, first, turn, orders)
                        histogram.count(orders, HELD, prefix, group.bins, turn)
                histogram.settle(group.bins, cluster, turn, prefix, wanted)

            report = common.Report(args, index, sequence, pages, page_size, block_bits)
            _emit(group, share, orders, turn, prefix, wanted, chosen, report)
            if row.length > 0 or pad_empty != 0:
                member = group.rank * threads + T.get_thread_binding()
                common.pad(report, T.min(row.length, k), member, cluster * threads)

    return topk

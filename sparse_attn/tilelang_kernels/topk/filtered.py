"""Exact top-k among the scores that a filtering ``indexer.scores_sm90`` let through.

A row of ``scores`` holds equally long lists of (score, column) pairs, and ``counts`` says how many each was
offered. The pairs come in no order, so a second select settles ties by their columns, and a bitmap of
the selected columns sorts them.

A row whose lists overflowed or are too short gets no indices. Its window's end goes to ``unsettled``, so
that it can be scored again in full; the other rows get 0 there. Compiles once.
"""

import tilelang.language as T

from sparse_attn.tilelang_kernels.indexer.common import TILE, list_counts, list_length
from sparse_attn.tilelang_kernels.primitives.pdl_cluster import pdl_wait
from sparse_attn.tilelang_kernels.primitives.ptx import once, set_bits, when
from sparse_attn.tilelang_kernels.primitives.warp import block_scan, count_bits, lowest_bit
from sparse_attn.tilelang_kernels.primitives.windows import Windows
from sparse_attn.tilelang_kernels.runtime.jit import portable_jit
from sparse_attn.tilelang_kernels.topk import common, histogram
from sparse_attn.tilelang_kernels.topk.prefilter import CAPACITY, Kept

LANES = 8  # that share a list
THREADS = TILE * LANES
HELD = CAPACITY // THREADS
LOADS = 4  # pairs that a thread has in flight
WORDS = 8  # of the bitmap, in a thread
SEGMENT = 32 * WORDS * THREADS  # columns that the bitmap covers at once


@T.macro
def _collect(scores: T.Buffer, counts: T.Buffer, index: T.PrimExpr, kept: Kept, total: T.Buffer) -> None:
    """Copy the lists into ``kept``. One that overflowed adds more to ``total`` than ``kept`` holds."""
    length, lane = list_length(scores, counts), T.get_thread_binding() % LANES
    pairs, at = T.alloc_local((LOADS, 2), T.float32), T.alloc_var(T.int32)
    for split in T.serial(counts.shape[1] // TILE):
        number = once(split * TILE + T.get_thread_binding() // LANES)
        offered = once(counts[index, number])
        own = once(T.Select(offered > length, CAPACITY + 1, T.ceildiv(offered - lane, LANES)))
        at = T.atomic_add(total[0], own, return_prev=True)
        for turn in T.serial(T.Select(at + own <= CAPACITY, T.ceildiv(own, LOADS), 0)):
            for j in T.unroll(LOADS):
                entry = once(number * length + T.min(turn * LOADS + j, own - 1) * LANES + lane)
                for i in T.vectorized(2):
                    pairs[j, i] = scores[index, 2 * entry + i]
            for j in T.unroll(LOADS):
                place = once(at + T.min(turn * LOADS + j, own - 1))
                kept.orders[place] = T.reinterpret(once(common.order(pairs[j, 0])), T.int32)
                kept.positions[place] = T.reinterpret(pairs[j, 1], T.int32)


@T.macro
def _choose(kept: Kept, count: T.PrimExpr, k: T.PrimExpr, bins: T.Buffer, columns: T.Buffer) -> None:
    """Leave in ``columns`` those of this thread's candidates that are among the best ``k``, or else -1."""
    orders, tied = T.alloc_local((HELD,), T.uint32), T.alloc_local((HELD,), T.uint32)
    bar, column_bar = T.alloc_var(T.uint32), T.alloc_var(T.uint32, init=0)
    wanted, used = T.alloc_var(T.int32, init=T.Select(count > k, k, 0)), once(T.ceildiv(count, THREADS))
    for j in T.unroll(HELD):
        place = j * THREADS + T.get_thread_binding()
        orders[j] = T.Select(place < count, T.reinterpret(once(kept.orders[place]), T.uint32), T.uint32(0))
        columns[j] = T.Select(place < count, once(kept.positions[place]), -1)
    histogram.select(orders, used, bins, bar, wanted)
    for j in T.unroll(HELD):
        tied[j] = T.Select(orders[j] == bar, ~T.cast(columns[j], T.uint32), T.uint32(0))
    with when(wanted > 0):
        T.sync_threads()
        histogram.clear(bins, THREADS)
        T.sync_threads()
        histogram.select(tied, used, bins, column_bar, wanted)
    for j in T.unroll(HELD):
        columns[j] = T.Select(orders[j] > bar or (orders[j] == bar and tied[j] >= column_bar), columns[j], -1)


@T.macro
def _sort(
    columns: T.Buffer, start: T.PrimExpr, end: T.PrimExpr, bitmap: T.Buffer, sums: T.Buffer, chosen: T.Buffer
) -> None:
    """List the block's ``columns`` in ``chosen``, in ascending order."""
    words, counts = T.alloc_local((WORDS,), T.int32), T.alloc_local((WORDS,), T.int32)
    written, before, total = T.alloc_var(T.int32, init=0), T.alloc_var(T.int32), T.alloc_var(T.int32)
    own, word = T.get_thread_binding() * WORDS, T.alloc_var(T.uint32)
    for segment in T.serial(T.ceildiv(end - start, SEGMENT)):
        first = once(start + segment * SEGMENT)
        for i in T.vectorized(WORDS):
            bitmap[own + i] = 0
        T.sync_threads()
        for j in T.unroll(HELD):
            offset = once(columns[j] - first)
            if offset >= 0 and offset < SEGMENT:
                set_bits(bitmap[offset >> 5], 1 << (offset & 31))
        T.sync_threads()
        for i in T.vectorized(WORDS):
            words[i] = bitmap[own + i]
        for i in T.unroll(WORDS):
            counts[i] = count_bits(words[i])
        block_scan(counts, sums, before, total)
        for i in T.unroll(WORDS):
            word = T.reinterpret(words[i], T.uint32)
            for _ in T.unroll(counts[i], unroll_factor=1):
                bit = lowest_bit(word)
                chosen[written + before] = first + (own + i) * 32 + count_bits(bit - 1)
                before += 1
                word ^= bit
        written += total
    T.sync_threads()


@portable_jit
def topk_filtered_kernel() -> T.PrimFunc:
    args = common.signature()
    (rows, width), k = args.scores.shape, args.selected.shape[1]
    Counts = list_counts()

    @T.prim_func
    def topk_filtered(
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
        counts: Counts,
        unsettled: T.Tensor((rows,), T.int32),
    ) -> None:
        with T.Kernel(rows, threads=THREADS, prelude=common.PRELUDE) as index:
            T.annotate_min_blocks_per_sm(2)
            T.assume(scores.strides[0] % 2 == 0)
            kept = Kept(T.alloc_shared((CAPACITY,), T.int32), T.alloc_shared((CAPACITY,), T.int32))
            bins, total = T.alloc_shared(histogram.BINS_SHAPE, T.int32), T.alloc_shared((1,), T.int32)
            sums, columns = T.alloc_shared((THREADS // 32,), T.int32), T.alloc_local((HELD,), T.int32)
            total[0] = 0
            histogram.clear(bins, THREADS)
            T.sync_threads()
            pdl_wait()
            start, end = Windows(starts, ends, width).of(index)
            _collect(scores, counts, index, kept, total)
            T.sync_threads()
            count, selected_count = once(total[0]), once(T.min(k, end - start))
            settled = once(selected_count <= count and count <= CAPACITY)
            unsettled[index] = T.Select(settled, 0, end)
            with when(settled):
                _choose(kept, count, k, bins, columns)
                T.sync_threads()
                _sort(columns, start, end, kept.orders, sums, kept.positions)
                sequence = once(T.truncdiv(index, rows_per_sequence))
                report = common.Report(args, index, sequence, pages, page_size, block_bits)
                common.write(report, lambda place: kept.positions[place], selected_count, 0, THREADS)
                common.pad(report, selected_count, T.get_thread_binding(), THREADS)

    return topk_filtered

"""Exact, deterministic top-k that reads most rows once.

A thread block takes a row:

1. A sample of the row gives a pivot that almost surely lies a little below the k-th score.
2. One pass copies the scores that reach the pivot, the candidates, into shared memory.
3. A radix select finds the k-th rank. A rank is 64 bits, the score's order above the reversed column, so
   no two are equal and ties need no care.
4. A bitmap of the picks gives each its place, so they come out in ascending order.

If fewer than k scores reach the pivot, or too many to hold, steps 3 and 4 read the row itself instead.
The sample thus decides the speed and never the result. Compiles once, for any length and k.
"""

from collections.abc import Callable
from typing import NamedTuple

import tilelang.language as T

from sparse_attn.tilelang_kernels import _topk_steps as steps
from sparse_attn.tilelang_kernels._compile import portable_jit
from sparse_attn.tilelang_kernels._ptx import once, set_bits
from sparse_attn.tilelang_kernels._topk_steps import INFINITY, SIGN
from sparse_attn.tilelang_kernels._warp import block_scan, count_bits, count_bits_below
from sparse_attn.tilelang_kernels._windows import Windows

CAPACITY = 8192  # candidates
DIGIT_BITS = 12
BINS = 1 << DIGIT_BITS
DIGITS = 5  # a rank's last four bits are zero
SEGMENT = 32 * BINS  # columns that the bitmap covers at once; it reuses the histogram's memory
MIN_SAMPLES, SAMPLE_SPACING = 1024, 128


class Row(NamedTuple):
    """A thread block's row of scores, and its shared memory."""

    scores: T.Buffer
    index: T.PrimExpr
    values: T.Buffer
    columns: T.Buffer
    bins: T.Buffer
    warp_sums: T.Buffer
    found: T.Buffer  # a digit, and how many ranks are still wanted from its bin: 0 if all
    thread: T.PrimExpr
    threads: int


class Source(NamedTuple):
    """What a pass reads: ``count`` candidates if ``held``, else the row's columns ``[start, end)``."""

    held: T.PrimExpr
    count: T.PrimExpr
    start: T.PrimExpr
    end: T.PrimExpr


def _rank(value: T.PrimExpr, column: T.PrimExpr) -> T.PrimExpr:
    return once(T.cast(steps.order(value), T.uint64) << 32 | T.cast(~T.cast(column, T.uint32) << 4, T.uint64))


def _score(rank: T.PrimExpr) -> T.PrimExpr:
    """The lowest number whose rank could be ``rank`` or more."""
    order = once(T.cast(rank >> 32, T.uint32))
    negative = T.min(T.uint32(SIGN) - T.min(order, T.uint32(SIGN)), T.uint32(INFINITY)) | T.uint32(SIGN)
    return T.reinterpret(once(T.Select(order >= T.uint32(SIGN), order ^ T.uint32(SIGN), negative)), T.float32)


@T.macro
def _for_each(row: Row, source: Source, visit: Callable[..., None], *args: object) -> None:
    """Call ``visit(row, rank, column, *args)`` for every score in ``source``."""
    if source.held:
        for turn in T.serial(T.ceildiv(source.count, row.threads)):
            i = turn * row.threads + row.thread
            if i < source.count:
                visit(row, _rank(row.values[i], row.columns[i]), row.columns[i], *args)
    else:
        batch = T.alloc_local((8,), T.float32)
        for turn in T.serial(T.ceildiv(source.end - source.start, 8 * row.threads)):
            first = once(source.start + turn * 8 * row.threads + row.thread)
            for j in T.unroll(8):
                batch[j] = row.scores[row.index, T.min(first + j * row.threads, source.end - 1)]
            for j in T.unroll(8):
                column = first + j * row.threads
                if column < source.end:
                    visit(row, _rank(batch[j], column), column, *args)


@T.macro
def _clear_bins(row: Row) -> None:
    for turn in T.unroll(BINS // (4 * row.threads)):
        for j in T.vectorized(4):
            row.bins[(turn * row.threads + row.thread) * 4 + j] = 0
    T.sync_threads()


@T.macro
def _count_digit(
    row: Row, rank: T.PrimExpr, column: T.PrimExpr, prefix: T.PrimExpr, shift: T.PrimExpr
) -> None:
    digit = once((rank ^ prefix) >> T.cast(shift, T.uint64))
    if once(digit < BINS):  # the higher digits match. Bins run from best to worst
        T.atomic_add(row.bins[BINS - 1 - T.cast(digit, T.int32)], 1)


@T.macro
def _select(row: Row, source: Source, k: T.PrimExpr, threshold: T.Ref) -> None:
    """Find the ``threshold`` that exactly ``k`` ranks reach. ``source`` holds ``k`` at least."""
    per_thread = BINS // row.threads
    counts = T.alloc_local((per_thread,), T.int32)
    wanted, shift = T.alloc_var(T.int32, init=k), T.alloc_var(T.int32, init=64)
    before, total = T.alloc_var(T.int32), T.alloc_var(T.int32)
    threshold = T.uint64(0)
    while wanted > 0 and shift > 64 - DIGITS * DIGIT_BITS:
        shift -= DIGIT_BITS
        _clear_bins(row)
        _for_each(row, source, _count_digit, threshold, shift)
        T.sync_threads()
        for j in T.vectorized(per_thread):
            counts[j] = row.bins[row.thread * per_thread + j]
        block_scan(counts, row.warp_sums, before, total)
        for j in T.unroll(per_thread):
            if before < wanted and wanted <= before + counts[j]:
                row.found[0] = BINS - 1 - (row.thread * per_thread + j)
                row.found[1] = T.Select(wanted == before + counts[j], 0, wanted - before)
            before += counts[j]
        T.sync_threads()
        threshold = threshold | T.cast(row.found[0], T.uint64) << T.cast(shift, T.uint64)
        wanted = row.found[1]


@T.macro
def _estimate_pivot(row: Row, start: T.PrimExpr, length: T.PrimExpr, k: T.PrimExpr, pivot: T.Ref) -> None:
    """Aim four standard deviations below the k-th score. The jitter keeps periodic rows from fooling us."""
    samples = once(T.min(T.max(length // SAMPLE_SPACING, MIN_SAMPLES), CAPACITY))
    spacing = once(T.cast(length, T.float32) / T.cast(samples, T.float32))
    for turn in T.serial(T.ceildiv(samples, MIN_SAMPLES)):
        for part in T.unroll(MIN_SAMPLES // row.threads):
            i = turn * MIN_SAMPLES + part * row.threads + row.thread
            jitter = T.cast(i * 40503 & 0xFFFF, T.float32) * (1 / 0x10000)
            offset = once(T.cast((T.cast(i, T.float32) + jitter) * spacing, T.int32))
            row.values[i] = row.scores[row.index, start + T.min(offset, length - 1)]
            row.columns[i] = i
    expected = once(T.cast(k, T.float32) / spacing)
    wanted = once(T.min(T.cast(expected + 4 * T.sqrt(expected), T.int32) + 3, samples))
    threshold = T.alloc_var(T.uint64)
    _select(row, Source(True, samples, 0, 0), wanted, threshold)
    pivot = _score(threshold)  # noqa: F841


@T.macro
def _collect(
    row: Row, start: T.PrimExpr, end: T.PrimExpr, pivot: T.PrimExpr, count: T.Buffer, loads: int
) -> None:
    """Count the scores that reach ``pivot``, and keep them, in any order, while there is room."""
    batch = T.alloc_local((loads,), T.float32)
    passed, at = T.alloc_var(T.int32), T.alloc_var(T.int32)
    for turn in T.serial(T.ceildiv(end - start, loads * row.threads)):
        first = once(start + turn * loads * row.threads + row.thread)
        if first + (loads - 1) * row.threads < end:
            for j in T.unroll(loads):
                batch[j] = row.scores[row.index, first + j * row.threads]
        else:
            for j in T.unroll(loads):
                batch[j] = T.reinterpret(T.uint32(SIGN - 1), T.float32)  # NaN reaches no pivot
                if first + j * row.threads < end:
                    batch[j] = row.scores[row.index, first + j * row.threads]
        passed = 0
        for j in T.unroll(loads):
            passed += T.cast(batch[j] >= pivot, T.int32)
        if passed > 0:
            at = T.atomic_add(count[0], passed, return_prev=True)
            if at + passed <= CAPACITY:
                for j in T.unroll(loads):
                    if batch[j] >= pivot:
                        row.values[at] = batch[j]
                        row.columns[at] = first + j * row.threads
                        at += 1


@T.macro
def _mark(row: Row, rank: T.PrimExpr, column: T.PrimExpr, threshold: T.PrimExpr, first: T.PrimExpr) -> None:
    bit = once(column - first)
    if once(rank >= threshold and bit >= 0 and bit < SEGMENT):
        set_bits(row.bins[bit // 32], 1 << bit % 32)


@T.macro
def _place(
    row: Row,
    rank: T.PrimExpr,
    column: T.PrimExpr,
    threshold: T.PrimExpr,
    first: T.PrimExpr,
    places: T.Buffer,
    report: steps.Report,
) -> None:
    bit = once(column - first)
    if once(rank >= threshold and bit >= 0 and bit < SEGMENT):
        place = once(places[bit // 32] + count_bits_below(row.bins[bit // 32], bit % 32))
        picks = report.args.picks
        picks[row.index, place] = report.pick(column)


@T.macro
def _emit(
    row: Row,
    source: Source,
    threshold: T.PrimExpr,
    places: T.Buffer,
    report: steps.Report,
) -> None:
    """Write the columns whose ranks reach ``threshold`` in ascending order, then -1."""
    per_thread = BINS // row.threads
    counts = T.alloc_local((per_thread,), T.int32)
    offsets = T.alloc_local((per_thread,), T.int32)
    written = T.alloc_var(T.int32, init=0)
    before, total = T.alloc_var(T.int32), T.alloc_var(T.int32)
    for segment in T.serial(T.ceildiv(source.end - source.start, SEGMENT)):
        first = once(source.start + segment * SEGMENT)
        part = Source(source.held, source.count, first, T.min(first + SEGMENT, source.end))
        _clear_bins(row)
        _for_each(row, part, _mark, threshold, first)
        T.sync_threads()
        for j in T.vectorized(per_thread):
            counts[j] = row.bins[row.thread * per_thread + j]
        for j in T.unroll(per_thread):
            counts[j] = count_bits(counts[j])
        block_scan(counts, row.warp_sums, before, total)
        for j in T.unroll(per_thread):
            offsets[j] = written + before
            before += counts[j]
        for j in T.vectorized(per_thread):
            places[row.thread * per_thread + j] = offsets[j]
        written += total
        T.sync_threads()
        _for_each(row, part, _place, threshold, first, places, report)
        T.sync_threads()
    steps.pad(report, written, row.thread, row.threads)


@portable_jit
def topk_kernel(threads: int, loads: int) -> T.PrimFunc:
    """``loads`` is how many scores a thread has in flight."""
    args = steps.signature()
    (rows, width), k = args.scores.shape, args.picks.shape[1]

    @T.prim_func
    def topk(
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
        with T.Kernel(rows, threads=threads) as index:
            T.annotate_min_blocks_per_sm(1024 // threads)
            values = T.alloc_shared((CAPACITY,), T.float32)
            columns = T.alloc_shared((CAPACITY,), T.int32)
            bins = T.alloc_shared((BINS,), T.int32)
            places = T.alloc_shared((BINS,), T.int32)
            warp_sums = T.alloc_shared((threads // 32,), T.int32)
            found = T.alloc_shared((2,), T.int32)
            count = T.alloc_shared((1,), T.int32)
            thread = T.get_thread_binding()
            row = Row(scores, index, values, columns, bins, warp_sums, found, thread, threads)
            pivot = T.alloc_var(T.float32, init=-T.infinity(T.float32))
            threshold = T.alloc_var(T.uint64, init=0)

            start, end = Windows(starts, ends, width).of(index)
            if thread == 0:
                count[0] = 0
            if end - start > CAPACITY:
                _estimate_pivot(row, start, end - start, k, pivot)
            T.sync_threads()
            _collect(row, start, end, pivot, count, loads)
            T.sync_threads()
            candidates = once(count[0])
            source = Source(
                once(T.min(k, end - start) <= candidates and candidates <= CAPACITY), candidates, start, end
            )
            if end - start > k:
                _select(row, source, k, threshold)
            sequence = once(T.truncdiv(index, rows_per_sequence))
            _emit(
                row,
                source,
                threshold,
                places,
                steps.Report(args, index, sequence, pages, page_size, block_bits),
            )

    return topk

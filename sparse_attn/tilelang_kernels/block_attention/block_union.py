"""The plan of block-sparse attention: the union of the blocks that a tile of queries lists.

For each tile and list this writes the blocks in ascending order, each once. An entry is the block's first
column, the end of the columns that any of its queries may see, and a bit for each query that listed it.
Queries with different starts have different blocks, so each run of equal starts is planned in turn.

Given room in ``buckets``, it first moves there what only a few of the tile's queries list.
Compiles once.
"""

import tilelang.language as T

from sparse_attn.tilelang_kernels.block_attention import buckets
from sparse_attn.tilelang_kernels.block_attention.lists import (
    BITMAP_WORDS,
    THREADS,
    Lists,
    Segment,
    annotation,
    mark,
)
from sparse_attn.tilelang_kernels.primitives.pdl_cluster import pdl_wait
from sparse_attn.tilelang_kernels.primitives.ptx import once, when
from sparse_attn.tilelang_kernels.primitives.warp import block_scan
from sparse_attn.tilelang_kernels.primitives.windows import Windows, bounds, find_run, query_tile
from sparse_attn.tilelang_kernels.runtime.jit import portable_jit

PER_THREAD = 4
PER_TURN = THREADS * PER_THREAD  # blocks that are cleared, or written, at once
FIRST, END, BITS = 0, 1, 2  # the fields of an entry


def plan() -> tuple[T.Buffer, T.Buffer]:
    """The annotations of a plan's entries and their counts."""
    tiles, lists, room, fields = T.dynamic("tiles, lists, room, fields")
    return T.Tensor((tiles, lists, room, fields), T.int32), T.Tensor((tiles, lists), T.int32)


@T.macro
def _clear(segment: Segment) -> None:
    for word in T.serial(segment.words):
        for turn in T.serial(T.ceildiv(segment.blocks, PER_TURN)):
            at = once((word * segment.stride + turn * PER_TURN) // PER_THREAD + T.get_thread_binding())
            for j in T.vectorized(PER_THREAD):
                segment.bitmap[at * PER_THREAD + j] = 0


@T.macro
def _write_entries(
    segment: Segment,
    entries: T.Buffer,
    tile: T.PrimExpr,
    own_list: T.PrimExpr,
    end: T.PrimExpr,
    warp_sums: T.Buffer,
    written: T.Ref,
) -> None:
    used = T.alloc_local((PER_THREAD,), T.int32)
    before, total = T.alloc_var(T.int32), T.alloc_var(T.int32)
    for turn in T.serial(T.ceildiv(segment.blocks, PER_TURN)):
        own = once(turn * PER_TURN + T.get_thread_binding() * PER_THREAD)
        T.clear(used)
        for word in T.serial(segment.words):
            for j in T.unroll(PER_THREAD):
                used[j] = used[j] | T.cast(segment.word(word, own + j) != 0, T.int32)
        block_scan(used, warp_sums, before, total)
        for j in T.unroll(PER_THREAD):
            at = once(written + before)
            with when(used[j] != 0):
                column = segment.start + (segment.first_block + own + j << segment.block_bits)
                entries[tile, own_list, at, FIRST] = column
                entries[tile, own_list, at, END] = end
                for word in T.serial(segment.words):
                    entries[tile, own_list, at, BITS + word] = segment.word(word, own + j)
            before += used[j]
        written += total
        T.sync_threads()


@portable_jit
def block_union_kernel() -> T.PrimFunc:
    Starts, Ends = bounds()
    Entries, Counts = plan()
    Buckets = buckets.annotations()
    tiles, lists, _, fields = Entries.shape

    @T.prim_func
    def block_union(
        blocks: annotation(lists),
        starts: Starts,
        ends: Ends,
        entries: Entries,
        counts: Counts,
        columns: T.int32,
        per_sequence: T.int32,
        tile_queries: T.int32,
        block_bits: T.int32,
        trailing_padding: T.int32,
        records: Buckets.records,
        sizes: Buckets.sizes,
        taken: Buckets.taken,
        slots: T.int32,
        query_cost: T.int32,
        span_cost: T.int32,
    ) -> None:
        with T.Kernel(tiles, lists, threads=THREADS) as (tile, own_list):
            T.annotate_min_blocks_per_sm(4)
            bitmap = T.alloc_shared((BITMAP_WORDS,), T.int32)
            rare = T.alloc_shared((BITMAP_WORDS,), T.uint8)
            warp_sums = T.alloc_shared((THREADS // 32,), T.int32)
            windows = Windows(starts, ends, columns)
            own_lists = Lists(blocks, own_list, trailing_padding)
            words = once(fields - BITS)
            stride = once(T.truncdiv(BITMAP_WORDS // PER_TURN, words) * PER_TURN)
            pdl_wait()
            sequence, first_query, queries = query_tile(tile, per_sequence, tile_queries)
            first, written = T.alloc_var(T.int32, init=first_query), T.alloc_var(T.int32, init=0)
            stop, start, end = T.alloc_var(T.int32), T.alloc_var(T.int32), T.alloc_var(T.int32)
            saved = T.alloc_var(T.int32)
            while first < first_query + queries:
                find_run(windows, first, first_query + queries, stop, start, end)
                visible = once((end - start - 1 >> block_bits) + 1)
                for number in T.serial(T.truncdiv(visible + stride - 1, stride)):
                    first_block = once(number * stride)
                    held = once(T.min(visible - first_block, stride))
                    segment = Segment(
                        bitmap, words, stride, first_query, first, stop, start, block_bits, first_block, held
                    )
                    _clear(segment)
                    T.sync_threads()
                    mark(segment, own_lists)
                    T.sync_threads()
                    if slots > 0:
                        last_start, _ = windows.of((sequence + 1) * per_sequence - 1)
                        # Only a tile's last run, so that the tile adds no more than a bucket has room for.
                        with when(T.And(start == last_start, stop == first_query + queries)):
                            buckets.find_rare_spans(segment, rare, query_cost, warp_sums, saved)
                            # Spans are read once for all of a sequence's tiles, which we take to be alike.
                            reading = once(span_cost * (held << block_bits))
                            with when(once(saved > T.truncdiv(reading, T.truncdiv(tiles, sizes.shape[0])))):
                                targets = buckets.Buckets(records, sizes, taken)
                                buckets.fill(targets, segment, own_lists, windows, rare, sequence, slots)
                            T.sync_threads()
                    _write_entries(segment, entries, tile, own_list, end, warp_sums, written)
                first = stop
            if T.get_thread_binding() == 0:
                counts[tile, own_list] = written

    return block_union

"""The plan of attention without lists: the union of a tile's windows, as entries like ``block_union``'s.

A run of queries whose windows move on without a gap shares its blocks, as those of a sliding window do.
Compiles once.
"""

import tilelang.language as T

from sparse_attn.tilelang_kernels.block_attention.block_union import BITS, END, FIRST, plan
from sparse_attn.tilelang_kernels.primitives.pdl_cluster import pdl_wait
from sparse_attn.tilelang_kernels.primitives.ptx import once
from sparse_attn.tilelang_kernels.primitives.windows import Windows, bounds, query_tile
from sparse_attn.tilelang_kernels.runtime.jit import portable_jit

THREADS = 128
WINDOW_BLOCK = 128  # only kernels for blocks of this size hide the columns before a query's start


@T.macro
def _find_run(windows: Windows, first: T.PrimExpr, last: T.PrimExpr, stop: T.Ref, end: T.Ref) -> None:
    """Find the queries ``[first, stop)`` that each start within the window before, and their last ``end``."""
    stop = last
    end = 0
    at = T.alloc_var(T.int32, init=first)
    while at < stop:
        query = once(T.min(at + T.get_thread_binding() % 32, last - 1))
        own_start, own_end = windows.of(query)
        start_before, end_before = windows.of(T.max(query - 1, first))
        follows = T.And(start_before <= own_start, own_start <= end_before)
        stop = T.warp_reduce_min(T.Select(follows, last, query))
        end = T.max(end, T.warp_reduce_max(T.Select(query < stop, own_end, 0)))
        at += 32


def bits_between(first: T.PrimExpr, stop: T.PrimExpr) -> T.PrimExpr:
    """Return the int32 with those of the bits ``[first, stop)`` that it has."""
    from_first, from_stop = (once(T.Select(bit < 32, -1 << T.clamp(bit, 0, 31), 0)) for bit in (first, stop))
    return once(from_first & ~from_stop)


@portable_jit
def window_union_kernel() -> T.PrimFunc:
    Starts, Ends = bounds()
    Entries, Counts = plan()
    tiles, lists, _, fields = Entries.shape

    @T.prim_func
    def window_union(
        starts: Starts,
        ends: Ends,
        entries: Entries,
        counts: Counts,
        columns: T.int32,
        per_sequence: T.int32,
        tile_queries: T.int32,
    ) -> None:
        with T.Kernel(tiles, lists, threads=THREADS) as (tile, own_list):
            thread, windows = T.get_thread_binding(), Windows(starts, ends, columns)
            pdl_wait()
            _, first_query, queries = query_tile(tile, per_sequence, tile_queries)
            first, written = T.alloc_var(T.int32, init=first_query), T.alloc_var(T.int32, init=0)
            stop, end = T.alloc_var(T.int32), T.alloc_var(T.int32)
            while first < first_query + queries:
                _find_run(windows, first, first_query + queries, stop, end)
                start, _ = windows.of(first)
                blocks = once(T.ceildiv(end - start, WINDOW_BLOCK))
                for turn in T.serial(T.ceildiv(blocks - thread, THREADS)):
                    block = once(turn * THREADS + thread)
                    entries[tile, own_list, written + block, FIRST] = start + block * WINDOW_BLOCK
                    entries[tile, own_list, written + block, END] = end
                    for word in T.serial(fields - BITS):
                        skipped = first_query + 32 * word
                        run = bits_between(first - skipped, stop - skipped)
                        entries[tile, own_list, written + block, BITS + word] = run
                written += blocks
                first = stop
            if thread == 0:
                counts[tile, own_list] = written

    return window_union

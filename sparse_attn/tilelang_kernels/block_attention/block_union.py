"""The plan of block-sparse attention: the union of the blocks that a tile of queries lists.

For each tile and list this writes the blocks in ascending order, each once. An entry is the block's first
column, the end of the columns that any of its queries may see, and a bit for each query that listed it.
Queries with different starts have different blocks, so each run of equal starts is planned in turn.
Compiles once.
"""

import tilelang.language as T

from sparse_attn.tilelang_kernels.primitives.pdl_cluster import pdl_wait
from sparse_attn.tilelang_kernels.primitives.ptx import once, set_bits
from sparse_attn.tilelang_kernels.primitives.warp import block_scan
from sparse_attn.tilelang_kernels.primitives.windows import Windows, bounds, find_run, query_tile
from sparse_attn.tilelang_kernels.runtime.jit import portable_jit

THREADS = 256
PER_THREAD = 4
SEGMENT = THREADS * PER_THREAD  # blocks planned at once
MAX_WORDS = 4  # so a tile has 128 queries at most
FIRST, END, BITS = 0, 1, 2  # the fields of an entry


@portable_jit
def block_union_kernel() -> T.PrimFunc:
    tokens, lists, listed, tiles, room, fields = T.dynamic("tokens, lists, listed, tiles, room, fields")
    token_stride, list_stride = T.dynamic("token_stride, list_stride")
    Starts, Ends = bounds()

    @T.prim_func
    def block_union(
        blocks: T.StridedTensor((tokens, lists, listed), (token_stride, list_stride, 1), T.int32),
        starts: Starts,
        ends: Ends,
        entries: T.Tensor((tiles, lists, room, fields), T.int32),
        counts: T.Tensor((tiles, lists), T.int32),
        columns: T.int32,
        per_sequence: T.int32,
        tile_queries: T.int32,
        block_bits: T.int32,
    ) -> None:
        with T.Kernel(tiles, lists, threads=THREADS) as (tile, own_list):
            T.annotate_min_blocks_per_sm(6)
            bits = T.alloc_shared((MAX_WORDS, SEGMENT), T.int32)
            warp_sums = T.alloc_shared((THREADS // 32,), T.int32)
            used = T.alloc_local((PER_THREAD,), T.int32)
            thread = T.get_thread_binding()
            words = fields - BITS
            pdl_wait()
            _, first_query, queries = query_tile(tile, per_sequence, tile_queries)
            first, written = T.alloc_var(T.int32, init=first_query), T.alloc_var(T.int32, init=0)
            stop, start, end = T.alloc_var(T.int32), T.alloc_var(T.int32), T.alloc_var(T.int32)
            before, total = T.alloc_var(T.int32), T.alloc_var(T.int32)
            while first < first_query + queries:
                find_run(Windows(starts, ends, columns), first, first_query + queries, stop, start, end)
                visible = once((end - start - 1 >> block_bits) + 1)
                for segment in T.serial(T.ceildiv(visible, SEGMENT)):
                    for word in T.serial(words):
                        for j in T.vectorized(PER_THREAD):
                            bits[word, thread * PER_THREAD + j] = 0
                    T.sync_threads()
                    for turn in T.unroll(T.ceildiv((stop - first) * listed, THREADS), unroll_factor=4):
                        query = once(T.truncdiv(turn * THREADS + thread, listed))
                        if first + query < stop:
                            block = once(
                                blocks[first + query, own_list, turn * THREADS + thread - query * listed]
                            )
                            bit = first + query - first_query
                            if once(
                                segment * SEGMENT <= block and block < T.min(visible, (segment + 1) * SEGMENT)
                            ):
                                set_bits(bits[bit // 32, block - segment * SEGMENT], 1 << bit % 32)
                    T.sync_threads()
                    T.clear(used)
                    for word in T.serial(words):
                        for j in T.unroll(PER_THREAD):
                            used[j] = used[j] | T.cast(bits[word, thread * PER_THREAD + j] != 0, T.int32)
                    block_scan(used, warp_sums, before, total)
                    for j in T.unroll(PER_THREAD):
                        at, own = once(written + before), thread * PER_THREAD + j
                        if used[j] != 0:
                            entries[tile, own_list, at, FIRST] = start + (
                                segment * SEGMENT + own << block_bits
                            )
                            entries[tile, own_list, at, END] = end
                            for word in T.serial(words):
                                entries[tile, own_list, at, BITS + word] = bits[word, own]
                        before += used[j]
                    written += total
                first = stop
            if thread == 0:
                counts[tile, own_list] = written

    return block_union

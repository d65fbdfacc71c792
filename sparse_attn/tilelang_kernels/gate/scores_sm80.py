"""FP8 code scores with the max-pool fused in, on ``mma.sync``, for any GPU.

A thread block is one warp with 16 (query, head) rows. Codes go straight from memory to registers and are
converted to float16, which is exact. The order of channels does not matter to a dot product, so each lane
reads a contiguous quarter of a code. Compiles once per code width and block size.
"""

import tilelang.language as T

from sparse_attn.tilelang_kernels.gate import common
from sparse_attn.tilelang_kernels.primitives import mma, paging
from sparse_attn.tilelang_kernels.primitives.pdl_cluster import pdl_wait
from sparse_attn.tilelang_kernels.primitives.ptx import element, once
from sparse_attn.tilelang_kernels.primitives.windows import Windows, find_run, split_of
from sparse_attn.tilelang_kernels.runtime.jit import portable_jit

ROWS = 16
KEYS = 128


@portable_jit
def block_scores_portable_kernel(width: int, block_size: int) -> T.PrimFunc:
    args = common.signature(width)
    quarter, octets = width // 4, block_size // 8

    @T.prim_func
    def block_scores_portable(
        q: args.q,
        codes: args.codes,
        starts: args.starts,
        ends: args.ends,
        table: args.table,
        scores: args.scores,
        columns: T.int32,
        per_sequence: T.int32,
        thread_blocks: T.int32,
        splits: T.int32,
    ) -> None:
        with T.Kernel(thread_blocks, splits, threads=32) as (block, split):
            a, b = T.alloc_local((2 * quarter,), T.float16), T.alloc_local((quarter,), T.float16)
            raw = T.alloc_local((KEYS // 8, quarter), T.float8_e4m3fn)
            dots, best = T.alloc_local((4,), T.float32), T.alloc_local((2,), T.float32)
            facts = T.alloc_local((2, 3), T.int32)
            lane = T.get_thread_binding()
            pdl_wait(trigger=False)
            windows = Windows(starts, ends, columns)
            rows = common.locate_rows(args, block, per_sequence, ROWS)
            for r in T.unroll(2):
                query, head, _ = rows.at(lane // 4 + 8 * r)
                for i in T.unroll(quarter):
                    a[i // 2 * 4 + 2 * r + i % 2] = q[rows.first_query + query, head, lane % 4 * quarter + i]
                facts[r, 0], facts[r, 1], facts[r, 2] = common.row_facts(
                    args, windows, rows, lane // 4 + 8 * r, block_size
                )

            first, last = T.alloc_var(T.int32, init=rows.first_query), once(rows.first_query + rows.queries)
            stop, start, end = T.alloc_var(T.int32), T.alloc_var(T.int32), T.alloc_var(T.int32)
            while first < last:
                find_run(windows, first, last, stop, start, end)
                count = once(common.scored_blocks(start, end, block_size) * block_size)
                first_tile, tiles = split_of(T.ceildiv(count, KEYS), split, splits)
                for tile in T.serial(first_tile, first_tile + tiles):
                    T.clear(raw)
                    for j in T.unroll(KEYS // 32):
                        place = common.find_code(args, rows, start, tile * KEYS + j * 32 + lane, count)
                        own = once(paging.row_address(codes, place, rows.group))
                        for octet in T.unroll(4):
                            address = once(T.shfl_sync(own, octet * 8 + lane // 4))
                            if once(address != T.uint32(paging.NOWHERE)):
                                for i in T.vectorized(quarter):
                                    raw[j * 4 + octet, i] = element(
                                        codes,
                                        T.cast(address, T.int64) * paging.CHUNK_BYTES
                                        + lane % 4 * quarter
                                        + i,
                                    )
                    for part in T.unroll(KEYS // block_size):
                        T.fill(best, -T.infinity(T.float32))
                        for octet in T.unroll(octets):
                            for i in T.vectorized(quarter):
                                b[i] = raw[part * octets + octet, i]
                            T.clear(dots)
                            for step in T.unroll(width // 16):
                                mma.step(dots, 0, a, step * 8, b, step * 4)
                            for i in T.unroll(4):
                                best[i // 2] = T.max(best[i // 2], dots[i])
                        for r in T.unroll(2):
                            for bit in T.unroll(2):
                                best[r] = T.max(best[r], T.shfl_xor(best[r], 1 << bit))
                            at = tile * (KEYS // block_size) + part
                            mine = first <= facts[r, 0] and facts[r, 0] < stop and facts[r, 1] >= 0
                            if lane % 4 == 0 and mine and at < facts[r, 2]:
                                scores[facts[r, 1], at] = best[r]
                first = stop
            for r in T.unroll(2):
                common.fill_row(scores, facts[r, 1], facts[r, 2], split * 4 + lane % 4, splits * 4)

    return block_scores_portable

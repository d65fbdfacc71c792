"""Index scores on ``mma.sync``, for any GPU and any page size.

A thread block takes one query. Keys and query are converted to float16, which is exact, so the GPU
needs no FP8 GEMM. Compiles once per head width and padded head count.
"""

import tilelang.language as T

from sparse_attn.tilelang_kernels.indexer import common
from sparse_attn.tilelang_kernels.indexer.common import TILE
from sparse_attn.tilelang_kernels.primitives.pdl_cluster import pdl_wait
from sparse_attn.tilelang_kernels.primitives.ptx import PRELUDE, max_or_nan
from sparse_attn.tilelang_kernels.primitives.windows import Windows
from sparse_attn.tilelang_kernels.runtime.jit import portable_jit

THREADS = 2 * TILE  # two threads load a key
CHUNK = 16


@portable_jit
def index_scores_portable_kernel(width: int, heads: int) -> T.PrimFunc:
    args = common.signature(width)
    chunks = width // (2 * CHUNK)
    real_heads = args.weights.shape[1]
    columns = args.scores.shape[1]

    @T.prim_func
    def index_scores_portable(
        q: args.q,
        keys: args.keys,
        key_scale: args.key_scale,
        weights: args.weights,
        starts: args.starts,
        ends: args.ends,
        origins: args.origins,
        table: args.table,
        scores: args.scores,
        group: T.int32,
        blocks: T.int32,
        splits: T.int32,
        block_bits: T.int32,
        fill: T.int32,
    ) -> None:
        with T.Kernel(blocks, splits, threads=THREADS, prelude=PRELUDE) as (token, split):
            q_shared = T.alloc_shared((heads, width), T.float16)
            tile_keys = T.alloc_shared((TILE, width), T.float16)
            scales = T.alloc_shared((TILE,), T.float32)
            own_weights = T.alloc_shared((heads,), T.float32)
            dots = T.alloc_fragment((TILE, heads), T.float32)
            sums = T.alloc_fragment((TILE,), T.float32)
            raw = T.alloc_local((CHUNK,), T.float8_e4m3fn)
            T.assume(keys.strides[0] % CHUNK == 0)
            thread = T.get_thread_binding()
            pdl_wait(trigger=False)
            share = common.locate(args, token, split, splits, group, 1)
            start, end = Windows(starts, ends, columns).of(token)

            # Spare heads repeat the last, with no weight. A vectorised if_then_else would read both its arms.
            for h, d in T.Parallel(heads, width):
                q_shared[h, d] = q[token, T.min(h, real_heads - 1), d]
            if thread < heads:
                own_weights[thread] = T.if_then_else(thread < real_heads, weights[token, thread], 0.0)

            for tile in T.serial(share.tiles):
                first = (share.first_tile + tile) * TILE
                row = thread // 2
                page, offset, exists = common.find_key(args, share, tile, row, block_bits)
                T.clear(raw)
                for chunk in T.unroll(chunks):
                    at = (2 * chunk + thread % 2) * CHUNK
                    if exists:
                        for i in T.vectorized(CHUNK):
                            raw[i] = keys[page, offset, at + i]
                    for i in T.vectorized(CHUNK):
                        tile_keys[row, at + i] = raw[i]
                if thread % 2 == 0:
                    scales[row] = T.if_then_else(exists, key_scale[page, offset], 0.0)
                T.sync_threads()
                T.gemm(
                    tile_keys,
                    q_shared,
                    dots,
                    transpose_B=True,
                    policy=T.GemmWarpPolicy.FullRow,
                    clear_accum=True,
                )
                for n, h in T.Parallel(TILE, heads):
                    dots[n, h] = max_or_nan(dots[n, h], T.float32(0)) * own_weights[h]
                T.reduce_sum(dots, sums, dim=1)
                for n in T.Parallel(TILE):
                    if first + n < columns:
                        visible = start <= first + n and first + n < end
                        scores[token, first + n] = T.Select(
                            visible, sums[n] * scales[n], -T.infinity(T.float32)
                        )
                T.sync_threads()
            if fill != 0:
                common.fill_uncovered(scores, share, split * THREADS + thread, splits * THREADS)

    return index_scores_portable

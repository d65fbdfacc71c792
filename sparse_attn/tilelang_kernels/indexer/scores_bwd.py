"""The gradients of the index scores of listed keys, laid out as ``head_sums`` is.

With ``g = d_score * (q . key > 0)``, a key's gradient is the sum over heads of ``g * weight * q``, which is
scattered. A head's ``key_sum`` is the sum over keys of ``g * key``: times its weight, its query's gradient,
and times its query, its weight's. Compiles once per width and tile shape.
"""

import tilelang.language as T
from tilelang.layout import make_swizzled_layout

from sparse_attn.tilelang_kernels.backward import atomic_scatter as scatter
from sparse_attn.tilelang_kernels.backward.gather import (
    BY_COLUMN,
    BY_ROW,
    Warps,
    gather,
    head_rows,
    listed,
    staged,
)
from sparse_attn.tilelang_kernels.indexer.head_sums import NARROW, WIDE
from sparse_attn.tilelang_kernels.primitives.ptx import once
from sparse_attn.tilelang_kernels.primitives.windows import split_of
from sparse_attn.tilelang_kernels.runtime.jit import hopper_jit


@hopper_jit
def index_scores_backward_kernel(width: int, wide: bool, repeatable: bool) -> T.PrimFunc:
    block_heads, tile_keys, threads = WIDE if wide else NARROW
    warps = Warps(threads, wide)
    tokens, rows, k, slot_count, splits = T.dynamic("tokens, rows, k, slot_count, splits")
    Sums, Grid = scatter.annotations(slot_count, width, repeatable)

    @T.prim_func
    def index_scores_backward(
        q: T.Tensor((rows, width), T.bfloat16),
        keys: T.Tensor((slot_count, width), T.bfloat16),
        indices: T.Tensor((tokens, k), T.int32),
        counts: T.Tensor((tokens,), T.int32),
        weighted_q: T.Tensor((rows, width), T.bfloat16),
        d_scores: T.Tensor((tokens, k), T.float32),
        key_sums: T.Tensor((splits, rows, width), T.float32),
        d_keys: Sums,
        grid: Grid,
        heads: T.int32,
    ) -> None:
        blocks = tokens, T.ceildiv(heads, block_heads), splits
        with T.Kernel(*blocks, threads=threads, prelude=scatter.PRELUDE) as (token, head_block, split):
            queries = T.alloc_shared((block_heads, width), T.bfloat16)
            weighted = T.alloc_shared((block_heads, width), T.bfloat16)
            key_tile = T.alloc_shared((tile_keys, width), T.bfloat16)
            d_dots = T.alloc_shared((tile_keys, block_heads), T.bfloat16)
            T.annotate_layout({t: make_swizzled_layout(t) for t in (queries, weighted, key_tile, d_dots)})
            slots = T.alloc_shared((2, tile_keys), T.int32)
            dots = T.alloc_fragment((tile_keys, block_heads), T.float32)
            own_d_scores = T.alloc_fragment((tile_keys,), T.float32)
            key_sum = T.alloc_fragment((block_heads, width), T.float32)
            terms = T.alloc_fragment((tile_keys, width), T.float32)

            key_of_thread, sums = T.get_thread_binding() % tile_keys, scatter.Sums(d_keys, grid)
            row_of = head_rows(token, head_block * block_heads, heads)
            first, tiles = split_of(T.ceildiv(counts[token], tile_keys), split, splits)
            end = once(T.min(counts[token], (first + tiles) * tile_keys))
            slots[first % 2, key_of_thread] = listed(indices, token, first * tile_keys + key_of_thread, end)
            gather(queries, q, row_of, warps)
            gather(weighted, weighted_q, row_of, warps)
            warps.sync()
            gather(key_tile, keys, staged(slots, first % 2), warps)
            T.clear(key_sum)

            for tile in T.serial(first, first + tiles):
                ahead = listed(indices, token, (tile + 1) * tile_keys + key_of_thread, end)
                for key in T.Parallel(tile_keys):
                    position = tile * tile_keys + key
                    own_d_scores[key] = T.if_then_else(
                        position < end, d_scores[token, T.min(position, k - 1)], 0
                    )
                warps.settle()
                T.gemm(key_tile, queries, dots, transpose_B=True, policy=BY_ROW, clear_accum=True)
                for key, h in T.Parallel(tile_keys, block_heads):
                    dots[key, h] = T.Select(dots[key, h] > 0, own_d_scores[key], T.float32(0))
                T.copy(dots, d_dots)
                slots[(tile + 1) % 2, key_of_thread] = ahead
                warps.settle()
                T.gemm(d_dots, key_tile, key_sum, transpose_A=True, policy=BY_COLUMN)
                warps.sync()
                gather(key_tile, keys, staged(slots, (tile + 1) % 2), warps)
                T.gemm(d_dots, weighted, terms, policy=BY_ROW, clear_accum=True)
                scatter.add(sums, 0, terms, scatter.own_rows(staged(slots, tile % 2), tile_keys), width)

            warps.settle()
            for h, d in T.Parallel(block_heads, width):
                if row_of(h) >= 0:
                    key_sums[split, row_of(h), d] = key_sum[h, d]

    return index_scores_backward

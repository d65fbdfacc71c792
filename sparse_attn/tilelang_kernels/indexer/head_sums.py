"""For each key that a query lists, a sum over a block of its heads: both sides of the indexer's loss.

That is ``exp(q . key * scale - lse)`` for attention, and ``weight * relu(q . key)`` for the indexer. A thread
block takes one query, a block of its heads and a split of its keys. Compiles once per width and tile shape.
"""

from typing import NamedTuple

import tilelang.language as T
from tilelang.layout import make_swizzled_layout

from sparse_attn.tilelang_kernels.backward.gather import BY_ROW, Warps, gather, head_rows, listed
from sparse_attn.tilelang_kernels.primitives.online_softmax import LOG2_E
from sparse_attn.tilelang_kernels.primitives.ptx import PRELUDE, exp2, max_or_nan, once
from sparse_attn.tilelang_kernels.primitives.windows import split_of
from sparse_attn.tilelang_kernels.runtime.jit import hopper_jit


class Shape(NamedTuple):
    heads: int
    keys: int
    threads: int


WIDE, NARROW = Shape(64, 64, 128), Shape(16, 32, 64)
LINE = 64  # channels in 128 bytes


@hopper_jit
def head_sums_kernel(width: int, wide: bool, attention: bool) -> T.PrimFunc:
    """``per_head`` holds the LSEs of ``attention``, or else the indexer's weights."""
    block_heads, tile_keys, threads = WIDE if wide else NARROW
    tile_width = width if width <= LINE else width + -width % LINE  # zeros fill a row's last line
    warps = Warps(threads, wide)
    tokens, rows, k, slot_count, head_blocks = T.dynamic("tokens, rows, k, slot_count, head_blocks")

    @T.prim_func
    def head_sums(
        q: T.Tensor((rows, width), T.bfloat16),
        keys: T.Tensor((slot_count, width), T.bfloat16),
        indices: T.Tensor((tokens, k), T.int32),
        counts: T.Tensor((tokens,), T.int32),
        per_head: T.Tensor((rows,), T.float32),
        sums: T.Tensor((head_blocks, tokens, k), T.float32),
        scale: T.float32,
        heads: T.int32,
        splits: T.int32,
    ) -> None:
        with T.Kernel(tokens, head_blocks, splits, threads=threads, prelude=PRELUDE) as at:
            token, head_block, split = at
            queries = T.alloc_shared((block_heads, tile_width), T.bfloat16)
            key_tile = T.alloc_shared((tile_keys, tile_width), T.bfloat16)
            T.annotate_layout({tile: make_swizzled_layout(tile) for tile in (queries, key_tile)})
            slots = T.alloc_shared((tile_keys,), T.int32)
            dots = T.alloc_fragment((tile_keys, block_heads), T.float32)
            own = T.alloc_fragment((block_heads,), T.float32)
            totals = T.alloc_fragment((tile_keys,), T.float32)

            key_of_thread = T.get_thread_binding() % tile_keys
            row_of, count = head_rows(token, head_block * block_heads, heads), once(counts[token])
            first, tiles = split_of(T.ceildiv(count, tile_keys), split, splits)
            slots[key_of_thread] = listed(indices, token, first * tile_keys + key_of_thread, count)
            gather(queries, q, row_of, warps)
            warps.sync()
            gather(key_tile, keys, lambda key: slots[key], warps)
            for h in T.Parallel(block_heads):
                own[h] = T.if_then_else(
                    row_of(h) >= 0, per_head[row_of(h)], T.infinity(T.float32) if attention else 0
                )

            for tile in T.serial(first, first + tiles):
                end = T.min(count, (first + tiles) * tile_keys)
                ahead = listed(indices, token, (tile + 1) * tile_keys + key_of_thread, end)
                warps.settle()
                T.gemm(key_tile, queries, dots, transpose_B=True, policy=BY_ROW, clear_accum=True)
                slots[key_of_thread] = ahead
                warps.sync()
                gather(key_tile, keys, lambda key: slots[key], warps)
                for key, h in T.Parallel(tile_keys, block_heads):
                    if attention:
                        dots[key, h] = exp2((dots[key, h] * scale - own[h]) * LOG2_E)
                    else:
                        dots[key, h] = max_or_nan(dots[key, h], T.float32(0)) * own[h]
                T.reduce_sum(dots, totals, dim=1)
                for key in T.Parallel(tile_keys):
                    if tile * tile_keys + key < count:
                        sums[head_block, token, tile * tile_keys + key] = totals[key]
            warps.settle()

    return head_sums

"""Block-sparse attention on ``mma.sync``: split decode on any GPU, and prefill without Hopper.

Each warp of a thread block has 16 (query, head) rows, and all share a ring of 32-key tiles. For decode a
block is one warp. Compiles once per head width, dtype, block size, warp count and cache format, with or
without a soft cap.
"""

import tilelang.language as T
import torch
from tilelang.layout import make_swizzled_layout

from sparse_attn.tilelang_kernels.block_attention import common, fp8_loads
from sparse_attn.tilelang_kernels.primitives import mma, paging
from sparse_attn.tilelang_kernels.primitives import online_softmax as softmax
from sparse_attn.tilelang_kernels.primitives.pdl_cluster import pdl_wait
from sparse_attn.tilelang_kernels.primitives.ptx import once
from sparse_attn.tilelang_kernels.runtime.jit import portable_jit

KEYS = 32
STAGES = 3
FP8_STAGES = 2  # a warp waits for the rows that it dequantizes, so more blocks on an SM do more


@T.macro
def _refill(
    loop: common.Mainloop,
    tile: T.PrimExpr,
    rings: tuple[T.Buffer, ...],
    scales: tuple[T.Buffer, ...],
    warps: int,
) -> None:
    """Fetch a tile of keys and one of values. The warps take turns."""
    thread = T.get_thread_binding()
    if tile < loop.tiles and tile % warps == thread // 32:
        place = loop.find_key(tile, thread % 32)
        for ring, cache, scale in zip(rings, (loop.args.keys, loop.args.values), scales, strict=True):
            rows = ring, tile % ring.shape[0], 0, cache, once(paging.row_address(cache, place, loop.kv_group))
            if cache.dtype.bits == 8:
                fp8_loads.dequantize_rows(*rows, fp8_loads.scale_at(scale, place, loop.kv_group))
            else:
                paging.copy_rows(*rows)
    T.ptx_commit_group()


@portable_jit
def block_attention_portable_kernel(
    width: int,
    dtype: torch.dtype,
    block_size: int,
    warps: int,
    partial: bool,
    fp8: bool,
    capped: bool = False,
) -> T.PrimFunc:
    args = common.signature(width, dtype, partial, fp8)
    lists, splits = args.counts.shape[1], args.lse.shape[0]
    blocks, stages = max(1, KEYS // block_size), FP8_STAGES if fp8 else STAGES

    @T.prim_func
    def block_attention_portable(
        q: args.q,
        keys: args.keys,
        values: args.values,
        starts: args.starts,
        ends: args.ends,
        table: args.table,
        entries: args.entries,
        counts: args.counts,
        out: args.out,
        lse: args.lse,
        scale: T.float32,
        cap: T.float32,
        per_sequence: T.int32,
        thread_blocks: T.int32,
        key_scale: fp8_loads.scales("key_scale", args.keys),
        value_scale: fp8_loads.scales("value_scale", args.values),
    ) -> None:
        with T.Kernel(thread_blocks, lists, splits, threads=32 * warps, prelude=fp8_loads.PRELUDE) as (
            block,
            own_list,
            split,
        ):
            key_ring = T.alloc_shared((stages, KEYS, common.tile_width(width)), T.dtype(dtype))
            value_ring = T.alloc_shared((stages, KEYS, common.tile_width(width)), T.dtype(dtype))
            T.annotate_layout({ring: make_swizzled_layout(ring) for ring in (key_ring, value_ring)})
            q_held = T.alloc_local((width // 2,), T.dtype(dtype))
            logits, result = T.alloc_local((KEYS // 2,), T.float32), T.alloc_local((width // 2,), T.float32)
            queries, hidden = T.alloc_local((2,), T.int32), T.alloc_local((2,), T.int32)
            own_starts, own_ends = T.alloc_local((2,), T.int32), T.alloc_local((2,), T.int32)
            visible = T.alloc_local((2, blocks), T.int32)
            state = softmax.allocate()
            lane = T.get_thread_binding() % 32

            pdl_wait()
            loop = common.begin_mainloop(
                args, block, own_list, split, per_sequence, 16 * warps, KEYS, block_size
            )
            for tile in T.serial(stages - 1):
                _refill(loop, tile, (key_ring, value_ring), (key_scale, value_scale), warps)
            common.hold_queries(loop, q_held, queries)
            for r in T.unroll(2):
                own_starts[r], own_ends[r] = loop.window(queries[r])
            softmax.begin(state)
            T.clear(result)
            for tile in T.serial(loop.tiles):
                stage = tile % stages
                for part in T.unroll(blocks):
                    listed = loop.block_at(tile, part * block_size)
                    for r in T.unroll(2):
                        visible[r, part] = loop.visible(listed, queries[r], own_ends[r])
                        if loop.hides:
                            hidden[r] = loop.hidden(listed, own_starts[r])
                T.ptx_wait_group(stages - 2)
                T.sync_threads()
                _refill(loop, tile + stages - 1, (key_ring, value_ring), (key_scale, value_scale), warps)
                T.clear(logits)
                for step in T.unroll(width // 16):
                    mma.add_dots(logits, q_held, step * 8, key_ring, stage, step * 16, lane)
                softmax.apply_cap(logits, scale, cap, capped)
                common.mask(logits, visible)
                if loop.hides:
                    common.hide(logits, hidden)
                softmax.step(state, logits, softmax.remaining_scale(scale, cap, capped))
                if softmax.any_rescaled(state.rescale[0], state.rescale[1]):
                    softmax.rescale_rows(state, result)
                mma.add_values(result, logits, value_ring, stage, 0, lane)
            common.store(loop, state, result, split)

    return block_attention_portable

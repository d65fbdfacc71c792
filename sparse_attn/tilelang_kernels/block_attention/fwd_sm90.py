"""Block-sparse attention prefill on Hopper.

A thread block has 128 (query, head) rows, 64 in the registers of each of two math warpgroups. A third
warpgroup gathers tiles of 128 keys into a ring, and works out how much of each block each query sees. A math
warpgroup starts a tile's logits and the previous tile's values together, and one's softmax runs under the
other's GEMMs. Making them take strict turns gains nothing.

Heads of 48 to 128 lie in tiles of 64 or 128 channels. The logits' GEMM stops at the head's width, and the
values' covers the whole tile. Compiles once per head width, dtype, block size and cache format, with or
without a soft cap.
"""

from typing import NamedTuple

import tilelang.language as T
import torch
from tilelang.layout import make_swizzled_layout

from sparse_attn.tilelang_kernels.block_attention import common, fp8_loads
from sparse_attn.tilelang_kernels.primitives import online_softmax as softmax
from sparse_attn.tilelang_kernels.primitives import paging, wgmma
from sparse_attn.tilelang_kernels.primitives.ptx import once
from sparse_attn.tilelang_kernels.runtime.jit import hopper_jit

TILE_WIDTHS = (64, 128)
ROWS = 128
KEYS = 128
STAGES = 3
MATH, LOADERS = 256, 128  # threads


class Ring(NamedTuple):
    """The stages through which keys, or values, pass."""

    tiles: T.Buffer
    full: T.Buffer
    empty: T.Buffer

    def offset_bytes(self, tile: T.PrimExpr) -> T.PrimExpr:
        return tile % STAGES * (KEYS * int(self.tiles.shape[2]) * 2)


def _await_full(ring: Ring, tile: T.PrimExpr) -> T.PrimExpr:
    return T.barrier_wait(ring.full[tile % STAGES], tile // STAGES % 2)


@T.macro
def _release(ring: Ring, tile: T.PrimExpr) -> None:
    T.sync_warp()
    if T.get_thread_binding() % 32 == 0:
        T.barrier_arrive(ring.empty[tile % STAGES])


@T.macro
def _write_views(loop: common.Mainloop, seen: T.Buffer, tile: T.PrimExpr) -> None:
    """The loaders of a block's keys work out how much of it each query sees."""
    thread = T.get_thread_binding() - MATH
    part, own = thread // loop.block_size, thread % loop.block_size
    block = loop.block_at(tile, part * loop.block_size)
    for turn in T.serial(T.ceildiv(loop.rows.queries - own, loop.block_size)):
        query = once(turn * loop.block_size + own)
        start, end = loop.window(query)
        seen[tile % STAGES, query, part] = loop.visible(block, query, end)
        if loop.hides:
            seen[tile % STAGES, query, common.HIDDEN] = loop.hidden(block, start)


@T.macro
def _load_tiles(
    loop: common.Mainloop, keys: Ring, values: Ring, seen: T.Buffer, scales: tuple[T.Buffer, ...]
) -> None:
    """Each loader looks up one key of a tile."""
    thread = T.get_thread_binding() - MATH
    for tile in T.serial(loop.tiles):
        stage = tile % STAGES
        place = loop.find_key(tile, thread)
        for ring, cache, scale in zip(
            (keys, values), (loop.args.keys, loop.args.values), scales, strict=True
        ):
            address = once(paging.row_address(cache, place, loop.kv_group))
            T.barrier_wait(ring.empty[stage], (tile // STAGES + 1) % 2)
            rows = ring.tiles, stage, thread // 32 * 32, cache, address
            if cache.dtype.bits == 8:
                fp8_loads.dequantize_rows(*rows, fp8_loads.scale_at(scale, place, loop.kv_group))
                T.fence_proxy_async()
                T.barrier_arrive(ring.full[stage])
            else:
                paging.copy_rows(*rows)
                T.cp_async_barrier_noinc(ring.full[stage])
            if ring is keys:
                _write_views(loop, seen, tile)
                T.barrier_arrive(ring.full[stage])
    T.ptx_wait_group(0)


@T.macro
def _start_dots(
    logits: T.Buffer, q_held: T.Buffer, keys: Ring, descriptor: T.Buffer, tile: T.PrimExpr
) -> None:
    _await_full(keys, tile)
    wgmma.begin(logits)
    for step in T.unroll(q_held.shape[0] // 8):
        at = keys.offset_bytes(tile) + wgmma.step_bytes(step, KEYS)
        wgmma.step_from_registers(logits, KEYS, q_held, step * 8, descriptor, at, add=step > 0)
    T.warpgroup_commit_batch()


@T.macro
def _start_values(
    result: T.Buffer, weights: T.Buffer, values: Ring, descriptor: T.Buffer, tile: T.PrimExpr
) -> None:
    _await_full(values, tile)
    wgmma.begin(result)
    for step in T.unroll(KEYS // 16):
        at = values.offset_bytes(tile) + step * 16 * 128
        wgmma.step_from_registers(
            result, 2 * int(result.shape[0]), weights, step * 8, descriptor, at, transpose=False
        )
    T.warpgroup_commit_batch()


@T.macro
def _weigh(
    loop: common.Mainloop,
    logits: T.Buffer,
    state: softmax.Softmax,
    scale: T.PrimExpr,
    cap: T.PrimExpr,
    capped: bool,
    keys: Ring,
    seen: T.Buffer,
    queries: T.Buffer,
    tile: T.PrimExpr,
    pending: int,
) -> None:
    visible, hidden = T.alloc_local((2, loop.tile_blocks), T.int32), T.alloc_local((2,), T.int32)
    for r in T.unroll(2):
        for part in T.vectorized(loop.tile_blocks):
            visible[r, part] = seen[tile % STAGES, queries[r], part]
        if loop.hides:
            hidden[r] = seen[tile % STAGES, queries[r], common.HIDDEN]
    wgmma.wait(logits, pending)
    _release(keys, tile)
    softmax.apply_cap(logits, scale, cap, capped)
    common.mask(logits, visible)
    if loop.hides:
        common.hide(logits, hidden)
    softmax.step(state, logits, softmax.remaining_scale(scale, cap, capped))


@hopper_jit
def block_attention_hopper_kernel(
    width: int, dtype: torch.dtype, block_size: int, fp8: bool, capped: bool = False
) -> T.PrimFunc:
    args = common.signature(width, dtype, partial=False, fp8=fp8)
    lists, splits = args.counts.shape[1], args.lse.shape[0]
    channels = common.tile_width(width)

    @T.prim_func
    def block_attention_hopper(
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
        with T.Kernel(thread_blocks, lists, splits, threads=MATH + LOADERS, prelude=fp8_loads.PRELUDE) as (
            block,
            own_list,
            split,
        ):
            key_tiles = T.alloc_shared((STAGES, KEYS, channels), T.dtype(dtype))
            value_tiles = T.alloc_shared((STAGES, KEYS, channels), T.dtype(dtype))
            seen = T.alloc_shared((STAGES, ROWS, common.view_bytes(KEYS, block_size)), T.uint8)
            T.annotate_layout({tiles: make_swizzled_layout(tiles) for tiles in (key_tiles, value_tiles)})
            keys_full = T.alloc_barrier([2 * LOADERS] * STAGES)  # for the copies, and for ``seen``
            values_full = T.alloc_barrier([LOADERS] * STAGES)
            keys_empty = T.alloc_barrier([MATH // 32] * STAGES)
            values_empty = T.alloc_barrier([MATH // 32] * STAGES)
            key_ring = Ring(key_tiles, keys_full, keys_empty)
            value_ring = Ring(value_tiles, values_full, values_empty)
            loop = common.begin_mainloop(args, block, own_list, split, per_sequence, ROWS, KEYS, block_size)

            if T.get_thread_binding() >= MATH:
                T.dec_max_nreg(56)
                _load_tiles(loop, key_ring, value_ring, seen, (key_scale, value_scale))
            else:
                T.inc_max_nreg(224)
                q_held = T.alloc_local((width // 2,), T.dtype(dtype))
                weights = T.alloc_local((KEYS // 2,), T.dtype(dtype))
                logits = T.alloc_local((KEYS // 2,), T.float32)
                result = T.alloc_local((channels // 2,), T.float32)
                queries = T.alloc_local((2,), T.int32)
                key_descriptor, value_descriptor = T.alloc_wgmma_desc(), T.alloc_wgmma_desc()
                wgmma.describe(key_descriptor, key_tiles, 128, 0)
                wgmma.describe(value_descriptor, value_tiles, 128, 0, KEYS * 128)
                state = softmax.allocate()
                common.hold_queries(loop, q_held, queries)
                softmax.begin(state)
                T.clear(result)
                if loop.tiles > 0:
                    _start_dots(logits, q_held, key_ring, key_descriptor, 0)
                    _weigh(loop, logits, state, scale, cap, capped, key_ring, seen, queries, 0, 0)
                    common.narrow(weights, logits)
                    for tile in T.serial(1, loop.tiles):
                        _start_dots(logits, q_held, key_ring, key_descriptor, tile)
                        _start_values(result, weights, value_ring, value_descriptor, tile - 1)
                        _weigh(loop, logits, state, scale, cap, capped, key_ring, seen, queries, tile, 1)
                        wgmma.wait(result)
                        _release(value_ring, tile - 1)
                        if softmax.any_rescaled(state.rescale[0], state.rescale[1]):
                            softmax.rescale_rows(state, result)
                        common.narrow(weights, logits)
                    _start_values(result, weights, value_ring, value_descriptor, loop.tiles - 1)
                    wgmma.wait(result)
                common.store(loop, state, result, split)

    return block_attention_hopper

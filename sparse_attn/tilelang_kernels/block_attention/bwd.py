"""The gradients of block-sparse attention, over the same kind of plan as its forward pass.

A thread block has some (query, head) rows, whose gradient stays in registers. Its warps split the work as
``pipeline`` says. Compiles once per head width, dtype and block size, for Hopper and for other GPUs, with
or without a soft cap.
"""

import tilelang.language as T
import torch
from tilelang.layout import make_swizzled_layout

from sparse_attn.tilelang_kernels.backward import atomic_scatter as scatter
from sparse_attn.tilelang_kernels.backward.gather import BY_ROW, Warps, gather, staged, store
from sparse_attn.tilelang_kernels.backward.pipeline import (
    Pipeline,
    await_room,
    consume,
    hand_over,
    pieces,
    take_registers,
)
from sparse_attn.tilelang_kernels.block_attention import common
from sparse_attn.tilelang_kernels.primitives.online_softmax import LOG2_E, remaining_scale
from sparse_attn.tilelang_kernels.primitives.ptx import element, exp2, once, when
from sparse_attn.tilelang_kernels.runtime.jit import allow_wgmma, hopper_jit

AHEAD = 3  # tiles whose keys are known: this one and the next two
PRODUCTS = {"transpose_B": True, "policy": BY_ROW, "clear_accum": True}


def tile_shape(width: int, hopper: bool) -> tuple[int, int]:
    """Return the rows and keys of a thread block, which the GPU's shared memory must hold."""
    return (32, 32) if width > 128 else (128, 64) if hopper else (64, 32)


def _in_turn(
    block: T.PrimExpr, own_list: T.PrimExpr, blocks: T.PrimExpr, share: T.PrimExpr
) -> tuple[T.PrimExpr, ...]:
    """Let the ``share`` lists of a group take turns, so that concurrent blocks have like contexts."""
    number = once(own_list % share * blocks + block)
    return once(T.truncdiv(number, share)), once(own_list - own_list % share + number % share)


def _own_row(loop: common.Mainloop, row: T.PrimExpr) -> T.PrimExpr:
    query, head, real = loop.rows.at(row)
    return T.Select(real, (loop.rows.first_query + query) * loop.args.q.shape[1] + head, -1)


@T.macro
def _look_up(
    loop: common.Mainloop, tile: T.PrimExpr, stage: T.PrimExpr, slots: T.Buffer, seen: T.Buffer
) -> None:
    """Some threads find how much of each block a row sees, and others a key each."""
    thread, rows, keys = T.get_thread_binding(), seen.shape[1], loop.args.keys
    if thread < rows:
        query, _, real = loop.rows.at(thread)
        start, end = loop.window(query)
        for part in T.unroll(loop.tile_blocks):
            block = loop.block_at(tile, part * loop.block_size)
            seen[stage, thread, part] = loop.visible(block, query, T.Select(real, end, 0))
            if loop.hides:
                seen[stage, thread, common.HIDDEN] = loop.hidden(block, start)
    elif thread < rows + loop.tile_keys:
        place = loop.find_key(tile, thread - rows)
        slot = (place.page * keys.shape[1] + place.offset) * keys.shape[2] + loop.kv_group
        slots[stage, thread - rows] = T.Select(place.exists, slot, -1)


@hopper_jit
def block_attention_backward_kernel(
    width: int, dtype: torch.dtype, block_size: int, hopper: bool, repeatable: bool, capped: bool = False
) -> T.PrimFunc:
    """All tensors are contiguous. ``d_cache`` has each key's gradient, then its value's, in whole lines."""
    args = common.signature(width, dtype, partial=False)
    channels = common.tile_width(width)
    summed = scatter.whole_lines(width)
    block_rows, tile_keys = tile_shape(width, hopper)
    warps = Warps(2 * block_rows, hopper and width <= 128)
    pipeline = Pipeline(warps, tile_keys, ahead=int(warps.hopper))
    lists, (rows, cache_rows) = args.counts.shape[1], T.dynamic("rows, cache_rows")
    Sums, Grid = scatter.annotations(cache_rows, 2 * summed, repeatable)

    @T.prim_func
    def block_attention_backward(
        q: args.q,
        keys: args.keys,
        values: args.values,
        starts: args.starts,
        ends: args.ends,
        table: args.table,
        entries: args.entries,
        counts: args.counts,
        d_out: args.out,
        lse: args.lse,
        delta: T.Tensor((rows,), T.float32),
        d_q: T.Tensor((rows, width), T.dtype(dtype)),
        d_cache: Sums,
        grid: Grid,
        scale: T.float32,
        cap: T.float32,
        per_sequence: T.int32,
        thread_blocks: T.int32,
    ) -> None:
        allow_wgmma(warps.hopper)
        with T.Kernel(thread_blocks, lists, threads=pipeline.threads, prelude=scatter.PRELUDE) as at:
            block, own_list = _in_turn(at[0], at[1], thread_blocks, once(T.truncdiv(lists, keys.shape[2])))
            queries = T.alloc_shared((block_rows, channels), T.dtype(dtype))
            d_mixed = T.alloc_shared((block_rows, channels), T.dtype(dtype))
            key_tiles = T.alloc_shared((2, tile_keys, channels), T.dtype(dtype))
            value_tile = T.alloc_shared((tile_keys, channels), T.dtype(dtype))
            weights = T.alloc_shared((block_rows, tile_keys), T.dtype(dtype))
            d_logits = T.alloc_shared((block_rows, tile_keys), T.dtype(dtype))
            tiles = queries, d_mixed, key_tiles, value_tile, weights, d_logits
            T.annotate_layout({tile: make_swizzled_layout(tile) for tile in tiles})
            own_rows = T.alloc_shared((1, block_rows), T.int32)
            slots = T.alloc_shared((AHEAD, tile_keys), T.int32)
            seen = T.alloc_shared((AHEAD, block_rows, common.view_bytes(tile_keys, block_size)), T.uint8)

            thread, sums, row_of = T.get_thread_binding(), scatter.Sums(d_cache, grid), staged(own_rows, 0)
            loop = common.begin_mainloop(
                args, block, own_list, 0, per_sequence, block_rows, tile_keys, block_size
            )
            if thread < block_rows:
                own_rows[0, thread] = _own_row(loop, thread)
            scheduler = scatter.join(sums, loop.tiles, pipeline.threads)

            if thread >= warps.threads:
                work = pieces(0, summed, (d_logits, queries)) + pieces(summed, summed, (weights, d_mixed))
                consume(pipeline, sums, scheduler, slots, work, channels)
            else:
                take_registers(pipeline)
                dots = T.alloc_fragment((block_rows, tile_keys), T.float32)
                d_dots = T.alloc_fragment((block_rows, tile_keys), T.float32)
                own_lse = T.alloc_fragment((block_rows,), T.float32)
                own_delta = T.alloc_fragment((block_rows,), T.float32)
                d_queries = T.alloc_fragment((block_rows, channels), T.float32)
                with when(scheduler.tiles > 0):
                    gather(queries, q, row_of, warps)
                    gather(d_mixed, d_out, row_of, warps)
                    for early in T.serial(2):
                        _look_up(loop, scheduler.tile(early), early, slots, seen)
                    warps.sync()
                    gather(key_tiles, keys, staged(slots, 0), warps, stage=(0,))
                    gather(value_tile, values, staged(slots, 0), warps)
                for row in T.Parallel(block_rows):
                    own_lse[row] = element(lse, T.max(row_of(row), 0)) * LOG2_E
                    own_delta[row] = T.if_then_else(row_of(row) >= 0, delta[row_of(row)], 0)
                T.clear(d_queries)

                for step in T.serial(scheduler.tiles):
                    stage, later = once(step % AHEAD), once((step + 1) % AHEAD)
                    warps.settle()
                    warps.start(queries, key_tiles[step % 2, :, :], dots, **PRODUCTS)
                    warps.start(d_mixed, value_tile, d_dots, **PRODUCTS)
                    gather(key_tiles, keys, staged(slots, later), warps, stage=((step + 1) % 2,))
                    warps.wait(dots, d_dots)
                    for row, key in T.Parallel(block_rows, tile_keys):
                        logit = T.tanh(dots[row, key] * (scale / cap)) if capped else dots[row, key]
                        slope = scale * (1 - logit * logit) if capped else scale
                        weight = exp2(logit * remaining_scale(scale, cap, capped) - own_lse[row])
                        visible = key % block_size < T.cast(seen[stage, row, key // block_size], T.int32)
                        hidden = T.cast(seen[stage, row, common.HIDDEN], T.int32) if loop.hides else 0
                        dots[row, key] = T.Select(T.And(visible, key >= hidden), weight, T.float32(0))
                        d_dots[row, key] = dots[row, key] * (d_dots[row, key] - own_delta[row]) * slope
                    await_room(pipeline)
                    T.copy(dots, weights)
                    T.copy(d_dots, d_logits)
                    hand_over(pipeline)
                    warps.start(d_logits, key_tiles[step % 2, :, :], d_queries, policy=BY_ROW)
                    gather(value_tile, values, staged(slots, later), warps)
                    _look_up(loop, scheduler.tile(step + 2), (step + 2) % AHEAD, slots, seen)
                    warps.wait(d_queries)

                warps.settle()
                await_room(pipeline)
                store(d_queries, queries, d_q, row_of, warps)

    return block_attention_backward

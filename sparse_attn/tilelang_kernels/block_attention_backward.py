"""The gradients of block-sparse attention, over the same kind of plan as its forward pass.

A thread block has some (query, head) rows, whose gradient stays in registers. Its warps split the work as
``_crew`` says. Compiles once per head width, dtype and block size, for Hopper and for other cards.
"""

import tilelang.language as T
import torch
from tilelang.layout import make_swizzled_layout

from sparse_attn.tilelang_kernels import _block_attention_steps as steps
from sparse_attn.tilelang_kernels import _scatter as scatter
from sparse_attn.tilelang_kernels._compile import allow_wgmma, hopper_jit
from sparse_attn.tilelang_kernels._crew import Crew, await_room, hand_over, pieces, serve, take_registers
from sparse_attn.tilelang_kernels._gather import BY_ROW, Gatherers, gather, staged, store
from sparse_attn.tilelang_kernels._ptx import element, exp2, once, when
from sparse_attn.tilelang_kernels._softmax import LOG2_E

AHEAD = 3  # tiles whose keys are known: this one and the next two
PRODUCTS = {"transpose_B": True, "policy": BY_ROW, "clear_accum": True}


def tile_shape(width: int, hopper: bool) -> tuple[int, int]:
    """Return the rows and keys of a thread block, which the card's shared memory must hold."""
    return (32, 32) if width > 128 else (128, 64) if hopper else (64, 32)


def _in_turn(
    block: T.PrimExpr, own_list: T.PrimExpr, blocks: T.PrimExpr, share: T.PrimExpr
) -> tuple[T.PrimExpr, ...]:
    """Let the ``share`` lists of a group take turns, so that a pack's blocks have contexts of like length."""
    number = once(own_list % share * blocks + block)
    return once(T.truncdiv(number, share)), once(own_list - own_list % share + number % share)


def _own_row(walk: steps.Walk, row: T.PrimExpr) -> T.PrimExpr:
    query, head, real = walk.rows.at(row)
    return T.Select(real, (walk.rows.first_query + query) * walk.args.q.shape[1] + head, -1)


@T.macro
def _look_up(walk: steps.Walk, tile: T.PrimExpr, stage: T.PrimExpr, slots: T.Buffer, seen: T.Buffer) -> None:
    """Some threads find how much of each block a row sees, and others a key each."""
    thread, rows, keys = T.get_thread_binding(), seen.shape[1], walk.args.keys
    if thread < rows:
        query, _, real = walk.rows.at(thread)
        end = once(T.Select(real, T.max(walk.args.ends[walk.rows.first_query + query], 0), 0))
        for part in T.unroll(seen.shape[2]):
            seen[stage, thread, part] = walk.visible(tile, part * walk.block_size, query, end)
    elif thread < rows + walk.tile_keys:
        place = walk.find_key(tile, thread - rows)
        slot = (place.page * keys.shape[1] + place.offset) * keys.shape[2] + walk.kv_group
        slots[stage, thread - rows] = T.Select(place.exists, slot, -1)


@hopper_jit
def block_attention_backward_kernel(
    width: int, dtype: torch.dtype, block_size: int, hopper: bool, repeatable: bool
) -> T.PrimFunc:
    """All tensors are contiguous. ``d_cache`` has each key's gradient, then its value's."""
    args = steps.signature(width, dtype, partial=False)
    block_rows, tile_keys = tile_shape(width, hopper)
    team = Gatherers(2 * block_rows, hopper and width <= 128)
    crew = Crew(team, tile_keys, ahead=int(team.hopper))
    lists, (rows, cache_rows) = args.counts.shape[1], T.dynamic("rows, cache_rows")
    Sums, Grid = scatter.annotations(cache_rows, 2 * width, repeatable)

    @T.prim_func
    def block_attention_backward(
        q: args.q,
        keys: args.keys,
        values: args.values,
        ends: args.ends,
        table: args.table,
        entries: args.entries,
        counts: args.counts,
        d_out: args.out,
        lse: args.lse,
        shifts: T.Tensor((rows,), T.float32),
        d_q: T.Tensor((rows, width), T.dtype(dtype)),
        d_cache: Sums,
        grid: Grid,
        scale: T.float32,
        per_sequence: T.int32,
        thread_blocks: T.int32,
    ) -> None:
        allow_wgmma(team.hopper)
        with T.Kernel(thread_blocks, lists, threads=crew.threads, prelude=scatter.PRELUDE) as at:
            block, own_list = _in_turn(at[0], at[1], thread_blocks, once(T.truncdiv(lists, keys.shape[2])))
            queries = T.alloc_shared((block_rows, width), T.dtype(dtype))
            d_mixed = T.alloc_shared((block_rows, width), T.dtype(dtype))
            key_tiles = T.alloc_shared((2, tile_keys, width), T.dtype(dtype))
            value_tile = T.alloc_shared((tile_keys, width), T.dtype(dtype))
            weights = T.alloc_shared((block_rows, tile_keys), T.dtype(dtype))
            d_logits = T.alloc_shared((block_rows, tile_keys), T.dtype(dtype))
            tiles = queries, d_mixed, key_tiles, value_tile, weights, d_logits
            T.annotate_layout({tile: make_swizzled_layout(tile) for tile in tiles})
            own_rows = T.alloc_shared((1, block_rows), T.int32)
            slots = T.alloc_shared((AHEAD, tile_keys), T.int32)
            seen = T.alloc_shared((AHEAD, block_rows, max(1, tile_keys // block_size)), T.uint8)

            thread, sums, row_of = T.get_thread_binding(), scatter.Sums(d_cache, grid), staged(own_rows, 0)
            walk = steps.begin_walk(args, block, own_list, 0, per_sequence, block_rows, tile_keys, block_size)
            if thread < block_rows:
                own_rows[0, thread] = _own_row(walk, thread)
            tour = scatter.join(sums, walk.tiles, crew.threads)

            if thread >= team.threads:
                work = pieces(0, (d_logits, queries)) + pieces(width, (weights, d_mixed))
                serve(crew, sums, tour, slots, work, width)
            else:
                take_registers(crew)
                dots = T.alloc_fragment((block_rows, tile_keys), T.float32)
                d_dots = T.alloc_fragment((block_rows, tile_keys), T.float32)
                own_lse = T.alloc_fragment((block_rows,), T.float32)
                own_shift = T.alloc_fragment((block_rows,), T.float32)
                d_queries = T.alloc_fragment((block_rows, width), T.float32)
                with when(tour.tiles > 0):
                    gather(queries, q, row_of, team)
                    gather(d_mixed, d_out, row_of, team)
                    for early in T.serial(2):
                        _look_up(walk, tour.tile(early), early, slots, seen)
                    team.sync()
                    gather(key_tiles, keys, staged(slots, 0), team, stage=(0,))
                    gather(value_tile, values, staged(slots, 0), team)
                for row in T.Parallel(block_rows):
                    own_lse[row] = element(lse, T.max(row_of(row), 0)) * LOG2_E
                    own_shift[row] = T.if_then_else(row_of(row) >= 0, shifts[row_of(row)], 0)
                T.clear(d_queries)

                for step in T.serial(tour.tiles):
                    stage, later = once(step % AHEAD), once((step + 1) % AHEAD)
                    team.settle()
                    team.start(queries, key_tiles[step % 2, :, :], dots, **PRODUCTS)
                    team.start(d_mixed, value_tile, d_dots, **PRODUCTS)
                    gather(key_tiles, keys, staged(slots, later), team, stage=((step + 1) % 2,))
                    team.wait(dots, d_dots)
                    for row, key in T.Parallel(block_rows, tile_keys):
                        weight = exp2(dots[row, key] * (scale * LOG2_E) - own_lse[row])
                        visible = key % block_size < T.cast(seen[stage, row, key // block_size], T.int32)
                        dots[row, key] = T.Select(visible, weight, T.float32(0))
                        d_dots[row, key] = dots[row, key] * (d_dots[row, key] - own_shift[row]) * scale
                    await_room(crew)
                    T.copy(dots, weights)
                    T.copy(d_dots, d_logits)
                    hand_over(crew)
                    team.start(d_logits, key_tiles[step % 2, :, :], d_queries, policy=BY_ROW)
                    gather(value_tile, values, staged(slots, later), team)
                    _look_up(walk, tour.tile(step + 2), (step + 2) % AHEAD, slots, seen)
                    team.wait(d_queries)

                team.settle()
                await_room(crew)
                store(d_queries, queries, d_q, row_of, team)

    return block_attention_backward

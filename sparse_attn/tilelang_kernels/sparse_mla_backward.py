"""The gradients of sparse MLA: a thread block takes one query and a block of its heads.

Its warps split the work as ``_crew`` says. The queries' gradient stays in registers, over half of Hopper's.
Compiles once per tile shape, for any head count and k.
"""

from typing import NamedTuple

import tilelang.language as T
from tilelang.layout import make_swizzled_layout

from sparse_attn.layout import KEY_DIM, LATENT_DIM, ROPE_DIM
from sparse_attn.tilelang_kernels import _scatter as scatter
from sparse_attn.tilelang_kernels._compile import hopper_jit
from sparse_attn.tilelang_kernels._crew import Crew, await_room, hand_over, pieces, serve, take_registers
from sparse_attn.tilelang_kernels._gather import (
    BY_COLUMN,
    Gatherers,
    gather,
    head_rows,
    listed,
    staged,
    store,
)
from sparse_attn.tilelang_kernels._ptx import exp2, once
from sparse_attn.tilelang_kernels._softmax import LOG2_E

SPAN = 128  # channels of a GEMM. Longer ones keep more of the keys' addresses than the registers hold
PRODUCTS = {"transpose_B": True, "policy": BY_COLUMN}


class Shape(NamedTuple):
    heads: int
    keys: int
    threads: int  # that gather


WIDE, NARROW = Shape(64, 64, 256), Shape(16, 32, 128)


@hopper_jit
def sparse_mla_backward_kernel(wide: bool, capped: bool, repeatable: bool) -> T.PrimFunc:
    block_heads, keys, threads = WIDE if wide else NARROW
    team = Gatherers(threads, wide)
    crew = Crew(team, keys)
    tokens, rows, k, slot_count = T.dynamic("tokens, rows, k, slot_count")
    Sums, Grid = scatter.annotations(slot_count, KEY_DIM, repeatable)

    @T.prim_func
    def sparse_mla_backward(
        q: T.Tensor((rows, KEY_DIM), T.bfloat16),
        kv: T.Tensor((slot_count, KEY_DIM), T.bfloat16),
        indices: T.Tensor((tokens, k), T.int32),
        counts: T.Tensor((tokens,), T.int32),
        d_out: T.Tensor((rows, LATENT_DIM), T.bfloat16),
        lse: T.Tensor((rows,), T.float32),
        shifts: T.Tensor((rows,), T.float32),
        d_q: T.Tensor((rows, KEY_DIM), T.bfloat16),
        d_kv: Sums,
        grid: Grid,
        scale: T.float32,
        cap: T.float32,
        heads: T.int32,
    ) -> None:
        head_blocks = T.ceildiv(heads, block_heads)
        with T.Kernel(tokens * head_blocks, threads=crew.threads, prelude=scatter.PRELUDE) as block:
            q_latent = T.alloc_shared((block_heads, LATENT_DIM), T.bfloat16)
            q_rope = T.alloc_shared((block_heads, ROPE_DIM), T.bfloat16)
            d_mixed = T.alloc_shared((block_heads, LATENT_DIM), T.bfloat16)
            latent = T.alloc_shared((keys, LATENT_DIM), T.bfloat16)
            rope = T.alloc_shared((keys, ROPE_DIM), T.bfloat16)
            weights = T.alloc_shared((block_heads, keys), T.bfloat16)
            d_logits = T.alloc_shared((block_heads, keys), T.bfloat16)
            tiles = q_latent, q_rope, d_mixed, latent, rope, weights, d_logits
            T.annotate_layout({tile: make_swizzled_layout(tile) for tile in tiles})
            slots = T.alloc_shared((2, keys), T.int32, scope="shared")

            thread, sums = T.get_thread_binding(), scatter.Sums(d_kv, grid)
            token = once(T.truncdiv(block, head_blocks))
            row_of = head_rows(token, once((block - token * head_blocks) * block_heads), heads)
            count = once(counts[token])
            tour = scatter.join(sums, T.ceildiv(count, keys), crew.threads)

            if thread >= threads:
                of_latent = pieces(0, (d_logits, q_latent), (weights, d_mixed))
                serve(crew, sums, tour, slots, of_latent + pieces(LATENT_DIM, (d_logits, q_rope)), ROPE_DIM)
            else:
                take_registers(crew)
                dots = T.alloc_fragment((block_heads, keys), T.float32)
                d_dots = T.alloc_fragment((block_heads, keys), T.float32)
                own_lse = T.alloc_fragment((block_heads,), T.float32)
                own_shift = T.alloc_fragment((block_heads,), T.float32)
                d_q_latent = T.alloc_fragment((block_heads, LATENT_DIM), T.float32)
                d_q_rope = T.alloc_fragment((block_heads, ROPE_DIM), T.float32)
                slots[0, thread % keys] = listed(indices, token, tour.tile(0) * keys + thread % keys, count)
                gather(q_latent, q, row_of, team)
                gather(q_rope, q, row_of, team, LATENT_DIM)
                gather(d_mixed, d_out, row_of, team)
                team.sync()
                gather(latent, kv, staged(slots, 0), team)
                gather(rope, kv, staged(slots, 0), team, LATENT_DIM)
                for h in T.Parallel(block_heads):
                    own_lse[h] = T.if_then_else(row_of(h) >= 0, lse[row_of(h)] * LOG2_E, 0)
                    own_shift[h] = T.if_then_else(row_of(h) >= 0, shifts[row_of(h)], 0)
                T.clear(d_q_latent)
                T.clear(d_q_rope)

                for step in T.serial(tour.tiles):
                    ahead = listed(indices, token, tour.tile(step + 1) * keys + thread % keys, count)
                    left = once(count - tour.tile(step) * keys)
                    team.settle()
                    T.clear(d_dots)
                    team.start(q_rope, rope, dots, clear_accum=True, **PRODUCTS)
                    for at in T.serial(0, LATENT_DIM, SPAN):
                        team.start(q_latent[:, at : at + SPAN], latent[:, at : at + SPAN], dots, **PRODUCTS)
                        team.start(d_mixed[:, at : at + SPAN], latent[:, at : at + SPAN], d_dots, **PRODUCTS)
                    team.wait(dots, d_dots)
                    for h, key in T.Parallel(block_heads, keys):
                        logit = T.tanh(dots[h, key] * (scale / cap)) if capped else dots[h, key]
                        slope = scale * (1 - logit * logit) if capped else scale
                        weight = exp2(logit * ((cap if capped else scale) * LOG2_E) - own_lse[h])
                        dots[h, key] = T.Select(key < left, weight, T.float32(0))
                        d_dots[h, key] = dots[h, key] * (d_dots[h, key] - own_shift[h]) * slope
                    await_room(crew)
                    T.copy(dots, weights)
                    T.copy(d_dots, d_logits)
                    if thread < keys:
                        slots[(step + 1) % 2, thread] = ahead
                    hand_over(crew)
                    team.start(d_logits, rope, d_q_rope, policy=BY_COLUMN)
                    team.start(d_logits, latent, d_q_latent, policy=BY_COLUMN)
                    team.wait(d_q_rope, d_q_latent)
                    team.sync()
                    gather(latent, kv, staged(slots, (step + 1) % 2), team)
                    gather(rope, kv, staged(slots, (step + 1) % 2), team, LATENT_DIM)

                team.settle()
                await_room(crew)
                store(d_q_latent, q_latent, d_q, row_of, team)
                store(d_q_rope, q_rope, d_q, row_of, team, LATENT_DIM)

    return sparse_mla_backward

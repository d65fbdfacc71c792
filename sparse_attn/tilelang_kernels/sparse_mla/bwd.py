"""The gradients of sparse MLA: a thread block takes one query and a block of its heads.

Its warps split the work as ``pipeline`` says. The queries' gradient stays in registers, over half of
Hopper's. Compiles once per width and tile shape, for any head count and k.
"""

from typing import NamedTuple

import tilelang.language as T
from tilelang.layout import make_swizzled_layout

from sparse_attn.layout import LATENT_DIM, ROPE_DIM
from sparse_attn.tilelang_kernels.backward import atomic_scatter as scatter
from sparse_attn.tilelang_kernels.backward.gather import (
    BY_COLUMN,
    RowOf,
    Warps,
    gather,
    head_rows,
    listed,
    staged,
    store,
)
from sparse_attn.tilelang_kernels.backward.pipeline import (
    Pipeline,
    await_room,
    consume,
    hand_over,
    pieces,
    take_registers,
)
from sparse_attn.tilelang_kernels.primitives.online_softmax import LOG2_E, remaining_scale
from sparse_attn.tilelang_kernels.primitives.ptx import exp2, once
from sparse_attn.tilelang_kernels.runtime.jit import hopper_jit
from sparse_attn.tilelang_kernels.sparse_mla import list_union
from sparse_attn.tilelang_kernels.sparse_mla.common import Rows

SPAN = 128  # channels of a GEMM. Longer ones keep more of the keys' addresses than the registers hold
PRODUCTS = {"transpose_B": True, "policy": BY_COLUMN}


class Shape(NamedTuple):
    heads: int
    keys: int
    threads: int  # that gather


WIDE, NARROW = Shape(64, 64, 256), Shape(16, 32, 128)


@T.macro
def _gather_keys(latent: T.Buffer, rope: T.Buffer, kv: T.Buffer, row_of: RowOf, warps: Warps) -> None:
    gather(latent, kv, row_of, warps)
    if int(kv.shape[1]) > int(latent.shape[1]):
        gather(rope, kv, row_of, warps, int(latent.shape[1]))


@hopper_jit
def sparse_mla_backward_kernel(
    cache: Rows, wide: bool, capped: bool, repeatable: bool, united: bool = False
) -> T.PrimFunc:
    """If ``united``, the wide kernel takes the groups with a ``list_union``, and the narrow one the rest."""
    block_heads, keys, threads = WIDE if wide else NARROW
    width, has_rope = cache.latent, cache.rope > 0
    warps = Warps(threads, wide)
    pipeline = Pipeline(warps, keys)
    tokens, rows, k, slot_count = T.dynamic("tokens, rows, k, slot_count")
    masked = united and wide
    Members = list_union.members_annotation(tokens) if masked else T.int32
    UnionEnds = T.Tensor((T.dynamic("groups"),), T.int32) if united and not wide else T.int32
    Sums, Grid = scatter.annotations(slot_count, cache.width, repeatable)

    @T.prim_func
    def sparse_mla_backward(
        q: T.Tensor((rows, cache.width), T.bfloat16),
        kv: T.Tensor((slot_count, cache.width), T.bfloat16),
        indices: T.Tensor((tokens, k), T.int32),
        counts: T.Tensor((tokens,), T.int32),
        d_out: T.Tensor((rows, width), T.bfloat16),
        lse: T.Tensor((rows,), T.float32),
        delta: T.Tensor((rows,), T.float32),
        d_q: T.Tensor((rows, cache.width), T.bfloat16),
        d_kv: Sums,
        grid: Grid,
        scale: T.float32,
        cap: T.float32,
        heads: T.int32,
        members: Members,
        union_ends: UnionEnds,
    ) -> None:
        head_blocks = T.ceildiv(heads, block_heads)
        with T.Kernel(tokens * head_blocks, threads=pipeline.threads, prelude=scatter.PRELUDE) as block:
            if not wide and width <= LATENT_DIM:  # one block alone leaves the atomic units idle
                T.annotate_min_blocks_per_sm(2)
            q_latent = T.alloc_shared((block_heads, width), T.bfloat16)
            q_rope = T.alloc_shared((block_heads, ROPE_DIM), T.bfloat16)
            d_mixed = T.alloc_shared((block_heads, width), T.bfloat16)
            latent = T.alloc_shared((keys, width), T.bfloat16)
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
            if united:
                list_union.exit_if(count == 0 if wide else union_ends[token // list_union.GROUP] > 0)
            scheduler = scatter.join(sums, T.ceildiv(count, keys), pipeline.threads)

            if thread >= threads:
                of_latent = pieces(0, width, (d_logits, q_latent), (weights, d_mixed))
                of_rope = pieces(width, cache.rope, (d_logits, q_rope))
                consume(pipeline, sums, scheduler, slots, of_latent + of_rope, ROPE_DIM)
            else:
                take_registers(pipeline)
                dots = T.alloc_fragment((block_heads, keys), T.float32)
                d_dots = T.alloc_fragment((block_heads, keys), T.float32)
                own_lse = T.alloc_fragment((block_heads,), T.float32)
                own_delta = T.alloc_fragment((block_heads,), T.float32)
                own_members = T.alloc_fragment((block_heads,), T.int32) if masked else None
                d_q_latent = T.alloc_fragment((block_heads, width), T.float32)
                d_q_rope = T.alloc_fragment((block_heads, ROPE_DIM), T.float32)
                slots[0, thread % keys] = listed(
                    indices, token, scheduler.tile(0) * keys + thread % keys, count
                )
                gather(q_latent, q, row_of, warps)
                if has_rope:
                    gather(q_rope, q, row_of, warps, width)
                gather(d_mixed, d_out, row_of, warps)
                warps.sync()
                _gather_keys(latent, rope, kv, staged(slots, 0), warps)
                for h in T.Parallel(block_heads):
                    own_lse[h] = T.if_then_else(row_of(h) >= 0, lse[row_of(h)] * LOG2_E, 0)
                    own_delta[h] = T.if_then_else(row_of(h) >= 0, delta[row_of(h)], 0)
                T.clear(d_q_latent)
                if has_rope:
                    T.clear(d_q_rope)

                for step in T.serial(scheduler.tiles):
                    ahead = listed(indices, token, scheduler.tile(step + 1) * keys + thread % keys, count)
                    tile = scheduler.tile(step)
                    left = once(count - tile * keys)
                    if masked:  # a warpgroup has one word's keys
                        for h in T.Parallel(block_heads):
                            own_members[h] = members[
                                token, tile * 2 + thread // 128, list_union.query_of(h, heads)
                            ]
                    warps.settle()
                    T.clear(d_dots)
                    if has_rope:
                        warps.start(q_rope, rope, dots, clear_accum=True, **PRODUCTS)
                    else:
                        T.clear(dots)
                    for at in T.serial(0, width, SPAN):
                        warps.start(q_latent[:, at : at + SPAN], latent[:, at : at + SPAN], dots, **PRODUCTS)
                        warps.start(d_mixed[:, at : at + SPAN], latent[:, at : at + SPAN], d_dots, **PRODUCTS)
                    warps.wait(dots, d_dots)
                    for h, key in T.Parallel(block_heads, keys):
                        logit = T.tanh(dots[h, key] * (scale / cap)) if capped else dots[h, key]
                        slope = scale * (1 - logit * logit) if capped else scale
                        weight = exp2(logit * remaining_scale(scale, cap, capped) - own_lse[h])
                        listed_here = own_members[h] >> key % 32 & 1 != 0 if masked else key < left
                        dots[h, key] = T.Select(listed_here, weight, T.float32(0))
                        d_dots[h, key] = dots[h, key] * (d_dots[h, key] - own_delta[h]) * slope
                    await_room(pipeline)
                    T.copy(dots, weights)
                    T.copy(d_dots, d_logits)
                    if thread < keys:
                        slots[(step + 1) % 2, thread] = ahead
                    hand_over(pipeline)
                    if has_rope:
                        warps.start(d_logits, rope, d_q_rope, policy=BY_COLUMN)
                    warps.start(d_logits, latent, d_q_latent, policy=BY_COLUMN)
                    warps.wait(*([d_q_rope] if has_rope else []), d_q_latent)
                    warps.sync()
                    _gather_keys(latent, rope, kv, staged(slots, (step + 1) % 2), warps)

                warps.settle()
                await_room(pipeline)
                store(d_q_latent, q_latent, d_q, row_of, warps)
                if has_rope:
                    store(d_q_rope, q_rope, d_q, row_of, warps, width)

    return sparse_mla_backward

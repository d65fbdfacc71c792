"""Sparse MLA on ``mma.sync`` and ``cp.async``: for cards before Hopper, and for few heads on any card.

A thread block takes one query, 16 heads and one split of the query's keys, in double-buffered tiles of 32.
Each of its four warps owns a quarter of the channels, of the queries and of the output alike, in
registers. The warps add up their partial logits through shared memory, and each then runs the same softmax.
The 80 KB of shared memory fit every card since Ampere, and twice on Hopper.

Compiles once per cache format, for any head count and k.
"""

import tilelang.language as T
from tilelang.layout import make_swizzled_layout

from sparse_attn.layout import LATENT_DIM, ROPE_DIM
from sparse_attn.tilelang_kernels import _mla_steps as steps
from sparse_attn.tilelang_kernels import _mma as mma
from sparse_attn.tilelang_kernels import _softmax as softmax
from sparse_attn.tilelang_kernels._compile import portable_jit
from sparse_attn.tilelang_kernels._grid import follow
from sparse_attn.tilelang_kernels._ptx import PRELUDE, once
from sparse_attn.tilelang_kernels._warp import ballot

HEADS = 16
KEYS = 32
STAGES = 2
WARPS = 4
CHANNELS = LATENT_DIM // WARPS  # and 16 of the RoPE part


@T.macro
def _refill(walk: steps.Walk, tile: T.PrimExpr) -> None:
    if tile < walk.tiles:
        steps.gather_keys(walk, tile % STAGES)
    T.ptx_commit_group()
    steps.fetch_slots(walk, tile + 1)


@T.macro
def _add_across_warps(logits: T.Buffer, partials: T.Buffer, warp: T.PrimExpr, lane: T.PrimExpr) -> None:
    """Every warp adds in the same order, so all get the same bits."""
    for j in T.unroll(KEYS // 8):
        for i in T.vectorized(4):
            partials[warp, j, lane, i] = logits[4 * j + i]
    T.sync_threads()
    T.clear(logits)
    for other in T.unroll(WARPS):
        for j in T.unroll(KEYS // 8):
            for i in T.vectorized(4):
                logits[4 * j + i] += partials[other, j, lane, i]


@portable_jit
def sparse_mla_portable_kernel(packed: bool, partial: bool, capped: bool) -> T.PrimFunc:
    args = steps.signature(packed, partial)
    splits, tokens, heads = args.lse.shape

    @T.prim_func
    def sparse_mla_portable(
        q: args.q,
        kv: args.kv,
        indices: args.indices,
        out: args.out,
        lse: args.lse,
        scale: T.float32,
        cap: T.float32,
    ) -> None:
        with T.Kernel(tokens * T.ceildiv(heads, HEADS), splits, threads=32 * WARPS, prelude=PRELUDE) as (
            block,
            split,
        ):
            latent = T.alloc_shared((STAGES, KEYS, LATENT_DIM), T.bfloat16)
            rope = T.alloc_shared((STAGES, KEYS, ROPE_DIM), T.bfloat16)
            partials = T.alloc_shared((WARPS, KEYS // 8, 32, 4), T.float32)
            T.annotate_layout({tile: make_swizzled_layout(tile) for tile in (latent, rope)})
            q_held = T.alloc_local((CHANNELS // 2 + 8,), T.bfloat16)
            logits = T.alloc_local((KEYS // 2,), T.float32)
            result = T.alloc_local((CHANNELS // 2,), T.float32)
            slots = T.alloc_local((2,), T.int32)
            state = softmax.allocate()

            T.assume(q.strides[0] % 8 == 0)
            T.assume(q.strides[1] % 8 == 0)
            thread = T.get_thread_binding()
            warp, lane = thread // 32, thread % 32
            follow()
            token, first_head, first_key, tiles = steps.locate(args, block, split, splits, HEADS, KEYS)
            walk = steps.Walk(kv, indices, latent, rope, slots, token, first_key, tiles, thread)

            steps.fetch_slots(walk, 0)
            for word in T.unroll(CHANNELS // 4 + 4):
                head = T.min(first_head + word % 2 * 8 + lane // 4, heads - 1)  # spare rows repeat the last
                first = T.Select(word < CHANNELS // 4, warp * CHANNELS, LATENT_DIM - CHANNELS + warp * 16)
                for i in T.vectorized(2):
                    q_held[2 * word + i] = q[token, head, first + word // 2 * 8 + lane % 4 * 2 + i]
            for tile in T.serial(STAGES):
                _refill(walk, tile)
            softmax.begin(state)
            T.clear(result)

            for tile in T.serial(tiles):
                stage = tile % STAGES
                slot = once(walk.slot(tile, lane))
                T.ptx_wait_group(STAGES - 1)
                if packed:
                    steps.widen_keys(walk, stage)
                T.sync_threads()
                T.clear(logits)
                for step in T.unroll(CHANNELS // 16):
                    mma.add_dots(logits, q_held, step * 8, latent, stage, warp * CHANNELS + step * 16, lane)
                mma.add_dots(logits, q_held, CHANNELS // 2, rope, stage, warp * 16, lane)
                _add_across_warps(logits, partials, warp, lane)
                steps.apply_cap(logits, scale, cap, capped)
                valid = ballot(walk.in_cache(slot))
                if once(~valid != 0):
                    softmax.keep_columns(logits, 0, valid, lane)
                softmax.step(state, logits, steps.softmax_scale(scale, cap, capped))
                if softmax.any_rescaled(state.rescale[0], state.rescale[1]):
                    softmax.rescale_rows(state, result)
                mma.add_values(result, logits, latent, stage, warp * CHANNELS, lane)
                T.sync_threads()
                _refill(walk, tile + STAGES)

            softmax.finish(state)
            softmax.rescale_rows(state, result)
            for r in T.unroll(2):
                head = first_head + 8 * r + lane // 4
                if head < heads:
                    for j in T.unroll(CHANNELS // 8):
                        for i in T.vectorized(2):
                            out[split, token, head, warp * CHANNELS + j * 8 + lane % 4 * 2 + i] = result[
                                4 * j + 2 * r + i
                            ]
                    if warp == 0 and lane % 4 == 0:
                        lse[split, token, head] = state.peak[r]

    return sparse_mla_portable

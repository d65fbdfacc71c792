"""Sparse MLA on ``mma.sync`` and ``cp.async``: for cards before Hopper, and for few heads on any card.

A thread block takes one query, 16 heads and one split of the query's keys, in double-buffered tiles
of 32. Its 92 KB of shared memory fit every card since Ampere, and twice on Hopper.
Compiles once per cache format, for any head count and k.
"""

import tilelang.language as T
from tilelang.layout import make_swizzled_layout

from sparse_attn.layout import LATENT_DIM, ROPE_DIM
from sparse_attn.tilelang_kernels import _mla_steps as steps
from sparse_attn.tilelang_kernels._compile import portable_jit
from sparse_attn.tilelang_kernels._ptx import PRELUDE

HEADS = 16
KEYS = 32
STAGES = 2
THREADS = 128
BARRIER = 15
BY_COLUMN = T.GemmWarpPolicy.FullCol


@T.macro
def _refill(walk: steps.Walk, tile: T.PrimExpr) -> None:
    if tile < walk.tiles:
        steps.gather_keys(walk, tile % STAGES)
    T.ptx_commit_group()
    steps.fetch_slots(walk, tile + 1)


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
        with T.Kernel(tokens * T.ceildiv(heads, HEADS), splits, threads=THREADS, prelude=PRELUDE) as (
            block,
            split,
        ):
            latent = T.alloc_shared((STAGES, KEYS, LATENT_DIM), T.bfloat16)
            rope = T.alloc_shared((STAGES * KEYS, ROPE_DIM), T.bfloat16)
            q_latent = T.alloc_shared((1, HEADS, LATENT_DIM), T.bfloat16)
            q_rope = T.alloc_shared((HEADS, ROPE_DIM), T.bfloat16)
            weights = T.alloc_shared((HEADS, KEYS), T.bfloat16)
            T.annotate_layout({tile: make_swizzled_layout(tile) for tile in (latent, rope, q_latent, q_rope)})

            logits = T.alloc_fragment((HEADS, KEYS), T.float32)
            sums = T.alloc_fragment((HEADS, KEYS), T.float32)  # reduced across warps only once, at the end
            peak = T.alloc_fragment((HEADS,), T.float32)
            rescale = T.alloc_fragment((HEADS,), T.float32)
            total = T.alloc_fragment((HEADS,), T.float32)
            result = T.alloc_fragment((HEADS, LATENT_DIM), T.float32)
            slots = T.alloc_local((2,), T.int32)

            thread = T.get_thread_binding()
            token, first_head, first_key, tiles = steps.locate(args, block, split, HEADS, KEYS)
            walk = steps.Walk(kv, indices, latent, rope, slots, token, first_key, tiles, thread)

            steps.fetch_slots(walk, 0)
            steps.gather_queries(walk, q, first_head, q_latent, 0, q_rope)
            for tile in T.serial(STAGES):
                _refill(walk, tile)
            T.fill(peak, steps.LOWEST)
            T.clear(sums)
            T.clear(result)

            for tile in T.serial(tiles):
                stage = tile % STAGES
                slot = walk.slot(tile, thread % 32)
                T.ptx_wait_group(STAGES - 1)
                if packed:
                    steps.widen_keys(walk, stage)
                T.sync_threads()
                T.gemm(
                    q_rope,
                    rope[stage * KEYS : (stage + 1) * KEYS, :],
                    logits,
                    transpose_B=True,
                    policy=BY_COLUMN,
                    clear_accum=True,
                )
                T.gemm(q_latent[0, :, :], latent[stage, :, :], logits, transpose_B=True, policy=BY_COLUMN)
                valid = T.cast(T.ballot(walk.in_cache(slot)), T.uint32)
                for h, n in T.Parallel(HEADS, KEYS):
                    logit = steps.log2_logit(logits[h, n], scale, cap, capped)
                    logits[h, n] = T.Select(valid >> n & 1 != 0, logit, -T.infinity(T.float32))
                steps.softmax_step(logits, peak, rescale)
                T.copy(logits, weights)
                for h, n in T.Parallel(HEADS, KEYS):
                    sums[h, n] = sums[h, n] * rescale[h] + logits[h, n]
                for h, d in T.Parallel(HEADS, LATENT_DIM):
                    result[h, d] *= rescale[h]
                T.sync_threads()
                T.gemm(weights, latent[stage, :, :], result, policy=BY_COLUMN)
                T.sync_threads()
                _refill(walk, tile + STAGES)

            T.ptx_wait_group(0)
            T.reduce_sum(sums, total, dim=1)
            for h in T.Parallel(HEADS):
                rescale[h] = steps.normalizer(total[h])
                if first_head + h < heads:
                    lse[split, token, first_head + h] = steps.natural_lse(peak[h], total[h])
            for h, d in T.Parallel(HEADS, LATENT_DIM):
                result[h, d] *= rescale[h]
            steps.store_rows(walk, result, out, split, first_head, BARRIER)

    return sparse_mla_portable

"""Sparse MLA on Hopper: a thread block takes one query, 64 heads and one split of the query's keys.

Three warpgroups pass 64-key tiles round a ring of three stages:

- The scorer keeps the queries' latents in registers, which halves its shared-memory reads and frees the
  room for the third stage. It writes a tile's probabilities over that tile's RoPE part, dead by then.
- Two accumulators own 256 output channels each. When they have applied a tile's probabilities they
  refill its stage, and widen the next tile if the cache is packed.

So a tile's softmax hides under the previous tile's GEMM, and up to two gathers are in flight.
Compiles once per cache format, for any head count and k.
"""

import tilelang.language as T
from tilelang.layout import make_swizzled_layout

from sparse_attn.layout import LATENT_DIM, ROPE_DIM
from sparse_attn.tilelang_kernels import _mla_steps as steps
from sparse_attn.tilelang_kernels import _wgmma as wgmma
from sparse_attn.tilelang_kernels._compile import hopper_jit
from sparse_attn.tilelang_kernels._ptx import PRELUDE

HEADS = 64
KEYS = 64
STAGES = 3
QUERY_STAGE = STAGES - 1  # the queries pass through it on their way to registers
STEP = 16  # channels in a GEMM step
HELD = LATENT_DIM // STEP - 1  # steps of the queries kept in registers: the last would not fit
SCORERS, ACCUMULATORS = 128, 256  # threads
THREADS = SCORERS + ACCUMULATORS
SCORER_BARRIER, ACCUMULATOR_BARRIER, QUERY_BARRIER, DONE_BARRIER, TOTAL_BARRIER = 15, 14, 13, 12, 11


@T.macro
def _refill(walk: steps.Walk, tile: T.PrimExpr, loaded: T.Buffer) -> None:
    """Start gathering ``tile``. A bfloat16 tile announces itself when it lands."""
    if tile < walk.tiles:
        steps.gather_keys(walk, tile % STAGES)
        if not walk.packed:
            T.cp_async_barrier_noinc(loaded[tile % STAGES])
    if walk.packed:
        T.ptx_commit_group()
    steps.fetch_slots(walk, tile + 1)


@T.macro
def _widen(walk: steps.Walk, tile: T.PrimExpr, loaded: T.Buffer) -> None:
    """Widen and announce a packed ``tile``, while the next is still in flight."""
    if tile < walk.tiles:
        T.ptx_wait_group(1)
        steps.widen_keys(walk, tile % STAGES)
        T.barrier_arrive(loaded[tile % STAGES])


@T.macro
def _hold_queries(latent: T.Buffer, q_held: T.Buffer, q_tail: T.Buffer, thread: T.PrimExpr) -> None:
    """Move the queries out of their stage: into registers, but for the last step."""
    row = thread // 32 * 16 + thread % 16
    column = thread % 32 // 16 * 8
    for step in T.unroll(HELD):
        T.ptx_ldmatrix(
            T.bool(False),
            4,
            T.access_ptr(latent[QUERY_STAGE, row, step * STEP + column], "r", 8),
            T.access_ptr(q_held[step * 8], "w", 8),
        )
    for i in T.vectorized(8):
        q_tail[row, column + i] = latent[QUERY_STAGE, row, HELD * STEP + column + i]
    T.sync_threads(SCORER_BARRIER, SCORERS)


def _step_bytes(step: T.PrimExpr) -> T.PrimExpr:
    """Where a step starts in a stage, which is stored as panels of 128-byte rows."""
    return step // 4 * (KEYS * 128) + step % 4 * wgmma.STEP_BYTES


@T.macro
def _add_latent_dots(
    logits: T.Buffer, q_held: T.Buffer, q_tail: T.Buffer, latent: T.Buffer, stage: T.PrimExpr
) -> None:
    tail, keys = T.alloc_wgmma_desc(), T.alloc_wgmma_desc()
    wgmma.describe(tail, q_tail, wgmma.STEP_BYTES, 0)
    wgmma.describe(keys, latent, 128, stage * (KEYS * LATENT_DIM * 2))
    T.warpgroup_arrive()
    for step in T.unroll(HELD):
        wgmma.step_from_registers(logits, KEYS, q_held, step * 8, keys, _step_bytes(step))
    wgmma.step_from_shared(logits, KEYS, "bfloat16", tail, 0, keys, _step_bytes(HELD), 1)
    T.warpgroup_commit_batch()


@hopper_jit
def sparse_mla_hopper_kernel(packed: bool, partial: bool, capped: bool) -> T.PrimFunc:
    args = steps.signature(packed, partial)
    splits, tokens, heads = args.lse.shape

    @T.prim_func
    def sparse_mla_hopper(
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
            q_rope = T.alloc_shared((HEADS, ROPE_DIM), T.bfloat16)
            q_tail = T.alloc_shared((HEADS, STEP), T.bfloat16)
            factors = T.alloc_shared((STAGES, HEADS), T.float32, scope="shared")  # in the barriers' kilobyte
            q_loaded = T.alloc_barrier([ACCUMULATORS])
            loaded = T.alloc_barrier([ACCUMULATORS] * STAGES)
            scored = T.alloc_barrier([SCORERS] * STAGES)
            T.annotate_layout({tile: make_swizzled_layout(tile) for tile in (latent, rope, q_rope, q_tail)})

            q_held = T.alloc_local((HELD * 8,), T.bfloat16)
            logits = T.alloc_fragment((HEADS, KEYS), T.float32)
            peak = T.alloc_fragment((HEADS,), T.float32)
            rescale = T.alloc_fragment((HEADS,), T.float32)
            total = T.alloc_fragment((HEADS,), T.float32)
            result = T.alloc_fragment((HEADS, LATENT_DIM), T.float32)
            slots = T.alloc_local((2,), T.int32)

            thread = T.get_thread_binding()
            token, first_head, first_key, tiles = steps.locate(args, block, split, HEADS, KEYS)
            walk = steps.Walk(kv, indices, latent, rope, slots, token, first_key, tiles, thread)
            if partial:
                T.pdl_trigger()

            if thread >= ACCUMULATORS:
                T.inc_max_nreg(184)
                T.fill(peak, steps.LOWEST)
                T.clear(total)
                T.barrier_wait(q_loaded[0], 0)
                _hold_queries(latent, q_held, q_tail, thread - ACCUMULATORS)
                T.named_barrier_arrive(QUERY_BARRIER, THREADS)
                for tile in T.serial(tiles):
                    stage = tile % STAGES
                    T.barrier_wait(loaded[stage], tile // STAGES % 2)
                    T.fence_proxy_async()
                    for half in T.unroll(2):
                        slots[half] = walk.slot(tile, half * 32 + thread % 32)
                    T.wgmma_gemm(
                        q_rope,
                        rope[stage * KEYS : (stage + 1) * KEYS, :],
                        logits,
                        transpose_B=True,
                        clear_accum=True,
                    )
                    _add_latent_dots(logits, q_held, q_tail, latent, stage)
                    low = T.cast(T.ballot(walk.in_cache(slots[0])), T.uint32)
                    high = T.cast(T.ballot(walk.in_cache(slots[1])), T.uint32)
                    T.wait_wgmma(0)
                    T.warpgroup_fence_operand(logits, num_regs=HEADS * KEYS // SCORERS)

                    for h, n in T.Parallel(HEADS, KEYS):
                        logits[h, n] = steps.log2_logit(logits[h, n], scale, cap, capped)
                    if ~(low & high) != 0:
                        for h, n in T.Parallel(HEADS, KEYS):
                            valid = T.Select(n < 32, low, high) >> (n % 32) & 1
                            logits[h, n] = T.Select(valid != 0, logits[h, n], -T.infinity(T.float32))
                    steps.softmax_step(logits, peak, rescale)
                    T.sync_threads(SCORER_BARRIER, SCORERS)  # every warp has read the RoPE part
                    T.copy(logits, rope[stage * KEYS : (stage + 1) * KEYS, :])
                    T.copy(rescale, factors[stage, :])
                    T.fence_proxy_async()
                    T.barrier_arrive(scored[stage])
                    for h in T.Parallel(HEADS):
                        total[h] *= rescale[h]
                    T.reduce_sum(logits, total, dim=1, clear=False)

                for h in T.Parallel(HEADS):
                    rescale[h] = steps.normalizer(total[h])
                    if first_head + h < heads:
                        lse[split, token, first_head + h] = steps.natural_lse(peak[h], total[h])
                T.sync_threads(DONE_BARRIER, THREADS)
                T.copy(rescale, factors[0, :])
                T.named_barrier_arrive(TOTAL_BARRIER, THREADS)
            else:
                T.dec_max_nreg(160)
                steps.fetch_slots(walk, 0)
                steps.gather_queries(walk, q, first_head, latent, QUERY_STAGE, q_rope)
                T.cp_async_barrier_noinc(q_loaded[0])
                for tile in T.serial(STAGES):
                    if tile == QUERY_STAGE:
                        T.sync_threads(QUERY_BARRIER, THREADS)
                    _refill(walk, tile, loaded)
                    if packed and tile > 0:
                        _widen(walk, tile - 1, loaded)

                T.clear(result)
                for tile in T.serial(tiles):
                    stage = tile % STAGES
                    T.barrier_wait(scored[stage], tile // STAGES % 2)
                    for h, d in T.Parallel(HEADS, LATENT_DIM):
                        result[h, d] *= factors[stage, h]
                    T.gemm(
                        rope[stage * KEYS : (stage + 1) * KEYS, :],
                        latent[stage, :, :],
                        result,
                        policy=T.GemmWarpPolicy.FullCol,
                    )
                    T.sync_threads(ACCUMULATOR_BARRIER, ACCUMULATORS)
                    _refill(walk, tile + STAGES, loaded)
                    if packed:
                        _widen(walk, tile + STAGES - 1, loaded)

                T.named_barrier_arrive(DONE_BARRIER, THREADS)
                T.sync_threads(TOTAL_BARRIER, THREADS)
                for h, d in T.Parallel(HEADS, LATENT_DIM):
                    result[h, d] *= factors[0, h]
                steps.store_rows(walk, result, out, split, first_head, ACCUMULATOR_BARRIER)

    return sparse_mla_hopper

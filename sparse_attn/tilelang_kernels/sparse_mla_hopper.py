"""Sparse MLA on Hopper: a thread block takes one query, 64 heads and one split of the query's keys.

Three warpgroups pass 64-key tiles round a ring of three stages:

- The scorer keeps the queries' latents in registers, which halves its shared-memory reads and frees the
  room for the third stage. It writes a tile's weights over that tile's RoPE part, dead by then.
- Two accumulators own 256 output channels each. When they have applied a tile's weights they refill its
  stage. If the cache is packed, they widen a later tile while their GEMM runs.

The splits of a decode step can form a cluster, and then merge themselves (``_mla_parts``).
Compiles once per cache format and cluster size, for any head count and k.
"""

import tilelang.language as T
from tilelang.layout import make_swizzled_layout

from sparse_attn.layout import LATENT_DIM, ROPE_DIM
from sparse_attn.tilelang_kernels import _mla_parts as mla_parts
from sparse_attn.tilelang_kernels import _mla_steps as steps
from sparse_attn.tilelang_kernels import _softmax as softmax
from sparse_attn.tilelang_kernels import _wgmma as wgmma
from sparse_attn.tilelang_kernels._compile import hopper_jit
from sparse_attn.tilelang_kernels._grid import follow
from sparse_attn.tilelang_kernels._mla_parts import PRELUDE
from sparse_attn.tilelang_kernels._mla_steps import CHUNK
from sparse_attn.tilelang_kernels._mma import load_matrices
from sparse_attn.tilelang_kernels._ptx import once, store_matrices
from sparse_attn.tilelang_kernels._warp import ballot

HEADS = 64
KEYS = 64
STAGES = 3
QUERY_STAGE = STAGES - 1  # the queries pass through it on their way to registers
STEP = 16  # channels in a GEMM step
HELD = LATENT_DIM // STEP - 1  # steps of the queries kept in registers: the last would not fit
SCORERS, ACCUMULATORS = 128, 256  # threads
THREADS = SCORERS + ACCUMULATORS
SCORER_BARRIER, ACCUMULATOR_BARRIER, QUERY_BARRIER, DONE_BARRIER, TOTAL_BARRIER = 15, 14, 13, 12, 11
BY_COLUMN = T.GemmWarpPolicy.FullCol


def _matrix_row(thread: T.PrimExpr) -> tuple[T.PrimExpr, T.PrimExpr]:
    """The head and channel that a scorer names when its warp moves a 16 x 16 matrix."""
    return thread % 128 // 32 * 16 + thread % 16, thread % 32 // 16 * CHUNK


def _first_head(thread: T.PrimExpr) -> T.PrimExpr:
    """The first of the two heads, 8 apart, whose accumulators a thread holds."""
    return thread % 128 // 32 * 16 + thread % 32 // 4


@T.macro
def _hold_queries(walk: steps.Walk, q_held: T.Buffer, q_tail: T.Buffer) -> None:
    """Move the queries out of their stage: into registers, but for the last step."""
    head, channel = _matrix_row(walk.thread)
    for step in T.unroll(HELD):
        load_matrices(q_held[step * 8], walk.latent[QUERY_STAGE, head, step * STEP + channel])
    for i in T.vectorized(CHUNK):
        q_tail[head, channel + i] = walk.latent[QUERY_STAGE, head, HELD * STEP + channel + i]
    T.sync_threads(SCORER_BARRIER, SCORERS)


@T.macro
def _start_dots(
    walk: steps.Walk,
    stage: T.PrimExpr,
    logits: T.Buffer,
    q_held: T.Buffer,
    q_tail: T.Buffer,
    q_rope: T.Buffer,
) -> None:
    tail, q_rotated, latents, rotated = [T.alloc_wgmma_desc() for _ in range(4)]
    wgmma.describe(tail, q_tail, wgmma.STEP_BYTES, 0)
    wgmma.describe(q_rotated, q_rope, 128, 0)
    wgmma.describe(latents, walk.latent, 128, stage * (KEYS * LATENT_DIM * 2))
    wgmma.describe(rotated, walk.rope, 128, stage * (KEYS * ROPE_DIM * 2))
    wgmma.begin(logits)
    for at in T.unroll(0, ROPE_DIM * 2, wgmma.STEP_BYTES):
        wgmma.step_from_shared(logits, KEYS, "bfloat16", q_rotated, at, rotated, at, at > 0)
    for step in T.unroll(HELD):
        wgmma.step_from_registers(logits, KEYS, q_held, step * 8, latents, wgmma.step_bytes(step, KEYS))
    wgmma.step_from_shared(logits, KEYS, "bfloat16", tail, 0, latents, wgmma.step_bytes(HELD, KEYS), True)
    T.warpgroup_commit_batch()


@T.macro
def _share_weights(walk: steps.Walk, stage: T.PrimExpr, weights: T.Buffer) -> None:
    head, key = _matrix_row(walk.thread)
    narrow = T.alloc_local((8,), T.bfloat16)
    T.sync_threads(SCORER_BARRIER, SCORERS)  # every warp has read the RoPE part
    for step in T.unroll(KEYS // STEP):
        for i in T.vectorized(8):
            narrow[i] = weights[step * 8 + i]
        store_matrices(walk.rope[stage, head, step * STEP + key], narrow[0])


@T.macro
def _share_rows(values: T.Buffer, factors: T.Buffer, stage: T.PrimExpr, thread: T.PrimExpr) -> None:
    if thread % 4 == 0:
        for r in T.unroll(2):
            factors[stage, _first_head(thread) + 8 * r] = values[r]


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
def _widen(walk: steps.Walk, tile: T.PrimExpr, loaded: T.Buffer, later_gathers: int) -> None:
    if walk.packed and tile < walk.tiles:
        T.ptx_wait_group(later_gathers)
        steps.widen_keys(walk, tile % STAGES)
        T.barrier_arrive(loaded[tile % STAGES])


@T.macro
def _store(
    walk: steps.Walk, result: T.Buffer, out: T.Buffer, split: T.PrimExpr, first_head: T.PrimExpr
) -> None:
    """Write the real heads. They pass through stage 0, so as to fill whole lines."""
    T.copy(result, walk.latent[0, :, :])
    T.sync_threads(ACCUMULATOR_BARRIER, ACCUMULATORS)
    lanes = LATENT_DIM // CHUNK
    column = walk.thread % lanes * CHUNK
    for first_row in T.unroll(0, HEADS, ACCUMULATORS // lanes):
        h = first_row + walk.thread // lanes
        if first_head + h < out.shape[2]:
            for i in T.vectorized(CHUNK):
                out[split, walk.token, first_head + h, column + i] = walk.latent[0, h, column + i]


@hopper_jit
def sparse_mla_hopper_kernel(packed: bool, partial: bool, capped: bool, cluster: int) -> T.PrimFunc:
    """Splits are merged here if they form a ``cluster``, or else written out as ``partial`` results."""
    args = steps.signature(packed, partial)
    parts, tokens, heads = args.lse.shape
    splits = parts if cluster == 1 else cluster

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
        blocks = tokens * T.ceildiv(heads, HEADS), splits
        with T.ClusterKernel(*blocks, cluster_dims=(1, cluster, 1), threads=THREADS, prelude=PRELUDE) as at:
            block, split = at
            latent = T.alloc_shared((STAGES, KEYS, LATENT_DIM), T.bfloat16)
            rope = T.alloc_shared((STAGES, KEYS, ROPE_DIM), T.bfloat16)
            q_rope = T.alloc_shared((HEADS, ROPE_DIM), T.bfloat16)
            q_tail = T.alloc_shared((HEADS, STEP), T.bfloat16)
            factors = T.alloc_shared((STAGES, HEADS), T.float32, scope="shared")  # in the barriers' kilobyte
            q_loaded = T.alloc_barrier([ACCUMULATORS])
            loaded = T.alloc_barrier([ACCUMULATORS] * STAGES)
            scored = T.alloc_barrier([SCORERS] * STAGES)
            T.annotate_layout({tile: make_swizzled_layout(tile) for tile in (latent, rope, q_rope, q_tail)})
            slots = T.alloc_local((2,), T.int32)

            thread = T.get_thread_binding()
            follow()
            token, first_head, first_key, tiles = steps.locate(args, block, split, splits, HEADS, KEYS)
            walk = steps.Walk(kv, indices, latent, rope, slots, token, first_key, tiles, thread)

            if thread >= ACCUMULATORS:
                T.inc_max_nreg(184)
                q_held = T.alloc_local((HELD * 8,), T.bfloat16)
                logits = T.alloc_local((KEYS // 2,), T.float32)
                state = softmax.allocate()
                softmax.begin(state)
                T.barrier_wait(q_loaded[0], 0)
                _hold_queries(walk, q_held, q_tail)
                T.named_barrier_arrive(QUERY_BARRIER, THREADS)
                for tile in T.serial(tiles):
                    stage = tile % STAGES
                    T.barrier_wait(loaded[stage], tile // STAGES % 2)
                    T.fence_proxy_async()
                    for word in T.unroll(2):
                        slots[word] = walk.slot(tile, word * 32 + thread % 32)
                    _start_dots(walk, stage, logits, q_held, q_tail, q_rope)
                    # Handed over only now, the last tile's GEMM runs under this tile's softmax. A packed
                    # cache is bound by its loads instead, and wants the stage back early.
                    if tile > 0 and not packed:
                        T.barrier_arrive(scored[(tile + STAGES - 1) % STAGES])
                    low = ballot(walk.in_cache(slots[0]))
                    high = ballot(walk.in_cache(slots[1]))
                    wgmma.wait(logits)
                    steps.apply_cap(logits, scale, cap, capped)
                    if once(~(low & high) != 0):
                        softmax.keep_columns(logits, 0, low, thread)
                        softmax.keep_columns(logits, 1, high, thread)
                    softmax.step(state, logits, steps.softmax_scale(scale, cap, capped))
                    _share_weights(walk, stage, logits)
                    _share_rows(state.rescale, factors, stage, thread)
                    if packed or tile == tiles - 1:
                        T.fence_proxy_async()
                        T.barrier_arrive(scored[stage])

                softmax.finish(state)
                for r in T.unroll(2):
                    head = first_head + _first_head(thread) + 8 * r
                    if cluster == 1 and thread % 4 == 0 and head < heads:
                        lse[split, token, head] = state.peak[r]
                T.sync_threads(DONE_BARRIER, THREADS)
                _share_rows(state.rescale, factors, 0, thread)
                if cluster > 1:
                    _share_rows(state.peak, factors, STAGES - 1, thread)
                T.named_barrier_arrive(TOTAL_BARRIER, THREADS)
            else:
                T.dec_max_nreg(160)
                result = T.alloc_fragment((HEADS, LATENT_DIM), T.float32)
                steps.fetch_slots(walk, 0)
                steps.gather_queries(walk, q, first_head, latent, QUERY_STAGE, q_rope)
                T.cp_async_barrier_noinc(q_loaded[0])
                for tile in T.serial(STAGES):
                    if tile == QUERY_STAGE:
                        T.sync_threads(QUERY_BARRIER, THREADS)
                    _refill(walk, tile, loaded)
                    if tile > 0:
                        _widen(walk, tile - 1, loaded, 1)

                T.clear(result)
                for tile in T.serial(tiles):
                    stage = tile % STAGES
                    T.barrier_wait(scored[stage], tile // STAGES % 2)
                    if softmax.any_rescaled(
                        factors[stage, _first_head(thread)], factors[stage, _first_head(thread) + 8]
                    ):
                        for h, d in T.Parallel(HEADS, LATENT_DIM):
                            result[h, d] *= factors[stage, h]
                    T.wgmma_gemm(rope[stage, :, :], latent[stage, :, :], result, policy=BY_COLUMN)
                    _widen(walk, tile + STAGES - 1, loaded, 0)
                    T.wait_wgmma(0)
                    T.warpgroup_fence_operand(result, num_regs=HEADS * LATENT_DIM // ACCUMULATORS)
                    T.sync_threads(ACCUMULATOR_BARRIER, ACCUMULATORS)
                    _refill(walk, tile + STAGES, loaded)

                T.named_barrier_arrive(DONE_BARRIER, THREADS)
                T.sync_threads(TOTAL_BARRIER, THREADS)
                for h, d in T.Parallel(HEADS, LATENT_DIM):
                    result[h, d] *= factors[0, h]
                part = mla_parts.Part(latent, factors)
                if partial or cluster > 1:
                    for h, d in T.Parallel(HEADS, LATENT_DIM):
                        part.put(h, d, result[h, d])
                if partial:
                    T.fence_proxy_async()
                    T.sync_threads(ACCUMULATOR_BARRIER, ACCUMULATORS)
                    mla_parts.write_out(part, out, split, token, first_head, ACCUMULATORS)
                elif cluster > 1:
                    mla_parts.merge(part, out, lse, token, first_head, cluster, ACCUMULATORS)
                else:
                    _store(walk, result, out, split, first_head)

    return sparse_mla_hopper

"""Sparse MLA on ``mma.sync`` and ``cp.async``: for GPUs before Hopper, and for few heads on any GPU.

A thread block takes one query, 16 heads and one split of the query's keys, in double-buffered tiles of 32.
Each of its four warps scores half the keys on half the channels, from queries in registers. They add up their
logits through shared memory, all run the same softmax, and each owns a quarter of the output.
For 512 channels, the 76 KB of shared memory fit every GPU since Ampere, and twice on Hopper.
For 1024 there are eight warps, and 144 KB.

Compiles once per cache format, for any head count and k.
"""

import math

import tilelang.language as T
from tilelang.layout import make_swizzled_layout

from sparse_attn.layout import ROPE_DIM
from sparse_attn.tilelang_kernels.primitives import mma, ptx
from sparse_attn.tilelang_kernels.primitives import online_softmax as softmax
from sparse_attn.tilelang_kernels.primitives.pdl_cluster import pdl_wait
from sparse_attn.tilelang_kernels.primitives.ptx import once
from sparse_attn.tilelang_kernels.primitives.warp import ballot
from sparse_attn.tilelang_kernels.primitives.windows import Windows
from sparse_attn.tilelang_kernels.runtime.jit import portable_jit
from sparse_attn.tilelang_kernels.sparse_mla import common, list_union, sinks
from sparse_attn.tilelang_kernels.sparse_mla.common import Rows
from sparse_attn.tilelang_kernels.sparse_mla.lists import HEADER as LISTS_HEADER
from sparse_attn.tilelang_kernels.sparse_mla.lists import lists_of

PRELUDE = ptx.PRELUDE + common.HEADER
HEADS = 16
KEYS = 32
STAGES = 2
STEP = 16  # channels in a GEMM step
WARP_CHANNELS = 128  # of the output, at most


def warp_count(rows: Rows) -> int:
    return max(4, rows.latent // WARP_CHANNELS)


def shared_bytes(rows: Rows) -> int:
    return STAGES * KEYS * (rows.latent + ROPE_DIM) * 2 + warp_count(rows) // 2 * HEADS * KEYS * 4


def _step_counts(rows: Rows) -> tuple[int, int]:
    """A warp's steps over its share of the latent's channels, and of the RoPE part's."""
    channels = STEP * warp_count(rows) // 2  # that all warps take in one step
    return rows.latent // channels, math.ceil(rows.rope / channels)


def _runs(loop: common.Mainloop) -> list[tuple[T.Buffer, int, int]]:
    """Each tile that holds channels, with the number of a warp's first step in it, and their count."""
    steps, rope_steps = _step_counts(loop.rows)
    return [run for run in ((loop.latent, 0, steps), (loop.rope, steps, rope_steps)) if run[2]]


@T.macro
def _refill(loop: common.Mainloop, tile: T.PrimExpr) -> None:
    if tile < loop.tiles:
        common.gather_keys(loop, tile % STAGES)
    T.ptx_commit_group()
    common.fetch_slots(loop, tile + 1)


@T.macro
def _hold_queries(loop: common.Mainloop, stage: int, q_held: T.Buffer) -> None:
    """Move the queries out of ``stage``, while the first tile is on its way to the other."""
    share, head, channel = loop.thread // 64, loop.thread % 16, loop.thread % 32 // 16 * 8
    T.ptx_wait_group(1)
    T.sync_threads()
    for tile, first, count in _runs(loop):
        for step in T.unroll(count):
            mma.load_matrices(
                q_held[(first + step) * 8], tile[stage, head, (share * count + step) * STEP + channel]
            )
    T.sync_threads()


@T.macro
def _score(loop: common.Mainloop, stage: T.PrimExpr, q_held: T.Buffer, partials: T.Buffer) -> None:
    warp, lane = loop.thread // 32, loop.thread % 32
    chains = [T.alloc_local((8,), T.float32) for _ in range(2)]  # so that no step waits for the one before
    for chain in tuple(chains):
        T.clear(chain)
    for tile, first, count in _runs(loop):
        for pair in T.unroll(math.ceil(count / 2)):
            for odd, chain in tuple(enumerate(chains[:count])):
                step = 2 * pair + odd
                channel = (warp // 2 * count + step) * STEP
                mma.add_dots(chain, q_held, (first + step) * 8, tile, stage, channel, lane, warp % 2 * 16)
    for j in T.unroll(2):
        for i in T.vectorized(4):
            partials[warp // 2, warp % 2 * 2 + j, lane, i] = chains[0][4 * j + i] + chains[1][4 * j + i]


def _total(partials: T.Buffer, *at: T.PrimExpr) -> T.PrimExpr:
    return sum((partials[(share, *at)] for share in range(1, int(partials.shape[0]))), partials[(0, *at)])


@portable_jit
def sparse_mla_portable_kernel(
    rows: Rows,
    extra: bool,
    partial: bool,
    capped: bool,
    windowed: bool = False,
    with_max_logits: bool = False,
    united: bool = False,
) -> T.PrimFunc:
    """``united``, it leaves out the queries whose group has a ``list_union``."""
    args = common.signature(
        rows, extra=extra, partial=partial, windowed=windowed, with_max_logits=with_max_logits
    )
    warps = warp_count(rows)
    channels = rows.latent // warps  # of the output, that a warp owns
    splits, tokens, heads = args.lse.shape
    UnionEnds = T.Tensor((T.dynamic("groups"),), T.int32) if united else T.int32
    prelude = PRELUDE + LISTS_HEADER if extra else PRELUDE

    @T.prim_func
    def sparse_mla_portable(
        q: args.q,
        kv: args.kv,
        indices: args.indices,
        extra_kv: args.extra_kv,
        extra_indices: args.extra_indices,
        out: args.out,
        lse: args.lse,
        sink_logits: args.sinks,
        mark_empty: T.int32,
        scale: T.float32,
        cap: T.float32,
        starts: args.starts,
        ends: args.ends,
        max_logits: args.max_logits,
        union_ends: UnionEnds,
    ) -> None:
        with T.Kernel(tokens * T.ceildiv(heads, HEADS), splits, threads=32 * warps, prelude=prelude) as (
            block,
            split,
        ):
            latent = T.alloc_shared((STAGES, KEYS, rows.latent), T.bfloat16)
            rope = T.alloc_shared((STAGES, KEYS, ROPE_DIM), T.bfloat16)
            partials = T.alloc_shared((warps // 2, KEYS // 8, 32, 4), T.float32)
            T.annotate_layout({tile: make_swizzled_layout(tile) for tile in (latent, rope)})
            q_held = T.alloc_local((sum(_step_counts(rows)) * 8,), T.bfloat16)
            logits = T.alloc_local((KEYS // 2,), T.float32)
            result = T.alloc_local((channels // 2,), T.float32)
            slots = common.allocate_slots(KEYS, 32 * warps)
            lists = lists_of(kv, indices, extra_kv, extra_indices, extra)
            own_sinks = sinks.Sinks(None if partial else sink_logits, mark_empty)
            state = softmax.allocate()

            thread = T.get_thread_binding()
            warp, lane = thread // 32, thread % 32
            pdl_wait()
            windows = Windows(starts, ends, lists.length) if windowed else None
            token, first_head, first_key, tiles, window = common.locate(
                args, lists, block, split, splits, HEADS, KEYS, windows
            )
            if united:
                list_union.exit_if(union_ends[token // list_union.GROUP] > 0)
            loop = common.Mainloop(rows, lists, latent, rope, slots, token, first_key, tiles, thread, window)

            common.fetch_slots(loop, 0)
            common.gather_queries(loop, q, token, first_head, 1)
            T.ptx_commit_group()
            for tile in T.serial(STAGES):
                if tile == 1:
                    _hold_queries(loop, 1, q_held)
                _refill(loop, tile)
            sinks.prefetch(own_sinks, first_head + thread % HEADS)
            softmax.begin(state)
            highest = softmax.begin_highest() if with_max_logits else None
            T.clear(result)

            for tile in T.serial(tiles):
                stage = tile % STAGES
                slot = once(loop.slot(tile, lane))
                T.ptx_wait_group(STAGES - 1)
                if rows.packed:
                    common.dequantize_keys(loop, stage)
                T.sync_threads()
                _score(loop, stage, q_held, partials)
                T.sync_threads()
                for j in T.unroll(KEYS // 8):
                    for i in T.vectorized(4):
                        logits[4 * j + i] = _total(partials, j, lane, i)
                softmax.apply_cap(logits, scale, cap, capped)
                valid = ballot(loop.in_cache(tile, slot))
                if once(~valid != 0):
                    softmax.keep_columns(logits, 0, valid, lane)
                softmax.step(state, logits, softmax.remaining_scale(scale, cap, capped), highest)
                if softmax.any_rescaled(state.rescale[0], state.rescale[1]):
                    softmax.rescale_rows(state, result)
                mma.add_values(result, logits, latent, stage, warp * channels, lane)
                T.sync_threads()
                _refill(loop, tile + STAGES)

            softmax.finish(state)
            if not partial:
                sinks.apply_to_rows(own_sinks, state, first_head + lane // 4)
            if with_max_logits:  # every warp writes the same values
                softmax.write_highest(highest, max_logits, token, first_head + lane // 4)
            softmax.rescale_rows(state, result)
            for r in T.unroll(2):
                head = first_head + 8 * r + lane // 4
                if head < heads:
                    for j in T.unroll(channels // 8):
                        for i in T.vectorized(2):
                            out[split, token, head, warp * channels + j * 8 + lane % 4 * 2 + i] = result[
                                4 * j + 2 * r + i
                            ]
                    if warp == 0 and lane % 4 == 0:
                        lse[split, token, head] = state.row_max[r]

    return sparse_mla_portable

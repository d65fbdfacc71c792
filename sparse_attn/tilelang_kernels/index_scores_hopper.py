"""FP8 index scores on Hopper, windowed or paged.

Keys are the GEMM's rows and (query, head) pairs its columns, so ReLU, weights and the sum over heads
stay in a thread's registers but for two shuffles. Loader warps stream tiles of 64 keys. Each math
warpgroup scores every tile for queries of its own, so a tile is read once for all of them, and one
warpgroup's sums hide under the others' GEMMs.

Compiles once per head width, padded head count and block shape.
"""

from typing import NamedTuple

import tilelang.language as T
from tilelang.layout import make_swizzled_layout

from sparse_attn.tilelang_kernels import _indexer_steps as steps
from sparse_attn.tilelang_kernels import _paging as paging
from sparse_attn.tilelang_kernels import _wgmma as wgmma
from sparse_attn.tilelang_kernels._compile import hopper_jit
from sparse_attn.tilelang_kernels._indexer_steps import TILE
from sparse_attn.tilelang_kernels._ptx import PRELUDE, copy_async, element, max_or_nan, once
from sparse_attn.tilelang_kernels._warp import trade
from sparse_attn.tilelang_kernels._windows import Windows

STAGES = 4
CHUNK = 16  # bytes in a copy


class Ring(NamedTuple):
    """The stages through which keys pass, and their barriers."""

    keys: T.Buffer
    scales: T.Buffer
    full: T.Buffer
    empty: T.Buffer


@T.macro
def _stream_keys(
    args: steps.Signature,
    share: steps.Share,
    ring: Ring,
    block_bits: T.PrimExpr,
    warp: T.PrimExpr,
    warps: int,
) -> None:
    """The loader ``warps`` take turns. A lone one looks several tiles up at once, to hide that latency."""
    batch, lane = STAGES // warps, T.get_thread_binding() % 32
    addresses = T.alloc_local((batch, TILE // 32, 2), T.uint32)  # of a key, and of its scale
    for turn in T.serial(T.ceildiv(share.tiles, STAGES)):
        for j in T.unroll(batch):
            for half in T.unroll(TILE // 32):
                place = steps.find_key(
                    args, share, turn * STAGES + warp * batch + j, half * 32 + lane, block_bits
                )
                addresses[j, half, 0] = paging.row_address(args.keys, place)
                addresses[j, half, 1] = (
                    T.cast(place.page, T.uint32) * args.key_scale.strides[0] + place.offset
                )
        for j in T.unroll(batch):
            stage = warp * batch + j
            if turn * STAGES + stage < share.tiles:
                T.barrier_wait(ring.empty[stage], (turn + 1) % 2)
                for half in T.unroll(TILE // 32):
                    paging.copy_rows(ring.keys, stage, half * 32, args.keys, addresses[j, half, 0])
                    copy_async(
                        ring.scales[stage, half * 32 + lane],
                        element(args.key_scale, T.cast(addresses[j, half, 1], T.int64)),
                        1,
                        addresses[j, half, 0] != T.uint32(paging.NOWHERE),
                    )
                T.cp_async_barrier_noinc(ring.full[stage])
    T.ptx_wait_group(0)


@T.macro
def _sum_heads(dots: T.Buffer, weights: T.Buffer, sums: T.Buffer) -> None:
    """Reduce over heads. The four lanes that share two keys trade halves, so that each ends with one key
    (``lane % 2``) of every other query: ``sums[j, 0]`` is that of query ``2 * j + lane // 2 % 2``."""
    queries, octets, _ = weights.shape
    for query, key in T.grid(queries, 2):
        sums[query, key] = 0.0
    for octet in T.unroll(octets):
        for query in T.unroll(queries):
            for i in T.unroll(4):
                dot = dots[(query * octets + octet) * 4 + i]
                sums[query, i // 2] += max_or_nan(dot, T.float32(0)) * weights[query, octet, i % 2]
    for query in T.unroll(queries):
        sums[query, 0] = trade(sums[query, 0], sums[query, 1], 1)
    for j in T.unroll(T.ceildiv(queries, 2)):
        sums[j, 0] = trade(sums[2 * j, 0], sums[T.min(2 * j + 1, queries - 1), 0], 2)


@hopper_jit
def index_scores_hopper_kernel(width: int, heads: int, group_queries: int, warpgroups: int) -> T.PrimFunc:
    """Each of ``warpgroups`` scores ``group_queries`` queries, padded to ``heads`` heads."""
    args = steps.signature(width)
    real_heads = args.weights.shape[1]
    n = group_queries * heads
    block_queries = warpgroups * group_queries
    math_threads = 128 * warpgroups
    kept = (group_queries + 1) // 2  # scores that a thread stores per tile
    trades_registers = warpgroups == 4  # which needs a whole loader warpgroup to take them from
    threads = math_threads + (128 if trades_registers else 32)

    @T.prim_func
    def index_scores_hopper(
        q: args.q,
        keys: args.keys,
        key_scale: args.key_scale,
        weights: args.weights,
        starts: args.starts,
        ends: args.ends,
        origins: args.origins,
        table: args.table,
        scores: args.scores,
        group: T.int32,
        blocks: T.int32,
        splits: T.int32,
        block_bits: T.int32,
        fill: T.int32,
    ) -> None:
        with T.Kernel(blocks, splits, threads=threads, prelude=PRELUDE) as (block, split):
            q_shared = T.alloc_shared((warpgroups * n, width), T.float8_e4m3fn)
            tiles = T.alloc_shared((STAGES, TILE, width), T.float8_e4m3fn)
            scales = T.alloc_shared((STAGES, TILE), T.float32)
            full = T.alloc_barrier([32] * STAGES)
            empty = T.alloc_barrier([math_threads // 32] * STAGES)
            T.annotate_layout({tile: make_swizzled_layout(tile) for tile in (q_shared, tiles)})
            thread = T.get_thread_binding()
            lane = thread % 32
            share = steps.locate(args, block, split, splits, group, block_queries)

            if thread >= math_threads:
                if trades_registers:
                    T.dec_max_nreg(32)
                warp = (thread - math_threads) // 32
                _stream_keys(
                    args,
                    share,
                    Ring(tiles, scales, full, empty),
                    block_bits,
                    warp,
                    (threads - math_threads) // 32,
                )
            else:
                if trades_registers:
                    T.inc_max_nreg(112)
                dots = T.alloc_local((n // 2,), T.float32)
                own_weights = T.alloc_local((group_queries, heads // 8, 2), T.float32)
                sums = T.alloc_local((group_queries, 2), T.float32)
                windows = T.alloc_local((kept, 3), T.int32)  # start, end, and the end of what to write
                key_ring, queries = T.alloc_wgmma_desc(), T.alloc_wgmma_desc()
                warpgroup = once(T.shfl_sync(thread // 128, 0))
                first_own = warpgroup * group_queries

                for turn in T.unroll(T.ceildiv(n * width, 128 * CHUNK)):
                    at = (turn * 128 + thread % 128) * CHUNK
                    if at < n * width:
                        query, head = first_own + at // width // heads, at // width % heads
                        valid = once(query < share.queries and head < real_heads)
                        token = once(share.first_query + T.Select(valid, query, 0))
                        head = once(T.Select(valid, head, 0))
                        copy_async(
                            q_shared[thread // 128 * n + at // width, at % width],
                            q[token, head, at % width],
                            CHUNK,
                            valid,
                        )
                for query in T.unroll(group_queries):
                    token = once(share.first_query + T.min(first_own + query, share.queries - 1))
                    for i in T.unroll(heads // 4):
                        head = i // 2 * 8 + lane % 4 * 2 + i % 2
                        own_weights[query, i // 2, i % 2] = T.if_then_else(
                            head < real_heads, weights[token, head], 0.0
                        )
                for j in T.unroll(kept):
                    query = 2 * j + lane // 2 % 2
                    token = share.first_query + T.min(first_own + query, share.queries - 1)
                    windows[j, 0], windows[j, 1] = Windows(starts, ends, scores.shape[1]).of(token)
                    real = query < group_queries and first_own + query < share.queries
                    windows[j, 2] = T.Select(real, scores.shape[1], 0)
                row = once(thread % 128 // 32 * 16 + lane // 4 + lane % 2 * 8)
                token = once(share.first_query + first_own + lane // 2 % 2)
                T.ptx_wait_group(0)
                T.fence_proxy_async()
                T.sync_threads(15, math_threads)

                wgmma.describe(key_ring, tiles, width, 0)
                wgmma.describe(queries, q_shared, width, warpgroup * (n * width))
                for tile in T.serial(share.tiles):
                    stage = tile % STAGES
                    T.barrier_wait(full[stage], tile // STAGES % 2)
                    wgmma.begin(dots)
                    for at in T.unroll(0, width, wgmma.STEP_BYTES):
                        wgmma.step_from_shared(
                            dots,
                            n,
                            "float8_e4m3fn",
                            key_ring,
                            stage * (TILE * width) + at,
                            queries,
                            at,
                            at > 0,
                        )
                    T.warpgroup_commit_batch()
                    scale = once(scales[stage, row])
                    wgmma.wait(dots)
                    T.sync_warp()
                    if lane == 0:
                        T.barrier_arrive(empty[stage])

                    _sum_heads(dots, own_weights, sums)
                    column = once((share.first_tile + tile) * TILE + row)
                    for j in T.unroll(kept):
                        if column < windows[j, 2]:
                            visible = windows[j, 0] <= column and column < windows[j, 1]
                            scores[token + 2 * j, column] = T.Select(
                                visible, sums[j, 0] * scale, -T.infinity(T.float32)
                            )
                if fill != 0:
                    steps.fill_uncovered(scores, share, split * math_threads + thread, splits * math_threads)

    return index_scores_hopper

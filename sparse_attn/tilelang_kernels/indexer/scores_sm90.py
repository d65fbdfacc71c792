"""FP8 index scores on Hopper, windowed or paged.

Keys are the GEMM's rows and (query, head) pairs its columns, so ReLU, weights and the sum over heads
stay in a thread's registers but for two shuffles. Loader warps stream tiles of 64 keys. Each math
warpgroup scores every tile for queries of its own, so a tile is read once for all of them, and one
warpgroup's sums hide under the others' GEMMs.

A ``filtering`` kernel does top-k's first pass: it stores only the scores that reach their query's threshold.
Each thread appends those to a list of its own, which needs no atomics; ``topk.filtered`` reads them.

Compiles once per head width, padded head count and block shape.
"""

from typing import NamedTuple

import tilelang.language as T
from tilelang.layout import make_swizzled_layout

from sparse_attn.tilelang_kernels.indexer import common
from sparse_attn.tilelang_kernels.indexer.common import TILE
from sparse_attn.tilelang_kernels.indexer.key_loads import CHUNK, STAGES, Ring, stream_keys, stream_runs
from sparse_attn.tilelang_kernels.primitives import ptx, wgmma
from sparse_attn.tilelang_kernels.primitives.pdl_cluster import pdl_wait
from sparse_attn.tilelang_kernels.primitives.ptx import copy_async, max_or_nan, once
from sparse_attn.tilelang_kernels.primitives.warp import trade
from sparse_attn.tilelang_kernels.primitives.windows import Windows
from sparse_attn.tilelang_kernels.runtime.jit import hopper_jit, read_header

PRELUDE = ptx.PRELUDE + read_header(__file__)


class Results(NamedTuple):
    """Where a thread's scores go. It ends each tile with one key's score for every other of its queries."""

    scores: T.Buffer
    token: T.PrimExpr  # the first of those queries
    windows: T.Buffer  # int32 [kept, 2]: the start and the length
    filled: T.Buffer  # int32 [kept]: the columns to write even outside the window, or the pairs offered
    filtering: bool
    thresholds: T.Buffer
    first_pair: T.PrimExpr  # of this thread's lists
    list_length: T.PrimExpr


@T.macro
def _sum_own_heads(dots: T.Buffer, weights: T.Buffer, sums: T.Buffer) -> None:
    queries, octets, _ = weights.shape
    for octet in T.unroll(octets):
        for query in T.unroll(queries):
            for i in T.unroll(4):
                dot = max_or_nan(dots[(query * octets + octet) * 4 + i], T.float32(0))
                so_far = T.Select(octet == 0 and i % 2 == 0, T.float32(0), sums[query, i // 2])
                sums[query, i // 2] = so_far + dot * weights[query, octet, i % 2]


def _store_if(wanted: T.PrimExpr, function: str, target: T.BufferLoad, *values: T.PrimExpr) -> T.PrimExpr:
    return T.call_extern("handle", function, wanted, T.access_ptr(target, "w", len(values)), *values)


@T.macro
def _store(results: Results, sums: T.Buffer, scale: T.PrimExpr, column: T.PrimExpr) -> None:
    """The four lanes that share two keys trade halves of their sums, so that each ends with one key
    (``lane % 2``) of every other query: ``2 * j + lane // 2 % 2``."""
    queries = sums.shape[0]
    for query in T.unroll(queries):
        sums[query, 0] = trade(sums[query, 0], sums[query, 1], 1)
    for j in T.unroll(T.ceildiv(queries, 2)):
        score = once(trade(sums[2 * j, 0], sums[T.min(2 * j + 1, queries - 1), 0], 2) * scale)
        offset = T.cast(column - results.windows[j, 0], T.uint32)
        visible = once(offset < T.cast(results.windows[j, 1], T.uint32))
        if results.filtering:
            passed = once(T.And(visible, score >= results.thresholds[j]))
            at = 2 * (results.first_pair + T.min(results.filled[j], results.list_length - 1))
            _store_if(passed, "store_pair_if", results.scores[results.token + 2 * j, at], score, column)
            results.filled[j] += T.cast(passed, T.int32)
        else:
            wanted = T.Or(visible, column < results.filled[j])
            value = T.Select(visible, score, -T.infinity(T.float32))
            _store_if(wanted, "store_if", results.scores[results.token + 2 * j, column], value)


@hopper_jit
def index_scores_hopper_kernel(
    width: int, heads: int, group_queries: int, warpgroups: int, filtering: bool
) -> T.PrimFunc:
    """Each of ``warpgroups``, one or four, scores ``group_queries`` queries, padded to ``heads`` heads."""
    args = common.signature(width)
    real_heads = args.weights.shape[1]
    n = group_queries * heads
    block_queries = warpgroups * group_queries
    math_threads = 128 * warpgroups
    kept = (group_queries + 1) // 2  # scores that a thread stores per tile
    loaders = 32 * warpgroups
    Counts, threshold_count = common.list_counts(), T.dynamic("threshold_count")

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
        thresholds: T.Tensor((threshold_count,), T.float32),
        counts: Counts,
    ) -> None:
        with T.Kernel(blocks, splits, threads=math_threads + loaders, prelude=PRELUDE) as (block, split):
            q_shared = T.alloc_shared((warpgroups * n, width), T.float8_e4m3fn)
            tiles = T.alloc_shared((STAGES, TILE, width), T.float8_e4m3fn)
            scales = T.alloc_shared((STAGES, TILE), T.float32)
            full = T.alloc_barrier([loaders] * STAGES)
            empty = T.alloc_barrier([math_threads // 32] * STAGES)
            T.annotate_layout({tile: make_swizzled_layout(tile) for tile in (q_shared, tiles)})
            thread = T.get_thread_binding()
            lane = thread % 32
            pdl_wait(trigger=False)
            share = common.locate(args, block, split, splits, group, block_queries)

            if thread >= math_threads:
                ring = Ring(tiles, scales, full, empty)
                if warpgroups > 1:
                    T.dec_max_nreg(32)
                    stream_runs(args, share, ring)
                else:
                    stream_keys(args, share, ring, block_bits)
            else:
                if warpgroups > 1:
                    T.inc_max_nreg(112)
                dots = T.alloc_local((n // 2,), T.float32)
                own_weights = T.alloc_local((group_queries, heads // 8, 2), T.float32)
                sums = T.alloc_local((group_queries, 2), T.float32)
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
                row = once(thread % 128 // 32 * 16 + lane // 4 + lane % 2 * 8)
                length = common.list_length(scores, counts) if filtering else 0
                results = Results(
                    scores,
                    once(share.first_query + first_own + lane // 2 % 2),
                    T.alloc_local((kept, 2), T.int32),
                    T.alloc_local((kept,), T.int32),
                    filtering,
                    T.alloc_local((kept,), T.float32),
                    once((split * TILE + row) * length),
                    length,
                )
                own_queries = T.min(share.queries - first_own, group_queries) - lane // 2 % 2
                for j in T.unroll(kept):
                    real = 2 * j < own_queries
                    token = once(T.Select(real, results.token + 2 * j, share.first_query))
                    start, end = Windows(starts, ends, scores.shape[1]).of(token)
                    results.windows[j, 0], results.windows[j, 1] = start, T.Select(real, end - start, 0)
                    results.filled[j] = T.Select(real and fill != 0, scores.shape[1], 0)
                    if filtering:
                        results.thresholds[j] = thresholds[token]
                T.ptx_wait_group(0)
                T.fence_proxy_async()
                T.sync_threads(15, math_threads)

                wgmma.describe(key_ring, tiles, width, 0)
                wgmma.describe(queries, q_shared, width, warpgroup * (n * width))
                column = T.alloc_var(T.int32, init=share.first_tile * TILE + row)
                for tile in T.serial(share.tiles):
                    stage = tile % STAGES
                    T.barrier_wait(full[stage], tile // STAGES % 2)
                    wgmma.begin(dots)
                    for at in T.unroll(0, width, wgmma.STEP_BYTES):
                        first = stage * (TILE * width) + at
                        wgmma.step_from_shared(dots, n, "float8_e4m3fn", key_ring, first, queries, at, at > 0)
                    T.warpgroup_commit_batch()
                    scale = once(scales[stage, row])
                    wgmma.wait(dots)
                    T.sync_warp()
                    if lane == 0:
                        T.barrier_arrive(empty[stage])
                    _sum_own_heads(dots, own_weights, sums)
                    _store(results, sums, scale, column)
                    column += TILE
                if filtering:
                    for j in T.unroll(kept):
                        if 2 * j < own_queries:
                            counts[results.token + 2 * j, split * TILE + row] = results.filled[j]
                elif fill != 0:
                    common.fill_uncovered(scores, share, split * math_threads + thread, splits * math_threads)

    return index_scores_hopper

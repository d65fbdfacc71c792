"""FP8 code scores with the max-pool fused in, on Hopper. Token scores never leave the registers.

A thread block is one warpgroup, and several share an SM. It keeps up to 512 (query, head) rows in
shared memory and streams codes past them, 512 at a time. Sums are float16, so that one instruction takes
two maxima. Results gather in shared memory until each row has a whole 32-byte sector to write: memory
takes partial ones many times more slowly.

Compiles once per code width, block size and row count.
"""

import tilelang.language as T
from tilelang.layout import make_swizzled_layout

from sparse_attn.layout import SECTOR
from sparse_attn.tilelang_kernels.gate import common
from sparse_attn.tilelang_kernels.primitives import paging, wgmma
from sparse_attn.tilelang_kernels.primitives.pdl_cluster import pdl_wait
from sparse_attn.tilelang_kernels.primitives.ptx import (
    PRELUDE,
    copy_async,
    max_halves,
    once,
    permute_bytes,
    store_word,
)
from sparse_attn.tilelang_kernels.primitives.query_rows import Rows
from sparse_attn.tilelang_kernels.primitives.warp import trade
from sparse_attn.tilelang_kernels.primitives.windows import Windows, find_run, split_of
from sparse_attn.tilelang_kernels.runtime.jit import hopper_jit

THREADS = 128
KEYS = 512  # in a stage
N = 128  # keys in a GEMM
PARTS = KEYS // N
BANK_SHIFT = 4  # spare words that spread the rows of results over the banks
CHUNK = paging.CHUNK_BYTES


@T.macro
def _look_up(
    args: common.Signature,
    rows: Rows,
    start: T.PrimExpr,
    tile: T.PrimExpr,
    count: T.PrimExpr,
    addresses: T.Buffer,
) -> None:
    for j in T.unroll(KEYS // THREADS):
        place = common.find_code(args, rows, start, tile * KEYS + j * THREADS + T.get_thread_binding(), count)
        addresses[j] = paging.row_address(args.codes, place, rows.group)


@T.macro
def _load(ring: T.Buffer, stage: T.PrimExpr, codes: T.Buffer, addresses: T.Buffer) -> None:
    for j in T.unroll(KEYS // THREADS):
        paging.copy_rows(ring, stage, j * THREADS + T.get_thread_binding() // 32 * 32, codes, addresses[j])


@T.macro
def _start(
    dots: T.Buffer,
    queries: T.Buffer,
    first_row: T.PrimExpr,
    codes: T.Buffer,
    first_key: T.PrimExpr,
    width: int,
) -> None:
    wgmma.begin(dots)
    for at in T.unroll(0, width, wgmma.STEP_BYTES):
        wgmma.step_from_shared(
            dots, N, "float8_e4m3fn", queries, first_row * width + at, codes, first_key * width + at, at > 0
        )
    T.warpgroup_commit_batch()


@T.macro
def _pool(dots: T.Buffer, best: T.Buffer, first: int, block_size: int) -> None:
    """Leave in ``best``, from ``first`` on, this thread's maxima of each block: its two rows in one word."""
    pairs, rows = block_size // 8, T.alloc_local((2,), T.uint32)
    for block in T.unroll(N // block_size):
        for i in T.unroll(2 * pairs):
            word = dots[block * 2 * pairs + i]
            rows[i % 2] = T.Select(i < 2, word, max_halves(rows[i % 2], word))
        best[first + block] = max_halves(
            permute_bytes(rows[0], rows[1], 0x5410), permute_bytes(rows[0], rows[1], 0x7632)
        )


@T.macro
def _keep(best: T.Buffer, results: T.Buffer, row_tile: T.PrimExpr, first: T.PrimExpr) -> None:
    """Reduce ``best`` over the four lanes that share its rows, into ``results`` from block ``first`` on."""
    thread = T.get_thread_binding()
    for j in T.unroll(best.shape[0] // 4):
        low = once(trade(best[4 * j], best[4 * j + 1], 1, max_halves))
        high = once(trade(best[4 * j + 2], best[4 * j + 3], 1, max_halves))
        store_word(
            results[row_tile * 32 + thread // 4, first + 4 * j + thread % 4], trade(low, high, 2, max_halves)
        )


@T.macro
def _write(
    scores: T.Buffer, results: T.Buffer, targets: T.Buffer, row_tile: T.PrimExpr, first_block: T.PrimExpr
) -> None:
    """Write the 16 rows of a tile that this warp scored. Two lanes write a sector between them."""
    thread = T.get_thread_binding()
    pair, r = row_tile * 32 + thread // 4, thread // 2 % 2
    row = pair // 8 * 16 + pair % 8 + 8 * r
    target, scored = once(targets[row, 0]), once(targets[row, 1])
    words, halves = T.alloc_local((8,), T.uint32), T.alloc_local((8,), T.float16)
    for sector in T.unroll(0, results.shape[1] - BANK_SHIFT, SECTOR):
        at = sector + thread % 2 * 8
        for i in T.vectorized(8):
            words[i] = results[pair, at + i]
        for i in T.unroll(8):
            halves[i] = T.reinterpret(once(T.cast(words[i] >> T.cast(16 * r, T.uint32), T.uint16)), T.float16)
        if first_block + at + 8 > scored:
            for i in T.unroll(8):
                halves[i] = T.Select(first_block + at + i < scored, halves[i], -T.infinity(T.float16))
        if target >= 0 and first_block + sector < scores.shape[1]:
            for i in T.vectorized(8):
                scores[target, first_block + at + i] = halves[i]


@hopper_jit
def block_scores_hopper_kernel(width: int, block_size: int, block_rows: int) -> T.PrimFunc:
    args = common.signature(width)
    padded = max(width, wgmma.STEP_BYTES)
    stage_blocks = KEYS // block_size
    round_blocks = max(stage_blocks, SECTOR)  # that are written together
    round_tiles = round_blocks // stage_blocks

    @T.prim_func
    def block_scores_hopper(
        q: args.q,
        codes: args.codes,
        starts: args.starts,
        ends: args.ends,
        table: args.table,
        scores: args.scores,
        columns: T.int32,
        per_sequence: T.int32,
        thread_blocks: T.int32,
        splits: T.int32,
    ) -> None:
        with T.Kernel(thread_blocks, splits, threads=THREADS, prelude=PRELUDE) as (block, split):
            T.annotate_min_blocks_per_sm(3)
            q_shared = T.alloc_shared((block_rows, padded), T.float8_e4m3fn)
            ring = T.alloc_shared((2, KEYS, padded), T.float8_e4m3fn)
            targets = T.alloc_shared((block_rows, 2), T.int32)  # a row in scores, and how many blocks it gets
            # A word holds a block's score for two rows.
            results = T.alloc_shared((block_rows // 2, round_blocks + BANK_SHIFT), T.uint32)
            T.annotate_layout({tile: make_swizzled_layout(tile) for tile in (q_shared, ring)})
            # Each GEMM has sums of its own: ptxas drops one whose float16 sums a later one reuses.
            dots = [T.alloc_local((N // 4,), T.uint32) for _ in range(PARTS)]
            best = T.alloc_local((stage_blocks,), T.uint32)
            addresses = T.alloc_local((KEYS // THREADS,), T.uint32)
            queries, keys = T.alloc_wgmma_desc(), T.alloc_wgmma_desc()
            wgmma.describe(queries, q_shared, padded, 0)
            wgmma.describe(keys, ring, padded, 0)

            T.clear(best)

            thread = T.get_thread_binding()
            pdl_wait(trigger=False)
            windows = Windows(starts, ends, columns)
            rows = common.locate_rows(args, block, per_sequence, block_rows)
            row_tiles = once(T.ceildiv(rows.queries * rows.heads_per_query, 64))
            for turn in T.serial(T.ceildiv(block_rows * padded, THREADS * CHUNK)):
                row, at = (turn * THREADS + thread) * CHUNK // padded, thread * CHUNK % padded
                query, head, real = rows.at(row)
                copy_async(
                    q_shared[row, at],
                    q[rows.first_query + query, head, at % width],
                    CHUNK,
                    real and at < width,
                )

            first, last = T.alloc_var(T.int32, init=rows.first_query), once(rows.first_query + rows.queries)
            stop, start, end = T.alloc_var(T.int32), T.alloc_var(T.int32), T.alloc_var(T.int32)
            while first < last:
                find_run(windows, first, last, stop, start, end)
                count = once(common.scored_blocks(start, end, block_size) * block_size)
                rounds = once(T.ceildiv(count, round_tiles * KEYS))
                first_round, own_rounds = split_of(rounds, split, splits)
                first_tile, tiles = once(first_round * round_tiles), once(own_rounds * round_tiles)
                _look_up(args, rows, start, first_tile, count, addresses)
                T.sync_threads()
                if tiles > 0:
                    _load(ring, 0, codes, addresses)
                for turn in T.serial(T.ceildiv(block_rows, THREADS)):
                    if turn * THREADS + thread < block_rows:
                        query, target, scored = common.row_facts(
                            args, windows, rows, turn * THREADS + thread, block_size
                        )
                        targets[turn * THREADS + thread, 0] = T.Select(
                            first <= query and query < stop, target, -1
                        )
                        targets[turn * THREADS + thread, 1] = scored
                T.sync_threads()

                for tile in T.serial(tiles):
                    _look_up(args, rows, start, first_tile + tile + 1, count, addresses)
                    T.ptx_wait_group(0)
                    T.fence_proxy_async()
                    T.sync_threads()
                    if tile + 1 < tiles:
                        _load(ring, (tile + 1) % 2, codes, addresses)
                    place = tile % round_tiles * stage_blocks
                    for row_tile in T.serial(row_tiles):
                        for part in tuple(range(PARTS)):
                            _start(
                                dots[part], queries, row_tile * 64, keys, tile % 2 * KEYS + part * N, padded
                            )
                        # That of the row tile before; the first turn's is overwritten.
                        _keep(best, results, T.max(row_tile - 1, 0), place)
                        for part in tuple(range(PARTS)):
                            wgmma.wait(dots[part], PARTS - 1 - part)
                            _pool(dots[part], best, part * N // block_size, block_size)
                    _keep(best, results, row_tiles - 1, place)
                    if tile % round_tiles == round_tiles - 1:
                        T.sync_warp()
                        for row_tile in T.serial(row_tiles):
                            _write(
                                scores,
                                results,
                                targets,
                                row_tile,
                                (first_round + tile // round_tiles) * round_blocks,
                            )

                for turn in T.serial(row_tiles * 8):
                    row = turn * 8 + thread // 16
                    common.fill_row(
                        scores, targets[row, 0], rounds * round_blocks, split * 16 + thread % 16, splits * 16
                    )
                first = stop
            T.ptx_wait_group(0)

    return block_scores_hopper

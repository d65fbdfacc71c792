"""Code scores with the max-pool fused in, on ``mma.sync``: for few queries, and for GPUs before Hopper.

Each of four warps holds the same (query, head) pairs in registers, and reads a quarter of a round. It starts
the loads of a whole tile at once, looks up the next tile's pages, and then multiplies 16 keys at a time.
Codes become float16 by shifts and masks alone, which is exact.

Compiles once per format, block size and row count.
"""

from functools import partial
from typing import NamedTuple

import tilelang.language as T

from sparse_attn.layout import SECTOR
from sparse_attn.tilelang_kernels.gate import common
from sparse_attn.tilelang_kernels.gate.common import PRELUDE, THREADS, UNIT, Format, Results, Run
from sparse_attn.tilelang_kernels.primitives import mma
from sparse_attn.tilelang_kernels.primitives.pdl_cluster import pdl_trigger, pdl_wait
from sparse_attn.tilelang_kernels.primitives.ptx import max_halves, once, pack_halves
from sparse_attn.tilelang_kernels.primitives.query_rows import Rows
from sparse_attn.tilelang_kernels.primitives.windows import Windows
from sparse_attn.tilelang_kernels.runtime.jit import portable_jit

WARPS = THREADS // 32
FEW_ROWS = 8
TILE_WORDS = 32  # that a lane has in flight, about
FP8_SHRINKS, FOUR_BIT_SHRINKS = 256.0, 128.0  # by how much ``common.cuh`` leaves the float16 too small


class Mainloop(NamedTuple):
    """What stays the same from one round to the next."""

    form: Format
    block_size: int
    queries: T.Buffer  # uint32 [rows / 8 * slices * 4], as operands of ``mma.step``
    results: Results

    @property
    def octets(self) -> int:
        return int(self.results.targets.shape[0]) // 8


def row_counts(form: Format) -> tuple[int, int]:
    """Return how many (query, head) pairs a thread block can take: few, or as many as fit its registers."""
    return FEW_ROWS, 32 if form.width <= 256 else 16


def resident(form: Format, rows: int) -> int:
    """Return how many thread blocks share an SM."""
    held = rows // 2 * form.slices  # registers with queries
    return 4 if held <= 32 else 3 if held <= 72 else 2


def tile_keys(form: Format) -> int:
    return 16 << min(3, max(1, TILE_WORDS // (2 * form.lane_words)).bit_length() - 1)


def round_blocks(form: Format, block_size: int, rows: int) -> int:
    """Few rows write little, and get half a sector: a short decode step then fills more thread blocks."""
    return max(SECTOR // 2 if rows == FEW_ROWS else SECTOR, WARPS * tile_keys(form) // block_size)


@T.macro
def _hold_queries(loop: Mainloop, q: T.Buffer, rows: Rows) -> None:
    form, lane, words = loop.form, T.get_thread_binding() % 32, T.alloc_local((2,), T.int32)
    for octet in T.unroll(loop.octets):
        query, head, _ = rows.at(8 * octet + lane // 4)
        for index in T.unroll(form.slices):
            unit = form.unit(lane % 4, index)
            T.clear(words)
            if unit < form.width // UNIT:
                for i in T.vectorized(2):
                    words[i] = q[rows.first_query + query, head, 2 * unit + i]
            for i in T.unroll(4):
                halves = common.convert("fp8_as_halves", words[i // 2], i % 2)
                loop.queries[(octet * form.slices + index) * 4 + i] = halves


@T.macro
def _look_up(run: Run, first: T.PrimExpr, addresses: T.Buffer) -> None:
    """Find the codes of the tile from position ``first`` on."""
    for j in tuple(range(int(addresses.shape[0]))):
        addresses[j] = run.address(first + 32 * j + T.get_thread_binding() % 32)


@T.macro
def _load(loop: Mainloop, run: Run, addresses: T.Buffer, words: T.Buffer) -> None:
    """Start reading a tile. A row of ``words`` is one of eight keys."""
    lane, keys = T.get_thread_binding() % 32, tile_keys(loop.form)
    T.clear(words)
    for j in tuple(range(keys // 8)):
        address = once(T.shfl_sync(addresses[j // 4], j % 4 * 8 + lane // 4))
        common.load_code(loop.form, run.args.codes, address, words, j)


@T.macro
def _multiply(loop: Mainloop, words: T.Buffer, first: T.PrimExpr, best: T.Buffer) -> None:
    """Raise ``best`` to the scores of the 16 keys in ``words[first : first + 2]``."""
    form, keys = loop.form, T.alloc_local((4,), T.uint32)
    dots, factors = T.alloc_local((4 * loop.octets,), T.float32), T.alloc_local((2,), T.float32)
    T.clear(dots)
    for step in T.unroll(2 * form.slices):
        for i in T.unroll(4):
            if form.four_bit:
                keys[i] = common.convert(
                    "channels_as_halves", words[first + i % 2, step // 2], step % 2, i // 2
                )
            else:
                keys[i] = common.convert("fp8_as_halves", words[first + i % 2, step], i // 2)
        for octet in T.unroll(loop.octets):
            mma.step(dots, 4 * octet, keys, 0, loop.queries, (octet * 2 * form.slices + step) * 2)
    for r in T.unroll(2):
        factors[r] = common.as_float(common.shared_scale(words[first + r, 0])) if form.four_bit else 1.0
    for j in T.unroll(2 * loop.octets):
        at = j // 2 * 4 + j % 2
        best[j] = T.max(best[j], T.max(dots[at] * factors[0], dots[at + 2] * factors[1]))


@T.macro
def _end_block(loop: Mainloop, best: T.Buffer, block: T.PrimExpr) -> None:
    lane = T.get_thread_binding() % 32
    factor = FP8_SHRINKS * (FOUR_BIT_SHRINKS if loop.form.four_bit else FP8_SHRINKS)
    for octet in T.unroll(loop.octets):
        pair = T.alloc_var(T.uint32, init=pack_halves(best[2 * octet] * factor, best[2 * octet + 1] * factor))
        for bit in T.unroll(3):
            pair = max_halves(pair, T.shfl_xor(pair, 4 << bit))
        if lane < 4:
            loop.results.scores[4 * octet + lane, block] = pair
    T.fill(best, -T.infinity(T.float32))


@T.macro
def _score(loop: Mainloop, run: Run) -> None:
    keys, round_keys = tile_keys(loop.form), loop.results.blocks * loop.block_size
    words = T.alloc_local((keys // 8, loop.form.lane_words), T.int32)
    best = T.alloc_local((2 * loop.octets,), T.float32)
    addresses = T.alloc_local((-(-keys // 32),), T.uint32)
    tiles, warp_first = round_keys // WARPS // keys, T.get_thread_binding() // 32 * (round_keys // WARPS)
    T.fill(best, -T.infinity(T.float32))
    _look_up(run, run.first_round * round_keys + warp_first, addresses)
    for number in T.serial(run.first_round, run.first_round + run.rounds):
        for tile in T.unroll(tiles, unroll_factor=1):
            first = warp_first + tile * keys
            _load(loop, run, addresses, words)
            following = T.Select(tile + 1 < tiles, first + keys, round_keys + warp_first)
            _look_up(run, number * round_keys + following, addresses)
            for at in T.unroll(0, keys, 16):
                _multiply(loop, words, at // 8, best)
                if (first + at + 16) % loop.block_size == 0:
                    _end_block(loop, best, (first + at) // loop.block_size)
        common.write_round(run.args.scores, loop.results, number)


@portable_jit
def block_scores_portable_kernel(width: int, four_bit: bool, block_size: int, block_rows: int) -> T.PrimFunc:
    form = Format(width, four_bit)
    args = common.signature(form)

    @T.prim_func
    def block_scores_portable(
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
            T.annotate_min_blocks_per_sm(resident(form, block_rows))
            results = common.allocate_results(block_rows, round_blocks(form, block_size, block_rows))
            loop = Mainloop(
                form, block_size, T.alloc_local((block_rows // 2 * form.slices,), T.uint32), results
            )
            pdl_wait(trigger=False)
            rows = common.locate_rows(args, block, per_sequence, block_rows)
            _hold_queries(loop, q, rows)
            windows = Windows(starts, ends, columns)
            common.score_runs(
                args, windows, rows, (split, splits), results, block_size, partial(_score, loop)
            )
            pdl_trigger()

    return block_scores_portable

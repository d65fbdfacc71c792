"""Code scores with the max-pool fused in, on Hopper, for many queries. Token scores stay in registers.

A thread block is one warpgroup. Its pooling hides under its next GEMM, and those of the others on its SM.
It keeps up to 256 (query, head) pairs in shared memory. The 64 rows of a GEMM are two keys each of 32
different blocks, and the next GEMM takes the next two. So a thread only ever sees one block of a round, and
pools it without a shuffle. Sums are float16, so that one instruction scales or compares two.

Compiles once per format and block size.
"""

import math
from functools import partial
from typing import NamedTuple

import tilelang.language as T
from tilelang.layout import make_swizzled_layout

from sparse_attn.tilelang_kernels.gate import common
from sparse_attn.tilelang_kernels.gate.common import PRELUDE, THREADS, UNIT, Format, Results, Run
from sparse_attn.tilelang_kernels.primitives import wgmma
from sparse_attn.tilelang_kernels.primitives.paging import NOWHERE
from sparse_attn.tilelang_kernels.primitives.pdl_cluster import pdl_wait
from sparse_attn.tilelang_kernels.primitives.ptx import max_halves, multiply_halves, once, store_word
from sparse_attn.tilelang_kernels.primitives.query_rows import Rows
from sparse_attn.tilelang_kernels.primitives.windows import Windows
from sparse_attn.tilelang_kernels.runtime.jit import hopper_jit

ROUND = 32  # blocks
PARTS = 2  # of a GEMM's columns: one is pooled while the other is multiplied
BANK_SHIFT = 4  # spare words that spread the blocks' addresses over the banks
TURN_SLICES = 4  # of 32 channels: narrow codes are loaded for several GEMMs at once


class Mainloop(NamedTuple):
    """What stays the same from one round to the next."""

    form: Format
    block_size: int
    queries: T.Buffer  # the descriptor of their tile
    addresses: T.Buffer  # shared uint32 [ROUND, block_size + BANK_SHIFT], of a round's codes
    results: Results

    @property
    def gemms(self) -> int:
        """The GEMMs in a turn."""
        return max(1, TURN_SLICES // self.form.slices)

    @property
    def steps(self) -> int:
        """The parts of GEMMs in a turn."""
        return self.gemms * PARTS

    @property
    def turns(self) -> int:
        """The turns in a round."""
        return self.block_size // (2 * self.gemms)


def block_rows(form: Format) -> int:
    """Return how many (query, head) pairs a thread block takes."""
    return 256 if form.width <= 256 else 128


def resident(form: Format) -> int:
    """Return how many thread blocks share an SM."""
    return 3 if form.slices <= TURN_SLICES else 2


def _panel_bytes(form: Format) -> int:
    return math.gcd(form.slices * wgmma.STEP_BYTES, 128)


@T.macro
def _store_queries(form: Format, q: T.Buffer, rows: Rows, tile: T.Buffer) -> None:
    """Fill ``tile`` with the queries, whose channels go in the order in which the lanes hold the keys'."""
    units = min(4 * form.load_units, form.width // UNIT)
    words, panel = T.alloc_local((8 * form.load_units,), T.int32), _panel_bytes(form) // 4
    chunk = T.alloc_local((4,), T.int32)
    T.clear(words)
    for turn in T.serial(block_rows(form) // THREADS):
        row = turn * THREADS + T.get_thread_binding()
        query, head, _ = rows.at(row)
        for load in T.serial(form.slices // form.load_units):
            for at in T.unroll(0, 2 * units, 4):
                for i in T.vectorized(4):
                    words[at + i] = q[rows.first_query + query, head, load * 2 * units + at + i]
            for part in T.unroll(2 * form.load_units):
                to = (load * 2 * form.load_units + part) * 4
                for lane in T.unroll(4):
                    chunk[lane] = words[2 * form.unit(lane, part // 2) + part % 2]
                for lane in T.vectorized(4):
                    tile[to // panel * block_rows(form) + row, to % panel + lane] = chunk[lane]
    T.fence_proxy_async()


@T.macro
def _look_up(loop: Mainloop, run: Run, number: T.PrimExpr) -> None:
    """Find the codes of a whole round at once, so that no GEMM waits for the page table."""
    size = loop.block_size
    for step in T.unroll(ROUND * size // THREADS, unroll_factor=4):
        key = step * THREADS + T.get_thread_binding()
        store_word(loop.addresses[key // size, key % size], run.address(number * ROUND * size + key))
    T.sync_threads()


@T.macro
def _load(loop: Mainloop, run: Run, turn: T.PrimExpr, addresses: T.Buffer, words: T.Buffer) -> None:
    """Start reading the keys of ``turn``. Four lanes share a block."""
    keys = 2 * loop.gemms
    for key in T.vectorized(keys):
        addresses[key] = loop.addresses[T.get_thread_binding() // 4, turn * keys + key]
    for key in T.unroll(keys):
        common.load_code(loop.form, run.args.codes, addresses[key], words, key)


@T.macro
def _unpack(form: Format, addresses: T.Buffer, words: T.Buffer, operands: T.Buffer, scales: T.Buffer) -> None:
    """Missing keys become zeros only here: zeroing ``words`` would make a turn wait for its loads."""
    for key in T.unroll(words.shape[0]):
        exists = once(T.Select(addresses[key] == T.uint32(NOWHERE), T.uint32(0), T.uint32(0xFFFFFFFF)))
        for index in T.unroll(form.slices):
            for last in T.unroll(2):
                at = (key // 2 * form.slices + index) * 4 + last * 2 + key % 2
                if form.four_bit:
                    operands[at] = common.convert("four_channels", words[key, index], last) & exists
                else:
                    operands[at] = T.cast(words[key, 2 * index + last], T.uint32) & exists
        if form.four_bit:
            scales[key] = common.shared_scale(words[key, 0]) & exists
    T.warpgroup_fence_operand(operands, num_regs=operands.shape[0])


@T.macro
def _start_part(loop: Mainloop, step: int, operands: T.Buffer, dots: T.Buffer) -> None:
    form, rows = loop.form, block_rows(loop.form)
    skipped = step % PARTS * (rows // PARTS) * _panel_bytes(form)
    wgmma.begin(dots)
    for index in T.unroll(form.slices):
        at = wgmma.step_bytes(index, rows, _panel_bytes(form)) + skipped
        first = (step // PARTS * form.slices + index) * 4
        wgmma.fp8_step_from_registers(dots, operands, first, loop.queries, at, index > 0)
    T.warpgroup_commit_batch()


@T.macro
def _pool(form: Format, step: int, dots: T.Buffer, scales: T.Buffer, best: T.Buffer) -> None:
    for j in T.unroll(dots.shape[0] // 2):
        first, second = dots[2 * j], dots[2 * j + 1]
        if form.four_bit:
            first = multiply_halves(first, scales[step // PARTS * 2])
            second = multiply_halves(second, scales[step // PARTS * 2 + 1])
        at = step % PARTS * (dots.shape[0] // 2) + j
        best[at] = max_halves(max_halves(first, second), best[at])


@T.macro
def _score(loop: Mainloop, run: Run) -> None:
    form, thread = loop.form, T.get_thread_binding()
    words = T.alloc_local((2 * loop.gemms, form.lane_words), T.int32)
    operands = T.alloc_local((loop.gemms * form.slices * 4,), T.uint32)
    scales = T.alloc_local((2 * loop.gemms,), T.uint32)
    dots = [T.alloc_local((block_rows(form) // PARTS // 4,), T.uint32) for _ in range(PARTS)]
    best = T.alloc_local((block_rows(form) // 8,), T.uint32)
    addresses = T.alloc_local((2 * loop.gemms,), T.uint32)
    T.clear(words)
    for number in T.serial(run.first_round, run.first_round + run.rounds):
        _look_up(loop, run, number)
        _load(loop, run, 0, addresses, words)
        T.fill(best, T.uint32(common.LOWEST))
        for turn in T.unroll(loop.turns, unroll_factor=1):
            _unpack(form, addresses, words, operands, scales)
            _load(loop, run, T.min(turn + 1, loop.turns - 1), addresses, words)
            _start_part(loop, 0, operands, dots[0])
            for step in tuple(range(loop.steps)):
                if step + 1 < loop.steps:
                    _start_part(loop, step + 1, operands, dots[(step + 1) % PARTS])
                wgmma.wait(dots[step % PARTS], int(step + 1 < loop.steps))
                _pool(form, step, dots[step % PARTS], scales, best)
        for j in T.unroll(best.shape[0]):
            store_word(loop.results.scores[4 * j + thread % 4, thread // 4], best[j])
        common.write_round(run.args.scores, loop.results, number)


@hopper_jit
def block_scores_hopper_kernel(width: int, four_bit: bool, block_size: int) -> T.PrimFunc:
    form = Format(width, four_bit)
    args = common.signature(form)
    panel = _panel_bytes(form)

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
            T.annotate_min_blocks_per_sm(resident(form))
            panels = form.slices * wgmma.STEP_BYTES // panel
            q_shared = T.alloc_shared((panels * block_rows(form), panel // 4), T.int32)
            T.annotate_layout({q_shared: make_swizzled_layout(q_shared)})
            results = common.allocate_results(block_rows(form), ROUND)
            addresses = T.alloc_shared((ROUND, block_size + BANK_SHIFT), T.uint32)
            loop = Mainloop(form, block_size, wgmma.described(q_shared, panel), addresses, results)
            pdl_wait(trigger=False)
            rows = common.locate_rows(args, block, per_sequence, block_rows(form))
            _store_queries(form, q, rows, q_shared)
            windows = Windows(starts, ends, columns)
            common.score_runs(
                args, windows, rows, (split, splits), results, block_size, partial(_score, loop)
            )

    return block_scores_hopper

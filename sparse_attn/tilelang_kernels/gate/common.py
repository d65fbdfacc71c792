"""What both block-score kernels share: their arguments, how they read codes, and how they write scores.

Keys are a GEMM's rows, so a code goes straight from memory to the registers of the four lanes that multiply
it. The (query, head) pairs of one group are the columns. Codes are FP8, or 4-bit with a scale for each key.

A thread block scores a *round* of consecutive blocks, gathers the results in shared memory, and writes them
by whole 32-byte sectors: memory takes partial ones many times more slowly.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import tilelang.language as T

from sparse_attn.layout import SCALE_SHIFT, SECTOR
from sparse_attn.tilelang_kernels.primitives import paging, ptx
from sparse_attn.tilelang_kernels.primitives.ptx import element, once
from sparse_attn.tilelang_kernels.primitives.query_rows import Rows, locate
from sparse_attn.tilelang_kernels.primitives.windows import Windows, bounds, find_run, split_of
from sparse_attn.tilelang_kernels.runtime.jit import read_header

PRELUDE = ptx.PRELUDE + read_header(__file__)

THREADS = 128
CHUNK_WORDS = paging.CHUNK_BYTES // 4
UNIT = 8  # channels that a lane has of each 32
BANK_SHIFT = 8  # spare words that spread the rows of results over the banks
LOWEST = 0xFC00FC00  # two float16 of -inf


class Format(NamedTuple):
    """The codes of keys, and how four lanes share one."""

    width: int  # channels
    four_bit: bool

    @property
    def slices(self) -> int:
        """How many times 32 channels a code has."""
        return math.ceil(self.width / 32)

    @property
    def unit_words(self) -> int:
        return 1 if self.four_bit else 2

    @property
    def lane_words(self) -> int:
        return self.slices * self.unit_words

    @property
    def load_units(self) -> int:
        """The units in one load of a lane."""
        return math.gcd(self.slices, CHUNK_WORDS // self.unit_words)

    def unit(self, lane: T.PrimExpr, index: T.PrimExpr) -> T.PrimExpr:
        """Which unit ``lane`` of the four has in slice ``index``. Any order gives the same dot product."""
        return (index // self.load_units * 4 + lane) * self.load_units + index % self.load_units


class Signature(NamedTuple):
    """The tensor arguments of a block-score kernel. Queries and codes come as words."""

    q: T.Buffer
    codes: T.Buffer
    starts: T.Buffer
    ends: T.Buffer
    table: T.Buffer
    scores: T.Buffer  # [tokens * heads, blocks], padded to whole sectors


class Run(NamedTuple):
    """The keys that queries with one start score, and the rounds of them that this thread block takes."""

    args: Signature
    rows: Rows
    start: T.PrimExpr
    keys: T.PrimExpr
    first_round: T.PrimExpr
    rounds: T.PrimExpr

    def address(self, position: T.PrimExpr) -> T.PrimExpr:
        """Return the ``paging.row_address`` of the code at ``position`` from the start."""
        table, codes, column = self.args.table, self.args.codes, self.start + position
        place = paging.find(table, self.rows.sequence, column, once(position < self.keys), *codes.shape[:2])
        return once(paging.row_address(codes, place, self.rows.group))


class Results(NamedTuple):
    """A round's scores in shared memory, and where they go."""

    scores: T.Buffer  # uint32 [rows / 2, blocks + BANK_SHIFT]: a block's score for two neighbouring rows
    targets: T.Buffer  # int32 [rows, 2]: a row in the kernel's scores or -1, and how many blocks it gets

    @property
    def blocks(self) -> int:
        return int(self.scores.shape[1]) - BANK_SHIFT


def paged_codes(words: int) -> T.Buffer:
    """The annotation of a cache of codes."""
    return paging.cache_with_heads("code", words, T.int32, T.dynamic("pages, page_size, groups"))


def signature(form: Format) -> Signature:
    tokens, heads, rows, sectors = T.dynamic("tokens, heads, rows, sectors")
    return Signature(
        T.Tensor((tokens, heads, form.width // 4), T.int32),
        paged_codes(form.width // UNIT * form.unit_words),
        *bounds(),
        paging.page_table(),
        T.Tensor((rows, sectors * SECTOR), T.float16),
    )


def allocate_results(rows: int, blocks: int) -> Results:
    scores = T.alloc_shared((rows // 2, blocks + BANK_SHIFT), T.uint32)
    return Results(scores, T.alloc_shared((rows, 2), T.int32))


def locate_rows(args: Signature, block: T.PrimExpr, per_sequence: T.PrimExpr, rows: int) -> Rows:
    """Neighbouring thread blocks take neighbouring groups, whose codes share cache lines."""
    groups = args.codes.shape[2]
    tile = once(T.truncdiv(block, groups))
    return locate(
        tile, once(block - tile * groups), once(T.truncdiv(args.q.shape[1], groups)), per_sequence, rows
    )


def convert(function: str, *arguments: T.PrimExpr) -> T.PrimExpr:
    """Call a function of ``common.cuh``."""
    return T.call_pure_extern(T.uint32, function, *arguments)


def scale_halves(first_word: T.PrimExpr) -> T.PrimExpr:
    """Return the scale of a 4-bit code, as two float16 in a word."""
    return once(convert("scale_bits", first_word) * T.uint32(0x10001 << SCALE_SHIFT))


def as_float(halves: T.PrimExpr) -> T.PrimExpr:
    """Return the lower of two float16 in a word."""
    return T.cast(T.reinterpret(once(T.cast(halves, T.uint16)), T.float16), T.float32)


def shared_scale(word: T.PrimExpr) -> T.PrimExpr:
    """``scale_halves`` for the four lanes that share a key. Each gives its first word."""
    return scale_halves(T.shfl_sync(word, T.get_thread_binding() % 32 // 4 * 4))


@T.macro
def load_code(form: Format, codes: T.Buffer, address: T.PrimExpr, words: T.Buffer, key: T.PrimExpr) -> None:
    """Read this lane's share of the code at ``address`` into ``words[key]``, unless it is ``NOWHERE``."""
    lane = T.get_thread_binding() % min(4, form.width // UNIT)  # lanes that repeat a unit meet zeros in q
    loaded = form.load_units * form.unit_words
    with ptx.when(once(address != T.uint32(paging.NOWHERE))):
        for at in T.unroll(0, form.lane_words, loaded):
            for i in T.vectorized(loaded):
                words[key, at + i] = element(
                    codes, T.cast(address, T.int64) * CHUNK_WORDS + (4 * at + lane * loaded + i)
                )


@T.macro
def score_runs(
    args: Signature,
    windows: Windows,
    rows: Rows,
    split: tuple[T.PrimExpr, T.PrimExpr],
    results: Results,
    block_size: int,
    score: Callable[[Run], None],
) -> None:
    """Call ``score`` for each run of the queries that share a start, and fill the rest of their rows."""
    thread, row_count = T.get_thread_binding(), results.targets.shape[0]
    first, last = T.alloc_var(T.int32, init=rows.first_query), once(rows.first_query + rows.queries)
    stop, start, end = T.alloc_var(T.int32), T.alloc_var(T.int32), T.alloc_var(T.int32)
    while first < last:
        find_run(windows, first, last, stop, start, end)
        for turn in T.serial(T.ceildiv(row_count, THREADS)):
            row = (turn * THREADS + thread) % row_count  # spare threads repeat another's work
            own, head, real = rows.at(row)
            query = once(rows.first_query + own)
            in_run = real and first <= query and query < stop
            results.targets[row, 0] = T.Select(in_run, query * args.q.shape[1] + head, -1)
            results.targets[row, 1] = _scored_blocks(*windows.of(query), block_size)
        T.sync_threads()
        blocks = _scored_blocks(start, end, block_size)
        rounds = once(T.ceildiv(blocks, results.blocks))
        score(Run(args, rows, start, once(blocks * block_size), *split_of(rounds, *split)))
        _fill(args.scores, results.targets, rounds * results.blocks, *split)
        T.sync_threads()
        first = stop


@T.macro
def write_round(scores: T.Buffer, results: Results, number: T.PrimExpr) -> None:
    """Write a round's results. A thread takes eight blocks of two rows at a time."""
    pairs, chunks = results.scores.shape[0], results.blocks // 8
    T.sync_threads()
    for turn in T.serial(T.ceildiv(pairs * chunks, THREADS)):
        piece = turn * THREADS + T.get_thread_binding()
        with ptx.when(piece < pairs * chunks):
            _write_pair(scores, results, piece // chunks, piece % chunks * 8, number * results.blocks)
    T.sync_threads()


@T.macro
def _write_pair(
    scores: T.Buffer, results: Results, pair: T.PrimExpr, at: T.PrimExpr, origin: T.PrimExpr
) -> None:
    words, halves = T.alloc_local((8,), T.uint32), T.alloc_local((8,), T.float16)
    first = origin + at
    for i in T.vectorized(8):
        words[i] = results.scores[pair, at + i]
    for r in T.unroll(2):
        target, scored = once(results.targets[2 * pair + r, 0]), once(results.targets[2 * pair + r, 1])
        for i in T.unroll(8):
            half = once(T.cast(words[i] >> T.cast(16 * r, T.uint32), T.uint16))
            halves[i] = T.reinterpret(half, T.float16)
        with ptx.when(first + 8 > scored):
            for i in T.unroll(8):
                halves[i] = T.Select(first + i < scored, halves[i], -T.infinity(T.float16))
        if target >= 0 and first < scores.shape[1]:
            for i in T.vectorized(8):
                scores[target, first + i] = halves[i]


def _scored_blocks(start: T.PrimExpr, end: T.PrimExpr, block_size: int) -> T.PrimExpr:
    """How many blocks lie before that of a window's last column."""
    return once(T.max(end - start - 1, 0) // block_size)


@T.macro
def _fill(
    scores: T.Buffer, targets: T.Buffer, first: T.PrimExpr, split: T.PrimExpr, splits: T.PrimExpr
) -> None:
    """Write -inf from block ``first`` on, a multiple of 8. The splits share that work."""
    thread, lanes = T.get_thread_binding(), 16
    chunk = T.alloc_var(T.int32, init=first // 8 + split * lanes + thread % lanes)
    while chunk * 8 < scores.shape[1]:
        for turn in T.serial(targets.shape[0] * lanes // THREADS):
            target = once(targets[turn * (THREADS // lanes) + thread // lanes, 0])
            if target >= 0:
                for i in T.vectorized(8):
                    scores[target, chunk * 8 + i] = -T.infinity(T.float16)
        chunk += splits * lanes

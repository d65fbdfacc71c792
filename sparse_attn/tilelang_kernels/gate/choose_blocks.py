"""From block scores to a list of blocks in one launch: those over a threshold, and the best few.

A thread block takes one (query, group), and holds its ranks in registers, so they never reach memory. A radix
select finds the rank of the last of the best, and a scan places what reaches that or the threshold.

A row too long for the registers would be ranked anew for each pass. So it first chooses among its vectors of
blocks, by the best rank in each and by the same rule. Every block to keep lies in one of those.

Compiles once per dtype and thread count.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import tilelang.language as T
import torch

from sparse_attn.tilelang_kernels.gate import ranks
from sparse_attn.tilelang_kernels.gate.ranks import VECTOR, Row
from sparse_attn.tilelang_kernels.primitives.pdl_cluster import pdl_wait
from sparse_attn.tilelang_kernels.primitives.ptx import once, when
from sparse_attn.tilelang_kernels.primitives.warp import block_scan, count_bits, lowest_bit
from sparse_attn.tilelang_kernels.primitives.windows import bounds
from sparse_attn.tilelang_kernels.runtime.jit import portable_jit
from sparse_attn.tilelang_kernels.topk import histogram
from sparse_attn.tilelang_kernels.topk.common import PRELUDE, order

THREAD_COUNTS = (32, 128, 512, 1024)  # only the last gets rows that are too long for it
VECTORS = 2  # that a thread holds
HELD = VECTORS * VECTOR
NO_SHARE = -1.0  # in the place of a threshold: only the best are kept


class Chooser(NamedTuple):
    """A row, the rule for it, and the shared memory that choosing takes."""

    row: Row
    length: T.PrimExpr  # its blocks, the own one included
    best: T.PrimExpr
    share: T.PrimExpr
    by_logit: T.PrimExpr
    bins: T.Buffer
    warp_sums: list[T.Buffer]
    threads: int


class Candidates(NamedTuple):
    """The vectors among whose blocks a row chooses: those in ``chosen`` if it ``narrows``, else all."""

    chosen: T.Buffer
    narrows: T.PrimExpr | bool

    def vector(self, number: T.PrimExpr) -> T.PrimExpr:
        if self.narrows is False:
            return number
        return once(T.if_then_else(self.narrows, T.cast(self.chosen[number], T.int32), number))


@T.macro
def _order_blocks(chooser: Chooser, vector: T.PrimExpr, orders: T.Buffer, at: int = 0) -> None:
    """Rank a vector into ``orders[at:]``. Blocks past the row's end get order 0, below any other."""
    own = T.alloc_local((VECTOR,), T.float32)
    ranks.rank(chooser.row, vector, own, chooser.by_logit)
    for i in T.unroll(VECTOR):
        orders[at + i] = T.Select(vector * VECTOR + i < chooser.length, order(own[i]), T.uint32(0))


@T.macro
def _hold(
    read: Callable[..., None], piece: T.PrimExpr, items: T.PrimExpr, orders: T.Buffer, threads: int
) -> None:
    T.clear(orders)
    for j in tuple(range(VECTORS)):
        vector = once((piece * VECTORS + j) * threads + T.get_thread_binding())
        with when(vector * VECTOR < items):
            read(vector, orders, j * VECTOR)


def _reaching(orders: T.Buffer, j: int, bar: T.PrimExpr) -> T.PrimExpr:
    """Return a bit for each order of vector ``j`` that is ``bar`` or more."""
    return once(
        sum(T.Select(orders[j * VECTOR + i] >= bar, T.uint32(1 << i), T.uint32(0)) for i in range(VECTOR))
    )


@T.macro
def _choose(
    chooser: Chooser, items: T.PrimExpr, read: Callable[..., None], write: Callable[..., None], written: T.Ref
) -> None:
    """Apply the rule to so many ``items``. The ``bins`` must be clear.

    ``read(vector, orders, at)`` gives their orders, and ``write(place, item)`` lists one.
    """
    row, _, best, share, by_logit, bins, warp_sums, threads = chooser
    orders, pieces = T.alloc_local((HELD,), T.uint32), once(T.ceildiv(items, threads * HELD))
    bar, turn = T.alloc_var(T.uint32, init=0), T.alloc_var(T.int32, init=0)
    ties = T.alloc_var(T.int32, init=T.Select(items > best, best, 0))
    # The order of a float16 ends in a byte of zeros.
    passes = once(histogram.PASSES - T.Select(by_logit, int(row.scores.dtype == T.float16), 0))
    while ties > 0 and turn < passes:
        for piece in T.serial(pieces):
            with when(turn == 0 or pieces > 1):
                _hold(read, piece, items, orders, threads)
            used = once(T.ceildiv(items - piece * HELD * threads, VECTOR * threads) * VECTOR)
            histogram.count(orders, used, bar, bins, turn)
        histogram.settle(bins, 1, turn, bar, ties)
    threshold = once(order(share / T.cast(T.max(row.own, 1), T.float32)))
    if best == 0 or (share >= 0 and threshold <= bar):
        bar, ties = threshold, 0

    # All that are above the bar are kept. With ``ties``, only so many of those on it.
    counts, before, total = T.alloc_local((1,), T.int32), T.alloc_var(T.int32), T.alloc_var(T.int32)
    above = once(T.Select(ties > 0, bar + 1, T.max(bar, T.uint32(1))))
    written = 0
    for piece in T.serial(pieces):
        with when(turn == 0 or pieces > 1):
            _hold(read, piece, items, orders, threads)
        for j in tuple(range(VECTORS)):
            first = once((piece * VECTORS + j) * threads * VECTOR)
            with when(first < items):
                kept = T.alloc_var(T.uint32, init=_reaching(orders, j, above))
                tied = T.alloc_var(T.uint32, init=0)
                with when(ties > 0):
                    tied = _reaching(orders, j, bar) ^ kept
                counts[0] = count_bits(kept) + (count_bits(tied) << 16)
                block_scan(counts, warp_sums[j], before, total)
                for _ in T.unroll(once(T.min(count_bits(tied), ties - (before >> 16))), unroll_factor=1):
                    bit = lowest_bit(tied)
                    kept, tied = kept | bit, tied ^ bit
                place = once(written + (before & 0xFFFF) + T.min(before >> 16, ties))
                for i in T.unroll(once(count_bits(kept)), unroll_factor=1):
                    bit = lowest_bit(kept)
                    write(place + i, once(first + T.get_thread_binding() * VECTOR + count_bits(bit - 1)))
                    kept ^= bit
                written += (total & 0xFFFF) + T.min(total >> 16, ties)
                ties -= T.min(total >> 16, ties)


@T.macro
def _read_vectors(chosen: T.Buffer, number: T.PrimExpr, orders: T.Buffer, at: int) -> None:
    for i in T.unroll(VECTOR):
        orders[at + i] = chosen[number * VECTOR + i]


@T.macro
def _list_vector(chosen: T.Buffer, place: T.PrimExpr, vector: T.PrimExpr) -> None:
    chosen[place] = T.cast(vector, T.uint32)


@T.macro
def _choose_vectors(chooser: Chooser, vectors: T.PrimExpr, chosen: T.Buffer, count: T.Ref) -> None:
    """List in ``chosen`` the ``count`` vectors that can hold a block to keep. First it has their orders."""
    thread, threads, own = T.get_thread_binding(), chooser.threads, T.alloc_local((VECTOR,), T.uint32)
    for step in T.serial(T.ceildiv(T.ceildiv(vectors, VECTOR) * VECTOR - thread, threads)):
        vector = once(step * threads + thread)
        _order_blocks(chooser, vector, own)
        chosen[vector] = reduce(T.max, [own[i] for i in range(VECTOR)])
    T.sync_threads()
    _choose(chooser, vectors, partial(_read_vectors, chosen), partial(_list_vector, chosen), count)
    histogram.clear(chooser.bins, threads)
    T.sync_threads()


@T.macro
def _read_blocks(
    chooser: Chooser, candidates: Candidates, number: T.PrimExpr, orders: T.Buffer, at: int
) -> None:
    _order_blocks(chooser, candidates.vector(number), orders, at)


@T.macro
def _list_block(
    lists: T.Buffer, index: T.PrimExpr, candidates: Candidates, place: T.PrimExpr, item: T.PrimExpr
) -> None:
    lists[index, place] = candidates.vector(item // VECTOR) * VECTOR + item % VECTOR


@portable_jit
def choose_blocks_kernel(dtype: torch.dtype, threads: int) -> T.PrimFunc:
    Scores, (Starts, Ends) = ranks.annotation(dtype), bounds()
    rows, room = Scores.shape[0], T.dynamic("room")
    piece, has_long_rows = threads * HELD, threads == THREAD_COUNTS[-1]

    @T.prim_func
    def choose_blocks(
        scores: Scores,
        starts: Starts,
        ends: Ends,
        lists: T.Tensor((rows, room), T.int32),
        groups: T.int32,
        block_bits: T.int32,
        blocks: T.int32,
        best: T.int32,
        share: T.float32,
    ) -> None:
        with T.Kernel(rows, threads=threads, prelude=PRELUDE) as index:
            T.annotate_min_blocks_per_sm(1024 // threads)
            bins = T.alloc_shared(histogram.BINS_SHAPE, T.int32)
            warp_sums = [T.alloc_shared((threads // 32,), T.int32) for _ in range(VECTORS)]
            chosen = T.alloc_shared((piece if has_long_rows else 1,), T.uint32)
            thread = T.get_thread_binding()
            if best > 0:
                histogram.clear(bins, threads)
            pdl_wait()
            window = ranks.window_of(starts, ends, T.truncdiv(index, groups))
            row = ranks.locate(scores, index, window, block_bits, blocks, threads)
            length, by_logit = once(T.min(row.own + 1, blocks)), once(share < 0 and row.heads == 1)
            chooser = Chooser(row, length, best, share, by_logit, bins, warp_sums, threads)
            if by_logit:
                T.sync_threads()
            else:
                ranks.prepare(row, threads)

            items, written = T.alloc_var(T.int32, init=length), T.alloc_var(T.int32)
            vectors = once(T.ceildiv(length, VECTOR))
            narrows = has_long_rows and once(
                length > piece and best > 0 and 2 * best < vectors and vectors <= piece
            )
            if narrows:
                _choose_vectors(chooser, vectors, chosen, written)
                items = written * VECTOR
            candidates = Candidates(chosen, narrows)
            read, write = (
                partial(_read_blocks, chooser, candidates),
                partial(_list_block, lists, index, candidates),
            )
            _choose(chooser, once(items), read, write, written)
            for step in T.serial(T.ceildiv(room - written - thread, threads)):
                lists[index, written + step * threads + thread] = -1

    return choose_blocks

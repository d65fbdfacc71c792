"""Reading a long row once, and keeping in shared memory the few scores that can be among the best."""

from typing import NamedTuple

import tilelang.language as T

from sparse_attn.tilelang_kernels.primitives.ptx import once, when
from sparse_attn.tilelang_kernels.primitives.warp import block_scan, count_bits, lowest_bit
from sparse_attn.tilelang_kernels.topk import histogram, rows
from sparse_attn.tilelang_kernels.topk.common import lowest_score, order
from sparse_attn.tilelang_kernels.topk.rows import HELD, Row

THREADS = 256
CAPACITY = THREADS * HELD
SAMPLE_SPACING, FEWEST_SAMPLES = 128, 512


class Kept(NamedTuple):
    """Shared memory for the candidates, in the order of their positions."""

    orders: T.Buffer
    positions: T.Buffer


@T.macro
def estimate_threshold(row: Row, k: T.PrimExpr, bins: T.Buffer, threshold: T.Ref) -> None:
    """Aim four standard deviations below the k-th score. The jitter keeps periodic rows from fooling us."""
    each = once(T.clamp(row.length // (SAMPLE_SPACING * THREADS), FEWEST_SAMPLES // THREADS, HELD))
    spacing = once(T.cast(row.length, T.float32) / T.cast(each * THREADS, T.float32))
    orders, values = T.alloc_local((HELD,), T.uint32), T.alloc_local((4,), T.float32)
    T.clear(orders)
    for first in tuple(range(0, HELD, 4)):
        with when(first < each):
            for j in T.unroll(4):
                i = (first + j) * THREADS + T.get_thread_binding()
                offset = (T.cast(i, T.float32) + T.cast(i * 40503 & 0xFFFF, T.float32) * 2.0**-16) * spacing
                values[j] = row.at(once(T.min(T.cast(offset, T.int32), row.length - 1)))
            for j in T.unroll(4):
                orders[first + j] = T.Select(first + j < each, order(values[j]), T.uint32(0))
    expected = once(T.cast(k, T.float32) / spacing)
    rank = T.min(T.cast(expected + 4 * T.sqrt(expected), T.int32) + 3, each * THREADS)
    prefix, wanted = T.alloc_var(T.uint32), T.alloc_var(T.int32, init=rank)
    histogram.select(orders, each, bins, prefix, wanted)
    threshold = lowest_score(prefix)  # noqa: F841


@T.macro
def collect(
    row: Row,
    first: T.PrimExpr,
    turns: T.PrimExpr,
    threshold: T.PrimExpr,
    kept: Kept,
    sums: T.Buffer,
    count: T.Ref,
) -> None:
    """Count the scores that reach ``threshold``, and keep them while there is room.

    It reads ``turns`` times ``CAPACITY`` from position ``first`` on. A turn's loads are in flight while the
    last turn's are sorted out.
    """
    thread = T.get_thread_binding()
    values, counts = T.alloc_local((HELD,), T.float32), T.alloc_local((1,), T.int32)
    word, before, total = T.alloc_var(T.uint32), T.alloc_var(T.int32), T.alloc_var(T.int32)
    count, word = 0, T.uint32(0)
    for turn in T.serial(turns + 1):
        warp_first = once(first + turn * CAPACITY + thread // 32 * 32 * HELD)
        with when(turn > 0):
            rows.find_reaching(values, threshold, row.length - warp_first + CAPACITY, word)
        with when(turn < turns):
            rows.load(row, warp_first, values)
        with when(turn > 0):
            counts[0] = count_bits(word)
            block_scan(counts, sums, before, total)
            for i in T.serial(T.Select(count + total <= CAPACITY, counts[0], 0)):
                bit = lowest_bit(word)
                position = first + (turn - 1) * CAPACITY + thread * HELD + count_bits(bit - 1)
                kept.positions[count + before + i] = position
                word ^= bit
            T.sync_threads()
            added = once(T.Select(count + total <= CAPACITY, total, 0))
            for part in T.serial(T.ceildiv(added - thread, 2 * THREADS)):  # read again, from the cache
                places = [once(count + T.min((2 * part + j) * THREADS + thread, added - 1)) for j in range(2)]
                scores = [once(row.at(once(kept.positions[place]))) for place in places]
                for j in (0, 1):
                    kept.orders[places[j]] = T.reinterpret(once(order(scores[j])), T.int32)
            count += total

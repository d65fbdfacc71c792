"""Lists turned inside out: for each span of keys, a bucket of the queries that list some of it.

A span is a block, or as many as make 64 columns. ``block_union`` moves a query's blocks here when few others
in its tile list their span. A bucket's record names the query, its blocks in the span, and the slot among
its own for the partial result. Slots are taken in the order of the list, so only the order within a bucket
varies from run to run, and no result depends on that.

A query gives up only spans that it sees whole, and only if it starts where its sequence's last query does.
"""

import math
from typing import NamedTuple

import tilelang.language as T

from sparse_attn.tilelang_kernels.block_attention.lists import THREADS, WARPS, Lists, Segment
from sparse_attn.tilelang_kernels.primitives.ptx import once, when
from sparse_attn.tilelang_kernels.primitives.warp import ballot, block_scan, count_bits
from sparse_attn.tilelang_kernels.primitives.windows import Windows

SHORTEST_SPAN = 64
MAX_SLOTS = 128  # of a query and list; what does not fit stays in the union
MAX_QUERIES = 1 << 15
SLOT_SHIFT, QUERY_SHIFT = 8, 16  # a record's lowest bits are those of the span's blocks


class Buckets(NamedTuple):
    records: T.Buffer  # [sequences, lists, spans, capacity]
    sizes: T.Buffer  # [sequences, lists, spans], zero at first
    taken: T.Buffer  # [tokens, lists], the slots in use, zero at first


def annotations() -> Buckets:
    *leading, capacity = T.dynamic("bucket_sequences, bucket_lists, spans, capacity")
    taken = T.Tensor((T.dynamic("bucket_tokens"), leading[1]), T.int32)
    return Buckets(T.Tensor((*leading, capacity), T.int32), T.Tensor(tuple(leading), T.int32), taken)


def span_of(block_size: int) -> int:
    return max(SHORTEST_SPAN, block_size)


def query_of(record: T.PrimExpr) -> T.PrimExpr:
    return record >> QUERY_SHIFT


def slot_of(record: T.PrimExpr) -> T.PrimExpr:
    return record >> SLOT_SHIFT & (1 << QUERY_SHIFT - SLOT_SHIFT) - 1


def _span_bits(segment: Segment) -> T.PrimExpr:
    """Return the log of the blocks in a span."""
    return once(T.max(int(math.log2(SHORTEST_SPAN)) - segment.block_bits, 0))


def _clear_bit(word: T.BufferLoad, bit: T.PrimExpr) -> T.PrimExpr:
    """Return the word as it was."""
    return once(T.call_extern(T.int32, "atomicAnd", T.access_ptr(word, "rw"), ~bit))


@T.macro
def find_rare_spans(
    segment: Segment, rare: T.Buffer, query_cost: T.PrimExpr, warp_sums: T.Buffer, saved: T.Ref
) -> None:
    """Flag the spans whose queries cost less, at ``query_cost`` keys each, than their keys in the union.

    ``saved`` is the sum of the differences. The flags are ready for every thread on return.
    """
    own_saving = T.alloc_local((1,), T.int32)
    own_saving[0] = 0
    span_bits = _span_bits(segment)
    queries, used, either = T.alloc_var(T.int32), T.alloc_var(T.int32), T.alloc_var(T.int32)
    for turn in T.serial(once(T.ceildiv((segment.blocks >> span_bits) - T.get_thread_binding(), THREADS))):
        span = once(turn * THREADS + T.get_thread_binding())
        queries = 0
        used = 0
        for word in T.serial(segment.words):
            either = 0
            for block in T.serial(once(1 << span_bits)):
                bits = once(segment.word(word, (span << span_bits) + block))
                either = either | bits
                used = used | T.cast(bits != 0, T.int32) << block
            queries += count_bits(either)
        saving = once((count_bits(used) << segment.block_bits) - queries * query_cost)
        rare[span] = T.cast(saving > 0, T.uint8)
        own_saving[0] += T.max(saving, 0)
    block_scan(own_saving, warp_sums, queries, saved)


@T.macro
def fill(
    buckets: Buckets,
    segment: Segment,
    lists: Lists,
    windows: Windows,
    rare: T.Buffer,
    sequence: T.PrimExpr,
    slots: T.PrimExpr,
) -> None:
    """Move the ``rare`` spans' bits from the bitmap to the buckets. A warp takes a query at a time."""
    lane, warp, span_bits = T.get_thread_binding() % 32, T.get_thread_binding() // 32, _span_bits(segment)
    lower_lanes = once((T.uint32(1) << T.cast(lane, T.uint32)) - T.uint32(1))
    position, taken, own_blocks = T.alloc_var(T.int32), T.alloc_var(T.int32), T.alloc_var(T.int32)
    for turn in T.serial(T.ceildiv(segment.stop - segment.first - warp, WARPS)):
        query = once(segment.first + turn * WARPS + warp)
        word, bit = segment.bit_of(query)
        start, end = windows.of(query)
        whole_spans = once(end - start >> segment.block_bits + span_bits)
        taken = buckets.taken[query, lists.number]
        position = 0
        while position < lists.length:
            block = lists.read(query, position + lane)
            span = once(block >> span_bits)
            inside = once(T.And(segment.holds(block), span < whole_spans))
            offset = once(T.Select(inside, block - segment.first_block, 0))
            left = once(T.And(rare[once(offset >> span_bits)] != 0, segment.word(word, offset) & bit != 0))
            wanted = once(T.And(inside, left))
            alike = once(T.cast(T.match_any_sync(T.Select(wanted, span, -1)), T.uint32))
            claims = once(T.And(wanted, count_bits(alike & lower_lanes) == 0))
            claimed = ballot(claims)
            slot = once(taken + count_bits(claimed & lower_lanes))
            with when(once(T.And(claims, slot < slots))):
                own_blocks = 0
                for j in T.serial(once(1 << span_bits)):
                    before = _clear_bit(segment.word(word, (offset >> span_bits << span_bits) + j), bit)
                    own_blocks = own_blocks | T.cast(before & bit != 0, T.int32) << j
                at = once(T.atomic_add(buckets.sizes[sequence, lists.number, span], 1, return_prev=True))
                record = query << QUERY_SHIFT | slot << SLOT_SHIFT | own_blocks
                buckets.records[sequence, lists.number, span, at] = record
            taken = T.min(taken + count_bits(claimed), slots)
            T.sync_warp()
            position = lists.advance(T.Select(taken < slots, position + 32, lists.length), block)
        if lane == 0:
            buckets.taken[query, lists.number] = taken

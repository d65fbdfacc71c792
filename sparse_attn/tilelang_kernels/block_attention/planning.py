"""The host's side of a plan: how many queries it covers, and the memory that it takes."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_attn.tilelang_kernels.block_attention import buckets
from sparse_attn.tilelang_kernels.block_attention.block_union import BITS, block_union_kernel
from sparse_attn.tilelang_kernels.block_attention.common import tile_width
from sparse_attn.tilelang_kernels.block_attention.merge_slots import LSE_COPIES
from sparse_attn.tilelang_kernels.block_attention.window_union import WINDOW_BLOCK, window_union_kernel
from sparse_attn.tilelang_kernels.runtime import launch
from sparse_attn.tilelang_kernels.runtime.jit import Variant
from sparse_attn.tilelang_kernels.runtime.launch import (
    as_loadable,
    as_pages,
    as_table,
    column_count,
    optional,
    row_chunks,
    row_tiles,
)

ROW_COST = 2  # a (query, head) row in a bucket takes as long as this many keys in a tile's union
SPAN_COST = 2  # and to start on a span, as long as this many times its keys
MANY_QUERIES = 256  # from this many in a sequence on, work that is done once for each key can pay
PLAN_ROOM = 1.5  # times the usual scratch memory: enough for a layer's chunk of the longest lists
BY_KEY_COLUMNS = 8192  # up to here, few blocks are rare


class Call(NamedTuple):
    """The op's inputs, as the kernels take them."""

    q: Tensor
    keys: Tensor
    values: Tensor
    blocks: Tensor | None
    block_size: int
    trailing_padding: bool
    starts: Tensor
    ends: Tensor
    table: Tensor
    columns: int

    @classmethod
    def of(
        cls,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        blocks: Tensor | None,
        block_size: int,
        trailing_padding: bool,
        starts: Tensor | None,
        ends: Tensor,
        page_table: Tensor | None,
    ) -> "Call":
        keys, values = as_pages("keys", keys, keys.ndim == 4), as_pages("values", values, values.ndim == 4)
        if blocks is None:
            block_size = WINDOW_BLOCK
        elif blocks.stride(2) != 1:
            blocks = blocks.contiguous()
        windows = optional(starts, 1, q), ends.contiguous(), as_table(page_table, q)
        lists = blocks, block_size, trailing_padding
        return cls(as_loadable(q), keys, values, *lists, *windows, column_count(keys, page_table))

    def of_queries(self, queries: slice, sequences: slice) -> "Call":
        blocks = None if self.blocks is None else self.blocks[queries]
        starts, ends, table = self.starts[queries], self.ends[queries], self.table[sequences]
        return self._replace(q=self.q[queries], blocks=blocks, starts=starts, ends=ends, table=table)

    @property
    def format(self) -> tuple[int, torch.dtype, int]:
        """The leading constants of every attention kernel."""
        return self.q.shape[2], self.q.dtype, self.block_size

    @property
    def lists(self) -> int:
        return self.keys.shape[2] if self.blocks is None else self.blocks.shape[1]

    @property
    def context(self) -> int:
        """The most blocks in a window."""
        return math.ceil(self.columns / self.block_size)

    @property
    def listed(self) -> int:
        """The most blocks that one query sees."""
        return self.context if self.blocks is None else min(self.blocks.shape[2], self.context)

    @property
    def sees_nothing(self) -> bool:
        return not (self.keys.numel() and self.listed)

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The queries, the sequences, and the heads that share a list."""
        return len(self.q), max(len(self.table), 1), self.q.shape[1] // self.lists

    @property
    def has_many_queries(self) -> bool:
        return len(self.q) // self.sizes[1] >= MANY_QUERIES

    @property
    def query_cost(self) -> int:
        """As how many keys of a union a query in a bucket counts."""
        return ROW_COST * self.sizes[2]

    @property
    def slots(self) -> int:
        """How many spans a query may have attended by key, or 0 if that could not pay."""
        large = self.has_many_queries and self.columns > BY_KEY_COLUMNS
        if self.blocks is None or not large or self.query_cost >= buckets.span_of(self.block_size):
            return 0
        return min(self.listed, buckets.MAX_SLOTS)

    @property
    def slot_bytes(self) -> int:
        """The size of a slot's partial results."""
        return self.sizes[2] * (2 * tile_width(self.q.shape[2]) + 4 * LSE_COPIES)


class Plan(NamedTuple):
    """What the kernels need to attend some of a call's queries."""

    queries: slice
    call: Call  # with only those
    entries: Tensor
    counts: Tensor
    buckets: buckets.Buckets
    slots: int
    per_sequence: int
    thread_blocks: int

    @property
    def sizes(self) -> tuple[int, int]:
        return self.per_sequence, self.thread_blocks

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The leading arguments of a kernel that reads the entries."""
        call = self.call
        return call.q, call.keys, call.values, call.starts, call.ends, call.table, self.entries, self.counts

    def free_entries(self) -> None:
        self.entries.set_()  # type: ignore[call-overload]


def variants(block_size: int) -> Iterator[Variant]:
    """Yield what ``plans`` can launch."""
    yield block_union_kernel()
    if block_size == WINDOW_BLOCK:
        yield window_union_kernel()


def plans(call: Call, rows: int, *, by_key: bool = False) -> Iterator[Plan]:
    """Plan for thread blocks of ``rows`` (query, head) pairs, and with ``by_key`` fill buckets too.

    A plan has room for every query of a tile to list blocks of its own, so a long call takes several, each
    of which frees the last.
    Without ``starts`` all count their blocks from column 0, and it needs no more room than the context.
    """
    tokens, sequences, list_heads = call.sizes
    tile_queries = row_tiles(*call.sizes, rows)[0]
    queries = min(tile_queries, tokens // sequences)
    room = queries * call.listed if len(call.starts) else min(queries * call.listed, call.context)
    shape = call.lists, room, BITS + math.ceil(queries / 32)
    slots, span = call.slots if by_key else 0, buckets.span_of(call.block_size)
    spans = call.columns // span if slots else 0
    rare_queries = (span - 1) // call.query_cost  # the most that a tile adds to a bucket
    tile_bytes = 4 * (math.prod(shape) + call.lists * spans * rare_queries)
    most = max(1, int(PLAN_ROOM * launch.SCRATCH_BYTES) // tile_bytes) * queries
    if slots:
        most = min(most, max(queries, launch.SCRATCH_BYTES // (slots * call.slot_bytes)), buckets.MAX_QUERIES)
    for part, own in row_chunks(tokens, sequences, _evenly(call, most, queries)):
        some = call.of_queries(part, own)
        count, own_sequences, _ = some.sizes
        _, tiles, thread_blocks = row_tiles(count, own_sequences, list_heads, rows)
        entries, counts = call.ends.new_empty(tiles, *shape), call.ends.new_empty(tiles, call.lists)
        records = counts.new_empty(own_sequences, call.lists, spans, tiles // own_sequences * rare_queries)
        targets = _empty_buckets(records, count if slots else 0)
        per_sequence = count // own_sequences
        common = some.starts, some.ends, entries, counts, call.columns, per_sequence, tile_queries
        if some.blocks is None:
            window_union_kernel()(*common)
        else:
            lists = call.block_size.bit_length() - 1, int(call.trailing_padding)
            block_union_kernel()(some.blocks, *common, *lists, *targets, slots, call.query_cost, SPAN_COST)
        plan = Plan(part, some, entries, counts, targets, slots, per_sequence, thread_blocks)
        yield plan
        plan.free_entries()


def _evenly(call: Call, most: int, tile: int) -> int:
    """Return a size up to ``most`` that cuts a sequence into as few parts, all alike and of whole tiles."""
    tokens, sequences, _ = call.sizes
    if most >= tokens // sequences:
        return most
    tiles = math.ceil(tokens // sequences / tile)
    return math.ceil(tiles / math.ceil(tiles / (most // tile))) * tile


def _empty_buckets(records: Tensor, tokens: int) -> buckets.Buckets:
    return buckets.Buckets(
        records, records.new_zeros(records.shape[:3]), records.new_zeros(tokens, records.shape[1])
    )

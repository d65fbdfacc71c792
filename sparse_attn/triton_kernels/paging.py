"""From a query's window to its columns, from a column to its slot, and from a slot to its row."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_attn.triton_kernels.fp8 import readable
from sparse_attn.triton_kernels.runtime import dense, strides_of

LINE = tl.constexpr(128)  # bytes that a cache fetches together


class Cache(NamedTuple):
    """A cache as kernels take it. ``page_size`` is 0 if its rows are evenly spaced."""

    data: Tensor
    page_stride: int
    row_stride: int
    group_stride: int
    page_size: tl.constexpr


def as_cache(cache: Tensor, *, paged: bool, grouped: bool = False) -> Cache:
    """``cache`` is [N, ...], or if ``paged`` [pages, page_size, ...]. If ``grouped``, groups come next."""
    strides = strides_of(cache)
    group_stride = strides[1 + paged] if grouped else 0
    if not paged or cache.shape[1] == 1:
        return Cache(readable(cache), 0, strides[0], group_stride, tl.constexpr(0))
    if len(cache) == 1 or cache.stride(0) == cache.shape[1] * strides[1]:
        return Cache(readable(cache), 0, strides[1], group_stride, tl.constexpr(0))
    return Cache(readable(cache), cache.stride(0), strides[1], group_stride, tl.constexpr(cache.shape[1]))


def require_aligned(name: str, cache: Tensor) -> None:
    if cache.data_ptr() % 16:
        raise ValueError(f"{name} must start at a multiple of 16 bytes; pass {name}.clone()")


class Windows(NamedTuple):
    """What each query sees. Kernels take its fields as consecutive arguments."""

    starts: Tensor | None
    ends: Tensor | None
    table: Tensor | None  # [sequences, table_width]
    table_width: int
    per_table: int  # queries
    columns: int
    slots: int  # of the cache
    page_size: int  # of the table

    @staticmethod
    def of(
        queries: int, leading: torch.Size, starts: Tensor | None, ends: Tensor | None, table: Tensor | None
    ) -> "Windows":
        """``leading`` is the cache's [N] or [pages, page_size]."""
        slots = math.prod(leading)
        if table is None:
            return Windows(dense(starts), dense(ends), None, 0, queries, slots, slots, 1)
        table = (table if table.ndim == 2 else table[None]).contiguous()
        sequences, width = table.shape
        sizes = width, queries // sequences, width * leading[1], slots, leading[1]
        return Windows(dense(starts), dense(ends), table, *sizes)

    @staticmethod
    def of_lists(lists: Tensor, slots: int, ends: Tensor | None = None) -> "Windows":
        """A query's list of slots is a table of its own, whose pages hold one row."""
        return Windows(None, ends, lists.contiguous(), lists.shape[1], 1, lists.shape[1], slots, 1)

    @property
    def sequences(self) -> int:
        return 1 if self.table is None else len(self.table)

    def part(self, queries: slice, sequences: slice) -> "Windows":
        """Return those of a chunk from ``row_chunks``."""
        return self._replace(
            starts=None if self.starts is None else self.starts[queries],
            ends=None if self.ends is None else self.ends[queries],
            table=None if self.table is None else self.table[sequences],
            per_table=min(self.per_table, queries.stop - queries.start),
        )


def candidate_size(scores: Tensor, origins: Tensor | None) -> int:
    """Return the size of the blocks that ``scores`` lay end to end. ``origins`` has their first columns."""
    return 0 if origins is None else scores.shape[1] // origins.shape[1]


@triton.jit
def candidate_columns(
    origins: tl.tensor, first: tl.tensor, place: tl.tensor, wanted: tl.tensor, BLOCK_SIZE: tl.constexpr
) -> tl.tensor:
    """Return the column of each ``wanted`` candidate, at ``place`` in a row that begins at ``first``."""
    return tl.load(origins + first // BLOCK_SIZE + place // BLOCK_SIZE, wanted, 0) + place % BLOCK_SIZE


@triton.jit
def window(starts: tl.tensor, ends: tl.tensor, query: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """Return the first column of ``query``, and one past its last, both from 0 to ``columns``."""
    start = (query * 0).to(tl.int32)
    end = start + columns
    if starts is not None:
        start = tl.minimum(tl.maximum(tl.load(starts + query), 0), columns)
    if ends is not None:
        end = tl.minimum(tl.maximum(tl.load(ends + query), 0), columns)
    return start, end


@triton.jit
def find_slots(
    table: tl.tensor,
    table_at: tl.tensor,
    column: tl.tensor,
    wanted: tl.tensor,
    slots: tl.tensor,
    PAGE_SIZE: tl.constexpr,
) -> tl.tuple:
    """Return the slot of each ``wanted`` column, by the row at ``table_at``, and whether it exists."""
    slot = column
    if table is not None:
        column = column.to(tl.uint32)
        page = tl.load(table + table_at + column // PAGE_SIZE, wanted, 0)
        wanted &= (page >= 0) & (page < slots // PAGE_SIZE)
        slot = page * PAGE_SIZE + (column % PAGE_SIZE).to(tl.int32)
    return slot, wanted


@triton.jit
def rows_at(cache: Cache, slot: tl.tensor, group: tl.tensor = None) -> tl.tensor:
    """Return the address of each ``slot``, or of a ``group`` in it."""
    slot = slot.to(tl.uint32)
    if cache.page_size == 0:
        offset = slot.to(tl.int64) * cache.row_stride
    else:
        offset = (slot // cache.page_size).to(tl.int64) * cache.page_stride
        offset += (slot % cache.page_size).to(tl.int64) * cache.row_stride
    if group is not None:
        offset += group.to(tl.int64) * cache.group_stride
    return cache.data + offset


@triton.jit
def load_rows(rows: tl.tensor, wanted: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Return [rows, TILE]: ``WIDTH`` channels from each ``wanted`` address, and zeros elsewhere."""
    channel = tl.arange(0, TILE)[None, :]
    mask = wanted[:, None]
    if WIDTH < TILE:
        mask &= channel < WIDTH
    return tl.load(rows[:, None] + channel, mask, 0.0)


@triton.jit
def prefetch_rows(rows: tl.tensor, wanted: tl.tensor, BYTES: tl.constexpr) -> None:
    """Have an NVIDIA GPU's L2 cache fetch the ``wanted`` rows. Triton itself has no word for this."""
    lines = tl.arange(0, triton.next_power_of_2(BYTES // LINE + 2))[None, :]
    at = rows.to(tl.int64)[:, None] + tl.minimum(lines * LINE, BYTES - 1)
    code: tl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }"
    tl.inline_asm_elementwise(code, "=r,l,r", [at, wanted[:, None].to(tl.int32)], tl.int32, False, 1)


@triton.jit
def store_rows(rows: tl.tensor, wanted: tl.tensor, tile: tl.tensor, WIDTH: tl.constexpr) -> None:
    channel = tl.arange(0, tile.shape[1])[None, :]
    tl.store(rows[:, None] + channel, tile, wanted[:, None] & (channel < WIDTH))

"""Launching block-sparse attention and its backward pass: a plan for each tile of queries, then its walk."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from sparse_attn.tilelang_kernels import _launch, block_attention_hopper, block_union
from sparse_attn.tilelang_kernels import _scatter as scatter
from sparse_attn.tilelang_kernels._launch import (
    aligned,
    as_loadable,
    as_pages,
    as_rows,
    as_table,
    choose_splits,
    column_count,
    optional,
    processor_count,
    row_chunks,
    row_tiles,
    with_positive_scale,
)
from sparse_attn.tilelang_kernels.block_attention_backward import block_attention_backward_kernel, tile_shape
from sparse_attn.tilelang_kernels.block_attention_portable import KEYS as PORTABLE_KEYS
from sparse_attn.tilelang_kernels.block_attention_portable import block_attention_portable_kernel
from sparse_attn.tilelang_kernels.merge_attention import split_results
from sparse_attn.tilelang_kernels.softmax_shifts import softmax_shifts

DECODE_ROWS = 32  # (query, head) pairs of a sequence and group up to which attention is split over keys
DECODE_RESIDENT, FP8_RESIDENT = 4, 6  # one-warp blocks on a processor
DECODE_OVERHEAD = 4  # starting one, in tiles' worth of time


class Call(NamedTuple):
    """The op's inputs, as the kernels take them."""

    q: Tensor
    keys: Tensor
    values: Tensor
    blocks: Tensor
    block_size: int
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
        blocks: Tensor,
        block_size: int,
        starts: Tensor | None,
        ends: Tensor,
        page_table: Tensor | None,
    ) -> "Call":
        keys, values = as_pages("keys", keys, keys.ndim == 4), as_pages("values", values, values.ndim == 4)
        blocks = blocks if blocks.stride(2) == 1 else blocks.contiguous()
        windows = optional(starts, 1, q), ends.contiguous(), as_table(page_table, q)
        return cls(as_loadable(q), keys, values, blocks, block_size, *windows, column_count(keys, page_table))

    @property
    def sees_nothing(self) -> bool:
        return not (self.keys.numel() and self.blocks.numel() and self.columns)

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The queries, the sequences, and the heads that share a list."""
        return len(self.q), max(len(self.table), 1), self.q.shape[1] // self.blocks.shape[1]

    def plans(self, rows: int, whole: bool = False) -> Iterator[tuple[slice, tuple[Tensor, ...], int, int]]:
        """Yield some queries, a kernel's inputs for them, how many each sequence has, and the thread blocks.

        A plan has room for every query of a tile to list blocks of its own, so a long call takes several.
        Without ``starts`` all count their blocks from column 0, and it needs no more room than the context.
        """
        q, keys, values, blocks, block_size, starts, ends, table, columns = self
        (tokens, sequences, list_heads), (_, lists, listed) = self.sizes, blocks.shape
        tile_queries = row_tiles(*self.sizes, rows)[0]
        queries = min(tile_queries, tokens // sequences)
        context = math.ceil(columns / block_size)
        room = min(queries * listed, queries * context if len(starts) else context)
        shape = lists, room, block_union.BITS + math.ceil(queries / 32)
        most = tokens if whole else max(1, _launch.SCRATCH_BYTES // (4 * math.prod(shape))) * queries
        for part, own in row_chunks(tokens, sequences, most):
            count, own_sequences = part.stop - part.start, max(len(table[own]), 1)
            _, tiles, thread_blocks = row_tiles(count, own_sequences, list_heads, rows)
            plan = blocks.new_empty(tiles, *shape), blocks.new_empty(tiles, lists)
            per_sequence = count // own_sequences
            sizes = columns, per_sequence, tile_queries, block_size.bit_length() - 1
            block_union.block_union_kernel()(blocks[part], starts[part], ends[part], *plan, *sizes)
            yield part, (q[part], keys, values, ends[part], table[own], *plan), per_sequence, thread_blocks


def block_sparse_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    blocks: Tensor,
    block_size: int,
    starts: Tensor | None,
    ends: Tensor,
    scale: float,
    page_table: Tensor | None,
    hopper: bool,
    out: Tensor,
    lse: Tensor,
    scales: tuple[Tensor, Tensor] | None = None,
) -> None:
    q, scale = with_positive_scale(q, scale)
    call = Call.of(q, keys, values, blocks, block_size, starts, ends, page_table)
    if call.sees_nothing:
        out.zero_()
        lse.fill_(-math.inf)
        return
    (tokens, sequences, list_heads), (_, lists, listed), width = call.sizes, blocks.shape, q.shape[2]
    splits, fp8 = 1, scales is not None
    if tokens // sequences * list_heads <= DECODE_ROWS:
        rows, resident = 16, (FP8_RESIDENT if fp8 else DECODE_RESIDENT) * processor_count(q.device)
        thread_blocks = lists * row_tiles(*call.sizes, rows)[2]
        if thread_blocks < 2 * resident:
            tiles = math.ceil(min(listed * block_size, call.columns) / PORTABLE_KEYS)
            splits = choose_splits(thread_blocks, tiles, resident, DECODE_OVERHEAD)
        kernel = block_attention_portable_kernel(width, q.dtype, block_size, 1, splits > 1, fp8)
    elif hopper and width in block_attention_hopper.WIDTHS:
        rows = block_attention_hopper.ROWS
        kernel = block_attention_hopper.block_attention_hopper_kernel(width, q.dtype, block_size, fp8)
    else:
        rows, kernel = 64, block_attention_portable_kernel(width, q.dtype, block_size, 4, False, fp8)
    for part, inputs, *sizes in call.plans(rows, whole=splits > 1):
        with split_results(out[part], lse[part], splits) as results:
            kernel(*inputs, *results, scale, *sizes, *(scales or (0, 0)))


def fp8_block_sparse_attention(key_scale: Tensor, value_scale: Tensor, *arguments: Any) -> None:
    """Kernels check the strides even of axes of size 1, which ``contiguous`` leaves as they are."""
    shape = (1, *key_scale.shape)[-3:]
    key_scale, value_scale = (scale.contiguous().view(-1).view(shape) for scale in (key_scale, value_scale))
    block_sparse_attention(*arguments, scales=(key_scale, value_scale))  # type: ignore[misc]


def block_sparse_attention_backward(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    blocks: Tensor,
    block_size: int,
    starts: Tensor | None,
    ends: Tensor,
    scale: float,
    page_table: Tensor | None,
    hopper: bool,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    d_lse: Tensor,
    d_q: Tensor,
    d_keys: Tensor,
    d_values: Tensor,
) -> None:
    call = Call.of(aligned(q), aligned(keys), aligned(values), blocks, block_size, starts, ends, page_table)
    if call.sees_nothing:
        d_q.zero_()
        return
    d_out, lse, rows = aligned(d_out), aligned(lse), tile_shape(q.shape[2], hopper)[0]
    shifts = softmax_shifts(out, d_out, lse, d_lse)
    kernel = block_attention_backward_kernel(q.shape[2], q.dtype, block_size, hopper, scatter.repeatable())

    def launch(sums: Tensor, grid: Tensor) -> None:
        for part, inputs, *sizes in call.plans(rows):
            per_row = d_out[part][None], lse[part][None], shifts[part].flatten(), as_rows(d_q[part])
            kernel(*inputs, *per_row, sums, grid, scale, *sizes)

    scatter.summed(launch, d_keys, d_values)

"""Launching block-sparse attention and its backward pass: a plan for tiles of queries, then the kernel."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_attn.tilelang_kernels.backward import atomic_scatter as scatter
from sparse_attn.tilelang_kernels.backward.delta import softmax_delta, softmax_delta_kernel
from sparse_attn.tilelang_kernels.block_attention import block_union, fwd_sm90
from sparse_attn.tilelang_kernels.block_attention.bwd import block_attention_backward_kernel, tile_shape
from sparse_attn.tilelang_kernels.block_attention.common import tile_width
from sparse_attn.tilelang_kernels.block_attention.fwd_sm80 import KEYS as PORTABLE_KEYS
from sparse_attn.tilelang_kernels.block_attention.fwd_sm80 import block_attention_portable_kernel
from sparse_attn.tilelang_kernels.runtime import launch
from sparse_attn.tilelang_kernels.runtime.jit import Variant
from sparse_attn.tilelang_kernels.runtime.launch import (
    aligned,
    as_loadable,
    as_pages,
    as_rows,
    as_table,
    choose_splits,
    column_count,
    optional,
    row_chunks,
    row_tiles,
    sm_count,
    with_positive_scale,
)
from sparse_attn.tilelang_kernels.sparse_mla import merge

WARP_ROWS = 16  # (query, head) pairs in a warp of the portable kernel
PREFILL_WARPS = 4
DECODE_ROWS = 32  # (query, head) pairs of a sequence and group up to which attention is split over keys
DECODE_RESIDENT, FP8_RESIDENT = 4, 6  # one-warp blocks on an SM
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
        most = tokens if whole else max(1, launch.SCRATCH_BYTES // (4 * math.prod(shape))) * queries
        for part, own in row_chunks(tokens, sequences, most):
            count, own_sequences = part.stop - part.start, max(len(table[own]), 1)
            _, tiles, thread_blocks = row_tiles(count, own_sequences, list_heads, rows)
            plan = blocks.new_empty(tiles, *shape), blocks.new_empty(tiles, lists)
            per_sequence = count // own_sequences
            sizes = columns, per_sequence, tile_queries, block_size.bit_length() - 1
            block_union.block_union_kernel()(blocks[part], starts[part], ends[part], *plan, *sizes)
            yield part, (q[part], keys, values, ends[part], table[own], *plan), per_sequence, thread_blocks


def variants(
    width: int, dtype: torch.dtype, block_size: int, hopper: bool, *, fp8: bool, capped: bool = False
) -> Iterator[Variant]:
    """Yield what ``block_sparse_attention`` can launch, at any batch and length."""
    yield _prefill_variant(width, dtype, block_size, hopper, fp8=fp8, capped=capped)[1]
    for partial in (False, True):
        yield _decode_variant(width, dtype, block_size, partial=partial, fp8=fp8, capped=capped)
    yield block_union.block_union_kernel()
    yield from merge.variants(width, dtype)


def backward_variants(
    width: int, dtype: torch.dtype, block_size: int, hopper: bool, *, capped: bool = False
) -> Iterator[Variant]:
    """Yield what ``block_sparse_attention_backward`` can launch."""
    for repeatable in (False, True):
        yield block_attention_backward_kernel(width, dtype, block_size, hopper, repeatable, capped)
    yield block_union.block_union_kernel()
    yield softmax_delta_kernel(width, dtype)


def block_sparse_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    blocks: Tensor,
    block_size: int,
    starts: Tensor | None,
    ends: Tensor,
    scale: float,
    logit_cap: float,
    page_table: Tensor | None,
    hopper: bool,
    key_scale: Tensor | None,
    value_scale: Tensor | None,
    out: Tensor,
    lse: Tensor,
) -> None:
    q, scale = with_positive_scale(q, scale)
    call = Call.of(q, keys, values, blocks, block_size, starts, ends, page_table)
    if call.sees_nothing:
        out.zero_()
        lse.fill_(-math.inf)
        return
    (tokens, sequences, list_heads), (_, lists, listed), width = call.sizes, blocks.shape, q.shape[2]
    scales = _as_paged_scales(key_scale), _as_paged_scales(value_scale)
    fp8 = key_scale is not None
    capped = logit_cap > 0
    splits = 1
    if tokens // sequences * list_heads <= DECODE_ROWS:
        rows, resident = WARP_ROWS, (FP8_RESIDENT if fp8 else DECODE_RESIDENT) * sm_count(q.device)
        thread_blocks = lists * row_tiles(*call.sizes, rows)[2]
        if thread_blocks < 2 * resident:
            tiles = math.ceil(min(listed * block_size, call.columns) / PORTABLE_KEYS)
            splits = choose_splits(thread_blocks, tiles, resident, DECODE_OVERHEAD)
        kernel = _decode_variant(width, q.dtype, block_size, partial=splits > 1, fp8=fp8, capped=capped)
    else:
        rows, kernel = _prefill_variant(width, q.dtype, block_size, hopper, fp8=fp8, capped=capped)
    for part, inputs, *sizes in call.plans(rows, whole=splits > 1):
        with merge.split_results(out[part], lse[part], splits) as results:
            kernel(*inputs, *results, scale, logit_cap, *sizes, *scales)


def block_sparse_attention_backward(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    blocks: Tensor,
    block_size: int,
    starts: Tensor | None,
    ends: Tensor,
    scale: float,
    logit_cap: float,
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
    delta = softmax_delta(out, d_out, lse, d_lse)
    kernel = block_attention_backward_kernel(
        q.shape[2], q.dtype, block_size, hopper, scatter.repeatable(), capped=logit_cap > 0
    )

    def launch(sums: Tensor, grid: Tensor) -> None:
        for part, inputs, *sizes in call.plans(rows):
            per_row = d_out[part][None], lse[part][None], delta[part].flatten(), as_rows(d_q[part])
            kernel(*inputs, *per_row, sums, grid, scale, logit_cap, *sizes)

    scatter.summed(launch, d_keys, d_values)


def _as_paged_scales(scales: Tensor | None) -> Tensor | int:
    """Return an FP8 cache's scales as [pages, page_size, groups], and for another cache a number.

    Kernels check the strides even of axes of size 1, which ``contiguous`` leaves as they are.
    """
    return 0 if scales is None else scales.contiguous().view(-1).view((1, *scales.shape)[-3:])


def _prefill_variant(
    width: int, dtype: torch.dtype, block_size: int, hopper: bool, *, fp8: bool, capped: bool
) -> tuple[int, Variant]:
    """Return the (query, head) pairs of a thread block, and the kernel."""
    if hopper and tile_width(width) in fwd_sm90.TILE_WIDTHS:
        return fwd_sm90.ROWS, fwd_sm90.block_attention_hopper_kernel(width, dtype, block_size, fp8, capped)
    kernel = block_attention_portable_kernel(
        width, dtype, block_size, warps=PREFILL_WARPS, partial=False, fp8=fp8, capped=capped
    )
    return PREFILL_WARPS * WARP_ROWS, kernel


def _decode_variant(
    width: int, dtype: torch.dtype, block_size: int, *, partial: bool, fp8: bool, capped: bool
) -> Variant:
    return block_attention_portable_kernel(
        width, dtype, block_size, warps=1, partial=partial, fp8=fp8, capped=capped
    )

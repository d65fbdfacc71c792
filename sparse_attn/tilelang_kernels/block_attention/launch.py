"""Launching block-sparse attention and its backward pass: a plan for tiles of queries, then the kernel."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_attn.tilelang_kernels.backward import atomic_scatter as scatter
from sparse_attn.tilelang_kernels.backward.delta import softmax_delta, softmax_delta_kernel
from sparse_attn.tilelang_kernels.block_attention import dequantize, fwd_sm90, planning
from sparse_attn.tilelang_kernels.block_attention.bwd import block_attention_backward_kernel, tile_shape
from sparse_attn.tilelang_kernels.block_attention.by_key_sm90 import attention_by_key_hopper_kernel
from sparse_attn.tilelang_kernels.block_attention.common import tile_width
from sparse_attn.tilelang_kernels.block_attention.fwd_sm80 import KEYS as PORTABLE_KEYS
from sparse_attn.tilelang_kernels.block_attention.fwd_sm80 import block_attention_portable_kernel
from sparse_attn.tilelang_kernels.block_attention.merge_slots import LSE_COPIES, merge_slots_kernel
from sparse_attn.tilelang_kernels.block_attention.planning import Call, Plan, plans
from sparse_attn.tilelang_kernels.runtime import launch
from sparse_attn.tilelang_kernels.runtime.jit import Variant
from sparse_attn.tilelang_kernels.runtime.launch import (
    aligned,
    as_rows,
    choose_splits,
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
DECODE_WAVES = 16  # of thread blocks, so that long and short lists even out
DECODE_SPLIT_KEYS = 1024  # the fewest that a split for that purpose may have room for
PREFILL_WAVES = 4  # the same for a prefill
SPLIT_KEYS = 2048  # the fewest that a split of a prefill may have room for
BY_KEY_BLOCKS = 16  # thread blocks of attention by key for each SM, which holds four at a time
NO_SCALES = 0, 0  # what the kernels for a 16-bit cache take in their place

Scales = tuple[Tensor, Tensor] | None


class Logits(NamedTuple):
    scale: float
    cap: float


def variants(
    width: int, dtype: torch.dtype, block_size: int, hopper: bool, *, fp8: bool, capped: bool = False
) -> Iterator[Variant]:
    """Yield what ``block_sparse_attention`` can launch, at any batch and length."""
    if _has_hopper_kernels(width, hopper):
        yield fwd_sm90.block_attention_hopper_kernel(width, dtype, block_size, fp8, capped)
        if fp8:
            yield fwd_sm90.block_attention_hopper_kernel(width, dtype, block_size, False, capped)
            yield from dequantize.variants(width, dtype)
        yield attention_by_key_hopper_kernel(width, dtype, block_size, capped)
        yield merge_slots_kernel(width, dtype)
        yield merge.merge_attention_kernel(width, dtype, dtype, ways=1, mark_empty=False)
    else:
        yield block_attention_portable_kernel(width, dtype, block_size, PREFILL_WARPS, False, fp8, capped)
    for partial in (False, True):
        yield block_attention_portable_kernel(width, dtype, block_size, 1, partial, fp8, capped)
    yield from planning.variants(block_size)
    yield from merge.variants(width, dtype)


def backward_variants(
    width: int, dtype: torch.dtype, block_size: int, hopper: bool, *, capped: bool = False
) -> Iterator[Variant]:
    """Yield what ``block_sparse_attention_backward`` can launch."""
    for repeatable in (False, True):
        yield block_attention_backward_kernel(width, dtype, block_size, hopper, repeatable, capped)
    yield from planning.variants(block_size)
    yield softmax_delta_kernel(width, dtype)


def block_sparse_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    blocks: Tensor | None,
    block_size: int,
    trailing_padding: bool,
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
    call = Call.of(q, keys, values, blocks, block_size, trailing_padding, starts, ends, page_table)
    if call.sees_nothing:
        out.zero_()
        lse.fill_(-math.inf)
        return
    tokens, sequences, list_heads = call.sizes
    logits = Logits(scale, logit_cap)
    scales = (
        None if key_scale is None or value_scale is None else (_as_paged(key_scale), _as_paged(value_scale))
    )
    decoding = tokens // sequences * list_heads <= DECODE_ROWS
    if decoding or not _has_hopper_kernels(q.shape[2], hopper):
        _attend_portably(call, logits, scales, out, lse, decoding)
    elif scales is not None and call.has_many_queries:
        for queries, heads, copy in dequantize.dequantized(call, *scales):
            results = out[queries, heads], lse[queries, heads]
            own_results = [part if part.is_contiguous() else part.new_empty(part.shape) for part in results]
            _attend_on_hopper(copy, logits, None, *own_results)
            for part, own in zip(results, own_results, strict=True):
                if own is not part:
                    part.copy_(own)
    else:
        _attend_on_hopper(call, logits, scales, out, lse)


def _attend_portably(
    call: Call, logits: Logits, scales: Scales, out: Tensor, lse: Tensor, decoding: bool
) -> None:
    fp8 = scales is not None
    warps, splits = (1, _decode_splits(call, fp8)) if decoding else (PREFILL_WARPS, 1)
    kernel = block_attention_portable_kernel(*call.format, warps, splits > 1, fp8, logits.cap > 0)
    for plan in plans(call, warps * WARP_ROWS):
        with merge.split_results(out[plan.queries], lse[plan.queries], splits) as results:
            kernel(*plan.inputs, *results, *logits, *plan.sizes, *scales or NO_SCALES)


def _attend_on_hopper(call: Call, logits: Logits, scales: Scales, out: Tensor, lse: Tensor) -> None:
    for plan in plans(call, fwd_sm90.ROWS, by_key=True):
        results = out[plan.queries], lse[plan.queries]
        _attend_unions(plan, logits, scales, *results)
        if plan.slots:
            plan.free_entries()  # for the partial results
            _attend_buckets(plan, logits, *results)


def _decode_splits(call: Call, fp8: bool) -> int:
    """Fill the GPU. Lists with much room differ in length, and the longest must not keep it waiting."""
    resident = (FP8_RESIDENT if fp8 else DECODE_RESIDENT) * sm_count(call.q.device)
    thread_blocks = call.lists * row_tiles(*call.sizes, WARP_ROWS)[2]
    room, splits = min(call.listed * call.block_size, call.columns), 1
    if thread_blocks < 2 * resident:
        splits = choose_splits(thread_blocks, math.ceil(room / PORTABLE_KEYS), resident, DECODE_OVERHEAD)
    if call.blocks is None:
        return splits
    for_balance = DECODE_WAVES * resident // thread_blocks
    return max(splits, min(for_balance, room // DECODE_SPLIT_KEYS, merge.PARTS_AT_ONCE))


def _attend_unions(plan: Plan, logits: Logits, scales: Scales, out: Tensor, lse: Tensor) -> None:
    """Few queries with long lists are split along the keys."""
    call = plan.call
    wanted = PREFILL_WAVES * sm_count(out.device) // (plan.thread_blocks * call.lists)
    splits = min(wanted, call.listed * call.block_size // SPLIT_KEYS, merge.GROUP)
    parts = [whole.new_empty(splits, *whole.shape) if splits > 1 else whole[None] for whole in (out, lse)]
    kernel = fwd_sm90.block_attention_hopper_kernel(*call.format, scales is not None, logits.cap > 0)
    kernel(*plan.inputs, *parts, *logits, *plan.sizes, *scales or NO_SCALES)
    if splits > 1:
        merge.merge_attention(parts[0], parts[1], out, lse)


def _attend_buckets(plan: Plan, logits: Logits, out: Tensor, lse: Tensor) -> None:
    """Add what the buckets hold to the results, for as many lists at a time as partial results fit."""
    call, (records, sizes, taken) = plan.call, plan.buckets
    (tokens, _, list_heads), width = call.sizes, out.shape[2]
    step = min(call.lists, max(1, launch.SCRATCH_BYTES // (tokens * plan.slots * call.slot_bytes)))
    rows = step, tokens, plan.slots, list_heads
    outs, lses = out.new_empty(*rows, tile_width(width)), lse.new_empty(*rows, LSE_COPIES)
    splits = math.ceil(BY_KEY_BLOCKS * sm_count(out.device) / sizes[:, :step].numel())
    inputs = call.q, call.keys, call.values, call.starts, call.table, records, sizes
    attend = attention_by_key_hopper_kernel(*call.format, logits.cap > 0)
    merge_slots = merge_slots_kernel(width, out.dtype)
    for first in range(0, call.lists, step):
        if first + step > call.lists:
            outs, lses = outs[: call.lists - first], lses[: call.lists - first]
        attend(*inputs, outs, lses, *logits, first, splits)
        merge_slots(outs, lses, taken, out, lse, first)


def block_sparse_attention_backward(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    blocks: Tensor | None,
    block_size: int,
    trailing_padding: bool,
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
    inputs = aligned(q), aligned(keys), aligned(values)
    call = Call.of(*inputs, blocks, block_size, trailing_padding, starts, ends, page_table)
    if call.sees_nothing:
        d_q.zero_()
        return
    d_out, lse, rows = aligned(d_out), aligned(lse), tile_shape(q.shape[2], hopper)[0]
    delta = softmax_delta(out, d_out, lse, d_lse)
    kernel = block_attention_backward_kernel(
        q.shape[2], q.dtype, call.block_size, hopper, scatter.repeatable(), capped=logit_cap > 0
    )

    def run(sums: Tensor, grid: Tensor) -> None:
        for plan in plans(call, rows):
            part = plan.queries
            per_row = d_out[part][None], lse[part][None], delta[part].flatten(), as_rows(d_q[part])
            kernel(*plan.inputs, *per_row, sums, grid, scale, logit_cap, *plan.sizes)

    scatter.summed(run, d_keys, d_values)


def _as_paged(scales: Tensor) -> Tensor:
    """Return an FP8 cache's scales as [pages, page_size, groups], in place."""
    paged = scales if scales.ndim == 3 else scales[None]
    return launch.without_idle_strides(paged[..., None])[..., 0]


def _has_hopper_kernels(width: int, hopper: bool) -> bool:
    return hopper and tile_width(width) in fwd_sm90.TILE_WIDTHS

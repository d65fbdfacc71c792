"""The backward pass of block-sparse attention.

A program takes the forward pass's steps for a tile. It keeps the queries' gradient, and scatters the keys'
and the values'.
"""

import triton.language as tl
from torch import Tensor

from sparse_attn.triton_kernels.block_attention import as_heads, sizes_of
from sparse_attn.triton_kernels.block_steps import (
    Sizes,
    find_steps,
    inside,
    load_heads,
    next_pass,
    take_step,
)
from sparse_attn.triton_kernels.block_union import Lists, Plan, plans
from sparse_attn.triton_kernels.paging import Cache, Windows, find_slots, load_rows, store_rows, window
from sparse_attn.triton_kernels.runtime import Gpu, Kernel, Unaligned, gpu_of, padded
from sparse_attn.triton_kernels.scatter import Sums, add_rows, row_terms, summed
from sparse_attn.triton_kernels.softmax import LOG2_E, soft_cap
from sparse_attn.triton_kernels.tiles import NO_START, Tile, tile_queries, tile_rows


def choose_tiles(gpu: Gpu, channels: int) -> tuple[int, int, int]:
    """Return a tile's rows, the keys in a step, and the warps."""
    if channels > 128:
        return 32, 32, 8
    return (128, 64, 8) if gpu.is_hopper else (64, 32, 4)


@Kernel
def block_attention_backward_kernel(
    q: tl.tensor,
    keys: Cache,
    values: Cache,
    plan: Plan,
    out: tl.tensor,
    lse: Unaligned,
    d_out: tl.tensor,
    d_lse: Unaligned,
    d_q: tl.tensor,
    sums: Sums,
    scale: tl.float32,
    cap: tl.float32,
    group_lists: tl.int32,
    starts: Unaligned,
    ends: Unaligned,
    table: Unaligned,
    table_width: tl.int32,
    per_table: tl.int32,
    columns: tl.int32,
    slots: tl.int32,
    tile: Tile,
    sizes: Sizes,
    CAPPED: tl.constexpr,
) -> None:
    run = (tl.num_programs(0) - 1 - tl.program_id(0)) // tile.parts  # the longest first
    own_list, lists = tl.program_id(1), tl.num_programs(1)
    group, own = own_list // group_lists, run.to(tl.int64) * lists + own_list
    sequence, first_query, queries = tile_queries(run, per_table, tile.queries)
    within, head, real = tile_rows(tl.program_id(0) % tile.parts, queries, tile)
    row = ((first_query + within) * lists + own_list) * tile.heads + head
    own_starts, own_ends = window(starts, ends, first_query + within, columns)
    own_q = load_rows(q + row * sizes.width, real, sizes.width, sizes.channels)
    gradient, own_lse, delta = row_terms(out, lse, d_out, d_lse, row, real, sizes.width, sizes.channels)

    start = next_pass(plan, own_starts, real, -1)
    while start != NO_START:
        steps = find_steps(plan, own, start, within, real, own_starts, own_ends, columns, sizes)
        own_d_q = tl.zeros((tile.rows, sizes.channels), tl.float32)
        for step in range(steps.count):
            column, wanted, listing = take_step(plan, steps, step, sizes, True)
            slot, exists = find_slots(table, sequence * table_width, column, wanted, slots, sizes.page)
            own_keys = load_heads(keys, None, slot, exists, group, own_q.dtype, sizes)
            own_values = load_heads(values, None, slot, exists, group, own_q.dtype, sizes)
            logits = tl.dot(own_q, own_keys.T) * scale
            slope = scale
            if CAPPED:
                logits = soft_cap(logits, cap)
                slope = scale * (1 - (logits / cap) * (logits / cap))
            seen = listing[:, None] & inside(steps, column)
            weights = tl.where(seen, tl.exp2(logits * LOG2_E - own_lse[:, None]), 0.0)
            d_logits = weights * (tl.dot(gradient, own_values.T) - delta[:, None]) * slope
            d_logits = tl.where(seen, d_logits, 0.0).to(own_q.dtype)
            own_d_q = tl.dot(d_logits, own_keys, own_d_q)
            at = (slot.to(tl.int64) * (lists // group_lists) + group) * (2 * sizes.width)
            add_rows(sums, at, exists, tl.dot(d_logits.T, own_q), sizes.width)
            add_rows(sums, at + sizes.width, exists, tl.dot(weights.to(own_q.dtype).T, gradient), sizes.width)
        store_rows(d_q + row * sizes.width, steps.mine, own_d_q, sizes.width)
        start = next_pass(plan, own_starts, real, start)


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
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    d_lse: Tensor,
    d_q: Tensor,
    d_keys: Tensor,
    d_values: Tensor,
) -> None:
    windows = Windows.of(len(q), keys.shape[:-2], starts, ends, page_table)
    if not (keys.numel() and windows.columns and (blocks is None or blocks.numel())):
        d_q.zero_()
        return
    gpu, (heads, width), groups = gpu_of(q), q.shape[1:], keys.shape[-2]
    q, per_row = q.contiguous(), [part.contiguous() for part in (out, lse, d_out, d_lse, d_q)]
    lists = None if blocks is None else Lists(blocks, block_size, trailing_padding)
    count = groups if blocks is None else blocks.shape[1]
    rows, step_keys, warps = choose_tiles(gpu, padded(width))
    tile = Tile.of(rows, heads // count)
    sizes = sizes_of(width, lists, step_keys, tile, windows)
    caches = [as_heads(cache, keys.ndim == 4) for cache in (keys, values)]

    def launch(sums: Sums) -> None:
        for part, own, plan, _ in plans(lists, windows, tile):
            block_attention_backward_kernel[tile.count(own) * tile.parts.value, count](
                q[part], *caches, plan, *(tensor[part] for tensor in per_row), sums, scale, logit_cap,
                count // groups, *own[:-1], tile, sizes, CAPPED=logit_cap > 0, num_warps=warps, num_stages=1,
            )  # fmt: skip

    summed(launch, d_keys, d_values)

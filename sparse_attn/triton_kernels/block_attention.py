"""GQA over the blocks that each query lists, or over its window.

A program takes a tile of (query, head) pairs, and every ``splits``-th step of the union of their lists.
"""

import math
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from sparse_attn.triton_kernels.block_steps import (
    Sizes,
    find_steps,
    inside,
    load_heads,
    next_pass,
    nth_step,
    step_count,
    take_step,
)
from sparse_attn.triton_kernels.block_union import Lists, Plan, mask_words, plans
from sparse_attn.triton_kernels.by_key import attend_buckets, choose_by_key
from sparse_attn.triton_kernels.paging import (
    Cache,
    Windows,
    as_cache,
    find_slots,
    load_rows,
    require_aligned,
    store_rows,
    window,
)
from sparse_attn.triton_kernels.runtime import (
    MIN_DOT,
    Gpu,
    Kernel,
    Unaligned,
    gpu_of,
    padded,
    split_count,
    with_dense_rows,
)
from sparse_attn.triton_kernels.softmax import INF, LOG2_E, LOWEST, finish, soft_cap, split_results
from sparse_attn.triton_kernels.tiles import NO_START, Tile, tile_queries, tile_rows

DECODE_ROWS = 32  # (query, head) pairs of a sequence and list, up to which tiles are the smallest
SPLIT_KEYS = 8  # the fewest in a split, for each row of a tile: a partial result is traffic too
DECODE_WAVES = 16  # of programs, so that long and short lists even out
DECODE_SPLIT_KEYS = 1024  # the fewest that a split for that purpose may have room for
DECODE_SPLITS = 32  # and the most of them


class Tiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    buffers: int  # how many steps ahead the keys are loaded
    resident: int  # programs on an SM


def choose_tiles(gpu: Gpu, channels: int, decoding: bool) -> Tiles:
    keys = 64 if channels <= 128 else 32
    if decoding:
        return Tiles(MIN_DOT, keys, 4, 1, 4)
    if gpu.is_hopper and channels <= 128:
        return Tiles(128, 128, 8, 2, 1)
    return Tiles(128 if channels <= 128 else 64, keys, 4 if channels <= 64 else 8, 1, 2)


@Kernel
def block_attention_kernel(
    q: tl.tensor,
    query_stride: tl.int64,
    head_stride: tl.int64,
    keys: Cache,
    values: Cache,
    key_scale: Cache,
    value_scale: Cache,
    plan: Plan,
    out: tl.tensor,
    lse: Unaligned,
    scale: tl.float32,
    cap: tl.float32,
    tokens: tl.int32,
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
    split, splits = tl.program_id(1), tl.num_programs(1)
    own_list, lists = tl.program_id(2), tl.num_programs(2)
    group, own = own_list // group_lists, run.to(tl.int64) * lists + own_list
    sequence, first_query, queries = tile_queries(run, per_table, tile.queries)
    within, head, real = tile_rows(tl.program_id(0) % tile.parts, queries, tile)
    query, head = first_query + within, own_list * tile.heads + head
    own_starts, own_ends = window(starts, ends, query, columns)
    own_q = load_rows(q + query * query_stride + head * head_stride, real, sizes.width, sizes.channels)
    factor = LOG2_E if CAPPED else scale * LOG2_E

    start = next_pass(plan, own_starts, real, -1)
    while start != NO_START:
        steps = find_steps(plan, own, start, within, real, own_starts, own_ends, columns, sizes)
        highest = tl.full((tile.rows,), LOWEST, tl.float32)
        total = tl.zeros((tile.rows,), tl.float32)
        sums = tl.zeros((tile.rows, sizes.channels), tl.float32)
        for CUT in tl.static_range(2):
            own_split = splits - 1 - split if CUT else split
            for number in tl.range(own_split, step_count(steps, CUT), splits, num_stages=1 if CUT else None):
                column, wanted, listing = take_step(plan, steps, nth_step(steps, number, CUT), sizes, CUT)
                slot, exists = find_slots(table, sequence * table_width, column, wanted, slots, sizes.page)
                logits = tl.dot(own_q, load_heads(keys, key_scale, slot, exists, group, own_q.dtype, sizes).T)
                if CAPPED:
                    logits = soft_cap(logits * scale, cap)
                if CUT:
                    logits = tl.where(inside(steps, column), logits, -INF)
                higher = tl.maximum(highest, tl.where(listing, tl.max(logits, 1) * factor, -INF))
                weights = tl.exp2(logits * factor - tl.where(listing, higher, INF)[:, None])
                decay = tl.exp2(highest - higher)
                total = total * decay + tl.sum(weights, 1)
                own_values = load_heads(values, value_scale, slot, exists, group, own_q.dtype, sizes)
                sums = tl.dot(weights.to(own_q.dtype), own_values, sums * decay[:, None])
                highest = higher
        row = (split.to(tl.int64) * tokens + query) * lists * tile.heads + head
        result, own_lse = finish(sums, highest, total)
        store_rows(out + row * sizes.width, steps.mine, result, sizes.width)
        tl.store(lse + row, own_lse, steps.mine)
        start = next_pass(plan, own_starts, real, start)


def sizes_of(width: int, lists: Lists | None, keys: int, tile: Tile, windows: Windows) -> Sizes:
    block = keys if lists is None else lists.block_size
    sizes = width, padded(width), block, min(keys, block), mask_words(tile), windows.page_size
    return Sizes(*map(tl.constexpr, sizes))


def as_heads(cache: Tensor | None, paged: bool) -> Cache | None:
    return None if cache is None else as_cache(cache, paged=paged, grouped=True)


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
    key_scale: Tensor | None,
    value_scale: Tensor | None,
    out: Tensor,
    lse: Tensor,
) -> None:
    windows = Windows.of(len(q), keys.shape[:-2], starts, ends, page_table)
    if not (keys.numel() and windows.columns and (blocks is None or blocks.numel())):
        out.zero_()
        lse.fill_(-math.inf)
        return
    require_aligned("keys", keys)
    require_aligned("values", values)
    if scale <= 0:  # the kernel takes a row's maximum before it scales it
        q, scale = (-q, -scale) if scale else (torch.zeros_like(q), 1.0)
    q, gpu, (heads, width), groups = with_dense_rows(q), gpu_of(q), q.shape[1:], keys.shape[-2]
    lists = None if blocks is None else Lists(blocks, block_size, trailing_padding)
    count = groups if blocks is None else blocks.shape[1]
    decoding = windows.per_table * heads // count <= DECODE_ROWS
    tiles = choose_tiles(gpu, padded(width), decoding)
    tile = Tile.of(tiles.rows, heads // count)
    sizes = sizes_of(width, lists, tiles.keys, tile, windows)
    caches = [as_heads(cache, keys.ndim == 4) for cache in (keys, values, key_scale, value_scale)]
    seen = windows.columns if blocks is None else min(windows.columns, blocks.shape[2] * block_size)
    loads = 1 + (lists is not None) + (page_table is not None)  # that wait for one another, in a step
    by_key = lists and choose_by_key(gpu, lists, windows, tile, width)
    for part, own, plan, buckets in plans(lists, windows, tile, by_key):
        programs = tile.count(own) * tile.parts.value
        resident = tiles.resident * gpu.sms
        splits = split_count(programs * count, seen, resident, SPLIT_KEYS * tiles.rows)
        if decoding and lists is not None:
            for_balance = split_count(programs * count, seen, DECODE_WAVES * resident, DECODE_SPLIT_KEYS)
            splits = max(splits, min(for_balance, DECODE_SPLITS))
        with split_results(out[part], lse[part], splits) as results:
            block_attention_kernel[programs, splits, count](
                q[part], *q.stride()[:2], *caches, plan, *results, scale, logit_cap,
                part.stop - part.start, count // groups, *own[:-1], tile, sizes, CAPPED=logit_cap > 0,
                num_warps=tiles.warps, num_stages=gpu.stages(1 + loads * tiles.buffers),
            )  # fmt: skip
        if buckets is not None:
            results = out[part], lse[part]
            attend_buckets(q[part], caches, buckets, own, sizes, groups, (scale, logit_cap), results)

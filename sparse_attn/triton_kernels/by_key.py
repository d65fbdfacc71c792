"""The kernels of attention by key: see ``buckets.py``."""

import torch
import triton.language as tl
from torch import Tensor

from sparse_attn.triton_kernels import runtime
from sparse_attn.triton_kernels.block_steps import Sizes, load_heads
from sparse_attn.triton_kernels.block_union import Lists
from sparse_attn.triton_kernels.buckets import Buckets, ByKey
from sparse_attn.triton_kernels.paging import Cache, Windows, find_slots, load_rows, store_rows, window
from sparse_attn.triton_kernels.runtime import Gpu, Kernel, Unaligned, cdiv, gpu_of, padded, split_count
from sparse_attn.triton_kernels.softmax import INF, LOG2_E, LOWEST, finish, soft_cap
from sparse_attn.triton_kernels.tiles import Tile

ROWS = 64  # (query, head) pairs in a step
STAGES = 3
PROGRAMS_PER_SM = 12  # the host cannot know that a bucket is empty, and each such program takes time
MERGED = 2048  # values that a program of the merge holds
UNROLLED = tl.constexpr(4)  # partial results of a row that it loads together
LEAST_QUERIES, LEAST_COLUMNS = 256, 4096  # of a sequence. With fewer, buckets hold too little
ROOMS = (32, 64)  # for a query's partial results
MOST_RARE = 32  # a bucket has room for as many queries of each tile, so more would make chunks small
BREAK_EVEN = 256  # a partial result costs a row as much as this many keys of a union do


def choose_by_key(gpu: Gpu, lists: Lists, windows: Windows, tile: Tile, width: int) -> ByKey | None:
    """Return which blocks are attended by key, or ``None`` if none should be."""
    heads = tile.heads.value
    rare = min(MOST_RARE, tile.queries.value * max(lists.block_size, 32) // BREAK_EVEN)
    fits = 4 * (lists.block_size + ROWS) * padded(width) <= gpu.shared_bytes
    if not (rare and fits) or windows.per_table < LEAST_QUERIES or windows.columns < LEAST_COLUMNS:
        return None
    room = ROOMS[lists.blocks.shape[2] > ROOMS[0]]
    return ByKey(room, rare, room * heads * (2 * width + 4))


@Kernel
def attention_by_key_kernel(
    q: tl.tensor,
    query_stride: tl.int64,
    head_stride: tl.int64,
    keys: Cache,
    values: Cache,
    key_scale: Cache,
    value_scale: Cache,
    buckets: Buckets,
    outs: tl.tensor,
    lses: tl.tensor,
    scale: tl.float32,
    cap: tl.float32,
    capacity: tl.int32,
    first_list: tl.int32,
    lists: tl.int32,
    group_lists: tl.int32,
    starts: Unaligned,
    ends: Unaligned,
    table: Unaligned,
    table_width: tl.int32,
    per_table: tl.int32,
    columns: tl.int32,
    slots: tl.int32,
    sizes: Sizes,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    CAPPED: tl.constexpr,
) -> None:
    QUERIES: tl.constexpr = ROWS // HEADS
    blocks, own_list = tl.cdiv(columns, sizes.block), first_list + tl.program_id(2)
    sequence, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    bucket = (sequence * lists + own_list) * blocks + block
    size = tl.load(buckets.sizes + bucket)
    if tl.program_id(1) * QUERIES < size:
        start, _ = window(starts, ends, (sequence + 1) * per_table - 1, columns)
        column = start + block * sizes.block + tl.arange(0, sizes.block)
        slot, exists = find_slots(table, sequence * table_width, column, column < columns, slots, sizes.page)
        group = own_list // group_lists
        own_keys = load_heads(keys, key_scale, slot, exists, group, q.dtype.element_ty, sizes)
        own_values = load_heads(values, value_scale, slot, exists, group, q.dtype.element_ty, sizes)
        within, head = tl.arange(0, ROWS) // HEADS, tl.arange(0, ROWS) % HEADS
        for first in range(tl.program_id(1) * QUERIES, size, tl.num_programs(1) * QUERIES):
            real = (within < QUERIES) & (first + within < size)
            record = tl.load(buckets.records + bucket * capacity + first + within, real, 0).to(tl.uint32)
            rows = (
                q
                + (record // buckets.room).to(tl.int64) * query_stride
                + (own_list * HEADS + head) * head_stride
            )
            logits = tl.dot(load_rows(rows, real, sizes.width, sizes.channels), own_keys.T) * scale
            if CAPPED:
                logits = soft_cap(logits, cap)
            highest = tl.maximum(tl.max(logits, 1) * LOG2_E, LOWEST)
            weights = tl.exp2(logits * LOG2_E - highest[:, None])
            result, lse = finish(
                tl.dot(weights.to(own_values.dtype), own_values), highest, tl.sum(weights, 1)
            )
            row = (record.to(tl.int64) * tl.num_programs(2) + tl.program_id(2)) * HEADS + head
            store_rows(outs + row * sizes.width, real, result, sizes.width)
            tl.store(lses + row, lse, real)


@Kernel
def merge_partials_kernel(
    buckets: Buckets,
    outs: tl.tensor,
    lses: tl.tensor,
    out: tl.tensor,
    lse: Unaligned,
    tokens: tl.int32,
    first_list: tl.int32,
    lists: tl.int32,
    sizes: Sizes,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    pair = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    query, head, own_list = pair // HEADS, pair % HEADS, first_list + tl.program_id(1)
    taken = tl.load(buckets.taken + query * lists + own_list, query < tokens, 0)
    if tl.max(taken) > 0:
        row = (query * lists + own_list) * HEADS + head
        step = tl.num_programs(1) * HEADS
        first = query * buckets.room * step + tl.program_id(1) * HEADS + head
        union_lse = tl.load(lse + row, taken > 0, -INF)
        highest = tl.maximum(union_lse, LOWEST)
        total = tl.exp(union_lse - highest)
        sums = load_rows(out + row * sizes.width, taken > 0, sizes.width, sizes.channels) * total[:, None]
        for group in range(0, tl.max(taken), UNROLLED):
            for number in tl.static_range(UNROLLED):
                at, has = first + (group + number) * step, group + number < taken
                own = load_rows(outs + at * sizes.width, has, sizes.width, sizes.channels)
                own_lse = tl.load(lses + at, has, -INF)
                higher = tl.maximum(highest, own_lse)
                weight, decay = tl.exp(own_lse - higher), tl.exp(highest - higher)
                sums = sums * decay[:, None] + own * weight[:, None]
                total = total * decay + weight
                highest = higher
        result, above_highest = finish(sums, 0.0, total)
        tl.debug_barrier()  # every thread has read the union's results
        store_rows(out + row * sizes.width, taken > 0, result, sizes.width)
        tl.store(lse + row, highest + above_highest, taken > 0)


def attend_buckets(
    q: Tensor,
    caches: list[Cache | None],
    buckets: Buckets,
    windows: Windows,
    sizes: Sizes,
    groups: int,
    logits: tuple[float, float],
    results: tuple[Tensor, Tensor],
) -> None:
    """Add what the buckets hold to the union's ``results``. ``logits`` is their scale and their cap."""
    gpu, (tokens, lists), width = gpu_of(q), buckets.taken.shape, q.shape[2]
    heads, blocks = q.shape[1] // lists, buckets.sizes[:, 0].numel()
    partials = tokens * buckets.room.value * heads  # of one list
    together = min(lists, max(1, runtime.SCRATCH_BYTES // (partials * (2 * width + 4))))
    outs, lses = (
        q.new_empty(together * partials, width),
        q.new_empty(together * partials, dtype=torch.float32),
    )
    splits = split_count(blocks * together, windows.per_table * heads, PROGRAMS_PER_SM * gpu.sms, 4 * ROWS)
    merged_rows = MERGED // sizes.channels.value
    for first in range(0, lists, together):
        count = min(together, lists - first)
        attention_by_key_kernel[blocks, splits, count](
            q, *q.stride()[:2], *caches, buckets, outs, lses, *logits, buckets.records.shape[3],
            first, lists, lists // groups, *windows[:-1], sizes,
            HEADS=heads, ROWS=ROWS, CAPPED=logits[1] > 0, num_stages=gpu.stages(STAGES),
        )  # fmt: skip
        merge_partials_kernel[cdiv(tokens * heads, merged_rows), count](
            buckets, outs, lses, *results, tokens, first, lists, sizes, HEADS=heads, ROWS=merged_rows
        )

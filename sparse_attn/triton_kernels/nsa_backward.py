"""The gradients of attention over selected blocks, computed block by block.

The lists' entries are sorted by block, so that a program meets runs of queries that chose the same one. It
keeps that block's gradients in registers, and adds each query's with atomics. Every program takes equally
many entries, however popular their blocks are. Sorting by chunk of queries first keeps those queries and
their gradients in the L2 cache. Sums are in float32 and have no fixed order.
"""

import triton.language as tl
from torch import Tensor

from sparse_attn.reference.nsa import BUCKET_COLUMNS, entries_by_block
from sparse_attn.triton_kernels.runtime import Kernel, Unaligned, cdiv, gpu_of, padded
from sparse_attn.triton_kernels.softmax import LOG2_E

COLUMNS = tl.constexpr(BUCKET_COLUMNS)
CHUNK_ROWS = 32768  # (query, head) pairs in a chunk
PROGRAM_ROWS = 2048  # and in a program's entries
HOPPER_TILE = 128, 8, 3  # rows, warps and stages, for heads of up to 128 channels
SMALL_TILE = 32, 4, 2


@Kernel
def selected_backward_kernel(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    d_out: tl.tensor,
    lse: tl.tensor,
    delta: tl.tensor,
    table: Unaligned,
    buckets: tl.tensor,  # of each entry, ascending; -1 for padding
    owners: tl.tensor,  # of each entry: query * GROUPS + group
    ends: tl.tensor,  # of each entry's query
    d_q: tl.tensor,
    d_keys: tl.tensor,
    d_values: tl.tensor,
    scale: tl.float32,
    entries: tl.int32,
    per_sequence: tl.int32,
    table_width: tl.int32,
    GROUPS: tl.constexpr,
    HEADS: tl.constexpr,  # in a group
    WIDTH: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    ENTRIES: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * ENTRIES
    buckets, owners, ends = buckets + first, owners + first, ends + first
    entry, count = tl.arange(0, ENTRIES), tl.minimum(entries - first, ENTRIES).to(tl.int32)
    own_buckets = tl.load(buckets + entry, entry < count, -2)
    own_ends = tl.load(ends + entry, entry < count, 0)
    channel = tl.arange(0, CHANNELS)
    in_head = (channel < WIDTH)[None, :]

    done = tl.sum((own_buckets == -1).to(tl.int32))
    while done < count:
        bucket, owner = tl.load(buckets + done), tl.load(owners + done)
        run = tl.sum((own_buckets == bucket).to(tl.int32))
        column = (bucket % COLUMNS).to(tl.int32) + tl.program_id(1) * KEYS + tl.arange(0, KEYS)
        exists = column < tl.max(tl.where(own_buckets == bucket, own_ends, 0))
        sequence = (owner // GROUPS // per_sequence).to(tl.int64)
        page = tl.load(table + sequence * table_width + column // PAGE_SIZE, exists, 0).to(tl.int64)
        slot = (page * PAGE_SIZE + column % PAGE_SIZE) * GROUPS + owner % GROUPS
        key_at, is_key = slot[:, None] * WIDTH + channel[None, :], exists[:, None] & in_head
        key_tile, value_tile = tl.load(keys + key_at, is_key, 0.0), tl.load(values + key_at, is_key, 0.0)

        # Transposed, so that all five products have their long axis first, where Hopper's warps divide it.
        d_key_tile = tl.zeros((CHANNELS, KEYS), tl.float32)
        d_value_tile = tl.zeros((CHANNELS, KEYS), tl.float32)
        for first_row in range(0, run * HEADS, ROWS):
            number = first_row + tl.arange(0, ROWS)
            real = number < run * HEADS
            row = tl.load(owners + done + number // HEADS, real, 0).to(tl.int64) * HEADS + number % HEADS
            end = tl.load(ends + done + number // HEADS, real, 0)
            at, inside = row[:, None] * WIDTH + channel[None, :], real[:, None] & in_head
            heads, d_mixed = tl.load(q + at, inside, 0.0), tl.load(d_out + at, inside, 0.0)
            own_lse, own_delta = tl.load(lse + row, real, 0.0), tl.load(delta + row, real, 0.0)

            logits = tl.dot(heads, key_tile.T) * (scale * LOG2_E) - own_lse[:, None] * LOG2_E
            weights = tl.where(column[None, :] < end[:, None], tl.exp2(logits), 0.0)
            d_weights = tl.dot(d_mixed, value_tile.T)
            d_logits = (weights * (d_weights - own_delta[:, None]) * scale).to(heads.dtype)
            d_value_tile = tl.dot(d_mixed.T, weights.to(heads.dtype), d_value_tile)
            d_key_tile = tl.dot(heads.T, d_logits, d_key_tile)
            tl.atomic_add(d_q + at, tl.dot(d_logits, key_tile), inside, sem="relaxed")
        tl.atomic_add(d_keys + key_at, d_key_tile.T, is_key, sem="relaxed")
        tl.atomic_add(d_values + key_at, d_value_tile.T, is_key, sem="relaxed")
        done += run


def selected_attention_backward(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    blocks: Tensor,
    starts: Tensor,
    ends: Tensor,
    page_table: Tensor,
    lse: Tensor,
    delta: Tensor,
    d_out: Tensor,
    scale: float,
    block_size: int,
    d_q: Tensor,
    d_keys: Tensor,
    d_values: Tensor,
) -> None:
    tokens, groups, _ = blocks.shape
    heads, width, per_sequence = q.shape[1] // groups, q.shape[2], tokens // len(page_table)
    channels = padded(width)
    buckets, owners = entries_by_block(blocks, block_size, starts, per_sequence, max(1, CHUNK_ROWS // heads))
    gpu = gpu_of(q)
    rows, warps, stages = HOPPER_TILE if gpu.is_hopper and channels <= 128 else SMALL_TILE
    tile_keys = min(block_size, 64 if channels <= 128 else 32)
    own_entries = padded(cdiv(PROGRAM_ROWS, heads))
    selected_backward_kernel[cdiv(len(buckets), own_entries), block_size // tile_keys](
        *(tensor.contiguous() for tensor in (q, keys, values, d_out, lse, delta, page_table)),
        buckets,
        owners,
        ends[owners // groups],
        d_q,
        d_keys,
        d_values,
        scale,
        len(buckets),
        per_sequence,
        page_table.shape[1],
        GROUPS=groups,
        HEADS=heads,
        WIDTH=width,
        PAGE_SIZE=keys.shape[1],
        ENTRIES=own_entries,
        ROWS=rows,
        KEYS=tile_keys,
        CHANNELS=channels,
        num_warps=warps,
        num_stages=gpu.stages(stages),
    )

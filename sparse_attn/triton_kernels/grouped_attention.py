"""Grouped-query attention of each query to the single tokens that it lists.

A program takes one query's heads for one KV head, and gathers a tile of tokens at a time. Few queries are
split along their lists. Compiles once per shape of the layer, with and without splits.
"""

import triton.language as tl
from torch import Tensor

from sparse_attn.triton_kernels.runtime import (
    MIN_DOT,
    Kernel,
    Unaligned,
    cdiv,
    gpu_of,
    padded,
    split_count,
    with_dense_rows,
)
from sparse_attn.triton_kernels.softmax import INF, LOG2_E, LOWEST, finish, split_results

TILE_KEYS = 32
RESIDENT = 3  # programs on an SM


@Kernel
def grouped_attention_kernel(
    q: tl.tensor,
    rows: tl.tensor,
    slots: Unaligned,
    gate: tl.tensor,  # or None
    out: tl.tensor,
    lse: tl.tensor,
    scale: tl.float32,
    listed: tl.int32,
    gate_stride: tl.int64,
    GROUPS: tl.constexpr,
    HEADS: tl.constexpr,  # in a group
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    query, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    group = tl.program_id(2) % GROUPS
    head = tl.program_id(2) // GROUPS * TILE_HEADS + tl.arange(0, TILE_HEADS)
    channel, key = tl.arange(0, CHANNELS)[None, :], tl.arange(0, KEYS)
    row, inside = (query * GROUPS + group) * HEADS + head, (head < HEADS)[:, None] & (channel < WIDTH)
    heads = tl.load(q + row[:, None] * WIDTH + channel, inside, 0.0)
    each = tl.cdiv(tl.cdiv(listed, KEYS), tl.num_programs(1)) * KEYS
    stop = tl.minimum((split + 1) * each, listed)
    slots += query * listed

    highest = tl.full((TILE_HEADS,), LOWEST, tl.float32)
    totals = tl.zeros((TILE_HEADS, KEYS), tl.float32)
    sums = tl.zeros((TILE_HEADS, CHANNELS), tl.float32)
    slot = tl.load(slots + split * each + key, split * each + key < stop, -1)
    for first in range(split * each, stop, KEYS):
        keys = rows + (slot.to(tl.int64) * GROUPS + group)[:, None] * (2 * WIDTH) + channel
        exists = (slot >= 0)[:, None] & (channel < WIDTH)
        key_tile, value_tile = tl.load(keys, exists, 0.0), tl.load(keys + WIDTH, exists, 0.0)
        logits = tl.where((slot >= 0)[None, :], tl.dot(heads, key_tile.T) * (scale * LOG2_E), -INF)
        higher = tl.maximum(highest, tl.max(logits, 1))
        weights, decay = tl.exp2(logits - higher[:, None]), tl.exp2(highest - higher)[:, None]
        sums = tl.dot(weights.to(value_tile.dtype), value_tile, sums * decay)
        totals, highest = totals * decay + weights, higher
        slot = tl.load(slots + first + KEYS + key, first + KEYS + key < stop, -1)

    result, own_lse = finish(sums, highest, tl.sum(totals, 1))
    if gate is not None:  # merging is linear, so each split can take it
        result *= tl.sigmoid(tl.load(gate + row[:, None] * gate_stride + channel, inside).to(tl.float32))
    row += split.to(tl.int64) * tl.num_programs(0) * (GROUPS * HEADS)
    tl.store(out + row[:, None] * WIDTH + channel, result, inside)
    tl.store(lse + row, own_lse, head < HEADS)


def grouped_attention(
    q: Tensor, rows: Tensor, slots: Tensor, scale: float, gate: Tensor | None, out: Tensor, lse: Tensor
) -> None:
    (tokens, heads, width), groups, gpu = q.shape, rows.shape[1], gpu_of(q)
    gate = None if gate is None else with_dense_rows(gate.flatten(0, 1))
    tiles = groups * cdiv(heads // groups, MIN_DOT)
    splits = split_count(tokens * tiles, cdiv(slots.shape[1], TILE_KEYS), RESIDENT * gpu.sms, 1)
    with split_results(out, lse, splits) as results:
        grouped_attention_kernel[tokens, splits, tiles](
            q.contiguous(),
            rows.contiguous(),
            slots.contiguous(),
            gate,
            *results,
            scale,
            slots.shape[1],
            0 if gate is None else gate.stride(0),
            GROUPS=groups,
            HEADS=heads // groups,
            WIDTH=width,
            CHANNELS=padded(width, MIN_DOT),
            TILE_HEADS=MIN_DOT,
            KEYS=TILE_KEYS,
            num_warps=4,
            num_stages=gpu.stages(2),
        )

"""Writing rows to a cache, rotating its newest keys, and the steps that are a few PyTorch ops."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_attn import reference
from sparse_attn.reference import paging
from sparse_attn.triton_kernels.paging import Cache, Windows, as_cache, find_slots, rows_at, window
from sparse_attn.triton_kernels.runtime import Kernel, Unaligned, cdiv, padded

TILE = 1024  # values that a program copies
HEADS = tl.constexpr(16)  # that a program rotates at a time


@Kernel
def store_rows_kernel(
    rows: tl.tensor,
    slots: Unaligned,
    pages: Cache,
    tokens: tl.int32,
    room: tl.int32,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    slot = tl.load(slots + row // GROUPS, row // GROUPS < tokens, -1)
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    stored = ((slot >= 0) & (slot < room))[:, None] & (channel < WIDTH)
    values = tl.load(rows + row[:, None] * WIDTH + channel, stored)
    tl.store(rows_at(pages, slot, row % GROUPS)[:, None] + channel, values, stored)


def store_rows(rows: Tensor, slots: Tensor, pages: Tensor) -> None:
    if pages.element_size() == 1:
        rows, pages = rows.view(torch.uint8), pages.view(torch.uint8)
    if pages.ndim == 2 or pages.stride(-1) != 1:  # scalars
        pages = pages[..., None]
    if pages.ndim == 3:  # one group
        pages = pages[:, :, None]
    groups, width = pages.shape[2:]
    channels = min(padded(width), TILE)
    cache = as_cache(pages, paged=True, grouped=True)._replace(data=pages)
    store_rows_kernel[cdiv(len(rows) * groups, TILE // channels), cdiv(width, channels)](
        rows.contiguous(), slots.contiguous(), cache, len(rows), pages.shape[:2].numel(),
        GROUPS=groups, WIDTH=width, CHANNELS=channels, ROWS=TILE // channels,
    )  # fmt: skip


def store_heads(keys: Tensor, values: Tensor, slots: Tensor, key_pages: Tensor, value_pages: Tensor) -> None:
    store_rows(keys, slots, key_pages)
    store_rows(values, slots, value_pages)


@triton.jit
def _rotate(first: tl.tensor, second: tl.tensor, wanted: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> None:
    """Rotate the pairs at the addresses ``first`` and ``second``, in place."""
    a, b = tl.load(first, wanted).to(tl.float32), tl.load(second, wanted).to(tl.float32)
    tl.debug_barrier()  # several threads may hold one pair
    tl.store(first, a * cos - b * sin, wanted)
    tl.store(second, b * cos + a * sin, wanted)


@Kernel
def rotate_newest_kernel(
    q: tl.tensor,
    kv: Cache,
    cos: tl.tensor,
    sin: tl.tensor,
    heads: tl.int32,
    starts: Unaligned,
    ends: Unaligned,
    table: Unaligned,
    table_width: tl.int32,
    per_table: tl.int32,
    columns: tl.int32,
    slots: tl.int32,
    PAGE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    KV_WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    query = tl.program_id(0).to(tl.int64)
    pair = tl.arange(0, PAIRS)[None, :]
    own_cos, own_sin = tl.load(cos + query * PAIRS + pair), tl.load(sin + query * PAIRS + pair)
    first = (2 * pair if INTERLEAVED else pair) - 2 * PAIRS  # from a row's end
    apart: tl.constexpr = 1 if INTERLEAVED else PAIRS
    for first_head in range(0, heads, HEADS):
        head = first_head + tl.arange(0, HEADS)[:, None]
        at = q + (query * heads + head + 1) * WIDTH + first
        _rotate(at, at + apart, head < heads, own_cos, own_sin)
    start, end = window(starts, ends, query, columns)
    slot, exists = find_slots(table, query // per_table * table_width, end - 1, end > start, slots, PAGE_SIZE)
    key = rows_at(kv, slot) + KV_WIDTH + first
    _rotate(key, key + apart, exists, own_cos, own_sin)


def rotate_newest(
    q: Tensor,
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    starts: Tensor | None,
    ends: Tensor | None,
    page_table: Tensor | None,
    rotated: Tensor,
) -> None:
    rotated.copy_(q)
    if not kv.numel():
        return
    rows = kv.view(q.dtype)  # a packed token ends in its RoPE values too
    rotate_newest_kernel[(len(q),)](
        rotated, as_cache(rows, paged=kv.ndim == 3), cos.contiguous(), sin.contiguous(), q.shape[1],
        *Windows.of(len(q), kv.shape[:-1], starts, ends, page_table),
        WIDTH=q.shape[2], KV_WIDTH=rows.shape[-1], PAIRS=cos.shape[1], INTERLEAVED=interleaved,
    )  # fmt: skip


def advance(
    marks: Tensor,
    count: Tensor,
    page_size: int,
    real: Tensor | None,
    opens: Tensor | None,
    fields: Tensor,
    slots: Tensor,
    new_count: Tensor,
    overflow: Tensor,
) -> None:
    found = reference.advance(marks, count, page_size, real, opens)
    for result, value in zip((fields, slots, new_count, overflow), found, strict=True):
        result.copy_(value)


def block_slots(
    blocks: Tensor,
    block_size: int,
    starts: Tensor,
    ends: Tensor,
    page_table: Tensor,
    page_size: int,
    room: int,
    slots: Tensor,
) -> None:
    slots.copy_(paging.block_slots(blocks, block_size, starts, ends, page_table, page_size, room))

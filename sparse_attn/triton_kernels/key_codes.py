"""Keys in 4 bits, and the queries that score them. ``reference/keys.py`` has the layout."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_attn import layout
from sparse_attn.reference import keys as code_format
from sparse_attn.triton_kernels import fp8
from sparse_attn.triton_kernels.paging import (
    Cache,
    Windows,
    as_cache,
    find_slots,
    load_rows,
    rows_at,
    store_rows,
    window,
)
from sparse_attn.triton_kernels.runtime import Kernel, Unaligned, cdiv, padded, with_dense_rows

TILE = 2048  # channels that a program holds

LEVELS = tl.constexpr(layout.LEVELS)
LEVEL_UNIT = tl.constexpr(layout.LEVEL_UNIT)
SCALE_SHIFT = tl.constexpr(layout.SCALE_SHIFT)
LEAST_SCALE = tl.constexpr(layout.CODE_SCALES[0])
GREATEST_SCALE = tl.constexpr(layout.CODE_SCALES[1])
MAX_SPREAD = tl.constexpr(layout.MAX_SPREAD)
SCALE_BITS = tl.constexpr(code_format.SCALE_BITS)
LEVEL = tl.constexpr(code_format.LEVEL)
SIGN_AND_LEVEL = tl.constexpr(code_format.SIGN | code_format.LEVEL)
FLOAT_MAX = tl.constexpr(torch.finfo(torch.float32).max)


def as_codes(codes: Tensor) -> Cache:
    """Return codes [N, G, bytes], or in pages, as kernels take them: as bytes, and not as FP8."""
    return as_cache(codes, paged=codes.ndim == 4, grouped=True)._replace(data=codes)


@triton.jit
def _words(rows: tl.tensor) -> tl.tensor:
    return rows.to(tl.pointer_type(tl.uint32))


@triton.jit
def _as_float(scale: tl.tensor) -> tl.tensor:
    return (scale << SCALE_SHIFT).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def load_scales(rows: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Return the scales of the codes at the ``wanted`` addresses."""
    word = tl.load(_words(rows), wanted, 0)
    # Each product gathers the lowest bits of a word's four bytes in its highest byte.
    low = ((word & 0x01010101) * 0x01020408) >> 24
    high = ((word >> 4 & 0x01010101) * 0x01020408) >> 24
    return _as_float(low | high << 4)


@triton.jit
def load_channels(rows: tl.tensor, wanted: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Return uint8 [rows, TILE]: each channel of the codes at the ``wanted`` addresses, in FP8."""
    words = load_rows(_words(rows), wanted, WIDTH // 8, TILE // 8)
    both = tl.interleave(words, words >> 4 | words << 28) & (SIGN_AND_LEVEL * 0x01010101)
    halves = tl.interleave(both.to(tl.uint16), (both >> 16).to(tl.uint16))
    return tl.interleave(halves.to(tl.uint8), (halves >> 8).to(tl.uint8))


@triton.jit
def _rotate(x: tl.tensor, STEPS: tl.constexpr) -> tl.tensor:
    """Apply the orthonormal Hadamard transform to each run of ``2 ** STEPS`` channels."""
    second = tl.arange(0, 2)[None, :, None] == 1
    for step in tl.static_range(STEPS):
        pairs = x.reshape(x.numel >> (step + 1), 2, 1 << step)
        total = tl.sum(pairs, 1, keep_dims=True)
        difference = tl.sum(tl.where(second, -pairs, pairs), 1, keep_dims=True)
        x = tl.where(second, difference, total).reshape(x.shape)
    return x * 2.0 ** (-0.5 * STEPS)


@Kernel
def key_codes_kernel(
    keys: tl.tensor,
    token_stride: tl.int64,
    group_stride: tl.int64,
    slots: Unaligned,
    codes: Cache,
    tokens: tl.int32,
    groups: tl.int32,
    WIDTH: tl.constexpr,
    CODED: tl.constexpr,
    CHANNELS: tl.constexpr,
    STEPS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    token, group = row // groups, row % groups
    real = token < tokens
    x = load_rows(keys + token * token_stride + group * group_stride, real, WIDTH, CHANNELS)
    x = _rotate(x.to(tl.float32), STEPS)
    size = tl.where(x != x, 0.0, tl.minimum(tl.abs(x), FLOAT_MAX))
    wanted = tl.clamp(tl.max(size, 1) * (1 / LEVELS / LEVEL_UNIT), LEAST_SCALE, GREATEST_SCALE)
    bits = wanted.to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32)
    scale = (bits + (1 << (SCALE_SHIFT - 1))) >> SCALE_SHIFT
    exact = size * (1 / (_as_float(scale) * LEVEL_UNIT))[:, None]

    channel = tl.arange(0, CHANNELS)[None, :]
    parity = scale[:, None] >> (channel % SCALE_BITS) & 1
    pairs = tl.clamp((exact - parity) / 2 + 0.5, 0.0, LEVEL // 2).to(tl.int32)
    level = tl.where(channel < SCALE_BITS, 2 * pairs + parity, tl.minimum(exact + 0.5, LEVEL).to(tl.int32))
    byte = (level | tl.where(x < 0, fp8.SIGN, 0)).to(tl.uint32) << (channel % 4 * 8).to(tl.uint32)
    placed = tl.where(channel % 8 < 4, byte, byte << 4 | byte >> 28)
    slot = token
    if slots is not None:
        slot = tl.load(slots + token, real, -1).to(tl.int64)
    words = tl.sum(placed.reshape(ROWS, CHANNELS // 8, 8), 2)
    store_rows(_words(rows_at(codes, slot, group)), real & (slot >= 0), words, CODED // 8)


@Kernel
def query_codes_kernel(
    q: tl.tensor,
    query_stride: tl.int64,
    head_stride: tl.int64,
    codes: Cache,
    result: tl.tensor,
    scale: tl.float32,
    tokens: tl.int32,
    heads: tl.int32,
    group_heads: tl.int32,
    starts: Unaligned,
    ends: Unaligned,
    table: Unaligned,
    table_width: tl.int32,
    per_table: tl.int32,
    columns: tl.int32,
    slots: tl.int32,
    PAGE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    CODED: tl.constexpr,
    CHANNELS: tl.constexpr,
    STEPS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    real = row // heads < tokens
    query, head = tl.minimum(row // heads, tokens - 1), row % heads
    _, end = window(starts, ends, query, columns)
    own_key = tl.maximum(end - 1, 0)
    slot, exists = find_slots(table, query // per_table * table_width, own_key, real, slots, PAGE_SIZE)
    largest = load_scales(rows_at(codes, slot, head // group_heads), exists) * (LEVELS * LEVEL_UNIT)
    x = load_rows(q + query * query_stride + head * head_stride, real, WIDTH, CHANNELS)
    x = _rotate(x.to(tl.float32), STEPS) * scale
    spread = tl.sqrt(tl.sum(x * x, 1)) * largest
    shrunk = x * tl.where(spread <= MAX_SPREAD, 1.0, MAX_SPREAD / spread)[:, None]
    store_rows(result + row * CODED, real, fp8.encode(shrunk, tl.uint8), CODED)


def _sizes(width: int) -> dict[str, int]:
    coded = layout.coded_channels(width)
    steps = (width & -width).bit_length() - 1
    return {
        "WIDTH": width,
        "CODED": coded,
        "CHANNELS": padded(coded),
        "STEPS": steps,
        "ROWS": TILE // padded(coded),
    }


def _encode(keys: Tensor, slots: Tensor | None, codes: Tensor) -> None:
    keys, sizes = with_dense_rows(keys), _sizes(keys.shape[2])
    tokens, groups = keys.shape[:2]
    key_codes_kernel[(cdiv(tokens * groups, sizes["ROWS"]),)](
        keys, *keys.stride()[:2], slots, as_codes(codes), tokens, groups, **sizes
    )


def key_codes(keys: Tensor, codes: Tensor) -> None:
    _encode(keys, None, codes)


def store_key_codes(keys: Tensor, slots: Tensor, pages: Tensor) -> None:
    _encode(keys, slots.contiguous(), pages)


def query_codes(q: Tensor, codes: Tensor, scale: float, windows: Windows) -> Tensor:
    """Return ``q`` [T, H, D] rotated, scaled and shrunk, in FP8."""
    q, sizes = with_dense_rows(q), _sizes(q.shape[2])
    tokens, heads = q.shape[:2]
    result = q.new_empty(tokens, heads, sizes["CODED"], dtype=torch.uint8)
    query_codes_kernel[(cdiv(tokens * heads, sizes["ROWS"]),)](
        q, *q.stride()[:2], as_codes(codes), result, scale, tokens, heads, heads // codes.shape[-2],
        *windows, **sizes,
    )  # fmt: skip
    return result.view(layout.FP8)

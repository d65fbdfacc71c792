"""A gate's encoder. A program takes a tile of tokens and one head. A second kernel may sum the heads."""

import torch
import triton.language as tl
from torch import Tensor

from sparse_attn.triton_kernels import fp8, runtime
from sparse_attn.triton_kernels.paging import Cache, as_cache, load_rows, rows_at, store_rows
from sparse_attn.triton_kernels.runtime import MIN_DOT, Kernel, Unaligned, cdiv, padded, with_dense_rows

TOKENS = tl.constexpr(32)
HEADS = tl.constexpr(32)  # that are summed at a time
STEP = 64  # channels, or hidden units


@Kernel
def mlp_codes_kernel(
    x: tl.tensor,
    token_stride: tl.int64,
    head_stride: tl.int64,
    linear: tl.tensor,
    up: tl.tensor,
    down: tl.tensor,
    slots: Unaligned,
    codes: Cache,
    tokens: tl.int32,
    WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    CODE: tl.constexpr,
    CHANNELS: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    real, head, code = token < tokens, tl.program_id(1), tl.arange(0, CODE)[None, :]
    rows = x + token[:, None] * token_stride + head * head_stride
    own = tl.zeros((TOKENS, CODE), tl.float32)
    for first_unit in range(0, HIDDEN, UNITS):
        unit = first_unit + tl.arange(0, UNITS)
        hidden = tl.zeros((TOKENS, UNITS), tl.float32)
        for first in range(0, WIDTH, CHANNELS):
            channel = first + tl.arange(0, CHANNELS)
            tile = tl.load(rows + channel[None, :], real[:, None] & (channel < WIDTH)[None, :], 0.0)
            at, inside = head * WIDTH + channel[:, None], channel[:, None] < WIDTH
            ups = tl.load(up + at * HIDDEN + unit[None, :], inside & (unit < HIDDEN)[None, :], 0.0)
            hidden = tl.dot(tile, ups, hidden)
            if first_unit == 0:
                own = tl.dot(tile, tl.load(linear + at * CODE + code, inside, 0.0), own)
        downs = tl.load(down + (head * HIDDEN + unit[:, None]) * CODE + code, unit[:, None] < HIDDEN, 0.0)
        own = tl.dot((hidden * tl.sigmoid(hidden)).to(downs.dtype), downs, own)
    slot = token
    if slots is not None:
        slot = tl.load(slots + token, real, -1).to(tl.int64)
    targets = rows_at(codes, slot, head)
    result = own if targets.dtype.element_ty == tl.float32 else fp8.encode(own, tl.uint8)
    store_rows(targets, real & (slot >= 0), result, CODE)


@Kernel
def sum_codes_kernel(
    parts: tl.tensor, weights: Unaligned, codes: Unaligned, heads: tl.int32, CODE: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    total = tl.zeros((HEADS, CODE), tl.float32)
    for first in range(0, heads, HEADS):
        head = first + tl.arange(0, HEADS)
        row, real = token * heads + head, head < heads
        total += load_rows(parts + row * CODE, real, CODE, CODE) * tl.load(weights + row, real, 0.0)[:, None]
    tl.store(codes + token * CODE + tl.arange(0, CODE), fp8.encode(tl.sum(total, 0), tl.uint8))


def _encode(x: Tensor, encoder: tuple[Tensor, ...], slots: Tensor | None, codes: Tensor) -> None:
    """``codes`` are FP8, or float32 if they are yet to be summed."""
    x = with_dense_rows(x)
    (tokens, heads, width), (hidden, code) = x.shape, encoder[2].shape[1:]
    cache = as_cache(codes, paged=slots is not None, grouped=True)
    if codes.element_size() == 1:
        cache = cache._replace(data=fp8.as_bytes(codes))
    mlp_codes_kernel[cdiv(tokens, TOKENS.value), heads](
        x, *x.stride()[:2], *(matrix.contiguous() for matrix in encoder), slots, cache,
        tokens, WIDTH=width, HIDDEN=hidden, CODE=code,
        CHANNELS=min(STEP, padded(width, MIN_DOT)), UNITS=min(STEP, padded(hidden, MIN_DOT)), num_stages=1,
    )  # fmt: skip


def mlp_codes(
    x: Tensor, linear: Tensor, up: Tensor, down: Tensor, weights: Tensor | None, codes: Tensor
) -> None:
    if weights is None:
        _encode(x, (linear, up, down), None, codes)
        return
    heads, code = x.shape[1], codes.shape[2]
    most = max(1, runtime.SCRATCH_BYTES // (4 * heads * code))
    for own, own_weights, own_codes in zip(
        *(whole.split(most) for whole in (x, weights, codes)), strict=True
    ):
        parts = x.new_empty(len(own), heads, code, dtype=torch.float32)
        _encode(own, (linear, up, down), None, parts)
        sum_codes_kernel[(len(own),)](parts, own_weights.contiguous(), fp8.as_bytes(own_codes), heads, code)


def store_mlp_codes(
    x: Tensor, linear: Tensor, up: Tensor, down: Tensor, slots: Tensor, pages: Tensor
) -> None:
    _encode(x, (linear, up, down), slots.contiguous(), pages)

"""A gate's encoder. A program takes a tile of tokens and one head, or all heads if it sums them."""

import triton.language as tl
from torch import Tensor

from sparse_attn.triton_kernels import fp8
from sparse_attn.triton_kernels.paging import Cache, as_cache, rows_at, store_rows
from sparse_attn.triton_kernels.runtime import MIN_DOT, Kernel, Unaligned, cdiv, padded, with_dense_rows

TOKENS = tl.constexpr(32)
STEP = 64  # channels, or hidden units


@Kernel
def mlp_codes_kernel(
    x: tl.tensor,
    token_stride: tl.int64,
    head_stride: tl.int64,
    linear: tl.tensor,
    up: tl.tensor,
    down: tl.tensor,
    weights: Unaligned,
    slots: Unaligned,
    codes: Cache,
    tokens: tl.int32,
    summed_heads: tl.int32,
    WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    CODE: tl.constexpr,
    CHANNELS: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    real, group, code = token < tokens, tl.program_id(1), tl.arange(0, CODE)[None, :]
    total = tl.zeros((TOKENS, CODE), tl.float32)
    for head in range(group, group + summed_heads):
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
        if weights is not None:
            own *= tl.load(weights + token * summed_heads + head, real, 0.0)[:, None]
        total += own
    slot = token
    if slots is not None:
        slot = tl.load(slots + token, real, -1).to(tl.int64)
    store_rows(rows_at(codes, slot, group), real & (slot >= 0), fp8.encode(total, tl.uint8), CODE)


def _encode(
    x: Tensor, encoder: tuple[Tensor, ...], weights: Tensor | None, slots: Tensor | None, codes: Tensor
) -> None:
    x = with_dense_rows(x)
    (tokens, heads, width), (hidden, code) = x.shape, encoder[2].shape[1:]
    cache = as_cache(codes, paged=slots is not None, grouped=True)._replace(data=fp8.as_bytes(codes))
    mlp_codes_kernel[cdiv(tokens, TOKENS.value), codes.shape[-2]](
        x, *x.stride()[:2], *(matrix.contiguous() for matrix in encoder), weights, slots, cache,
        tokens, 1 if weights is None else heads, WIDTH=width, HIDDEN=hidden, CODE=code,
        CHANNELS=min(STEP, padded(width, MIN_DOT)), UNITS=min(STEP, padded(hidden, MIN_DOT)), num_stages=1,
    )  # fmt: skip


def mlp_codes(
    x: Tensor, linear: Tensor, up: Tensor, down: Tensor, weights: Tensor | None, codes: Tensor
) -> None:
    _encode(x, (linear, up, down), None if weights is None else weights.contiguous(), None, codes)


def store_mlp_codes(
    x: Tensor, linear: Tensor, up: Tensor, down: Tensor, slots: Tensor, pages: Tensor
) -> None:
    _encode(x, (linear, up, down), None, slots.contiguous(), pages)

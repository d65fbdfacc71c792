"""Block-wise FP8 quantisation, and the packed token made from it. The bits are the reference's."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_attn import layout
from sparse_attn.reference import v4_pages
from sparse_attn.triton_kernels import fp8
from sparse_attn.triton_kernels.paging import load_rows, store_rows
from sparse_attn.triton_kernels.runtime import Kernel, cdiv, padded

TILE = 2048  # values that a program quantises
TOKENS = 4  # that a program packs or unpacks

AMAX_FLOOR = tl.constexpr(layout.AMAX_FLOOR)
LATENT_DIM = tl.constexpr(layout.LATENT_DIM)
ROPE_DIM = tl.constexpr(layout.ROPE_DIM)
KEY_DIM = tl.constexpr(layout.KEY_DIM)
SCALE_BLOCK = tl.constexpr(layout.SCALE_BLOCK)
SCALES = tl.constexpr(layout.LATENT_DIM // layout.SCALE_BLOCK)
SCALES_AT = tl.constexpr(layout.SCALES_AT)
ROPE_AT = tl.constexpr(layout.ROPE_AT)
PACKED_BYTES = tl.constexpr(layout.PACKED_BYTES)
V4_FP8_CHANNELS = tl.constexpr(v4_pages.V4_FP8_CHANNELS)
V4_ROW_BYTES = tl.constexpr(v4_pages.V4_ROW_BYTES)
V4_SCALE_BYTES = tl.constexpr(v4_pages.V4_SCALE_BYTES)
MANTISSA = tl.constexpr((1 << 23) - 1)


@triton.jit
def quantize(x: tl.tensor, dtype: tl.constexpr, LIMIT: tl.constexpr, POWER_OF_TWO: tl.constexpr) -> tl.tuple:
    """Return the rows of ``x`` in FP8, and their scales."""
    x = x.to(tl.float32)
    largest = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)  # as integers, so that NaN wins
    largest = largest.to(tl.float32, bitcast=True)
    scale = tl.where(largest < AMAX_FLOOR, AMAX_FLOOR, largest) * (1 / LIMIT)
    if POWER_OF_TWO:
        rounded = (scale.to(tl.int32, bitcast=True) + MANTISSA) >> 23 << 23
        scale = tl.where(scale != scale, scale, rounded.to(tl.float32, bitcast=True))
    return fp8.encode(tl.div_rn(x, scale[:, None]), dtype), scale


@triton.jit
def unpack(rows: tl.tensor, wanted: tl.tensor) -> tl.tuple:
    """Return the bfloat16 latents and RoPE values of the packed tokens at the ``wanted`` addresses."""
    block = tl.arange(0, SCALES)[None, :]
    scales = tl.load(
        (rows + SCALES_AT).to(tl.pointer_type(tl.float32))[:, None] + block, wanted[:, None], 0.0
    )
    values = fp8.decode(load_rows(rows, wanted, LATENT_DIM, LATENT_DIM))
    latents = values.reshape(rows.shape[0], SCALES, SCALE_BLOCK).to(tl.float32) * scales[:, :, None]
    rope = load_rows((rows + ROPE_AT).to(tl.pointer_type(tl.bfloat16)), wanted, ROPE_DIM, ROPE_DIM)
    return latents.to(tl.bfloat16).reshape(rows.shape[0], LATENT_DIM), rope


@triton.jit
def unpack_v4(rows: tl.tensor, within: tl.tensor, wanted: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    """Return in bfloat16 the rows of DeepSeek-V4's pages at the ``wanted`` addresses, ``within`` a page."""
    block = tl.arange(0, V4_SCALE_BYTES)[None, :]  # of 64 channels. The last is the RoPE part
    scales_at = rows + (PAGE_SIZE - within) * V4_ROW_BYTES + within * V4_SCALE_BYTES
    exponents = tl.load(scales_at.to(tl.pointer_type(tl.uint8))[:, None] + block, wanted[:, None], 0)
    scales = (exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    values = fp8.decode(load_rows(rows, wanted, V4_FP8_CHANNELS, LATENT_DIM))
    values = values.reshape(rows.shape[0], V4_SCALE_BYTES, ROPE_DIM).to(tl.float32) * scales[:, :, None]
    rope = load_rows((rows + V4_FP8_CHANNELS).to(tl.pointer_type(tl.bfloat16)), wanted, ROPE_DIM, ROPE_DIM)
    joined = tl.where(block[:, :, None] == V4_SCALE_BYTES - 1, rope[:, None, :], values.to(tl.bfloat16))
    return joined.reshape(rows.shape[0], LATENT_DIM)


@Kernel
def act_quant_kernel(
    x: tl.tensor,
    quantized: tl.tensor,
    scales: tl.tensor,
    blocks: tl.int32,
    LIMIT: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    values = load_rows(x + block * WIDTH, block < blocks, WIDTH, CHANNELS)
    codes, scale = quantize(values, quantized.dtype.element_ty, LIMIT, POWER_OF_TWO)
    store_rows(quantized + block * WIDTH, block < blocks, codes, WIDTH)
    tl.store(scales + block, scale, block < blocks)


@Kernel
def pack_kv_kernel(
    kv: tl.tensor,
    packed: tl.tensor,
    tokens: tl.int32,
    LIMIT: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * TOKENS
    owner, block = first + tl.arange(0, TOKENS * SCALES) // SCALES, tl.arange(0, TOKENS * SCALES) % SCALES
    values = load_rows(kv + owner * KEY_DIM + block * SCALE_BLOCK, owner < tokens, SCALE_BLOCK, SCALE_BLOCK)
    codes, scale = quantize(values, packed.dtype.element_ty, LIMIT, POWER_OF_TWO)
    rows = packed + owner * PACKED_BYTES
    store_rows(rows + block * SCALE_BLOCK, owner < tokens, codes, SCALE_BLOCK)
    tl.store((rows + SCALES_AT).to(tl.pointer_type(tl.float32)) + block, scale, owner < tokens)

    token = first + tl.arange(0, TOKENS)
    rope = load_rows(kv + token * KEY_DIM + LATENT_DIM, token < tokens, ROPE_DIM, ROPE_DIM)
    rope_at = (packed + token * PACKED_BYTES + ROPE_AT).to(tl.pointer_type(tl.bfloat16))
    store_rows(rope_at, token < tokens, rope.to(tl.float32), ROPE_DIM)


@Kernel
def unpack_kv_kernel(packed: tl.tensor, kv: tl.tensor, tokens: tl.int32, TOKENS: tl.constexpr) -> None:
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    latents, rope = unpack(packed + token * PACKED_BYTES, token < tokens)
    store_rows(kv + token * KEY_DIM, token < tokens, latents, LATENT_DIM)
    store_rows(kv + token * KEY_DIM + LATENT_DIM, token < tokens, rope, ROPE_DIM)


def act_quant(
    x: Tensor, block_size: int, power_of_two: bool, dtype: torch.dtype, quantized: Tensor, scales: Tensor
) -> None:
    channels = padded(block_size)
    act_quant_kernel[(cdiv(scales.numel(), TILE // channels),)](
        x.contiguous(), fp8.as_bytes(quantized), scales, scales.numel(),
        LIMIT=layout.FP8_LIMITS[dtype], POWER_OF_TWO=power_of_two,
        WIDTH=block_size, CHANNELS=channels, BLOCKS=TILE // channels,
    )  # fmt: skip


def pack_kv(kv: Tensor, power_of_two: bool, dtype: torch.dtype, packed: Tensor) -> None:
    tokens = kv.shape[:-1].numel()
    pack_kv_kernel[(cdiv(tokens, TOKENS),)](
        kv.contiguous(), fp8.as_bytes(packed), tokens, layout.FP8_LIMITS[dtype], power_of_two, TOKENS
    )


def unpack_kv(packed: Tensor, kv: Tensor) -> None:
    tokens, packed = kv.shape[:-1].numel(), packed.contiguous()
    packed = packed.clone() if packed.data_ptr() % 16 else packed
    unpack_kv_kernel[(cdiv(tokens, TOKENS),)](fp8.readable(packed), kv, tokens, TOKENS)

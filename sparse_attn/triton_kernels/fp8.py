"""Both formats of FP8, on any GPU.

A kernel gets a format that its GPU lacks as integers, whose type names it: uint8 for ``float8_e4m3fn``, and
int8 for ``float8_e4m3fnuz``. It always writes such integers, because the GPUs' own conversions round
differently from one another.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_attn.layout import FP8_FNUZ, fp8_format
from sparse_attn.triton_kernels.runtime import gpu_of

NAN = tl.constexpr(0x7F)
SIGN = tl.constexpr(0x80)  # alone, it is FNUZ's NaN


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.int8 if tensor.dtype == FP8_FNUZ else torch.uint8)


def readable(tensor: Tensor) -> Tensor:
    """Return ``tensor`` as a kernel can load it. One of a one-byte dtype holds FP8."""
    if tensor.element_size() > 1:
        return tensor
    fp8 = fp8_format(tensor.dtype)
    return tensor.view(fp8) if fp8 == gpu_of(tensor).fp8 else as_bytes(tensor)


@triton.jit
def decode(x: tl.tensor) -> tl.tensor:
    """Return FP8 as float16, which holds it exactly."""
    if x.dtype.is_int():
        bits = (
            x.to(tl.int8, bitcast=True).to(tl.int32) << 7 & 0xBF80
        )  # the sign fills two bits, and keeps one
        moved = bits.to(tl.int16).to(tl.float16, bitcast=True)
        if x.dtype == tl.int8:
            half = tl.where(bits == 0x8000, float("nan"), moved * 128.0)
        else:
            half = moved * 256.0
            half += half * 140.0 * 0.0  # only NaN's bits, which read as 480, overflow
    else:
        half = x
    return half.to(tl.float16)


@triton.jit
def operand(x: tl.tensor) -> tl.tensor:
    """Return FP8 as a GEMM takes it."""
    if x.dtype.is_int():
        x = decode(x)
    return x


@triton.jit
def halved(x: tl.tensor) -> tl.tensor:
    """Return the bytes of ``float8_e4m3fn`` as FNUZ of half the value, which is exact.

    Only the negative zero and NaN have other bits there.
    """
    bits = tl.where((x & NAN) == NAN, SIGN, tl.where(x == SIGN, 0, x))
    return bits.to(tl.uint8).to(tl.float8e4b8, bitcast=True)


@triton.jit
def encode(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round float32 to the nearest even FP8, saturating at 448, or for FNUZ at 224."""
    if dtype == tl.int8:
        x *= 2
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF  # that sum's last place is FP8's least
    code = tl.where(size < 0.015625, subnormal, normal)
    sign = x.to(tl.int32, bitcast=True) >> 24 & SIGN
    if dtype == tl.int8:
        code = tl.where(x != x, SIGN, tl.where(code == 0, 0, code | sign))
    else:
        code = tl.where(x != x, NAN, code | sign)
    return code.to(dtype)

"""FP8 quantisation of activations and of cached latents."""

import torch
from torch import Tensor

from sparse_attn import reference
from sparse_attn.config import check_count
from sparse_attn.layout import FP8, KEY_DIM, PACKED_BYTES
from sparse_attn.ops.checks import BYTES, FLOATS, check_served, check_tensor
from sparse_attn.ops.dispatch import kernel_op, resolve_backend

_KERNEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_KERNEL_BLOCKS = range(16, 512 + 1, 16)


def act_quant(
    x: Tensor, *, block_size: int = 128, scale_fmt: str | None = None, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """Quantise each block of the last axis to FP8. Every backend gives the same bits.

    Args:
        x: Floats [..., n].
        block_size: How many values share a scale. It must divide n.
        scale_fmt: ``"ue8m0"`` rounds each scale up to a power of two.
        backend: See ``resolve_backend``.

    Returns:
        FP8 [..., n] and float32 scales [..., n / block_size], whose product is about ``x``.
    """
    check_tensor("x", x, ["...", "n"], FLOATS)
    block_size = check_count("block_size", block_size)
    if x.shape[-1] % block_size:
        raise ValueError(f"the last axis of x must be a multiple of {block_size}, got {list(x.shape)}")
    _check_scale_fmt(scale_fmt)
    if resolve_backend(x.device, backend) == "reference":
        return reference.act_quant(x, block_size=block_size, scale_fmt=scale_fmt)
    check_served("x of dtype", x.dtype, _KERNEL_DTYPES)
    check_served("block_size", block_size, _KERNEL_BLOCKS)
    return _act_quant(x.detach(), block_size, scale_fmt is not None)


def pack_kv(kv: Tensor, *, scale_fmt: str | None = None, backend: str = "auto") -> Tensor:
    """Pack latents into the rows of FlashMLA's FP8 cache.

    Args:
        kv: Floats [..., 576]: a latent of 512, then 64 RoPE values.
        scale_fmt: ``"ue8m0"`` rounds each scale up to a power of two.
        backend: See ``resolve_backend``.

    Returns:
        uint8 [..., 656]: 512 FP8 values, a float32 scale for each 128 of them, 64 bfloat16 RoPE values.
    """
    check_tensor("kv", kv, ["...", KEY_DIM], FLOATS)
    _check_scale_fmt(scale_fmt)
    if resolve_backend(kv.device, backend) == "reference":
        return reference.pack_kv(kv, scale_fmt=scale_fmt)
    check_served("kv of dtype", kv.dtype, _KERNEL_DTYPES)
    return _pack_kv(kv.detach(), scale_fmt is not None)


def unpack_kv(packed: Tensor, *, backend: str = "auto") -> Tensor:
    """Dequantize the rows of an FP8 latent cache, whichever library wrote them.

    Args:
        packed: [..., 656] of a one-byte dtype, laid out as ``pack_kv`` says.
        backend: See ``resolve_backend``.

    Returns:
        bfloat16 [..., 576].
    """
    check_tensor("packed", packed, ["...", PACKED_BYTES], BYTES)
    if resolve_backend(packed.device, backend) == "reference":
        return reference.unpack_kv(packed)
    return _unpack_kv(packed)


def _check_scale_fmt(scale_fmt: str | None) -> None:
    if scale_fmt not in (None, "ue8m0"):
        raise ValueError(f'scale_fmt must be None or "ue8m0", got {scale_fmt!r}')


@kernel_op("tilelang_kernels.cache.act_quant")
def _act_quant(x: Tensor, block_size: int, power_of_two: bool) -> tuple[Tensor, Tensor]:
    scales = x.new_empty(*x.shape[:-1], x.shape[-1] // block_size, dtype=torch.float32)
    return x.new_empty(x.shape, dtype=FP8), scales


@kernel_op("tilelang_kernels.cache.packed_kv")
def _pack_kv(kv: Tensor, power_of_two: bool) -> Tensor:
    return kv.new_empty((*kv.shape[:-1], PACKED_BYTES), dtype=torch.uint8)


@kernel_op("tilelang_kernels.cache.packed_kv")
def _unpack_kv(packed: Tensor) -> Tensor:
    return packed.new_empty((*packed.shape[:-1], KEY_DIM), dtype=torch.bfloat16)

"""FP8 quantisation of activations and of cached latents."""

import torch
from torch import Tensor

from sparse_attn import reference
from sparse_attn.config import check_count
from sparse_attn.layout import FP8, KEY_DIM, PACKED_BYTES, packed_dtype
from sparse_attn.ops.checks import BYTES, FLOATS, FP8_FORMATS, check_fp8_served, check_served, check_tensor
from sparse_attn.ops.dispatch import kernel_for, kernel_op, resolve_backend

_KERNEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_KERNEL_BLOCKS = range(16, 512 + 1, 16)


def act_quant(
    x: Tensor,
    *,
    block_size: int = 128,
    scale_fmt: str | None = None,
    dtype: torch.dtype = FP8,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Quantise each block of the last axis to FP8. Every backend gives the same bits.

    Args:
        x: Floats [..., n].
        block_size: How many values share a scale. It must divide n.
        scale_fmt: ``"ue8m0"`` rounds each scale up to a power of two.
        dtype: The format of FP8: ``float8_e4m3fn``, or MI300's ``float8_e4m3fnuz``, which is scaled to 224.
        backend: See ``resolve_backend``.

    Returns:
        FP8 [..., n] and float32 scales [..., n / block_size], whose product is about ``x``.
    """
    check_tensor("x", x, ["...", "n"], FLOATS)
    block_size = check_count("block_size", block_size)
    if x.shape[-1] % block_size:
        raise ValueError(f"the last axis of x must be a multiple of {block_size}, got {list(x.shape)}")
    _check_formats(scale_fmt, dtype)
    backend = resolve_backend(x.device, backend)
    if backend == "reference":
        return reference.act_quant(x, block_size=block_size, scale_fmt=scale_fmt, dtype=dtype)
    check_fp8_served("results", dtype, backend)
    check_served("x of dtype", x.dtype, _KERNEL_DTYPES)
    check_served("block_size", block_size, _KERNEL_BLOCKS)
    return kernel_for(backend, _act_quant)(x.detach(), block_size, scale_fmt is not None, dtype)


def pack_kv(
    kv: Tensor, *, scale_fmt: str | None = None, dtype: torch.dtype = FP8, backend: str = "auto"
) -> Tensor:
    """Pack latents into the rows of FlashMLA's FP8 cache.

    Args:
        kv: Floats [..., 576]: a latent of 512, then 64 RoPE values.
        scale_fmt: ``"ue8m0"`` rounds each scale up to a power of two.
        dtype: As for ``act_quant``.
        backend: See ``resolve_backend``.

    Returns:
        uint8 [..., 656]: 512 FP8 values, a float32 scale for each 128 of them, 64 bfloat16 RoPE values.
        Rows in ``float8_e4m3fnuz`` have that dtype, by which the ops know them.
    """
    check_tensor("kv", kv, ["...", KEY_DIM], FLOATS)
    _check_formats(scale_fmt, dtype)
    backend = resolve_backend(kv.device, backend)
    if backend == "reference":
        return reference.pack_kv(kv, scale_fmt=scale_fmt, dtype=dtype)
    check_fp8_served("results", dtype, backend)
    check_served("kv of dtype", kv.dtype, _KERNEL_DTYPES)
    return kernel_for(backend, _pack_kv)(kv.detach(), scale_fmt is not None, dtype)


def unpack_kv(packed: Tensor, *, backend: str = "auto") -> Tensor:
    """Dequantize the rows of an FP8 latent cache, whichever library wrote them.

    Args:
        packed: [..., 656] of a one-byte dtype, laid out as ``pack_kv`` says.
        backend: See ``resolve_backend``.

    Returns:
        bfloat16 [..., 576].
    """
    check_tensor("packed", packed, ["...", PACKED_BYTES], BYTES)
    backend = resolve_backend(packed.device, backend)
    if backend == "reference":
        return reference.unpack_kv(packed)
    check_fp8_served("packed", packed.dtype, backend)
    return kernel_for(backend, _unpack_kv)(packed)


def _check_formats(scale_fmt: str | None, dtype: torch.dtype) -> None:
    if dtype not in FP8_FORMATS:
        raise ValueError(f"dtype must be {' or '.join(map(str, FP8_FORMATS))}, got {dtype}")
    if scale_fmt not in (None, "ue8m0"):
        raise ValueError(f'scale_fmt must be None or "ue8m0", got {scale_fmt!r}')


@kernel_op("tilelang_kernels.cache.act_quant")
def _act_quant(x: Tensor, block_size: int, power_of_two: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scales = x.new_empty(*x.shape[:-1], x.shape[-1] // block_size, dtype=torch.float32)
    return x.new_empty(x.shape, dtype=dtype), scales


@kernel_op("tilelang_kernels.cache.packed_kv")
def _pack_kv(kv: Tensor, power_of_two: bool, dtype: torch.dtype) -> Tensor:
    return kv.new_empty((*kv.shape[:-1], PACKED_BYTES), dtype=packed_dtype(dtype))


@kernel_op("tilelang_kernels.cache.packed_kv")
def _unpack_kv(packed: Tensor) -> Tensor:
    return packed.new_empty((*packed.shape[:-1], KEY_DIM), dtype=torch.bfloat16)

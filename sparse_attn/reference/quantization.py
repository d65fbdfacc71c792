"""Block-wise FP8 quantisation, and the 656-byte cache row made from it."""

import torch
from einops import rearrange
from torch import Tensor

from sparse_attn.layout import (
    AMAX_FLOOR,
    FP8,
    FP8_LIMITS,
    LATENT_DIM,
    ROPE_AT,
    SCALE_BLOCK,
    SCALES_AT,
    fp8_format,
    packed_dtype,
)


def act_quant(
    x: Tensor, *, block_size: int = 128, scale_fmt: str | None = None, dtype: torch.dtype = FP8
) -> tuple[Tensor, Tensor]:
    """Return FP8 values and a float32 scale per block, whose product is about ``x``."""
    blocks = rearrange(x.detach().float(), "... (n b) -> ... n b", b=block_size)
    limit = FP8_LIMITS[dtype]
    scale = blocks.abs().amax(-1).clamp(min=AMAX_FLOOR) * (1 / limit)
    if scale_fmt is not None:
        scale = _round_up_to_power_of_two(scale)
    values = (blocks / scale[..., None]).clamp(-limit, limit)
    return rearrange(values, "... n b -> ... (n b)").to(dtype), scale


def pack_kv(kv: Tensor, *, scale_fmt: str | None = None, dtype: torch.dtype = FP8) -> Tensor:
    """Return ``kv`` [..., 576] as [..., 656] of ``packed_dtype(dtype)``."""
    latent, scale = act_quant(kv[..., :LATENT_DIM], block_size=SCALE_BLOCK, scale_fmt=scale_fmt, dtype=dtype)
    parts = latent, scale, kv.detach()[..., LATENT_DIM:].bfloat16()
    return torch.cat([part.contiguous().view(torch.uint8) for part in parts], dim=-1).view(
        packed_dtype(dtype)
    )


def unpack_kv(packed: Tensor) -> Tensor:
    """Return ``packed`` [..., 656] as bfloat16 [..., 576]."""
    fp8 = fp8_format(packed.dtype)
    packed = packed.view(torch.uint8).contiguous()
    latent = rearrange(packed[..., :SCALES_AT].view(fp8).float(), "... (n b) -> ... n b", b=SCALE_BLOCK)
    scale = packed[..., SCALES_AT:ROPE_AT].view(torch.float32)
    latent = rearrange(latent * scale[..., None], "... n b -> ... (n b)")
    return torch.cat([latent.bfloat16(), packed[..., ROPE_AT:].view(torch.bfloat16)], dim=-1)


def _round_up_to_power_of_two(scale: Tensor) -> Tensor:
    mantissa = (1 << 23) - 1
    rounded = ((scale.view(torch.int32) + mantissa) & ~mantissa).view(torch.float32)
    return scale.where(scale.isnan(), rounded)


def dequantize(rows: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Return FP8 ``rows`` [..., n] times their ``scale`` [...], rounded to ``dtype``."""
    return (to_float(rows) * scale[..., None]).to(dtype)


def to_float(values: Tensor) -> Tensor:
    """Return ``values.float()``. FP8 is looked up in a table, which is five times as fast on a CPU."""
    if values.dtype != FP8 or values.requires_grad:
        return values.float()
    table = torch.arange(256, dtype=torch.uint8, device=values.device).view(FP8).float()
    return table.index_select(0, values.view(torch.uint8).flatten().int()).view(values.shape)

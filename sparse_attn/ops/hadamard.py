"""Heads in FP8 after a Hadamard transform, as an indexer keeps its queries and keys."""

import functools

import torch
from torch import Tensor

from sparse_attn import ops, reference


def quantize_heads(heads: Tensor, backend: str = "auto") -> tuple[Tensor, Tensor]:
    """Apply Hadamard to ``heads`` [T, H, D]; return FP8 values and scales [T, H]."""
    width = heads.shape[2]
    mixed = heads @ _hadamard(width, heads.dtype, heads.device)
    values, scale = ops.act_quant(mixed, block_size=width, scale_fmt="ue8m0", backend=backend)
    return values, scale[..., 0]


def read_heads(pages: Tensor, scales: Tensor, slots: Tensor) -> Tensor:
    """Return the heads that were cached at ``slots`` [n], up to FP8's rounding: float32 [n, 1, D]."""
    mixed = reference.read_rows(pages, slots).float() * reference.read_rows(scales, slots)[:, None]
    return (mixed @ _hadamard(mixed.shape[1], mixed.dtype, mixed.device)).float()[:, None]


@functools.cache
def _hadamard(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A matrix, its own inverse, that spreads an outlier over all channels, so that FP8 loses less."""
    matrix = torch.ones(1, 1, dtype=torch.float64, device="cpu")
    while len(matrix) < width:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return (matrix * width**-0.5).to(device, dtype)

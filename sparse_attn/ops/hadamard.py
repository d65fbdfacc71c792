"""Heads in FP8 after a Hadamard transform, as an indexer keeps its queries and keys."""

from torch import Tensor

from sparse_attn import ops, reference
from sparse_attn.layout import native_fp8
from sparse_attn.reference.keys import hadamard


def quantize_heads(heads: Tensor, backend: str = "auto") -> tuple[Tensor, Tensor]:
    """Apply Hadamard to ``heads`` [T, H, D]; return FP8 values and scales [T, H]."""
    width = heads.shape[2]
    mixed = heads @ hadamard(width, heads.dtype, heads.device)
    values, scale = ops.act_quant(
        mixed, block_size=width, scale_fmt="ue8m0", dtype=native_fp8(), backend=backend
    )
    return values, scale[..., 0]


def read_heads(pages: Tensor, scales: Tensor, slots: Tensor) -> Tensor:
    """Return the heads that were cached at ``slots`` [n], up to FP8's rounding: float32 [n, 1, D]."""
    mixed = reference.read_rows(pages, slots).float() * reference.read_rows(scales, slots)[:, None]
    return (mixed @ hadamard(mixed.shape[1], mixed.dtype, mixed.device)).float()[:, None]

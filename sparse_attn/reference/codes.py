"""A gate's encoder, whose results are the codes that ``block_scores`` takes."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from sparse_attn.layout import FP8, FP8_MAX


def mlp(x: Tensor, linear: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """Return ``x @ linear + silu(x @ up) @ down`` for ``x`` [T, H, D], with weights [H, in, out]."""
    x = x.transpose(0, 1)
    return torch.baddbmm(x @ linear, silu(x @ up), down).transpose(0, 1)


def to_codes(values: Tensor) -> Tensor:
    """Codes have no scale: they are cast straight to FP8, with saturation."""
    return values.detach().clamp(-FP8_MAX, FP8_MAX).to(FP8, memory_format=torch.contiguous_format)


def mlp_codes(
    x: Tensor, linear: Tensor, up: Tensor, down: Tensor, *, weights: Tensor | None = None
) -> Tensor:
    """Return ``mlp(...)``, summed in float32, as FP8 [T, H, width]; with ``weights``, as [T, 1, width]."""
    codes = mlp(x.float(), linear.float(), up.float(), down.float())
    return to_codes(codes if weights is None else weights[:, None] @ codes)

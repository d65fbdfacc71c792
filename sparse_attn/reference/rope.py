"""RoPE as transformers applies it in Llama: each product is rounded to the dtype, and so is the sum."""

import torch
from torch import Tensor


def rotate_heads(q: Tensor, keys: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """``q`` and ``keys`` are [rows, seq, heads, width], and ``cos`` and ``sin`` [rows or 1, seq, width]."""

    def rotate(heads: Tensor) -> Tensor:
        first, second = heads.chunk(2, dim=-1)
        return heads * cos[:, :, None] + torch.cat([-second, first], dim=-1) * sin[:, :, None]

    return rotate(q), rotate(keys)

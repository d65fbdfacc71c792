"""Attention under a dense mask, for what neither blocks nor absorbed latents can express."""

import torch
from torch import Tensor

from sparse_attn.reference.attention import softmax_and_lse
from sparse_attn.reference.chunks import row_chunks


def masked_attention(
    q: Tensor, keys: Tensor, values: Tensor, seen: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """Attend ``q`` [T, H, D] to each head's own ``keys`` and ``values`` [N, H, ...] where ``seen`` [T, N]."""
    parts = []
    for rows in row_chunks(0, len(q), keys.shape[0] * keys.shape[1]):
        logits = torch.einsum("thd,shd->ths", q[rows], keys).float() * scale
        weights, lse = softmax_and_lse(logits.masked_fill(~seen[rows, None], -torch.inf), dim=-1)
        parts.append((torch.einsum("ths,shd->thd", weights.to(values.dtype), values), lse))
    return torch.cat([out for out, _ in parts]), torch.cat([lse for _, lse in parts])

"""Attention by PyTorch's own kernels: dense over whole prompts, and sinks."""

from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

LENGTH_STEP = 128  # cuDNN takes up to a second to plan for a new length, so lengths are rounded up


def causal_attention(
    q: Tensor, keys: Tensor, values: Tensor, batch: int, scale: float | None = None
) -> Tensor:
    """All are [T, heads, width], with the tokens of ``batch`` equally long rows in turn."""
    seq = len(q) // batch
    spare = -seq % LENGTH_STEP if q.is_cuda else 0
    rows = (heads.unflatten(0, (batch, seq)) for heads in (q, keys, values))
    q, keys, values = ((pad(row, (0, 0, 0, 0, 0, spare)) if spare else row).transpose(1, 2) for row in rows)
    out = scaled_dot_product_attention(q, keys, values, is_causal=True, scale=scale, enable_gqa=True)
    return out.transpose(1, 2)[:, :seq].flatten(0, 1)


def with_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """Return ``out`` [T, H, D] as if each head's softmax also had its logit of ``sinks`` [H]."""
    return out * (lse - sinks).sigmoid()[..., None].to(out.dtype)

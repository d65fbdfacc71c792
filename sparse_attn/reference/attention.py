"""Attention over selected latents, and the merge of partial attention results."""

import torch
from einops import einsum
from torch import Tensor

from sparse_attn.reference.chunks import row_chunks
from sparse_attn.reference.paging import gather
from sparse_attn.reference.quantization import unpack_kv


def sparse_mla(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    *,
    value_dim: int = 512,
    logit_cap: float = 0.0,
    splits: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Attend each query to its listed keys; a value is the first ``value_dim`` channels of its key.

    ``splits`` only schedules a kernel's work, so it changes nothing here.
    """
    exact = torch.promote_types(q.dtype, torch.float32)
    out = q.new_zeros(*q.shape[:2], value_dim)
    lse = q.new_full(q.shape[:2], -torch.inf, dtype=exact)
    if not kv.numel() or not indices.numel():
        return out, lse
    if kv.element_size() == 1 and kv.shape[:-1].numel() <= indices.numel():
        kv = unpack_kv(kv).to(exact)  # once, and not for each query that lists a row
    elif kv.requires_grad and torch.is_grad_enabled():
        kv = kv.to(exact)  # so that a row's gradient is summed before it is rounded
    for rows in row_chunks(0, len(q), indices.shape[1] * q.shape[2]):
        keys, valid = gather(kv, indices[rows].long())
        keys = keys.to(exact)
        logits = soft_cap(einsum(q[rows].to(exact), keys, "t h d, t k d -> t h k") * scale, logit_cap)
        weights, lse[rows] = softmax_and_lse(logits.masked_fill(~valid[:, None], -torch.inf), dim=-1)
        out[rows] = einsum(weights, keys[..., :value_dim], "t h k, t k d -> t h d")
    return out, lse


def merge_attention(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """Merge attention over disjoint sets of keys into attention over their union."""
    exact = torch.promote_types(outs.dtype, torch.float32)
    weights, lse = softmax_and_lse(lses.to(exact), dim=0)
    parts = outs.to(exact).masked_fill(lses.isneginf()[..., None], 0)  # an empty part may hold anything
    return (weights[..., None] * parts).sum(0).to(outs.dtype), lse


def max_logits(q: Tensor, kv: Tensor, indices: Tensor, scale: float) -> Tensor:
    """Return float32 [T, H]: the highest scaled logit among each query's listed keys, or -inf."""
    highest = q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)
    if kv.numel() and indices.numel():
        for rows in row_chunks(0, len(q), indices.shape[1] * q.shape[2]):
            keys, valid = gather(kv, indices[rows].long())
            logits = einsum(q[rows].float(), keys.float(), "t h d, t k d -> t h k") * scale
            highest[rows] = logits.masked_fill(~valid[:, None], -torch.inf).amax(-1)
    return highest


def mark_empty_rows(lse: Tensor) -> Tensor:
    """Turn the LSE of each query without keys from -inf into FlashMLA's +inf, in place."""
    return lse.nan_to_num_(nan=torch.nan, posinf=torch.inf, neginf=torch.inf)


def soft_cap(logits: Tensor, logit_cap: float) -> Tensor:
    """Return scaled ``logits`` bounded by ``logit_cap`` with tanh, as in Gemma 2. A cap of 0 is none."""
    return logit_cap * torch.tanh(logits / logit_cap) if logit_cap > 0 else logits


def softmax_and_lse(logits: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Return the softmax and its log-sum-exp: 0 and -inf where every logit is -inf."""
    empty = logits.isneginf().all(dim, keepdim=True)
    logits = logits.masked_fill(empty, 0)
    lse = logits.logsumexp(dim, keepdim=True).masked_fill(empty, -torch.inf)
    return logits.softmax(dim).masked_fill(empty, 0), lse.squeeze(dim)

"""Attention over selected latents, and the merge of partial attention results."""

import torch
from einops import einsum
from torch import Tensor

from sparse_attn.reference.chunks import fill_rows, row_chunks
from sparse_attn.reference.paging import gather
from sparse_attn.reference.quantization import unpack_kv
from sparse_attn.reference.v4_pages import is_v4, unpack_v4_pages


def sparse_mla(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    *,
    value_dim: int = 512,
    logit_cap: float = 0.0,
    sinks: Tensor | None = None,
    extra_kv: Tensor | None = None,
    extra_indices: Tensor | None = None,
    splits: int | None = None,
    mostly_padding: bool = False,
) -> tuple[Tensor, Tensor]:
    """Attend each query to its listed keys; a value is the first ``value_dim`` channels of its key.

    The keys of ``extra_kv``, and a head's sink, a key whose value is 0, are in the same softmax and LSE.
    ``splits`` only schedules a kernel's work, so it changes nothing here. With ``mostly_padding``, a CPU
    gathers nothing past the end of a chunk's lists.
    """
    exact = torch.promote_types(q.dtype, torch.float32)
    out = q.new_zeros(*q.shape[:2], value_dim)
    lse = q.new_full(q.shape[:2], -torch.inf, dtype=exact)
    sources = []  # each cache, then its indices
    for cache, listed in ((kv, indices), (extra_kv, extra_indices)):
        if cache is not None and listed is not None and cache.numel() and listed.numel():
            cache = unpack_v4_pages(cache) if is_v4(cache) else cache
            # Once, and not for each query that lists a row.
            unpack = cache.element_size() == 1 and cache.shape[:-1].numel() <= listed.numel()
            sources += [unpack_kv(cache).to(exact) if unpack else cache, listed]
    if not sources:
        return out, lse if sinks is None else torch.zeros_like(lse) + sinks.to(exact)

    def attend(rows: slice, q: Tensor, sinks: Tensor, *sources: Tensor) -> tuple[Tensor, Tensor]:
        pairs = zip(sources[::2], sources[1::2], strict=True)
        cut = _without_padding if mostly_padding and q.is_cpu else lambda lists: lists
        found = [gather(cache, cut(listed[rows]).long()) for cache, listed in pairs]
        keys = _joined([keys.to(exact) for keys, _ in found])
        valid = _joined([valid for _, valid in found])
        logits = soft_cap(einsum(q[rows].to(exact), keys, "t h d, t k d -> t h k") * scale, logit_cap)
        logits = logits.masked_fill(~valid[:, None], -torch.inf)
        if sinks.numel():
            logits = torch.cat([logits, sinks.to(exact)[:, None].expand(len(logits), -1, 1)], dim=-1)
        weights, lse = softmax_and_lse(logits, dim=-1)
        return einsum(weights[..., : keys.shape[1]], keys[..., :value_dim], "t h k, t k d -> t h d"), lse

    chunks = row_chunks(0, len(q), sum(listed.shape[1] for listed in sources[1::2]) * q.shape[2])
    out, lse = fill_rows((out, lse), chunks, attend, q, q.new_empty(0) if sinks is None else sinks, *sources)
    return out, lse


def _without_padding(lists: Tensor) -> Tensor:
    """Drop the trailing columns in which no row lists anything, but keep one."""
    ends = torch.arange(1, lists.shape[1] + 1) * (lists.amax(0) >= 0)
    return lists[:, : max(1, int(ends.max()))]


def _joined(parts: list[Tensor]) -> Tensor:
    """Concatenate the sources' [T, k, ...], without a copy if there is one."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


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
        kv = unpack_v4_pages(kv) if is_v4(kv) else kv
        for rows in row_chunks(0, len(q), indices.shape[1] * q.shape[2]):
            keys, valid = gather(kv, indices[rows].long())
            logits = einsum(q[rows].float(), keys.float(), "t h d, t k d -> t h k") * scale
            highest[rows] = logits.masked_fill(~valid[:, None], -torch.inf).amax(-1)
    return highest


def apply_sinks(out: Tensor, lse: Tensor, sinks: Tensor | None) -> Tensor:
    """Take from ``out``, in place, the share that goes to ``sinks``, which ``lse`` leaves out."""
    if sinks is None:
        return out
    return out.mul_(torch.sigmoid(lse - sinks).masked_fill_(lse.isinf(), 0)[..., None])


def mark_empty_rows(lse: Tensor) -> Tensor:
    """Turn the LSE of each query without keys from -inf into FlashMLA's +inf, in place."""
    return lse.nan_to_num_(nan=torch.nan, posinf=torch.inf, neginf=torch.inf)


def soft_cap(logits: Tensor, logit_cap: float) -> Tensor:
    """Return scaled ``logits`` bounded by ``logit_cap`` with tanh, as in Gemma 2. A cap of 0 is none."""
    return logit_cap * torch.tanh(logits / logit_cap) if logit_cap > 0 else logits


def masked_attention(
    q: Tensor, keys: Tensor, values: Tensor, seen: Tensor, logit_cap: float
) -> tuple[Tensor, Tensor]:
    """Attend scaled ``q`` [G, H, T, D] to the ``keys`` [G, N, D] that are ``seen`` [G, H or 1, T, N].

    Returns the output [G, H, T, D] and the LSE [G, H, T]: 0 and -inf for a query that sees nothing.
    """
    differentiable = q.requires_grad or keys.requires_grad or values.requires_grad
    if q.is_cpu and keys.shape == values.shape and not differentiable and not logit_cap:
        out, lse = _fused_cpu_attention(q, keys, values, seen)
        if not lse.isnan().any():  # it adds its mask, which cannot hide a NaN
            return out, lse
    logits = soft_cap(einsum(q, keys, "g h t d, g n d -> g h t n"), logit_cap)
    weights, lse = softmax_and_lse(logits.where(seen, -torch.inf), dim=-1)
    return einsum(weights, values, "g h t n, g n d -> g h t d"), lse


def _fused_cpu_attention(q: Tensor, keys: Tensor, values: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
    """Call the kernel behind ``scaled_dot_product_attention`` directly, since that drops the LSE."""
    seen = seen.view(torch.uint8)  # on a CPU, arithmetic is several times as fast as where() and any()
    bias = seen.to(q.dtype).reciprocal_().neg_().add_(1)  # 0 or -inf
    out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(
        q.contiguous(), keys[:, None].contiguous(), values[:, None].contiguous(), attn_mask=bias, scale=1.0
    )
    return out, lse + seen.amax(-1).to(lse.dtype).log()  # it gives a query that sees nothing an LSE of 0


def softmax_and_lse(logits: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Return the softmax and its log-sum-exp: 0 and -inf where every logit is -inf."""
    empty = logits.isneginf().all(dim, keepdim=True)
    logits = logits.masked_fill(empty, 0)
    lse = logits.logsumexp(dim, keepdim=True).masked_fill(empty, -torch.inf)
    return logits.softmax(dim).masked_fill(empty, 0), lse.squeeze(dim)

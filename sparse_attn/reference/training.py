"""The indexer's loss: how far its softmax is from the attention that it stands in for."""

import torch
from einops import einsum
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from sparse_attn.reference.attention import softmax_and_lse
from sparse_attn.reference.chunks import row_chunks
from sparse_attn.reference.paging import gather, window_slots


def indexer_loss(
    index_q: Tensor,
    index_keys: Tensor,
    weights: Tensor,
    q: Tensor,
    kv: Tensor,
    scale: float,
    *,
    indices: Tensor | None = None,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    page_table: Tensor | None = None,
    lse: Tensor | None = None,
) -> Tensor:
    """Return the sum over queries of ``KL(attention averaged over heads, softmax(index scores))``.

    Both are over a query's ``indices``, or without them over its window. ``lse`` only spares a kernel
    some work, so it changes nothing here.
    """
    exact = torch.promote_types(index_q.dtype, torch.float32)
    index_q, index_keys, weights = (part.to(exact) for part in (index_q, index_keys, weights))
    q, kv = q.detach().to(exact) * scale, kv.detach().to(exact)

    def of_rows(rows: slice) -> Tensor:
        if indices is not None:
            (latents, valid), (keys, _) = (
                gather(buffer, indices[rows].long()) for buffer in (kv, index_keys)
            )
            return _divergence(index_q[rows], keys, weights[rows], q[rows], latents, valid)
        slots = window_slots(rows, len(q), kv, starts, ends, page_table)
        needed, at = slots.unique(return_inverse=True)  # neighbouring windows share nearly all their keys
        (latents, exists), (keys, _) = (gather(buffer, needed[None].long()) for buffer in (kv, index_keys))
        valid = exists.new_zeros(len(slots), len(needed)).scatter_(1, at, True) & exists
        return _divergence(index_q[rows], keys, weights[rows], q[rows], latents, valid)

    total = sum(part[:0].sum() for part in (index_q, index_keys, weights))
    if indices is None:
        per_row = kv.shape[:-1].numel() * max(q.shape[1], index_q.shape[1])
    else:
        per_row = indices.shape[1] * q.shape[2]
    for rows in row_chunks(0, len(q) if kv.numel() else 0, per_row):
        total = total + checkpoint(of_rows, rows, use_reentrant=False, preserve_rng_state=False)
    return torch.as_tensor(total)


def divergence(target: Tensor, scores: Tensor, valid: Tensor) -> Tensor:
    """Return the summed KL divergence of ``softmax(scores)`` from ``target``, over the ``valid`` [T, k]."""
    scores = scores.masked_fill(~valid, torch.finfo(scores.dtype).min)
    return (torch.xlogy(target, target) - target * scores.log_softmax(1).masked_fill(~valid, 0)).sum()


def _divergence(
    index_q: Tensor, keys: Tensor, weights: Tensor, q: Tensor, latents: Tensor, valid: Tensor
) -> Tensor:
    """``keys`` and ``latents`` are [T, k, width], or [1, k, width] if all queries have the same."""
    with torch.autocast(q.device.type, enabled=False):
        logits = einsum(q, latents, "t h d, t k d -> t h k").masked_fill(~valid[:, None], -torch.inf)
        dots = einsum(index_q, keys, "t h d, t k d -> t h k").relu()
        scores = einsum(weights, dots, "t h, t h k -> t k")
        return divergence(softmax_and_lse(logits, dim=-1)[0].mean(1), scores, valid)

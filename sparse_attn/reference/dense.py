"""Attention over every latent in a window, and the RoPE of a decode step."""

import torch
from torch import Tensor

from sparse_attn.reference.attention import sparse_mla
from sparse_attn.reference.chunks import row_chunks


def dense_mla(
    q: Tensor,
    kv: Tensor,
    scale: float,
    *,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    page_table: Tensor | None = None,
    rope: tuple[Tensor, Tensor] | None = None,
    interleaved: bool = False,
    value_dim: int = 512,
    logit_cap: float = 0.0,
    splits: int | None = None,
) -> tuple[Tensor, Tensor]:
    """``sparse_mla`` over the slots of each query's window. ``rope`` first rotates its last key in ``kv``."""
    count = kv.shape[:-1].numel() if page_table is None else page_table.shape[-1] * kv.shape[1]
    queries = torch.arange(len(q), device=q.device)
    first = torch.zeros_like(queries) if starts is None else starts.long().clamp(0, count)
    last = torch.full_like(queries, count) if ends is None else ends.long().clamp(0, count)

    def slots_of(rows: slice, columns: Tensor) -> Tensor:
        slots = columns
        if page_table is not None and page_table.numel():
            tables, page_size = torch.atleast_2d(page_table), kv.shape[1]
            own = queries[rows, None] // (len(q) // len(tables))
            slots = (
                tables[own, columns.clamp(0, count - 1) // page_size].long() * page_size + columns % page_size
            )
        inside = (columns >= first[rows, None]) & (columns < last[rows, None])
        return slots.where(inside & (slots >= 0) & (slots < kv.shape[:-1].numel()), -1)

    if not len(q) or not kv.numel():
        return sparse_mla(q, kv, queries[:, None][:, :0], scale, value_dim=value_dim)
    if rope is not None:
        q = _rotated(q, *rope, interleaved)
        _rotate_in_cache(kv, slots_of(slice(None), last[:, None] - 1)[:, 0], *rope, interleaved)
    within = torch.arange(max(0, int((last - first).max())), device=q.device)
    parts = [
        sparse_mla(
            q[rows],
            kv,
            slots_of(rows, first[rows, None] + within),
            scale,
            value_dim=value_dim,
            logit_cap=logit_cap,
        )
        for rows in row_chunks(0, len(q), len(within))
    ]
    return torch.cat([out for out, _ in parts]), torch.cat([lse for _, lse in parts])


def _rotate_in_cache(kv: Tensor, slots: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> None:
    buffer, stored = kv if kv.ndim == 3 else kv[None], slots >= 0
    buffer = buffer.view(torch.bfloat16) if buffer.element_size() == 1 else buffer
    places = slots[stored] // buffer.shape[1], slots[stored] % buffer.shape[1], slice(-2 * cos.shape[1], None)
    buffer[places] = _rotated(buffer[places][:, None], cos[stored], sin[stored], interleaved)[:, 0]


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotate the last channels of ``x`` [T, H, D], two for each column of ``cos`` and ``sin``."""
    plain, turning = x.split([x.shape[-1] - 2 * cos.shape[1], 2 * cos.shape[1]], dim=-1)
    shape, axis = ((-1, 2), -1) if interleaved else ((2, -1), -2)
    (a, b), cos, sin = turning.unflatten(-1, shape).unbind(axis), cos[:, None], sin[:, None]
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], axis)
    return torch.cat([plain, turned.flatten(-2).to(x.dtype)], dim=-1)

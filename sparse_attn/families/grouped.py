"""Grouped-query attention over any selection, down to single tokens.

A token's row for a KV head is its key and then its value. Blocks of 16 tokens or more go to
``block_sparse_attention``. Smaller ones go to ``sparse_mla``, which reads such a row as a latent. The query
is padded with zeros so that it meets only the key, and the output's second half is the mix of the values.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from sparse_attn import ops
from sparse_attn.batch import Batch, Group
from sparse_attn.layout import BLOCK_SIZES
from sparse_attn.selectors import Blocks, Tokens


def grouped_attention(
    q: Tensor,
    rows: Tensor,
    selection: Blocks | Tokens,
    batch: Batch,
    group: Group,
    *,
    scale: float,
    backend: str,
) -> Tensor:
    """Attend ``q`` [T, H, D] to the ``selection`` of ``rows`` [pages, 64, G, 2 * D]. Return [T, H, D]."""
    width, groups = q.shape[2], rows.shape[2]
    if isinstance(selection, Blocks) and selection.size in BLOCK_SIZES:
        blocks = None if selection.whole else selection.blocks.expand(-1, groups, -1)
        windows: dict[str, Any] = batch.windows(group) | {"starts": selection.starts}
        keys, values = rows.split(width, 3)
        return ops.block_sparse_attention(
            q, keys, values, blocks, selection.size, **windows, scale=scale, backend=backend
        )[0]
    queries, slots = as_latent_queries(q, selection.to_slots(batch, group, backend), groups)
    out, _ = ops.sparse_mla(queries, rows.flatten(1, 2), slots, scale, value_dim=2 * width, backend=backend)
    return out[..., width:].reshape(q.shape)


def as_latent_queries(q: Tensor, slots: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """Make a query [H / G, 2 * D] of each token's heads for one KV head, and list that head's rows for it."""
    heads = torch.arange(groups, dtype=slots.dtype, device=slots.device)[:, None]
    own = torch.add(heads, slots[:, None], alpha=groups)  # -1 stays negative
    return pad(q, (0, q.shape[2])).view(len(q) * groups, -1, 2 * q.shape[2]), own.flatten(0, 1)

"""Grouped-query attention over any selection, down to single tokens.

A token's row for a KV head is its key and then its value. Blocks of 16 tokens or more go to
``block_sparse_attention``. Smaller ones become a list of tokens.
"""

from typing import Any

import torch
from torch import Tensor

from sparse_attn import ops
from sparse_attn.batch import Batch, Group
from sparse_attn.layout import BLOCK_SIZES
from sparse_attn.modules import layer
from sparse_attn.ops.grouped import gated, token_attention
from sparse_attn.selectors import Blocks, Selector, Tokens


def query_chunks(batch: Batch, selector: Selector) -> list[Group]:
    """Cut a batch so that a chunk's lists stay short, where they are lists of tokens too."""
    unit = 1 if selector.block_size in BLOCK_SIZES else selector.block_size
    return [
        chunk
        for group in batch.groups
        for chunk in group.chunks(
            max(1, min(layer.CHUNK_TOKENS, layer.CHUNK_INDICES // (selector.entries(group) * unit)))
        )
    ]


def selected_slots(selection: Blocks | Tokens, batch: Batch, group: Group, backend: str) -> Tensor:
    """Return int32 [T, k], or [T, G, k] where each KV head has a list of its own."""
    if isinstance(selection, Tokens) or selection.blocks.shape[1] == 1:
        return selection.to_slots(batch, group, backend)
    lists = (selection._replace(blocks=own) for own in selection.blocks.split(1, 1))
    return torch.stack([own.to_slots(batch, group, backend) for own in lists], 1)


def grouped_attention(
    q: Tensor,
    rows: Tensor,
    selection: Blocks | Tokens,
    batch: Batch,
    group: Group,
    *,
    scale: float,
    gate: Tensor | None = None,
    backend: str,
) -> Tensor:
    """Attend ``q`` [T, H, D] to the ``selection`` of ``rows`` [pages, 64, G, 2 * D]. Return [T, H, D]."""
    width, groups = q.shape[2], rows.shape[2]
    if isinstance(selection, Blocks) and selection.size in BLOCK_SIZES:
        blocks = None if selection.whole else selection.blocks.expand(-1, groups, -1)
        windows: dict[str, Any] = selection.windows(batch, group)
        keys, values = rows.split(width, 3)
        out, _ = ops.block_sparse_attention(
            q, keys, values, blocks, selection.size, **windows, scale=scale, backend=backend
        )
        return gated(out, gate)
    return token_attention(q, rows, selection.to_slots(batch, group, backend), scale, gate, backend)

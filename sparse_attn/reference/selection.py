"""The indexer's scores and the exact top-k over them."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sparse_attn.reference.chunks import row_chunks
from sparse_attn.reference.paging import in_blocks, in_window, sequences


def index_scores(
    q: Tensor,
    keys: Tensor,
    key_scale: Tensor,
    weights: Tensor,
    *,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    page_table: Tensor | None = None,
) -> Tensor:
    """Return ``key_scale[s] * sum_h weights[t, h] * relu(q[t, h] . keys[s])``, and -inf outside windows."""
    columns = key_scale.numel() if page_table is None else page_table.shape[-1] * keys.shape[1]
    scores = torch.full((len(q), columns), -torch.inf, dtype=torch.float32, device=q.device)
    for rows, _, chunk, visible in _score_chunks(q, keys, key_scale, weights, starts, ends, page_table):
        scores[rows, : chunk.shape[1]] = chunk.masked_fill(~visible, -torch.inf)
    return scores


def topk(scores: Tensor, k: int, *, starts: Tensor | None = None, ends: Tensor | None = None) -> Tensor:
    """Return the columns of each window's ``k`` best scores in ascending order, then -1."""
    indices = torch.empty(len(scores), k, dtype=torch.int32, device=scores.device)
    for rows in row_chunks(0, len(scores), scores.shape[1]):
        chunk = scores[rows] if ends is None else scores[rows, : max(0, int(ends[rows].max()))]
        indices[rows] = _best(chunk, in_window(rows, chunk.shape[1], starts, ends, scores.device), k)
    return indices


def select_tokens(
    q: Tensor,
    keys: Tensor,
    key_scale: Tensor,
    weights: Tensor,
    k: int,
    *,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    page_table: Tensor | None = None,
    slots: bool = False,
    blocks: Tensor | None = None,
    block_size: int = 64,
) -> Tensor:
    """Return ``topk(index_scores(...), k)``; with ``slots``, as positions in ``keys`` and not columns.

    With ``blocks``, only the columns in a query's listed blocks take part.
    """
    indices = torch.full((len(q), k), -1, dtype=torch.int32, device=q.device)
    for rows, slot_of, chunk, visible in _score_chunks(q, keys, key_scale, weights, starts, ends, page_table):
        if blocks is not None:
            visible = visible & in_blocks(
                blocks[rows], block_size, None if starts is None else starts[rows], chunk.shape[1]
            )
        best = _best(chunk.detach(), visible, k)
        indices[rows] = slot_of[best].masked_fill(best < 0, -1) if slots else best
    return indices


def _score_chunks(
    q: Tensor,
    keys: Tensor,
    key_scale: Tensor,
    weights: Tensor,
    starts: Tensor | None,
    ends: Tensor | None,
    page_table: Tensor | None,
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Yield some rows, each column's slot, the scores up to the last visible column, and the windows."""
    if keys.ndim == 2:
        keys, key_scale = keys[None], key_scale[None]
    for own, slot_of, (own_keys, own_scale) in sequences(len(q), page_table, keys, key_scale):
        own_keys = own_keys.float()
        for rows in row_chunks(own.start, own.stop, q.shape[1] * len(slot_of)):
            width = len(slot_of) if ends is None else min(int(ends[rows].max()), len(slot_of))
            if width > 0:
                dots = (q[rows].float() @ own_keys[:width].T).relu_()
                chunk = (weights[rows, None].float() @ dots)[:, 0] * own_scale[:width]
                yield rows, slot_of, chunk, in_window(rows, width, starts, ends, q.device)


def _best(scores: Tensor, visible: Tensor, k: int) -> Tensor:
    """Rank by an integer that is unique in its row: the score's order above, the reversed column below."""
    width = scores.shape[1]
    bits = scores.float().contiguous().view(torch.int32)
    order = (bits & 0x7FFFFFFF).mul_(bits.sign())  # -0.0 and 0.0 tie
    order.masked_fill_(scores.isnan(), 1 - 2**31).masked_fill_(~visible, -(2**31))
    rank = order.long().mul_(2**32).add_(torch.arange(width - 1, -1, -1, device=scores.device))
    best = rank.topk(min(k, width), sorted=False).indices
    best = best.where(visible.expand_as(scores).gather(1, best), width).sort().values
    return torch.nn.functional.pad(best.masked_fill(best == width, -1), (0, k - best.shape[1]), value=-1)

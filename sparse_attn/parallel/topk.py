"""The exact top-k of scores that are dealt out to the ranks, column by column."""

import torch
from torch import Tensor

from sparse_attn import ops
from sparse_attn.parallel.ranks import Ranks

_NO_COLUMN = torch.iinfo(torch.int32).max


def global_topk(scores: Tensor, k: int, starts: Tensor, ends: Tensor, ranks: Ranks, backend: str) -> Tensor:
    """Return, on every rank, ``ops.topk`` of the whole rows. ``scores`` [T, n] and windows are the share's.

    One of a row's best ``k`` is also one of its share's best ``k``, so each rank offers only those. In the
    order of their columns, the offers then tie and rank exactly as they do in the whole row.
    """
    best = ops.topk(scores, min(k, scores.shape[1]), starts=starts, ends=ends, backend=backend)
    columns = (best * ranks.count + ranks.own).masked_fill_(best < 0, _NO_COLUMN)
    bits = scores.gather(1, best.clamp(min=0).long()).view(torch.int32)
    columns, bits = ranks.gather(torch.stack([columns, bits])).permute(1, 2, 0, 3).flatten(2)
    columns, order = columns.sort()
    offers = (columns != _NO_COLUMN).sum(1, dtype=torch.int32)
    best = ops.topk(bits.gather(1, order).view(torch.float32), k, ends=offers, backend=backend)
    return columns.gather(1, best.clamp(min=0).long()).masked_fill_(best < 0, -1)

"""The selection of blocks by an index head for each KV head."""

import torch
from torch import Tensor

from sparse_attn import reference


def latest_and_best_blocks(
    scores: Tensor, count: int, latest: int, block_size: int, starts: Tensor, ends: Tensor
) -> Tensor:
    """Return int32 [T, H, count]: each head's best blocks and the ``latest``, ascending and then -1.

    ``scores`` are those of ``block_scores``. The latest blocks include the query's own.
    """
    seen = ((ends - starts + (block_size - 1)) // block_size).repeat_interleave(scores.shape[1])
    ranks = scores.flatten(0, 1).float().clamp(max=torch.finfo(torch.float32).max)
    forced = torch.arange(ranks.shape[1], device=ranks.device) >= seen[:, None] - latest
    return reference.topk(ranks.masked_fill(forced, torch.inf), count, ends=seen).unflatten(
        0, scores.shape[:2]
    )

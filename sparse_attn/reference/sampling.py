"""Stratified sampling of blocks: all of the important ones, and a weighted few of the others."""

import math

import torch
from torch import Tensor

from sparse_attn.layout import FORCED_SPAN, STRATA
from sparse_attn.reference.blocks import listed, own_blocks, rank_blocks


def sample_blocks(
    scores: Tensor, share: float, block_size: int, *, groups: int, ends: Tensor, starts: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return each stratum's lists, int32 [3, T, groups, n], and the logs of their weights [3, T]."""
    ranks = rank_blocks(scores, block_size, groups=groups, ends=ends, starts=starts)
    own = own_blocks(starts, ends, block_size)
    stride = (2 * share * own.float()).clamp(min=1).double().sqrt().ceil().int()
    weights = torch.stack([stride**stratum for stratum in range(STRATA)])
    stratum_of = (ranks * weights[1:] <= share).sum(0) * (stride > 1)
    block = torch.arange(ranks.shape[2], device=ranks.device)
    stratum = torch.arange(STRATA, device=ranks.device).view(-1, 1, 1, 1)
    drawn = (stratum_of == stratum) & ((block + own) % weights == 0) & (block <= own)
    room = longest_sample(ranks.shape[2], share, block_size)
    return listed(drawn)[..., :room].contiguous(), weights.flatten(1).float().log()


def longest_sample(blocks: int, share: float, block_size: int) -> int:
    """Return a bound on the length of a stratum's list, in a context of so many ``blocks``.

    Beside the forced blocks it has fewer than ``stride / share``, and a stride is under
    ``sqrt(2 * share * blocks) + 1``. A tangent stands in for that root, which a traced size cannot take.
    """
    if share * blocks <= 5:
        return blocks
    forced = 3 * max(1, FORCED_SPAN // block_size)
    return min(blocks, blocks // 8 + math.ceil(5 / share) + forced + 1)

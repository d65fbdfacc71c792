"""Choosing blocks by stratified sampling."""

import torch
from torch import Tensor

from sparse_attn import reference
from sparse_attn.layout import STRATA
from sparse_attn.ops.blocks import check_block_scores
from sparse_attn.ops.dispatch import kernel_for, kernel_op, resolve_backend
from sparse_attn.reference.sampling import longest_sample


def sample_blocks(
    scores: Tensor,
    share: float,
    block_size: int,
    *,
    groups: int,
    ends: Tensor,
    starts: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Select the important blocks, and a sample of the others that can stand for them all.

    A query with n earlier blocks has the stride ``s = ceil(sqrt(2 * share * n))``, or at least 1. Its three
    strata have the weights 1, ``s`` and ``s * s``. A block belongs to the heaviest one in which its rank from
    ``rank_blocks`` times the weight is at most ``share``, and else to the first. It is listed if the weight
    divides the sum of its number and n. With a stride of 1, the first stratum has every block.

    Attend to each stratum's list, add the log of its weight to the LSE, and call ``merge_attention``.

    Args:
        scores: float16 or float32 [T, H, blocks].
        share: The most of the softmax that a sampled block may stand for. From 0, which keeps all, to
            below 1.
        block_size: The columns in a block: 16, 32, 64 or 128.
        groups: Into how many groups the heads divide.
        ends: int32 [T], one past the last column that each query sees.
        starts: int32 [T], the column from which each query counts its blocks. The default is 0.
        backend: See ``resolve_backend``.

    Returns:
        int32 [3, T, groups, room], each list in ascending order and then -1, and the natural logs of the
        weights, float32 [3, T].
    """
    block_size, groups = check_block_scores(scores, block_size, groups, starts, ends)
    if not 0 <= share < 1:
        raise ValueError(f"share must be from 0 to below 1, got {share}")
    backend = resolve_backend(scores.device, backend)
    if backend == "reference" or not scores.shape[2]:
        return reference.sample_blocks(
            scores.detach(), share, block_size, groups=groups, ends=ends, starts=starts
        )
    return kernel_for(backend, _sample_blocks)(
        scores.detach(), float(share), block_size, groups, starts, ends
    )


@kernel_op("tilelang_kernels.gate.launch")
def _sample_blocks(
    scores: Tensor, share: float, block_size: int, groups: int, starts: Tensor | None, ends: Tensor
) -> tuple[Tensor, Tensor]:
    tokens, room = scores.shape[0], longest_sample(scores.shape[2], share, block_size)
    return ends.new_empty(STRATA, tokens, groups, room), ends.new_empty(STRATA, tokens, dtype=torch.float32)

"""A gate without training: keys in 4 bits, block scores from them, and keeping blocks by their share."""

import torch
from torch import Tensor

from sparse_attn import reference
from sparse_attn.config import check_count
from sparse_attn.layout import KEY_CODE_TAIL
from sparse_attn.ops.blocks import check_groups
from sparse_attn.ops.checks import (
    FLOATS,
    MAX_COLUMNS,
    check_block_size,
    check_cache,
    check_scale,
    check_tensor,
    check_windows,
    count_columns,
)
from sparse_attn.ops.dispatch import resolve_backend


def key_codes(keys: Tensor, *, backend: str = "auto") -> Tensor:
    """Rotate keys by a Hadamard transform, and round each channel to 4 bits.

    Args:
        keys: [N, G, D], with an even D.
        backend: See ``resolve_backend``.

    Returns:
        uint8 [N, G, D / 2 + 16]: the channels, then the 8 magnitudes that they stand for.
    """
    check_tensor("keys", keys, ["keys", "groups", "width"], FLOATS)
    _check_width("keys", keys)
    resolve_backend(keys.device, backend)
    return reference.key_codes(keys)


def key_scores(
    q: Tensor,
    codes: Tensor,
    block_size: int,
    scale: float,
    *,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    page_table: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Score each block by the best logit of a query with its keys, estimated from their 4-bit codes.

    Only the blocks before a query's own are scored, so no later key has a say.

    Args:
        q: [T, H, D].
        codes: uint8 [N, G, D / 2 + 16] from ``key_codes``, or in pages. Each query's own key is among them.
        block_size: The columns in a block: 16, 32, 64 or 128.
        scale: The factor on the logits.
        starts: As for ``block_scores``.
        ends: As for ``block_scores``.
        page_table: As for ``block_scores``.
        backend: See ``resolve_backend``.

    Returns:
        float16 [T, H, blocks], with -inf from the query's own block on.
    """
    check_tensor("q", q, ["tokens", "heads", "width"], FLOATS)
    _check_width("q", q)
    row = ["groups", q.shape[2] // 2 + KEY_CODE_TAIL]
    count_columns(check_cache("codes", codes, row, [torch.uint8], page_table, q), page_table)  # type: ignore[arg-type]
    check_groups(q.shape[1], codes.shape[-2])
    check_windows(starts, ends, q)
    check_scale(scale)
    block_size = check_block_size(block_size)
    resolve_backend(q.device, backend)
    return reference.key_scores(q, codes, block_size, scale, starts=starts, ends=ends, page_table=page_table)


def threshold_blocks(
    scores: Tensor,
    threshold: float,
    block_size: int,
    *,
    groups: int,
    ends: Tensor,
    starts: Tensor | None = None,
    at_least: int = 0,
    backend: str = "auto",
) -> Tensor:
    """Select the forced blocks, and those whose rank is at least ``threshold`` times an even share.

    Ranks are those of ``rank_blocks``. The blocks that are left out have less than ``threshold`` of the
    softmax between them, however long the context is.

    Args:
        scores: float16 or float32 [T, H, blocks].
        threshold: From 0, which keeps all, to below 1.
        block_size: The columns in a block: 16, 32, 64 or 128.
        groups: Into how many groups the heads divide.
        ends: int32 [T], one past the last column that each query sees.
        starts: int32 [T], the column from which each query counts its blocks. The default is 0.
        at_least: That many of the best blocks are kept whatever their share.
        backend: See ``resolve_backend``.

    Returns:
        int32 [T, groups, blocks]: the blocks in ascending order, then -1.
    """
    check_tensor("scores", scores, ["tokens", "heads", "blocks"], [torch.float16, torch.float32])
    check_count("the number of blocks", scores.shape[2], 0, MAX_COLUMNS)
    if not 0 <= threshold < 1:
        raise ValueError(f"threshold must be from 0 to below 1, got {threshold}")
    block_size = check_block_size(block_size)
    groups = check_count("groups", groups)
    at_least = check_count("at_least", at_least, 0)
    check_groups(scores.shape[1], groups)
    check_tensor("ends", ends, [scores.shape[0]], [torch.int32], scores.device)
    check_windows(starts, None, scores)
    resolve_backend(scores.device, backend)
    options = {"groups": groups, "ends": ends, "starts": starts, "at_least": at_least}
    return reference.threshold_blocks(scores.detach(), threshold, block_size, **options)  # type: ignore[arg-type]


def _check_width(name: str, heads: Tensor) -> None:
    if not heads.shape[2] or heads.shape[2] % 2:
        raise ValueError(f"{name} must have an even, positive width, got {list(heads.shape)}")

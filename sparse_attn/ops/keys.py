"""A gate without training: keys in 4 bits, block scores from them, and keeping blocks by their share."""

import torch
from torch import Tensor

from sparse_attn import reference
from sparse_attn.config import check_count
from sparse_attn.layout import KEY_DIM, code_bytes
from sparse_attn.ops.blocks import HEAD_WIDTHS, check_block_scores, check_groups, new_scores
from sparse_attn.ops.cache import store_rows
from sparse_attn.ops.checks import (
    FLOATS,
    MAX_COLUMNS,
    check_block_size,
    check_cache,
    check_cache_heads,
    check_scale,
    check_served,
    check_tensor,
    check_windows,
    count_columns,
)
from sparse_attn.ops.dispatch import kernel_for, kernel_op, resolve_backend
from sparse_attn.reference.blocks import causal_ends


def key_codes(keys: Tensor, *, backend: str = "auto") -> Tensor:
    """Rotate keys by a Hadamard transform, and round each channel to 4 bits.

    Args:
        keys: [N, G, D]. The kernels serve a D of 576, and the multiples of 16 up to 256.
        backend: See ``resolve_backend``.

    Returns:
        uint8 [N, G, D / 2], with D rounded up to a multiple of 32. The layout may change between releases.
    """
    check_tensor("keys", keys, ["keys", "groups", "width"], FLOATS)
    backend = _check_heads("keys", keys, backend)
    if backend == "reference":
        return reference.key_codes(keys)
    return kernel_for(backend, _key_codes)(keys.detach())


def store_key_codes(keys: Tensor, slots: Tensor, pages: Tensor, backend: str) -> None:
    """Put ``key_codes(keys)`` at ``slots`` of ``pages``, in one launch. Internal, like ``store_rows``."""
    backend = _check_heads("keys", keys, backend)
    if backend == "reference":
        store_rows(reference.key_codes(keys), slots, pages, backend)
    else:
        check_cache_heads("codes", pages)
        kernel_for(backend, _store_key_codes)(keys.detach(), slots, pages)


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
        codes: uint8 [N, G, bytes] from ``key_codes``, or in pages. Each query's own key is among them.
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
    backend = _check_heads("q", q, backend)
    leading = check_cache("codes", codes, ["groups", code_bytes(q.shape[2])], [torch.uint8], page_table, q)
    columns = count_columns(leading, page_table)
    check_groups(q.shape[1], codes.shape[-2])
    check_windows(starts, ends, q)
    check_scale(scale)
    block_size = check_block_size(block_size)
    if backend == "reference":
        return reference.key_scores(
            q, codes, block_size, scale, starts=starts, ends=ends, page_table=page_table
        )
    check_cache_heads("codes", codes)
    ends = causal_ends(q, columns, page_table) if ends is None else ends
    return kernel_for(backend, _key_scores)(
        q.detach(), codes, block_size, float(scale), starts, ends, page_table, backend == "hopper"
    )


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
    block_size, groups = check_block_scores(scores, block_size, groups, starts, ends)
    if not 0 <= threshold < 1:
        raise ValueError(f"threshold must be from 0 to below 1, got {threshold}")
    at_least = check_count("at_least", at_least, 0, MAX_COLUMNS)
    backend = resolve_backend(scores.device, backend)
    if backend == "reference":
        return reference.threshold_blocks(
            scores.detach(), threshold, block_size, groups=groups, ends=ends, starts=starts, at_least=at_least
        )
    return kernel_for(backend, _threshold_blocks)(
        scores.detach(), float(threshold), block_size, groups, starts, ends, at_least
    )


def _check_heads(name: str, heads: Tensor, backend: str) -> str:
    """Check the queries or keys ``heads``, and return the backend to run."""
    check_count(f"the width of {name}", heads.shape[2])
    backend = resolve_backend(heads.device, backend)
    if backend != "reference":
        check_served(f"{name} of dtype", heads.dtype, [torch.bfloat16, torch.float16, torch.float32])
        if heads.shape[2] != KEY_DIM:
            check_served(f"{name} of width {KEY_DIM}, or", heads.shape[2], HEAD_WIDTHS)
    return backend


@kernel_op("tilelang_kernels.gate.key_codes")
def _key_codes(keys: Tensor) -> Tensor:
    return keys.new_empty(*keys.shape[:2], code_bytes(keys.shape[2]), dtype=torch.uint8)


@kernel_op("tilelang_kernels.gate.key_codes", mutates=("pages",))
def _store_key_codes(keys: Tensor, slots: Tensor, pages: Tensor) -> None:
    pass


@kernel_op("tilelang_kernels.gate.launch")
def _key_scores(
    q: Tensor,
    codes: Tensor,
    block_size: int,
    scale: float,
    starts: Tensor | None,
    ends: Tensor,
    page_table: Tensor | None,
    hopper: bool,
) -> Tensor:
    return new_scores(q, codes, block_size, page_table)


@kernel_op("tilelang_kernels.gate.launch")
def _threshold_blocks(
    scores: Tensor,
    threshold: float,
    block_size: int,
    groups: int,
    starts: Tensor | None,
    ends: Tensor,
    at_least: int,
) -> Tensor:
    return ends.new_empty(scores.shape[0], groups, scores.shape[2])

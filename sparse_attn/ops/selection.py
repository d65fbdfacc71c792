"""Choosing the tokens that a query attends to: index scores, exact top-k, and the two together.

Query ``t`` sees columns ``starts[t] <= s < ends[t]``. With paged keys [pages, page_size, D] and a
``page_table`` [B, P], each run of T / B queries reads one row of the table, and its column ``s`` is
token ``s % page_size`` of page ``row[s // page_size]``.
"""

import torch
from torch import Tensor

from sparse_attn import reference
from sparse_attn.config import check_count
from sparse_attn.ops.checks import (
    FP8_FORMATS,
    MAX_COLUMNS,
    check_block_size,
    check_cache,
    check_cache_rows,
    check_fp8_served,
    check_served,
    check_tensor,
    check_windows,
    count_columns,
)
from sparse_attn.ops.dispatch import kernel_for, kernel_op, resolve_backend

MAX_INDEX_HEADS = 128
_KERNEL_WIDTHS = (32, 64, 128)


def index_scores(
    q: Tensor,
    keys: Tensor,
    key_scale: Tensor,
    weights: Tensor,
    *,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    page_table: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Score each key for each query: ``key_scale[s] * sum_h weights[t, h] * relu(q[t, h] . keys[s])``.

    Args:
        q: FP8 [T, H, D].
        keys: FP8 [N, D], or [pages, page_size, D].
        key_scale: float32, one for each key.
        weights: float32 [T, H], which include the scales of ``q``.
        starts: int32 [T], the first column that each query sees. The default is 0.
        ends: int32 [T], one past the last column that each query sees. The default is all columns.
        page_table: int32 [B, P] or [P], for a cache in pages. Each run of T / B queries reads one row.
        backend: See ``resolve_backend``.

    Returns:
        float32 [T, columns], with -inf outside a query's window.
    """
    backend = _check_indexer(q, keys, key_scale, weights, starts, ends, page_table, backend)
    if backend == "reference":
        return reference.index_scores(
            q, keys, key_scale, weights, starts=starts, ends=ends, page_table=page_table
        )
    return kernel_for(backend, _index_scores)(
        q, keys, key_scale, weights, starts, ends, page_table, backend == "hopper"
    )


def topk(
    scores: Tensor, k: int, *, starts: Tensor | None = None, ends: Tensor | None = None, backend: str = "auto"
) -> Tensor:
    """Find the ``k`` best scores in each row's window.

    The result is exact and the same on every run. The lowest column wins a tie, and NaN ranks below -inf.

    Args:
        scores: float32 [T, N].
        k: How many to keep.
        starts: int32 [T], the first column that each query sees. The default is 0.
        ends: int32 [T], one past the last column that each query sees. The default is all columns.
        backend: See ``resolve_backend``.

    Returns:
        int32 [T, k]: the columns in ascending order, then -1 if the window has fewer than ``k``.
    """
    check_tensor("scores", scores, ["rows", "columns"], [torch.float32])
    check_count("the number of columns", scores.shape[1], 0, MAX_COLUMNS)
    k = check_count("k", k, 0, MAX_COLUMNS)
    check_windows(starts, ends, scores)
    backend = resolve_backend(scores.device, backend)
    if backend == "reference":
        return reference.topk(scores.detach(), k, starts=starts, ends=ends)
    return kernel_for(backend, _topk)(scores.detach(), k, starts, ends, backend == "hopper")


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
    backend: str = "auto",
) -> Tensor:
    """Return ``topk(index_scores(...), k)`` without ever holding the whole score matrix.

    Args:
        q: FP8 [T, H, D].
        keys: FP8 [N, D], or [pages, page_size, D].
        key_scale: float32, one for each key.
        weights: float32 [T, H], which include the scales of ``q``.
        k: How many tokens to keep.
        starts: int32 [T], the first column that each query sees. The default is 0.
        ends: int32 [T], one past the last column that each query sees. The default is all columns.
        page_table: int32 [B, P] or [P], for a cache in pages. Each run of T / B queries reads one row.
        slots: Whether to look each column up in ``page_table`` and return ``page * page_size + offset``,
            which is what ``sparse_mla`` takes.
        blocks: int32 [T, n], ascending and then -1. Only those blocks, counted from ``starts``, are scored.
        block_size: The columns in a block: 16, 32, 64 or 128.
        backend: See ``resolve_backend``.

    Returns:
        int32 [T, k]: the selected columns or slots, in the order of their columns, then -1.
    """
    backend = _check_indexer(q, keys, key_scale, weights, starts, ends, page_table, backend)
    k = check_count("k", k, 0, MAX_COLUMNS)
    block_size = check_block_size(block_size)
    if blocks is not None:
        check_tensor("blocks", blocks, [q.shape[0], "n"], [torch.int32], q.device)
        check_count("the number of candidates", blocks.shape[1] * block_size, 0, MAX_COLUMNS)
    q, keys, key_scale, weights = q.detach(), keys.detach(), key_scale.detach(), weights.detach()
    if backend == "reference":
        return reference.select_tokens(
            q,
            keys,
            key_scale,
            weights,
            k,
            starts=starts,
            ends=ends,
            page_table=page_table,
            slots=slots,
            blocks=blocks,
            block_size=block_size,
        )
    return kernel_for(backend, _select_tokens)(
        q,
        keys,
        key_scale,
        weights,
        k,
        starts,
        ends,
        page_table,
        slots,
        blocks,
        block_size,
        backend == "hopper",
    )


def _check_indexer(
    q: Tensor,
    keys: Tensor,
    key_scale: Tensor,
    weights: Tensor,
    starts: Tensor | None,
    ends: Tensor | None,
    page_table: Tensor | None,
    backend: str,
) -> str:
    """Check what both scoring ops take, and return the backend to run."""
    check_tensor("q", q, ["tokens", "heads", "width"], FP8_FORMATS)
    tokens, heads, width = q.shape
    leading = check_cache("keys", keys, [width], [q.dtype], page_table, q)
    count_columns(leading, page_table)
    check_tensor("key_scale", key_scale, leading, [torch.float32], q.device)
    check_tensor("weights", weights, [tokens, heads], [torch.float32], q.device)
    check_windows(starts, ends, q)
    check_count("the number of index heads", heads, 1, MAX_INDEX_HEADS)
    backend = resolve_backend(q.device, backend)
    if backend != "reference":
        check_served("index heads of width", width, _KERNEL_WIDTHS)
        check_fp8_served("keys", keys.dtype, backend)
        check_cache_rows("keys", keys)
    return backend


@kernel_op("tilelang_kernels.indexer.launch")
def _index_scores(
    q: Tensor,
    keys: Tensor,
    key_scale: Tensor,
    weights: Tensor,
    starts: Tensor | None,
    ends: Tensor | None,
    page_table: Tensor | None,
    hopper: bool,
) -> Tensor:
    return weights.new_empty(q.shape[0], count_columns(key_scale.shape, page_table))


@kernel_op("tilelang_kernels.topk.launch")
def _topk(scores: Tensor, k: int, starts: Tensor | None, ends: Tensor | None, hopper: bool) -> Tensor:
    return scores.new_empty(scores.shape[0], k, dtype=torch.int32)


@kernel_op("tilelang_kernels.topk.select_tokens")
def _select_tokens(
    q: Tensor,
    keys: Tensor,
    key_scale: Tensor,
    weights: Tensor,
    k: int,
    starts: Tensor | None,
    ends: Tensor | None,
    page_table: Tensor | None,
    slots: bool,
    blocks: Tensor | None,
    block_size: int,
    hopper: bool,
) -> Tensor:
    return q.new_empty(q.shape[0], k, dtype=torch.int32)

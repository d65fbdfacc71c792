"""The top-k of ``sgl_kernel``. Ours is exact, ascends, and serves any ``topk``."""

import torch
from torch import Tensor

from sparse_attn.compat._ragged import requests_of
from sparse_attn.config import check_count
from sparse_attn.ops.checks import MAX_ROWS, check_tensor
from sparse_attn.ops.compat import mapped_topk


def fast_topk_v2(score: Tensor, lengths: Tensor, topk: int, row_starts: Tensor | None = None) -> Tensor:
    """Return the positions of each row's highest scores.

    Args:
        score: float32 [rows, columns].
        lengths: How many scores of each row take part, int32 [rows].
        topk: How many to select.
        row_starts: The first column that takes part, int32 [rows]; by default 0.

    Returns:
        int32 [rows, topk]: positions counted from the row's start, ascending, then -1.
    """
    ends = _ends(score, lengths, row_starts)
    return mapped_topk(score, topk, row_starts, ends, None if row_starts is None else -row_starts, None)


def fast_topk_transform_fused(
    score: Tensor,
    lengths: Tensor,
    page_table_size_1: Tensor,
    cu_seqlens_q: Tensor,
    topk: int,
    row_starts: Tensor | None = None,
) -> Tensor:
    """Return the cache slots of each row's highest scores.

    Args:
        score: float32 [rows, columns].
        lengths: How many scores of each row take part, int32 [rows].
        page_table_size_1: The slot of each position of each request, int32 [requests, max_len].
        cu_seqlens_q: Where each request's rows start, int32 [requests + 1].
        topk: How many to select.
        row_starts: The first column that takes part, int32 [rows]; by default 0.

    Returns:
        int32 [rows, topk]: the positions from ``fast_topk_v2``, looked up in their request's row of the
        table.
    """
    ends, table = _ends(score, lengths, row_starts), page_table_size_1
    check_tensor("page_table_size_1", table, ["requests", "max_len"], [torch.int32], score.device)
    check_tensor("cu_seqlens_q", cu_seqlens_q, [table.shape[0] + 1], [torch.int32], score.device)
    if row_starts is None and table.shape[0] in (
        1,
        score.shape[0],
    ):  # decode, as SGLang tells it, or one request
        return mapped_topk(score[:, : table.shape[1]], topk, None, ends, None, table)
    check_count("the size of page_table_size_1", table.numel(), 0, MAX_ROWS)
    offsets = requests_of(score.shape[0], cu_seqlens_q) * table.shape[1]
    return mapped_topk(
        score,
        topk,
        row_starts,
        ends,
        offsets if row_starts is None else offsets - row_starts,
        table.reshape(1, -1),
    )


def fast_topk_transform_ragged_fused(
    score: Tensor, lengths: Tensor, topk_indices_offset: Tensor, topk: int, row_starts: Tensor | None = None
) -> Tensor:
    """Return the rows of a ragged KV tensor that hold each query's highest scores.

    Args:
        score: float32 [rows, columns].
        lengths: How many scores of each row take part, int32 [rows].
        topk_indices_offset: Where each row's request starts in the KV tensor, int32 [rows].
        topk: How many to select.
        row_starts: The first column that takes part, int32 [rows]; by default 0.

    Returns:
        int32 [rows, topk]: the positions from ``fast_topk_v2`` plus their row's offset, then -1.
    """
    positions = fast_topk_v2(score, lengths, topk, row_starts)
    check_tensor("topk_indices_offset", topk_indices_offset, score.shape[:1], [torch.int32], score.device)
    return (positions + topk_indices_offset[:, None]).where(positions >= 0, -1)


def _ends(score: Tensor, lengths: Tensor, row_starts: Tensor | None) -> Tensor:
    check_tensor("score", score, ["rows", "columns"], [torch.float32])
    check_tensor("lengths", lengths, score.shape[:1], [torch.int32], score.device)
    if row_starts is None:
        return lengths
    check_tensor("row_starts", row_starts, score.shape[:1], [torch.int32], score.device)
    return row_starts + lengths

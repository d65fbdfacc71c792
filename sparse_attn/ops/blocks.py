"""Blocks of keys: scoring them by their codes, ranking them, and attending to the chosen ones.

Block ``b`` of query ``t`` is the ``block_size`` columns from ``starts[t] + b * block_size``. ``ends``
defaults to causal, with a sequence's queries as its last columns. Caches are [N, G, width], or
[pages, page_size, G, width] with a ``page_table`` as in ``select_tokens``. Head ``h`` of H reads
group ``h // (H / G)``.
"""

from typing import Any

import torch
from torch import Tensor

from sparse_attn import reference
from sparse_attn.config import check_count
from sparse_attn.layout import FP8, SECTOR
from sparse_attn.ops.checks import (
    FLOATS,
    FP8_FORMATS,
    MAX_COLUMNS,
    check_block_size,
    check_cache,
    check_cache_heads,
    check_fp8_served,
    check_logit_cap,
    check_scale,
    check_served,
    check_tensor,
    check_windows,
    count_columns,
)
from sparse_attn.ops.dispatch import USE_REFERENCE, kernel_for, kernel_op, resolve_backend
from sparse_attn.reference.blocks import causal_ends

MAX_HEADS = 1024
_CODE_WIDTHS = (16, 32, 64)
_SCORED_WIDTHS = (*_CODE_WIDTHS, 128)  # MiniMax scores its whole index keys as codes
HEAD_WIDTHS = range(16, 256 + 1, 16)


def mlp_codes(
    x: Tensor,
    linear: Tensor,
    up: Tensor,
    down: Tensor,
    *,
    weights: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Encode each head as a gate's FP8 code: ``x @ linear + silu(x @ up) @ down``, saturated and unscaled.

    Args:
        x: [T, H, D].
        linear: [H, D, C], in the dtype of ``x``, as the next two are.
        up: [H, D, M].
        down: [H, M, C].
        weights: float32 [T, H], to sum the heads with before the one rounding.
        backend: See ``resolve_backend``.

    Returns:
        FP8 [T, H, C], or with ``weights`` [T, 1, C].
    """
    check_tensor("x", x, ["tokens", "heads", "width"], FLOATS)
    check_tensor("linear", linear, [*x.shape[1:], "code_width"], [x.dtype], x.device)
    check_tensor("up", up, [*x.shape[1:], "hidden"], [x.dtype], x.device)
    check_tensor("down", down, [x.shape[1], up.shape[2], linear.shape[2]], [x.dtype], x.device)
    check_count("the width of x", x.shape[2])
    check_count("the hidden width", up.shape[2])
    if weights is not None:
        check_tensor("weights", weights, x.shape[:2], [torch.float32], x.device)
        check_count("the number of heads", x.shape[1])
        weights = weights.detach()
    backend = resolve_backend(x.device, backend)
    if backend == "reference":
        return reference.mlp_codes(x, linear, up, down, weights=weights)
    check_served("x of dtype", x.dtype, [torch.bfloat16, torch.float16])
    check_served("x of width, modulo 8,", x.shape[2] % 8, [0])
    check_served("codes of width", linear.shape[2], _CODE_WIDTHS)
    return kernel_for(backend, _mlp_codes)(x.detach(), linear.detach(), up.detach(), down.detach(), weights)


def block_scores(
    q: Tensor,
    codes: Tensor,
    block_size: int,
    *,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    page_table: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Score each block by the best product of a query's code with its keys' codes.

    Only the blocks before a query's own are scored, so no later key has a say.

    Args:
        q: FP8 [T, H, C].
        codes: FP8 [N, G, C], or in pages.
        block_size: The columns in a block: 16, 32, 64 or 128.
        starts: int32 [T], the column from which each query counts its blocks. The default is 0.
        ends: int32 [T], one past the last column that each query sees. The default is causal, with a
            sequence's queries as its last columns.
        page_table: int32 [B, P] or [P], for a cache in pages. Each run of T / B queries reads one row.
        backend: See ``resolve_backend``.

    Returns:
        float16 [T, H, blocks], with -inf from the query's own block on.
    """
    check_tensor("q", q, ["tokens", "heads", "width"], FP8_FORMATS)
    columns = _check_blocks("codes", codes, [q.dtype], q, starts, ends, page_table)
    block_size = check_block_size(block_size)
    backend = resolve_backend(q.device, backend)
    if backend == "reference":
        return reference.block_scores(q, codes, block_size, starts=starts, ends=ends, page_table=page_table)
    check_served("codes of width", q.shape[2], _SCORED_WIDTHS)
    check_fp8_served("codes", codes.dtype, backend)
    check_cache_heads("codes", codes)
    ends = causal_ends(q, columns, page_table) if ends is None else ends
    return kernel_for(backend, _block_scores)(
        q.detach(), codes.detach(), block_size, starts, ends, page_table, backend == "hopper"
    )


def rank_blocks(
    scores: Tensor,
    block_size: int,
    *,
    groups: int,
    ends: Tensor,
    starts: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Turn each head's block scores into its group's ranks, ready for ``topk``.

    Args:
        scores: float16 or float32 [T, H, blocks].
        block_size: The columns in a block: 16, 32, 64 or 128.
        groups: Into how many groups the heads divide.
        ends: int32 [T], one past the last column that each query sees.
        starts: int32 [T], the column from which each query counts its blocks. The default is 0.
        backend: See ``resolve_backend``.

    Returns:
        float32 [T, groups, blocks]. A block before the query's own gets the mean of the group's softmaxes.
        Forced blocks get 2 or more: highest the query's own span of 64 tokens, then the first, then the
        previous. Later blocks get -inf.
    """
    block_size, groups = check_block_scores(scores, block_size, groups, starts, ends)
    backend = resolve_backend(scores.device, backend)
    if backend == "reference":
        return reference.rank_blocks(scores.detach(), block_size, groups=groups, ends=ends, starts=starts)
    return kernel_for(backend, _rank_blocks)(scores.detach(), block_size, groups, starts, ends)


def best_blocks(
    scores: Tensor,
    count: int,
    block_size: int,
    *,
    ends: Tensor,
    starts: Tensor | None = None,
    groups: int | None = None,
    backend: str = "auto",
) -> Tensor:
    """Select each group's forced and then best blocks.

    That is ``topk(rank_blocks(...))`` in one launch.

    Args:
        scores: float16 or float32 [T, H, blocks].
        count: How many blocks to keep.
        block_size: The columns in a block: 16, 32, 64 or 128.
        ends: int32 [T], one past the last column that each query sees.
        starts: int32 [T], the column from which each query counts its blocks. The default is 0.
        groups: Into how many groups the heads divide. By default each head is one.
        backend: See ``resolve_backend``.

    Returns:
        int32 [T, groups, count]: the blocks in ascending order, then -1 if the query sees fewer.
    """
    block_size, groups = check_block_scores(scores, block_size, groups, starts, ends)
    check_count("the number of blocks", scores.shape[2], 1, MAX_COLUMNS)
    count = check_count("count", count, 0, MAX_COLUMNS)
    backend = resolve_backend(scores.device, backend)
    if backend == "reference":
        return reference.best_blocks(
            scores.detach(), count, block_size, ends=ends, starts=starts, groups=groups
        )
    return kernel_for(backend, _best_blocks)(scores.detach(), count, block_size, groups, starts, ends)


def block_sparse_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    blocks: Tensor | None,
    block_size: int,
    *,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    scale: float | None = None,
    logit_cap: float = 0.0,
    page_table: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    trailing_padding: bool = False,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Attend each query to the columns of its window that lie in the blocks that it lists.

    Args:
        q: [T, H, D].
        keys: [N, G, D] or [pages, page_size, G, D], in the dtype of ``q`` or in FP8.
        values: Like ``keys``.
        blocks: int32 [T, G, n] or [T, H, n], in any order. A block outside the window, such as -1, is
            skipped, and one listed twice counts once. ``None`` stands for every block: that is dense
            attention, and the fast way to a sliding window.
        block_size: The columns in a block: 16, 32, 64 or 128.
        starts: int32 [T], the first column that each query sees, where its block 0 begins. The default is 0.
        ends: int32 [T], one past the last column that each query sees. The default is causal, with a
            sequence's queries as its last columns.
        scale: The factor on the logits. The default is ``D ** -0.5``.
        logit_cap: If positive, each scaled logit ``x`` becomes ``logit_cap * tanh(x / logit_cap)``.
        page_table: int32 [B, P] or [P], for a cache in pages. Each run of T / B queries reads one row.
        key_scale: For FP8 keys: float32, one for each token and group, from ``act_quant``.
        value_scale: Likewise for FP8 values.
        trailing_padding: A promise that only -1 follows a -1, as in a gate's lists. The kernels then stop
            reading there, so a long list costs only what it holds.
        backend: See ``resolve_backend``.

    Returns:
        The output [T, H, D] and the natural-log LSE [T, H]: 0 and -inf for a query that sees nothing.
    """
    check_tensor("q", q, ["tokens", "heads", "width"], FLOATS)
    columns = _check_blocks("keys", keys, [q.dtype, *FP8_FORMATS], q, starts, ends, page_table)
    block_size = check_block_size(block_size)
    check_tensor("values", values, keys.shape, [keys.dtype], q.device)
    _check_scales(keys, key_scale=key_scale, value_scale=value_scale)
    if blocks is not None:
        _check_lists(blocks, q, keys.shape[-2])
    scale = q.shape[2] ** -0.5 if scale is None else scale
    check_scale(scale)
    check_logit_cap(logit_cap)
    backend = resolve_backend(q.device, backend)
    if backend == "reference":
        return reference.block_sparse_attention(
            q,
            keys,
            values,
            blocks,
            block_size,
            starts=starts,
            ends=ends,
            scale=scale,
            logit_cap=logit_cap,
            page_table=page_table,
            key_scale=key_scale,
            value_scale=value_scale,
        )
    check_served("q of dtype", q.dtype, [torch.bfloat16, torch.float16])
    check_served("heads of width", q.shape[2], HEAD_WIDTHS)
    check_fp8_served("keys", keys.dtype, backend)
    check_cache_heads("keys", keys)
    check_cache_heads("values", values)
    ends = causal_ends(q, columns, page_table) if ends is None else ends
    return kernel_for(backend, _block_sparse_attention)(
        q,
        keys,
        values,
        blocks,
        block_size,
        bool(trailing_padding),
        starts,
        ends,
        float(scale),
        float(logit_cap),
        page_table,
        backend == "hopper",
        key_scale,
        value_scale,
    )


def _check_lists(blocks: Tensor, q: Tensor, groups: int) -> None:
    check_tensor("blocks", blocks, [q.shape[0], "groups", "n"], [torch.int32], q.device)
    if blocks.shape[1] not in (groups, q.shape[1]):
        raise ValueError(
            f"blocks must have a list for each of the {groups} groups or {q.shape[1]} heads, "
            f"got {list(blocks.shape)}"
        )


def _check_scales(keys: Tensor, **scales: Tensor | None) -> None:
    """An FP8 cache needs all the ``scales``, and another none."""
    given = {name: scale for name, scale in scales.items() if scale is not None}
    if len(given) != len(scales) * (keys.dtype in FP8_FORMATS):
        raise ValueError(
            "key_scale and value_scale must both be given for FP8 keys, and neither for others, "
            f"got {keys.dtype} and {' and '.join(given) or 'neither'}; act_quant makes them"
        )
    for name, scale in given.items():
        check_tensor(name, scale, keys.shape[:-1], [torch.float32], keys.device)


def _check_blocks(
    name: str,
    cache: Tensor,
    dtypes: list[torch.dtype],
    q: Tensor,
    starts: Tensor | None,
    ends: Tensor | None,
    page_table: Tensor | None,
) -> int:
    """Check what the ops that read a cache take, and return its count of columns."""
    check_count("the width of q", q.shape[2])
    leading = check_cache(name, cache, ["groups", q.shape[2]], dtypes, page_table, q)
    check_groups(q.shape[1], cache.shape[-2])
    check_windows(starts, ends, q)
    return count_columns(leading, page_table)


def check_groups(heads: int, groups: int) -> None:
    check_count("the number of heads", heads, 1, MAX_HEADS)
    if not groups or heads % groups:
        raise ValueError(f"the {heads} heads must divide evenly into groups, got {groups} groups")


def check_block_scores(
    scores: Tensor, block_size: int, groups: int | None, starts: Tensor | None, ends: Tensor
) -> tuple[int, int]:
    """Check what the ops that rank blocks take. Return ``block_size``, and ``groups`` or else the heads."""
    check_tensor("scores", scores, ["tokens", "heads", "blocks"], [torch.float16, torch.float32])
    check_count("the number of blocks", scores.shape[2], 0, MAX_COLUMNS)
    groups = scores.shape[1] if groups is None else check_count("groups", groups)
    check_groups(scores.shape[1], groups)
    check_tensor("ends", ends, [scores.shape[0]], [torch.int32], scores.device)
    check_windows(starts, None, scores)
    return check_block_size(block_size), groups


def new_scores(q: Tensor, codes: Tensor, block_size: int, page_table: Tensor | None) -> Tensor:
    """Allocate the block scores of ``q`` with ``codes``."""
    blocks = -(-count_columns(codes.shape[:-2], page_table) // block_size)
    return _padded_rows(q, q.shape[1], blocks, torch.float16)


def _padded_rows(like: Tensor, heads: int, blocks: int, dtype: torch.dtype) -> Tensor:
    return like.new_empty(like.shape[0], heads, -(-blocks // SECTOR) * SECTOR, dtype=dtype)[..., :blocks]


@kernel_op("tilelang_kernels.gate.mlp_codes")
def _mlp_codes(x: Tensor, linear: Tensor, up: Tensor, down: Tensor, weights: Tensor | None) -> Tensor:
    return x.new_empty(x.shape[0], x.shape[1] if weights is None else 1, linear.shape[2], dtype=FP8)


@kernel_op("tilelang_kernels.gate.mlp_codes", mutates=("pages",))
def store_mlp_codes(
    x: Tensor, linear: Tensor, up: Tensor, down: Tensor, slots: Tensor, pages: Tensor
) -> None:
    """Put ``mlp_codes(...)`` at ``slots`` of ``pages``, in one launch. Internal: the caller checks."""


@kernel_op("tilelang_kernels.gate.launch")
def _block_scores(
    q: Tensor,
    codes: Tensor,
    block_size: int,
    starts: Tensor | None,
    ends: Tensor,
    page_table: Tensor | None,
    hopper: bool,
) -> Tensor:
    return new_scores(q, codes, block_size, page_table)


@kernel_op("tilelang_kernels.gate.launch")
def _rank_blocks(scores: Tensor, block_size: int, groups: int, starts: Tensor | None, ends: Tensor) -> Tensor:
    return _padded_rows(scores, groups, scores.shape[2], torch.float32)


@kernel_op("tilelang_kernels.gate.launch")
def _best_blocks(
    scores: Tensor, count: int, block_size: int, groups: int, starts: Tensor | None, ends: Tensor
) -> Tensor:
    return ends.new_empty(scores.shape[0], groups, count)


@kernel_op("tilelang_kernels.block_attention.launch")
def _block_sparse_attention_backward(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    blocks: Tensor | None,
    block_size: int,
    trailing_padding: bool,
    starts: Tensor | None,
    ends: Tensor,
    scale: float,
    logit_cap: float,
    page_table: Tensor | None,
    hopper: bool,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    d_lse: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), keys.new_zeros(keys.shape), values.new_zeros(values.shape)


def _block_sparse_attention_gradients(
    *arguments: Any, backend: str = "portable"
) -> tuple[Tensor, Tensor, Tensor]:
    *inputs, key_scale, _, out, lse, d_out, d_lse = arguments
    if key_scale is not None:
        raise NotImplementedError(f"the kernels have no backward pass over an FP8 cache; {USE_REFERENCE}")
    return kernel_for(backend, _block_sparse_attention_backward)(*inputs, out, lse, d_out, d_lse)


@kernel_op("tilelang_kernels.block_attention.launch", backward=_block_sparse_attention_gradients)
def _block_sparse_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    blocks: Tensor | None,
    block_size: int,
    trailing_padding: bool,
    starts: Tensor | None,
    ends: Tensor,
    scale: float,
    logit_cap: float,
    page_table: Tensor | None,
    hopper: bool,
    key_scale: Tensor | None,
    value_scale: Tensor | None,
) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)

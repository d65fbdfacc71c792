"""FlashMLA's current interface. LSEs are natural logs, and +inf for a query without keys."""

import torch
from torch import Tensor

from sparse_attn import ops
from sparse_attn.compat._latents import check_queries, one_head, one_list
from sparse_attn.compat._ragged import causal_ends, count_to
from sparse_attn.ops.checks import BYTES, check_tensor
from sparse_attn.ops.compat import marked_sparse_mla
from sparse_attn.reference.attention import mark_empty_rows

__all__ = ["FlashMLASchedMeta", "flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]


class FlashMLASchedMeta:
    """Stands for FlashMLA's plan of the splits. Ours follows from the shapes of each call, so it is empty."""


def get_mla_metadata(
    cache_seqlens: Tensor | None = None,
    num_q_tokens_per_head_k: int | None = None,
    num_heads_k: int | None = None,
    num_heads_q: int | None = None,
    is_fp8_kvcache: bool = False,
    topk: int | None = None,
) -> tuple[FlashMLASchedMeta, None] | tuple[Tensor, Tensor]:
    """Return an empty plan, valid for any call.

    Args:
        cache_seqlens: int32 [B], for FlashMLA's older form of the plan.
        num_q_tokens_per_head_k: Not used.
        num_heads_k: Must be 1, as in MLA.
        num_heads_q: Not used.
        is_fp8_kvcache: Not used.
        topk: Not used.

    Returns:
        ``tile_scheduler_metadata`` and ``num_splits`` for ``flash_mla_with_kvcache``: an object and None, or
        with ``cache_seqlens`` two tensors.
    """
    if cache_seqlens is None:
        return FlashMLASchedMeta(), None
    check_tensor("cache_seqlens", cache_seqlens, ["batch"], [torch.int32])
    if num_heads_k not in (None, 1):
        raise ValueError(f"num_heads_k must be 1, as in MLA, got {num_heads_k}; keep FlashMLA for this model")
    return cache_seqlens.new_zeros(1, 8), cache_seqlens.new_zeros(cache_seqlens.shape[0] + 1)


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Attend each query to the rows of ``kv`` that it selected.

    Args:
        q: [T, H, 576].
        kv: [N, 1, 576].
        indices: Rows of ``kv``, int32 [T, 1, k]. Any outside it is skipped.
        sm_scale: Multiplies the logits.
        d_v: How many of a row's first channels are its value.
        attn_sink: A logit for each head that takes weight and adds no value, float32 [H]. The LSE leaves it
            out.
        topk_length: How many of each query's indices count, int32 [T].

    Returns:
        The output [T, H, d_v], then the max logits and the LSE, both float32 [T, H].
    """
    check_queries("q", q, ["s_q"], "d_v", d_v)
    keys, lists = one_head("kv", kv, ["s_kv"], q), _shortened(one_list(indices, q)[:, None], topk_length)
    _check_sink(attn_sink, q)
    out, lse, peaks = marked_sparse_mla(q, keys, lists, sm_scale, d_v, with_max_logits=True)
    return _drained(out, lse, attn_sink), peaks, lse


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta | Tensor,
    num_splits: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    *,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Decode over the slots in ``indices``, or else over whole sequences.

    Args:
        q: [B, S, H, 576].
        k_cache: [pages, page_size, 1, 576], or packed rows of 656 bytes.
        block_table: Each sequence's pages, int32 [B, pages]. Not used with ``indices``.
        cache_seqlens: Each sequence's length, int32 [B]. Not used with ``indices``.
        head_dim_v: How many of a row's first channels are its value.
        tile_scheduler_metadata: The first result of ``get_mla_metadata``.
        num_splits: Its second result.
        softmax_scale: Multiplies the logits; by default one over the root of the width of ``q``.
        causal: Whether the S queries are the last tokens, each blind to those after it. Not with ``indices``.
        is_fp8_kvcache: Whether ``k_cache`` is packed.
        indices: Slots of ``k_cache``, int32 [B, S, k]. Any outside it is skipped.
        attn_sink: A logit for each head that takes weight and adds no value, float32 [H]. The LSE leaves it
            out.
        extra_k_cache: Not served; must be None.
        extra_indices_in_kvcache: Not served; must be None.
        topk_length: How many indices count for each query of a sequence, int32 [B].
        extra_topk_length: Not served; must be None.
        descale_q: Not served; must be None.
        descale_k: Not served; must be None.

    Returns:
        The output [B, S, H, head_dim_v] and the float32 LSE [B, H, S].
    """
    _refuse(
        extra_k_cache=extra_k_cache,
        extra_indices_in_kvcache=extra_indices_in_kvcache,
        extra_topk_length=extra_topk_length,
        descale_q=descale_q,
        descale_k=descale_k,
    )
    check_queries("q", q, ["batch", "s_q"], "head_dim_v", head_dim_v)
    pages = one_head("k_cache", k_cache, ["pages", "page_size"], q)
    _check_flags(pages, is_fp8_kvcache, tile_scheduler_metadata, num_splits)
    _check_sink(attn_sink, q)
    (batch, steps), queries = q.shape[:2], q.flatten(0, 1)
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    if indices is not None:
        if causal:
            raise ValueError("causal must be False with indices, got True; leave later keys out of indices")
        check_tensor("indices", indices, [batch, steps, "topk"], [torch.int32], q.device)
        lists = _shortened(indices, topk_length)
        out, lse, _ = marked_sparse_mla(queries, pages, lists, scale, head_dim_v, with_max_logits=False)
    else:
        if topk_length is not None:
            raise ValueError("topk_length needs indices, got None; in dense decode pass cache_seqlens")
        if block_table is None or cache_seqlens is None:
            raise ValueError("without indices, block_table and cache_seqlens must both be tensors, got None")
        check_tensor("block_table", block_table, [batch, "pages"], [torch.int32], q.device)
        check_tensor("cache_seqlens", cache_seqlens, [batch], [torch.int32], q.device)
        ends = (
            causal_ends(cache_seqlens, steps)
            if causal
            else cache_seqlens[:, None].expand(-1, steps).flatten()
        )
        out, lse = ops.dense_mla(
            queries, pages, scale, ends=ends, page_table=block_table, value_dim=head_dim_v
        )
        mark_empty_rows(lse)
    return _drained(out, lse, attn_sink).unflatten(0, (batch, steps)), lse.unflatten(0, (batch, steps)).mT


def _refuse(**options: Tensor | None) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(
                f"{name} must be None, got {type(value).__name__}: a second cache and FP8 queries are not "
                "served; keep FlashMLA for this call"
            )


def _check_flags(pages: Tensor, is_fp8_kvcache: bool, plan: object, num_splits: Tensor | None) -> None:
    if not isinstance(is_fp8_kvcache, bool):
        raise ValueError(
            f"is_fp8_kvcache must be a bool, got {type(is_fp8_kvcache).__name__}; "
            "sgl_kernel orders the arguments after causal differently, so pass them by keyword"
        )
    if is_fp8_kvcache != (pages.dtype in BYTES):
        raise ValueError(
            f"is_fp8_kvcache must be {not is_fp8_kvcache} for {pages.dtype} pages, got {is_fp8_kvcache}"
        )
    if not isinstance(plan, FlashMLASchedMeta if num_splits is None else Tensor):
        raise ValueError(
            "tile_scheduler_metadata and num_splits must be the pair that this module's get_mla_metadata "
            f"returns, got {type(plan).__name__} and {type(num_splits).__name__}"
        )


def _check_sink(attn_sink: Tensor | None, q: Tensor) -> None:
    if attn_sink is not None:
        check_tensor("attn_sink", attn_sink, [q.shape[-2]], [torch.float32], q.device)


def _shortened(indices: Tensor, topk_length: Tensor | None) -> Tensor:
    """Return ``indices`` [B, S, k] as [B * S, k], with -1 after the first ``topk_length[b]``."""
    if topk_length is not None:
        check_tensor("topk_length", topk_length, [indices.shape[0]], [torch.int32], indices.device)
        indices = indices.masked_fill(count_to(indices.shape[2], indices) >= topk_length[:, None, None], -1)
    return indices.flatten(0, 1)


def _drained(out: Tensor, lse: Tensor, attn_sink: Tensor | None) -> Tensor:
    """Take from ``out`` the share of the weight that goes to the sink."""
    if attn_sink is None:
        return out
    return out.mul_(torch.sigmoid(lse - attn_sink).masked_fill_(lse.isinf(), 0)[..., None])

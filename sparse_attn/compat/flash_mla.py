"""FlashMLA's current interface. LSEs are natural logs, and +inf for a query without keys."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sparse_attn import ops
from sparse_attn.compat._latents import check_queries, one_head, one_list
from sparse_attn.compat._ragged import causal_ends, count_to
from sparse_attn.ops.checks import BYTES, check_tensor
from sparse_attn.ops.compat import marked_sparse_mla
from sparse_attn.reference.attention import apply_sinks, mark_empty_rows

__all__ = ["FlashMLASchedMeta", "flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]


@dataclass
class FlashMLASchedMeta:
    """Stands for FlashMLA's plan of the splits. Ours follows from the shapes of each call, so none is kept.

    Args:
        have_initialized: Whether a call has used this object.
        config: The sizes of the first such call. Later calls may differ.
        tile_scheduler_metadata: Stays None.
        num_splits: Stays None.
    """

    @dataclass
    class Config:
        """The sizes and flags of a call, by FlashMLA's names.

        Args:
            b: Sequences.
            s_q: Queries of each.
            h_q: Query heads.
            page_block_size: Tokens in a page.
            h_k: KV heads.
            causal: As passed.
            is_fp8_kvcache: As passed.
            topk: Indices of a query, or None in dense decode.
            extra_page_block_size: Tokens in a page of the second cache, if any.
            extra_topk: Indices of a query into it.
        """

        b: int
        s_q: int
        h_q: int
        page_block_size: int
        h_k: int
        causal: bool
        is_fp8_kvcache: bool
        topk: int | None
        extra_page_block_size: int | None
        extra_topk: int | None

    have_initialized: bool = False
    config: Config | None = None
    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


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
        q: [T, H, D], where D is 576 or 512.
        kv: [N, 1, D].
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
    keys = one_head("kv", kv, ["s_kv"], q)
    lists = _shortened(one_list(indices, q)[:, None], topk_length, "topk_length")
    _check_sink(attn_sink, q)
    out, lse, peaks = marked_sparse_mla(q, keys, lists, sm_scale, d_v, with_max_logits=True, sinks=attn_sink)
    return out, peaks, lse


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
        q: [B, S, H, D], where D is 576 or 512.
        k_cache: [pages, page_size, 1, D], or in FP8 with 656 or 584 bytes a token.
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
        extra_k_cache: A second cache of that format, with any page size. One softmax covers both.
        extra_indices_in_kvcache: Its slots, int32 [B, S, k'].
        topk_length: How many indices count for each query of a sequence, int32 [B].
        extra_topk_length: The same for ``extra_indices_in_kvcache``.
        descale_q: Not served; must be None.
        descale_k: Not served; must be None.

    Returns:
        The output [B, S, H, head_dim_v] and the float32 LSE [B, H, S].
    """
    _refuse(descale_q=descale_q, descale_k=descale_k)
    check_queries("q", q, ["batch", "s_q"], "head_dim_v", head_dim_v)
    pages = one_head("k_cache", k_cache, ["pages", "page_size"], q)
    _check_flags(pages, is_fp8_kvcache, tile_scheduler_metadata, num_splits)
    _check_sink(attn_sink, q)
    (batch, steps), queries = q.shape[:2], q.flatten(0, 1)
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    extra = _extra_source(extra_k_cache, extra_indices_in_kvcache, extra_topk_length, q)
    if indices is not None:
        if causal:
            raise ValueError("causal must be False with indices, got True; leave later keys out of indices")
        check_tensor("indices", indices, [batch, steps, "topk"], [torch.int32], q.device)
        lists = _shortened(indices, topk_length, "topk_length")
        out, lse, _ = marked_sparse_mla(
            queries, pages, lists, scale, head_dim_v, with_max_logits=False, sinks=attn_sink, **extra
        )
    else:
        if topk_length is not None or extra:
            name = "extra_k_cache" if extra else "topk_length"
            raise ValueError(f"{name} needs indices, got None; in dense decode pass only cache_seqlens")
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
        apply_sinks(out, mark_empty_rows(lse), attn_sink)
    if (
        isinstance(tile_scheduler_metadata, FlashMLASchedMeta)
        and not tile_scheduler_metadata.have_initialized
    ):
        tile_scheduler_metadata.have_initialized = True
        tile_scheduler_metadata.config = FlashMLASchedMeta.Config(
            b=batch,
            s_q=steps,
            h_q=q.shape[2],
            page_block_size=k_cache.shape[1],
            h_k=k_cache.shape[2],
            causal=causal,
            is_fp8_kvcache=is_fp8_kvcache,
            topk=None if indices is None else indices.shape[2],
            extra_page_block_size=extra["extra_kv"].shape[1] if extra else None,
            extra_topk=extra["extra_indices"].shape[1] if extra else None,
        )
    return out.unflatten(0, (batch, steps)), lse.unflatten(0, (batch, steps)).mT


def _refuse(**options: Tensor | None) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(
                f"{name} must be None, got {type(value).__name__}: FP8 queries are not served; "
                "keep FlashMLA for this call"
            )


def _extra_source(
    cache: Tensor | None, indices: Tensor | None, lengths: Tensor | None, q: Tensor
) -> dict[str, Tensor]:
    """Return a second cache and its indices, if any, as the op's keywords."""
    if cache is None and indices is None and lengths is None:
        return {}
    if cache is None or indices is None:
        raise ValueError("a second cache needs both extra_k_cache and extra_indices_in_kvcache, got None")
    check_tensor("extra_indices_in_kvcache", indices, [*q.shape[:2], "extra_topk"], [torch.int32], q.device)
    return {
        "extra_kv": one_head("extra_k_cache", cache, ["pages", "page_size"], q),
        "extra_indices": _shortened(indices, lengths, "extra_topk_length"),
    }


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


def _shortened(indices: Tensor, lengths: Tensor | None, name: str) -> Tensor:
    """Return ``indices`` [B, S, k] as [B * S, k], with -1 after the first ``lengths[b]``."""
    if lengths is not None:
        check_tensor(name, lengths, [indices.shape[0]], [torch.int32], indices.device)
        indices = indices.where(count_to(indices.shape[2], indices) < lengths[:, None, None], -1)
    return indices.flatten(0, 1)

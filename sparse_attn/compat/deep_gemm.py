"""DeepGEMM's index scores. Columns outside a window are always -inf, which serves either ``clean_logits``."""

import torch
from torch import Tensor

from sparse_attn import ops
from sparse_attn.compat._ragged import causal_ends, count_to
from sparse_attn.config import check_count
from sparse_attn.layout import FP8, fp8_format
from sparse_attn.ops.checks import BYTES, MAX_ROWS, check_tensor

__all__ = [
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_num_sms",
    "get_paged_mqa_logits_metadata",
]

SCALE_BYTES = 4
SCORES_AT_ONCE = 1 << 26  # before ``max_seqlen_k`` narrows them
H100_SMS = 132


def fp8_mqa_logits(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Tensor:
    """Return the index scores of queries against contiguous keys.

    Args:
        q: FP8 [T, H, D].
        kv: FP8 keys [N, D] and their float32 scales [N].
        weights: Of each head, float32 [T, H].
        cu_seq_len_k_start: The first key that each query sees, int32 [T].
        cu_seq_len_k_end: One past the last, int32 [T].
        clean_logits: Not used: columns outside a window are always -inf.
        max_seqlen_k: If not 0, the result has this many columns, counted from each row's start.

    Returns:
        float32 [T, N], or [T, max_seqlen_k].
    """
    if not isinstance(kv, tuple | list) or len(kv) != 2:
        raise ValueError(f"kv must be a pair (keys, scales), got {type(kv).__name__}")
    check_tensor("q", q, ["s_q", "heads", "width"], [FP8])
    check_tensor("the keys in kv", kv[0], ["s_kv", q.shape[2]], [FP8], q.device)
    check_tensor("weights", weights, q.shape[:2], [torch.float32], q.device)
    starts, ends = cu_seq_len_k_start, cu_seq_len_k_end
    check_tensor("cu_seq_len_k_start", starts, q.shape[:1], [torch.int32], q.device)
    check_tensor("cu_seq_len_k_end", ends, q.shape[:1], [torch.int32], q.device)
    max_seqlen_k = check_count("max_seqlen_k", max_seqlen_k, 0, MAX_ROWS)
    if not max_seqlen_k:
        return ops.index_scores(q, kv[0], kv[1], weights, starts=starts, ends=ends)
    narrow, keys = weights.new_full((q.shape[0], max_seqlen_k), -torch.inf), kv[0].shape[0]
    step = max(1, SCORES_AT_ONCE // max(1, keys, max_seqlen_k))
    for first in range(0, q.shape[0] if keys else 0, step):
        rows = slice(first, first + step)
        scores = ops.index_scores(q[rows], kv[0], kv[1], weights[rows], starts=starts[rows], ends=ends[rows])
        columns = starts[rows, None].clamp(0, keys).long() + count_to(max_seqlen_k, q)
        narrow[rows] = scores.gather(1, columns.clamp(max=keys - 1)).masked_fill_(columns >= keys, -torch.inf)
    return narrow


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """Return an empty plan, valid for any call. Our kernel shares out the keys itself.

    Args:
        context_lens: int32 [B] or [B, S]. Only its device is used.
        block_kv: The page size. Not used.
        num_sms: Sets the plan's shape.
        indices: Not served; must be None.

    Returns:
        int32 zeros [num_sms + 1, 2], the shape of DeepGEMM's plan.
    """
    _refuse_indices(indices)
    check_tensor("context_lens", context_lens, ["...", "n"], [torch.int32])
    check_count("block_kv", block_kv)
    num_sms = check_count("num_sms", num_sms, 1, MAX_ROWS)
    return context_lens.new_zeros(num_sms + 1, 2)


def fp8_paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Tensor | None = None,
) -> Tensor:
    """Return the index scores of each sequence's queries against its pages.

    Args:
        q: FP8 [B, S, H, D].
        kv_cache: Bytes [pages, page_size, 1, D + 4]. A page holds its FP8 keys, then their float32 scales.
        weights: Of each head, float32 [B * S, H].
        context_lens: The keys that each query sees, int32 [B, S]; or [B], with the S queries as the last
            tokens.
        block_table: Each sequence's pages, int32 [B, pages].
        schedule_meta: From ``get_paged_mqa_logits_metadata``.
        max_context_len: The result's width.
        clean_logits: Not used: columns outside a window are always -inf.
        indices: Not served; must be None.

    Returns:
        float32 [B * S, max_context_len].
    """
    _refuse_indices(indices)
    check_tensor("q", q, ["batch", "next_n", "heads", "width"], [FP8])
    batch, steps, _, width = q.shape
    check_tensor("kv_cache", kv_cache, ["pages", "page_size", 1, width + SCALE_BYTES], BYTES, q.device)
    each_query = getattr(context_lens, "ndim", 2) == 2
    check_tensor(
        "context_lens", context_lens, [batch, steps] if each_query else [batch], [torch.int32], q.device
    )
    check_tensor("block_table", block_table, [batch, "pages"], [torch.int32], q.device)
    check_tensor("schedule_meta", schedule_meta, ["num_sms + 1", 2], [torch.int32])
    max_context_len = check_count("max_context_len", max_context_len, 0, MAX_ROWS)
    keys, scales = _split_pages(kv_cache, width)
    ends = context_lens.flatten() if each_query else causal_ends(context_lens, steps)
    lacking = -(-max_context_len // keys.shape[1]) - block_table.shape[1]
    if lacking:  # the table's width is that of the scores; a negative pad cuts
        block_table = torch.nn.functional.pad(block_table, (0, lacking), value=-1)
    return ops.index_scores(q.flatten(0, 1), keys, scales, weights, ends=ends, page_table=block_table)[
        :, :max_context_len
    ]


def fp8_fp4_mqa_logits(
    q: tuple[Tensor, Tensor | None],
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """``fp8_mqa_logits`` by its current name.

    Args:
        q: FP8 [T, H, D], and None in the place of the scales that FP4 would have.
        kv: FP8 keys [N, D] and their float32 scales [N].
        weights: Of each head, float32 [T, H].
        cu_seq_len_k_start: The first key that each query sees, int32 [T].
        cu_seq_len_k_end: One past the last, int32 [T].
        clean_logits: Not used: columns outside a window are always -inf.
        max_seqlen_k: If not 0, the result has this many columns, counted from each row's start.
        logits_dtype: float32 or bfloat16. The sums are float32 either way.

    Returns:
        [T, N], or [T, max_seqlen_k].
    """
    _check_formats(q, logits_dtype)
    windows = cu_seq_len_k_start, cu_seq_len_k_end
    return fp8_mqa_logits(q[0], kv, weights, *windows, clean_logits, max_seqlen_k).to(logits_dtype)


def fp8_fp4_paged_mqa_logits(
    q: tuple[Tensor, Tensor | None],
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor,
    max_context_len: int,
    clean_logits: bool = False,
    logits_dtype: torch.dtype = torch.float32,
    indices: Tensor | None = None,
) -> Tensor:
    """``fp8_paged_mqa_logits`` by its current name.

    Args:
        q: FP8 [B, S, H, D], and None in the place of the scales that FP4 would have.
        kv_cache: Bytes [pages, page_size, 1, D + 4]. A page holds its FP8 keys, then their float32 scales.
        weights: Of each head, float32 [B * S, H].
        context_lens: The keys that each query sees, int32 [B, S].
        block_table: Each sequence's pages, int32 [B, pages].
        schedule_meta: From ``get_paged_mqa_logits_metadata``.
        max_context_len: The result's width.
        clean_logits: Not used: columns outside a window are always -inf.
        logits_dtype: float32 or bfloat16. The sums are float32 either way.
        indices: Not served; must be None.

    Returns:
        [B * S, max_context_len].
    """
    _check_formats(q, logits_dtype)
    pages = context_lens, block_table, schedule_meta, max_context_len
    return fp8_paged_mqa_logits(q[0], kv_cache, weights, *pages, clean_logits, indices).to(logits_dtype)


def get_num_sms() -> int:
    """Count the current GPU's SMs, for ``get_paged_mqa_logits_metadata``.

    Returns:
        Their number. Without a GPU, an H100's.
    """
    if not torch.cuda.is_available():
        return H100_SMS
    return torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count


def _check_formats(q: tuple[Tensor, Tensor | None], logits_dtype: torch.dtype) -> None:
    if not isinstance(q, tuple | list) or len(q) != 2:
        raise ValueError(f"q must be a pair (FP8 queries, None), got {type(q).__name__}")
    if q[1] is not None:
        raise ValueError("the scales in q must be None, as FP4 is not served; keep DeepGEMM for this call")
    if logits_dtype not in (torch.float32, torch.bfloat16):
        raise ValueError(f"logits_dtype must be torch.float32 or torch.bfloat16, got {logits_dtype}")


def _split_pages(kv_cache: Tensor, width: int) -> tuple[Tensor, Tensor]:
    if not kv_cache[:1].is_contiguous() or kv_cache.stride(0) % SCALE_BYTES or not kv_cache.shape[1]:
        raise ValueError(
            f"kv_cache must have contiguous, non-empty pages, a multiple of {SCALE_BYTES} bytes apart, "
            f"got shape {list(kv_cache.shape)} and strides {kv_cache.stride()}; pass kv_cache.contiguous()"
        )
    page_size = kv_cache.shape[1]
    keys, scales = kv_cache.flatten(1).split([page_size * width, page_size * SCALE_BYTES], dim=1)
    return keys.view(fp8_format(kv_cache.dtype)).unflatten(1, (page_size, width)), scales.view(torch.float32)


def _refuse_indices(indices: Tensor | None) -> None:
    if indices is not None:
        raise ValueError(
            f"indices must be None, got {type(indices).__name__}; give each query its own row of block_table"
        )

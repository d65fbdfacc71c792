"""Two ops with their results in another library's form, which the kernels write without a second pass.

They are internal: ``sparse_attn.compat`` calls them.
"""

import torch
from torch import Tensor

from sparse_attn import reference
from sparse_attn.config import check_count
from sparse_attn.ops.attention import check_extra, check_indices, check_mla
from sparse_attn.ops.checks import MAX_COLUMNS
from sparse_attn.ops.dispatch import kernel_for, kernel_op, resolve_backend
from sparse_attn.reference.attention import apply_sinks, mark_empty_rows, max_logits


def marked_sparse_mla(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    value_dim: int,
    *,
    with_max_logits: bool,
    sinks: Tensor | None = None,
    extra_kv: Tensor | None = None,
    extra_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """``sparse_mla`` with FlashMLA's LSE, which leaves the sinks out and is +inf for a query without keys.

    The third result is the highest logits [T, H] in ``kv``, the only source then. It is empty unless
    ``with_max_logits``, which keeps a query's keys from being split over thread blocks.
    """
    backend = check_mla(q, kv, scale, value_dim, 0.0, "auto")
    check_indices(indices, q)
    check_extra(extra_kv, extra_indices, q, kv, backend)
    if backend != "reference":
        options = float(scale), int(value_dim), with_max_logits, backend == "hopper"
        return kernel_for(backend, _marked_sparse_mla)(
            q, kv, indices, sinks, extra_kv, extra_indices, *options
        )
    out, lse = reference.sparse_mla(
        q, kv, indices, scale, value_dim=value_dim, extra_kv=extra_kv, extra_indices=extra_indices
    )
    peaks = max_logits(q, kv, indices, scale) if with_max_logits else lse[:0]
    return apply_sinks(out, lse, sinks), mark_empty_rows(lse), peaks


def mapped_topk(
    scores: Tensor, k: int, starts: Tensor | None, ends: Tensor, offsets: Tensor | None, table: Tensor | None
) -> Tensor:
    """``topk``, with int32 ``offsets[t]`` added to each index, which is then looked up in ``table``.

    ``table`` has one row, or one for each row of ``scores`` and no fewer columns. Callers check the tensors.
    """
    check_count("the number of columns", scores.shape[1], 0, MAX_COLUMNS)
    k = check_count("topk", k, 0, MAX_COLUMNS)
    backend = resolve_backend(scores.device)
    if backend != "reference":
        return kernel_for(backend, _mapped_topk)(
            scores.detach(), k, starts, ends, offsets, table, backend == "hopper"
        )
    selected = reference.topk(scores.detach(), k, starts=starts, ends=ends)
    places = selected if offsets is None else selected + offsets[:, None]
    found = (selected >= 0) & (places >= 0) & (places < (scores if table is None else table).shape[1])
    if table is not None and table.numel():
        places = table.expand(len(selected), -1).gather(1, places.where(found, 0).long()).clamp(min=-1)
    return places.where(found, -1)


@kernel_op("tilelang_kernels.sparse_mla.launch")
def _marked_sparse_mla(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sinks: Tensor | None,
    extra_kv: Tensor | None,
    extra_indices: Tensor | None,
    scale: float,
    value_dim: int,
    with_max_logits: bool,
    hopper: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    lse = q.new_empty(q.shape[:2], dtype=torch.float32)
    return (
        q.new_empty(*q.shape[:2], value_dim),
        lse,
        lse.new_empty(q.shape[0] if with_max_logits else 0, q.shape[1]),
    )


@kernel_op("tilelang_kernels.topk.launch")
def _mapped_topk(
    scores: Tensor,
    k: int,
    starts: Tensor | None,
    ends: Tensor | None,
    offsets: Tensor | None,
    table: Tensor | None,
    hopper: bool,
) -> Tensor:
    return scores.new_empty(scores.shape[0], k, dtype=torch.int32)

"""The loss that teaches an indexer to select what attention looks at."""

from typing import Any

import torch
from torch import Tensor

from sparse_attn import reference
from sparse_attn.config import check_count
from sparse_attn.ops.attention import WIDTHS
from sparse_attn.ops.checks import (
    FLOATS,
    check_cache,
    check_scale,
    check_served,
    check_tensor,
    check_windows,
    count_columns,
)
from sparse_attn.ops.dispatch import kernel_for, kernel_op, resolve_backend

_INDEX_WIDTHS = (32, 64, 128)


def indexer_loss(
    index_q: Tensor,
    index_keys: Tensor,
    weights: Tensor,
    q: Tensor,
    kv: Tensor,
    scale: float,
    *,
    indices: Tensor | None = None,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    page_table: Tensor | None = None,
    lse: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Return the sum over queries of ``KL(attention averaged over heads, softmax(index scores))``.

    The scores are ``sum_h weights[t, h] * relu(index_q[t, h] . index_keys[s])``. Both sides are over a
    query's ``indices``, or without them over its whole window. Memory grows linearly with T and N either way.

    Args:
        index_q: Unquantised [T, I, D].
        index_keys: Unquantised [N, D], or in pages like ``kv``.
        weights: [T, I].
        q: [T, H, W], the absorbed queries and their RoPE part, of a width that ``sparse_mla`` serves.
        kv: [N, W], or in pages.
        scale: The factor on the attention's logits.
        indices: int32 [T, k], rows of ``kv``, in the place of a window and a table.
        starts: int32 [T], the first column that each query sees. The default is 0.
        ends: int32 [T], one past the last column that each query sees. The default is all columns.
        page_table: int32 [B, P] or [P], for a cache in pages. Each run of T / B queries reads one row.
        lse: [T, H] from the attention over the same keys without sinks, which saves a pass.
        backend: See ``resolve_backend``.

    Returns:
        A scalar, to which a query without keys adds 0. Only ``index_q``, ``index_keys`` and ``weights`` get a
        gradient.
    """
    check_tensor("q", q, ["tokens", "heads", "width"], FLOATS)
    check_count("the number of heads", q.shape[1])
    leading = check_cache("kv", kv, [q.shape[2]], [q.dtype], page_table, q)
    check_tensor("index_q", index_q, [len(q), "heads", "width"], FLOATS, q.device)
    check_count("the number of index heads", index_q.shape[1])
    check_tensor("index_keys", index_keys, [*leading, index_q.shape[2]], [index_q.dtype], q.device)
    check_tensor("weights", weights, index_q.shape[:2], FLOATS, q.device)
    check_scale(scale)
    if indices is None:
        check_windows(starts, ends, q)
        count_columns(leading, page_table)
    elif any(given is not None for given in (starts, ends, page_table)):
        raise ValueError("indices are slots and say all that a query sees; pass them or a window, got both")
    else:
        check_tensor("indices", indices, [len(q), "k"], [torch.int32], q.device)
    if lse is not None:
        check_tensor("lse", lse, q.shape[:2], [torch.float32, torch.float64], q.device)
    backend = resolve_backend(q.device, backend)
    seen = {"indices": indices, "starts": starts, "ends": ends, "page_table": page_table}
    if backend == "reference":
        return reference.indexer_loss(index_q, index_keys, weights, q, kv, scale, **seen)
    check_served("q and index_q of dtypes", (q.dtype, index_q.dtype), [(torch.bfloat16, torch.bfloat16)])
    check_served("keys of width", q.shape[2], [width for width, _ in WIDTHS])
    check_served("index heads of width", index_q.shape[2], _INDEX_WIDTHS)
    learners = index_q, index_keys, weights.float()
    learning = torch.is_grad_enabled() and any(part.requires_grad for part in learners)
    teacher = q.detach(), kv.detach(), float(scale), *seen.values(), None if lse is None else lse.detach()
    with torch.no_grad():
        loss, *gradients = kernel_for(backend, _indexer_loss)(
            *learners, *teacher, backend == "hopper", learning
        )
    return _WithGradients.apply(loss, *learners, *gradients) if learning else loss


class _WithGradients(torch.autograd.Function):
    """Ties a loss to the three tensors whose gradients came with it. Nothing else is kept."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *learners_and_gradients: Tensor) -> Tensor:
        ctx.save_for_backward(*learners_and_gradients[3:])
        return loss.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(gradient * d_loss for gradient in ctx.saved_tensors), None, None, None


@kernel_op("tilelang_kernels.indexer.loss")
def _indexer_loss(
    index_q: Tensor,
    index_keys: Tensor,
    weights: Tensor,
    q: Tensor,
    kv: Tensor,
    scale: float,
    indices: Tensor | None,
    starts: Tensor | None,
    ends: Tensor | None,
    page_table: Tensor | None,
    lse: Tensor | None,
    hopper: bool,
    with_gradients: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    d_q, d_keys, d_weights = (
        t.new_zeros(t.shape if with_gradients else 0) for t in (index_q, index_keys, weights)
    )
    return weights.new_zeros(()), d_q, d_keys, d_weights

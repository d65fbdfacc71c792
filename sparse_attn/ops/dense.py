"""Dense MLA over windows of a cache: decode, and extending a cached prefix."""

import torch
from torch import Tensor

from sparse_attn import reference
from sparse_attn.config import check_count
from sparse_attn.layout import KEY_DIM
from sparse_attn.ops.attention import check_mla, check_splits
from sparse_attn.ops.checks import (
    MAX_ROWS,
    check_cache,
    check_cache_rows,
    check_served,
    check_tensor,
    check_windows,
)
from sparse_attn.ops.dispatch import kernel_for, kernel_op
from sparse_attn.reference.v4_pages import is_v4


def dense_mla(
    q: Tensor,
    kv: Tensor,
    scale: float,
    *,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    page_table: Tensor | None = None,
    rope: tuple[Tensor, Tensor] | None = None,
    interleaved: bool = False,
    value_dim: int = 512,
    logit_cap: float = 0.0,
    splits: int | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Attend each query to all the latents in its window.

    Args:
        q: [T, H, D], the absorbed queries and their RoPE part, of the widths that ``sparse_mla`` serves.
        kv: [N, D], or [N, 656] from ``pack_kv``, or either in pages.
        scale: The factor on the logits.
        starts: int32 [T], the first column that each query sees. The default is 0.
        ends: int32 [T], one past the last column that each query sees. The default is all columns.
        page_table: int32 [B, P] or [P], for a cache in pages. Each run of T / B queries reads one row. A page
            that does not exist is skipped. A list of slots is the table of ``kv[:, None]``, whose pages hold
            one token.
        rope: float32 cosines and sines, each [T, 32], for the last 64 channels. Each query is rotated, and so
            is the last key of its window. That is done in ``kv``, where later steps find the key rotated. No
            two windows may end on the same key.
        interleaved: Whether the pairs of ``rope`` are (2i, 2i + 1), and not (i, i + 32).
        value_dim: How many leading channels of a key are its value.
        logit_cap: If positive, each scaled logit ``x`` becomes ``logit_cap * tanh(x / logit_cap)``.
        splits: Over how many thread blocks to spread each query's keys. The default suits the batch.
        backend: See ``resolve_backend``.

    Returns:
        The output [T, H, value_dim] and the natural-log LSE [T, H]: 0 and -inf for a query without keys.
    """
    backend = check_mla(q, kv, scale, value_dim, logit_cap, backend)
    if is_v4(kv):
        raise ValueError("kv must not be DeepSeek-V4's FP8 pages; list their rows for sparse_mla")
    splits = check_splits(splits)
    leading = check_cache("kv", kv, ["width"], [kv.dtype], page_table, q)
    if page_table is not None:
        check_count("the number of columns", page_table.shape[-1] * leading[1], 0, MAX_ROWS)
    check_windows(starts, ends, q)
    if rope is not None:
        _check_rope(rope, q, value_dim)
    if backend == "reference":
        return reference.dense_mla(
            q,
            kv,
            scale,
            starts=starts,
            ends=ends,
            page_table=page_table,
            rope=rope,
            interleaved=interleaved,
            value_dim=value_dim,
            logit_cap=logit_cap,
        )
    if rope is not None:
        if torch.is_grad_enabled() and (q.requires_grad or kv.requires_grad):
            raise ValueError("with rope, q and kv must need no gradient; call it under torch.no_grad()")
        check_served("rope for keys of width", q.shape[2], [KEY_DIM])
        check_cache_rows("kv", kv)
        q = kernel_for(backend, _rotate_newest)(q, kv, *rope, bool(interleaved), starts, ends, page_table)
    return kernel_for(backend, _dense_mla)(
        q,
        kv,
        float(scale),
        starts,
        ends,
        page_table,
        int(value_dim),
        float(logit_cap),
        splits,
        backend == "hopper",
    )


def _check_rope(rope: tuple[Tensor, Tensor], q: Tensor, value_dim: int) -> None:
    if not isinstance(rope, tuple | list) or len(rope) != 2:
        raise ValueError(f"rope must be a pair (cos, sin), got {type(rope).__name__}")
    pairs, odd = divmod(q.shape[2] - value_dim, 2)
    if odd or not pairs:
        raise ValueError(
            f"rope needs an even, positive number of channels after value_dim, got {q.shape[2] - value_dim}"
        )
    for name, table in zip(("the cosines of rope", "the sines of rope"), rope, strict=True):
        check_tensor(name, table, [q.shape[0], pairs], [torch.float32], q.device)


@kernel_op("tilelang_kernels.sparse_mla.rotate_newest", mutates=("kv",))
def _rotate_newest(
    q: Tensor,
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    starts: Tensor | None,
    ends: Tensor | None,
    page_table: Tensor | None,
) -> Tensor:
    return q.new_empty(q.shape)


@kernel_op("tilelang_kernels.sparse_mla.dense")
def _dense_mla(
    q: Tensor,
    kv: Tensor,
    scale: float,
    starts: Tensor | None,
    ends: Tensor | None,
    page_table: Tensor | None,
    value_dim: int,
    logit_cap: float,
    splits: int | None,
    hopper: bool,
) -> tuple[Tensor, Tensor]:
    return q.new_empty(*q.shape[:2], value_dim), q.new_empty(q.shape[:2], dtype=torch.float32)

"""The peers' MLA tensors as our ops take them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sparse_attn.config import check_count
from sparse_attn.ops.attention import VALUE_DIMS, WIDTHS
from sparse_attn.ops.checks import BYTES, FLOATS, check_tensor


def check_queries(name: str, q: Tensor, leading: Sequence[str], value_name: str, value_dim: int) -> None:
    """The ops' way out of what no kernel serves is ``backend=``, which an adapter does not take."""
    check_tensor(name, q, [*leading, "heads", "width"], FLOATS)
    check_count(value_name, value_dim, 1, q.shape[-1])
    if q.is_cuda and (q.dtype != torch.bfloat16 or (q.shape[-1], value_dim) not in WIDTHS):
        raise ValueError(
            f"on a GPU, {name} must be bfloat16 and 0, 32 or 64 wider than {value_name}, one of "
            f"{VALUE_DIMS}; got {q.dtype}, {q.shape[-1]} and {value_dim}; "
            "cast the inputs, or keep the original function"
        )


def one_head(name: str, cache: Tensor, leading: Sequence[str], q: Tensor) -> Tensor:
    """Return ``cache`` [*leading, 1, width] without its axis of KV heads."""
    check_tensor(name, cache, [*leading, "kv_heads", "width"], [q.dtype, *BYTES], q.device)
    if cache.shape[-2] != 1:
        raise ValueError(
            f"{name} must have one KV head, as MLA does, got {list(cache.shape)}; "
            "for GQA keep the original function, or see ops.block_sparse_attention"
        )
    return cache.squeeze(-2)


def one_list(indices: Tensor, q: Tensor) -> Tensor:
    """Return a prefill's ``indices`` [T, 1, k] without their axis of KV heads."""
    check_tensor("indices", indices, [q.shape[0], 1, "topk"], [torch.int32], q.device)
    return indices[:, 0]

"""What Native Sparse Attention needs beside ``block_sparse_attention``. See ``reference/nsa.py``.

These ops are internal: the layer checks the arguments. Caches are [pages, page_size, G, D], and page tables
[B, P]. Their kernels are in Triton, and serve every GPU backend.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from sparse_attn import ops
from sparse_attn.ops.dispatch import kernel_op
from sparse_attn.reference import nsa as reference


def choose_blocks(
    q: Tensor,
    keys: Tensor,
    lse: Tensor,
    count: int,
    block_size: int,
    *,
    size: int,
    stride: int,
    starts: Tensor,
    ends: Tensor,
    page_table: Tensor,
    backend: str = "auto",
) -> Tensor:
    """Select each group's forced blocks, and then those that its compressed branch attends to most.

    Args:
        q: [T, H, D].
        keys: The compressed keys.
        lse: [T, H], of the attention of ``q`` to them.
        count: How many blocks to keep.
        block_size: The tokens in a block.
        size: The tokens in a compressed row.
        stride: The tokens from one row to the next.
        starts: int32 [T], the first column of tokens that each query sees.
        ends: int32 [T], one past the last.
        page_table: Each run of T / B queries reads one row.
        backend: See ``resolve_backend``.

    Returns:
        int32 [T, G, count]: the blocks in ascending order, then -1 if the query sees fewer.
    """
    rank = reference.rank_by_compressed if _is_reference(q, backend) else _rank_by_compressed
    inputs = q.detach(), keys.detach(), lse.detach(), starts, ends, page_table
    ranks = rank(*inputs, q.shape[2] ** -0.5, size, stride, block_size)
    seen = ((ends - starts + (block_size - 1)) // block_size).repeat_interleave(ranks.shape[1])
    return ops.topk(ranks.flatten(0, 1), count, ends=seen, backend=backend).unflatten(0, ranks.shape[:2])


def selected_attention(
    q: Tensor, keys: Tensor, values: Tensor, blocks: Tensor | None, block_size: int, **options: Any
) -> Tensor:
    """Return the output of ``block_sparse_attention``, for lists from ``choose_blocks``.

    That op's backward pass visits every block that any of a tile's queries lists, and here neighbours may
    share few. This one goes block by block instead. Its sums have no fixed order, so deterministic mode takes
    the other.
    """
    by_block = (
        blocks is not None
        and torch.is_grad_enabled()
        and keys.dtype == q.dtype
        and not _is_reference(q, options["backend"])
        and not torch.are_deterministic_algorithms_enabled()
    )
    if by_block:
        return _SelectedAttention.apply(q, keys, values, blocks, block_size, options)
    return ops.block_sparse_attention(q, keys, values, blocks, block_size, **options)[0]


def gated_sum(gates: Tensor, branches: Sequence[Tensor], backend: str = "auto") -> Tensor:
    """Return the sum of two or three ``branches`` [T, H, D], weighted by ``gates`` [T, H, branches]."""
    if _is_reference(gates, backend):
        return reference.gated_sum(gates, branches)
    if not torch.is_grad_enabled():
        return _gated_sum(gates, branches)
    return _GatedSum.apply(gates, *branches)


def _is_reference(like: Tensor, backend: str) -> bool:
    return ops.resolve_backend(like.device, backend) == "reference"


class _SelectedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, keys: Tensor, values: Tensor, blocks: Tensor, size: int, options: dict[str, Any]
    ) -> Tensor:
        out, lse = ops.block_sparse_attention(q, keys, values, blocks, size, **options)
        windows = options["starts"], options["ends"], options["page_table"]
        ctx.save_for_backward(q, keys, values, blocks, *windows, out, lse)
        ctx.constants = q.shape[2] ** -0.5, size
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return *_selected_attention_backward(*ctx.saved_tensors, d_out, *ctx.constants), None, None, None


class _GatedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gates: Tensor, *branches: Tensor) -> Tensor:
        ctx.save_for_backward(gates, *branches)
        return _gated_sum(gates, branches)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, ...]:
        gates, *branches = ctx.saved_tensors
        d_gates, d_branches = _gated_sum_backward(gates, branches, d_out)
        return d_gates, *d_branches


@kernel_op("triton_kernels.nsa_ranks")
def _rank_by_compressed(
    q: Tensor,
    keys: Tensor,
    lse: Tensor,
    starts: Tensor,
    ends: Tensor,
    page_table: Tensor,
    scale: float,
    size: int,
    stride: int,
    block_size: int,
) -> Tensor:
    blocks = reference.count_blocks(keys, page_table, stride, block_size)
    return q.new_empty(q.shape[0], keys.shape[2], blocks, dtype=torch.float32)


@kernel_op("triton_kernels.nsa_backward")
def _selected_attention_backward(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    blocks: Tensor,
    starts: Tensor,
    ends: Tensor,
    page_table: Tensor,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    scale: float,
    block_size: int,
) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), keys.new_empty(keys.shape), values.new_empty(values.shape)


@kernel_op("triton_kernels.nsa_gates")
def _gated_sum(gates: Tensor, branches: Sequence[Tensor]) -> Tensor:
    return branches[0].new_empty(branches[0].shape)


@kernel_op("triton_kernels.nsa_gates")
def _gated_sum_backward(gates: Tensor, branches: Sequence[Tensor], d_out: Tensor) -> tuple[Tensor, Tensor]:
    return gates.new_empty(gates.shape), d_out.new_empty(len(branches), *d_out.shape)

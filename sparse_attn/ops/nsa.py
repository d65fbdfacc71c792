"""What Native Sparse Attention needs beside ``block_sparse_attention``. See ``reference/nsa.py``.

These ops are internal: the layer checks the arguments. Caches are [pages, page_size, G, D], and page tables
[B, P]. Their kernels are in Triton and serve every GPU backend, but for one backward pass on Hopper.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from sparse_attn import ops
from sparse_attn.ops.blocks import _block_sparse_attention_backward
from sparse_attn.ops.dispatch import kernel_for, kernel_op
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


class Branch(NamedTuple):
    """What a branch reads: arguments of ``block_sparse_attention``."""

    keys: Tensor
    values: Tensor
    key_scale: Tensor | None
    value_scale: Tensor | None
    starts: Tensor
    ends: Tensor
    blocks: Tensor | None = None


class GatedAttention:
    """The attention of ``q`` [T, H, D] in each of several branches, and their sum.

    On a GPU the branches have no graph of their own, and their sum has one backward pass for all. That
    adds in no fixed order, so deterministic mode differentiates each step instead.
    """

    def __init__(self, q: Tensor, page_table: Tensor, block_size: int, backend: str) -> None:
        self.q, self.page_table, self.block_size = q, page_table, block_size
        self.backend = ops.resolve_backend(q.device, backend)
        repeatable = torch.is_grad_enabled() and torch.are_deterministic_algorithms_enabled()
        self.fused = self.backend != "reference" and not repeatable
        self.branches: list[Branch] = []
        self.results: list[tuple[Tensor, Tensor]] = []

    def attend(self, branch: Branch) -> Tensor:
        """Add a branch, and return its LSE [T, H]."""
        options: dict[str, Any] = branch._asdict()
        options |= {"block_size": self.block_size, "page_table": self.page_table}
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.fused):
            self.results.append(ops.block_sparse_attention(self.q, **options, backend=self.backend))
        self.branches.append(branch)
        return self.results[-1][1]

    def sum(self, gates: Tensor) -> Tensor:
        """Return the branches' sum, weighted by ``gates`` [T, H, branches], none of which is negative."""
        outs = [out for out, _ in self.results]
        if not self.fused:
            return reference.gated_sum(gates, outs)
        if not torch.is_grad_enabled():
            return _gated_sum(gates, outs)
        parts = (part for pair in zip(self.branches, self.results, strict=True) for part in chain(*pair))
        return _GatedSum.apply(self.q, gates, self.page_table, self.block_size, self.backend, *parts)


def _is_reference(like: Tensor, backend: str) -> bool:
    return ops.resolve_backend(like.device, backend) == "reference"


class _GatedSum(torch.autograd.Function):
    """``parts`` are each branch's fields, its output and its LSE.

    A gate scales its branch's softmax, as lowering the LSE by its log does. So all share one ``d_out``.
    The gate's own gradient, ``out . d_out``, is also what the softmax's backward pass subtracts.
    """

    PARTS = len(Branch._fields) + 2

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, gates: Tensor, page_table: Tensor, block_size: int, backend: str, *parts: Any
    ) -> Tensor:
        ctx.save_for_backward(q, gates, page_table, *parts)
        ctx.block_size, ctx.backend = block_size, backend
        return _gated_sum(gates, parts[_GatedSum.PARTS - 2 :: _GatedSum.PARTS])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, gates, page_table, *parts = ctx.saved_tensors
        size, scale, d_out = _GatedSum.PARTS, q.shape[2] ** -0.5, d_out.contiguous()
        by_key = ctx.backend == "hopper" and (q.shape[2], ctx.block_size) == reference.BY_KEY_SIZES
        d_q = q.new_zeros(q.shape, dtype=torch.float32)
        d_gates = _gate_gradients(d_out, parts[size - 2 :: size])
        d_parts: list[Tensor | None] = [None] * len(parts)
        for number, first in enumerate(range(0, len(parts), size)):
            keys, values, _, _, starts, ends, blocks, out, lse = parts[first : first + size]
            inputs, lse = (q, keys, values, blocks), lse - gates[..., number].log()
            if by_key or blocks is not None:
                backward = _backward_by_key if by_key else _selected_attention_backward
                results = lse, d_gates[number], d_out
                cached = backward(*inputs, starts, ends, page_table, *results, scale, ctx.block_size, d_q)
            else:
                backward = kernel_for(ctx.backend, _block_sparse_attention_backward)
                options = ctx.block_size, False, starts, ends, scale, 0.0, page_table, ctx.backend == "hopper"
                own, *cached = backward(*inputs, *options, out, lse, d_out, torch.zeros_like(lse))
                d_q += own
            d_parts[first : first + 2] = cached
        return d_q, d_gates.permute(1, 2, 0), None, None, None, *d_parts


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


@kernel_op("triton_kernels.nsa_backward", mutates=("d_q",))
def _selected_attention_backward(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    blocks: Tensor,
    starts: Tensor,
    ends: Tensor,
    page_table: Tensor,
    lse: Tensor,
    delta: Tensor,
    d_out: Tensor,
    scale: float,
    block_size: int,
    d_q: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return the gradients of the keys and values, and add that of ``q`` to ``d_q``."""
    return lse.new_zeros(keys.shape), lse.new_zeros(values.shape)


@kernel_op("tilelang_kernels.nsa.launch", mutates=("d_q",))
def _backward_by_key(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    blocks: Tensor | None,
    starts: Tensor,
    ends: Tensor,
    page_table: Tensor,
    lse: Tensor,
    delta: Tensor,
    d_out: Tensor,
    scale: float,
    block_size: int,
    d_q: Tensor,
) -> tuple[Tensor, Tensor]:
    """The same on Hopper, for ``BY_KEY_SIZES``. Without ``blocks``, each query sees its whole window."""
    return lse.new_zeros(keys.shape), lse.new_zeros(values.shape)


@kernel_op("triton_kernels.nsa_gates")
def _gated_sum(gates: Tensor, branches: Sequence[Tensor]) -> Tensor:
    return branches[0].new_empty(branches[0].shape)


@kernel_op("triton_kernels.nsa_gates")
def _gate_gradients(d_out: Tensor, branches: Sequence[Tensor]) -> Tensor:
    return d_out.new_empty(len(branches), *d_out.shape[:2], dtype=torch.float32)

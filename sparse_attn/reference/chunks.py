"""Splitting rows so that a step's intermediates stay small, in the backward pass too."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

CHUNK_ELEMENTS = 1 << 21

Compute = Callable[..., Sequence[Tensor]]


def row_chunks(first: int, last: int, elements_per_row: int) -> Iterator[slice]:
    """Cover rows ``[first, last)`` with slices of about ``CHUNK_ELEMENTS`` elements, one row at least."""
    step = max(1, CHUNK_ELEMENTS // max(1, elements_per_row))
    return (slice(row, min(row + step, last)) for row in range(first, last, step))


def fill_rows(
    results: Sequence[Tensor], chunks: Iterable[slice], compute: Compute, *inputs: Tensor
) -> tuple[Tensor, ...]:
    """Return ``results`` with each chunk's rows set to ``compute(rows, *inputs)``, differentiably.

    The backward pass computes each chunk again, so it keeps only ``inputs``. It keeps copies, because
    caches and page tables are written in place before it runs. Copies that take gradients are float32 or
    wider, so that the chunks' gradients are summed before they are rounded.
    """
    if not torch.is_grad_enabled() or not any(tensor.requires_grad for tensor in inputs):
        return _fill(results, chunks, compute, inputs)
    copies = [
        tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
        if tensor.requires_grad
        else tensor.clone()
        for tensor in inputs
    ]
    return _Recomputed.apply(results, list(chunks), compute, *copies)


def _fill(
    results: Sequence[Tensor], chunks: Iterable[slice], compute: Compute, inputs: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    for rows in chunks:
        for result, part in zip(results, compute(rows, *inputs), strict=True):
            result[rows] = part
    return tuple(results)


class _Recomputed(torch.autograd.Function):
    """One autograd node for all chunks. A checkpoint for each fragments a CPU's heap by gigabytes."""

    @staticmethod
    def forward(
        ctx: Any, results: Sequence[Tensor], chunks: list[slice], compute: Compute, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.chunks = chunks
        ctx.compute = compute
        ctx.save_for_backward(*inputs)
        return _fill(results, chunks, compute, [tensor.detach() for tensor in inputs])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        needed = ctx.needs_input_grad[-len(inputs) :]
        totals = {at: torch.zeros_like(tensor) for at, tensor in enumerate(inputs) if needed[at]}
        second_order = torch.is_grad_enabled()
        for rows in ctx.chunks:
            with torch.enable_grad():
                parts = ctx.compute(rows, *inputs)
            pairs = zip(parts, gradients, strict=True)
            traced, upstream = zip(
                *((part, of[rows]) for part, of in pairs if part.requires_grad), strict=True
            )
            found = torch.autograd.grad(
                traced, [inputs[at] for at in totals], upstream, create_graph=second_order
            )
            for total, gradient in zip(totals.values(), found, strict=True):
                total += gradient
        return None, None, None, *(totals.get(at) for at in range(len(inputs)))

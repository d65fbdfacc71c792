"""The small steps of a layer as kernels. These ops are internal: their callers check the arguments.

The reference of the two that store keys is the layers' own PyTorch code.
"""

from typing import Any

import torch
from torch import Tensor

from sparse_attn import ops, reference
from sparse_attn.layout import FP8
from sparse_attn.ops.dispatch import kernel_for, kernel_op
from sparse_attn.ops.modes import needs_gradient
from sparse_attn.reference import paging


@kernel_op("tilelang_kernels.cache.store_latents", mutates=("rotated_q", "buffer"))
def store_latents(
    projected: Tensor,
    gain: Tensor,
    eps: float,
    q: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    slots: Tensor,
    rotated_q: Tensor,
    buffer: Tensor,
) -> Tensor:
    """Return the keys, which go to ``slots`` of ``buffer`` too."""
    return projected.new_empty(projected.shape, dtype=torch.bfloat16)


@kernel_op("tilelang_kernels.cache.store_index_keys", mutates=("buffer", "buffer_scales"))
def store_index_keys(
    keys: Tensor,
    gain: Tensor,
    bias: Tensor,
    eps: float,
    q: Tensor,
    weights: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    keep_q: bool,
    slots: Tensor,
    buffer: Tensor,
    buffer_scales: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the rotated keys, with ``keep_q`` the rotated queries, the FP8 queries and their weights."""
    tokens, heads, width = q.shape
    rotated = keys.new_empty(tokens, 1, width), q.new_empty(tokens, heads if keep_q else 0, width)
    return *rotated, q.new_empty(q.shape, dtype=FP8), q.new_empty(tokens, heads, dtype=torch.float32)


@kernel_op("tilelang_kernels.cache.store_rows", mutates=("pages",))
def _store_rows(rows: Tensor, slots: Tensor, pages: Tensor) -> None:
    pass


def store_rows(rows: Tensor, slots: Tensor, pages: Tensor, backend: str = "auto") -> Tensor:
    """Put ``rows`` [T, ...] at ``slots`` of ``pages``, skipping -1. Return ``pages`` as a function of them.

    No query has read these slots, so what earlier ones saved for their backward pass is as good as before.
    The write therefore does not count as a change of ``pages``, and all calls share its memory.
    """
    if torch.compiler.is_compiling() and needs_gradient(rows, pages):  # a traced write would lose it
        return torch.compiler.disable(store_rows)(rows, slots, pages, backend)
    rows = rows.to(pages.dtype)
    backend = ops.resolve_backend(rows.device, backend)
    store = reference.store_rows if backend == "reference" else kernel_for(backend, _store_rows)
    if not torch.is_grad_enabled() or torch.compiler.is_compiling():
        store(rows.detach(), slots, pages)
        return pages
    store(rows.detach(), slots, pages.data)
    return _Stored.apply(pages, slots, rows) if pages.requires_grad or rows.requires_grad else pages


@kernel_op("tilelang_kernels.cache.store_rows", mutates=("key_pages", "value_pages"))
def _store_heads(keys: Tensor, values: Tensor, slots: Tensor, key_pages: Tensor, value_pages: Tensor) -> None:
    pass


def store_heads(
    keys: Tensor, values: Tensor, slots: Tensor, key_pages: Tensor, value_pages: Tensor, backend: str
) -> None:
    """``store_rows`` of ``keys`` and of ``values`` in one launch, for calls without gradients."""
    backend = ops.resolve_backend(keys.device, backend)
    if backend == "reference":
        reference.store_rows(keys, slots, key_pages)
        reference.store_rows(values, slots, value_pages)
    else:
        kernel_for(backend, _store_heads)(keys, values, slots, key_pages, value_pages)


class _Stored(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pages: Tensor, slots: Tensor, rows: Tensor) -> Tensor:
        ctx.slots = slots
        return pages.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor]:
        # Slot -1 is a row of zeros at the end. The others may have held truncated tokens, which must not get
        # their successors' gradient.
        rows = torch.cat([gradient.flatten(0, 1), torch.zeros_like(gradient[0, :1])])
        own = rows[ctx.slots]
        return rows.index_fill_(0, ctx.slots % len(rows), 0)[:-1].view_as(gradient), None, own


@kernel_op("tilelang_kernels.cache.step_metadata", mutates=("marks",))
def _advance(
    marks: Tensor, count: Tensor, page_size: int, real: Tensor | None, opens: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rows, overflow = marks.shape[1], count.new_empty(1, dtype=torch.float32)
    return marks.new_empty(3, rows), count.new_empty(rows), count.new_empty(1), overflow


def advance(
    marks: Tensor,
    count: Tensor,
    page_size: int,
    real: Tensor | None,
    opens: Tensor | None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """See ``reference.advance``. ``real`` and ``opens`` are bool [rows or 1, 1] here."""
    real, opens = (flags if flags is None else flags[:, 0].expand(marks.shape[1]) for flags in (real, opens))
    backend = ops.resolve_backend(marks.device, backend)
    run = reference.advance if backend == "reference" else kernel_for(backend, _advance)
    return run(marks, count, page_size, real, opens)


@kernel_op("tilelang_kernels.sparse_mla.block_slots")
def _block_slots(
    blocks: Tensor,
    block_size: int,
    starts: Tensor,
    ends: Tensor,
    page_table: Tensor,
    page_size: int,
    room: int,
) -> Tensor:
    return blocks.new_empty(blocks.shape[0], torch.sym_min(blocks.shape[1] * block_size, room))


def block_slots(
    blocks: Tensor,
    block_size: int,
    starts: Tensor,
    ends: Tensor,
    page_table: Tensor,
    page_size: int,
    room: int,
    backend: str = "auto",
) -> Tensor:
    """See ``reference.paging.block_slots``. Both sizes are powers of two."""
    backend = ops.resolve_backend(blocks.device, backend)
    run = paging.block_slots if backend == "reference" else kernel_for(backend, _block_slots)
    return run(blocks, block_size, starts, ends, page_table, page_size, room)

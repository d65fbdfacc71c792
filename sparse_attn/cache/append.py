"""A write to a pool that autograd follows, without a copy of the pool."""

from typing import Any

import torch
from torch import Tensor


def append(pool: Tensor, slots: Tensor, values: Tensor) -> Tensor:
    """Write ``values`` to ``slots`` that no query has read; return ``pool`` as a function of them.

    What earlier queries saved for their backward pass is as good as before, so the write does not count as a
    change of ``pool``. All chunks then share its memory.
    """
    pool.data.flatten(0, 1).index_copy_(0, slots, values.detach())
    return _Appended.apply(pool, slots, values) if pool.requires_grad or values.requires_grad else pool


class _Appended(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pool: Tensor, slots: Tensor, values: Tensor) -> Tensor:
        ctx.slots = slots
        return pool.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, Tensor]:
        rows = gradient.flatten(0, 1)
        # The slots may have held padding or truncated tokens, which must not get their successors' gradient.
        earlier = rows.index_fill(0, ctx.slots, 0).view_as(gradient) if ctx.needs_input_grad[0] else None
        return earlier, None, rows[ctx.slots]

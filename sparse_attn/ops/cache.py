"""The small steps of a layer as kernels. These ops are internal: their callers check the arguments.

The reference of the two that store keys is the layers' own PyTorch code.
"""

import torch
from torch import Tensor

from sparse_attn.layout import FP8
from sparse_attn.ops.dispatch import kernel_op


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


@kernel_op("tilelang_kernels.cache.step_metadata")
def advance(
    marks: Tensor, count: Tensor, table: Tensor, page_size: int, real: Tensor | None, opens: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """See ``reference.history.advance``."""
    batch, overflow = marks.shape[1], count.new_empty(1, dtype=torch.float32)
    return marks.new_empty(5, batch), count.new_empty(batch), count.new_empty(1), overflow

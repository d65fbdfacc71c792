"""Launching the backward pass of a branch. Queries go in chunks that fit the L2 cache."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from sparse_attn.reference.nsa import entries_by_block
from sparse_attn.tilelang_kernels.nsa.backward import (
    WINDOW_KEYS,
    selected_backward_kernel,
    window_backward_kernel,
)
from sparse_attn.tilelang_kernels.runtime.jit import Variant
from sparse_attn.tilelang_kernels.runtime.launch import aligned

SELECTED_ROWS = 32768  # (query, head) pairs in a chunk of the selected branch
BLOCK_ROWS = 1024  # and in a thread block's entries
WINDOW_ROWS = 8192  # in a chunk of the other branches
PARTS = 16  # thread blocks that share such a chunk's tiles of keys


def variants(dtype: torch.dtype) -> Iterator[Variant]:
    yield selected_backward_kernel(dtype)
    yield window_backward_kernel(dtype)


def backward_by_key(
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
    d_keys: Tensor,
    d_values: Tensor,
) -> None:
    heads, per_sequence = q.shape[1] // keys.shape[2], len(q) // len(page_table)
    rows = (aligned(part).flatten(0, 1) for part in (q, d_out, lse, delta, d_q))
    others = map(aligned, (keys, values, d_keys, d_values, starts, ends, page_table))
    constants = scale, heads, per_sequence
    if blocks is None:
        size = math.ceil(WINDOW_ROWS / heads)
        parts = min(PARTS, math.ceil(page_table.shape[1] * keys.shape[1] / WINDOW_KEYS))
        window_backward_kernel(q.dtype)(
            *rows, *others, *constants, size, math.ceil(per_sequence / size), parts
        )
    else:
        buckets, owners = entries_by_block(
            blocks, block_size, starts, per_sequence, math.ceil(SELECTED_ROWS / heads)
        )
        cuts = _cut(buckets, math.ceil(BLOCK_ROWS / heads))
        selected_backward_kernel(q.dtype)(*rows, *others, buckets, owners, cuts, *constants)


def _cut(buckets: Tensor, size: int) -> Tensor:
    """Return where each thread block's entries begin: every ``size``, or at a bucket's end soon after."""
    even = torch.arange(0, len(buckets) + size, size, dtype=torch.int32, device=buckets.device)
    even = even.clamp(max=len(buckets))
    ends = torch.searchsorted(buckets, buckets[even - 1], right=True, out_int32=True)
    return ends.where((ends < even + size) & (even > 0), even)

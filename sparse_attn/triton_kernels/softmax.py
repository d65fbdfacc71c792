"""The online softmax in base 2, and the merge of attention over disjoint sets of keys."""

import contextlib
import math
from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_attn.triton_kernels.runtime import Kernel, Unaligned, cdiv, padded

LOG2_E = tl.constexpr(math.log2(math.e))
LN_2 = tl.constexpr(math.log(2))
INF = tl.constexpr(math.inf)
LOWEST = tl.constexpr(-3e38)  # a row's maximum before its first key: finite, so that no difference is NaN
MERGE_TILE = 2048  # values that a program holds


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """``tl.exp`` spends three more instructions on results under 2 ** -126, which this makes 0."""
    return tl.exp2(x * LOG2_E)


@triton.jit
def soft_cap(logits: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """Return ``cap * tanh(logits / cap)``. Near 0 by its series, where the exponential would cancel."""
    x = logits / cap
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    return cap * tl.where(square < 0.04, series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def finish(sums: tl.tensor, highest: tl.tensor, total: tl.tensor) -> tl.tuple:
    """Return the output and the natural-log LSE: 0 and -inf for a row without keys."""
    empty = total == 0
    total = tl.where(empty, 1.0, total)
    out = tl.where(empty[:, None], 0.0, sums * (1 / total)[:, None])
    return out, tl.where(empty, -INF, (highest + tl.log2(total)) * LN_2)


@Kernel
def merge_kernel(
    outs: tl.tensor,
    lses: Unaligned,
    out: tl.tensor,
    lse: Unaligned,
    parts: tl.int32,
    rows: tl.int32,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    highest = tl.full((1,), LOWEST, tl.float32)
    total = tl.zeros((1,), tl.float32)
    sums = tl.zeros((1, CHANNELS), tl.float32)
    for first in range(0, parts, PARTS):
        part = first + tl.arange(0, PARTS)
        at = part.to(tl.int64) * rows + row
        own = tl.load(lses + at, part < parts, -INF)
        values = tl.load(outs + at[:, None] * WIDTH + channel, (part < parts)[:, None] & (channel < WIDTH))
        values = tl.where(own[:, None] == -INF, 0.0, values.to(tl.float32))  # an empty part may hold anything
        higher = tl.maximum(highest, tl.max(own))
        weights, decay = tl.exp(own - higher), tl.exp(highest - higher)
        sums = sums * decay[:, None] + tl.sum(weights[:, None] * values, 0, keep_dims=True)
        total = total * decay + tl.sum(weights)
        highest = higher
    merged, above_highest = finish(sums, 0.0, total)
    tl.store(out + row * WIDTH + channel, merged, channel < WIDTH)
    tl.store(lse + row + tl.arange(0, 1), highest + above_highest, tl.program_id(1) == 0)


def merge_attention(outs: Tensor, lses: Tensor, out: Tensor, lse: Tensor) -> None:
    parts, width = len(outs), out.shape[-1]
    channels = min(padded(width), 512)
    merge_kernel[lse.numel(), cdiv(width, channels)](
        outs.contiguous(), lses.contiguous(), out, lse, parts, lse.numel(),
        WIDTH=width, CHANNELS=channels, PARTS=min(32, MERGE_TILE // channels),
    )  # fmt: skip


@contextlib.contextmanager
def split_results(out: Tensor, lse: Tensor, splits: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield where each of ``splits`` puts its output and LSE, and afterwards merge those."""
    if splits == 1:
        yield out, lse
        return
    parts = out.new_empty(splits, *out.shape, dtype=torch.float32), lse.new_empty(splits, *lse.shape)
    yield parts
    merge_attention(*parts, out, lse)

"""The gated sum of NSA's branches, and its gradients, each in one pass. Sums are in float32."""

from collections.abc import Sequence

import triton.language as tl
from torch import Tensor

from sparse_attn.triton_kernels.runtime import Kernel, Unaligned, cdiv, padded

ROWS = 16  # (query, head) pairs in a program


@Kernel
def gated_sum_kernel(
    gates: Unaligned,
    branches: tl.tuple,
    out: tl.tensor,
    rows: tl.int32,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, channel = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, CHANNELS)
    at, inside = row[:, None] * WIDTH + channel[None, :], (row < rows)[:, None] & (channel < WIDTH)[None, :]
    total = tl.zeros((ROWS, CHANNELS), tl.float32)
    for branch in tl.static_range(len(branches)):
        gate = tl.load(gates + row * len(branches) + branch, row < rows)
        total += gate[:, None] * tl.load(branches[branch] + at, inside)
    tl.store(out + at, total, inside)


@Kernel
def gated_sum_backward_kernel(
    gates: Unaligned,
    branches: tl.tuple,
    d_out: tl.tensor,
    d_gates: tl.tensor,
    d_branches: tl.tuple,
    rows: tl.int32,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, channel = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, CHANNELS)
    at, inside = row[:, None] * WIDTH + channel[None, :], (row < rows)[:, None] & (channel < WIDTH)[None, :]
    d_total = tl.load(d_out + at, inside, 0.0).to(tl.float32)
    for branch in tl.static_range(len(branches)):
        gate_at = row * len(branches) + branch
        tl.store(
            d_gates + gate_at, tl.sum(d_total * tl.load(branches[branch] + at, inside, 0.0), 1), row < rows
        )
        tl.store(d_branches[branch] + at, d_total * tl.load(gates + gate_at, row < rows)[:, None], inside)


def gated_sum(gates: Tensor, branches: Sequence[Tensor], out: Tensor) -> None:
    _launch(gated_sum_kernel, gates, branches, out)


def gated_sum_backward(
    gates: Tensor, branches: Sequence[Tensor], d_out: Tensor, d_gates: Tensor, d_branches: Tensor
) -> None:
    _launch(gated_sum_backward_kernel, gates, branches, d_out.contiguous(), d_gates, d_branches.unbind())


def _launch(kernel: Kernel, gates: Tensor, branches: Sequence[Tensor], *others: object) -> None:
    tokens, heads, width = branches[0].shape
    kernel[(cdiv(tokens * heads, ROWS),)](
        gates.contiguous(),
        tuple(branch.contiguous() for branch in branches),
        *others,
        tokens * heads,
        WIDTH=width,
        CHANNELS=padded(width),
        ROWS=ROWS,
    )

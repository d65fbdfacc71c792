"""The gated sum of NSA's branches, and the gates' gradients, each in one pass. Sums are in float32."""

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
def gate_gradients_kernel(
    d_out: tl.tensor,
    branches: tl.tuple,
    d_gates: tl.tensor,
    rows: tl.int32,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, channel = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, CHANNELS)
    at, inside = row[:, None] * WIDTH + channel[None, :], (row < rows)[:, None] & (channel < WIDTH)[None, :]
    d_total = tl.load(d_out + at, inside, 0.0).to(tl.float32)
    for branch in tl.static_range(len(branches)):
        products = d_total * tl.load(branches[branch] + at, inside, 0.0)
        tl.store(d_gates + branch * rows.to(tl.int64) + row, tl.sum(products, 1), row < rows)


def gated_sum(gates: Tensor, branches: Sequence[Tensor], out: Tensor) -> None:
    _launch(gated_sum_kernel, gates, branches, out)


def gate_gradients(d_out: Tensor, branches: Sequence[Tensor], d_gates: Tensor) -> None:
    _launch(gate_gradients_kernel, d_out, branches, d_gates)


def _launch(kernel: Kernel, factors: Tensor, branches: Sequence[Tensor], result: Tensor) -> None:
    tokens, heads, width = branches[0].shape
    kernel[(cdiv(tokens * heads, ROWS),)](
        factors.contiguous(),
        tuple(branch.contiguous() for branch in branches),
        result,
        tokens * heads,
        WIDTH=width,
        CHANNELS=padded(width),
        ROWS=ROWS,
    )

"""What the backward passes share: a softmax's delta, and adding keys' gradients to their rows.

Float32 atomics round in the order of their arrival. Repeatable sums take two passes instead: the first finds
the largest term, and the second adds 64-bit integers, in units that leave room for 2^24 such terms.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_attn.triton_kernels.paging import load_rows
from sparse_attn.triton_kernels.softmax import INF, LOG2_E

TERM_BITS = 38


class Sums(NamedTuple):
    """``rows`` is float32, or int64 in units of ``1 / factor``. The first pass has only ``largest``."""

    rows: Tensor | None
    factor: Tensor | None
    largest: Tensor | None


@triton.jit
def add_rows(sums: Sums, at: tl.tensor, wanted: tl.tensor, terms: tl.tensor, WIDTH: tl.constexpr) -> None:
    """Add the first ``WIDTH`` channels of the ``wanted`` rows of ``terms``, each at its offset ``at``."""
    channel = tl.arange(0, terms.shape[1])[None, :]
    mask = wanted[:, None] & (channel < WIDTH)
    if sums.largest is not None:
        bits = tl.where(mask, terms.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0)  # as integers, NaN wins
        tl.atomic_max(sums.largest, tl.max(bits), sem="relaxed")
    else:
        if sums.factor is not None:
            terms = (terms * tl.load(sums.factor)).to(tl.int64)
        tl.atomic_add(sums.rows + at[:, None] + channel, terms, mask, sem="relaxed")


@triton.jit
def row_terms(
    out: tl.tensor,
    lse: tl.tensor,
    d_out: tl.tensor,
    d_lse: tl.tensor,
    row: tl.tensor,
    real: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Return each row's output gradient, its LSE in base 2 (inf if it has no keys), and its delta."""
    gradient = load_rows(d_out + row * WIDTH, real, WIDTH, TILE)
    own_lse = tl.load(lse + row, real, -INF)
    products = load_rows(out + row * WIDTH, real, WIDTH, TILE).to(tl.float32) * gradient.to(tl.float32)
    delta = tl.sum(products, 1) - tl.load(d_lse + row, real, 0.0)
    empty = own_lse == -INF
    return gradient, tl.where(empty, INF, own_lse * LOG2_E), tl.where(empty, 0.0, delta)


def summed(launch: Callable[[Sums], None], *results: Tensor) -> None:
    """Fill ``results``, whose rows lie side by side in the sums that ``launch`` adds to."""
    widths = [result.shape[-1] for result in results]
    shape = *results[0].shape[:-1], sum(widths)
    if torch.are_deterministic_algorithms_enabled():
        largest = results[0].new_zeros(1, dtype=torch.float32)
        launch(Sums(None, None, largest.view(torch.int32)))
        factor = torch.exp2((TERM_BITS - largest.log2().ceil()).clamp(max=126))
        units = results[0].new_zeros(shape, dtype=torch.int64)
        launch(Sums(units, factor, None))
        sums = units / factor
    else:
        sums = results[0].new_zeros(shape, dtype=torch.float32)
        launch(Sums(sums, None, None))
    for result, part in zip(results, sums.split(widths, -1), strict=True):
        result.copy_(part)

"""Llama's RoPE, with every rounding that PyTorch's ops make. A row is one head of one token."""

import triton
import triton.language as tl
from torch import Tensor

from sparse_attn.triton_kernels.runtime import Kernel, cdiv, padded

TILE = 1024  # pairs of channels in a program


@triton.jit
def _product(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return (first.to(tl.float32) * second.to(tl.float32)).to(first.dtype).to(tl.float32)


@Kernel
def rotate_heads_kernel(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    rotated: tl.tensor,
    rows: tl.int32,
    heads: tl.int32,
    positions: tl.int32,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, pair = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PAIRS)[None, :]
    inside = (row < rows) & (pair < HALF)
    at = row.to(tl.int64) * (2 * HALF) + pair
    angle = (row // heads % positions).to(tl.int64) * (2 * HALF) + pair
    first, second = tl.load(x + at, inside), tl.load(x + at + HALF, inside)
    kept, turned = tl.load(cos + angle, inside), tl.load(sin + angle, inside)
    tl.store(rotated + at, _product(first, kept) - _product(second, turned), inside)
    kept, turned = tl.load(cos + angle + HALF, inside), tl.load(sin + angle + HALF, inside)
    tl.store(rotated + at + HALF, _product(second, kept) + _product(first, turned), inside)


def rotate_heads(
    q: Tensor, keys: Tensor, cos: Tensor, sin: Tensor, rotated_q: Tensor, rotated_keys: Tensor
) -> None:
    half, angles = q.shape[3] // 2, (cos.contiguous(), sin.contiguous())
    tile = TILE // padded(half)
    for x, rotated in ((q, rotated_q), (keys, rotated_keys)):
        rows = x.shape[:3].numel()
        rotate_heads_kernel[(cdiv(rows, tile),)](
            x.contiguous(), *angles, rotated, rows, x.shape[2], cos.shape[:2].numel(),
            HALF=half, PAIRS=padded(half), ROWS=tile, enable_fp_fusion=False,
        )  # fmt: skip

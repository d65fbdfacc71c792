"""The delta that a softmax's backward pass subtracts in each row: ``out . d_out``, less the LSE's gradient.

Eight threads share a row. Compiles once per width and dtype.
"""

import math

import tilelang.language as T
import torch
from torch import Tensor

from sparse_attn.tilelang_kernels.runtime.jit import portable_jit
from sparse_attn.tilelang_kernels.runtime.launch import aligned

ROWS, LANES = 32, 8


@portable_jit
def softmax_delta_kernel(width: int, dtype: torch.dtype) -> T.PrimFunc:
    rows = T.dynamic("rows")
    chunk = math.gcd(width // LANES, 8)  # values in a load

    @T.prim_func
    def softmax_delta(
        out: T.Tensor((rows, width), T.dtype(dtype)),
        d_out: T.Tensor((rows, width), T.dtype(dtype)),
        lse: T.Tensor((rows,), T.float32),
        d_lse: T.Tensor((rows,), T.float32),
        delta: T.Tensor((rows,), T.float32),
    ) -> None:
        with T.Kernel(T.ceildiv(rows, ROWS), threads=ROWS * LANES) as block:
            own, d_own = T.alloc_local((chunk,), T.dtype(dtype)), T.alloc_local((chunk,), T.dtype(dtype))
            total, lane = T.alloc_var(T.float32, init=0.0), T.get_thread_binding() % LANES
            row = T.min(block * ROWS + T.get_thread_binding() // LANES, rows - 1)
            for at in T.unroll(0, width, LANES * chunk):
                for i in T.vectorized(chunk):
                    own[i], d_own[i] = out[row, at + lane * chunk + i], d_out[row, at + lane * chunk + i]
                for i in T.unroll(chunk):
                    total += T.cast(own[i], T.float32) * T.cast(d_own[i], T.float32)
            for bit in T.unroll(3):
                total += T.shfl_xor(total, 1 << bit)
            if lane == 0:
                delta[row] = T.if_then_else(lse[row] == -T.infinity(T.float32), 0, total - d_lse[row])

    return softmax_delta


def softmax_delta(out: Tensor, d_out: Tensor, lse: Tensor, d_lse: Tensor) -> Tensor:
    """Return float32 [T, H], with 0 for a query that sees nothing."""
    delta = lse.new_empty(lse.shape)
    rows = (aligned(part).flatten(0, 1) for part in (out, d_out, lse, d_lse, delta))
    softmax_delta_kernel(out.shape[2], out.dtype)(*rows)
    return delta

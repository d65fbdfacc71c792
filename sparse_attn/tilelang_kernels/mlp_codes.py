"""A gate's encoder in one launch: ``x @ linear + silu(x @ up) @ down``, saturated to FP8.

A thread block takes 64 tokens of one head. A token's code is the same whatever else is in the batch.
Compiles once per set of widths and dtype.
"""

import tilelang
import tilelang.language as T
import torch
from torch import Tensor

from sparse_attn.tilelang_kernels._launch import aligned, as_loadable

TOKENS = 64
THREADS = 128
MOST = 128  # input channels, or hidden ones, in a GEMM
BY_ROW = T.GemmWarpPolicy.FullRow
PLAIN = {
    tilelang.PassConfigKey.TL_DISABLE_WARP_SPECIALIZED: True,
    tilelang.PassConfigKey.TL_DISABLE_WGMMA: True,
}


def _step(channels: int) -> int:
    return min(MOST, max(16, 1 << (channels - 1).bit_length()))


@tilelang.jit(pass_configs=PLAIN)
def mlp_codes_kernel(head_dim: int, hidden: int, width: int, dtype: torch.dtype) -> T.PrimFunc:
    tokens, heads, token_stride, head_stride = T.dynamic("tokens, heads, token_stride, head_stride")
    inputs, units, half = _step(head_dim), _step(hidden), T.dtype(dtype)

    @T.prim_func
    def mlp_codes(
        x: T.StridedTensor((tokens, heads, head_dim), (token_stride, head_stride, 1), half),
        linear: T.Tensor((heads, head_dim, width), half),
        up: T.Tensor((heads, head_dim, hidden), half),
        down: T.Tensor((heads, hidden, width), half),
        codes: T.Tensor((tokens, heads, width), T.float8_e4m3fn),
    ) -> None:
        with T.Kernel(T.ceildiv(tokens, TOKENS) * heads, threads=THREADS) as block:
            T.assume(token_stride % 8 == 0)
            T.assume(head_stride % 8 == 0)
            x_shared = T.alloc_shared((TOKENS, inputs), half)
            linear_shared = T.alloc_shared((inputs, width), half)
            up_shared = T.alloc_shared((inputs, units), half)
            down_shared = T.alloc_shared((units, width), half)
            codes_shared = T.alloc_shared((TOKENS, width), T.float8_e4m3fn)
            sums = T.alloc_fragment((TOKENS, units), T.float32)
            activations = T.alloc_fragment((TOKENS, units), half)
            result = T.alloc_fragment((TOKENS, width), T.float32)
            first, head = T.truncdiv(block, heads) * TOKENS, T.truncmod(block, heads)

            # T.copy pads with zeros past the last token and channel.
            T.clear(result)
            for unit in T.serial(0, hidden, units):
                T.clear(sums)
                T.copy(down[head, unit : unit + units, :], down_shared)
                for at in T.serial(0, head_dim, inputs):
                    T.copy(x[first : first + TOKENS, head, at : at + inputs], x_shared)
                    T.copy(up[head, at : at + inputs, unit : unit + units], up_shared)
                    T.copy(linear[head, at : at + inputs, :], linear_shared)
                    T.gemm(x_shared, up_shared, sums, policy=BY_ROW)
                    if unit == 0:
                        T.gemm(x_shared, linear_shared, result, policy=BY_ROW)
                for t, u in T.Parallel(TOKENS, units):
                    activations[t, u] = sums[t, u] * T.sigmoid(sums[t, u])
                T.gemm(activations, down_shared, result, policy=BY_ROW)
            T.copy(result, codes_shared)
            T.copy(codes_shared, codes[first : first + TOKENS, head, :], disable_tma=True)

    return mlp_codes


def mlp_codes(x: Tensor, linear: Tensor, up: Tensor, down: Tensor, codes: Tensor) -> None:
    kernel = mlp_codes_kernel(*up.shape[1:], down.shape[2], x.dtype)
    kernel(as_loadable(x), aligned(linear), aligned(up), aligned(down), codes)

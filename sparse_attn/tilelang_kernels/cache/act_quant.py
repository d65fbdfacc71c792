"""Block-wise FP8 quantisation, bit-equal to the reference.

A thread holds 16 neighbouring values and a block's threads share their maximum by shuffles.
Compiles once per dtype, block size and scale format.
"""

import tilelang.language as T
import torch
from torch import Tensor

from sparse_attn.layout import AMAX_FLOOR, FP8_MAX
from sparse_attn.tilelang_kernels.primitives.ptx import PRELUDE, max_or_nan
from sparse_attn.tilelang_kernels.runtime.jit import portable_jit
from sparse_attn.tilelang_kernels.runtime.launch import aligned

THREADS = 256
PER_THREAD = 16
MANTISSA = (1 << 23) - 1


@T.macro
def scale_to_fp8_range(values: T.Buffer, scale: T.Ref, lanes: int, power_of_two: bool) -> None:
    """Divide ``values`` by the ``scale`` of their block, which lies in ``lanes`` neighbouring threads."""
    amax = T.alloc_var(T.float32, init=AMAX_FLOOR)
    for i in T.unroll(PER_THREAD):
        amax = max_or_nan(amax, T.abs(values[i]))
    for step in T.unroll(lanes.bit_length() - 1):
        amax = max_or_nan(amax, T.shfl_xor(amax, 1 << step))

    scale = amax * T.float32(1 / FP8_MAX)
    if power_of_two:
        rounded = (T.reinterpret(scale, T.uint32) + MANTISSA) >> 23 << 23
        scale = T.Select(T.isnan(scale), scale, T.reinterpret(rounded, T.float32))
    for i in T.unroll(PER_THREAD):
        values[i] /= scale  # a true division: the reciprocal's product rounds differently


@portable_jit
def act_quant_kernel(dtype: torch.dtype, block_size: int, power_of_two: bool) -> T.PrimFunc:
    blocks = T.dynamic("blocks")
    shape = (blocks, block_size)
    chunks = block_size // PER_THREAD
    lanes = 1 << (chunks - 1).bit_length()  # shuffles need a power of two; spare lanes repeat the last chunk

    @T.prim_func
    def act_quant(
        x: T.Tensor(shape, T.dtype(dtype)),
        quantized: T.Tensor(shape, T.float8_e4m3fn),
        scales: T.Tensor((blocks,), T.float32),
    ) -> None:
        with T.Kernel(T.ceildiv(blocks, THREADS // lanes), threads=THREADS, prelude=PRELUDE) as cta:
            thread = T.get_thread_binding()
            block = cta * (THREADS // lanes) + thread // lanes
            first = T.min(thread % lanes, chunks - 1) * PER_THREAD
            values = T.alloc_local((PER_THREAD,), T.float32)
            scale = T.alloc_var(T.float32)

            # Threads past the end repeat the last block, so that whole warps reach the shuffles.
            for i in T.vectorized(PER_THREAD):
                values[i] = x[T.min(block, blocks - 1), first + i]
            scale_to_fp8_range(values, scale, lanes, power_of_two)
            if block < blocks:
                for i in T.vectorized(PER_THREAD):
                    quantized[block, first + i] = values[i]  # the cast saturates at 448
                if first == 0:
                    scales[block] = scale

    return act_quant


def act_quant(
    x: Tensor, block_size: int, power_of_two: bool, dtype: torch.dtype, quantized: Tensor, scales: Tensor
) -> None:
    kernel = act_quant_kernel(x.dtype, block_size, power_of_two)
    kernel(aligned(x).view(-1, block_size), quantized.view(-1, block_size), scales.view(-1))

"""An indexer's query code: the weighted sum of its heads' codes, saturated to FP8.

A thread block takes a token. Compiles once per code width.
"""

import tilelang.language as T

from sparse_attn.tilelang_kernels.primitives.pdl_cluster import pdl_wait
from sparse_attn.tilelang_kernels.runtime.jit import portable_jit

THREADS = 256


@portable_jit
def sum_codes_kernel(width: int) -> T.PrimFunc:
    tokens, heads = T.dynamic("tokens, heads")
    parts = THREADS // width

    @T.prim_func
    def sum_codes(
        each: T.Tensor((tokens, heads, width), T.float32),
        weights: T.Tensor((tokens, heads), T.float32),
        codes: T.Tensor((tokens, 1, width), T.float8_e4m3fn),
    ) -> None:
        with T.Kernel(tokens, threads=THREADS) as token:
            sums, total = T.alloc_shared((parts, width), T.float32), T.alloc_var(T.float32, init=0.0)
            part, channel = T.get_thread_binding() // width, T.get_thread_binding() % width
            pdl_wait()
            for turn in T.unroll(T.ceildiv(heads - part, parts), unroll_factor=8):
                total += each[token, turn * parts + part, channel] * weights[token, turn * parts + part]
            sums[part, channel] = total
            T.sync_threads()
            if part == 0:
                codes[token, 0, channel] = sum(sums[other, channel] for other in range(parts))

    return sum_codes

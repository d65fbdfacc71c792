"""Writing out the ranks of blocks, which ``ranks`` works out. Compiles once per dtype."""

import tilelang.language as T
import torch

from sparse_attn.tilelang_kernels.gate import ranks
from sparse_attn.tilelang_kernels.gate.ranks import VECTOR
from sparse_attn.tilelang_kernels.primitives.pdl_cluster import pdl_wait
from sparse_attn.tilelang_kernels.primitives.ptx import PRELUDE
from sparse_attn.tilelang_kernels.primitives.windows import bounds
from sparse_attn.tilelang_kernels.runtime.jit import portable_jit

THREADS = 128


@portable_jit
def rank_blocks_kernel(dtype: torch.dtype) -> T.PrimFunc:
    Scores, (Starts, Ends) = ranks.annotation(dtype), bounds()
    rows, _, padded = Scores.shape

    @T.prim_func
    def rank_blocks(
        scores: Scores,
        starts: Starts,
        ends: Ends,
        ranked: T.Tensor((rows, padded), T.float32),
        groups: T.int32,
        block_bits: T.int32,
        blocks: T.int32,
    ) -> None:
        with T.Kernel(rows, threads=THREADS, prelude=PRELUDE) as index:
            T.annotate_min_blocks_per_sm(8)
            thread, own = T.get_thread_binding(), T.alloc_local((VECTOR,), T.float32)
            pdl_wait()
            window = ranks.window_of(starts, ends, T.truncdiv(index, groups))
            row = ranks.locate(scores, index, window, block_bits, blocks, THREADS)
            ranks.prepare(row, THREADS)
            for turn in T.serial(T.ceildiv(padded // VECTOR - thread, THREADS)):
                ranks.rank(row, turn * THREADS + thread, own)
                for i in T.vectorized(VECTOR):
                    ranked[index, (turn * THREADS + thread) * VECTOR + i] = own[i]

    return rank_blocks

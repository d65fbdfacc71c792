"""From each head's block scores to what its group wants: softmax, mean, and the forced blocks.

A thread block takes one (query, group). Its warps first find the heads' softmax denominators, then its
threads share out the blocks. Rows are padded to a multiple of 16 entries, for vector loads.
Compiles once per dtype.
"""

import tilelang.language as T
import torch

from sparse_attn.layout import SECTOR
from sparse_attn.tilelang_kernels.gate.forced_blocks import LIMIT, as_logit, with_forced
from sparse_attn.tilelang_kernels.primitives.online_softmax import LOG2_E
from sparse_attn.tilelang_kernels.primitives.pdl_cluster import pdl_wait
from sparse_attn.tilelang_kernels.primitives.ptx import PRELUDE, exp2, once
from sparse_attn.tilelang_kernels.primitives.windows import Windows, bounds
from sparse_attn.tilelang_kernels.runtime.jit import portable_jit

THREADS = 128
MAX_HEADS = 1024
WIDE, NARROW = 8, 4  # entries that a thread takes at once, in the two passes
LINE = 64  # float16 entries in a cache line


@portable_jit
def rank_blocks_kernel(dtype: torch.dtype) -> T.PrimFunc:
    rows, group_heads, sectors = T.dynamic("rows, group_heads, sectors")
    blocks = sectors * SECTOR
    Starts, Ends = bounds()

    @T.prim_func
    def rank_blocks(
        scores: T.Tensor((rows, group_heads, blocks), T.dtype(dtype)),
        starts: Starts,
        ends: Ends,
        ranks: T.Tensor((rows, blocks), T.float32),
        groups: T.int32,
        block_bits: T.int32,
        real_blocks: T.int32,
    ) -> None:
        with T.Kernel(rows, threads=THREADS, prelude=PRELUDE) as row:
            T.annotate_min_blocks_per_sm(12)
            heads = T.alloc_shared((MAX_HEADS, 2), T.float32)  # the maximum, and 1 / (total * group_heads)
            batch, wanted = T.alloc_local((WIDE,), T.float32), T.alloc_local((NARROW,), T.float32)
            row_max, total = T.alloc_var(T.float32), T.alloc_var(T.float32)
            thread = T.get_thread_binding()
            pdl_wait()
            start, end = Windows(starts, ends, 2**31 - 1).of(once(T.truncdiv(row, groups)))
            own = once(end - start - 1 >> block_bits)
            scored = once(T.clamp(own, 0, real_blocks))

            # A decode step is bound by latency: start the loads that the loops below would make one by one.
            if thread // 32 < group_heads and thread % 32 * LINE < scored:
                T.prefetch_l1(scores[row, thread // 32, thread % 32 * LINE])
            for turn in T.serial(T.ceildiv(group_heads - thread // 32, THREADS // 32)):
                head = once(turn * (THREADS // 32) + thread // 32)
                row_max, total = -LIMIT, 0.0
                for part in T.serial(T.ceildiv(scored - thread % 32 * WIDE, 32 * WIDE)):
                    first = (part * 32 + thread % 32) * WIDE
                    for j in T.vectorized(WIDE):
                        batch[j] = scores[row, head, first + j]
                    for j in T.unroll(WIDE):
                        batch[j] = as_logit(batch[j])
                    if once(scored - first < WIDE):
                        for j in T.unroll(WIDE):
                            batch[j] = T.Select(j < scored - first, batch[j], -T.infinity(T.float32))
                    before = once(row_max)
                    for j in T.unroll(WIDE):
                        row_max = T.max(row_max, batch[j])
                    total *= exp2((before - row_max) * LOG2_E)
                    for j in T.unroll(WIDE):
                        total += exp2((batch[j] - row_max) * LOG2_E)
                top = once(T.warp_reduce_max(row_max))
                total = T.warp_reduce_sum(total * exp2((row_max - top) * LOG2_E))
                if thread % 32 == 0:
                    heads[head, 0] = top
                    heads[head, 1] = 1 / (total * T.cast(group_heads, T.float32))
            T.sync_threads()

            for part in T.serial(T.ceildiv(blocks - thread * NARROW, THREADS * NARROW)):
                first = (part * THREADS + thread) * NARROW
                T.clear(wanted)
                for head in T.unroll(T.Select(first < scored, group_heads, 0), unroll_factor=4):
                    for j in T.vectorized(NARROW):
                        batch[j] = scores[row, head, first + j]
                    for j in T.unroll(NARROW):
                        wanted[j] += exp2((as_logit(batch[j]) - heads[head, 0]) * LOG2_E) * heads[head, 1]
                if first < NARROW or first + 3 * NARROW > own:  # a span has four blocks at most
                    for j in T.unroll(NARROW):
                        wanted[j] = with_forced(first + j, own, block_bits, wanted[j])
                for j in T.vectorized(NARROW):
                    ranks[row, first + j] = wanted[j]

    return rank_blocks

"""Finding where each list's trailing -1s begin, so that attention can stop there.

A thread block takes a list. Compiles once.
"""

import tilelang.language as T
from torch import Tensor

from sparse_attn.tilelang_kernels.primitives.pdl_cluster import pdl_wait
from sparse_attn.tilelang_kernels.primitives.ptx import once
from sparse_attn.tilelang_kernels.runtime.jit import portable_jit

THREADS = 1024
LOADS = 16  # entries that a thread has in flight


@portable_jit
def list_ends_kernel() -> T.PrimFunc:
    rows, k = T.dynamic("rows, k")

    @T.prim_func
    def list_ends(indices: T.Tensor((rows, k), T.int32), ends: T.Tensor((rows,), T.int32)) -> None:
        with T.Kernel(rows, threads=THREADS) as row:
            warp_ends = T.alloc_shared((THREADS // 32,), T.int32)
            entries, end = T.alloc_local((LOADS,), T.int32), T.alloc_var(T.int32, init=0)
            thread = T.get_thread_binding()
            pdl_wait()
            for turn in T.serial(T.ceildiv(k, LOADS * THREADS)):
                first = once(turn * LOADS * THREADS + thread)
                for j in T.unroll(LOADS):
                    entries[j] = T.if_then_else(
                        first + j * THREADS < k, indices[row, first + j * THREADS], -1
                    )
                for j in T.unroll(LOADS):
                    end = T.Select(entries[j] >= 0, first + j * THREADS + 1, end)
            warp_ends[thread // 32] = T.warp_reduce_max(end)
            T.sync_threads()
            end = T.warp_reduce_max(warp_ends[thread % 32])
            if thread == 0:
                ends[row] = end

    return list_ends


def list_ends(indices: Tensor) -> Tensor:
    """Return int32 [rows]: one past the last entry of each row that is not negative."""
    ends = indices.new_empty(len(indices))
    list_ends_kernel()(indices.contiguous(), ends)
    return ends

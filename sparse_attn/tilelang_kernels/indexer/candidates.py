"""Laying each query's candidate blocks end to end: where each starts, and how many columns it sees in them.

Blocks ascend, so the columns that a query may see come first. A warp takes a query. Compiles once.
"""

import tilelang.language as T
from torch import Tensor

from sparse_attn.tilelang_kernels.indexer.columns import Columns
from sparse_attn.tilelang_kernels.primitives.pdl_cluster import pdl_wait
from sparse_attn.tilelang_kernels.primitives.ptx import once
from sparse_attn.tilelang_kernels.primitives.windows import Windows, bounds
from sparse_attn.tilelang_kernels.runtime.jit import portable_jit

LOADS = 16  # blocks that a lane has in flight


@portable_jit
def candidates_kernel() -> T.PrimFunc:
    rows, count = T.dynamic("rows, count")
    Starts, Ends = bounds()

    @T.prim_func
    def candidates(
        blocks: T.Tensor((rows, count), T.int32),
        starts: Starts,
        ends: Ends,
        origins: T.Tensor((rows, count), T.int32),
        visible: T.Tensor((rows,), T.int32),
        length: T.int32,
        block_size: T.int32,
    ) -> None:
        with T.Kernel(rows, threads=32) as row:
            batch, seen = T.alloc_local((LOADS,), T.int32), T.alloc_var(T.int32, init=0)
            pdl_wait()
            start, end = Windows(starts, ends, length).of(row)
            for turn in T.serial(T.ceildiv(count, 32 * LOADS)):
                first = once(turn * 32 * LOADS + T.get_thread_binding())
                for j in T.unroll(LOADS):
                    batch[j] = T.if_then_else(first + 32 * j < count, blocks[row, first + 32 * j], -1)
                for j in T.unroll(LOADS):
                    origin = once(
                        start + T.clamp(batch[j], -1, T.truncdiv(length, block_size) + 1) * block_size
                    )
                    seen += T.Select(batch[j] >= 0, T.clamp(end - origin, 0, block_size), 0)
                    if first + 32 * j < count:
                        origins[row, first + 32 * j] = origin
            visible[row] = T.warp_reduce_sum(seen)

    return candidates


def candidates(columns: Columns, length: int, blocks: Tensor, block_size: int) -> Columns:
    """Return ``columns`` of ``length`` narrowed to ``blocks``, with windows over the candidates."""
    origins, visible = blocks.new_empty(blocks.shape), blocks.new_empty(len(blocks))
    candidates_kernel()(
        blocks.contiguous(), columns.starts, columns.ends, origins, visible, length, block_size
    )
    return Columns(columns.starts[:0], visible, origins, columns.table, block_size.bit_length() - 1)

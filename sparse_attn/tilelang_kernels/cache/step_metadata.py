"""The bookkeeping of a planner's decode step in one launch. A thread takes a row. Compiles once."""

import tilelang.language as T
import torch
from torch import Tensor

from sparse_attn.tilelang_kernels.primitives.pdl_cluster import pdl_wait
from sparse_attn.tilelang_kernels.primitives.ptx import once, when
from sparse_attn.tilelang_kernels.runtime.jit import portable_jit
from sparse_attn.tilelang_kernels.topk.common import not_a_number

THREADS = 128


@portable_jit
def advance_kernel() -> T.PrimFunc:
    batch, entries, real_count, open_count = T.dynamic("batch, entries, real_count, open_count")

    @T.prim_func
    def advance(
        marks: T.Tensor((2, batch, entries), T.int32),
        count: T.Tensor((1,), T.int64),
        real: T.Tensor((real_count,), T.bool),
        opens: T.Tensor((open_count,), T.bool),
        fields: T.Tensor((3, batch), T.int32),
        slots: T.Tensor((batch,), T.int64),
        new_count: T.Tensor((1,), T.int64),
        overflow: T.Tensor((1,), T.float32),
        page_size: T.int32,
    ) -> None:
        with T.Kernel(T.ceildiv(batch, THREADS), threads=THREADS) as block:
            row = block * THREADS + T.get_thread_binding()
            pdl_wait()
            at = once(T.cast(count[0], T.int32))
            room = once(at < entries - 2)
            following = once(T.min(at + 1, entries - 1))
            with when(row < batch):
                start, column = once(marks[0, row, at]), once(marks[1, row, at])
                seen = once(T.if_then_else(real_count > 0, real[row], True))
                added = once(seen and room)
                start = once(
                    T.Select(added and T.if_then_else(open_count > 0, opens[row], False), column, start)
                )
                end = once(column + T.cast(added, T.int32))
                marks[0, row, following] = start
                marks[1, row, following] = end
                fields[0, row] = end - start - 1
                fields[1, row] = T.Select(added, start, 0)
                fields[2, row] = T.Select(added, end, 0)
                page = once(T.truncdiv(column, page_size))
                slot = T.cast(page * batch + row - page, T.int64) * page_size + column
                slots[row] = T.Select(added, slot, T.int64(-1))
            if row == 0:
                new_count[0] = following
                overflow[0] = T.Select(room, T.float32(0), not_a_number())

    return advance


def advance(
    marks: Tensor,
    count: Tensor,
    page_size: int,
    real: Tensor | None,
    opens: Tensor | None,
    fields: Tensor,
    slots: Tensor,
    new_count: Tensor,
    overflow: Tensor,
) -> None:
    flags = (marks.new_empty(0, dtype=torch.bool) if f is None else f.contiguous() for f in (real, opens))
    advance_kernel()(marks, count, *flags, fields, slots, new_count, overflow, page_size)

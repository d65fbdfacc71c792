"""Spelling out a page table as a slot for each column, as far as the windows of its sequence reach.

Later columns stay unwritten, so a table that is far wider than its sequences costs no time. Compiles once.
"""

import math

import tilelang.language as T
from torch import Tensor

from sparse_attn.tilelang_kernels.primitives import paging
from sparse_attn.tilelang_kernels.primitives.pdl_cluster import pdl_wait
from sparse_attn.tilelang_kernels.primitives.ptx import once
from sparse_attn.tilelang_kernels.primitives.windows import Windows, bounds
from sparse_attn.tilelang_kernels.runtime.jit import portable_jit

THREADS = 256
BLOCKS = 1024  # about as many as a GPU runs at once


@portable_jit
def list_slots_kernel() -> T.PrimFunc:
    sequences, table_width, columns = T.dynamic("sequences, table_width, columns")
    Starts, Ends = bounds()

    @T.prim_func
    def list_slots(
        table: T.Tensor((sequences, table_width), T.int32),
        starts: Starts,
        ends: Ends,
        slots: T.Tensor((sequences, columns), T.int32),
        group: T.int32,
        pages: T.int32,
        page_size: T.int32,
        workers: T.int32,
    ) -> None:
        with T.Kernel(sequences, workers, threads=THREADS) as (sequence, worker):
            thread, own_reach = T.get_thread_binding(), T.alloc_var(T.int32, init=0)
            pdl_wait()
            for turn in T.serial(T.ceildiv(group, 32)):
                query = once(sequence * group + T.min(turn * 32 + thread % 32, group - 1))
                own_reach = T.max(own_reach, Windows(starts, ends, columns).of(query)[1])
            reach = once(T.warp_reduce_max(own_reach))
            column = T.alloc_var(T.int32, init=worker * THREADS + thread)
            while column < reach:
                place = paging.find(table, sequence, column, True, pages, page_size)
                slots[sequence, column] = T.Select(place.exists, place.page * page_size + place.offset, -1)
                column += workers * THREADS

    return list_slots


def list_slots(table: Tensor, starts: Tensor, ends: Tensor, group: int, pages: int, page_size: int) -> Tensor:
    """Return int32 [sequences, columns], with -1 in missing pages. ``group`` queries share a row."""
    slots = table.new_empty(len(table), table.shape[1] * page_size)
    workers = min(math.ceil(slots.shape[1] / THREADS), math.ceil(BLOCKS / len(table)))
    list_slots_kernel()(table, starts, ends, slots, group, pages, page_size, workers)
    return slots

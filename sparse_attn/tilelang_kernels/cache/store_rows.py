"""Copying rows into the slots of a paged buffer, skipping slots of -1.

Rows are copied as 4-byte words, so one kernel serves every dtype. A thread block takes a token.
Compiles once.
"""

import tilelang.language as T
import torch
from torch import Tensor

from sparse_attn.tilelang_kernels.primitives.pdl_cluster import pdl_wait
from sparse_attn.tilelang_kernels.primitives.ptx import once, when
from sparse_attn.tilelang_kernels.runtime.jit import portable_jit
from sparse_attn.tilelang_kernels.runtime.launch import without_idle_strides

THREADS = 256


@portable_jit
def store_rows_kernel() -> T.PrimFunc:
    tokens, heads, words, page_count, page_rows = T.dynamic("tokens, heads, words, page_count, page_rows")
    row_strides = T.dynamic("token_stride, head_stride")
    page_strides = T.dynamic("page_stride, slot_stride, page_head_stride")

    @T.prim_func
    def store_rows(
        rows: T.StridedTensor((tokens, heads, words), (*row_strides, 1), T.int32),
        slots: T.Tensor((tokens,), T.int64),
        pages: T.StridedTensor((page_count, page_rows, heads, words), (*page_strides, 1), T.int32),
    ) -> None:
        with T.Kernel(tokens, threads=THREADS) as token:
            pdl_wait()
            slot = once(T.cast(slots[token], T.int32))
            with when(slot >= 0):
                page = once(T.truncdiv(slot, page_rows))
                offset = once(slot - page * page_rows)
                for step in T.serial(T.ceildiv(heads * words, THREADS)):
                    at = once(step * THREADS + T.get_thread_binding())
                    head = once(T.truncdiv(at, words))
                    with when(head < heads):
                        word = once(at - head * words)
                        value = once(rows[T.cast(token, T.int64), head, word])
                        pages[T.cast(page, T.int64), offset, head, word] = value

    return store_rows


def store_rows(rows: Tensor, slots: Tensor, pages: Tensor) -> None:
    if rows.ndim == 1 or pages.stride(-1) != 1:  # scalars, each of which is a word
        rows, pages = rows[..., None], pages[..., None]
    if rows.ndim == 2:  # one head
        rows, pages = rows[:, None], pages[:, :, None]
    if rows.stride(-1) != 1:
        rows = rows.clone(memory_format=torch.contiguous_format)
    rows, pages = (without_idle_strides(tensor).view(torch.int32) for tensor in (rows, pages))
    store_rows_kernel()(rows, slots.contiguous(), pages)

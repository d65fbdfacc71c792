"""Copying rows into the slots of a paged buffer, skipping slots of -1.

Rows are copied as 4-byte words, so one kernel serves every dtype. A thread block takes a token of one
tensor, and a launch takes one tensor or two alike, such as keys and values. Compiles once.
"""

import tilelang.language as T
import torch
from torch import Tensor

from sparse_attn.tilelang_kernels.primitives.pdl_cluster import pdl_wait
from sparse_attn.tilelang_kernels.primitives.ptx import once, when
from sparse_attn.tilelang_kernels.runtime.jit import portable_jit
from sparse_attn.tilelang_kernels.runtime.launch import as_words

THREADS = 256


@portable_jit
def store_rows_kernel() -> T.PrimFunc:
    tokens, heads, words, page_count, page_rows = T.dynamic("tokens, heads, words, page_count, page_rows")

    def annotations(name: str) -> tuple[T.Buffer, T.Buffer]:
        row_strides = T.dynamic(f"{name}_token_stride, {name}_head_stride")
        page_strides = T.dynamic(f"{name}_page_stride, {name}_slot_stride, {name}_page_head_stride")
        return (
            T.StridedTensor((tokens, heads, words), (*row_strides, 1), T.int32),
            T.StridedTensor((page_count, page_rows, heads, words), (*page_strides, 1), T.int32),
        )

    (Rows, Pages), (OtherRows, OtherPages) = annotations("first"), annotations("other")

    @T.prim_func
    def store_rows(
        rows: Rows,
        pages: Pages,
        other_rows: OtherRows,
        other_pages: OtherPages,
        slots: T.Tensor((tokens,), T.int64),
        copies: T.int32,
    ) -> None:
        with T.Kernel(tokens, copies, threads=THREADS) as (token, copy):
            pdl_wait()
            slot = once(T.cast(slots[token], T.int32))
            with when(slot >= 0):
                number = once(T.truncdiv(slot, page_rows))
                offset = once(slot - number * page_rows)
                row, page = T.cast(token, T.int64), T.cast(number, T.int64)
                for step in T.serial(T.ceildiv(heads * words, THREADS)):
                    at = once(step * THREADS + T.get_thread_binding())
                    head = once(T.truncdiv(at, words))
                    word = once(at - head * words)
                    with when(head < heads and copy == 0):
                        pages[page, offset, head, word] = once(rows[row, head, word])
                    with when(head < heads and copy == 1):
                        other_pages[page, offset, head, word] = once(other_rows[row, head, word])

    return store_rows


def store_rows(rows: Tensor, slots: Tensor, pages: Tensor) -> None:
    copy = _as_words(rows, pages)
    store_rows_kernel()(*copy, *copy, slots.contiguous(), 1)


def store_heads(keys: Tensor, values: Tensor, slots: Tensor, key_pages: Tensor, value_pages: Tensor) -> None:
    store_rows_kernel()(*_as_words(keys, key_pages), *_as_words(values, value_pages), slots.contiguous(), 2)


def _as_words(rows: Tensor, pages: Tensor) -> tuple[Tensor, Tensor]:
    """Return int32 [tokens, heads, words] and [pages, page_rows, heads, words]."""
    if rows.ndim == 1 or pages.stride(-1) != 1:  # scalars, each of which is a word
        rows, pages = rows[..., None], pages[..., None]
    if rows.ndim == 2:  # one head
        rows, pages = rows[:, None], pages[:, :, None]
    if rows.stride(-1) != 1:
        rows = rows.clone(memory_format=torch.contiguous_format)
    return as_words(rows), as_words(pages)

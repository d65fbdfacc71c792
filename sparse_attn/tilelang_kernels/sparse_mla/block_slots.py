"""Spelling out each query's blocks as the slots of their tokens, which is what sparse MLA reads.

A thread block takes a stretch of one query's slots. Compiles once.
"""

import tilelang.language as T
from torch import Tensor

from sparse_attn.tilelang_kernels.primitives.pdl_cluster import pdl_wait
from sparse_attn.tilelang_kernels.primitives.ptx import once, when
from sparse_attn.tilelang_kernels.runtime.jit import portable_jit

THREADS = 256
TURNS = 4


@portable_jit
def block_slots_kernel() -> T.PrimFunc:
    tokens, listed, room, sequences, pages = T.dynamic("tokens, listed, room, sequences, pages")

    @T.prim_func
    def block_slots(
        blocks: T.Tensor((tokens, listed), T.int32),
        starts: T.Tensor((tokens,), T.int32),
        ends: T.Tensor((tokens,), T.int32),
        table: T.Tensor((sequences, pages), T.int32),
        slots: T.Tensor((tokens, room), T.int32),
        block_bits: T.int32,
        page_bits: T.int32,
    ) -> None:
        with T.Kernel(tokens, T.ceildiv(room, TURNS * THREADS), threads=THREADS) as (token, stretch):
            pdl_wait()
            sequence = once(T.truncdiv(token, T.truncdiv(tokens, sequences)))
            start, end = once(starts[token]), once(T.min(ends[token], pages << page_bits))
            for turn in T.unroll(TURNS):
                at = once((stretch * TURNS + turn) * THREADS + T.get_thread_binding())
                block = once(blocks[token, T.min(at >> block_bits, listed - 1)])
                column = once(start + (block << block_bits) + (at & (1 << block_bits) - 1))
                seen = once(block >= 0 and column >= 0 and column < end)
                page = once(table[sequence, T.Select(seen, column >> page_bits, 0)])
                slot = once(T.Select(seen, (page << page_bits) + (column & (1 << page_bits) - 1), -1))
                with when(at < room):
                    slots[token, at] = slot

    return block_slots


def block_slots(
    blocks: Tensor,
    block_size: int,
    starts: Tensor,
    ends: Tensor,
    page_table: Tensor,
    page_size: int,
    room: int,
    slots: Tensor,
) -> None:
    inputs = (tensor.contiguous() for tensor in (blocks, starts, ends, page_table))
    block_slots_kernel()(*inputs, slots, block_size.bit_length() - 1, page_size.bit_length() - 1)

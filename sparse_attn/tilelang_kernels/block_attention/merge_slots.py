"""Adds the partial results of attention by key to those of the union, in place, weighted by their LSEs.

A thread owns 16 bytes of one (query, head) row, and reads them from each slot that the query took.
Compiles once per head width and dtype.
"""

import tilelang.language as T
import torch

from sparse_attn.tilelang_kernels.block_attention import buckets
from sparse_attn.tilelang_kernels.block_attention.common import tile_width
from sparse_attn.tilelang_kernels.primitives import lse_merge
from sparse_attn.tilelang_kernels.primitives.pdl_cluster import pdl_wait
from sparse_attn.tilelang_kernels.primitives.ptx import PRELUDE, once, when
from sparse_attn.tilelang_kernels.runtime.jit import portable_jit

THREADS = 128
PIECE = 8  # values in 16 bytes
GROUP = 4  # slots that a thread loads at once
LSE_COPIES = 2  # so that four heads write a whole sector


def partial_results(channels: int, dtype: torch.dtype) -> tuple[T.Buffer, T.Buffer]:
    """The annotations of the outputs and LSEs of some lists' slots."""
    rows = T.dynamic("part_lists, part_tokens, slots, list_heads")
    return T.Tensor((*rows, channels), T.dtype(dtype)), T.Tensor((*rows, LSE_COPIES), T.float32)


def channel_of(piece: T.PrimExpr, i: T.PrimExpr) -> T.PrimExpr:
    """Return the channel of value ``i`` in a partial result's ``piece``: one lane's part of 32 channels."""
    return piece // 4 * 32 + i // 2 * 8 + piece % 4 * 2 + i % 2


@portable_jit
def merge_slots_kernel(width: int, dtype: torch.dtype) -> T.PrimFunc:
    pieces = tile_width(width) // PIECE
    Parts, PartLses = partial_results(tile_width(width), dtype)
    own_lists, tokens, _, list_heads, _ = Parts.shape
    heads = T.dynamic("heads")

    @T.prim_func
    def merge_slots(
        parts: Parts,
        part_lses: PartLses,
        taken: buckets.annotations().taken,
        out: T.Tensor((tokens, heads, width), T.dtype(dtype)),
        lse: T.Tensor((tokens, heads), T.float32),
        first_list: T.int32,
    ) -> None:
        with T.Kernel(
            T.ceildiv(tokens * list_heads, THREADS // pieces), own_lists, threads=THREADS, prelude=PRELUDE
        ) as (block, part_list):
            T.annotate_min_blocks_per_sm(8)
            row = once(block * (THREADS // pieces) + T.get_thread_binding() // pieces)
            piece, token = T.get_thread_binding() % pieces, once(T.truncdiv(row, list_heads))
            own_head = once(row - token * list_heads)
            head = once((first_list + part_list) * list_heads + own_head)
            raw = T.alloc_local((GROUP, PIECE), T.dtype(dtype))
            lses, values = T.alloc_local((GROUP,), T.float32), T.alloc_local((GROUP, PIECE), T.float32)
            own_lse, own_values = T.alloc_local((1,), T.float32), T.alloc_local((1, PIECE), T.float32)
            merged = lse_merge.begin(PIECE)
            pdl_wait()
            real = once(T.And(token < tokens, channel_of(piece, 0) < width))
            count = once(T.if_then_else(real, taken[token, first_list + part_list], 0))
            with when(count > 0):
                own_lse[0] = lse[token, head]
                for i in T.unroll(PIECE):
                    own_values[0, i] = out[token, head, T.min(channel_of(piece, i), width - 1)]
                for group in T.serial(T.ceildiv(count, GROUP)):
                    for p in T.unroll(GROUP):
                        slot = once(T.min(group * GROUP + p, count - 1))
                        loaded = once(part_lses[part_list, token, slot, own_head, 0])
                        lses[p] = T.Select(group * GROUP + p < count, loaded, -T.infinity(T.float32))
                        for i in T.vectorized(PIECE):
                            raw[p, i] = parts[part_list, token, slot, own_head, piece * PIECE + i]
                    for p in T.unroll(GROUP):
                        for i in T.unroll(PIECE):
                            values[p, i] = raw[p, i]
                    lse_merge.add(merged, lses, values)
                lse_merge.add(merged, own_lse, own_values)
                lse_merge.finish(merged)
                for pair in T.unroll(PIECE // 2):
                    if channel_of(piece, 2 * pair) < width:
                        for i in T.vectorized(2):
                            out[token, head, channel_of(piece, 2 * pair) + i] = merged.values[2 * pair + i]
            T.sync_warp()  # a row's threads have all read its LSE
            if once(T.And(count > 0, piece == 0)):
                lse[token, head] = merged.lse

    return merge_slots

"""Putting each query's list of keys in rough ascending order, with what is outside the cache dropped.

A warp takes a list through one pass of a stable counting sort. ``atomic_scatter`` says why. Compiles once.
"""

import tilelang.language as T
from torch import Tensor

from sparse_attn.tilelang_kernels.primitives.ptx import once
from sparse_attn.tilelang_kernels.primitives.warp import count_bits, warp_scan
from sparse_attn.tilelang_kernels.runtime.jit import portable_jit

BUCKETS = 64  # two for each lane
HELD = 16  # indices that a lane has on their way at once


@T.macro
def _fetch(indices: T.Buffer, token: T.PrimExpr, batch: T.PrimExpr, held: T.Buffer) -> None:
    for i in T.unroll(HELD):
        position = once((batch * HELD + i) * 32 + T.get_thread_binding())
        held[i] = T.if_then_else(position < indices.shape[1], indices[token, position], -1)


def _bucket(index: T.PrimExpr, slots: T.PrimExpr, shift: T.PrimExpr) -> T.PrimExpr:
    return once(T.Select(T.And(index >= 0, index < slots), index >> shift, BUCKETS))


@portable_jit
def sort_indices_kernel() -> T.PrimFunc:
    tokens, k = T.dynamic("tokens, k")

    @T.prim_func
    def sort_indices(
        indices: T.Tensor((tokens, k), T.int32),
        ordered: T.Tensor((tokens, k), T.int32),
        counts: T.Tensor((tokens,), T.int32),
        slots: T.int32,
        shift: T.int32,
    ) -> None:
        with T.Kernel(tokens, threads=32) as token:
            places, held = T.alloc_shared((BUCKETS + 1,), T.int32), T.alloc_local((HELD,), T.int32)
            lane, batches = T.get_thread_binding(), T.ceildiv(k, HELD * 32)
            places[lane], places[lane + 32] = 0, 0
            T.sync_warp()
            for batch in T.serial(batches):
                _fetch(indices, token, batch, held)
                for i in T.unroll(HELD):
                    bucket = _bucket(held[i], slots, shift)
                    if bucket < BUCKETS:
                        T.atomic_add(places[bucket], 1)
            T.sync_warp()
            low, high = once(places[2 * lane]), once(places[2 * lane + 1])
            end = warp_scan(low + high)
            places[2 * lane], places[2 * lane + 1] = end - high - low, end - high
            if lane == 31:
                counts[token], places[BUCKETS] = end, end
            for batch in T.serial(batches):
                _fetch(indices, token, batch, held)
                for i in T.unroll(HELD):
                    bucket = _bucket(held[i], slots, shift)
                    alike = once(T.call_extern(T.uint32, "__match_any_sync", T.uint32(0xFFFFFFFF), bucket))
                    T.sync_warp()
                    place = once(places[bucket] + count_bits(alike & (T.uint32(1) << lane) - 1))
                    T.sync_warp()
                    if alike >> lane == 1:
                        places[bucket] = place + 1
                    if place < k:
                        ordered[token, place] = T.Select(bucket < BUCKETS, held[i], -1)

    return sort_indices


def sort_indices(indices: Tensor, slots: int) -> tuple[Tensor, Tensor]:
    """Return the lists, with -1 after the indices in ``[0, slots)``, and how many of those each has."""
    ordered, counts = indices.new_empty(indices.shape), indices.new_empty(len(indices))
    sort_indices_kernel()(indices.contiguous(), ordered, counts, slots, ((slots - 1) // BUCKETS).bit_length())
    return ordered, counts

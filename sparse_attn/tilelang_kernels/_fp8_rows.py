"""How block-sparse attention reads an FP8 cache: rows are widened on their way into shared memory.

So the GEMMs are those of a 16-bit cache, and no card needs FP8 tensor cores.
"""

from typing import Any

import tilelang.language as T
import torch

from sparse_attn.tilelang_kernels import _ptx
from sparse_attn.tilelang_kernels._paging import CHUNK_BYTES, NOWHERE, Place
from sparse_attn.tilelang_kernels._ptx import address, element, once

PRELUDE = (
    _ptx.PRELUDE
    + r"""
__device__ __forceinline__ void load_chunk(void* target, const void* source, bool valid) {
  *static_cast<uint4*>(target) = valid ? *static_cast<const uint4*>(source) : uint4{};
}

__device__ __forceinline__ unsigned scale_fp8_pair_to_half(unsigned short pair, float scale) {
  float2 x = __half22float2(__nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3));
  __half2 y = __floats2half2_rn(x.x * scale, x.y * scale);
  return *reinterpret_cast<unsigned*>(&y);
}

__device__ __forceinline__ void widen_eight(void* target, unsigned a, unsigned b, float scale, bool half) {
  auto pair = [=](unsigned x) { return half ? scale_fp8_pair_to_half(x, scale) : scale_fp8_pair(x, scale); };
  *static_cast<uint4*>(target) = {pair(a), pair(a >> 16), pair(b), pair(b >> 16)};
}
"""
)
ROW_LANES = 4  # that share a row. With more, their stores would meet in the same banks
AT_ONCE = 128  # channels of 32 rows that a warp holds, in 32 registers a lane


def scales(cache: T.Buffer) -> Any:
    """The annotation of a cache's scales. Without any, the kernel takes a number that it ignores."""
    return T.Tensor(cache.shape[:-1], T.float32) if cache.dtype.bits == 8 else T.int32


def scale_at(scales: T.Buffer, place: Place, group: T.PrimExpr) -> T.PrimExpr:
    return once(T.if_then_else(place.exists, scales[place.page, place.offset, group], 0.0))


@T.macro
def widen_rows(
    tile: T.Buffer,
    stage: T.PrimExpr,
    first_row: T.PrimExpr,
    cache: T.Buffer,
    own: T.PrimExpr,
    scale: T.PrimExpr,
) -> None:
    """Like ``_paging.copy_rows``, with a ``scale`` for each row. It returns once it has written."""
    lane, span = T.get_thread_binding() % 32, min(int(tile.shape[2]), AT_ONCE)
    lanes = min(span // CHUNK_BYTES, ROW_LANES)
    pieces, column = span // (lanes * CHUNK_BYTES), lane % lanes * CHUNK_BYTES
    half = tile.dtype == T.dtype(torch.float16)
    held = T.alloc_local((lanes, pieces, 4), T.uint32)
    for first in T.serial(0, tile.shape[2], span):
        for turn in T.unroll(lanes):
            shared = once(T.shfl_sync(own, turn * (32 // lanes) + lane // lanes))
            source = once(T.cast(shared, T.int64) * CHUNK_BYTES + first + column)
            for piece in T.unroll(pieces):
                T.call_extern(
                    "handle",
                    "load_chunk",
                    T.access_ptr(held[turn, piece, 0], "w", 4),
                    address(element(cache, source + piece * lanes * CHUNK_BYTES), CHUNK_BYTES),
                    shared != T.uint32(NOWHERE),
                )
        for turn in T.unroll(lanes):
            row = turn * (32 // lanes) + lane // lanes
            factor = once(T.shfl_sync(scale, row))
            for piece in T.unroll(pieces):
                for eighth in T.unroll(2):
                    at = first + piece * lanes * CHUNK_BYTES + column + 8 * eighth
                    words = held[turn, piece, 2 * eighth], held[turn, piece, 2 * eighth + 1]
                    widened = address(tile[stage, first_row + row, at], 8)
                    T.call_extern("handle", "widen_eight", widened, *words, factor, half)

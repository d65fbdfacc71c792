"""How block-sparse attention reads an FP8 cache: rows are dequantized on their way into shared memory.

So the GEMMs are those of a 16-bit cache, and no GPU needs FP8 tensor cores.
"""

from typing import Any

import tilelang.language as T
import torch

from sparse_attn.tilelang_kernels.primitives import ptx
from sparse_attn.tilelang_kernels.primitives.paging import CHUNK_BYTES, NOWHERE, Place
from sparse_attn.tilelang_kernels.primitives.ptx import address, element, once
from sparse_attn.tilelang_kernels.runtime.jit import read_header

PRELUDE = ptx.PRELUDE + read_header(__file__)
ROW_LANES = 4  # that share a row. With more, their stores would meet in the same banks
AT_ONCE = 128  # channels of 32 rows that a warp holds, in 32 registers a lane


def scales(name: str, cache: T.Buffer) -> Any:
    """The annotation of a cache's scales. Without any, the kernel takes a number that it ignores."""
    strides = T.dynamic(f"{name}_page_stride, {name}_row_stride, {name}_group_stride")
    return T.StridedTensor(cache.shape[:-1], strides, T.float32) if cache.dtype.bits == 8 else T.int32


def scale_at(scales: T.Buffer, place: Place, group: T.PrimExpr) -> T.PrimExpr:
    page = T.cast(place.page, T.int64)
    return once(T.if_then_else(place.exists, scales[page, place.offset, group], 0.0))


@T.macro
def dequantize_rows(
    tile: T.Buffer,
    stage: T.PrimExpr,
    first_row: T.PrimExpr,
    cache: T.Buffer,
    own: T.PrimExpr,
    scale: T.PrimExpr,
) -> None:
    """Like ``paging.copy_rows``, with a ``scale`` for each row. It returns once it has written."""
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
                skipped = piece * lanes * CHUNK_BYTES
                T.call_extern(
                    "handle",
                    "load_chunk",
                    T.access_ptr(held[turn, piece, 0], "w", 4),
                    address(element(cache, source + skipped), CHUNK_BYTES),
                    T.And(shared != T.uint32(NOWHERE), first + skipped + column < cache.shape[-1]),
                )
        for turn in T.unroll(lanes):
            row = turn * (32 // lanes) + lane // lanes
            factor = once(T.shfl_sync(scale, row))
            for piece in T.unroll(pieces):
                for eighth in T.unroll(2):
                    at = first + piece * lanes * CHUNK_BYTES + column + 8 * eighth
                    words = held[turn, piece, 2 * eighth], held[turn, piece, 2 * eighth + 1]
                    target = address(tile[stage, first_row + row, at], 8)
                    T.call_extern("handle", "dequantize_eight", target, *words, factor, half)

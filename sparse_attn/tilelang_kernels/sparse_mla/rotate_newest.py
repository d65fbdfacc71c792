"""RoPE for a decode step: each query is rotated into a copy, and the last key of its window in the cache.

A warp takes one head, or the key, and a lane one pair of channels. Compiles once, for both pairings and both
cache formats.
"""

import tilelang.language as T
import torch
from torch import Tensor

from sparse_attn.layout import KEY_DIM, LATENT_DIM, ROPE_DIM
from sparse_attn.tilelang_kernels.primitives import paging, rope
from sparse_attn.tilelang_kernels.primitives.pdl_cluster import pdl_wait
from sparse_attn.tilelang_kernels.primitives.ptx import element, offset_of, once, when
from sparse_attn.tilelang_kernels.primitives.windows import Windows, bounds
from sparse_attn.tilelang_kernels.runtime.jit import portable_jit
from sparse_attn.tilelang_kernels.runtime.launch import (
    aligned,
    as_table,
    column_count,
    optional,
    without_idle_strides,
)

CHUNK = 8  # bfloat16 values in a 16-byte copy


@portable_jit
def rotate_newest_kernel() -> T.PrimFunc:
    tokens, heads, pages, page_size = T.dynamic("tokens, heads, pages, page_size")
    page_stride, row_stride = T.dynamic("page_stride, row_stride")
    (Starts, Ends), (Cos, Sin), Table = bounds(), rope.tables(tokens), paging.page_table()

    @T.prim_func
    def rotate_newest(
        q: T.Tensor((tokens, heads, KEY_DIM), T.bfloat16),
        keys: T.StridedTensor((pages, page_size, ROPE_DIM), (page_stride, row_stride, 1), T.bfloat16),
        cos: Cos,
        sin: Sin,
        starts: Starts,
        ends: Ends,
        table: Table,
        rotated: T.Tensor((tokens, heads, KEY_DIM), T.bfloat16),
        group: T.int32,
        columns: T.int32,
        interleaved: T.int32,
    ) -> None:
        with T.Kernel(tokens, heads + 1, threads=32) as (token, head):
            lane = T.get_thread_binding()
            first = once(T.Select(interleaved != 0, 2 * lane, lane))
            second = once(first + T.Select(interleaved != 0, 1, ROPE_DIM // 2))
            pdl_wait()
            angle = once(cos[token, lane]), once(sin[token, lane])
            with when(head < heads):
                for at in T.unroll(0, LATENT_DIM, 32 * CHUNK):
                    for i in T.vectorized(CHUNK):
                        rotated[token, head, at + lane * CHUNK + i] = q[token, head, at + lane * CHUNK + i]
                _turn_pair(q, rotated, offset_of(q, token, head, LATENT_DIM), first, second, *angle)
            with when(head == heads):
                start, end = Windows(starts, ends, columns).of(token)
                place = paging.find(table, T.truncdiv(token, group), end - 1, start < end, pages, page_size)
                with when(place.exists):
                    _turn_pair(
                        keys, keys, offset_of(keys, place.page, place.offset, 0), first, second, *angle
                    )

    return rotate_newest


@T.macro
def _turn_pair(
    source: T.Buffer,
    target: T.Buffer,
    row: T.PrimExpr,
    first: T.PrimExpr,
    second: T.PrimExpr,
    cos: T.PrimExpr,
    sin: T.PrimExpr,
) -> None:
    x, y = (
        once(T.cast(element(source, row + first), T.float32)),
        once(T.cast(element(source, row + second), T.float32)),
    )
    target[0, 0, row + first] = rope.turn(x, y, cos, sin, 0)
    target[0, 0, row + second] = rope.turn(y, x, cos, sin, 1)


def rotate_newest(
    q: Tensor,
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    starts: Tensor | None,
    ends: Tensor | None,
    page_table: Tensor | None,
    rotated: Tensor,
) -> None:
    buffer = without_idle_strides(kv if kv.ndim == 3 else kv[:, None]).view(torch.bfloat16)
    angles = (without_idle_strides(part.contiguous()) for part in (cos, sin))
    columns = column_count(buffer, page_table)
    table = as_table(page_table if columns else None, q)  # even an empty window reads a table's first entry
    places = optional(starts, 1, q), optional(ends, 1, q), table
    sizes = len(q) // max(len(table), 1), columns
    rotate_newest_kernel()(
        aligned(q), buffer[..., -ROPE_DIM:], *angles, *places, rotated, *sizes, int(interleaved)
    )

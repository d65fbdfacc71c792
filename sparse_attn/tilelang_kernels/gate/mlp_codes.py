"""A gate's encoder in one launch: ``x @ linear + silu(x @ up) @ down``, saturated to FP8.

A thread block takes 64 tokens of one head, and writes their codes in order or to slots of a cache. A token's
code is the same whatever else is in the batch.
Compiles once per set of widths and dtypes.
"""

from collections.abc import Iterator

import tilelang.language as T
import torch
from torch import Tensor

from sparse_attn.layout import FP8
from sparse_attn.tilelang_kernels.gate.sum_codes import sum_codes_kernel
from sparse_attn.tilelang_kernels.primitives import paging
from sparse_attn.tilelang_kernels.primitives.pdl_cluster import pdl_wait
from sparse_attn.tilelang_kernels.primitives.ptx import (
    PRELUDE,
    copy_async,
    element,
    offset_of,
    once,
    prefetch_line,
    when,
)
from sparse_attn.tilelang_kernels.runtime.jit import Variant, portable_jit
from sparse_attn.tilelang_kernels.runtime.launch import aligned, as_loadable, as_pages

TOKENS = 64
THREADS = 128
CHUNK = 8  # values in a 16-byte copy
LINE = 64  # values in a cache line
MOST = 128  # input channels, or hidden ones, in a GEMM
BY_ROW = T.GemmWarpPolicy.FullRow


def padded_hidden(hidden: int) -> int:
    return hidden + -hidden % CHUNK


def _step(channels: int) -> int:
    return min(MOST, max(16, 1 << (channels - 1).bit_length()))


@T.macro
def _load(
    tile: T.Buffer,
    source: T.Buffer,
    origin: T.PrimExpr,
    row_stride: T.PrimExpr,
    rows: T.PrimExpr,
    columns: T.PrimExpr,
) -> None:
    """Start copying ``rows`` by ``columns`` elements from offset ``origin`` on; the rest is zeros."""
    lanes = tile.shape[1] // CHUNK
    for turn in T.unroll(T.ceildiv(tile.shape[0] * lanes, THREADS)):
        row = (turn * THREADS + T.get_thread_binding()) // lanes
        column = T.get_thread_binding() % lanes * CHUNK
        if row < tile.shape[0]:
            offset = once(origin + T.cast(row, T.int64) * row_stride + column)
            copy_async(tile[row, column], element(source, offset), CHUNK, row < rows and column < columns)


@T.macro
def _prefetch(weights: T.Buffer, head: T.PrimExpr) -> None:
    origin, size = offset_of(weights, head, 0, 0), weights.shape[1] * weights.shape[2]
    for turn in T.serial(T.ceildiv(size, THREADS * LINE)):
        at = T.min((turn * THREADS + T.get_thread_binding()) * LINE, size - 1)
        prefetch_line(element(weights, origin + at))


@portable_jit
def mlp_codes_kernel(
    head_dim: int, hidden: int, width: int, dtype: torch.dtype, code_dtype: torch.dtype
) -> T.PrimFunc:
    tokens, heads, token_stride, head_stride = T.dynamic("tokens, heads, token_stride, head_stride")
    inputs, units, half = _step(head_dim), _step(hidden), T.dtype(dtype)
    pages, page_size = T.dynamic("pages, page_size")
    Codes = paging.cache_with_heads("code", width, T.dtype(code_dtype), (pages, page_size, heads))
    Slots, chunk = paging.slots(), paging.CHUNK_BYTES // code_dtype.itemsize

    @T.prim_func
    def mlp_codes(
        x: T.StridedTensor((tokens, heads, head_dim), (token_stride, head_stride, 1), half),
        linear: T.Tensor((heads, head_dim, width), half),
        up: T.Tensor((heads, head_dim, hidden), half),
        down: T.Tensor((heads, hidden, width), half),
        slots: Slots,
        codes: Codes,
    ) -> None:
        with T.Kernel(T.ceildiv(tokens, TOKENS) * heads, threads=THREADS, prelude=PRELUDE) as block:
            x_shared = T.alloc_shared((TOKENS, inputs), half)
            linear_shared = T.alloc_shared((inputs, width), half)
            up_shared = T.alloc_shared((inputs, units), half)
            down_shared = T.alloc_shared((units, width), half)
            codes_shared = T.alloc_shared((TOKENS, width), T.dtype(code_dtype))
            sums = T.alloc_fragment((TOKENS, units), T.float32)
            activations = T.alloc_fragment((TOKENS, units), half)
            result = T.alloc_fragment((TOKENS, width), T.float32)
            first, head = once(T.truncdiv(block, heads) * TOKENS), once(T.truncmod(block, heads))

            row, own_half = T.get_thread_binding() // 2, T.get_thread_binding() % 2

            with when(tokens <= TOKENS):  # a decode step would else wait for its weights
                _prefetch(up, head)
                _prefetch(linear, head)
                _prefetch(down, head)
            pdl_wait()
            place = paging.find_slot(slots, T.min(first + row, tokens - 1), page_size)
            T.clear(result)
            for unit in T.serial(0, hidden, units):
                T.clear(sums)
                for at in T.serial(0, head_dim, inputs):
                    T.sync_threads()
                    _load(
                        x_shared,
                        x,
                        offset_of(x, first, head, at),
                        token_stride,
                        tokens - first,
                        head_dim - at,
                    )
                    _load(up_shared, up, offset_of(up, head, at, unit), hidden, head_dim - at, hidden - unit)
                    _load(linear_shared, linear, offset_of(linear, head, at, 0), width, head_dim - at, width)
                    if at == 0:
                        _load(down_shared, down, offset_of(down, head, unit, 0), width, hidden - unit, width)
                    T.ptx_wait_group(0)
                    T.sync_threads()
                    T.gemm(x_shared, up_shared, sums, policy=BY_ROW)
                    if unit == 0:
                        T.gemm(x_shared, linear_shared, result, policy=BY_ROW)
                for t, u in T.Parallel(TOKENS, units):
                    activations[t, u] = sums[t, u] * T.sigmoid(sums[t, u])
                T.gemm(activations, down_shared, result, policy=BY_ROW)
            T.copy(result, codes_shared)
            T.sync_threads()
            with when(place.exists and first + row < tokens):
                target = once(T.cast(paging.row_address(codes, place, head), T.int64))
                for turn in T.serial(T.ceildiv(width // chunk, 2)):
                    at = once((2 * turn + own_half) % (width // chunk))
                    for i in T.vectorized(chunk):
                        codes[0, 0, 0, (target + at) * chunk + i] = codes_shared[row, at * chunk + i]

    return mlp_codes


def variants(
    head_dim: int, hidden: int, width: int, dtype: torch.dtype, *, summed: bool
) -> Iterator[Variant]:
    """Yield what ``mlp_codes`` launches. The codes are ``summed`` over the heads if it has weights."""
    yield mlp_codes_kernel(head_dim, padded_hidden(hidden), width, dtype, torch.float32 if summed else FP8)
    if summed:
        yield sum_codes_kernel(width)


def mlp_codes(
    x: Tensor, linear: Tensor, up: Tensor, down: Tensor, weights: Tensor | None, codes: Tensor
) -> None:
    each = codes if weights is None else weights.new_empty(*x.shape[:2], codes.shape[2])
    store_mlp_codes(x, linear, up, down, x.new_empty(0, dtype=torch.int64), each[None])
    if weights is not None:
        sum_codes_kernel(codes.shape[2])(each, weights.contiguous(), codes)


def store_mlp_codes(
    x: Tensor, linear: Tensor, up: Tensor, down: Tensor, slots: Tensor, pages: Tensor
) -> None:
    if spare := padded_hidden(up.shape[2]) - up.shape[2]:  # units that add nothing
        up, down = torch.nn.functional.pad(up, (0, spare)), torch.nn.functional.pad(down, (0, 0, 0, spare))
    kernel = mlp_codes_kernel(up.shape[1], up.shape[2], down.shape[2], x.dtype, pages.dtype)
    weights = aligned(linear), aligned(up), aligned(down)
    kernel(as_loadable(x), *weights, slots.contiguous(), as_pages("codes", pages, True))

"""Llama's RoPE of queries and keys in one launch, with every rounding that PyTorch's ops make.

A row is one head of one token, and the queries' rows come before the keys'. A thread takes eight channels of
a row's first half, and their partners in the second. Compiles once per width and dtype.
"""

import math

import tilelang.language as T
import torch
from torch import Tensor

from sparse_attn.tilelang_kernels.primitives.pdl_cluster import pdl_wait
from sparse_attn.tilelang_kernels.primitives.ptx import once
from sparse_attn.tilelang_kernels.runtime.jit import portable_jit
from sparse_attn.tilelang_kernels.runtime.launch import as_rows

THREADS = 256
VECTOR = 8


def _product(first: T.PrimExpr, second: T.PrimExpr) -> T.PrimExpr:
    return T.cast(T.cast(T.cast(first, T.float32) * T.cast(second, T.float32), first.dtype), T.float32)


@T.macro
def _load(rows: T.Buffer, row: T.PrimExpr, first: T.PrimExpr, halves: T.Buffer) -> None:
    for half in T.unroll(2):
        for i in T.vectorized(VECTOR):
            halves[half, i] = rows[T.cast(row, T.int64), half * (rows.shape[1] // 2) + first + i]


@T.macro
def _rotate(
    rows: T.Buffer, row: T.PrimExpr, heads: T.PrimExpr, cos: T.Buffer, sin: T.Buffer, rotated: T.Buffer
) -> None:
    own, own_cos, own_sin, result = (T.alloc_local((2, VECTOR), rows.dtype) for _ in range(4))
    first = T.get_thread_binding() % (rows.shape[1] // (2 * VECTOR)) * VECTOR
    position = once(T.truncmod(T.truncdiv(row, heads), cos.shape[0]))
    _load(rows, row, first, own)
    _load(cos, position, first, own_cos)
    _load(sin, position, first, own_sin)
    for i in T.unroll(VECTOR):
        result[0, i] = _product(own[0, i], own_cos[0, i]) - _product(own[1, i], own_sin[0, i])
        result[1, i] = _product(own[1, i], own_cos[1, i]) + _product(own[0, i], own_sin[1, i])
    for half in T.unroll(2):
        for i in T.vectorized(VECTOR):
            rotated[T.cast(row, T.int64), half * (rows.shape[1] // 2) + first + i] = result[half, i]


def _block_rows(width: int) -> int:
    return THREADS // (width // (2 * VECTOR))


@portable_jit
def rotate_heads_kernel(width: int, dtype: torch.dtype) -> T.PrimFunc:
    query_rows, key_rows, positions = T.dynamic("query_rows, key_rows, positions")
    half, lanes = T.dtype(dtype), width // (2 * VECTOR)

    @T.prim_func
    def rotate_heads(
        q: T.Tensor((query_rows, width), half),
        keys: T.Tensor((key_rows, width), half),
        cos: T.Tensor((positions, width), half),
        sin: T.Tensor((positions, width), half),
        rotated_q: T.Tensor((query_rows, width), half),
        rotated_keys: T.Tensor((key_rows, width), half),
        heads: T.int32,
        groups: T.int32,
        blocks: T.int32,
    ) -> None:
        with T.Kernel(blocks, threads=_block_rows(width) * lanes) as block:
            row = once(block * _block_rows(width) + T.get_thread_binding() // lanes)
            pdl_wait()
            if row < query_rows:
                _rotate(q, row, heads, cos, sin, rotated_q)
            elif row - query_rows < key_rows:
                _rotate(keys, once(row - query_rows), groups, cos, sin, rotated_keys)

    return rotate_heads


def rotate_heads(
    q: Tensor, keys: Tensor, cos: Tensor, sin: Tensor, rotated_q: Tensor, rotated_keys: Tensor
) -> None:
    width, rows = q.shape[3], [as_rows(tensor) for tensor in (q, keys, cos, sin, rotated_q, rotated_keys)]
    blocks = math.ceil((rows[0].shape[0] + rows[1].shape[0]) / _block_rows(width))
    rotate_heads_kernel(width, q.dtype)(*rows, q.shape[2], keys.shape[2], blocks)

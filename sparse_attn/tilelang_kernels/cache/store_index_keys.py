"""The indexer's preprocessing in one launch: the key's norm, then RoPE, Hadamard and FP8 for key and
queries alike, and the key's cache write.

A token has a row for each query head and one for its key. A thread holds 16 neighbouring values of a row.
Values are rounded wherever the layer's PyTorch code rounds them. Compiles once per width, dtypes and pairing.
"""

import tilelang.language as T
import torch
from torch import Tensor

from sparse_attn.layout import FP8, ROPE_DIM
from sparse_attn.tilelang_kernels.cache.act_quant import PER_THREAD, scale_to_fp8_range
from sparse_attn.tilelang_kernels.primitives import paging, rope
from sparse_attn.tilelang_kernels.primitives.hadamard import hadamard
from sparse_attn.tilelang_kernels.primitives.pdl_cluster import pdl_wait
from sparse_attn.tilelang_kernels.primitives.ptx import PRELUDE, once, when
from sparse_attn.tilelang_kernels.runtime.jit import portable_jit
from sparse_attn.tilelang_kernels.runtime.launch import aligned, without_idle_strides

THREADS = 128


def _row_mean(terms: list[T.PrimExpr], lanes: int) -> T.PrimExpr:
    total = once(sum(terms))
    for step in range(lanes.bit_length() - 1):
        total = once(total + T.shfl_xor(total, 1 << step))
    return once(total / (lanes * PER_THREAD))


@T.macro
def _rotate(
    values: T.Buffer, cos: T.Buffer, sin: T.Buffer, token: T.PrimExpr, lane: T.PrimExpr, interleaved: bool
) -> None:
    """Rotate the row's first 64 channels, which its first four lanes hold."""
    partners = T.alloc_local((PER_THREAD,), T.float32)
    for i in T.unroll(PER_THREAD):
        partners[i] = values[i ^ 1] if interleaved else T.shfl_xor(values[i], 2)
    with when(lane < ROPE_DIM // PER_THREAD):
        for i in T.unroll(PER_THREAD):
            pair, place = (lane * 8 + i // 2, i % 2) if interleaved else (lane % 2 * 16 + i, lane // 2)
            values[i] = rope.turn(values[i], partners[i], cos[token, pair], sin[token, pair], place)


@portable_jit
def store_index_keys_kernel(
    width: int, dtype: torch.dtype, weight_dtype: torch.dtype, interleaved: bool
) -> T.PrimFunc:
    tokens, queries, kept, pages, page_size = T.dynamic("tokens, queries, kept, pages, page_size")
    page_stride, scale_stride = T.dynamic("page_stride, scale_stride")
    real, lanes = T.dtype(dtype), width // PER_THREAD
    Cos, Sin = rope.tables(tokens)

    @T.prim_func
    def store_index_keys(
        keys: T.Tensor((tokens, width), real),
        gain: T.Tensor((width,), real),
        bias: T.Tensor((width,), real),
        q: T.Tensor((queries, width), real),
        weights: T.Tensor((queries,), T.dtype(weight_dtype)),
        cos: Cos,
        sin: Sin,
        slots: T.Tensor((tokens,), T.int64),
        buffer: T.StridedTensor((pages, page_size, width), (page_stride, width, 1), T.float8_e4m3fn),
        buffer_scales: T.StridedTensor((pages, page_size), (scale_stride, 1), T.float32),
        rotated_keys: T.Tensor((tokens, width), real),
        rotated_q: T.Tensor((kept, width), real),
        quantized_q: T.Tensor((queries, width), T.float8_e4m3fn),
        scaled_weights: T.Tensor((queries,), T.float32),
        heads: T.int32,
        eps: T.float32,
    ) -> None:
        with T.Kernel(
            T.ceildiv(queries + tokens, THREADS // lanes), threads=THREADS, prelude=PRELUDE
        ) as block:
            values, scale = T.alloc_local((PER_THREAD,), T.float32), T.alloc_var(T.float32)
            lane = T.get_thread_binding() % lanes
            first = lane * PER_THREAD
            # Threads past the end repeat the last key, so that whole warps reach the shuffles.
            row = once(
                T.min(block * (THREADS // lanes) + T.get_thread_binding() // lanes, queries + tokens - 1)
            )
            is_key = once(row >= queries)
            token = once(T.if_then_else(is_key, row - queries, T.truncdiv(row, T.max(heads, 1))))
            pdl_wait()
            if is_key:
                for i in T.vectorized(PER_THREAD):
                    values[i] = keys[token, first + i]
            else:
                for i in T.vectorized(PER_THREAD):
                    values[i] = q[row, first + i]
            with when((block + 1) * (THREADS // lanes) > queries):
                mean = _row_mean([values[i] for i in range(PER_THREAD)], lanes)
                variance = _row_mean(
                    [(values[i] - mean) * (values[i] - mean) for i in range(PER_THREAD)], lanes
                )
                factor = once(T.rsqrt(variance + eps))
                with when(is_key):
                    for i in T.unroll(PER_THREAD):
                        own_gain = T.cast(gain[first + i], T.float32)
                        own_bias = T.cast(bias[first + i], T.float32)
                        values[i] = rope.rounded((values[i] - mean) * factor * own_gain + own_bias, real)
            _rotate(values, cos, sin, token, lane, interleaved)
            for i in T.unroll(PER_THREAD):
                values[i] = rope.rounded(values[i], real)
            if is_key:
                for i in T.vectorized(PER_THREAD):
                    rotated_keys[token, first + i] = values[i]
            elif kept > 0:
                for i in T.vectorized(PER_THREAD):
                    rotated_q[row, first + i] = values[i]

            hadamard(values, width)
            for i in T.unroll(PER_THREAD):
                values[i] = rope.rounded(values[i] * width**-0.5, real)
            scale_to_fp8_range(values, scale, lanes, True)
            if is_key:
                place = paging.find_slot(slots, token, page_size)
                with when(place.exists):
                    page = once(T.cast(place.page, T.int64))
                    for i in T.unroll(PER_THREAD):
                        buffer[page, place.offset, first + i] = values[i]
                    buffer_scales[page, place.offset] = scale
            else:
                for i in T.vectorized(PER_THREAD):
                    quantized_q[row, first + i] = values[i]
                scaled_weights[row] = T.cast(weights[row], T.float32) * scale

    return store_index_keys


def store_index_keys(
    keys: Tensor,
    gain: Tensor,
    bias: Tensor,
    eps: float,
    q: Tensor,
    weights: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    keep_q: bool,
    slots: Tensor,
    buffer: Tensor,
    buffer_scales: Tensor,
    rotated_keys: Tensor,
    rotated_q: Tensor,
    quantized_q: Tensor,
    scaled_weights: Tensor,
) -> None:
    _, heads, width = q.shape
    store_index_keys_kernel(width, keys.dtype, weights.dtype, interleaved)(
        *map(aligned, (keys, gain, bias, q.flatten(0, 1), weights.flatten())),
        *map(without_idle_strides, (cos, sin)),
        slots.contiguous(),
        buffer.view(FP8),
        buffer_scales,
        *(result.flatten(0, 1) for result in (rotated_keys, rotated_q, quantized_q, scaled_weights)),
        heads,
        eps,
    )

"""Attention's preprocessing in one launch: the latent's norm, RoPE of key and queries, and the cache write.

A token has a thread block for each 32 heads, and one more for its key. Values are rounded wherever the
layer's PyTorch code rounds them. Compiles once per dtype and cache format.
"""

import tilelang.language as T
import torch
from torch import Tensor

from sparse_attn.layout import KEY_DIM, LATENT_DIM, ROPE_DIM
from sparse_attn.tilelang_kernels.cache.act_quant import PER_THREAD
from sparse_attn.tilelang_kernels.cache.packed_kv import Fields, fields_of, pack_latent, split_fields
from sparse_attn.tilelang_kernels.primitives import rope
from sparse_attn.tilelang_kernels.primitives.pdl_cluster import pdl_wait
from sparse_attn.tilelang_kernels.primitives.ptx import PRELUDE, once, when
from sparse_attn.tilelang_kernels.runtime.jit import portable_jit
from sparse_attn.tilelang_kernels.runtime.launch import aligned, without_idle_strides

WARPS, WARP_HEADS = 4, 8


def _plain_fields(rows: T.PrimExpr) -> Fields:
    latent, rotated = (T.StridedTensor((rows, n), (KEY_DIM, 1), T.bfloat16) for n in (LATENT_DIM, ROPE_DIM))
    return Fields(latent, T.Tensor((T.dynamic("no_scales"),), T.float32), rotated)


def _heads(name: str, tokens: T.PrimExpr, heads: T.PrimExpr, dtype: T.dtype) -> T.Buffer:
    strides = T.dynamic(f"{name}_token_stride, {name}_head_stride")
    return T.StridedTensor((tokens, heads, ROPE_DIM), (*strides, 1), dtype)


@portable_jit
def store_latents_kernel(dtype: torch.dtype, packed: bool) -> T.PrimFunc:
    tokens, heads, rows = T.dynamic("tokens, heads, rows")
    real, fields = T.dtype(dtype), fields_of(rows) if packed else _plain_fields(rows)
    Cos, Sin = rope.tables(tokens)
    Source, Target = _heads("source", tokens, heads, real), _heads("target", tokens, heads, real)

    @T.prim_func
    def store_latents(
        projected: T.Tensor((tokens, KEY_DIM), real),
        gain: T.Tensor((LATENT_DIM,), real),
        q: Source,
        cos: Cos,
        sin: Sin,
        slots: T.Tensor((tokens,), T.int64),
        rotated_q: Target,
        latent: fields.latent,
        scales: fields.scales,
        rotated: fields.rope,
        keys: T.Tensor((tokens, KEY_DIM), T.bfloat16),
        eps: T.float32,
        interleaved: T.int32,
    ) -> None:
        parts = 1 + T.ceildiv(heads, WARPS * WARP_HEADS)
        with T.Kernel(tokens, parts, threads=32 * WARPS, prelude=PRELUDE) as (token, part):
            warp, lane = T.get_thread_binding() // 32, T.get_thread_binding() % 32
            channels = [once(T.Select(interleaved != 0, 2 * lane + i, lane + 32 * i)) for i in range(2)]
            pairs, values = T.alloc_local((WARP_HEADS, 2), T.float32), T.alloc_local((PER_THREAD,), T.float32)
            gains = T.alloc_local((PER_THREAD,), T.float32)
            pdl_wait()
            angle, slot = (once(cos[token, lane]), once(sin[token, lane])), once(slots[token])
            with when(part > 0):
                first = once(((part - 1) * WARPS + warp) * WARP_HEADS)
                for j in T.unroll(WARP_HEADS):
                    for i in (0, 1):
                        pairs[j, i] = q[token, T.min(first + j, heads - 1), channels[i]]
                for j in T.unroll(WARP_HEADS):
                    for i in (0, 1):
                        if first + j < heads:
                            rotated_q[token, first + j, channels[i]] = rope.turn(
                                pairs[j, i], pairs[j, 1 - i], *angle, i
                            )
            with when(part == 0 and warp == 1):
                for i in (0, 1):
                    pairs[0, i] = projected[token, LATENT_DIM + channels[i]]
                for i in (0, 1):
                    value = once(rope.turn(pairs[0, i], pairs[0, 1 - i], *angle, i))
                    keys[token, LATENT_DIM + channels[i]] = value
                    if slot >= 0:
                        rotated[slot, channels[i]] = value
            with when(part == 0 and warp == 0):
                for i in T.vectorized(PER_THREAD):
                    values[i] = projected[token, lane * PER_THREAD + i]
                for i in T.vectorized(PER_THREAD):
                    gains[i] = gain[lane * PER_THREAD + i]
                squares = once(T.warp_reduce_sum(sum(values[i] * values[i] for i in range(PER_THREAD))))
                factor = once(T.rsqrt(squares / LATENT_DIM + eps))
                for i in T.unroll(PER_THREAD):
                    normed = rope.rounded(rope.rounded(values[i] * factor, real) * gains[i], real)
                    values[i] = rope.rounded(normed, T.bfloat16)
                for i in T.vectorized(PER_THREAD):
                    keys[token, lane * PER_THREAD + i] = values[i]
                with when(slot >= 0):
                    if packed:
                        pack_latent(values, latent, scales, slot, False)
                    else:
                        for i in T.vectorized(PER_THREAD):
                            latent[slot, lane * PER_THREAD + i] = values[i]

    return store_latents


def store_latents(
    projected: Tensor,
    gain: Tensor,
    eps: float,
    q: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    slots: Tensor,
    rotated_q: Tensor,
    buffer: Tensor,
    keys: Tensor,
) -> None:
    rows, packed = buffer.flatten(0, 1), buffer.dtype == torch.uint8
    fields = split_fields(rows) if packed else (rows[:, :LATENT_DIM], cos.new_empty(0), rows[:, LATENT_DIM:])
    q, rotated_q, cos, sin = map(without_idle_strides, (q, rotated_q, cos, sin))
    inputs = aligned(projected), aligned(gain), q, cos, sin, slots.contiguous()
    store_latents_kernel(projected.dtype, packed)(*inputs, rotated_q, *fields, keys, eps, int(interleaved))

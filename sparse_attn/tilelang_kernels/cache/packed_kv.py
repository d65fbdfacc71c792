"""Packing latents into 656-byte cache rows and back, bit-equal to the reference. A warp takes a row."""

from typing import NamedTuple

import tilelang.language as T
import torch
from torch import Tensor

from sparse_attn.layout import KEY_DIM, LATENT_DIM, PACKED_BYTES, ROPE_AT, ROPE_DIM, SCALE_BLOCK, SCALES_AT
from sparse_attn.tilelang_kernels.cache.act_quant import PER_THREAD, scale_to_fp8_range
from sparse_attn.tilelang_kernels.primitives.ptx import PRELUDE
from sparse_attn.tilelang_kernels.runtime.jit import portable_jit
from sparse_attn.tilelang_kernels.runtime.launch import aligned

ROWS = 4
LANES = SCALE_BLOCK // PER_THREAD  # that share a scale
ROPE_PER_THREAD = ROPE_DIM // 32


class Fields(NamedTuple):
    """The parts of a packed tensor: the arguments that ``split_fields`` makes."""

    latent: T.Buffer
    scales: T.Buffer
    rope: T.Buffer


def fields_of(rows: T.PrimExpr) -> Fields:
    return Fields(
        T.StridedTensor((rows, LATENT_DIM), (PACKED_BYTES, 1), T.float8_e4m3fn),
        T.StridedTensor((rows, LATENT_DIM // SCALE_BLOCK), (PACKED_BYTES // 4, 1), T.float32),
        T.StridedTensor((rows, ROPE_DIM), (PACKED_BYTES // 2, 1), T.bfloat16),
    )


def split_fields(packed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    rows = packed.view(-1, PACKED_BYTES)
    latent, scales, rope = rows.tensor_split((SCALES_AT, ROPE_AT), dim=1)
    return latent.view(torch.float8_e4m3fn), scales.view(torch.float32), rope.view(torch.bfloat16)


@T.macro
def pack_latent(
    values: T.Buffer, latent: T.Buffer, scales: T.Buffer, row: T.PrimExpr, power_of_two: bool
) -> None:
    """Quantise the latent that a warp holds in ``values`` into ``row`` of a packed tensor's fields."""
    lane, scale = T.get_thread_binding() % 32, T.alloc_var(T.float32)
    scale_to_fp8_range(values, scale, LANES, power_of_two)
    for i in T.vectorized(PER_THREAD):
        latent[row, lane * PER_THREAD + i] = values[i]
    if lane % LANES == 0:
        scales[row, lane // LANES] = scale


@portable_jit
def pack_kv_kernel(dtype: torch.dtype, power_of_two: bool) -> T.PrimFunc:
    rows = T.dynamic("rows")
    fields = fields_of(rows)

    @T.prim_func
    def pack_kv(
        kv: T.Tensor((rows, KEY_DIM), T.dtype(dtype)),
        latent: fields.latent,
        scales: fields.scales,
        rope: fields.rope,
    ) -> None:
        with T.Kernel(T.ceildiv(rows, ROWS), threads=32 * ROWS, prelude=PRELUDE) as block:
            row, lane = block * ROWS + T.get_thread_binding() // 32, T.get_thread_binding() % 32
            values = T.alloc_local((PER_THREAD,), T.float32)
            if row < rows:
                for i in T.vectorized(PER_THREAD):
                    values[i] = kv[row, lane * PER_THREAD + i]
                pack_latent(values, latent, scales, row, power_of_two)
                for i in T.unroll(ROPE_PER_THREAD):
                    rope[row, i * 32 + lane] = T.cast(kv[row, LATENT_DIM + i * 32 + lane], T.float32)

    return pack_kv


@portable_jit
def unpack_kv_kernel() -> T.PrimFunc:
    rows = T.dynamic("rows")
    fields = fields_of(rows)

    @T.prim_func
    def unpack_kv(
        latent: fields.latent,
        scales: fields.scales,
        rope: fields.rope,
        kv: T.Tensor((rows, KEY_DIM), T.bfloat16),
    ) -> None:
        with T.Kernel(T.ceildiv(rows, ROWS), threads=32 * ROWS) as block:
            row, lane = block * ROWS + T.get_thread_binding() // 32, T.get_thread_binding() % 32
            values = T.alloc_local((PER_THREAD,), T.float32)
            if row < rows:
                for i in T.vectorized(PER_THREAD):
                    values[i] = latent[row, lane * PER_THREAD + i]
                for i in T.unroll(PER_THREAD):
                    values[i] *= scales[row, lane // LANES]
                for i in T.vectorized(PER_THREAD):
                    kv[row, lane * PER_THREAD + i] = values[i]
                for i in T.unroll(ROPE_PER_THREAD):
                    kv[row, LATENT_DIM + i * 32 + lane] = rope[row, i * 32 + lane]

    return unpack_kv


def pack_kv(kv: Tensor, power_of_two: bool, dtype: torch.dtype, packed: Tensor) -> None:
    pack_kv_kernel(kv.dtype, power_of_two)(aligned(kv).view(-1, KEY_DIM), *split_fields(packed))


def unpack_kv(packed: Tensor, kv: Tensor) -> None:
    unpack_kv_kernel()(*split_fields(aligned(packed)), kv.view(-1, KEY_DIM))

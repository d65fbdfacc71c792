"""The merge of partial attention results, weighted by their LSEs: the second half of a split decode.

A thread owns four channels of one (token, head) row. It loads ``GROUP`` parts at once, because a small
batch is bound by latency. Compiles once per width and pair of dtypes.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import tilelang.language as T
import torch
from torch import Tensor

from sparse_attn.tilelang_kernels._compile import portable_jit
from sparse_attn.tilelang_kernels._launch import aligned, has_dependent_launch
from sparse_attn.tilelang_kernels._ptx import once

THREADS = 128
GROUP = 16
LOWEST = torch.finfo(torch.float32).min


@portable_jit
def merge_attention_kernel(
    width: int, part_dtype: torch.dtype, dtype: torch.dtype, dependent_launch: bool
) -> T.PrimFunc:
    parts, rows = T.dynamic("parts"), T.dynamic("rows")
    vector = math.gcd(width, 4)

    @T.prim_func
    def merge_attention(
        outs: T.Tensor((parts, rows, width), T.dtype(part_dtype)),
        lses: T.Tensor((parts, rows), T.float32),
        out: T.Tensor((rows, width), T.dtype(dtype)),
        lse: T.Tensor((rows,), T.float32),
    ) -> None:
        with T.Kernel(rows, T.ceildiv(width, THREADS * vector), threads=THREADS) as (row, piece):
            first = (piece * THREADS + T.get_thread_binding()) * vector
            part_lse = T.alloc_local((GROUP,), T.float32)
            part_out = T.alloc_local((GROUP, vector), T.dtype(part_dtype))
            merged = T.alloc_local((vector,), T.float32)
            peak = T.alloc_var(T.float32, init=LOWEST)
            new_peak = T.alloc_var(T.float32, init=LOWEST)
            total = T.alloc_var(T.float32, init=0.0)
            T.clear(merged)
            if dependent_launch:
                T.pdl_sync()
            if first < width:
                for group in T.serial(T.ceildiv(parts, GROUP)):
                    for p in T.unroll(GROUP):
                        part_lse[p] = -T.infinity(T.float32)
                        if group * GROUP + p < parts:
                            part_lse[p] = lses[group * GROUP + p, row]
                            for i in T.vectorized(vector):
                                part_out[p, i] = outs[group * GROUP + p, row, first + i]
                    for p in T.unroll(GROUP):
                        new_peak = T.max(new_peak, part_lse[p])
                    rescale = T.exp(peak - new_peak)
                    total *= rescale
                    for i in T.unroll(vector):
                        merged[i] *= rescale
                    peak = new_peak
                    for p in T.unroll(GROUP):
                        if part_lse[p] != -T.infinity(T.float32):  # an empty part may hold anything
                            weight = once(T.exp(part_lse[p] - peak))
                            total += weight
                            for i in T.unroll(vector):
                                merged[i] += weight * T.cast(part_out[p, i], T.float32)
                for i in T.vectorized(vector):
                    out[row, first + i] = merged[i] / T.max(total, 1.0)  # total is 0, or 1 at least
                if first == 0:
                    lse[row] = peak + T.log(total)

    return merge_attention


def merge_attention(outs: Tensor, lses: Tensor, out: Tensor, lse: Tensor) -> None:
    parts, width = len(outs), outs.shape[-1]
    kernel = merge_attention_kernel(width, outs.dtype, out.dtype, has_dependent_launch(out.device))
    kernel(
        aligned(outs).view(parts, -1, width),
        lses.contiguous().view(parts, -1),
        out.view(-1, width),
        lse.view(-1),
    )


@contextmanager
def split_results(out: Tensor, lse: Tensor, splits: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield what a kernel of ``splits`` parts writes to, and then merge that into ``out`` and ``lse``."""
    if splits == 1:
        yield out[None], lse[None]
    else:
        parts = lse.new_empty(splits, *out.shape), lse.new_empty(splits, *lse.shape)
        yield parts
        merge_attention(*parts, out, lse)

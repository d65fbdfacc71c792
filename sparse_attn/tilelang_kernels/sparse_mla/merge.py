"""The merge of partial attention results, weighted by their LSEs: the second half of a split decode.

A thread owns four channels of one (token, head) row. A small batch is bound by latency, so the thread loads
``GROUP`` parts at once, and many parts are dealt to several ``ways``, which meet in shared memory.
Compiles once per width, pair of dtypes and number of ways.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import tilelang.language as T
import torch
from torch import Tensor

from sparse_attn.tilelang_kernels.primitives import lse_merge
from sparse_attn.tilelang_kernels.primitives.pdl_cluster import pdl_wait
from sparse_attn.tilelang_kernels.primitives.ptx import PRELUDE, once, when
from sparse_attn.tilelang_kernels.runtime.jit import Variant, portable_jit
from sparse_attn.tilelang_kernels.runtime.launch import aligned
from sparse_attn.tilelang_kernels.sparse_mla import sinks

THREADS = 128
GROUP = 8
WAYS = (1, 4)
PARTS_AT_ONCE = GROUP * WAYS[-1]


@portable_jit
def merge_attention_kernel(
    width: int,
    part_dtype: torch.dtype,
    dtype: torch.dtype,
    ways: int,
    mark_empty: bool = False,
    with_sinks: bool = False,
) -> T.PrimFunc:
    """See ``sinks`` for ``mark_empty``. ``with_sinks``, the rows go through all heads in turn."""
    SinkLogits = sinks.annotation() if with_sinks else T.int32
    parts, rows = T.dynamic("parts"), T.dynamic("rows")
    vector, lanes = math.gcd(width, 4), THREADS // ways
    pieces = width // vector  # of a row

    @T.prim_func
    def merge_attention(
        outs: T.Tensor((parts, rows, width), T.dtype(part_dtype)),
        lses: T.Tensor((parts, rows), T.float32),
        out: T.Tensor((rows, width), T.dtype(dtype)),
        lse: T.Tensor((rows,), T.float32),
        sink_logits: SinkLogits,
        blocks: T.int32,
    ) -> None:
        with T.Kernel(blocks, threads=THREADS, prelude=PRELUDE) as block:
            T.annotate_min_blocks_per_sm(8)
            way, lane = T.get_thread_binding() // lanes, T.get_thread_binding() % lanes
            piece = once(T.cast(block, T.int64) * lanes + lane)
            # Threads past the end repeat the last row.
            row, first = once(T.min(piece // pieces, rows - 1)), T.cast(piece % pieces, T.int32) * vector
            part_lses, values = T.alloc_local((GROUP,), T.float32), T.alloc_local((GROUP, vector), T.float32)
            merged = lse_merge.begin(vector)
            own_sinks = sinks.Sinks(sink_logits if with_sinks else None, int(mark_empty))
            head = T.truncmod(T.cast(row, T.int32), SinkLogits.shape[0]) if with_sinks else 0
            sinks.prefetch(own_sinks, head)
            pdl_wait()
            for group in T.serial(T.ceildiv(parts - way, GROUP * ways)):
                for p in T.unroll(GROUP):
                    part = (group * GROUP + p) * ways + way
                    part_lses[p] = T.if_then_else(part < parts, lses[part, row], -T.infinity(T.float32))
                    if part < parts:
                        for i in T.vectorized(vector):
                            values[p, i] = outs[part, row, first + i]
                lse_merge.add(merged, part_lses, values)
            if ways > 1:
                shared = T.alloc_shared((ways, vector + 1, lanes), T.float32)
                part_lses = T.alloc_local((ways,), T.float32)
                values = T.alloc_local((ways, vector), T.float32)
                lse_merge.finish(merged)
                for i in T.unroll(vector):
                    shared[way, i, lane] = merged.values[i]
                shared[way, vector, lane] = merged.lse
                T.sync_threads()
                for other in T.unroll(ways):
                    for i in T.unroll(vector):
                        values[other, i] = shared[other, i, lane]
                    part_lses[other] = shared[other, vector, lane]
                merged = lse_merge.begin(vector)
                lse_merge.add(merged, part_lses, values)
            with when(way == 0):
                lse_merge.finish(merged)
                sinks.apply_to_merged(own_sinks, merged, head)
                for i in T.vectorized(vector):
                    out[row, first + i] = merged.values[i]
                with when(first == 0):
                    lse[row] = sinks.final_lse(own_sinks, head, merged.lse)

    return merge_attention


def variants(
    width: int,
    dtype: torch.dtype,
    *,
    part_dtype: torch.dtype = torch.float32,
    mark_empty: bool = False,
    with_sinks: bool = False,
) -> Iterator[Variant]:
    """Yield what ``merge_attention`` can launch. The parts of ``split_results`` are float32."""
    for ways in WAYS:
        yield merge_attention_kernel(width, part_dtype, dtype, ways, mark_empty, with_sinks)


def merge_attention(
    outs: Tensor,
    lses: Tensor,
    out: Tensor,
    lse: Tensor,
    mark_empty: bool = False,
    sink_logits: Tensor | None = None,
) -> None:
    parts, width = len(outs), outs.shape[-1]
    ways = WAYS[parts > GROUP]
    merge_attention_kernel(width, outs.dtype, out.dtype, ways, mark_empty, sink_logits is not None)(
        aligned(outs).view(parts, -1, width),
        lses.contiguous().view(parts, -1),
        out.view(-1, width),
        lse.view(-1),
        0 if sink_logits is None else sink_logits,
        math.ceil(out.numel() // math.gcd(width, 4) * ways / THREADS),
    )


@contextmanager
def split_results(
    out: Tensor, lse: Tensor, splits: int, mark_empty: bool = False, sink_logits: Tensor | None = None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield what a kernel of ``splits`` parts writes to, and then merge that into ``out`` and ``lse``.

    ``mark_empty`` and ``sink_logits`` are for that merge: a kernel of one part applies them itself.
    """
    if splits == 1:
        yield out[None], lse[None]
    else:
        parts = lse.new_empty(splits, *out.shape), lse.new_empty(splits, *lse.shape)
        yield parts
        merge_attention(*parts, out, lse, mark_empty, sink_logits)

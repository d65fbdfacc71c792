"""A 16-bit copy of the parts of an FP8 cache that a prefill's queries list.

Many thread blocks of a prefill read each key, and dequantizing it in every one outlasts their GEMMs. So
``mark_listed`` flags the listed stretches of 64 columns, and ``dequantize_marked`` copies those, once.
The first compiles once, and the second once per head width and dtype.
"""

import math
from collections.abc import Iterator

import tilelang.language as T
import torch
from torch import Tensor

from sparse_attn.tilelang_kernels.block_attention import common, fp8_loads
from sparse_attn.tilelang_kernels.block_attention.lists import LOADS, THREADS, WARPS, Lists, annotation
from sparse_attn.tilelang_kernels.block_attention.planning import Call
from sparse_attn.tilelang_kernels.primitives import paging
from sparse_attn.tilelang_kernels.primitives.pdl_cluster import pdl_wait
from sparse_attn.tilelang_kernels.primitives.ptx import element, offset_of, once, when
from sparse_attn.tilelang_kernels.primitives.windows import bounds
from sparse_attn.tilelang_kernels.runtime import launch
from sparse_attn.tilelang_kernels.runtime.jit import Variant, portable_jit

STRETCH = 64
COPY_THREADS = 128
VECTOR = 8


def _marks() -> T.Buffer:
    return T.Tensor(T.dynamic("marked_sequences, marked_groups, stretches"), T.int32)


@portable_jit
def mark_listed_kernel() -> T.PrimFunc:
    Blocks, Marks = annotation(T.dynamic("lists")), _marks()
    (tokens, lists, _), (sequences, groups, stretches) = Blocks.shape, Marks.shape

    @T.prim_func
    def mark_listed(
        blocks: Blocks, starts: bounds()[0], marks: Marks, block_size: T.int32, trailing_padding: T.int32
    ) -> None:
        with T.Kernel(T.ceildiv(tokens, WARPS), lists, threads=THREADS) as (some_queries, own_list):
            lane, query = T.get_thread_binding() % 32, some_queries * WARPS + T.get_thread_binding() // 32
            own_lists, loaded = Lists(blocks, own_list, trailing_padding), T.alloc_local((LOADS,), T.int32)
            sequence = once(T.truncdiv(query, T.truncdiv(tokens, sequences)))
            own = offset_of(marks, sequence, T.truncdiv(own_list * groups, lists), 0)
            columns = once(stretches * STRETCH)
            pdl_wait()
            with when(query < tokens):
                start = once(T.if_then_else(starts.shape[0] > 0, T.clamp(starts[query], 0, columns), 0))
                visible = once(T.truncdiv(columns - start + block_size - 1, block_size))
                position = T.alloc_var(T.int32, init=0)
                while position < own_lists.length:
                    for j in T.unroll(LOADS):
                        loaded[j] = own_lists.read(query, position + j * 32 + lane)
                    for j in T.unroll(LOADS):
                        with when(once(T.And(loaded[j] >= 0, loaded[j] < visible))):
                            column = once(start + loaded[j] * block_size)
                            first = once(column // STRETCH)
                            count = once((T.min(column + block_size, columns) - 1) // STRETCH + 1 - first)
                            for stretch in T.serial(count):
                                if element(marks, own + first + stretch) == 0:  # reads are far cheaper
                                    marks[0, 0, own + first + stretch] = 1
                    position = own_lists.advance(position + 32 * LOADS, loaded[LOADS - 1])

    return mark_listed


@portable_jit
def dequantize_marked_kernel(width: int, dtype: torch.dtype) -> T.PrimFunc:
    """The copies hold some of the cache's groups, from ``first_group`` on."""
    args, Marks = common.signature(width, dtype, partial=False, fp8=True), _marks()
    (sequences, groups, stretches), columns = Marks.shape, T.dynamic("columns")
    vectors = width // VECTOR
    turns = STRETCH * vectors // COPY_THREADS

    @T.prim_func
    def dequantize_marked(
        keys: args.keys,
        values: args.values,
        key_scale: fp8_loads.scales(args.keys),
        value_scale: fp8_loads.scales(args.values),
        table: args.table,
        marks: Marks,
        copies: T.Tensor((2, sequences, columns, groups, width), T.dtype(dtype)),
        first_group: T.int32,
    ) -> None:
        with T.Kernel(stretches * groups, 2, sequences, threads=COPY_THREADS) as (block, side, sequence):
            T.annotate_min_blocks_per_sm(8)
            stretch = once(T.truncdiv(block, groups))
            group = once(block - stretch * groups)
            raw, factors = T.alloc_local((turns, VECTOR), keys.dtype), T.alloc_local((turns,), T.float32)
            scaled, rounded = T.alloc_local((VECTOR,), T.float32), T.alloc_local((VECTOR,), T.dtype(dtype))
            pdl_wait()
            with when(once(marks[sequence, group, stretch] != 0)):
                for which, (cache, scales) in enumerate(((keys, key_scale), (values, value_scale))):
                    with when(side == which):
                        for turn in T.unroll(turns):
                            number = turn * COPY_THREADS + T.get_thread_binding()
                            column = stretch * STRETCH + number // vectors
                            place = paging.find(table, sequence, column, column < columns, *cache.shape[:2])
                            row = offset_of(cache, place.page, place.offset, first_group + group, 0)
                            source = once(row // VECTOR + number % vectors)
                            for i in T.vectorized(VECTOR):
                                raw[turn, i] = element(cache, source * VECTOR + i)
                            factors[turn] = fp8_loads.scale_at(scales, place, first_group + group)
                for turn in T.unroll(turns):
                    number = turn * COPY_THREADS + T.get_thread_binding()
                    column = stretch * STRETCH + number // vectors
                    for i in T.vectorized(VECTOR):
                        scaled[i] = raw[turn, i]
                    for i in T.unroll(VECTOR):  # a page that does not exist reads as zeros
                        scaled[i] = T.Select(factors[turn] == 0, T.float32(0), scaled[i] * factors[turn])
                    common.narrow(rounded, scaled)
                    if column < columns:
                        for i in T.vectorized(VECTOR):
                            copies[side, sequence, column, group, number % vectors * VECTOR + i] = rounded[i]

    return dequantize_marked


def variants(width: int, dtype: torch.dtype) -> Iterator[Variant]:
    """Yield what ``dequantized`` can launch."""
    yield mark_listed_kernel()
    yield dequantize_marked_kernel(width, dtype)


def dequantized(call: Call, key_scale: Tensor, value_scale: Tensor) -> Iterator[tuple[slice, slice, Call]]:
    """Yield some queries, some heads, and their call on a copy of whole sequences, or some groups of one."""
    (tokens, sequences, _), (_, heads, width), groups = call.sizes, call.q.shape, call.keys.shape[2]
    fitting = max(1, launch.SCRATCH_BYTES // (2 * call.columns * width * call.q.element_size()))
    together = math.ceil(groups / math.ceil(groups / fitting))
    shape = 2, min(sequences, max(1, fitting // groups)), call.columns, together, width
    scratch = call.q.new_empty(math.prod(shape))
    for queries, own in launch.row_chunks(tokens, sequences, shape[1] * tokens // sequences):
        some = call.of_queries(queries, own)
        for first in range(0, groups, together):
            stop = min(first + together, groups)
            own_heads = slice(first * heads // groups, stop * heads // groups)
            part = some._replace(q=launch.without_idle_strides(some.q[:, own_heads]))
            if some.blocks is not None:
                part = part._replace(
                    blocks=some.blocks[:, first * call.lists // groups : stop * call.lists // groups]
                )
            marks = _mark(part, stop - first)
            own_shape = 2, len(marks), call.columns, stop - first, width
            copies = scratch[: math.prod(own_shape)].view(own_shape)
            inputs = call.keys, call.values, key_scale, value_scale, part.table
            dequantize_marked_kernel(width, call.q.dtype)(*inputs, marks, copies, first)
            yield queries, own_heads, _on_copies(part, copies)


def _mark(call: Call, groups: int) -> Tensor:
    shape = call.sizes[1], groups, math.ceil(call.columns / STRETCH)
    if call.blocks is None:
        first = torch.arange(0, call.columns, STRETCH, device=call.q.device)
        start = call.starts.min() if len(call.starts) else 0
        return ((first + STRETCH > start) & (first < call.ends.max())).int().expand(shape).contiguous()
    marks = call.ends.new_zeros(shape)
    mark_listed_kernel()(call.blocks, call.starts, marks, call.block_size, int(call.trailing_padding))
    return marks


def _on_copies(call: Call, copies: Tensor) -> Call:
    """Each sequence's copy is one page."""
    keys, values = (launch.as_pages("a copy of the cache", copy, paged=True) for copy in copies)
    pages = torch.arange(len(keys), dtype=torch.int32, device=keys.device)[:, None] if len(keys) > 1 else None
    return call._replace(keys=keys, values=values, table=launch.as_table(pages, keys))

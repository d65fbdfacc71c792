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
from sparse_attn.tilelang_kernels.block_attention.window_union import bits_between
from sparse_attn.tilelang_kernels.primitives import paging
from sparse_attn.tilelang_kernels.primitives.pdl_cluster import pdl_wait
from sparse_attn.tilelang_kernels.primitives.ptx import element, offset_of, once, set_bits, when
from sparse_attn.tilelang_kernels.primitives.windows import Windows, bounds, query_tile
from sparse_attn.tilelang_kernels.runtime import launch
from sparse_attn.tilelang_kernels.runtime.jit import Variant, portable_jit

STRETCH = 64
MARK_WORDS = 8192  # a bit for each stretch of the longest sequence
MARK_QUERIES = 32  # of a thread block
COPY_THREADS = 128
COPY_STRETCHES = 8  # of a thread block
VECTOR = 8


def _marks() -> T.Buffer:
    """The annotation of a bit for each sequence, group and stretch."""
    return T.Tensor(T.dynamic("marked_sequences, marked_groups, words"), T.int32)


@T.macro
def _mark_columns(
    bitmap: T.Buffer, first: T.PrimExpr, stop: T.PrimExpr, lane: T.PrimExpr, lanes: int
) -> None:
    """Set the bits of the columns ``[first, stop)``. This thread is one of the ``lanes`` that do so."""
    low, high = once(first // STRETCH), once(T.Select(first < stop, T.ceildiv(stop, STRETCH), 0))
    word = T.alloc_var(T.int32, init=low // 32 + lane)
    while word * 32 < high:
        bits = bits_between(low - word * 32, high - word * 32)
        if once(bits & ~bitmap[word] != 0):  # most are set already
            set_bits(bitmap[word], bits)
        word += lanes


@portable_jit
def mark_listed_kernel() -> T.PrimFunc:
    """Lists of length 0 stand for whole windows."""
    Blocks, Marks, (Starts, Ends) = annotation(T.dynamic("lists")), _marks(), bounds()
    (tokens, lists, listed), (sequences, groups, words) = Blocks.shape, Marks.shape

    @T.prim_func
    def mark_listed(
        blocks: Blocks,
        starts: Starts,
        ends: Ends,
        marks: Marks,
        columns: T.int32,
        block_size: T.int32,
        trailing_padding: T.int32,
        tiles: T.int32,
    ) -> None:
        with T.Kernel(tiles, lists, threads=THREADS) as (tile, own_list):
            bitmap = T.alloc_shared((MARK_WORDS,), T.int32)
            own_lists, loaded = Lists(blocks, own_list, trailing_padding), T.alloc_local((LOADS,), T.int32)
            position, thread = T.alloc_var(T.int32), T.get_thread_binding()
            lane, warp = thread % 32, thread // 32
            sequence, first_query, queries = query_tile(
                tile, once(T.truncdiv(tokens, sequences)), MARK_QUERIES
            )
            for turn in T.serial(T.ceildiv(words - thread, THREADS)):
                bitmap[turn * THREADS + thread] = 0
            pdl_wait()
            T.sync_threads()
            for turn in T.serial(T.ceildiv(queries - warp, WARPS)):
                query = once(first_query + turn * WARPS + warp)
                start, end = Windows(starts, ends, columns).of(query)
                with when(listed == 0):
                    _mark_columns(bitmap, start, end, lane, 32)
                # A tile reads a listed block as far as any of its queries sees, which may be past ``end``.
                inside = once(T.truncdiv(columns - start + block_size - 1, block_size))
                position = 0
                while position < listed:
                    for j in T.unroll(LOADS):
                        loaded[j] = own_lists.read(query, position + j * 32 + lane)
                    for j in T.unroll(LOADS):
                        with when(once(T.And(loaded[j] >= 0, loaded[j] < inside))):
                            column = once(start + loaded[j] * block_size)
                            _mark_columns(bitmap, column, once(T.min(column + block_size, columns)), 0, 1)
                    position = own_lists.advance(position + 32 * LOADS, loaded[LOADS - 1])
            T.sync_threads()
            group = once(T.truncdiv(own_list * groups, lists))
            for turn in T.serial(T.ceildiv(words - thread, THREADS)):
                word = once(turn * THREADS + thread)
                if once(bitmap[word] & ~marks[sequence, group, word] != 0):
                    set_bits(marks[sequence, group, word], bitmap[word])

    return mark_listed


@T.macro
def _copy_stretch(
    cache: T.Buffer,
    scales: T.Buffer,
    table: T.Buffer,
    sequence: T.PrimExpr,
    group: T.PrimExpr,
    first_column: T.PrimExpr,
    copies: T.Buffer,
    side: int,
    own_group: T.PrimExpr,
) -> None:
    """Copy keys or values, as ``side`` says, from a ``group`` of the cache to ``own_group`` of the copy."""
    columns, vectors = copies.shape[2], int(copies.shape[4]) // VECTOR
    turns = STRETCH * vectors // COPY_THREADS
    raw, factors = T.alloc_local((turns, VECTOR), cache.dtype), T.alloc_local((turns,), T.float32)
    scaled, rounded = T.alloc_local((VECTOR,), T.float32), T.alloc_local((VECTOR,), copies.dtype)
    for turn in T.unroll(turns):
        number = turn * COPY_THREADS + T.get_thread_binding()
        column = first_column + number // vectors
        place = paging.find(table, sequence, column, column < columns, *cache.shape[:2])
        source = once(offset_of(cache, place.page, place.offset, group, 0) // VECTOR + number % vectors)
        for i in T.vectorized(VECTOR):
            raw[turn, i] = element(cache, source * VECTOR + i)
        factors[turn] = fp8_loads.scale_at(scales, place, group)
    for turn in T.unroll(turns):
        number = turn * COPY_THREADS + T.get_thread_binding()
        column = first_column + number // vectors
        for i in T.vectorized(VECTOR):
            scaled[i] = raw[turn, i]
        for i in T.unroll(VECTOR):  # a page that does not exist reads as zeros
            scaled[i] = T.Select(factors[turn] == 0, T.float32(0), scaled[i] * factors[turn])
        common.narrow(rounded, scaled)
        if column < columns:
            for i in T.vectorized(VECTOR):
                copies[side, sequence, column, own_group, number % vectors * VECTOR + i] = rounded[i]


@portable_jit
def dequantize_marked_kernel(width: int, dtype: torch.dtype) -> T.PrimFunc:
    """The copies hold some of the cache's groups, from ``first_group`` on."""
    args, Marks = common.signature(width, dtype, partial=False, fp8=True), _marks()
    (sequences, groups, words), columns = Marks.shape, T.dynamic("columns")
    per_word = 32 // COPY_STRETCHES

    @T.prim_func
    def dequantize_marked(
        keys: args.keys,
        values: args.values,
        key_scale: fp8_loads.scales("key_scale", args.keys),
        value_scale: fp8_loads.scales("value_scale", args.values),
        table: args.table,
        marks: Marks,
        copies: T.Tensor((2, sequences, columns, groups, width), T.dtype(dtype)),
        first_group: T.int32,
    ) -> None:
        with T.Kernel(words * per_word * groups, 2, sequences, threads=COPY_THREADS) as (
            block,
            side,
            sequence,
        ):
            T.annotate_min_blocks_per_sm(8)
            part = once(T.truncdiv(block, groups))
            group = once(block - part * groups)
            pdl_wait()
            bits = once(marks[sequence, group, part // per_word] >> part % per_word * COPY_STRETCHES)
            for stretch in T.serial(COPY_STRETCHES):
                source = (
                    table,
                    sequence,
                    first_group + group,
                    once((part * COPY_STRETCHES + stretch) * STRETCH),
                )
                with when(once(bits >> stretch & 1 != 0)):
                    with when(side == 0):
                        _copy_stretch(keys, key_scale, *source, copies, 0, group)
                    with when(side == 1):
                        _copy_stretch(values, value_scale, *source, copies, 1, group)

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
    tokens, sequences, _ = call.sizes
    marks = call.ends.new_zeros(sequences, groups, math.ceil(call.columns / (32 * STRETCH)))
    blocks = marks.new_empty(tokens, groups, 0) if call.blocks is None else call.blocks
    tiles = sequences * math.ceil(tokens // sequences / MARK_QUERIES)
    sizes = call.columns, call.block_size, int(call.trailing_padding), tiles
    mark_listed_kernel()(blocks, call.starts, call.ends, marks, *sizes)
    return marks


def _on_copies(call: Call, copies: Tensor) -> Call:
    """Each sequence's copy is one page."""
    keys, values = (launch.as_pages("a copy of the cache", copy, paged=True) for copy in copies)
    pages = torch.arange(len(keys), dtype=torch.int32, device=keys.device)[:, None] if len(keys) > 1 else None
    return call._replace(keys=keys, values=values, table=launch.as_table(pages, keys))

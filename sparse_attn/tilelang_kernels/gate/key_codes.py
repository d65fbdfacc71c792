"""Rotating keys into 4-bit codes, and queries into the FP8 that scores them. See ``reference/keys.py``.

Neighbouring lanes share a head. Both kernels compile once per width and dtype.
"""

import operator
from collections.abc import Callable
from typing import NamedTuple

import tilelang.language as T
import torch
from torch import Tensor

from sparse_attn.layout import CODE_SCALES, FP8, LEVEL_UNIT, LEVELS, MAX_SPREAD, SCALE_SHIFT, coded_channels
from sparse_attn.tilelang_kernels.gate import common
from sparse_attn.tilelang_kernels.gate.common import PRELUDE, UNIT
from sparse_attn.tilelang_kernels.primitives import paging
from sparse_attn.tilelang_kernels.primitives.hadamard import hadamard
from sparse_attn.tilelang_kernels.primitives.pdl_cluster import pdl_wait
from sparse_attn.tilelang_kernels.primitives.ptx import element, offset_of, once, when
from sparse_attn.tilelang_kernels.runtime.jit import portable_jit
from sparse_attn.tilelang_kernels.runtime.launch import as_loadable, as_pages, as_words

THREADS = 128
TOP_LEVEL = int(LEVELS)


class Head(NamedTuple):
    """How lanes share a head of ``width`` channels."""

    width: int

    @property
    def held(self) -> int:
        return UNIT if self.width <= 32 * UNIT else 32

    @property
    def lanes(self) -> int:
        """A power of two, for the shuffles. Spare lanes hold zeros."""
        return 1 << (coded_channels(self.width) // self.held - 1).bit_length()

    def annotation(self, dtype: torch.dtype) -> T.Buffer:
        tokens, heads, token_stride, head_stride = T.dynamic("tokens, heads, token_stride, head_stride")
        return T.StridedTensor((tokens, heads, self.width), (token_stride, head_stride, 1), T.dtype(dtype))

    def thread_blocks(self, x: T.Buffer) -> T.PrimExpr:
        return T.ceildiv(x.shape[0] * x.shape[1], THREADS // self.lanes)

    def locate(self, x: T.Buffer, block: T.PrimExpr) -> tuple[T.PrimExpr, T.PrimExpr, T.PrimExpr]:
        """Return a thread's token, head and first channel. Threads past the end repeat the last head."""
        thread = T.get_thread_binding()
        row = once(T.min(block * (THREADS // self.lanes) + thread // self.lanes, x.shape[0] * x.shape[1] - 1))
        token = once(T.truncdiv(row, x.shape[1]))
        return token, once(row - token * x.shape[1]), thread % self.lanes * self.held

    def reduce(self, terms: list[T.PrimExpr], combine: Callable[..., T.PrimExpr]) -> T.PrimExpr:
        total = terms[0]
        for term in terms[1:]:
            total = combine(total, term)
        for step in range(self.lanes.bit_length() - 1):
            total = once(total)
            total = combine(total, T.shfl_xor(total, 1 << step))
        return once(total)


@T.macro
def _rotate(x: T.Buffer, token: T.PrimExpr, head: T.PrimExpr, first: T.PrimExpr, values: T.Buffer) -> None:
    width = int(x.shape[2])
    run, row = width & -width, once(offset_of(x, token, head, 0) // UNIT)  # so as to load 16 bytes at once
    T.clear(values)
    if first < width:
        for i in T.vectorized(values.shape[0]):
            values[i] = element(x, row * UNIT + (first + i))
    hadamard(values, run)
    for i in T.unroll(values.shape[0]):
        values[i] *= run**-0.5


def _channel_bits(value: T.PrimExpr, channel: int, per_step: T.PrimExpr, scale: T.PrimExpr) -> T.PrimExpr:
    """Return a channel's bits in its word. A ``scale`` that is not -1 rides in the lowest of them."""
    exact, parity = once(T.abs(value) * per_step), once(scale >> channel & 1)
    pairs = T.clamp(T.nearbyint((exact - T.cast(parity, T.float32)) * 0.5), 0.0, float(TOP_LEVEL // 2))
    level = T.cast(T.nearbyint(T.min(exact, float(TOP_LEVEL))), T.int32)
    level = T.Select(scale < 0, level, 2 * T.cast(pairs, T.int32) + parity)
    at = channel % 4 * 8 + channel // 4 * 4
    return level << at | T.cast(value < 0, T.int32) << (at + 7) % 32


@portable_jit
def key_codes_kernel(width: int, dtype: torch.dtype) -> T.PrimFunc:
    shape = Head(width)
    Keys, Slots = shape.annotation(dtype), paging.slots()
    Codes = common.paged_codes(coded_channels(width) // UNIT)
    page_size = Codes.shape[1]

    @T.prim_func
    def key_codes(keys: Keys, slots: Slots, codes: Codes) -> None:
        with T.Kernel(shape.thread_blocks(keys), threads=THREADS) as block:
            values = T.alloc_local((shape.held,), T.float32)
            token, group, first = shape.locate(keys, block)
            pdl_wait()
            place = paging.find_slot(slots, token, page_size)
            _rotate(keys, token, group, first, values)
            largest = shape.reduce([T.abs(values[i]) for i in range(shape.held)], T.max)
            wanted = once(T.cast(T.clamp(largest * (1 / LEVELS / LEVEL_UNIT), *CODE_SCALES), T.float16))
            scale = once(
                T.cast(T.reinterpret(wanted, T.uint16), T.int32) + (1 << SCALE_SHIFT - 1) >> SCALE_SHIFT
            )
            per_step = once(1 / (common.as_float(scale << SCALE_SHIFT) * LEVEL_UNIT))
            with when(place.exists and first < coded_channels(width)):
                row = offset_of(codes, place.page, place.offset, group, first // UNIT)
                for at in tuple(range(0, shape.held, UNIT)):
                    own = -1 if at else once(T.Select(first == 0, scale, -1))
                    word = sum(
                        _channel_bits(values[at + c], c, per_step, T.int32(0) + own) for c in range(UNIT)
                    )
                    codes[0, 0, 0, row + at // UNIT] = word

    return key_codes


@portable_jit
def query_codes_kernel(width: int, dtype: torch.dtype) -> T.PrimFunc:
    shape, channels = Head(width), coded_channels(width)
    Queries, Codes, Table = shape.annotation(dtype), common.paged_codes(channels // UNIT), paging.page_table()
    (tokens, heads, _), (pages, page_size, groups, _) = Queries.shape, Codes.shape

    @T.prim_func
    def query_codes(
        q: Queries,
        codes: Codes,
        ends: T.Tensor((tokens,), T.int32),
        table: Table,
        coded: T.Tensor((tokens, heads, channels), T.float8_e4m3fn),
        scale: T.float32,
        columns: T.int32,
        per_sequence: T.int32,
    ) -> None:
        with T.Kernel(shape.thread_blocks(q), threads=THREADS, prelude=PRELUDE) as block:
            values = T.alloc_local((shape.held,), T.float32)
            token, head, first = shape.locate(q, block)
            group = once(T.truncdiv(head, T.truncdiv(heads, groups)))
            pdl_wait()
            own_column = once(T.clamp(ends[token], 1, columns) - 1)
            _rotate(q, token, head, first, values)
            own = paging.find(table, T.truncdiv(token, per_sequence), own_column, True, pages, page_size)
            row = offset_of(codes, own.page, own.offset, group, 0)
            word = once(T.if_then_else(own.exists, element(codes, row), 0))
            squares = shape.reduce([values[i] * values[i] for i in range(shape.held)], operator.add)
            largest = common.as_float(common.scale_halves(word)) * (LEVELS * LEVEL_UNIT)
            factor = once(scale * (MAX_SPREAD / T.max(T.sqrt(squares) * T.abs(scale) * largest, MAX_SPREAD)))
            if first < channels:
                for i in T.vectorized(shape.held):
                    coded[token, head, first + i] = values[i] * factor  # the cast saturates at 448

    return query_codes


def key_codes(keys: Tensor, codes: Tensor) -> None:
    store_key_codes(keys, keys.new_empty(0, dtype=torch.int64), codes[None])


def store_key_codes(keys: Tensor, slots: Tensor, pages: Tensor) -> None:
    kernel = key_codes_kernel(keys.shape[2], keys.dtype)
    kernel(as_loadable(keys), slots.contiguous(), as_words(as_pages("codes", pages, True)))


def query_codes(q: Tensor, codes: Tensor, ends: Tensor, table: Tensor, scale: float, columns: int) -> Tensor:
    """Return FP8 [T, H, channels]. ``codes`` and ``table`` are as the kernels take them."""
    coded = q.new_empty(*q.shape[:2], coded_channels(q.shape[2]), dtype=FP8)
    kernel = query_codes_kernel(q.shape[2], q.dtype)
    kernel(as_loadable(q), codes, ends, table, coded, scale, columns, len(q) // max(len(table), 1))
    return coded

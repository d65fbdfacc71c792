"""MLA over the latents that a query lists, or over its window.

A program takes one query, a tile of its heads, and every ``splits``-th tile of its keys. A key is two tiles:
the channels that are its value too, and the rest.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sparse_attn.reference.attention import mark_empty_rows
from sparse_attn.triton_kernels.paging import (
    Cache,
    Windows,
    as_cache,
    find_slots,
    load_rows,
    require_aligned,
    rows_at,
    store_rows,
    window,
)
from sparse_attn.triton_kernels.quantization import unpack
from sparse_attn.triton_kernels.runtime import (
    MIN_DOT,
    Gpu,
    Kernel,
    Unaligned,
    cdiv,
    gpu_of,
    padded,
    split_count,
    with_dense_rows,
)
from sparse_attn.triton_kernels.softmax import INF, LN_2, LOG2_E, LOWEST, finish, soft_cap, split_results

LONG_LIST = 4096  # a longer one may be mostly padding, so that finding its end repays a launch
LIST_TILE = tl.constexpr(2048)
SPLIT_KEYS = 64  # at least


class Widths(NamedTuple):
    """Of a key's value and of its rest, which may be 0, and of the tiles that hold them."""

    value: tl.constexpr
    value_tile: tl.constexpr
    rest: tl.constexpr
    rest_tile: tl.constexpr

    @staticmethod
    def of(width: int, value_dim: int) -> "Widths":
        rest = width - value_dim
        return Widths(
            *map(tl.constexpr, (value_dim, padded(value_dim, MIN_DOT), rest, padded(rest, MIN_DOT)))
        )


class Tiles(NamedTuple):
    heads: int
    keys: int
    warps: int
    stages: int


def choose_tiles(gpu: Gpu, heads: int, value_dim: int, packed: bool) -> Tiles:
    if gpu.is_hopper and heads > 32 and value_dim <= 512:
        return Tiles(64, 64, 8, 3)
    room = gpu.shared_bytes // value_dim // (1 + packed)
    keys = 64 if room >= 256 else 32 if room >= 96 else 16
    return Tiles(16, keys, 4, gpu.stages(3))


@triton.jit
def load_split(rows: tl.tensor, wanted: tl.tensor, widths: Widths) -> tl.tuple:
    """Return both tiles of the queries or keys at the ``wanted`` addresses."""
    if rows.dtype.element_ty.primitive_bitwidth == 8:
        value, rest = unpack(rows, wanted)
    else:
        value = load_rows(rows, wanted, widths.value, widths.value_tile)
        rest = load_rows(rows + widths.value, wanted, widths.rest, widths.rest_tile)
    return value, rest


@triton.jit
def scaled_dots(
    q_value: tl.tensor, q_rest: tl.tensor, value: tl.tensor, rest: tl.tensor, scale: tl.tensor, widths: Widths
) -> tl.tensor:
    """Return [heads, keys]. The two GEMMs are scaled apart, or Triton would chain them in two layouts."""
    dots = tl.dot(q_value, value.T) * scale
    if widths.rest > 0:
        dots += tl.dot(q_rest, rest.T) * scale
    return dots


@Kernel
def list_ends_kernel(indices: Unaligned, ends: tl.tensor, k: tl.int32) -> None:
    query = tl.program_id(0).to(tl.int64)
    last = tl.zeros((LIST_TILE,), tl.int32)
    for first in range(0, k, LIST_TILE):
        at = first + tl.arange(0, LIST_TILE)
        last = tl.where(tl.load(indices + query * k + at, at < k, -1) >= 0, at + 1, last)
    tl.store(ends + query, tl.max(last))


@Kernel
def sparse_mla_kernel(
    q: tl.tensor,
    query_stride: tl.int64,
    head_stride: tl.int64,
    kv: Cache,
    out: tl.tensor,
    lse: Unaligned,
    max_logits: Unaligned,
    scale: tl.float32,
    cap: tl.float32,
    heads: tl.int32,
    starts: Unaligned,
    ends: Unaligned,
    table: Unaligned,
    table_width: tl.int32,
    per_table: tl.int32,
    columns: tl.int32,
    slots: tl.int32,
    PAGE_SIZE: tl.constexpr,
    widths: Widths,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    head_tiles = tl.cdiv(heads, HEADS)
    query = (tl.program_id(0) // head_tiles).to(tl.int64)
    head = tl.program_id(0) % head_tiles * HEADS + tl.arange(0, HEADS)
    split, splits = tl.program_id(1), tl.num_programs(1)
    start, end = window(starts, ends, query, columns)
    table_at = query // per_table * table_width
    q_value, q_rest = load_split(q + query * query_stride + head * head_stride, head < heads, widths)

    highest = tl.full((HEADS,), LOWEST, tl.float32)
    total = tl.zeros((HEADS,), tl.float32)
    sums = tl.zeros((HEADS, widths.value_tile), tl.float32)
    for first in range(start + split * KEYS, end, splits * KEYS):
        column = first + tl.arange(0, KEYS)
        slot, exists = find_slots(table, table_at, column, column < end, slots, PAGE_SIZE)
        value, rest = load_split(rows_at(kv, slot), exists, widths)
        logits = scaled_dots(q_value, q_rest, value, rest, scale, widths)
        # A branch at run time also hides from Triton that one GEMM feeds the next. It would else give each
        # warp rows of its own, of which there are too few.
        if cap > 0:
            logits = soft_cap(logits, cap)
        logits = tl.where(exists[None, :], logits * LOG2_E, -INF)
        higher = tl.maximum(highest, tl.max(logits, 1))
        weights, decay = tl.exp2(logits - higher[:, None]), tl.exp2(highest - higher)
        total = total * decay + tl.sum(weights, 1)
        sums = tl.dot(weights.to(value.dtype), value, sums * decay[:, None])
        highest = higher

    row = (split * (tl.num_programs(0) // head_tiles) + query) * heads + head
    result, own_lse = finish(sums, highest, total)
    store_rows(out + row * widths.value, head < heads, result, widths.value)
    tl.store(lse + row, own_lse, head < heads)
    if max_logits is not None:
        tl.store(max_logits + row, tl.where(total == 0, -INF, highest * LN_2), head < heads)


def listed(indices: Tensor, kv: Tensor) -> Windows:
    """Return the windows of queries that list ``indices`` into ``kv``."""
    windows = Windows.of_lists(indices, kv.shape[:-1].numel())
    if indices.shape[1] <= LONG_LIST:
        return windows
    ends = indices.new_empty(len(indices))
    list_ends_kernel[(len(indices),)](windows.table, ends, indices.shape[1])
    return windows._replace(ends=ends)


def attend(
    q: Tensor,
    kv: Tensor,
    windows: Windows,
    scale: float,
    logit_cap: float,
    splits: int | None,
    out: Tensor,
    lse: Tensor,
    max_logits: Tensor | None = None,
) -> None:
    """``max_logits`` needs one split."""
    if not kv.numel() or not windows.columns:
        out.zero_()
        lse.fill_(-math.inf)
        if max_logits is not None:
            max_logits.fill_(-math.inf)
        return
    require_aligned("kv", kv)
    q, gpu = with_dense_rows(q), gpu_of(q)
    tokens, heads, width = q.shape
    tiles = choose_tiles(gpu, heads, out.shape[2], kv.element_size() == 1)
    programs = tokens * cdiv(heads, tiles.heads)
    splits = splits or split_count(programs, windows.columns, gpu.sms * 8 // tiles.warps, SPLIT_KEYS)
    with split_results(out, lse, splits) as results:
        sparse_mla_kernel[programs, splits](
            q, *q.stride()[:2], as_cache(kv, paged=kv.ndim == 3), *results, max_logits,
            scale, logit_cap, heads, *windows, Widths.of(width, out.shape[2]),
            HEADS=tiles.heads, KEYS=tiles.keys, num_warps=tiles.warps, num_stages=tiles.stages,
        )  # fmt: skip


def sparse_mla(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    logit_cap: float,
    splits: int | None,
    out: Tensor,
    lse: Tensor,
) -> None:
    attend(q, kv, listed(indices, kv), scale, logit_cap, splits, out, lse)


def marked_sparse_mla(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    with_max_logits: bool,
    out: Tensor,
    lse: Tensor,
    max_logits: Tensor,
) -> None:
    splits, wanted = (1, max_logits) if with_max_logits else (None, None)
    attend(q, kv, listed(indices, kv), scale, 0.0, splits, out, lse, wanted)
    mark_empty_rows(lse)


def dense_mla(
    q: Tensor,
    kv: Tensor,
    scale: float,
    starts: Tensor | None,
    ends: Tensor | None,
    page_table: Tensor | None,
    logit_cap: float,
    splits: int | None,
    out: Tensor,
    lse: Tensor,
) -> None:
    windows = Windows.of(len(q), kv.shape[:-1], starts, ends, page_table)
    attend(q, kv, windows, scale, logit_cap, splits, out, lse)

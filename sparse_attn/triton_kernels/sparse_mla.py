"""MLA over the latents that a query lists, or over its window.

A program takes one query, a tile of its heads, and every ``splits``-th tile of its keys. A key is two tiles:
the channels that are its value too, and the rest.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_attn.reference import v4_pages
from sparse_attn.reference.attention import apply_sinks, mark_empty_rows
from sparse_attn.triton_kernels import fp8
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
from sparse_attn.triton_kernels.quantization import unpack, unpack_v4
from sparse_attn.triton_kernels.runtime import (
    MIN_DOT,
    Gpu,
    Kernel,
    Unaligned,
    cdiv,
    dense,
    gpu_of,
    padded,
    split_count,
    with_dense_rows,
)
from sparse_attn.triton_kernels.softmax import INF, LN_2, LOG2_E, LOWEST, finish, soft_cap, split_results

LONG_LIST = 4096  # a longer one may be mostly padding, so that finding its end repays a launch
LIST_TILE = tl.constexpr(2048)
MOST_KEYS = 64  # in a tile, and the fewest in a split
LISTED = tl.constexpr(0)  # in the place of a page size: lists of slots in whole tiles, which need no mask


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


class Source(NamedTuple):
    kv: Tensor
    windows: Windows


class Tiles(NamedTuple):
    heads: int
    keys: int
    warps: int
    stages: int


def choose_tiles(gpu: Gpu, heads: int, value_dim: int, kv: Tensor) -> Tiles:
    if gpu.is_hopper and heads > 32 and value_dim <= 512:
        return Tiles(64, 64, 8, 3)
    copies = 2 if v4_pages.is_v4(kv) else 1.8 if kv.element_size() == 1 else 1  # FP8 is held in both forms
    room = gpu.shared_bytes / (value_dim * copies)
    keys = 64 if room >= 256 else 32 if room >= 104 else 16
    return Tiles(32 if heads > 16 and keys == 64 and value_dim <= 512 else 16, keys, 4, gpu.stages(3))


@triton.jit
def load_split(rows: tl.tensor, wanted: tl.tensor, widths: Widths) -> tl.tuple:
    """Return both tiles of the queries or keys at the ``wanted`` addresses."""
    value = load_rows(rows, wanted, widths.value, widths.value_tile)
    return value, load_rows(rows + widths.value, wanted, widths.rest, widths.rest_tile)


@triton.jit
def load_keys(kv: Cache, slot: tl.tensor, wanted: tl.tensor, widths: Widths) -> tl.tuple:
    """Return both tiles of the keys at ``slot``, in bfloat16 whatever the cache's format."""
    rows = rows_at(kv, slot)
    if rows.dtype.element_ty == tl.bfloat16:
        value, rest = load_split(rows, wanted, widths)
    elif widths.rest > 0:
        value, rest = unpack(rows, wanted)
    else:
        value = unpack_v4(rows, slot % kv.page_size, wanted, kv.page_size)
        rest = tl.zeros((rows.shape[0], widths.rest_tile), tl.bfloat16)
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


@triton.jit
def _accumulate(
    state: tl.tuple,
    q: tl.tuple,
    kv: Cache,
    table: tl.tensor,
    table_at: tl.tensor,
    bounds: tl.tuple,
    slots: tl.tensor,
    logit_options: tl.tuple,
    widths: Widths,
    PAGE_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """Add this split's tiles of one source of keys to the softmax's ``state``."""
    highest, total, sums = state
    start, end = bounds
    scale, cap = logit_options
    for first in range(start + tl.program_id(1) * KEYS, end, tl.num_programs(1) * KEYS):
        column = first + tl.arange(0, KEYS)
        if PAGE_SIZE == LISTED:
            slot = tl.load(table + table_at + column)
            exists = slot.to(tl.uint32) < slots.to(tl.uint32)
        else:
            slot, exists = find_slots(table, table_at, column, column < end, slots, PAGE_SIZE)
        value, rest = load_keys(kv, slot, exists, widths)
        logits = scaled_dots(q[0], q[1], value, rest, scale * LOG2_E, widths)
        # A branch at run time also hides from Triton that one GEMM feeds the next. It would else give each
        # warp rows of its own, of which there are too few.
        if cap > 0:
            logits = soft_cap(logits, cap * LOG2_E)
        logits = tl.where(exists[None, :], logits, -INF)
        higher = tl.maximum(highest, tl.max(logits, 1))
        weights, decay = tl.exp2(logits - higher[:, None]), tl.exp2(highest - higher)
        total = total * decay + tl.sum(weights, 1)
        sums = tl.dot(weights.to(value.dtype), value, sums * decay[:, None])
        highest = higher
    return highest, total, sums


@Kernel
def sparse_mla_kernel(
    q: tl.tensor,
    query_stride: tl.int64,
    head_stride: tl.int64,
    kv: Cache,
    sinks: Unaligned,
    out: tl.tensor,
    lse: Unaligned,
    max_logits: Unaligned,
    scale: tl.float32,
    cap: tl.float32,
    heads: tl.int32,
    extra_kv: Cache,
    extra_indices: Unaligned,
    extra_ends: Unaligned,
    extra_k: tl.int32,
    extra_slots: tl.int32,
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
    head_tiles, split = tl.cdiv(heads, HEADS), tl.program_id(1)
    query = (tl.program_id(0) // head_tiles).to(tl.int64)
    head = tl.program_id(0) % head_tiles * HEADS + tl.arange(0, HEADS)
    own_q = load_split(q + query * query_stride + head * head_stride, head < heads, widths)

    highest = tl.full((HEADS,), LOWEST, tl.float32)
    total = tl.zeros((HEADS,), tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + head, (head < heads) & (split == 0), -INF) * LOG2_E
        highest = tl.maximum(sink, LOWEST)
        total = tl.exp2(sink - highest)
    state = highest, total, tl.zeros((HEADS, widths.value_tile), tl.float32)
    bounds, at = window(starts, ends, query, columns), query // per_table * table_width
    state = _accumulate(state, own_q, kv, table, at, bounds, slots, (scale, cap), widths, PAGE_SIZE, KEYS)
    if extra_kv is not None:
        bounds, at = window(None, extra_ends, query, extra_k), query * extra_k
        state = _accumulate(
            state, own_q, extra_kv, extra_indices, at, bounds, extra_slots, (scale, cap), widths, LISTED, KEYS
        )

    highest, total, sums = state
    row = (split * (tl.num_programs(0) // head_tiles) + query) * heads + head
    result, own_lse = finish(sums, highest, total)
    store_rows(out + row * widths.value, head < heads, result, widths.value)
    tl.store(lse + row, own_lse, head < heads)
    if max_logits is not None:
        tl.store(max_logits + row, tl.where(total == 0, -INF, highest * LN_2), head < heads)


def listed(kv: Tensor | None, indices: Tensor | None) -> list[Source]:
    """Return the source of queries that list ``indices`` into ``kv``, if there is one."""
    if kv is None or indices is None:
        return []
    if spare := -indices.shape[1] % MOST_KEYS:
        indices = torch.nn.functional.pad(indices, (0, spare), value=-1)
    windows = Windows.of_lists(indices, kv.shape[:-1].numel())._replace(page_size=LISTED.value)
    if indices.shape[1] > LONG_LIST:
        windows = windows._replace(ends=indices.new_empty(len(indices)))
        list_ends_kernel[(len(indices),)](windows.table, windows.ends, indices.shape[1])
    return [Source(kv, windows)]


def _as_latents(kv: Tensor) -> Cache:
    require_aligned("kv", kv)
    if v4_pages.is_v4(kv):
        page_stride = kv.stride(0) * (len(kv) > 1)
        return Cache(fp8.readable(kv), page_stride, v4_pages.V4_ROW_BYTES, 0, tl.constexpr(kv.shape[1]))
    return as_cache(kv, paged=kv.ndim == 3)


def attend(
    q: Tensor,
    sources: list[Source],
    scale: float,
    out: Tensor,
    lse: Tensor,
    *,
    logit_cap: float = 0.0,
    splits: int | None = None,
    sinks: Tensor | None = None,
    max_logits: Tensor | None = None,
) -> None:
    """A second source must be lists. ``max_logits`` needs one split."""
    sources = [source for source in sources if source.kv.numel() and source.windows.columns]
    if not sources:
        out.zero_()
        lse[:] = -math.inf if sinks is None else sinks
        if max_logits is not None:
            max_logits.fill_(-math.inf)
        return
    q, gpu, (kv, windows) = with_dense_rows(q), gpu_of(q), sources[0]
    extra: tuple[object, ...] = None, None, None, 0, 0
    for extra_kv, lists in sources[1:]:
        extra = _as_latents(extra_kv), lists.table, lists.ends, lists.columns, lists.slots
    tokens, heads, width = q.shape
    tiles = choose_tiles(gpu, heads, out.shape[2], kv)
    programs, keys = tokens * cdiv(heads, tiles.heads), max(source.windows.columns for source in sources)
    splits = splits or split_count(programs, keys, gpu.sms * 8 // tiles.warps, MOST_KEYS)
    with split_results(out, lse, splits) as results:
        sparse_mla_kernel[programs, splits](
            q, *q.stride()[:2], _as_latents(kv), dense(sinks), *results, max_logits,
            scale, logit_cap, heads, *extra, *windows, Widths.of(width, out.shape[2]),
            HEADS=tiles.heads, KEYS=tiles.keys, num_warps=tiles.warps, num_stages=tiles.stages,
        )  # fmt: skip


def sparse_mla(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sinks: Tensor | None,
    extra_kv: Tensor | None,
    extra_indices: Tensor | None,
    scale: float,
    value_dim: int,
    logit_cap: float,
    splits: int | None,
    out: Tensor,
    lse: Tensor,
) -> None:
    sources = listed(kv, indices) + listed(extra_kv, extra_indices)
    attend(q, sources, scale, out, lse, logit_cap=logit_cap, splits=splits, sinks=sinks)


def marked_sparse_mla(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sinks: Tensor | None,
    extra_kv: Tensor | None,
    extra_indices: Tensor | None,
    scale: float,
    value_dim: int,
    with_max_logits: bool,
    out: Tensor,
    lse: Tensor,
    max_logits: Tensor,
) -> None:
    sources = listed(kv, indices) + listed(extra_kv, extra_indices)
    splits, wanted = (1, max_logits) if with_max_logits else (None, None)
    attend(q, sources, scale, out, lse, splits=splits, max_logits=wanted)
    apply_sinks(out, lse, sinks)
    mark_empty_rows(lse)


def dense_mla(
    q: Tensor,
    kv: Tensor,
    scale: float,
    starts: Tensor | None,
    ends: Tensor | None,
    page_table: Tensor | None,
    value_dim: int,
    logit_cap: float,
    splits: int | None,
    out: Tensor,
    lse: Tensor,
) -> None:
    source = Source(kv, Windows.of(len(q), kv.shape[:-1], starts, ends, page_table))
    attend(q, [source], scale, out, lse, logit_cap=logit_cap, splits=splits)

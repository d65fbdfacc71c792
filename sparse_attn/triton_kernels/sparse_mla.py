"""MLA over the latents that a query lists, or over its window.

A program takes one query, a tile of its heads, and every ``splits``-th tile of its keys. A key is several
tiles: those of the channels that are its value too, and one of the rest.

The softmax has no running maximum, which the warps would have to exchange in every step. Its weights are
relative to the maximum of the first keys, and bfloat16 has the range for that. If a later logit lies too far
above, the program starts again, with the true maximum.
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
    prefetch_rows,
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
NARROW = 128  # channels of a tile whose threads each load few rows, and so compute few addresses
HEADROOM = tl.constexpr(60)  # of a logit above its offset, in base 2. The rest of float32 is the values'
LISTED = tl.constexpr(0)  # in the place of a page size: lists of slots in whole tiles, which need no mask


class Widths(NamedTuple):
    """Of a key's value and of its rest, which may be 0, and of each tile that holds them."""

    value: tl.constexpr
    value_tile: tl.constexpr
    rest: tl.constexpr
    rest_tile: tl.constexpr

    @staticmethod
    def of(width: int, value_dim: int, value_tile: int | None = None) -> "Widths":
        """By default one tile holds the value."""
        rest, value_tile = width - value_dim, value_tile or padded(value_dim, MIN_DOT)
        return Widths(*map(tl.constexpr, (value_dim, value_tile, rest, padded(rest, MIN_DOT))))


class Softmax(NamedTuple):
    """Its state. A thread holds pairs of neighbouring keys, so nothing finer needs to be kept."""

    is_empty: tl.tensor
    offset: tl.tensor  # [heads]: the logit whose weight is 1
    maxima: tl.tensor  # [heads, pairs of keys]
    totals: tl.tensor  # [heads, pairs of keys]
    sums: tl.tuple  # [heads, channels], for each tile of the value


class Source(NamedTuple):
    kv: Tensor
    windows: Windows


class Tiles(NamedTuple):
    heads: int
    keys: int
    warps: int
    stages: int
    prefetches: bool = False  # the next keys, since they find no room in shared memory until a step's end


def choose_tiles(gpu: Gpu, heads: int, value_dim: int, kv: Tensor) -> Tiles:
    if gpu.is_hopper and heads > 32 and value_dim <= 512:
        return Tiles(64, 64, 8, 3, prefetches=not triton.knobs.runtime.interpret)
    copies = 2 if v4_pages.is_v4(kv) else 1.8 if kv.element_size() == 1 else 1  # FP8 is held in both forms
    room = gpu.shared_bytes / (value_dim * copies)
    keys = 64 if room >= 256 else 32 if room >= 104 else 16
    return Tiles(32 if heads > 16 and keys == 64 and value_dim <= 512 else 16, keys, 4, gpu.stages(3))


@triton.jit
def load_split(rows: tl.tensor, wanted: tl.tensor, widths: Widths) -> tl.tuple:
    """Return the tiles of the queries or keys at the ``wanted`` addresses. The last holds the rest."""
    tiles: tl.tuple = ()
    for first in tl.static_range(0, widths.value, widths.value_tile):
        tiles += (load_rows(rows + first, wanted, widths.value - first, widths.value_tile),)
    tiles += (load_rows(rows + widths.value, wanted, widths.rest, widths.rest_tile),)
    return tiles


@triton.jit
def load_keys(kv: Cache, slot: tl.tensor, wanted: tl.tensor, widths: Widths) -> tl.tuple:
    """Return the tiles of the keys at ``slot``, in bfloat16 whatever the cache's format."""
    rows = rows_at(kv, slot)
    if rows.dtype.element_ty == tl.bfloat16:
        tiles = load_split(rows, wanted, widths)
    elif widths.rest > 0:
        tiles = unpack(rows, wanted)
    else:
        value = unpack_v4(rows, slot % kv.page_size, wanted, kv.page_size)
        tiles = value, tl.zeros((rows.shape[0], widths.rest_tile), tl.bfloat16)
    return tiles


@triton.jit
def scaled_dots(q: tl.tuple, key: tl.tuple, scale: tl.tensor, widths: Widths) -> tl.tensor:
    """Return [heads, keys]. The tiles' GEMMs are scaled apart, or Triton would chain them in two layouts."""
    dots = tl.dot(q[0], key[0].T) * scale
    for tile in tl.static_range(1, len(key) - (widths.rest == 0)):
        dots += tl.dot(q[tile], key[tile].T) * scale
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
def _slots(
    table: tl.tensor,
    at: tl.tensor,
    column: tl.tensor,
    end: tl.tensor,
    slots: tl.tensor,
    PAGE_SIZE: tl.constexpr,
) -> tl.tuple:
    """Like ``find_slots``, for a tile that begins before the ``end``."""
    if PAGE_SIZE == LISTED:
        slot = tl.load(table + at + column)
        exists = slot.to(tl.uint32) < slots.to(tl.uint32)
    else:
        slot, exists = find_slots(table, at, column, column < end, slots, PAGE_SIZE)
    return slot, exists


@triton.jit
def _start(offset: tl.tensor, widths: Widths, KEYS: tl.constexpr) -> Softmax:
    zeros = tl.zeros((offset.shape[0], KEYS // 2), tl.float32)
    sums: tl.tuple = ()
    for _ in tl.static_range(0, widths.value, widths.value_tile):
        sums += (tl.zeros((offset.shape[0], widths.value_tile), tl.float32),)
    return Softmax(tl.full((), 1, tl.int1), offset, zeros - INF, zeros, sums)


@triton.jit
def _accumulate(
    state: Softmax,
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
    PREFETCH_BYTES: tl.constexpr,
) -> Softmax:
    """Add this split's tiles of one source of keys to the ``state``."""
    is_empty, offset, maxima, totals, sums = state
    start, end = bounds
    scale, cap = logit_options
    stride, lane = tl.num_programs(1) * KEYS, tl.arange(0, KEYS)
    for first in tl.range(start + tl.program_id(1) * KEYS, end, stride, disable_licm=True):
        slot, exists = _slots(table, table_at, first + lane, end, slots, PAGE_SIZE)
        if PREFETCH_BYTES > 0:
            ahead = tl.where(first + stride < end, first + stride, first)
            next_slot, next_exists = _slots(table, table_at, ahead + lane, end, slots, PAGE_SIZE)
        key = load_keys(kv, slot, exists, widths)
        logits = scaled_dots(q, key, scale * LOG2_E, widths)
        if PREFETCH_BYTES > 0:
            prefetch_rows(rows_at(kv, next_slot), next_exists & (ahead > first), PREFETCH_BYTES)
        # A branch at run time also hides from Triton that one GEMM feeds the next. It would else give each
        # warp rows of its own, of which there are too few.
        if cap > 0:
            logits = soft_cap(logits, cap * LOG2_E)
        logits = tl.where(exists[None, :], logits, -INF)
        if is_empty:
            offset = tl.maximum(offset, tl.max(logits, 1))
        is_empty = False
        weights = tl.exp2(logits - offset[:, None])
        maxima = tl.maximum(maxima, tl.max(logits.reshape(logits.shape[0], KEYS // 2, 2), 2))
        totals += tl.sum(weights.reshape(logits.shape[0], KEYS // 2, 2), 2)
        added: tl.tuple = ()
        for tile in tl.static_range(len(sums)):
            added += (tl.dot(weights.to(tl.bfloat16), key[tile], sums[tile]),)
        sums = added
    return Softmax(is_empty, offset, maxima, totals, sums)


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
    PREFETCH_BYTES: tl.constexpr,
) -> None:
    head_tiles, split = tl.cdiv(heads, HEADS), tl.program_id(1)
    query = (tl.program_id(0) // head_tiles).to(tl.int64)
    head = tl.program_id(0) % head_tiles * HEADS + tl.arange(0, HEADS)
    own_q = load_split(q + query * query_stride + head * head_stride, head < heads, widths)

    sink = tl.full((HEADS,), -INF, tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + head, (head < heads) & (split == 0), -INF) * LOG2_E
    offset, unfinished = tl.maximum(sink, LOWEST), True
    while unfinished:
        bounds, at = window(starts, ends, query, columns), query // per_table * table_width
        state = _accumulate(
            _start(offset, widths, KEYS), own_q, kv, table, at, bounds, slots, (scale, cap),
            widths, PAGE_SIZE, KEYS, PREFETCH_BYTES,
        )  # fmt: skip
        if extra_kv is not None:
            bounds, at = window(None, extra_ends, query, extra_k), query * extra_k
            state = _accumulate(
                state, own_q, extra_kv, extra_indices, at, bounds, extra_slots, (scale, cap),
                widths, LISTED, KEYS, PREFETCH_BYTES,
            )  # fmt: skip

        row = (split * (tl.num_programs(0) // head_tiles) + query) * heads + head
        highest = tl.maximum(tl.max(state.maxima, 1), sink)
        total = tl.sum(state.totals, 1) + tl.exp2(sink - state.offset)
        for tile in tl.static_range(len(state.sums)):
            result, own_lse = finish(state.sums[tile], state.offset, total)
            rows = out + row * widths.value + tile * widths.value_tile
            store_rows(rows, head < heads, result, widths.value - tile * widths.value_tile)
        tl.store(lse + row, own_lse, head < heads)
        if max_logits is not None:
            tl.store(max_logits + row, highest * LN_2, head < heads)
        offset, unfinished = tl.maximum(state.offset, highest), tl.max(highest - state.offset) > HEADROOM


def listed(kv: Tensor | None, indices: Tensor | None, mostly_padding: bool = False) -> list[Source]:
    """Return the source of queries that list ``indices`` into ``kv``, if there is one."""
    if kv is None or indices is None:
        return []
    if spare := -indices.shape[1] % MOST_KEYS:
        indices = torch.nn.functional.pad(indices, (0, spare), value=-1)
    windows = Windows.of_lists(indices, kv.shape[:-1].numel())._replace(page_size=LISTED.value)
    if mostly_padding or indices.shape[1] > LONG_LIST:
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
    widths = Widths.of(width, out.shape[2], NARROW if kv.dtype == torch.bfloat16 else None)
    prefetch_bytes = kv.shape[-1] * kv.element_size() if tiles.prefetches else 0
    with split_results(out, lse, splits) as results:
        sparse_mla_kernel[programs, splits](
            q, *q.stride()[:2], _as_latents(kv), dense(sinks), *results, max_logits,
            scale, logit_cap, heads, *extra, *windows, widths, HEADS=tiles.heads, KEYS=tiles.keys,
            PREFETCH_BYTES=prefetch_bytes, num_warps=tiles.warps, num_stages=tiles.stages,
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
    mostly_padding: bool,
    out: Tensor,
    lse: Tensor,
) -> None:
    sources = listed(kv, indices, mostly_padding) + listed(extra_kv, extra_indices, mostly_padding)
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

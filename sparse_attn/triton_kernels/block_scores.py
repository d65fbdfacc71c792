"""The scores of blocks: the best product of a query's code with their keys' codes.

A program takes a tile of (query, head) pairs and some spans of blocks. A step scores a few keys of every
block of a span, so pooling is one maximum for each product, and threads exchange results at most at its end.

Decode reads keys in 4 bits as they are. A prefill would expand each of them once for every tile, so it first
expands them all into a temporary copy.

Codes have no scale, so MI300 cannot store them in its own FP8, whose range is half. It multiplies their
halves instead, and a gate means the same there.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_attn import layout
from sparse_attn.triton_kernels import fp8, runtime
from sparse_attn.triton_kernels.key_codes import as_codes, load_channels, load_scales, query_codes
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
from sparse_attn.triton_kernels.runtime import (
    MIN_DOT,
    Gpu,
    Kernel,
    Unaligned,
    cdiv,
    gpu_of,
    padded,
    row_chunks,
)
from sparse_attn.triton_kernels.softmax import INF
from sparse_attn.triton_kernels.tiles import NO_START, Tile, next_start, tile_queries, tile_rows

SECTOR = tl.constexpr(layout.SECTOR)
DECODE_ROWS = 16  # (query, head) pairs of a sequence and group
MANY_ROWS = 512  # from which larger tiles pay, and a copy repays its traffic
EXPAND_TILE = 8192  # channels that a program expands
WAVES = 8  # of programs, so that long and short windows even out
MIN_FP8_DOT = 32
APART = tl.constexpr(8)  # a thread of an NVIDIA GPU holds two rows of a GEMM's result, this far apart


class Tiles(NamedTuple):
    rows: int
    blocks: int
    keys: int  # in a step
    warps: int
    ahead: int  # how many steps the loads are


def choose_tiles(gpu: Gpu, rows: int, channels: int) -> Tiles:
    keys = 128 if channels <= 128 else 64 if channels <= 256 else 16
    if rows <= DECODE_ROWS or channels > 256:
        return Tiles(MIN_DOT, layout.SECTOR, keys, 4, 1)
    if gpu.is_hopper and channels <= 128 and rows >= MANY_ROWS:
        return Tiles(256, 32, 64, 4, 2)  # which halves the keys' traffic from the L2 cache
    return Tiles(128 if channels <= 128 else 64, 32, 64, 4, 2)


@Kernel
def expand_codes_kernel(
    codes: Cache,
    expanded: tl.tensor,
    scales: tl.tensor,
    last: Unaligned,
    table: Unaligned,
    table_width: tl.int32,
    columns: tl.int32,
    room: tl.int32,
    slots: tl.int32,
    PAGE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    first, group, sequence = tl.program_id(0) * KEYS, tl.program_id(1), tl.program_id(2).to(tl.int64)
    if first < tl.load(last + sequence):
        column = first + tl.arange(0, KEYS)
        slot, exists = find_slots(table, sequence * table_width, column, column < columns, slots, PAGE_SIZE)
        rows = rows_at(codes, slot, group)
        at = (group * tl.num_programs(2) + sequence) * room + column
        channels = load_channels(rows, exists, WIDTH, CHANNELS)
        if expanded.dtype.element_ty == tl.float16:
            channels = fp8.decode(channels)
        store_rows(expanded + at * WIDTH, column < columns, channels, WIDTH)
        tl.store(scales + at, load_scales(rows, exists), column < columns)


@triton.jit
def _operand(x: tl.tensor, HALVED: tl.constexpr) -> tl.tensor:
    return fp8.halved(x) if HALVED else fp8.operand(x)


@triton.jit
def _dots(
    q: tl.tensor,
    codes: Cache,
    scales: Cache,
    slot: tl.tensor,
    exists: tl.tensor,
    group: tl.tensor,
    WIDTH: tl.constexpr,
    FOUR_BIT: tl.constexpr,
    HALVED: tl.constexpr,
) -> tl.tensor:
    """Return [keys, rows]: the products of the codes at ``slot`` with ``q``."""
    rows = rows_at(codes, slot, group)
    if FOUR_BIT:
        channels = load_channels(rows, exists, WIDTH, q.shape[1])
        keys = channels.to(q.dtype, bitcast=True) if q.dtype == tl.float8e4nv else _operand(channels, HALVED)
        dots = tl.dot(keys, q.T) * load_scales(rows, exists)[:, None]
    else:
        dots = tl.dot(_operand(load_rows(rows, exists, WIDTH, q.shape[1]), HALVED), q.T)
        if scales is not None:
            dots *= tl.load(rows_at(scales, slot, group), exists, 0.0)[:, None]
    return dots


@Kernel
def block_scores_kernel(
    q: tl.tensor,
    codes: Cache,
    scales: Cache,
    scores: tl.tensor,
    score_stride: tl.int64,
    groups: tl.int32,
    sequence_slots: tl.int32,
    starts: Unaligned,
    ends: Unaligned,
    table: Unaligned,
    table_width: tl.int32,
    per_table: tl.int32,
    columns: tl.int32,
    slots: tl.int32,
    PAGE_SIZE: tl.constexpr,
    tile: Tile,
    BLOCK_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    FOUR_BIT: tl.constexpr,
    HALVED: tl.constexpr,
    BLOCKS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    sequence, first_query, queries = tile_queries(tl.program_id(0) // tile.parts, per_table, tile.queries)
    within, head, real = tile_rows(tl.program_id(0) % tile.parts, queries, tile)
    query, group = first_query + within, tl.program_id(2)
    row = (query * groups + group) * tile.heads + head
    own_starts, own_ends = window(starts, ends, query, columns)
    scored = tl.maximum(own_ends - own_starts - 1, 0) // BLOCK_SIZE
    own_q = _operand(load_rows(q + row * WIDTH, real, WIDTH, CHANNELS), HALVED)
    room = tl.cdiv(columns, BLOCK_SIZE * SECTOR) * SECTOR
    spans = tl.cdiv(room, BLOCKS)
    share = tl.cdiv(spans, tl.num_programs(1))
    low, high = tl.program_id(1) * share, tl.minimum((tl.program_id(1) + 1) * share, spans)
    lane = tl.arange(0, BLOCKS)[:, None]
    targets = scores + row[None, :] * score_stride + lane
    EACH: tl.constexpr = KEYS // BLOCKS  # keys of a block in a step
    STEPS: tl.constexpr = BLOCK_SIZE // EACH  # for a span
    PAIR: tl.constexpr = min(EACH, 2)  # of those, that lie ``APART`` in the GEMM and so meet in one thread
    PAIRS: tl.constexpr = KEYS // PAIR
    place = tl.arange(0, KEYS)
    key = (place // (PAIR * APART) * APART + place % APART) * PAIR + place // APART % PAIR
    spread = key // EACH * BLOCK_SIZE + key % EACH

    start = next_start(own_starts, real, -1)
    while start != NO_START:
        mine = real & (own_starts == start)
        blocks = tl.max(tl.where(mine, scored, 0))
        middle = tl.minimum(tl.maximum(tl.cdiv(blocks, BLOCKS), low), high)
        for span in range(low, middle):
            best = tl.full((PAIRS // APART, APART, tile.rows), -INF, tl.float32)
            offset = span * BLOCKS * BLOCK_SIZE + spread
            wanted = offset < blocks * BLOCK_SIZE
            for step in range(STEPS):
                column = start + offset + step * EACH
                slot, exists = find_slots(table, sequence * table_width, column, wanted, slots, PAGE_SIZE)
                slot += (sequence * sequence_slots).to(tl.int32)
                dots = _dots(own_q, codes, scales, slot, exists, group, WIDTH, FOUR_BIT, HALVED)
                best = tl.maximum(best, tl.max(dots.reshape(PAIRS // APART, PAIR, APART, tile.rows), 1))
            pooled = tl.max(best.reshape(BLOCKS, EACH // PAIR, tile.rows), 1)
            if HALVED:
                pooled *= 4
            block = span * BLOCKS + lane
            pooled = tl.where(block < scored[None, :], pooled, -INF)
            tl.store(targets + span * BLOCKS, pooled, mine[None, :] & (block < room))
        for span in range(middle, high):
            later = tl.full((BLOCKS, tile.rows), -INF, tl.float16)
            tl.store(targets + span * BLOCKS, later, mine[None, :] & (span * BLOCKS + lane < room))
        start = next_start(own_starts, real, start)


def _score(
    q: Tensor,
    codes: Cache,
    groups: int,
    block_size: int,
    windows: Windows,
    scores: Tensor,
    *,
    four_bit: bool = False,
    scales: Cache | None = None,
    sequence_slots: int = 0,
) -> None:
    """With ``sequence_slots``, each sequence has that many slots in a row, and there is no table."""
    gpu, (tokens, heads, width) = gpu_of(q), q.shape
    channels = padded(width, MIN_FP8_DOT)
    tiles = choose_tiles(gpu, windows.per_table * heads // groups, channels)
    tile = Tile.of(tiles.rows, heads // groups)
    programs = tokens // windows.per_table * cdiv(windows.per_table, tile.queries.value) * tile.parts.value
    spans = cdiv(scores.shape[2], tiles.blocks)
    splits = min(spans, cdiv(WAVES * 4 * gpu.sms, programs * groups))
    loads = 1 + (windows.table is not None)  # that wait for one another, in a step
    block_scores_kernel[programs, splits, groups](
        fp8.readable(q.contiguous()), codes, scales, scores, scores.stride(1), groups, sequence_slots,
        *windows, tile, BLOCK_SIZE=block_size, WIDTH=width, CHANNELS=channels, FOUR_BIT=four_bit,
        HALVED=(q.dtype, gpu.fp8) == (layout.FP8, layout.FP8_FNUZ), BLOCKS=tiles.blocks, KEYS=tiles.keys,
        num_warps=tiles.warps, num_stages=gpu.stages(1 + loads * tiles.ahead),
    )  # fmt: skip


def _expanded(codes: Tensor, windows: Windows, room: int) -> tuple[Cache, Cache]:
    """Return the channels and the scales of the sequences' codes, with ``room`` slots for each sequence."""
    gpu, groups, width = gpu_of(codes), codes.shape[-2], 2 * codes.shape[-1]
    dtype = torch.float16 if gpu.fp8 is None else torch.uint8
    expanded = codes.new_empty(groups, windows.sequences * room, width, dtype=dtype)
    scales = codes.new_empty(expanded.shape[:2], dtype=torch.float32)
    assert windows.ends is not None
    last, keys = windows.ends.view(windows.sequences, -1).amax(1), EXPAND_TILE // padded(width)
    expand_codes_kernel[cdiv(windows.columns, keys), groups, windows.sequences](
        as_codes(codes), expanded, scales, last, windows.table, windows.table_width, windows.columns, room,
        windows.slots, windows.page_size, WIDTH=width, CHANNELS=padded(width), KEYS=keys,
    )  # fmt: skip
    channels = Cache(fp8.readable(expanded), 0, width, expanded.stride(0), tl.constexpr(0))
    return channels, Cache(scales, 0, 1, scales.stride(0), tl.constexpr(0))


def block_scores(
    q: Tensor,
    codes: Tensor,
    block_size: int,
    starts: Tensor | None,
    ends: Tensor,
    page_table: Tensor | None,
    scores: Tensor,
) -> None:
    if not codes.numel():
        scores.fill_(-math.inf)
        return
    require_aligned("codes", codes)
    windows = Windows.of(len(q), codes.shape[:-2], starts, ends, page_table)
    _score(
        q, as_cache(codes, paged=codes.ndim == 4, grouped=True), codes.shape[-2], block_size, windows, scores
    )


def key_scores(
    q: Tensor,
    codes: Tensor,
    block_size: int,
    scale: float,
    starts: Tensor | None,
    ends: Tensor,
    page_table: Tensor | None,
    scores: Tensor,
) -> None:
    if not codes.numel():
        scores.fill_(-math.inf)
        return
    require_aligned("codes", codes)
    windows, groups = Windows.of(len(q), codes.shape[:-2], starts, ends, page_table), codes.shape[-2]
    q = query_codes(q, codes, scale, windows)
    room = windows.columns + -windows.columns % 16
    together = runtime.SCRATCH_BYTES // (room * groups * (2 * q.shape[2] + 4))
    if windows.per_table * q.shape[1] // groups < MANY_ROWS or not together:
        _score(q, as_codes(codes), groups, block_size, windows, scores, four_bit=True)
        return
    for part, sequences in row_chunks(len(q), windows.sequences, together * windows.per_table):
        own = windows.part(part, sequences)
        channels, scales = _expanded(codes, own, room)
        own = own._replace(table=None, page_size=1)
        _score(q[part], channels, groups, block_size, own, scores[part], scales=scales, sequence_slots=room)

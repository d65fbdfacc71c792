"""The steps that both sparse MLA kernels take: gathering rows, and dequantizing FP8 in place.

A tile is two bfloat16 buffers in shared memory, ``latent`` [stages, rows, the value's width] and ``rope``
[stages, rows, 64], in which zeros follow a narrower RoPE part. A cache is bfloat16 [pages, page_size, width],
or its packed rows seen as bfloat16. Eight threads share a row, so that they read whole 128-byte lines.

A packed row needs no staging buffer: each block of 128 FP8 values lands in the first half of the room
that it will fill as bfloat16, and the scales in the room that is written last.

A ``windowed`` kernel serves dense attention, and long lists. Each run of queries shares a row of ``indices``,
and a query reads only its own window of that row, so the work follows lengths that the host never sees.
"""

from typing import NamedTuple

import tilelang.language as T

from sparse_attn.layout import LATENT_DIM, PACKED_BYTES, ROPE_AT, ROPE_DIM, SCALE_BLOCK, SCALES_AT
from sparse_attn.reference.v4_pages import V4_FP8_CHANNELS, V4_ROW_BYTES, V4_SCALE_BYTES
from sparse_attn.tilelang_kernels.primitives.ptx import (
    address,
    copy_async,
    dequantize_fp8,
    element,
    offset_of,
    once,
)
from sparse_attn.tilelang_kernels.primitives.windows import Windows, bounds, split_of
from sparse_attn.tilelang_kernels.runtime.jit import read_header
from sparse_attn.tilelang_kernels.sparse_mla import sinks
from sparse_attn.tilelang_kernels.sparse_mla.lists import Lists, Source

HEADER = read_header(__file__)  # follows ``ptx.PRELUDE``
CHUNK = 8  # bfloat16 values in a 16-byte copy
LANES = 8
LINE = LANES * CHUNK
BLOCKS = LATENT_DIM // SCALE_BLOCK
PIECES = range(2 * BLOCKS)  # that a thread dequantizes of a tile: each block, in each of its two rows
SCALES_COLUMN = LATENT_DIM - LINE
V4_SCALES_COLUMN = V4_FP8_CHANNELS - LINE // 2


class Rows(NamedTuple):
    """The format of a cache's rows."""

    latent: int = LATENT_DIM  # channels that are both key and value
    rope: int = ROPE_DIM  # further channels of the key
    packed: bool = False

    @property
    def width(self) -> int:
        return self.latent + self.rope

    @property
    def v4(self) -> bool:
        """Whether they are packed in DeepSeek-V4's pages, and not by ``pack_kv``."""
        return self.packed and not self.rope

    @property
    def stored(self) -> int:
        """The size of a row, counted in bfloat16."""
        return (V4_ROW_BYTES if self.v4 else PACKED_BYTES) // 2 if self.packed else self.width


class Signature(NamedTuple):
    """The tensor arguments of a sparse MLA kernel."""

    q: T.Buffer
    kv: T.Buffer
    indices: T.Buffer
    extra_kv: T.Buffer
    extra_indices: T.Buffer
    out: T.Buffer
    lse: T.Buffer
    sinks: T.Buffer
    starts: T.Buffer
    ends: T.Buffer
    max_logits: T.Buffer


def signature(rows: Rows, *, extra: bool, partial: bool, windowed: bool, with_max_logits: bool) -> Signature:
    """With ``partial``, each split's output stays float32 for the merge.

    A variant takes an integer in the place of a tensor that it does not use, which costs a launch the least.
    """
    tokens, heads, splits = T.dynamic("tokens, heads, splits")
    token_stride, head_stride = T.dynamic("token_stride, head_stride")
    lists = T.dynamic("sequences") if windowed else tokens
    kv, indices = _source(rows, lists, "")
    extra_kv, extra_indices = _source(rows, lists, "extra_") if extra else (T.int32, T.int32)
    starts, ends = bounds() if windowed else (T.int32, T.int32)
    return Signature(
        q=T.StridedTensor((tokens, heads, rows.width), (token_stride, head_stride, 1), T.bfloat16),
        kv=kv,
        indices=indices,
        extra_kv=extra_kv,
        extra_indices=extra_indices,
        out=T.Tensor((splits, tokens, heads, rows.latent), T.float32 if partial else T.bfloat16),
        lse=T.Tensor((splits, tokens, heads), T.float32),
        sinks=T.int32 if partial else sinks.annotation(),
        starts=starts,
        ends=ends,
        max_logits=T.Tensor((tokens, heads), T.float32) if with_max_logits else T.int32,
    )


def _source(rows: Rows, lists: T.PrimExpr, prefix: str) -> Source:
    names = "pages", "page_size", "page_stride", "row_stride", "k"
    pages, page_size, page_stride, row_stride, k = (T.dynamic(prefix + name) for name in names)
    return Source(
        T.StridedTensor((pages, page_size, rows.stored), (page_stride, row_stride, 1), T.bfloat16),
        T.Tensor((lists, k), T.int32),
    )


class Window(NamedTuple):
    sequence: T.PrimExpr  # the query's row of ``indices``
    start: T.PrimExpr
    end: T.PrimExpr


class Mainloop(NamedTuple):
    """One thread's view of its block's loop over the tiles of a query's keys."""

    rows: Rows
    lists: Lists
    latent: T.Buffer
    rope: T.Buffer
    # int32 in registers, read a tile ahead of their use: a slot for each turn, then 1 for the second source.
    slots: T.Buffer
    token: T.PrimExpr
    first_key: T.PrimExpr
    tiles: T.PrimExpr
    thread: T.PrimExpr
    window: Window | None

    @property
    def tile_keys(self) -> int:
        return int(self.latent.shape[1])

    @property
    def turns(self) -> int:
        """How many rows of a tile a thread serves."""
        return int(self.slots.shape[0]) - 1

    def row(self, turn: T.PrimExpr) -> T.PrimExpr:
        return turn * (self.tile_keys // self.turns) + self.thread // LANES

    def slot(self, tile: T.PrimExpr, row: T.PrimExpr) -> T.PrimExpr:
        position = once(self.first_key + tile * self.tile_keys + row)
        own, _, end = self.window or (self.token, 0, self.lists.length)
        return self.lists.read(own, position, end)

    def is_second(self, tile: T.PrimExpr) -> T.PrimExpr:
        return self.first_key + tile * self.tile_keys >= self.lists.boundary

    def in_cache(self, tile: T.PrimExpr, slot: T.PrimExpr) -> T.PrimExpr:
        first, second = self.lists
        if second is None:
            return _below(slot, first.slot_count)
        return _below(slot, T.Select(self.is_second(tile), second.slot_count, first.slot_count))


def _below(slot: T.PrimExpr, count: T.PrimExpr) -> T.PrimExpr:
    return T.cast(slot, T.uint32) < T.cast(count, T.uint32)


def allocate_slots(tile_keys: int, threads: int) -> T.Buffer:
    """``Mainloop.slots``, for one of the ``threads`` that gather."""
    return T.alloc_local((tile_keys * LANES // threads + 1,), T.int32)


def locate(
    args: Signature,
    lists: Lists,
    block: T.PrimExpr,
    split: T.PrimExpr,
    splits: T.PrimExpr,
    block_heads: int,
    tile_keys: int,
    windows: Windows | None,
) -> tuple[T.PrimExpr, T.PrimExpr, T.PrimExpr, T.PrimExpr, Window | None]:
    """Return a block's token, first head, first position in its lists, tile count (maybe 0) and window."""
    head_blocks = T.ceildiv(args.lse.shape[2], block_heads)
    token = once(T.truncdiv(block, head_blocks))
    window, start, length = None, 0, lists.length
    if windows is not None:
        sequence = once(T.truncdiv(token, T.truncdiv(args.lse.shape[1], args.indices.shape[0])))
        window = Window(sequence, *windows.of(token))
        start, length = window.start, window.end - window.start
    first_tile, tiles = split_of(T.ceildiv(length, tile_keys), split, splits)
    first_head = once((block - token * head_blocks) * block_heads)
    return token, first_head, once(start + first_tile * tile_keys), tiles, window


@T.macro
def _copy_row(
    loop: Mainloop,
    stage: T.PrimExpr,
    row: T.PrimExpr,
    tensor: T.Buffer,
    source: T.PrimExpr,
    valid: T.PrimExpr,
) -> None:
    """Start copying this thread's share of a bfloat16 row, which begins at the offset ``source``."""
    column, latent = loop.thread % LANES * CHUNK, loop.rows.latent
    for at in T.unroll(0, latent, LINE):
        copy_async(loop.latent[stage, row, at + column], element(tensor, source + at), CHUNK, valid)
    if loop.rows.rope:
        stored = T.And(valid, column < loop.rows.rope)
        copy_async(loop.rope[stage, row, column], element(tensor, source + latent), CHUNK, stored)


@T.macro
def gather_queries(
    loop: Mainloop, q: T.Buffer, token: T.PrimExpr, first_head: T.PrimExpr, stage: T.PrimExpr
) -> None:
    """Start copying a tile's worth of heads into ``stage``, with zeros past the last."""
    column = loop.thread % LANES * CHUNK
    for turn in T.unroll(loop.turns):
        row = loop.row(turn)
        valid = first_head + row < q.shape[1]
        source = offset_of(q, token, T.Select(valid, first_head + row, 0), column)
        _copy_row(loop, stage, row, q, source, valid)


@T.macro
def fetch_slots(loop: Mainloop, tile: T.PrimExpr) -> None:
    """Read the indices that this thread needs to gather ``tile``."""
    for turn in T.unroll(loop.turns):
        loop.slots[turn] = loop.slot(tile, loop.row(turn))
    if loop.lists.second is not None:
        loop.slots[loop.turns] = T.Select(loop.is_second(tile), 1, 0)


@T.macro
def gather_keys(loop: Mainloop, stage: T.PrimExpr) -> None:
    """Start copying this thread's share of the tile last fetched. A slot outside the cache gives zeros."""
    if loop.lists.second is not None and loop.slots[loop.turns] != 0:
        _gather_from(loop, stage, loop.lists.second)
    else:
        _gather_from(loop, stage, loop.lists.first)


@T.macro
def _gather_from(loop: Mainloop, stage: T.PrimExpr, cache: Source) -> None:
    column = loop.thread % LANES * CHUNK
    sources, places = T.alloc_local((loop.turns,), T.int64), T.alloc_local((loop.turns,), T.int32)
    for turn in T.unroll(loop.turns):
        slot = once(T.Select(_below(loop.slots[turn], cache.slot_count), loop.slots[turn], 0))
        if cache.kv.shape[1] == 1:  # evenly spaced rows come as pages of one, which spares the division
            places[turn] = 0
            sources[turn] = offset_of(cache.kv, slot, 0, column)
        else:
            page = once(T.truncdiv(slot, cache.kv.shape[1]))
            places[turn] = slot - page * cache.kv.shape[1]
            sources[turn] = offset_of(cache.kv, page, places[turn], column)
    for turn in T.unroll(loop.turns):
        row, source, valid = loop.row(turn), sources[turn], _below(loop.slots[turn], cache.slot_count)
        if loop.rows.v4:
            _copy_v4_row(loop, stage, row, cache.kv, source, places[turn], valid)
        elif loop.rows.packed:
            _copy_packed_row(loop, stage, row, cache.kv, source, valid)
        else:
            _copy_row(loop, stage, row, cache.kv, source, valid)


@T.macro
def _copy_packed_row(
    loop: Mainloop, stage: T.PrimExpr, row: T.PrimExpr, kv: T.Buffer, source: T.PrimExpr, valid: T.PrimExpr
) -> None:
    latent, column = loop.latent, loop.thread % LANES * CHUNK
    for block in T.unroll(BLOCKS):
        target = block * SCALE_BLOCK + column
        copy_async(latent[stage, row, target], element(kv, source + block * LINE), CHUNK, valid)
    if column == 0:
        copy_async(latent[stage, row, SCALES_COLUMN], element(kv, source + SCALES_AT // 2), CHUNK, valid)
    copy_async(loop.rope[stage, row, column], element(kv, source + ROPE_AT // 2), CHUNK, valid)


@T.macro
def _copy_v4_row(
    loop: Mainloop,
    stage: T.PrimExpr,
    row: T.PrimExpr,
    kv: T.Buffer,
    source: T.PrimExpr,
    place: T.PrimExpr,
    valid: T.PrimExpr,
) -> None:
    """The last block has 64 FP8 values, and then 64 in bfloat16. ``place`` is the row's in its page."""
    latent, column = loop.latent, loop.thread % LANES * CHUNK
    for block in T.unroll(BLOCKS):
        if block * SCALE_BLOCK + 2 * column < V4_FP8_CHANNELS:
            target = block * SCALE_BLOCK + column
            copy_async(latent[stage, row, target], element(kv, source + block * LINE), CHUNK, valid)
    if column == 0:
        scales = (
            source + T.cast(kv.shape[1] - place, T.int64) * loop.rows.stored + place * (V4_SCALE_BYTES // 2)
        )
        copy_async(latent[stage, row, V4_SCALES_COLUMN], element(kv, scales), V4_SCALE_BYTES // 2, valid)
    copy_async(
        latent[stage, row, V4_FP8_CHANNELS + column], element(kv, source + V4_FP8_CHANNELS // 2), CHUNK, valid
    )


@T.macro
def _read_block(loop: Mainloop, stage: T.PrimExpr, piece: T.PrimExpr, raw: T.Buffer) -> None:
    """Read this thread's 8 values in each half of a block, and the scale of the block or of each half."""
    row, block = loop.row(piece % 2), piece // 2
    for half in T.unroll(2):
        for i in T.vectorized(4):
            raw[piece % 2, half * 4 + i] = loop.latent[
                stage, row, block * SCALE_BLOCK + (half * LANES + loop.thread % LANES) * 4 + i
            ]
    if loop.rows.v4:
        raw[piece % 2, 8] = loop.latent[stage, row, V4_SCALES_COLUMN + block]
    else:
        for i in T.vectorized(2):
            raw[piece % 2, 8 + i] = loop.latent[stage, row, SCALES_COLUMN + block * 2 + i]


def _dequantize_by_exponent(
    target: T.BufferLoad, values: T.BufferLoad, exponents: T.BufferLoad, which: T.PrimExpr
) -> T.PrimExpr:
    """``dequantize_fp8``, whose scale is one of the two bytes of ``exponents``."""
    operands = address(target, 8), address(values, 4), address(exponents, 1), which
    return T.call_extern("handle", "dequantize_fp8_by_exponent", *operands)


@T.macro
def dequantize_keys(loop: Mainloop, stage: T.PrimExpr, pieces: range = PIECES) -> None:
    """Turn the packed rows that this warp gathered, two a thread, into bfloat16 once they have landed."""
    latent = loop.latent
    raw = T.alloc_local((2, 12), T.bfloat16)  # the next block is read before this one is written
    T.sync_warp()
    _read_block(loop, stage, pieces.start, raw)
    for piece in T.unroll(pieces.start, pieces.stop):
        if piece + 1 < pieces.stop:
            _read_block(loop, stage, piece + 1, raw)
        T.sync_warp()
        turn = piece % 2
        for half in T.unroll(2):
            first = piece // 2 * SCALE_BLOCK + half * LINE
            row, column = loop.row(turn), first + loop.thread % LANES * CHUNK
            if not loop.rows.v4:
                dequantize_fp8(latent[stage, row, column], raw[turn, 4 * half], raw[turn, 8])
            elif first < V4_FP8_CHANNELS:
                _dequantize_by_exponent(latent[stage, row, column], raw[turn, 4 * half], raw[turn, 8], half)

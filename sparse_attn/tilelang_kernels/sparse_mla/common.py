"""The steps that both sparse MLA kernels take: gathering rows, and dequantizing FP8 in place.

A tile is two bfloat16 buffers in shared memory, ``latent`` [stages, rows, 512] and ``rope``
[stages, rows, 64]. The cache ``kv`` is bfloat16 [pages, page_size, 576], or the packed cache seen as
bfloat16 [pages, page_size, 328]. Eight threads share a row, so that they read whole 128-byte lines, and
each serves two rows.

A packed row needs no staging buffer: each block of 128 FP8 values lands in the first half of the room
that it will fill as bfloat16, and the scales in the half that is written last.

A ``windowed`` kernel serves dense attention, and long lists. Each run of queries shares a row of ``indices``,
and a query reads only its own window of that row, so the work follows lengths that the host never sees.
"""

from typing import NamedTuple

import tilelang.language as T

from sparse_attn.layout import KEY_DIM, LATENT_DIM, PACKED_BYTES, ROPE_AT, SCALE_BLOCK, SCALES_AT
from sparse_attn.tilelang_kernels.primitives.ptx import copy_async, dequantize_fp8, element, offset_of, once
from sparse_attn.tilelang_kernels.primitives.windows import Windows, bounds, split_of

CHUNK = 8  # bfloat16 values in a 16-byte copy
LANES = 8
LINE = LANES * CHUNK
BLOCKS = LATENT_DIM // SCALE_BLOCK
SCALES_COLUMN = LATENT_DIM - LINE


class Signature(NamedTuple):
    """The tensor arguments of a sparse MLA kernel."""

    q: T.Buffer
    kv: T.Buffer
    indices: T.Buffer
    out: T.Buffer
    lse: T.Buffer
    starts: T.Buffer
    ends: T.Buffer
    max_logits: T.Buffer


def signature(packed: bool, partial: bool, windowed: bool, with_max_logits: bool) -> Signature:
    """With ``partial``, each split's output stays float32 for the merge.

    A variant without windows or max logits takes an integer in their place, which costs a launch the least.
    """
    tokens, heads, k, splits = T.dynamic("tokens, heads, k, splits")
    pages, page_size = T.dynamic("pages, page_size")
    token_stride, head_stride, page_stride = T.dynamic("token_stride, head_stride, page_stride")
    row = PACKED_BYTES // 2 if packed else KEY_DIM
    starts, ends = bounds() if windowed else (T.int32, T.int32)
    return Signature(
        q=T.StridedTensor((tokens, heads, KEY_DIM), (token_stride, head_stride, 1), T.bfloat16),
        kv=T.StridedTensor((pages, page_size, row), (page_stride, row, 1), T.bfloat16),
        indices=T.Tensor((T.dynamic("sequences") if windowed else tokens, k), T.int32),
        out=T.Tensor((splits, tokens, heads, LATENT_DIM), T.float32 if partial else T.bfloat16),
        lse=T.Tensor((splits, tokens, heads), T.float32),
        starts=starts,
        ends=ends,
        max_logits=T.Tensor((tokens, heads), T.float32) if with_max_logits else T.int32,
    )


class Window(NamedTuple):
    sequence: T.PrimExpr  # the query's row of ``indices``
    start: T.PrimExpr
    end: T.PrimExpr


class Mainloop(NamedTuple):
    """One thread's view of its block's loop over the tiles of a query's keys."""

    kv: T.Buffer
    indices: T.Buffer
    latent: T.Buffer
    rope: T.Buffer
    slots: T.Buffer  # int32 [2] in registers, read a tile ahead of their use
    token: T.PrimExpr
    first_key: T.PrimExpr
    tiles: T.PrimExpr
    thread: T.PrimExpr
    window: Window | None

    @property
    def packed(self) -> bool:
        return int(self.kv.shape[2]) != KEY_DIM

    @property
    def tile_keys(self) -> int:
        return int(self.latent.shape[1])

    def row(self, turn: T.PrimExpr) -> T.PrimExpr:
        return turn * (self.tile_keys // 2) + self.thread // LANES

    def slot(self, tile: T.PrimExpr, row: T.PrimExpr) -> T.PrimExpr:
        position = once(self.first_key + tile * self.tile_keys + row)
        own, _, end = self.window or (self.token, 0, self.indices.shape[1])
        return T.if_then_else(position < end, self.indices[own, position], -1)

    def in_cache(self, slot: T.PrimExpr) -> T.PrimExpr:
        return T.cast(slot, T.uint32) < T.cast(self.kv.shape[0] * self.kv.shape[1], T.uint32)


def locate(
    args: Signature,
    block: T.PrimExpr,
    split: T.PrimExpr,
    splits: T.PrimExpr,
    block_heads: int,
    tile_keys: int,
    windows: Windows | None,
) -> tuple[T.PrimExpr, T.PrimExpr, T.PrimExpr, T.PrimExpr, Window | None]:
    """Return a block's token, first head, first position in ``indices``, tile count (maybe 0) and window."""
    head_blocks = T.ceildiv(args.lse.shape[2], block_heads)
    token = once(T.truncdiv(block, head_blocks))
    window, start, length = None, 0, args.indices.shape[1]
    if windows is not None:
        sequence = once(T.truncdiv(token, T.truncdiv(args.lse.shape[1], args.indices.shape[0])))
        window = Window(sequence, *windows.of(token))
        start, length = window.start, window.end - window.start
    first_tile, tiles = split_of(T.ceildiv(length, tile_keys), split, splits)
    first_head = once((block - token * head_blocks) * block_heads)
    return token, first_head, once(start + first_tile * tile_keys), tiles, window


@T.macro
def gather_queries(
    loop: Mainloop, q: T.Buffer, token: T.PrimExpr, first_head: T.PrimExpr, stage: T.PrimExpr
) -> None:
    """Start copying a tile's worth of heads into ``stage``, with zeros past the last."""
    column = loop.thread % LANES * CHUNK
    for turn in T.unroll(2):
        row = loop.row(turn)
        valid = first_head + row < q.shape[1]
        source = offset_of(q, token, T.Select(valid, first_head + row, 0), column)
        for at in T.unroll(0, LATENT_DIM, LINE):
            copy_async(loop.latent[stage, row, at + column], element(q, source + at), CHUNK, valid)
        copy_async(loop.rope[stage, row, column], element(q, source + LATENT_DIM), CHUNK, valid)


@T.macro
def fetch_slots(loop: Mainloop, tile: T.PrimExpr) -> None:
    """Read the indices that this thread needs to gather ``tile``."""
    for turn in T.unroll(2):
        loop.slots[turn] = loop.slot(tile, loop.row(turn))


@T.macro
def gather_keys(loop: Mainloop, stage: T.PrimExpr) -> None:
    """Start copying this thread's share of the tile last fetched. A slot outside the cache gives zeros."""
    kv, latent = loop.kv, loop.latent
    column = loop.thread % LANES * CHUNK
    sources = T.alloc_local((2,), T.int64)
    for turn in T.unroll(2):
        slot = once(T.Select(loop.in_cache(loop.slots[turn]), loop.slots[turn], 0))
        if kv.shape[1] == 1:  # evenly spaced rows come as pages of one, which spares the division
            sources[turn] = offset_of(kv, slot, 0, column)
        else:
            page = once(T.truncdiv(slot, kv.shape[1]))
            sources[turn] = offset_of(kv, page, slot - page * kv.shape[1], column)
    for turn in T.unroll(2):
        row, source, valid = loop.row(turn), sources[turn], loop.in_cache(loop.slots[turn])
        if loop.packed:
            for block in T.unroll(BLOCKS):
                copy_async(
                    latent[stage, row, block * SCALE_BLOCK + column],
                    element(kv, source + block * LINE),
                    CHUNK,
                    valid,
                )
            if column == 0:
                copy_async(
                    latent[stage, row, SCALES_COLUMN], element(kv, source + SCALES_AT // 2), CHUNK, valid
                )
        else:
            for at in T.unroll(0, LATENT_DIM, LINE):
                copy_async(latent[stage, row, at + column], element(kv, source + at), CHUNK, valid)
        rope_at = ROPE_AT // 2 if loop.packed else LATENT_DIM
        copy_async(loop.rope[stage, row, column], element(kv, source + rope_at), CHUNK, valid)


@T.macro
def _read_block(loop: Mainloop, stage: T.PrimExpr, piece: T.PrimExpr, raw: T.Buffer) -> None:
    """Read this thread's 8 values in each half of a block, and the block's scale."""
    row, block = loop.row(piece % 2), piece // 2
    for half in T.unroll(2):
        for i in T.vectorized(4):
            raw[piece % 2, half * 4 + i] = loop.latent[
                stage, row, block * SCALE_BLOCK + (half * LANES + loop.thread % LANES) * 4 + i
            ]
    for i in T.vectorized(2):
        raw[piece % 2, 8 + i] = loop.latent[stage, row, SCALES_COLUMN + block * 2 + i]


@T.macro
def dequantize_keys(loop: Mainloop, stage: T.PrimExpr) -> None:
    """Turn the packed rows that this warp gathered, once they have landed, into bfloat16."""
    raw = T.alloc_local((2, 12), T.bfloat16)  # the next block is read before this one is written
    T.sync_warp()
    _read_block(loop, stage, 0, raw)
    for piece in T.unroll(2 * BLOCKS):
        if piece + 1 < 2 * BLOCKS:
            _read_block(loop, stage, piece + 1, raw)
        T.sync_warp()
        turn = piece % 2
        for half in T.unroll(2):
            column = piece // 2 * SCALE_BLOCK + half * LINE + loop.thread % LANES * CHUNK
            dequantize_fp8(loop.latent[stage, loop.row(turn), column], raw[turn, 4 * half], raw[turn, 8])

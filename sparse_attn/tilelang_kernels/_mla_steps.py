"""The steps that both sparse MLA kernels take: gathering rows, widening FP8 in place, online softmax.

A tile is two bfloat16 buffers in shared memory, ``latent`` [stages, rows, 512] and ``rope``
[stages * rows, 64]. The cache ``kv`` is bfloat16 [pages, page_size, 576], or the packed cache seen
as bfloat16 [pages, page_size, 328]. Four threads load a tile row's worth each.
"""

import math
from typing import NamedTuple

import tilelang.language as T
import torch

from sparse_attn.layout import KEY_DIM, LATENT_DIM, PACKED_BYTES, ROPE_AT, ROPE_DIM, SCALE_BLOCK, SCALES_AT
from sparse_attn.tilelang_kernels._ptx import copy_async, exp2, once, widen_fp8

CHUNK = 8  # bfloat16 values in a 16-byte copy
LOWEST = torch.finfo(torch.float32).min  # a finite first maximum: an empty row then sums to 0, not NaN
LOG2_E = math.log2(math.e)

# A packed row is spread over 4 threads, 64 values a step. Each lands its 16 FP8 bytes in the first of the
# two chunks that they will widen into, and the row's scales in the last chunk that it will write. So
# widening needs neither a staging buffer nor a barrier, and neighbouring rows use different banks.
_PACKED_LANES = 4
_PACKED_STEP = _PACKED_LANES * 2 * CHUNK
_SCALES_COLUMN = LATENT_DIM - _PACKED_STEP + CHUNK
# A bfloat16 row is spread over 8 threads, which read whole 128-byte lines; each thread serves two rows.
_PLAIN_LANES = 8


class Signature(NamedTuple):
    """The tensor arguments of a sparse MLA kernel."""

    q: T.Buffer
    kv: T.Buffer
    indices: T.Buffer
    out: T.Buffer
    lse: T.Buffer


def signature(packed: bool, partial: bool) -> Signature:
    """With ``partial``, each split's output stays float32 for the merge."""
    tokens, heads, k, splits = T.dynamic("tokens, heads, k, splits")
    pages, page_size = T.dynamic("pages, page_size")
    token_stride, head_stride, page_stride = T.dynamic("token_stride, head_stride, page_stride")
    row = PACKED_BYTES // 2 if packed else KEY_DIM
    return Signature(
        q=T.StridedTensor((tokens, heads, KEY_DIM), (token_stride, head_stride, 1), T.bfloat16),
        kv=T.StridedTensor((pages, page_size, row), (page_stride, row, 1), T.bfloat16),
        indices=T.Tensor((tokens, k), T.int32),
        out=T.Tensor((splits, tokens, heads, LATENT_DIM), T.float32 if partial else T.bfloat16),
        lse=T.Tensor((splits, tokens, heads), T.float32),
    )


class Walk(NamedTuple):
    """One thread's view of its block's walk over the tiles of a query's keys."""

    kv: T.Buffer
    indices: T.Buffer
    latent: T.Buffer
    rope: T.Buffer
    slots: T.Buffer  # int32 [2] in registers, read a tile ahead of their use
    token: T.PrimExpr
    first_key: T.PrimExpr
    tiles: T.PrimExpr
    thread: T.PrimExpr

    @property
    def packed(self) -> bool:
        return int(self.kv.shape[2]) != KEY_DIM

    @property
    def tile_keys(self) -> int:
        return int(self.latent.shape[1])

    def slot(self, tile: T.PrimExpr, row: T.PrimExpr) -> T.PrimExpr:
        position = once(self.first_key + tile * self.tile_keys + row)
        return T.if_then_else(position < self.indices.shape[1], self.indices[self.token, position], -1)

    def in_cache(self, slot: T.PrimExpr) -> T.PrimExpr:
        return T.cast(slot, T.uint32) < T.cast(self.kv.shape[0] * self.kv.shape[1], T.uint32)


def locate(
    args: Signature, block: T.PrimExpr, split: T.PrimExpr, block_heads: int, tile_keys: int
) -> tuple[T.PrimExpr, T.PrimExpr, T.PrimExpr, T.PrimExpr]:
    """Return a thread block's token, first head, first position in ``indices`` and tile count (maybe 0)."""
    splits, _, heads = args.lse.shape
    head_blocks = T.ceildiv(heads, block_heads)
    token = once(T.truncdiv(block, head_blocks))
    tiles = T.ceildiv(args.indices.shape[1], tile_keys)
    share = once(T.truncdiv(tiles + splits - 1, splits))
    first_head = once((block - token * head_blocks) * block_heads)
    return (
        token,
        first_head,
        once(split * share * tile_keys),
        once(T.max(T.min(share, tiles - split * share), 0)),
    )


@T.macro
def gather_queries(
    walk: Walk, q: T.Buffer, first_head: T.PrimExpr, latent: T.Buffer, stage: int, rope: T.Buffer
) -> None:
    """Start copying a block of heads into ``latent[stage]`` and ``rope``, with zeros past the last."""
    column = walk.thread % _PLAIN_LANES * CHUNK
    for first_row in T.unroll(0, rope.shape[0], walk.tile_keys // 2):
        row = first_row + walk.thread // _PLAIN_LANES
        valid = first_head + row < q.shape[1]
        head = T.Select(valid, first_head + row, 0)
        for at in T.unroll(0, LATENT_DIM, ROPE_DIM):
            copy_async(latent[stage, row, at + column], q[walk.token, head, at + column], CHUNK, valid)
        copy_async(rope[row, column], q[walk.token, head, LATENT_DIM + column], CHUNK, valid)


@T.macro
def fetch_slots(walk: Walk, tile: T.PrimExpr) -> None:
    """Read the indices that this thread needs to gather ``tile``."""
    slots = walk.slots
    if walk.packed:
        slots[0] = walk.slot(tile, walk.thread // _PACKED_LANES)
    else:
        for turn in T.unroll(2):
            slots[turn] = walk.slot(tile, turn * (walk.tile_keys // 2) + walk.thread // _PLAIN_LANES)


@T.macro
def gather_keys(walk: Walk, stage: T.PrimExpr) -> None:
    """Start copying this thread's share of the tile last fetched. A slot outside the cache gives zeros."""
    kv, latent, rope = walk.kv, walk.latent, walk.rope
    for turn in T.unroll(1 if walk.packed else 2):
        valid = walk.in_cache(walk.slots[turn])
        slot = T.Select(valid, walk.slots[turn], 0)
        page = once(T.truncdiv(slot, kv.shape[1]))
        offset = once(slot - page * kv.shape[1])
        if walk.packed:
            row = walk.thread // _PACKED_LANES
            column = walk.thread % _PACKED_LANES * 2 * CHUNK
            for at in T.unroll(0, LATENT_DIM, _PACKED_STEP):
                copy_async(
                    latent[stage, row, at + column], kv[page, offset, (at + column) // 2], CHUNK, valid
                )
            copy_async(
                latent[stage, row, _SCALES_COLUMN + column], kv[page, offset, SCALES_AT // 2], CHUNK, valid
            )
            for at in T.unroll(0, ROPE_DIM, ROPE_DIM // 2):
                copy_async(
                    rope[stage * walk.tile_keys + row, at + column // 2],
                    kv[page, offset, ROPE_AT // 2 + at + column // 2],
                    CHUNK,
                    valid,
                )
        else:
            row = turn * (walk.tile_keys // 2) + walk.thread // _PLAIN_LANES
            column = walk.thread % _PLAIN_LANES * CHUNK
            for at in T.unroll(0, LATENT_DIM, ROPE_DIM):
                copy_async(latent[stage, row, at + column], kv[page, offset, at + column], CHUNK, valid)
            copy_async(
                rope[stage * walk.tile_keys + row, column],
                kv[page, offset, LATENT_DIM + column],
                CHUNK,
                valid,
            )


@T.macro
def widen_keys(walk: Walk, stage: T.PrimExpr) -> None:
    """Turn the packed bytes that this thread gathered, once they have landed, into bfloat16."""
    row = walk.thread // _PACKED_LANES
    column = walk.thread % _PACKED_LANES * 2 * CHUNK
    for at in T.unroll(0, LATENT_DIM, _PACKED_STEP):
        widen_fp8(
            walk.latent[stage, row, at + column],
            walk.latent[stage, row, at + column + CHUNK],
            walk.latent[stage, row, _SCALES_COLUMN + column],
            at // SCALE_BLOCK,
        )


def log2_logit(dot: T.PrimExpr, scale: T.PrimExpr, cap: T.PrimExpr, capped: bool) -> T.PrimExpr:
    return T.tanh(dot * (scale / cap)) * (cap * LOG2_E) if capped else dot * (scale * LOG2_E)


@T.macro
def softmax_step(logits: T.Buffer, peak: T.Buffer, rescale: T.Buffer) -> None:
    """Raise ``peak`` to cover base-2 ``logits`` and exponentiate them; ``rescale`` corrects earlier sums."""
    T.copy(peak, rescale)
    T.reduce_max(logits, peak, dim=1, clear=False)
    for h in T.Parallel(logits.shape[0]):
        rescale[h] = exp2(rescale[h] - peak[h])
    for h, n in T.Parallel(*logits.shape):
        logits[h, n] = exp2(logits[h, n] - peak[h])


def natural_lse(peak: T.PrimExpr, total: T.PrimExpr) -> T.PrimExpr:
    return (peak + T.log2(total)) * (1 / LOG2_E)


def normalizer(total: T.PrimExpr) -> T.PrimExpr:
    return T.Select(total == 0, T.float32(0), 1 / total)


@T.macro
def store_rows(
    walk: Walk, result: T.Buffer, out: T.Buffer, split: T.PrimExpr, first_head: T.PrimExpr, barrier: int
) -> None:
    """Write the ``result`` fragment's real heads. bfloat16 passes through stage 0 to fill whole lines."""
    heads, threads = result.shape[0], 4 * walk.tile_keys
    if out.dtype == "float32":
        for h, d in T.Parallel(heads, LATENT_DIM):
            if first_head + h < out.shape[2]:
                out[split, walk.token, first_head + h, d] = result[h, d]
    else:
        T.copy(result, walk.latent[0, :heads, :])
        T.sync_threads(barrier, threads)
        lanes = LATENT_DIM // CHUNK
        column = walk.thread % lanes * CHUNK
        for first_row in T.unroll(0, heads, threads // lanes):
            h = first_row + walk.thread // lanes
            if first_head + h < out.shape[2]:
                for i in T.vectorized(CHUNK):
                    out[split, walk.token, first_head + h, column + i] = walk.latent[0, h, column + i]

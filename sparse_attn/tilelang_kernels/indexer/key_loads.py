"""How the loader warps of ``scores_sm90`` stream tiles of keys and their scales round a ring."""

from typing import NamedTuple

import tilelang.language as T

from sparse_attn.tilelang_kernels.indexer import common
from sparse_attn.tilelang_kernels.indexer.common import TILE
from sparse_attn.tilelang_kernels.primitives import paging
from sparse_attn.tilelang_kernels.primitives.pdl_cluster import pdl_trigger
from sparse_attn.tilelang_kernels.primitives.ptx import copy_async, element, once, when

STAGES = 4
RUN = 16  # keys that a block of several queries takes to be neighbours in memory
CHUNK = 16  # bytes in a copy


class Ring(NamedTuple):
    """The stages through which keys pass, and their barriers."""

    keys: T.Buffer
    scales: T.Buffer
    full: T.Buffer
    empty: T.Buffer


def _locate_key(args: common.Signature, place: paging.Place) -> tuple[T.PrimExpr, T.PrimExpr]:
    """Return the addresses of a key and of its scale."""
    scale = T.cast(place.page, T.uint32) * args.key_scale.strides[0] + place.offset
    return once(paging.row_address(args.keys, place)), once(T.cast(scale, T.uint32))


@T.macro
def stream_keys(args: common.Signature, share: common.Share, ring: Ring, block_bits: T.PrimExpr) -> None:
    """One warp looks up every key, several tiles at once to hide that latency."""
    lane = T.get_thread_binding() % 32
    addresses = T.alloc_local((STAGES, TILE // 32, 2), T.uint32)
    for turn in T.serial(T.ceildiv(share.tiles, STAGES)):
        for stage in T.unroll(STAGES):
            for half in T.unroll(TILE // 32):
                place = common.find_key(args, share, turn * STAGES + stage, half * 32 + lane, block_bits)
                addresses[stage, half, 0], addresses[stage, half, 1] = _locate_key(args, place)
        for stage in T.unroll(STAGES):
            with when(turn * STAGES + stage < share.tiles):
                T.barrier_wait(ring.empty[stage], (turn + 1) % 2)
                for half in T.unroll(TILE // 32):
                    paging.copy_rows(ring.keys, stage, half * 32, args.keys, addresses[stage, half, 0])
                    copy_async(
                        ring.scales[stage, half * 32 + lane],
                        element(args.key_scale, T.cast(addresses[stage, half, 1], T.int64)),
                        1,
                        addresses[stage, half, 0] != T.uint32(paging.NOWHERE),
                    )
                T.cp_async_barrier_noinc(ring.full[stage])
    pdl_trigger()
    T.ptx_wait_group(0)


@T.macro
def stream_runs(args: common.Signature, share: common.Share, ring: Ring) -> None:
    """Four warps copy a run of each tile. That takes few issue slots, which the math warps are short of."""
    first_row, lane = T.get_thread_binding() % 128 // 32 * RUN, T.get_thread_binding() % 32
    width = ring.keys.shape[2]
    for turn in T.serial(T.ceildiv(share.tiles, 32)):
        keys, scales = _locate_key(args, common.find_key(args, share, turn * 32 + lane, first_row, 0))
        for j in T.serial(T.min(share.tiles - turn * 32, 32)):
            stage, key = j % STAGES, once(T.shfl_sync(keys, j))
            source = once(T.cast(key, T.int64) * CHUNK + lane * CHUNK)
            left = args.scores.shape[1] - (share.first_tile + turn * 32 + j) * TILE - first_row
            rows = once(T.Select(key == T.uint32(paging.NOWHERE), 0, left))
            scale = once(T.cast(T.shfl_sync(scales, j), T.int64) + lane)
            T.barrier_wait(ring.empty[stage], (j // STAGES + 1) % 2)
            for at in T.unroll(0, RUN * width, 32 * CHUNK):
                row = (at + lane * CHUNK) // width
                copy_async(
                    ring.keys[stage, first_row + row, lane * CHUNK % width],
                    element(args.keys, source + at),
                    CHUNK,
                    row < rows,
                )
            if lane < RUN:
                copy_async(
                    ring.scales[stage, first_row + lane], element(args.key_scale, scale), 1, lane < rows
                )
            T.cp_async_barrier_noinc(ring.full[stage])
    pdl_trigger()
    T.ptx_wait_group(0)

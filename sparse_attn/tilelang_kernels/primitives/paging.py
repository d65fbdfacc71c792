"""Paged caches as kernels read them: any page size, row by row. An absent table arrives empty."""

from typing import NamedTuple

import tilelang.language as T

from sparse_attn.tilelang_kernels.primitives.ptx import copy_async, element, offset_of, once

CHUNK_BYTES = 16
NOWHERE = 0xFFFFFFFF


class Place(NamedTuple):
    page: T.PrimExpr  # 0 if there is no such page
    offset: T.PrimExpr
    exists: T.PrimExpr


def page_table() -> T.Buffer:
    """The annotation of a page table."""
    return T.Tensor(T.dynamic("sequences, table_width"), T.int32)


def slots() -> T.Buffer:
    """The annotation of the slots that new tokens go to."""
    return T.Tensor((T.dynamic("slot_count"),), T.int64)


def cache_with_heads(name: str, width: int, dtype: T.dtype, sizes: tuple[T.PrimExpr, ...]) -> T.Buffer:
    """The annotation of a cache [pages, page_size, groups, width] with strides of its own."""
    strides = T.dynamic(f"{name}_page_stride, {name}_row_stride, {name}_group_stride")
    return T.StridedTensor((*sizes, width), (*strides, 1), dtype)


def find(
    table: T.Buffer,
    sequence: T.PrimExpr,
    column: T.PrimExpr,
    wanted: T.PrimExpr,
    pages: T.PrimExpr,
    page_size: T.PrimExpr,
) -> Place:
    """Return where ``column`` is stored. Unless ``wanted``, it may be any number, and does not exist."""
    column = once(T.Select(wanted, column, 0))
    entry = once(T.truncdiv(column, page_size))
    page = once(T.if_then_else(table.shape[0] > 0, table[sequence, entry], entry))
    exists = once(T.And(wanted, T.cast(page, T.uint32) < T.cast(pages, T.uint32)))
    return Place(once(T.Select(exists, page, 0)), once(column - entry * page_size), exists)


def find_slot(slots: T.Buffer, token: T.PrimExpr, page_size: T.PrimExpr) -> Place:
    """Return where ``token`` goes. Slot -1 does not exist. Without ``slots``, tokens go in their order."""
    slot = once(T.if_then_else(slots.shape[0] > 0, T.cast(slots[token], T.int32), token))
    page = once(T.truncdiv(T.max(slot, 0), page_size))
    return Place(page, once(slot - page * page_size), once(slot >= 0))


def row_address(cache: T.Buffer, place: Place, *group: T.PrimExpr) -> T.PrimExpr:
    """Return where a row starts, in 16-byte chunks so as to fit 32 bits, or ``NOWHERE``."""
    offset = offset_of(cache, place.page, place.offset, *group, 0)
    return T.Select(place.exists, T.cast(offset // _chunk(cache), T.uint32), T.uint32(NOWHERE))


@T.macro
def copy_rows(
    tile: T.Buffer, stage: T.PrimExpr, first_row: T.PrimExpr, cache: T.Buffer, address: T.PrimExpr
) -> None:
    """Start copying into ``tile[stage]`` the 32 rows whose addresses a warp's lanes hold.

    A row that is ``NOWHERE``, and channels that the cache does not have, become zeros.
    """
    chunk, lane = _chunk(cache), T.get_thread_binding() % 32
    lanes = min(int(tile.shape[2]) // chunk, 8)  # that share a row, and read whole lines where they can
    column = lane % lanes * chunk
    for turn in T.unroll(lanes):
        row = turn * (32 // lanes) + lane // lanes
        shared = once(T.shfl_sync(address, row))
        valid = once(shared != T.uint32(NOWHERE))
        source = once(T.cast(shared, T.int64) * chunk + column)
        for at in T.unroll(0, tile.shape[2], lanes * chunk):
            stored = T.And(valid, at + column < cache.shape[-1])
            copy_async(tile[stage, first_row + row, at + column], element(cache, source + at), chunk, stored)


def _chunk(cache: T.Buffer) -> int:
    return CHUNK_BYTES * 8 // cache.dtype.bits

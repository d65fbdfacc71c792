"""The gradients of attention to one tile of keys, by a run of queries.

Each warpgroup keeps the gradients of 64 keys and values in registers, and the run's (query, head) rows pass
by in tiles of 64. Logits are transposed, so that the weights are the A operand of both sums. A warp fetches
16 rows of each tile, in its warpgroup's share of the channels. Their gradient goes back through the same
shared memory, to be added in whole lines while the next tile is scored.
"""

from collections.abc import Callable
from typing import NamedTuple

import tilelang.language as T
import torch
from tilelang.layout import make_swizzled_layout

from sparse_attn.tilelang_kernels.block_attention.common import narrow
from sparse_attn.tilelang_kernels.primitives import paging, ptx, wgmma
from sparse_attn.tilelang_kernels.primitives.online_softmax import LOG2_E
from sparse_attn.tilelang_kernels.primitives.ptx import address, copy_async, element, exp2, once, when
from sparse_attn.tilelang_kernels.runtime.jit import read_header

PRELUDE = ptx.PRELUDE + read_header(__file__)
WIDTH = 128
ROWS = 64  # in a tile, and the keys of a warpgroup
PANEL = 64  # channels in 128 bytes
TILE_BYTES = 2 * ROWS * WIDTH


class Tensors(NamedTuple):
    """What both kernels take. All are contiguous, and the first five have a row for each query and head."""

    q: T.Buffer
    d_out: T.Buffer
    lse: T.Buffer
    delta: T.Buffer
    d_q: T.Buffer
    keys: T.Buffer
    values: T.Buffer
    d_keys: T.Buffer
    d_values: T.Buffer
    starts: T.Buffer
    ends: T.Buffer
    table: T.Buffer


def annotations(dtype: torch.dtype) -> Tensors:
    rows, tokens = T.dynamic("rows, tokens")
    cache = (*T.dynamic("pages, page_size, groups"), WIDTH)
    by_row = [((rows, WIDTH), dtype)] * 2 + [((rows,), torch.float32)] * 2 + [((rows, WIDTH), torch.float32)]
    by_key = [(cache, dtype)] * 2 + [(cache, torch.float32)] * 2
    declared = by_row + by_key + [((tokens,), torch.int32)] * 2
    return Tensors._make([*(T.Tensor(shape, T.dtype(kind)) for shape, kind in declared), paging.page_table()])


class Tiles(NamedTuple):
    """A thread block's shared memory. The last four have two stages."""

    keys: T.Buffer
    values: T.Buffer
    d_logits: T.Buffer
    q: T.Buffer
    d_out: T.Buffer
    terms: T.Buffer  # each row's LSE and delta
    windows: T.Buffer  # its start and end

    @property
    def channels(self) -> int:
        """Those of the rows that one warpgroup moves."""
        return WIDTH * ROWS // int(self.keys.shape[1])


def allocate(keys: int, dtype: torch.dtype) -> Tiles:
    shapes = [(1, keys, WIDTH)] * 2 + [(keys, ROWS)] + [(2, ROWS, WIDTH)] * 2
    operands = [T.alloc_shared(shape, T.dtype(dtype)) for shape in shapes]
    T.annotate_layout({tile: make_swizzled_layout(tile) for tile in operands})
    return Tiles._make(operands + [T.alloc_shared((2, 2, ROWS), kind) for kind in (T.float32, T.int32)])


class Run(NamedTuple):
    """Queries of one sequence and group that see some of the same keys."""

    count: T.PrimExpr
    owner: Callable[[T.PrimExpr], T.PrimExpr]  # from a query's number in the run to query * groups + group
    heads: T.PrimExpr  # in a group
    sequence: T.PrimExpr
    group: T.PrimExpr
    first_column: T.PrimExpr
    end: T.PrimExpr  # the greatest of their ends. Later columns may hold NaN

    def number(self, tile: T.PrimExpr) -> T.PrimExpr:
        """Return the place in the run of this lane's row. Lane ``l`` has its warp's row ``l % 16``."""
        thread = T.get_thread_binding()
        return tile * ROWS + thread // 32 % 4 * 16 + thread % 16

    def owner_in(self, tile: T.PrimExpr) -> T.PrimExpr:
        query = once(T.truncdiv(self.number(tile), self.heads))
        return T.if_then_else(query < self.count, self.owner(query), -1)

    def row_in(self, tile: T.PrimExpr, owner: T.PrimExpr) -> T.PrimExpr:
        """Return this lane's row, which is negative past the run's end."""
        return owner * self.heads + T.truncmod(self.number(tile), self.heads)

    def find(self, tensors: Tensors, key: T.PrimExpr) -> paging.Place:
        column = self.first_column + key
        return paging.find(tensors.table, self.sequence, column, column < self.end, *tensors.keys.shape[:2])


@T.macro
def _fetch_rows(
    tensors: Tensors, tiles: Tiles, stage: T.PrimExpr, row: T.PrimExpr, owner: T.PrimExpr
) -> None:
    """Start copying this warp's rows. Those past the run's end become zeros."""
    thread = T.get_thread_binding()
    lane, first_row, column = thread % 32, thread // 32 % 4 * 16, thread // 128 * PANEL + thread % 8 * 8
    for turn in T.unroll(4):
        place = turn * 4 + lane // 8
        shared = once(T.shfl_sync(row, place))
        source = once(T.cast(T.max(shared, 0), T.int64) * WIDTH + column)
        for at in T.unroll(0, tiles.channels, PANEL):
            copy_async(
                tiles.q[stage, first_row + place, column + at],
                element(tensors.q, source + at),
                8,
                shared >= 0,
            )
            copy_async(
                tiles.d_out[stage, first_row + place, column + at],
                element(tensors.d_out, source + at),
                8,
                shared >= 0,
            )
    if thread < 128:
        own, query = once(T.max(row, 0)), once(T.truncdiv(T.max(owner, 0), tensors.keys.shape[2]))
        if lane < 16:
            copy_async(tiles.terms[stage, 0, first_row + lane], tensors.lse[own], 1, row >= 0)
            copy_async(tiles.windows[stage, 0, first_row + lane], tensors.starts[query], 1, row >= 0)
        else:
            copy_async(tiles.terms[stage, 1, first_row + lane - 16], tensors.delta[own], 1, row >= 0)
            copy_async(tiles.windows[stage, 1, first_row + lane - 16], tensors.ends[query], 1, row >= 0)
    T.ptx_commit_group()


@T.macro
def _stage_gradient(tiles: Tiles, stage: T.PrimExpr, d_rows: T.Buffer) -> None:
    """Put ``d_rows`` where this warp's rows were: half in ``tiles.q``, and half in ``tiles.d_out``."""
    thread = T.get_thread_binding()
    lane, first_row, column = thread % 32, thread // 32 % 4 * 16, thread // 128 * PANEL
    for pair in T.unroll(tiles.channels // 8):
        panel, j, r = pair // 8, pair // 2 % 4, pair % 2
        row, at = first_row + lane // 4 + 8 * r, column + panel * PANEL + j * 16 + lane % 4 * 4
        i = panel * 32 + j * 4 + 2 * r
        _store_pair(tiles.q[stage, row, at], d_rows, i)
        _store_pair(tiles.d_out[stage, row, at], d_rows, i + 16)
    T.sync_warp()


def _store_pair(target: T.BufferLoad, terms: T.Buffer, at: T.PrimExpr) -> T.PrimExpr:
    return T.call_extern("handle", "store_pair", address(target, 4), terms[at], terms[at + 1])


def _add_chunk(sums: T.BufferLoad, staged: T.BufferLoad, wanted: T.PrimExpr) -> T.PrimExpr:
    return T.call_extern("handle", "add_chunk", address(sums, 1), address(staged, 8), wanted)


@T.macro
def _add_gradient(tensors: Tensors, tiles: Tiles, stage: T.PrimExpr, row: T.PrimExpr) -> None:
    thread = T.get_thread_binding()
    lane, first_row, column = thread % 32, thread // 32 % 4 * 16, thread // 128 * PANEL
    for turn in T.unroll(4):
        place = turn * 4 + lane // 8
        shared = once(T.shfl_sync(row, place))
        target = once(T.cast(shared, T.int64) * WIDTH + column + lane % 8 * 4)
        for at in T.unroll(0, tiles.channels, PANEL):
            staged = stage, first_row + place, column + at + lane % 8 * 8
            _add_chunk(element(tensors.d_q, target + at), tiles.q[staged], shared >= 0)
            _add_chunk(element(tensors.d_q, target + at + PANEL // 2), tiles.d_out[staged], shared >= 0)
    T.sync_warp()


@T.macro
def _hide_unseen(tiles: Tiles, stage: T.PrimExpr, first_column: T.PrimExpr, weights: T.Buffer) -> None:
    """Most tiles need no mask, so each warp first looks whether any row's window cuts its 16 keys."""
    lane, windows = T.get_thread_binding() % 32, tiles.windows
    first = once(first_column + T.get_thread_binding() // 32 * 16)
    start = T.max(windows[stage, 0, lane], windows[stage, 0, lane + 32])
    end = T.min(windows[stage, 1, lane], windows[stage, 1, lane + 32])
    with when(T.any_sync(T.Or(start > first, end < first + 16)) != 0):
        for i in T.unroll(32):
            row, column = i // 4 * 8 + lane % 4 * 2 + i % 2, first + lane // 4 + i // 2 % 2 * 8
            seen = T.And(windows[stage, 0, row] <= column, column < windows[stage, 1, row])
            weights[i] = T.Select(seen, weights[i], T.float32(0))


def uniform(value: T.PrimExpr) -> T.PrimExpr:
    """Tell the compiler that a warp agrees on ``value``. Descriptors then stay in uniform registers."""
    return once(T.shfl_sync(value, 0))


@T.macro
def _described(tile: T.Buffer, offset_bytes: T.PrimExpr, panel_bytes: int = 16) -> T.Buffer:
    descriptor = T.alloc_wgmma_desc()
    T.call_extern("handle", "describe_here", descriptor.data, tile.access_ptr("r"), offset_bytes, panel_bytes)
    return descriptor


@T.macro
def _start_dots(
    result: T.Buffer, keys: T.Buffer, warpgroup: T.PrimExpr, rows: T.Buffer, stage: T.PrimExpr
) -> None:
    a, b = _described(keys, warpgroup * (ROWS * 128)), _described(rows, stage * TILE_BYTES)
    T.clear(result)  # which frees its registers until here
    wgmma.begin(result)
    for step in T.unroll(WIDTH // 16):
        at = wgmma.step_bytes(step, keys.shape[1]), wgmma.step_bytes(step, ROWS)
        wgmma.step_from_shared(result, ROWS, str(rows.dtype), a, at[0], b, at[1], step > 0)
    T.warpgroup_commit_batch()


@T.macro
def _start_sum(result: T.Buffer, factors: T.Buffer, rows: T.Buffer, stage: T.PrimExpr) -> None:
    b = _described(rows, stage * TILE_BYTES, ROWS * 128)
    wgmma.begin(result)
    for step in T.unroll(ROWS // 16):
        wgmma.step_from_registers(result, WIDTH, factors, step * 8, b, step * 16 * 128, transpose=False)
    T.warpgroup_commit_batch()


@T.macro
def _start_rows(result: T.Buffer, tiles: Tiles, warpgroup: T.PrimExpr) -> None:
    panel_bytes = int(tiles.keys.shape[1]) * 128
    a, b = (
        _described(tiles.d_logits, 0, panel_bytes),
        _described(tiles.keys, warpgroup * panel_bytes, panel_bytes),
    )
    T.clear(result)
    wgmma.begin(result)
    for step in T.unroll(tiles.keys.shape[1] // 16):
        at = step * 16 * 128
        wgmma.step_from_shared(
            result, tiles.channels, str(tiles.q.dtype), a, at, b, at, step > 0, across=True
        )
    T.warpgroup_commit_batch()


@T.macro
def add_gradients(tensors: Tensors, tiles: Tiles, run: Run, scale: T.PrimExpr) -> None:
    thread, keys, dtype = T.get_thread_binding(), int(tiles.keys.shape[1]), tiles.q.dtype
    lane, warp = thread % 32, thread // 32
    owner = T.alloc_var(T.int32, init=run.owner_in(0))
    stored = once(paging.row_address(tensors.keys, run.find(tensors, thread % keys), run.group))
    if thread < keys:
        paging.copy_rows(tiles.keys, 0, warp * 32, tensors.keys, stored)
    else:
        paging.copy_rows(tiles.values, 0, warp * 32 - keys, tensors.values, stored)
    row, last_row = T.alloc_var(T.int32, init=run.row_in(0, owner)), T.alloc_var(T.int32, init=-1)
    _fetch_rows(tensors, tiles, 0, row, owner)
    owner = run.owner_in(1)

    d_keys, d_values = T.alloc_local((WIDTH // 2,), T.float32), T.alloc_local((WIDTH // 2,), T.float32)
    dots, d_dots = T.alloc_local((32,), T.float32), T.alloc_local((32,), T.float32)
    weights, d_logits = T.alloc_local((32,), dtype), T.alloc_local((32,), dtype)
    d_rows = T.alloc_local((tiles.channels // 2,), T.float32)
    warpgroup = uniform(thread // 128)
    T.clear(d_keys)
    T.clear(d_values)
    T.ptx_wait_group(0)
    T.fence_proxy_async()
    T.sync_threads()

    steps = once(T.ceildiv(run.count * run.heads, ROWS))
    for tile in T.serial(steps):
        stage = tile % 2
        _start_dots(dots, tiles.keys, warpgroup, tiles.q, stage)
        _start_dots(d_dots, tiles.values, warpgroup, tiles.d_out, stage)
        _add_gradient(tensors, tiles, 1 - stage, last_row)
        last_row = row
        row = run.row_in(tile + 1, owner)
        _fetch_rows(tensors, tiles, 1 - stage, row, owner)
        owner = run.owner_in(tile + 2)

        wgmma.wait(dots, 1)
        for i in T.unroll(32):
            lse = tiles.terms[stage, 0, i // 4 * 8 + lane % 4 * 2 + i % 2]
            dots[i] = exp2(dots[i] * (scale * LOG2_E) - lse * LOG2_E)
        _hide_unseen(tiles, stage, run.first_column, dots)
        wgmma.wait(d_dots)
        narrow(weights, dots)
        _start_sum(d_values, weights, tiles.d_out, stage)
        for i in T.unroll(32):
            delta = tiles.terms[stage, 1, i // 4 * 8 + lane % 4 * 2 + i % 2]
            dots[i] = dots[i] * (d_dots[i] - delta) * scale
        narrow(d_logits, dots)
        for step in T.unroll(ROWS // 16):
            ptx.store_matrices(
                tiles.d_logits[warp * 16 + lane % 16, step * 16 + lane // 16 * 8], d_logits[step * 8]
            )
        _start_sum(d_keys, d_logits, tiles.q, stage)
        T.ptx_wait_group(0)
        T.fence_proxy_async()
        T.sync_threads()

        wgmma.wait(d_values, 1)
        _start_rows(d_rows, tiles, warpgroup)
        wgmma.wait(d_rows)
        wgmma.wait(d_keys)
        T.sync_threads()
        _stage_gradient(tiles, stage, d_rows)

    _add_gradient(tensors, tiles, 1 - steps % 2, last_row)
    for r in T.unroll(2):
        place = run.find(tensors, warp * 16 + lane // 4 + 8 * r)
        target = ptx.offset_of(tensors.d_keys, place.page, place.offset, run.group, lane % 4 * 2)
        with when(place.exists):
            for j in T.unroll(WIDTH // 8):
                _add_pair(element(tensors.d_keys, target + j * 8), d_keys, 4 * j + 2 * r)
                _add_pair(element(tensors.d_values, target + j * 8), d_values, 4 * j + 2 * r)


def _add_pair(sums: T.BufferLoad, terms: T.Buffer, at: T.PrimExpr) -> T.PrimExpr:
    return T.call_extern("handle", "add_pair", address(sums, 2), terms[at], terms[at + 1])

"""How the training kernels move rows of contiguous 16-bit tensors [..., width] in and out of their tiles.

Those kernels are written on ``T.gemm``, so one source gives WGMMA with Hopper's tiles and ``mma.sync`` with
the portable ones.
"""

from collections.abc import Callable
from typing import NamedTuple

import tilelang.language as T

from sparse_attn.tilelang_kernels.primitives.ptx import copy_async, element, once

BY_ROW, BY_COLUMN = T.GemmWarpPolicy.FullRow, T.GemmWarpPolicy.FullCol
OWN_BARRIER = 15
CHUNK = 8  # values in a 16-byte copy

RowOf = Callable[[T.PrimExpr], T.PrimExpr]  # a tile's row -> the tensor's, or -1


class Warps(NamedTuple):
    """Warps that gather tiles and multiply them together."""

    threads: int
    hopper: bool

    def sync(self) -> T.PrimExpr:
        return T.sync_threads(OWN_BARRIER, self.threads)

    def settle(self) -> None:
        """Wait for all their copies and stores, so that a GEMM can read them."""
        T.evaluate(T.ptx_commit_group())
        T.evaluate(T.ptx_wait_group(0))
        if self.hopper:
            T.evaluate(T.fence_proxy_async())
        T.evaluate(self.sync())

    def start(self, a: T.Buffer, b: T.Buffer, result: T.Buffer, **options: object) -> T.PrimExpr:
        """``T.gemm``, which on Hopper runs on until ``wait``."""
        return (T.wgmma_gemm if self.hopper else T.gemm)(a, b, result, **options)

    def wait(self, *results: T.Buffer, pending: int = 0) -> None:
        """Wait for ``results``, which all but the last ``pending`` GEMMs complete."""
        if self.hopper:
            T.evaluate(T.wait_wgmma(pending))
            for result in results:
                T.warpgroup_fence_operand(
                    result, num_regs=int(result.shape[0] * result.shape[1]) // self.threads
                )


@T.macro
def gather(
    tile: T.Buffer,
    source: T.Buffer,
    row_of: RowOf,
    warps: Warps,
    first: int = 0,
    stage: tuple[T.PrimExpr, ...] = (),
) -> None:
    """Start copying rows of ``source``, from channel ``first`` on, into a ``stage``.

    Row -1, and channels that ``source`` does not have, become zeros.
    """
    lanes = min(int(tile.shape[-1]) // CHUNK, 8)  # that share a row, and read whole lines where they can
    column = T.get_thread_binding() % lanes * CHUNK
    for turn in T.unroll(tile.shape[-2] * lanes // warps.threads):
        own = (turn * warps.threads + T.get_thread_binding()) // lanes
        row = once(row_of(own))
        start = once(T.cast(T.max(row, 0), T.int64) * source.shape[-1] + first + column)
        for at in T.unroll(0, tile.shape[-1], lanes * CHUNK):
            stored = T.And(row >= 0, first + at + column < source.shape[-1])
            copy_async(tile[(*stage, own, at + column)], element(source, start + at), CHUNK, stored)


@T.macro
def store(
    result: T.Buffer, tile: T.Buffer, target: T.Buffer, row_of: RowOf, warps: Warps, first: int = 0
) -> None:
    """Write a GEMM's ``result`` to rows of ``target``, through a spare ``tile`` for whole lines."""
    lanes = int(tile.shape[1]) // CHUNK
    column = T.get_thread_binding() % lanes * CHUNK
    warps.sync()
    T.copy(result, tile)
    warps.sync()
    for turn in T.serial(tile.shape[0] * lanes // warps.threads):
        own = (turn * warps.threads + T.get_thread_binding()) // lanes
        row = once(row_of(own))
        if row >= 0 and first + column < target.shape[1]:
            for i in T.vectorized(CHUNK):
                target[row, first + column + i] = tile[own, column + i]


def staged(slots: T.Buffer, stage: T.PrimExpr) -> RowOf:
    return lambda row: slots[stage, row]


def head_rows(token: T.PrimExpr, first_head: T.PrimExpr, heads: T.PrimExpr) -> RowOf:
    """The rows of a block of one query's heads, in a tensor [tokens * heads, width]."""
    return lambda row: T.Select(first_head + row < heads, token * heads + first_head + row, -1)


def listed(indices: T.Buffer, token: T.PrimExpr, position: T.PrimExpr, count: T.PrimExpr) -> T.PrimExpr:
    """Read one of the ``count`` indices that begin a query's list; past them, -1."""
    return once(T.if_then_else(position < count, indices[token, position], -1))

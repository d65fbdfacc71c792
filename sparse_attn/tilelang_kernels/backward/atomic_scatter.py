"""Adding the gradients of gathered keys back to their rows, with atomics.

They are fastest as whole 128-byte lines that are in the L2 cache. Of every 16 channels a thread holds two
pairs, 8 apart; the sums keep those side by side, and ``summed`` puts the channels back in order. And thread
blocks go through ascending lists of keys together: a new one starts at a shared cursor, their mean position.

Float32 atomics round in the order of their arrival. Repeatable sums take two passes instead. The first counts
the terms and finds the largest. The second rounds each to a grid on which no float64 sum has to round.
"""

from collections.abc import Callable
from typing import NamedTuple

import tilelang.language as T
import torch
from torch import Tensor

from sparse_attn.tilelang_kernels.backward.gather import RowOf
from sparse_attn.tilelang_kernels.primitives import ptx
from sparse_attn.tilelang_kernels.primitives.ptx import address, once, when
from sparse_attn.tilelang_kernels.runtime.jit import read_header

PRELUDE = ptx.PRELUDE + read_header(__file__)
LINE = 32  # channels that are added together


class Sums(NamedTuple):
    rows: T.Buffer
    # If repeatable: a number whose last place is the grid's step (0 in the first pass), and the largest term.
    # Otherwise it holds the ``Cursor``.
    grid: T.Buffer

    @property
    def repeatable(self) -> bool:
        return self.rows.dtype == "float64"


class TileScheduler(NamedTuple):
    """The order of a thread block's tiles: from the cursor on, and round to it again."""

    tiles: T.PrimExpr
    first: T.PrimExpr
    increment: T.PrimExpr  # how far a tile moves the cursor
    elected: T.PrimExpr  # whether this thread moves the cursor

    def tile(self, step: T.PrimExpr) -> T.PrimExpr:
        """Past the last step, a tile that does not exist."""
        tile = self.first + step
        return once(
            T.Select(step < self.tiles, T.Select(tile < self.tiles, tile, tile - self.tiles), self.tiles)
        )


def whole_lines(width: int) -> int:
    """Return the channels that the sums keep for a gradient of that ``width``, a multiple of 16."""
    return width + -width % LINE


def annotations(rows: T.PrimExpr, width: int, repeatable: bool) -> Sums:
    return Sums(T.Tensor((rows, width), T.float64 if repeatable else T.float32), T.Tensor((2,), T.float64))


def join(sums: Sums, tiles: T.PrimExpr, threads: int) -> TileScheduler:
    """All ``threads`` of the block must call this, and the last of them ``advance`` and ``leave``."""
    tiles, elected = once(tiles), T.get_thread_binding() == threads - 1
    if sums.repeatable:
        T.evaluate(T.sync_threads())
        return TileScheduler(tiles, 0, 0, False)
    plan = T.alloc_shared((2,), T.int32, scope="shared")
    with when(elected):
        T.evaluate(
            T.call_extern("handle", "join_cursor", address(sums.grid[0], 1), tiles, address(plan[0], 2))
        )
    T.evaluate(T.sync_threads())
    return TileScheduler(tiles, once(plan[0]), plan[1], elected)


@T.macro
def advance(sums: Sums, scheduler: TileScheduler) -> None:
    if scheduler.elected:
        T.call_extern("handle", "move_cursor", address(sums.grid[0], 1), scheduler.increment)


@T.macro
def leave(sums: Sums, scheduler: TileScheduler) -> None:
    if scheduler.elected:
        T.call_extern("handle", "leave_cursor", address(sums.grid[0], 1))


@T.macro
def own_rows(rows: RowOf, keys: int) -> T.Buffer:
    """Look up where this thread adds to, for a GEMM whose warps each have 16 of ``keys`` rows."""
    own, thread = T.alloc_local((2, 2), T.int32), T.get_thread_binding()
    for r in T.unroll(2):
        for odd in T.unroll(2):
            own[r, odd] = rows(thread // 32 * 16 % keys + r * 8 + thread % 32 // 8 * 2 + odd)
    return own


@T.macro
def add(sums: Sums, column: int, terms: T.Buffer, rows: T.Buffer, channels: int) -> None:
    """Add the first ``channels`` of the GEMM result ``terms`` to ``own_rows``, from ``column`` on.

    Row -1 is skipped.
    """
    first = column + T.get_thread_binding() % 8 * 4
    for r in T.unroll(2):
        for at in T.unroll(0, channels, LINE):
            targets = sums.rows[rows[r, 0], first + at], sums.rows[rows[r, 1], first + at], sums.grid[0]
            own = terms.data, at // 2 + r * 2, rows[r, 0], rows[r, 1]
            T.call_extern("handle", "add_lines", *(address(target, 2) for target in targets), *own)


def repeatable() -> bool:
    return torch.are_deterministic_algorithms_enabled()


def summed(launch: Callable[[Tensor, Tensor], None], *results: Tensor) -> None:
    """Fill ``results``, whose rows lie side by side in the sums that ``launch(sums, grid)`` adds to."""
    widths = [whole_lines(result.shape[-1]) for result in results]
    dtype = torch.float64 if repeatable() else torch.float32
    sums = results[0].new_zeros(results[0].shape[:-1].numel(), sum(widths), dtype=dtype)
    grid = sums.new_zeros(2, dtype=torch.float64)
    if repeatable():
        launch(sums, grid)
        grid[0] = 3 * torch.exp2((grid[1] * sums.max()).clamp(min=2.0**-149).log2().ceil())
        sums.zero_()
    launch(sums, grid)
    for result, part in zip(results, sums.split(widths, 1), strict=True):
        pairs = part[:, : result.shape[-1]].unflatten(1, (-1, 4, 2, 2))
        result.view(len(sums), -1, 2, 4, 2).copy_(pairs.transpose(2, 3))

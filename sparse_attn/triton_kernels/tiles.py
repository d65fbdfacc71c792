"""Tiles of (query, head) pairs: the heads that share a group or a list, of neighbouring queries."""

from typing import NamedTuple

import triton
import triton.language as tl

from sparse_attn.triton_kernels.paging import Windows
from sparse_attn.triton_kernels.runtime import cdiv

NO_START = tl.constexpr(2**31 - 1)


class Tile(NamedTuple):
    """``rows`` pairs: ``queries`` with all the group's ``heads``, or one with one of ``parts`` of them."""

    rows: tl.constexpr
    heads: tl.constexpr
    queries: tl.constexpr
    parts: tl.constexpr

    @staticmethod
    def of(rows: int, heads: int) -> "Tile":
        return Tile(*map(tl.constexpr, (rows, heads, max(1, rows // heads), cdiv(heads, rows))))

    def count(self, windows: Windows) -> int:  # type: ignore[override]
        """Return how many runs of ``queries`` there are. None spans two sequences."""
        return windows.sequences * cdiv(windows.per_table, self.queries.value)


@triton.jit
def tile_queries(number: tl.tensor, per_table: tl.tensor, QUERIES: tl.constexpr) -> tl.tuple:
    """Return the sequence of the run of queries of that ``number``, its first query, and how many it has."""
    runs = tl.cdiv(per_table, QUERIES)
    sequence, first = (number // runs).to(tl.int64), number % runs * QUERIES
    return sequence, sequence * per_table + first, tl.minimum(per_table - first, QUERIES)


@triton.jit
def tile_rows(part: tl.tensor, queries: tl.tensor, tile: Tile) -> tl.tuple:
    """Return each row's query within the run of ``queries``, its head in the group, and if it has both."""
    pair = part * tile.rows + tl.arange(0, tile.rows)
    return tl.minimum(pair // tile.heads, queries - 1), pair % tile.heads, pair // tile.heads < queries


@triton.jit
def next_start(starts: tl.tensor, real: tl.tensor, after: tl.tensor) -> tl.tensor:
    """Blocks count from a query's start, so a tile takes one pass for each start among its rows."""
    return tl.min(tl.where(real & (starts > after), starts, NO_START))

"""What the kernels over blocks share: how the (query, head) pairs of one group fill a GEMM's rows."""

from typing import NamedTuple

import tilelang.language as T

from sparse_attn.tilelang_kernels.primitives.ptx import once
from sparse_attn.tilelang_kernels.primitives.windows import query_tile


class Rows(NamedTuple):
    """A thread block's rows: each of some consecutive queries, with some heads that share their keys."""

    tile: T.PrimExpr
    sequence: T.PrimExpr
    first_query: T.PrimExpr
    queries: T.PrimExpr
    group: T.PrimExpr
    first_head: T.PrimExpr
    heads: T.PrimExpr
    heads_per_query: T.PrimExpr  # rows apart that two queries lie; ``heads`` at least

    def at(self, row: T.PrimExpr) -> tuple[T.PrimExpr, T.PrimExpr, T.PrimExpr]:
        """Return a row's query in the tile, its head, and whether it is real. Spares repeat the first."""
        query = once(T.truncdiv(row, self.heads_per_query))
        head = once(row - query * self.heads_per_query)
        real = once(T.And(query < self.queries, head < self.heads))
        return once(T.Select(real, query, 0)), once(self.first_head + T.Select(real, head, 0)), real


def locate(
    block: T.PrimExpr, group: T.PrimExpr, group_heads: T.PrimExpr, per_sequence: T.PrimExpr, rows: int
) -> Rows:
    """Find the rows of a thread block. ``runtime.launch.row_tiles`` counts them the same way."""
    each = once(T.min(group_heads, rows))
    head_blocks = T.ceildiv(group_heads, rows)
    tile = once(T.truncdiv(block, head_blocks))
    skipped = once((block - tile * head_blocks) * rows)
    sequence, first_query, queries = query_tile(tile, per_sequence, once(T.truncdiv(rows, each)))
    first_head, heads = once(group * group_heads + skipped), once(T.min(group_heads - skipped, rows))
    return Rows(tile, sequence, first_query, queries, group, first_head, heads, each)

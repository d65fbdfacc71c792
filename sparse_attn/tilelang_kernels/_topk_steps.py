"""What both top-k kernels share: their arguments, the order of scores, and how a pick is reported."""

from typing import NamedTuple

import tilelang.language as T

from sparse_attn.tilelang_kernels import _paging as paging
from sparse_attn.tilelang_kernels._indexer_steps import candidate_column, candidate_origins
from sparse_attn.tilelang_kernels._ptx import once
from sparse_attn.tilelang_kernels._windows import bounds

SIGN, INFINITY = 1 << 31, 0x7F800000


class Signature(NamedTuple):
    """The tensor arguments of a top-k kernel."""

    scores: T.Buffer
    starts: T.Buffer
    ends: T.Buffer
    origins: T.Buffer
    table: T.Buffer
    picks: T.Buffer


class Report(NamedTuple):
    """How a row's positions become picks: through the candidates' ``origins``, then the ``table``."""

    args: Signature
    row: T.PrimExpr
    sequence: T.PrimExpr
    pages: T.PrimExpr
    page_size: T.PrimExpr
    block_bits: T.PrimExpr

    def pick(self, position: T.PrimExpr) -> T.PrimExpr:
        column = candidate_column(self.args.origins, self.row, position, self.block_bits)
        table = self.args.table
        wanted = T.cast(column, T.uint32) < T.cast(
            T.Select(table.shape[0] > 0, table.shape[1], 1) * self.page_size, T.uint32
        )
        place = paging.find(table, self.sequence, column, wanted, self.pages, self.page_size)
        return T.Select(place.exists, place.page * self.page_size + place.offset, -1)


def signature() -> Signature:
    rows, width, row_stride, k = T.dynamic("rows, width, row_stride, k")
    scores = T.StridedTensor((rows, width), (row_stride, 1), T.float32)
    return Signature(
        scores, *bounds(), candidate_origins(), paging.page_table(), T.Tensor((rows, k), T.int32)
    )


def order(score: T.PrimExpr) -> T.PrimExpr:
    """A uint32 that is higher for a better score. NaN gets 1, below -inf, and the two zeros are equal."""
    bits = once(T.reinterpret(score, T.uint32))
    magnitude = bits & T.uint32(SIGN - 1)
    number = T.Select(bits >= T.uint32(SIGN), T.uint32(SIGN) - magnitude, T.uint32(SIGN) | magnitude)
    return T.Select(magnitude > T.uint32(INFINITY), T.uint32(1), number)


@T.macro
def pad(report: Report, written: T.PrimExpr, thread: T.PrimExpr, threads: int) -> None:
    picks = report.args.picks
    for turn in T.serial(T.ceildiv(picks.shape[1] - written, threads)):
        place = written + turn * threads + thread
        if place < picks.shape[1]:
            picks[report.row, place] = -1

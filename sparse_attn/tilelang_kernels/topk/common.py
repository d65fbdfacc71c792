"""What the top-k kernels share: their arguments, the order of scores, and how an index is reported."""

from collections.abc import Callable
from typing import NamedTuple

import tilelang.language as T

from sparse_attn.tilelang_kernels.indexer.common import candidate_origins
from sparse_attn.tilelang_kernels.primitives import paging, pdl_cluster
from sparse_attn.tilelang_kernels.primitives.ptx import element, offset_of, once, when
from sparse_attn.tilelang_kernels.primitives.windows import bounds
from sparse_attn.tilelang_kernels.runtime.jit import read_header

SIGN, INFINITY = 1 << 31, 0x7F800000
LOOKUPS = 4

PRELUDE = pdl_cluster.PRELUDE + read_header(__file__)


class Signature(NamedTuple):
    """The tensor arguments of a top-k kernel."""

    scores: T.Buffer
    starts: T.Buffer
    ends: T.Buffer
    origins: T.Buffer
    table: T.Buffer
    selected: T.Buffer


class Report(NamedTuple):
    """How a row's positions become indices: through the candidates' ``origins``, then the ``table``."""

    args: Signature
    row: T.PrimExpr
    sequence: T.PrimExpr
    pages: T.PrimExpr
    page_size: T.PrimExpr
    block_bits: T.PrimExpr


def signature() -> Signature:
    rows, width, row_stride, k = T.dynamic("rows, width, row_stride, k")
    scores = T.StridedTensor((rows, width), (row_stride, 1), T.float32)
    return Signature(
        scores, *bounds(), candidate_origins(), paging.page_table(), T.Tensor((rows, k), T.int32)
    )


def not_a_number() -> T.PrimExpr:
    """What stands for a score past the window: it reaches no threshold, and loses every tie by its column."""
    return T.reinterpret(T.uint32(SIGN - 1), T.float32)


def order(score: T.PrimExpr) -> T.PrimExpr:
    """A uint32 that is higher for a better score. NaN gets 1, below -inf, and the two zeros are equal."""
    return T.call_pure_extern(T.uint32, "order_of", score)


def lowest_score(bar: T.PrimExpr) -> T.PrimExpr:
    """The lowest number whose order could be ``bar`` or more."""
    negative = T.min(T.uint32(SIGN) - T.min(bar, T.uint32(SIGN)), T.uint32(INFINITY)) | T.uint32(SIGN)
    return T.reinterpret(once(T.Select(bar >= T.uint32(SIGN), bar ^ T.uint32(SIGN), negative)), T.float32)


@T.macro
def write(
    report: Report,
    column_at: Callable[[T.PrimExpr], T.PrimExpr],
    count: T.PrimExpr,
    at: T.PrimExpr,
    threads: int,
) -> None:
    """Write the indices of ``count`` columns from place ``at`` on, a few at once to overlap lookups."""
    origins, table, selected = report.args.origins, report.args.table, report.args.selected
    batch, found = T.alloc_local((LOOKUPS,), T.int32), T.alloc_local((LOOKUPS,), T.int32)
    own_origins, own_table = offset_of(origins, report.row, 0), offset_of(table, report.sequence, 0)
    columns = once(T.Select(table.shape[0] > 0, table.shape[1], 1) * report.page_size)
    target = offset_of(selected, report.row, at)
    for turn in T.serial(T.ceildiv(count - T.get_thread_binding(), LOOKUPS * threads)):
        first = once(turn * LOOKUPS * threads + T.get_thread_binding())
        for j in T.unroll(LOOKUPS):
            batch[j] = column_at(T.min(first + j * threads, count - 1))
        with when(origins.shape[0] > 0):
            for j in T.unroll(LOOKUPS):
                found[j] = element(origins, own_origins + (batch[j] >> report.block_bits))
            for j in T.unroll(LOOKUPS):
                column = once(found[j] + (batch[j] & (1 << report.block_bits) - 1))
                batch[j] = T.Select(_below(column, columns), column, -1)
        with when(table.shape[0] > 0):
            for j in T.unroll(LOOKUPS):
                entry = once(T.cast(T.max(batch[j], 0), T.uint32) // T.cast(report.page_size, T.uint32))
                found[j] = element(table, own_table + T.cast(entry, T.int64))
                batch[j] -= T.cast(entry, T.int32) * report.page_size
            for j in T.unroll(LOOKUPS):
                exists = batch[j] >= 0 and _below(found[j], report.pages)
                batch[j] = T.Select(exists, found[j] * report.page_size + batch[j], -1)
        for j in T.unroll(LOOKUPS):
            if first + j * threads < count:
                selected[0, target + first + j * threads] = batch[j]


def _below(index: T.PrimExpr, count: T.PrimExpr) -> T.PrimExpr:
    return T.cast(index, T.uint32) < T.cast(count, T.uint32)


@T.macro
def pad(report: Report, written: T.PrimExpr, thread: T.PrimExpr, threads: int) -> None:
    selected = report.args.selected
    for turn in T.serial(T.ceildiv(selected.shape[1] - written, threads)):
        place = written + turn * threads + thread
        if place < selected.shape[1]:
            selected[report.row, place] = -1

"""Launching the top-k kernels."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from sparse_attn.tilelang_kernels.indexer.columns import Columns
from sparse_attn.tilelang_kernels.runtime.jit import Variant
from sparse_attn.tilelang_kernels.runtime.launch import sm_count
from sparse_attn.tilelang_kernels.topk.filtered import topk_filtered_kernel
from sparse_attn.tilelang_kernels.topk.radix import topk_kernel
from sparse_attn.tilelang_kernels.topk.rows import HELD


class Shape(NamedTuple):
    """The threads that share a row."""

    threads: int
    cluster: int
    with_prefilter: bool


class Target(NamedTuple):
    """Where indices go. With a table they are slots of ``pages`` pages; without, columns of one page."""

    selected: Tensor
    pages: int
    page_size: int


SHORT_SHAPES = [Shape(threads, cluster=1, with_prefilter=False) for threads in (32, 64, 256)]
LONG_SHAPE = Shape(256, cluster=1, with_prefilter=True)
CLUSTER_SHAPES = {  # by the most rows that run at once
    16: Shape(256, cluster=16, with_prefilter=True),
    96: Shape(256, cluster=4, with_prefilter=True),
}
WHOLE_GPU = 114  # SMs; with fewer, a GPU may have no 16 that can form a cluster


def variants(hopper: bool) -> Iterator[Variant]:
    """Yield the radix selects that ``shape_for`` chooses among."""
    for shape in (*SHORT_SHAPES, LONG_SHAPE, *(CLUSTER_SHAPES.values() if hopper else ())):
        yield topk_kernel(*shape)


def topk(
    scores: Tensor, k: int, starts: Tensor | None, ends: Tensor | None, hopper: bool, selected: Tensor
) -> None:
    mapped_topk(scores, k, starts, ends, None, None, hopper, selected)


def mapped_topk(
    scores: Tensor,
    k: int,
    starts: Tensor | None,
    ends: Tensor | None,
    offsets: Tensor | None,
    table: Tensor | None,
    hopper: bool,
    selected: Tensor,
) -> None:
    if not scores.numel() or (table is not None and not table.numel()):
        selected.fill_(-1)
        return
    scores = scores if scores.stride(1) == 1 and scores.stride(0) < 2**31 else scores.contiguous()
    columns = Columns.all(starts, ends, table, scores)
    if offsets is not None:  # the whole row is one block of candidates, whose origin is the shift
        columns = columns._replace(
            origins=offsets.contiguous().view(-1, 1), block_bits=scores.shape[1].bit_length()
        )
    target = Target(selected, 1, scores.shape[1]) if table is None else Target(selected, 2**31 - 1, 1)
    select(scores, columns, target, hopper)


def shape_for(scores: Tensor, hopper: bool) -> Shape:
    rows, width = scores.shape
    largest = 1 if not hopper else 16 if sm_count(scores.device) >= WHOLE_GPU else 8
    holding = [shape for shape in SHORT_SHAPES if width <= HELD * shape.threads]
    clusters = [shape for most, shape in CLUSTER_SHAPES.items() if rows <= most and shape.cluster <= largest]
    return (*holding, *clusters, LONG_SHAPE)[0]


def select(scores: Tensor, columns: Columns, target: Target, hopper: bool) -> None:
    topk_kernel(*shape_for(scores, hopper))(*_arguments(scores, columns, target), 1)


def select_from_lists(scores: Tensor, counts: Tensor, columns: Columns, target: Target) -> Columns:
    """Return the columns of the rows that the lists could not settle; the other windows are empty."""
    unsettled = counts.new_empty(len(scores))
    topk_filtered_kernel()(*_arguments(scores, columns, target), counts, unsettled)
    return columns._replace(ends=unsettled)


def select_unsettled(scores: Tensor, columns: Columns, target: Target) -> None:
    topk_kernel(*LONG_SHAPE)(*_arguments(scores, columns, target), 0)


def _arguments(scores: Tensor, columns: Columns, target: Target) -> tuple[Tensor | int, ...]:
    return scores, *columns.tensors, *target, columns.block_bits, len(scores) // columns.sequences

"""Exact top-k, alone and behind the index scores.

A program takes a row. It finds the k-th best score bit by bit, counting the scores that reach each trial,
and then lists those in the order of their columns. Three kernels first cut a long row down to candidates:
each of its lanes keeps a maximum, and no score under the k-th best of those can be selected.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_attn.triton_kernels import runtime
from sparse_attn.triton_kernels.counting import count_of, places_of
from sparse_attn.triton_kernels.index_scores import score
from sparse_attn.triton_kernels.paging import Windows, candidate_columns, candidate_size, find_slots, window
from sparse_attn.triton_kernels.runtime import Kernel, Unaligned, dense, row_chunks, with_dense_rows
from sparse_attn.triton_kernels.softmax import INF

ANY = tl.constexpr(0)  # the only order that NaN reaches. NaN also stands for what lies outside a window
LOWEST_ORDER = tl.constexpr(0x00800000)  # that of -inf
SHORT_ROWS = {256: 1, 1024: 1, 2048: 2}  # the lanes that hold a whole row, and their warps
LANES, WARPS = 4096, 8
WARP_STEP = 128  # scores that a warp lists at a time
SLICE_BITS = tl.constexpr(6)
SLICES = tl.constexpr(1 << SLICE_BITS.value)  # of a long row, which are filtered side by side
STEP = tl.constexpr(256)  # scores in a row that a program of the prefilter reads at a time


class Candidates(NamedTuple):
    """Those of one row. Each slice lists its own from its first column on."""

    columns: tl.tensor
    firsts: tl.tensor  # how many lie in the slices before each
    slice_length: tl.tensor


@triton.jit
def _order(score: tl.tensor) -> tl.tensor:
    """Return a uint32 that sorts as ``score`` does. Both zeros tie."""
    bits = score.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.uint32, bitcast=True) ^ 0x80000000


@triton.jit
def _score(order: tl.tensor) -> tl.tensor:
    """Return the lowest score that reaches ``order``, or NaN if none does."""
    signed = (tl.maximum(order, LOWEST_ORDER) ^ 0x80000000).to(tl.int32, bitcast=True)
    bits = tl.where(signed < 0, -signed | -0x80000000, signed)
    return bits.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _load(row: tl.tensor, candidates: Candidates, at: tl.tensor, count: tl.tensor) -> tl.tuple:
    """Return the score and the column of the entries ``at``: of the ``candidates``, or else of the row."""
    column = at
    if candidates is not None:
        own = at * 0  # the slice, by bisection
        for bit in tl.static_range(SLICE_BITS):
            trial = own + (SLICES >> (bit + 1))
            own = tl.where(tl.load(candidates.firsts + trial) <= at, trial, own)
        place = own * candidates.slice_length + at - tl.load(candidates.firsts + own)
        column = tl.load(candidates.columns + place, at < count, 0)
    return tl.load(row + column, at < count, float("nan")), column


@triton.jit
def _reaches(scores: tl.tensor, inside: tl.tensor, bound: tl.tensor) -> tl.tensor:
    return (scores >= _score(bound)) | (inside & (bound == ANY))


@triton.jit
def _reaching(
    held: tl.tensor, row: tl.tensor, candidates: Candidates, count: tl.tensor, bound: tl.tensor
) -> tl.tensor:
    """Count the numbers from ``bound`` up. The first are ``held``, and any others are read again."""
    lowest = _score(bound)
    reached = count_of(held >= lowest)
    if row is not None:
        for first in range(held.shape[0], count, held.shape[0] // 4):
            scores, _ = _load(row, candidates, first + tl.arange(0, held.shape[0] // 4), count)
            reached += count_of(scores >= lowest)
    return reached


@triton.jit
def _cut(
    held: tl.tensor, row: tl.tensor, candidates: Candidates, count: tl.tensor, k: tl.tensor, floor: tl.tensor
) -> tl.tuple:
    """Return the highest bound that ``k`` entries reach, and how many do. Stop early if just ``k`` do.

    It lies at ``floor`` if that many entries reach that, or more.
    """
    bound = tl.full((), ANY, tl.uint32)
    reached = tl.maximum(count, 0)
    bit = tl.full((), 0x80000000, tl.uint32)
    prefix = tl.full((), 0, tl.uint32)
    if floor is not None:
        above_floor = _reaching(held, row, candidates, count, floor)
        if above_floor >= k:
            bound, reached, k = floor, above_floor, above_floor
    while (bit != 0) & (reached > k):
        found = _reaching(held, row, candidates, count, prefix | bit)
        if found >= k:
            prefix |= bit
            bound, reached = prefix, found
        bit >>= 1
    return bound, reached, k


@triton.jit
def _row(
    scores: tl.tensor, score_stride: tl.tensor, starts: tl.tensor, ends: tl.tensor, columns: tl.tensor
) -> tl.tuple:
    """Return this program's query, the start of its window, the address of that, and its length."""
    query = tl.program_id(0).to(tl.int64)
    start, end = window(starts, ends, query, columns)
    return query, start, scores + query * score_stride + start, end - start


@triton.jit
def _slice_length(count: tl.tensor) -> tl.tensor:
    return tl.cdiv(count, SLICES * STEP) * STEP


@Kernel
def lane_maxima_kernel(
    scores: Unaligned,
    score_stride: tl.int32,
    starts: Unaligned,
    ends: Unaligned,
    columns: tl.int32,
    maxima: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    query, _start, row, count = _row(scores, score_stride, starts, ends, columns)
    lane = tl.program_id(1) * STEP + tl.arange(0, STEP)
    best = tl.full((8, STEP), -INF, tl.float32)
    for first in range(0, count, 8 * LANES):
        at = first + tl.arange(0, 8)[:, None] * LANES + lane[None, :]
        best = tl.maximum(best, tl.load(row + at, at < count, -INF))  # which skips NaN
    highest = tl.max(best, 0)  # -inf may stand for no score at all, so it bounds nothing
    tl.store(maxima + query * LANES + lane, tl.where(highest == -INF, float("nan"), highest))


@Kernel
def lower_bound_kernel(maxima: tl.tensor, bounds: Unaligned, k: tl.int32, LANES: tl.constexpr) -> None:
    query = tl.program_id(0).to(tl.int64)
    held = tl.load(maxima + query * LANES + tl.arange(0, LANES))
    bound, _reached, _k = _cut(held, None, None, tl.full((), LANES, tl.int32), k, None)
    tl.store(bounds + query, bound)


@Kernel
def prefilter_kernel(
    scores: Unaligned,
    score_stride: tl.int32,
    starts: Unaligned,
    ends: Unaligned,
    columns: tl.int32,
    bounds: Unaligned,
    candidates: Unaligned,
    counts: tl.tensor,
) -> None:
    """List a slice's columns that reach the bound, from the slice's own first place in ``candidates``."""
    query, _start, row, count = _row(scores, score_stride, starts, ends, columns)
    bound, low = tl.load(bounds + query), tl.program_id(1) * _slice_length(count)
    kept = 0
    for first in range(low, tl.minimum(low + _slice_length(count), count), STEP):
        own, column = _load(row, None, first + tl.arange(0, STEP), count)
        passes = _reaches(own, column < count, bound)
        place, passed = places_of(passes)
        tl.store(candidates + query * columns + low + kept + place, column, passes)
        kept += passed
    tl.store(counts + query * SLICES + tl.program_id(1), kept)


@Kernel
def topk_kernel(
    scores: Unaligned,
    score_stride: tl.int32,
    listed: Unaligned,
    counts: tl.tensor,
    floors: Unaligned,
    offsets: Unaligned,
    origins: Unaligned,
    selected: Unaligned,
    k: tl.int32,
    room: tl.int32,
    places: tl.int32,
    starts: Unaligned,
    ends: Unaligned,
    table: Unaligned,
    table_width: tl.int32,
    per_table: tl.int32,
    columns: tl.int32,
    slots: tl.int32,
    PAGE_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    LANES: tl.constexpr,
    LISTING: tl.constexpr,
) -> None:
    query, start, row, count = _row(scores, score_stride, starts, ends, columns)
    if listed is None:
        candidates: tl.constexpr = None
    else:
        firsts = counts + query * SLICES
        own_counts = tl.load(firsts + tl.arange(0, SLICES))
        tl.debug_barrier()
        tl.store(firsts + tl.arange(0, SLICES), tl.cumsum(own_counts) - own_counts)
        tl.debug_barrier()
        candidates = Candidates(listed + query * columns, firsts, _slice_length(count))
        count = tl.sum(own_counts)
    held, _ = _load(row, candidates, tl.arange(0, LANES), count)
    if floors is None:
        bound, reached, k = _cut(held, row, candidates, count, k, None)
    else:
        bound, reached, k = _cut(held, row, candidates, count, k, _order(tl.load(floors + query)))
    ties = k  # how many entries at the bound are selected
    if reached > k:
        ties -= _reaching(held, row, candidates, count, bound + 1)
    if offsets is not None:
        start += tl.load(offsets + query)

    selected += query * room
    written, lane = 0, tl.arange(0, LISTING)
    for first in range(0, count, LISTING):
        own, column = _load(row, candidates, first + lane, count)
        passes = _reaches(own, first + lane < count, bound)
        if reached > k:
            tied = passes & ~(own >= _score(bound + 1))
            before, here = places_of(tied)
            passes &= ~tied | (before < ties)
            ties -= here
        column += start
        if origins is not None:
            column = candidate_columns(origins, query * columns, column, passes, BLOCK_SIZE)
        inside = passes & (column >= 0) & (column < places)
        slot, exists = find_slots(table, query // per_table * table_width, column, inside, slots, PAGE_SIZE)
        place, passed = places_of(passes)
        tl.store(selected + written + place, tl.where(exists, slot, -1), passes)
        written += passed
    for first in range(written, room, LISTING):
        tl.store(selected + first + lane, -1, first + lane < room)


def select(
    scores: Tensor,
    k: int,
    windows: Windows,
    selected: Tensor,
    *,
    floors: Tensor | None = None,
    offsets: Tensor | None = None,
    origins: Tensor | None = None,
) -> None:
    """Fill ``selected`` [T, room] with the ``k`` best of each window, and all that reach its ``floors``.

    ``offsets`` are added to the columns, which are then looked up in the windows' table. ``origins`` are as
    for ``score``.
    """
    scores = with_dense_rows(scores)
    rows, columns = scores.shape
    lanes, warps = next((tile for tile in SHORT_ROWS.items() if columns <= tile[0]), (LANES, WARPS))
    filtered = columns > lanes and floors is None
    most = max(1, runtime.SCRATCH_BYTES // (4 * columns)) if filtered else rows
    for part, sequences in row_chunks(rows, windows.sequences, most):
        own = windows.part(part, sequences)._replace(columns=columns)
        candidates = _prefilter(scores[part], k, own) if filtered else (None, None)
        per_row = (None if given is None else given[part] for given in (floors, offsets, origins))
        topk_kernel[(part.stop - part.start,)](
            scores[part], scores.stride(0), *candidates, *per_row, selected[part], k, selected.shape[1],
            windows.columns, *own, BLOCK_SIZE=candidate_size(scores, origins),
            LANES=lanes, LISTING=min(lanes, WARP_STEP * warps), num_warps=warps, num_stages=1,
        )  # fmt: skip
        del candidates  # before the next chunk's are allocated


def _prefilter(scores: Tensor, k: int, windows: Windows) -> tuple[Tensor, Tensor]:
    """Return the candidates of each slice of each row, and how many they are."""
    rows, inputs = len(scores), (scores, scores.stride(0), windows.starts, windows.ends, windows.columns)
    maxima, bounds = scores.new_empty(rows, LANES), scores.new_empty(rows, dtype=torch.uint32)
    candidates, counts = (
        scores.new_empty(rows, size, dtype=torch.int32) for size in (windows.columns, SLICES.value)
    )
    lane_maxima_kernel[rows, LANES // STEP.value](*inputs, maxima, LANES, num_stages=1)
    lower_bound_kernel[(rows,)](maxima, bounds, k, LANES)
    prefilter_kernel[rows, SLICES.value](*inputs, bounds, candidates, counts, num_warps=1, num_stages=1)
    return candidates, counts


def topk(scores: Tensor, k: int, starts: Tensor | None, ends: Tensor | None, selected: Tensor) -> None:
    select(scores, k, Windows.of(len(scores), scores.shape[1:], starts, ends, None), selected)


def mapped_topk(
    scores: Tensor,
    k: int,
    starts: Tensor | None,
    ends: Tensor | None,
    offsets: Tensor | None,
    table: Tensor | None,
    selected: Tensor,
) -> None:
    leading = scores.shape[1:] if table is None else torch.Size([2**31 - 1, 1])  # any slot from 0 on exists
    select(scores, k, Windows.of(len(scores), leading, starts, ends, table), selected, offsets=dense(offsets))


def select_tokens(
    q: Tensor,
    keys: Tensor,
    key_scale: Tensor,
    weights: Tensor,
    k: int,
    starts: Tensor | None,
    ends: Tensor | None,
    page_table: Tensor | None,
    slots: bool,
    blocks: Tensor | None,
    block_size: int,
    selected: Tensor,
) -> None:
    windows = Windows.of(len(q), key_scale.shape, starts, ends, page_table)
    columns = windows.columns if blocks is None else blocks.shape[1] * block_size
    if not (columns and windows.columns and windows.slots):
        selected.fill_(-1)
        return
    most = max(1, runtime.SCRATCH_BYTES // (8 * columns))  # scores, and the top-k's candidates
    scores = weights.new_empty(min(len(q), most), columns)
    for part, sequences in row_chunks(len(q), windows.sequences, most):
        own, own_scores, origins = windows.part(part, sequences), scores[: part.stop - part.start], None
        if blocks is not None:
            own, origins = _within(blocks[part], block_size, own)
        result = own if slots else own._replace(table=None, per_table=len(own_scores), page_size=1)
        score(q[part], keys, key_scale, weights[part], own, own_scores, fill=False, origins=origins)
        select(own_scores, k, result, selected[part], origins=origins)


def _within(blocks: Tensor, block_size: int, windows: Windows) -> tuple[Windows, Tensor]:
    """Return windows over the candidates, and each block's first column. Those in sight come first."""
    end = windows.columns if windows.ends is None else windows.ends.clamp(0, windows.columns)[:, None]
    origins = blocks.clamp(-1, windows.columns // block_size + 1).contiguous() * block_size
    if windows.starts is not None:
        origins += windows.starts.clamp(0, windows.columns)[:, None]
    counts = ((end - origins).clamp(0, block_size) * (blocks >= 0)).sum(1, dtype=torch.int32)
    return windows._replace(starts=None, ends=counts), origins

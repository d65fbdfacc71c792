"""The indexer's scores.

A program holds a tile of one sequence's keys, and passes a run of its queries by them. Keys are the rows of
the GEMM, so a key's sum over heads stays within a few threads.
"""

import triton.language as tl
from torch import Tensor

from sparse_attn.triton_kernels import fp8
from sparse_attn.triton_kernels.paging import (
    Cache,
    Windows,
    as_cache,
    candidate_columns,
    candidate_size,
    find_slots,
    load_rows,
    require_aligned,
    rows_at,
    window,
)
from sparse_attn.triton_kernels.runtime import MIN_DOT, Gpu, Kernel, Unaligned, cdiv, gpu_of, padded
from sparse_attn.triton_kernels.softmax import INF
from sparse_attn.triton_kernels.tiles import tile_queries

QUERIES = 64  # in a run


def choose_tiles(gpu: Gpu, decoding: bool) -> dict[str, int]:
    if decoding:
        return {"KEYS": 128, "num_warps": 4, "num_stages": 1}
    return {"KEYS": 128, "num_warps": 4, "num_stages": gpu.stages(3)}


@Kernel
def index_scores_kernel(
    q: tl.tensor,
    weights: tl.tensor,
    keys: Cache,
    key_scale: Cache,
    scores: Unaligned,
    score_stride: tl.int32,
    origins: Unaligned,
    stored: tl.int32,
    starts: Unaligned,
    ends: Unaligned,
    table: Unaligned,
    table_width: tl.int32,
    per_table: tl.int32,
    columns: tl.int32,
    slots: tl.int32,
    PAGE_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    WIDTH: tl.constexpr,
    FILL: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    tiles = tl.cdiv(columns, KEYS)
    first_column = tl.program_id(0) % tiles * KEYS
    column = first_column + tl.arange(0, KEYS)
    sequence, first, count = tile_queries(tl.program_id(0) // tiles, per_table, QUERIES)
    targets = scores + first * score_stride + column

    # Only the queries from the first to the last that see the tile are scored.
    within = tl.minimum(tl.arange(0, QUERIES), count - 1)
    own_starts, own_ends = window(starts, ends, first + within, columns)
    sees = (own_starts < first_column + KEYS) & (own_ends > first_column)
    low, high = tl.min(tl.where(sees, within, count)), tl.max(tl.where(sees, within + 1, 0))
    if FILL:
        for step in range(count):
            if (step < low) | (step >= high):
                tl.store(targets + step * score_stride, -INF, column < columns)
    if low < high:
        key, seen = column, column < tl.max(own_ends)
        if origins is not None:
            key = candidate_columns(origins, first * columns, column, seen, BLOCK_SIZE)
            seen &= (key >= 0) & (key < stored)
        slot, exists = find_slots(table, sequence * table_width, key, seen, slots, PAGE_SIZE)
        tile = fp8.operand(load_rows(rows_at(keys, slot), exists, WIDTH, WIDTH))
        scale = tl.load(rows_at(key_scale, slot), exists, 0.0)
        head = tl.arange(0, HEAD_TILE)
        real = (head < HEADS) | (HEADS == HEAD_TILE)
        for step in range(low, high):
            start, end = window(starts, ends, first + step, columns)
            row = (first + step) * HEADS + head
            own_weights = tl.load(weights + row, real, 0.0)
            dots = tl.dot(tile, fp8.operand(load_rows(q + row * WIDTH, real, WIDTH, WIDTH)).T)
            total = tl.sum(tl.maximum(dots, 0.0, tl.PropagateNan.ALL) * own_weights[None, :], 1) * scale
            if FILL:
                total = tl.where((column >= start) & (column < end), total, -INF)
            tl.store(targets + step * score_stride, total, column < columns)


def score(
    q: Tensor,
    keys: Tensor,
    key_scale: Tensor,
    weights: Tensor,
    windows: Windows,
    scores: Tensor,
    *,
    fill: bool,
    origins: Tensor | None = None,
) -> None:
    """Without ``fill``, the scores outside a query's window are undefined.

    With ``origins`` [T, n], a query scores the blocks that begin there, and its window is one over those.
    """
    require_aligned("keys", keys)
    heads, width = q.shape[1:]
    decoding, paged = windows.per_table == 1 or origins is not None, keys.ndim == 3
    queries, tiles = 1 if decoding else QUERIES, choose_tiles(gpu_of(q), decoding)
    if q.dtype != gpu_of(q).fp8:
        q = q.half()  # once, and not for every tile of keys
    runs = windows.sequences * cdiv(windows.per_table, queries)
    index_scores_kernel[(runs * cdiv(scores.shape[1], tiles["KEYS"]),)](
        fp8.readable(q.contiguous()), weights.contiguous(),
        as_cache(keys, paged=paged), as_cache(key_scale, paged=paged), scores, scores.stride(0),
        origins, windows.columns, *windows._replace(columns=scores.shape[1]), candidate_size(scores, origins),
        HEADS=heads, HEAD_TILE=padded(heads, MIN_DOT), WIDTH=width, FILL=fill, QUERIES=queries, **tiles,
    )  # fmt: skip


def index_scores(
    q: Tensor,
    keys: Tensor,
    key_scale: Tensor,
    weights: Tensor,
    starts: Tensor | None,
    ends: Tensor | None,
    page_table: Tensor | None,
    scores: Tensor,
) -> None:
    if not key_scale.numel():
        scores.fill_(-INF.value)
        return
    windows = Windows.of(len(q), key_scale.shape, starts, ends, page_table)
    score(q, keys, key_scale, weights, windows, scores, fill=True)

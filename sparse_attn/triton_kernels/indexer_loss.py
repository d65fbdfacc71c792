"""The indexer's loss. Its gradients are worked out with it, so no score outlives its chunk of queries.

Both kernels take one query, a tile of its heads, and every ``splits``-th tile of the keys that it lists.
"""

import math

import torch
import triton.language as tl
from torch import Tensor

from sparse_attn.reference.paging import window_slots
from sparse_attn.reference.training import divergence
from sparse_attn.triton_kernels.paging import find_slots, load_rows, store_rows
from sparse_attn.triton_kernels.runtime import Kernel, Unaligned, cdiv, gpu_of, row_chunks, split_count
from sparse_attn.triton_kernels.scatter import Sums, add_rows, summed
from sparse_attn.triton_kernels.softmax import INF
from sparse_attn.triton_kernels.sparse_mla import (
    Widths,
    attend,
    choose_tiles,
    listed,
    load_split,
    scaled_dots,
)

CHUNK_PAIRS = 1 << 24  # of a query and a key
CHUNK_QUERIES = 4096
SPLIT_KEYS = 512  # at least
INDEX_HEADS, INDEX_KEYS = tl.constexpr(64), tl.constexpr(32)  # the tiles of the backward kernel


@Kernel
def head_sums_kernel(
    q: tl.tensor,
    keys: tl.tensor,
    per_head: Unaligned,
    indices: Unaligned,
    sums: Unaligned,
    scale: tl.float32,
    heads: tl.int32,
    k: tl.int32,
    slots: tl.int32,
    widths: Widths,
    ATTENTION: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Sum attention's weights, for which ``per_head`` is the LSE, or else the indexer's weighted scores."""
    WIDTH: tl.constexpr = widths.value + widths.rest
    query, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    own_q = load_split(q + (query * heads + head) * WIDTH, head < heads, widths)
    own = tl.load(per_head + query * heads + head, head < heads, INF if ATTENTION else 0.0)[:, None]
    sums += (query * tl.num_programs(1) + tl.program_id(1)) * k
    for first in range(tl.program_id(2) * KEYS, k, tl.num_programs(2) * KEYS):
        column = first + tl.arange(0, KEYS)
        slot, exists = find_slots(indices, query * k, column, column < k, slots, 1)
        key = load_split(keys + slot.to(tl.int64) * WIDTH, exists, widths)
        dots = scaled_dots(own_q, key, scale, widths)
        terms = tl.exp(dots - own) if ATTENTION else tl.maximum(dots, 0.0, tl.PropagateNan.ALL) * own
        tl.store(sums + column, tl.where(exists, tl.sum(terms, 0), 0.0), column < k)


@Kernel
def index_scores_backward_kernel(
    q: tl.tensor,
    keys: tl.tensor,
    weights: Unaligned,
    indices: Unaligned,
    d_scores: Unaligned,
    key_sums: tl.tensor,
    sums: Sums,
    heads: tl.int32,
    k: tl.int32,
    slots: tl.int32,
    WIDTH: tl.constexpr,
) -> None:
    """Scatter the keys' gradient. ``key_sums`` gets the queries', before its product with ``weights``."""
    query, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * INDEX_HEADS + tl.arange(0, INDEX_HEADS)
    row, real = query * heads + head, head < heads
    own_q = load_rows(q + row * WIDTH, real, WIDTH, WIDTH)
    weighted = (own_q * tl.load(weights + row, real, 0.0)[:, None]).to(own_q.dtype)
    total = tl.zeros((INDEX_HEADS, WIDTH), tl.float32)
    for first in range(tl.program_id(2) * INDEX_KEYS, k, tl.num_programs(2) * INDEX_KEYS):
        column = first + tl.arange(0, INDEX_KEYS)
        slot, exists = find_slots(indices, query * k, column, column < k, slots, 1)
        at = slot.to(tl.int64) * WIDTH
        own_keys = load_rows(keys + at, exists, WIDTH, WIDTH)
        d_score = tl.load(d_scores + query * k + column, exists, 0.0)[None, :]
        d_dots = tl.where(tl.dot(own_q, own_keys.T) > 0, d_score, 0.0).to(own_q.dtype)
        total = tl.dot(d_dots, own_keys, total)
        add_rows(sums, at, exists, tl.dot(d_dots.T, weighted), WIDTH)
    split_row = tl.program_id(2).to(tl.int64) * tl.num_programs(0) * heads + row
    store_rows(key_sums + split_row * WIDTH, real, total, WIDTH)


def _grid(q: Tensor, indices: Tensor, tile_heads: int) -> tuple[int, int, int]:
    head_tiles = cdiv(q.shape[1], tile_heads)
    return (
        len(q),
        head_tiles,
        split_count(len(q) * head_tiles, indices.shape[1], 8 * gpu_of(q).sms, SPLIT_KEYS),
    )


def _tile_width(q: Tensor) -> int:
    """Return the greatest power of two that is at most the width of ``q``."""
    return 1 << q.shape[2].bit_length() - 1


def _head_sums(q: Tensor, keys: Tensor, per_head: Tensor, indices: Tensor, scale: float | None) -> Tensor:
    """Return [T, k], with 0 for a missing key: of attention with that ``scale``, or else of the indexer."""
    tiles = choose_tiles(gpu_of(q), q.shape[1], _tile_width(q), keys)
    grid = _grid(q, indices, tiles.heads)
    sums = per_head.new_empty(*grid[:2], indices.shape[1])
    head_sums_kernel[grid](
        q, keys, per_head, indices, sums, 1.0 if scale is None else scale,
        q.shape[1], indices.shape[1], len(keys),
        Widths.of(q.shape[2], _tile_width(q)), ATTENTION=scale is not None,
        HEADS=tiles.heads, KEYS=tiles.keys, num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return sums.sum(1)


def _target(q: Tensor, latents: Tensor, indices: Tensor, scale: float, lse: Tensor | None) -> Tensor:
    if lse is None:
        out, lse = q.new_empty(*q.shape[:2], _tile_width(q)), q.new_empty(q.shape[:2], dtype=torch.float32)
        attend(q, listed(latents, indices), scale, out, lse)
    return torch.nn.functional.normalize(
        _head_sums(q, latents, lse.float().contiguous(), indices, scale), p=1
    )


def _key_sums(
    q: Tensor, keys: Tensor, weights: Tensor, indices: Tensor, d_scores: Tensor, sums: Sums
) -> Tensor:
    grid = _grid(q, indices, INDEX_HEADS.value)
    key_sums = weights.new_empty(grid[2], *q.shape)
    index_scores_backward_kernel[grid](
        q, keys, weights, indices, d_scores, key_sums, sums, q.shape[1], indices.shape[1], len(keys),
        WIDTH=q.shape[2], num_stages=1,
    )  # fmt: skip
    return key_sums.sum(0)


def indexer_loss(
    index_q: Tensor,
    index_keys: Tensor,
    weights: Tensor,
    q: Tensor,
    kv: Tensor,
    scale: float,
    indices: Tensor | None,
    starts: Tensor | None,
    ends: Tensor | None,
    page_table: Tensor | None,
    lse: Tensor | None,
    with_gradients: bool,
    loss: Tensor,
    d_q: Tensor,
    d_keys: Tensor,
    d_weights: Tensor,
) -> None:
    index_q, weights, q = index_q.contiguous(), weights.contiguous(), q.contiguous()
    latents, keys = kv.flatten(0, -2).contiguous(), index_keys.flatten(0, -2).contiguous()
    columns = len(keys) if page_table is None else page_table.shape[-1] * kv.shape[1]
    k = columns if indices is None else indices.shape[1]
    if not (len(q) and len(keys) and k):
        return

    def run(sums: Sums | None) -> None:
        loss.zero_()
        for rows, _ in row_chunks(len(q), 1, max(1, min(CHUNK_QUERIES, CHUNK_PAIRS // k))):
            slots = (
                window_slots(rows, len(q), kv, starts, ends, page_table) if indices is None else indices[rows]
            )
            slots, own_q, own_weights = slots.contiguous(), index_q[rows], weights[rows]
            valid = (slots >= 0) & (slots < len(keys))
            target = _target(q[rows], latents, slots, scale, None if lse is None else lse[rows])
            scores = _head_sums(own_q, keys, own_weights, slots, None)
            loss.add_(divergence(target, scores, valid))
            if sums is not None:
                d_scores = scores.masked_fill_(~valid, -math.inf).softmax(1).sub_(target)
                key_sums = _key_sums(own_q, keys, own_weights, slots, d_scores, sums)
                d_q[rows], d_weights[rows] = key_sums * own_weights[..., None], (key_sums * own_q).sum(2)

    if with_gradients:
        summed(run, d_keys)
    else:
        run(None)

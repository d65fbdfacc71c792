"""The backward pass of sparse MLA.

A program takes one query and a tile of its heads. It rebuilds their weights from the LSE, keeps their
gradient, and scatters the keys'.
"""

import math

import triton.language as tl
from torch import Tensor

from sparse_attn.triton_kernels.paging import Cache, as_cache, find_slots, rows_at, store_rows, window
from sparse_attn.triton_kernels.runtime import Gpu, Kernel, Unaligned, cdiv, gpu_of
from sparse_attn.triton_kernels.scatter import Sums, add_rows, row_terms, summed
from sparse_attn.triton_kernels.softmax import LOG2_E, soft_cap
from sparse_attn.triton_kernels.sparse_mla import Tiles, Widths, listed, load_split, scaled_dots

LEAST_ROOM = 136  # bytes of shared memory for each channel, with the smallest tiles


def choose_tiles(gpu: Gpu, heads: int, value_dim: int) -> Tiles:
    if gpu.target.backend == "cuda" and gpu.shared_bytes < LEAST_ROOM * value_dim:
        raise NotImplementedError(
            f"the backward pass of values of width {value_dim} needs {LEAST_ROOM * value_dim >> 10} KB of "
            f'shared memory, and this GPU has {gpu.shared_bytes >> 10}; pass backend="reference"'
        )
    roomy = gpu.shared_bytes >= 300 * value_dim
    return Tiles(32 if roomy and heads > 16 else 16, 32 if roomy else 16, 8, 1)


@Kernel
def sparse_mla_backward_kernel(
    q: tl.tensor,
    kv: Cache,
    out: tl.tensor,
    lse: Unaligned,
    d_out: tl.tensor,
    d_lse: Unaligned,
    d_q: tl.tensor,
    deltas: Unaligned,
    sums: Sums,
    scale: tl.float32,
    cap: tl.float32,
    heads: tl.int32,
    ends: Unaligned,
    indices: Unaligned,
    k: tl.int32,
    slots: tl.int32,
    widths: Widths,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = widths.value + widths.rest
    head_tiles = tl.cdiv(heads, HEADS)
    query = (tl.program_id(0) // head_tiles).to(tl.int64)
    head = tl.program_id(0) % head_tiles * HEADS + tl.arange(0, HEADS)
    row, real = query * heads + head, head < heads
    _, end = window(None, ends, query, k)
    q_value, q_rest = load_split(q + row * WIDTH, real, widths)
    gradient, own_lse, delta = row_terms(out, lse, d_out, d_lse, row, real, widths.value, widths.value_tile)
    tl.store(deltas + row, delta, real)

    d_value = tl.zeros((HEADS, widths.value_tile), tl.float32)
    d_rest = tl.zeros((HEADS, widths.rest_tile), tl.float32)
    for first in range(0, end, KEYS):
        column = first + tl.arange(0, KEYS)
        slot, exists = find_slots(indices, query * k, column, column < end, slots, 1)
        value, rest = load_split(rows_at(kv, slot), exists, widths)
        logits = scaled_dots((q_value, q_rest), (value, rest), scale, widths)
        slope = tl.full(logits.shape, scale, tl.float32)
        if cap > 0:
            logits = soft_cap(logits, cap)
            slope *= 1 - (logits / cap) * (logits / cap)
        weights = tl.where(exists[None, :], tl.exp2(logits * LOG2_E - own_lse[:, None]), 0.0)
        d_logits = (weights * (tl.dot(gradient, value.T) - delta[:, None]) * slope).to(value.dtype)
        at = slot.to(tl.int64) * WIDTH
        d_value = tl.dot(d_logits, value, d_value)
        terms = tl.dot(weights.to(value.dtype).T, gradient, tl.dot(d_logits.T, q_value))
        add_rows(sums, at, exists, terms, widths.value)
        if widths.rest > 0:
            d_rest = tl.dot(d_logits, rest, d_rest)
            add_rows(sums, at + widths.value, exists, tl.dot(d_logits.T, q_rest), widths.rest)
    store_rows(d_q + row * WIDTH, real, d_value, widths.value)
    store_rows(d_q + row * WIDTH + widths.value, real, d_rest, widths.rest)


def sparse_mla_backward(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    logit_cap: float,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    d_lse: Tensor,
    d_q: Tensor,
    d_kv: Tensor,
    delta: Tensor,
) -> None:
    if not kv.numel() or not indices.numel():
        d_q.zero_()
        delta.copy_((-d_lse).where(lse != -math.inf, 0))  # the output is 0
        return
    (tokens, heads, width), value_dim = q.shape, out.shape[2]
    tiles, lists = choose_tiles(gpu_of(q), heads, value_dim), listed(kv, indices)[0].windows
    q, per_row = q.contiguous(), [part.contiguous() for part in (out, lse, d_out, d_lse)]

    def launch(sums: Sums) -> None:
        sparse_mla_backward_kernel[(tokens * cdiv(heads, tiles.heads),)](
            q, as_cache(kv, paged=kv.ndim == 3), *per_row, d_q, delta, sums, scale, logit_cap, heads,
            lists.ends, lists.table, lists.columns, lists.slots, Widths.of(width, value_dim),
            HEADS=tiles.heads, KEYS=tiles.keys, num_warps=tiles.warps, num_stages=tiles.stages,
        )  # fmt: skip

    summed(launch, d_kv)

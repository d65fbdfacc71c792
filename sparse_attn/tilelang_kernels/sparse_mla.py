"""Launching sparse MLA: which kernel, in how many splits, and their merge; and its backward pass."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_attn.tilelang_kernels import _scatter as scatter
from sparse_attn.tilelang_kernels import sparse_mla_hopper, sparse_mla_portable
from sparse_attn.tilelang_kernels._launch import (
    aligned,
    as_loadable,
    as_rows,
    choose_splits,
    processor_count,
    require_aligned,
    with_positive_scale,
    without_idle_strides,
)
from sparse_attn.tilelang_kernels.merge_attention import split_results
from sparse_attn.tilelang_kernels.order_lists import order_lists
from sparse_attn.tilelang_kernels.softmax_shifts import softmax_shifts
from sparse_attn.tilelang_kernels.sparse_mla_backward import sparse_mla_backward_kernel

# In tiles' worth of time:
SPLIT_OVERHEAD = 4  # loading the queries, and writing a part
CLUSTER_MERGE = 0.5
PART_MERGE = 1 / 64  # of one float32 part of 64 heads, through the L2 cache
CLUSTERS = (2, 4)
# The host knows only a bound on windows, and a plan for a loose one splits too finely.
PLANNED_WINDOW = 8192
PROCESSOR_GROUPS = 8  # of an H100 or H200. A cluster lies within one, and each has an even number


class Launch(NamedTuple):
    wide: bool  # whether the kernel is Hopper's, for 64 heads
    parts: int  # splits that a second kernel merges
    cluster: int = 1  # splits that merge themselves


def sparse_mla(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    logit_cap: float,
    splits: int | None,
    hopper: bool,
    out: Tensor,
    lse: Tensor,
) -> None:
    attend(q, kv, indices, scale, logit_cap, splits, hopper, out, lse)


def marked_sparse_mla(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    with_peaks: bool,
    hopper: bool,
    out: Tensor,
    lse: Tensor,
    peaks: Tensor,
) -> None:
    splits, wanted = (1, peaks) if with_peaks else (None, None)
    attend(q, kv, indices, scale, 0.0, splits, hopper, out, lse, peaks=wanted, mark_empty=True)


def attend(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    logit_cap: float,
    splits: int | None,
    hopper: bool,
    out: Tensor,
    lse: Tensor,
    *,
    windows: tuple[Tensor, Tensor] | None = None,
    peaks: Tensor | None = None,
    mark_empty: bool = False,
) -> None:
    """With ``windows``, runs of queries share the rows of ``indices``. ``peaks`` needs one split."""
    if not kv.numel() or not indices.numel():
        out.zero_()
        lse.fill_(math.inf if mark_empty else -math.inf)
        if peaks is not None:
            peaks.fill_(-math.inf)
        return
    require_aligned("kv", kv)
    (tokens, heads), processors = q.shape[:2], processor_count(q.device)
    k = indices.shape[1] if windows is None else min(indices.shape[1], PLANNED_WINDOW)
    launch = plan(tokens, heads, k, splits, hopper, processors)
    variant = kv.element_size() == 1, launch.parts > 1, logit_cap > 0
    options = windows is not None, peaks is not None
    q, scale = with_positive_scale(q, scale)
    inputs = as_loadable(q), _as_pages(kv), indices.contiguous()
    extras = *(windows or (0, 0)), 0 if peaks is None else peaks
    with split_results(out, lse, launch.parts, mark_empty) as results:
        if launch.wide:
            resident = max(1, processors // math.ceil(heads / sparse_mla_hopper.HEADS))
            persistent = launch.parts * launch.cluster == 1 and windows is None
            kernel = sparse_mla_hopper.sparse_mla_hopper_kernel(*variant, launch.cluster, *options)
            kernel(
                *inputs, *results, scale, logit_cap, min(tokens, resident) if persistent else tokens, *extras
            )
        else:
            kernel = sparse_mla_portable.sparse_mla_portable_kernel(*variant, *options)
            kernel(*inputs, *results, scale, logit_cap, *extras)


def sparse_mla_backward(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    logit_cap: float,
    hopper: bool,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    d_lse: Tensor,
    d_q: Tensor,
    d_kv: Tensor,
) -> None:
    if not kv.numel() or not indices.numel():
        d_q.zero_()
        return
    kv, d_out, heads = as_rows(kv), aligned(d_out), q.shape[1]
    per_row = aligned(lse).flatten(), softmax_shifts(out, d_out, lse, d_lse).flatten()
    inputs = as_rows(q), kv, *order_lists(indices, len(kv)), as_rows(d_out), *per_row, as_rows(d_q)
    kernel = sparse_mla_backward_kernel(is_wide(heads, hopper), logit_cap > 0, scatter.repeatable())
    scatter.summed(lambda *sums: kernel(*inputs, *sums, scale, logit_cap, heads), d_kv)


def is_wide(heads: int, hopper: bool) -> bool:
    return hopper and heads > sparse_mla_portable.HEADS


@functools.lru_cache(maxsize=4096)
def plan(tokens: int, heads: int, k: int, splits: int | None, hopper: bool, processors: int) -> Launch:
    """Return the launch that finishes soonest, or that has the ``splits`` asked for."""
    wide = is_wide(heads, hopper)
    kernel, resident = (sparse_mla_hopper, processors) if wide else (sparse_mla_portable, 2 * processors)
    blocks, tiles = tokens * math.ceil(heads / kernel.HEADS), math.ceil(k / kernel.KEYS)
    if splits is not None:
        return Launch(wide, 1, splits) if wide and splits in CLUSTERS else Launch(wide, splits)
    if blocks >= 2 * resident:
        return Launch(wide, 1)
    parts = choose_splits(blocks, tiles, resident, SPLIT_OVERHEAD)
    if not wide or parts == 1:
        return Launch(wide, parts)
    waves = math.ceil(blocks * parts / resident)
    costs = {
        Launch(wide, parts): waves * (math.ceil(tiles / parts) + SPLIT_OVERHEAD) + blocks * parts * PART_MERGE
    }
    for cluster in CLUSTERS:
        if blocks * cluster <= processors - PROCESSOR_GROUPS * (cluster - math.gcd(cluster, 2)):
            costs[Launch(wide, 1, cluster)] = math.ceil(tiles / cluster) + SPLIT_OVERHEAD + CLUSTER_MERGE
    return min(costs, key=costs.__getitem__)


def _as_pages(kv: Tensor) -> Tensor:
    """Return bfloat16 [pages, page_size, row]; rows that are evenly spaced become pages of one."""
    if kv.is_contiguous():
        kv = kv.view(-1).view(torch.bfloat16).view(math.prod(kv.shape[:-1]), 1, -1)
    return without_idle_strides(kv).view(torch.bfloat16)

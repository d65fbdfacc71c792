"""Launching sparse MLA: which kernel, in how many splits, and their merge; and its backward pass."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_attn.layout import LATENT_DIM
from sparse_attn.tilelang_kernels.backward import atomic_scatter as scatter
from sparse_attn.tilelang_kernels.backward.delta import softmax_delta, softmax_delta_kernel
from sparse_attn.tilelang_kernels.backward.sort_indices import sort_indices, sort_indices_kernel
from sparse_attn.tilelang_kernels.runtime.jit import Variant
from sparse_attn.tilelang_kernels.runtime.launch import (
    aligned,
    as_loadable,
    as_rows,
    choose_splits,
    require_aligned,
    sm_count,
    with_positive_scale,
    without_idle_strides,
)
from sparse_attn.tilelang_kernels.sparse_mla import fwd_sm80, fwd_sm90, merge
from sparse_attn.tilelang_kernels.sparse_mla.bwd import sparse_mla_backward_kernel
from sparse_attn.tilelang_kernels.sparse_mla.list_ends import list_ends, list_ends_kernel

# In tiles' worth of time:
SPLIT_OVERHEAD = 4  # loading the queries, and writing a part
CLUSTER_MERGE = 0.5
PART_MERGE = 1 / 64  # of one float32 part of 64 heads, through the L2 cache
CLUSTERS = (2, 4)
# The host knows only a bound on windows, and a plan for a loose one splits too finely.
PLANNED_WINDOW = 8192
LONG_LIST = 4096  # a longer one may be mostly padding, so that finding its end repays a launch
GPCS = 8  # of an H100 or H200. A cluster lies within one, and each has an even number of SMs


class Launch(NamedTuple):
    wide: bool  # whether the kernel is Hopper's, for 64 heads
    parts: int  # splits that a second kernel merges
    cluster: int = 1  # splits that merge themselves


def variants(
    heads: int,
    hopper: bool,
    *,
    packed: bool,
    capped: bool = False,
    windowed: bool = False,
    mark_empty: bool = False,
) -> Iterator[Variant]:
    """Yield what ``attend`` can launch, at any batch and length. ``mark_empty`` allows max logits too."""
    wide = is_wide(heads, hopper)
    whole, split = Launch(wide, parts=1), Launch(wide, parts=2)
    clusters = [Launch(wide, parts=1, cluster=size) for size in CLUSTERS if wide]
    options = {"packed": packed, "capped": capped, "windowed": windowed}
    for launch in (whole, split, *clusters):
        yield _forward_variant(launch, **options, with_max_logits=False)
    if mark_empty:
        yield _forward_variant(whole, **options, with_max_logits=True)
    yield from merge.variants(LATENT_DIM, torch.bfloat16, mark_empty=mark_empty)


def long_list_variants(heads: int, hopper: bool, *, packed: bool) -> Iterator[Variant]:
    """Yield what ``sparse_mla`` launches for lists of more than ``LONG_LIST`` entries."""
    yield from variants(heads, hopper, packed=packed, windowed=True)
    yield list_ends_kernel()


def backward_variants(heads: int, hopper: bool, *, capped: bool = False) -> Iterator[Variant]:
    """Yield what ``sparse_mla_backward`` can launch."""
    for repeatable in (False, True):
        yield sparse_mla_backward_kernel(is_wide(heads, hopper), capped, repeatable)
    yield softmax_delta_kernel(LATENT_DIM, torch.bfloat16)
    yield sort_indices_kernel()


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
    windows = (indices.new_empty(0), list_ends(indices)) if indices.shape[1] > LONG_LIST else None
    attend(q, kv, indices, scale, logit_cap, splits, hopper, out, lse, windows=windows)


def marked_sparse_mla(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    with_max_logits: bool,
    hopper: bool,
    out: Tensor,
    lse: Tensor,
    max_logits: Tensor,
) -> None:
    splits, wanted = (1, max_logits) if with_max_logits else (None, None)
    attend(q, kv, indices, scale, 0.0, splits, hopper, out, lse, max_logits=wanted, mark_empty=True)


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
    max_logits: Tensor | None = None,
    mark_empty: bool = False,
) -> None:
    """With ``windows``, runs of queries share the rows of ``indices``. ``max_logits`` needs one split."""
    if not kv.numel() or not indices.numel():
        out.zero_()
        lse.fill_(math.inf if mark_empty else -math.inf)
        if max_logits is not None:
            max_logits.fill_(-math.inf)
        return
    require_aligned("kv", kv)
    (tokens, heads), sms = q.shape[:2], sm_count(q.device)
    k = indices.shape[1] if windows is None else min(indices.shape[1], PLANNED_WINDOW)
    launch = plan(tokens, heads, k, splits, hopper, sms)
    kernel = _forward_variant(
        launch,
        packed=kv.element_size() == 1,
        capped=logit_cap > 0,
        windowed=windows is not None,
        with_max_logits=max_logits is not None,
    )
    q, scale = with_positive_scale(q, scale)
    inputs = as_loadable(q), _as_pages(kv), indices.contiguous()
    extras = *(windows or (0, 0)), 0 if max_logits is None else max_logits
    with merge.split_results(out, lse, launch.parts, mark_empty) as results:
        if launch.wide:
            resident = max(1, sms // math.ceil(heads / fwd_sm90.HEADS))
            persistent = launch.parts * launch.cluster == 1 and windows is None
            kernel(
                *inputs, *results, scale, logit_cap, min(tokens, resident) if persistent else tokens, *extras
            )
        else:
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
    per_row = aligned(lse).flatten(), softmax_delta(out, d_out, lse, d_lse).flatten()
    inputs = as_rows(q), kv, *sort_indices(indices, len(kv)), as_rows(d_out), *per_row, as_rows(d_q)
    kernel = sparse_mla_backward_kernel(is_wide(heads, hopper), logit_cap > 0, scatter.repeatable())
    scatter.summed(lambda *sums: kernel(*inputs, *sums, scale, logit_cap, heads), d_kv)


def is_wide(heads: int, hopper: bool) -> bool:
    return hopper and heads > fwd_sm80.HEADS


@functools.lru_cache(maxsize=4096)
def plan(tokens: int, heads: int, k: int, splits: int | None, hopper: bool, sms: int) -> Launch:
    """Return the launch that finishes soonest, or that has the ``splits`` asked for."""
    wide = is_wide(heads, hopper)
    kernel, resident = (fwd_sm90, sms) if wide else (fwd_sm80, 2 * sms)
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
        if blocks * cluster <= sms - GPCS * (cluster - math.gcd(cluster, 2)):
            costs[Launch(wide, 1, cluster)] = math.ceil(tiles / cluster) + SPLIT_OVERHEAD + CLUSTER_MERGE
    return min(costs, key=costs.__getitem__)


def _forward_variant(
    launch: Launch, *, packed: bool, capped: bool, windowed: bool, with_max_logits: bool
) -> Variant:
    partial = launch.parts > 1
    if launch.wide:
        return fwd_sm90.sparse_mla_hopper_kernel(
            packed, partial, capped, launch.cluster, windowed, with_max_logits
        )
    return fwd_sm80.sparse_mla_portable_kernel(packed, partial, capped, windowed, with_max_logits)


def _as_pages(kv: Tensor) -> Tensor:
    """Return bfloat16 [pages, page_size, row]; rows that are evenly spaced become pages of one."""
    if kv.is_contiguous():
        kv = kv.view(-1).view(torch.bfloat16).view(math.prod(kv.shape[:-1]), 1, -1)
    return without_idle_strides(kv).view(torch.bfloat16)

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
from sparse_attn.tilelang_kernels.sparse_mla import fwd_sm80, fwd_sm90, list_union, merge
from sparse_attn.tilelang_kernels.sparse_mla.bwd import sparse_mla_backward_kernel
from sparse_attn.tilelang_kernels.sparse_mla.common import Rows
from sparse_attn.tilelang_kernels.sparse_mla.list_ends import list_ends, list_ends_kernel
from sparse_attn.tilelang_kernels.sparse_mla.list_union import GROUP, as_groups
from sparse_attn.tilelang_kernels.sparse_mla.lists import LIST_ALIGNMENT

# In tiles' worth of time:
SPLIT_OVERHEAD = 4  # loading the queries, and writing a part
CLUSTER_MERGE = 0.5
PART_MERGE = 1 / 64  # of one float32 part of 64 heads, through the L2 cache
CLUSTERS = (2, 4)
# The host knows only a bound on windows, and a plan for a loose one splits too finely.
PLANNED_WINDOW = 8192
LONG_LIST = 4096  # a longer one may be mostly padding, so that finding its end repays a launch
FEW_TILES = 3  # of the portable kernel, for each SM. Up to here its small blocks finish sooner than Hopper's
GPCS = 8  # of an H100 or H200. A cluster lies within one, and each has an even number of SMs


class Launch(NamedTuple):
    wide: bool  # whether the kernel is Hopper's, for 64 heads
    parts: int  # splits that a second kernel merges
    cluster: int = 1  # splits that merge themselves


class Source(NamedTuple):
    """A cache, and each query's list of its rows."""

    kv: Tensor
    indices: Tensor


def variants(
    heads: int,
    hopper: bool,
    rows: Rows,
    *,
    extra: bool = False,
    with_sinks: bool = False,
    capped: bool = False,
    windowed: bool = False,
    mark_empty: bool = False,
) -> Iterator[Variant]:
    """Yield what ``attend`` can launch, at any batch and length. ``mark_empty`` allows max logits too."""
    wide = is_wide(heads, hopper, rows.latent)
    whole, split = Launch(wide, parts=1), Launch(wide, parts=2)
    clusters = [Launch(wide, parts=1, cluster=size) for size in CLUSTERS if wide]
    options = {"extra": extra, "capped": capped, "windowed": windowed}
    for launch in dict.fromkeys([whole, split, *clusters, Launch(wide=False, parts=2)]):
        yield _forward_variant(launch, rows, **options, with_max_logits=False)
    if can_unite(heads, hopper, rows) and not extra and not windowed:
        yield list_union.list_union_kernel()
        yield from _united_variants(rows, capped)
    if mark_empty:
        yield _forward_variant(whole, rows, **options, with_max_logits=True)
    yield from merge.variants(rows.latent, torch.bfloat16, mark_empty=mark_empty, with_sinks=with_sinks)


def long_list_variants(heads: int, hopper: bool, rows: Rows, **options: bool) -> Iterator[Variant]:
    """Yield what ``sparse_mla`` launches for lists above ``LONG_LIST``, or that are mostly padding."""
    yield from variants(heads, hopper, rows, **options, windowed=True)
    yield list_ends_kernel()


def backward_variants(heads: int, hopper: bool, rows: Rows, *, capped: bool = False) -> Iterator[Variant]:
    """Yield what ``sparse_mla_backward`` can launch."""
    for repeatable in (False, True):
        yield sparse_mla_backward_kernel(rows, is_wide(heads, hopper, rows.latent), capped, repeatable)
        if can_unite(heads, hopper, rows):
            for wide in (True, False):
                yield sparse_mla_backward_kernel(rows, wide, capped, repeatable, united=True)
    if can_unite(heads, hopper, rows):
        yield list_union.list_union_kernel()
    yield softmax_delta_kernel(rows.latent, torch.bfloat16)
    yield sort_indices_kernel()


def sparse_mla(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sinks: Tensor | None,
    extra_kv: Tensor | None,
    extra_indices: Tensor | None,
    scale: float,
    value_dim: int,
    logit_cap: float,
    splits: int | None,
    mostly_padding: bool,
    hopper: bool,
    out: Tensor,
    lse: Tensor,
) -> None:
    sources, windows = sources_of(kv, indices, extra_kv, extra_indices), None
    if sources and (mostly_padding or sources[-1].indices.shape[1] > LONG_LIST):
        ends = list_ends(sources[-1].indices)
        windows = indices.new_empty(0), ends + _last_list_start(sources) if len(sources) > 1 else ends
    attend(q, sources, scale, logit_cap, splits, hopper, out, lse, sinks=sinks, windows=windows)


def marked_sparse_mla(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sinks: Tensor | None,
    extra_kv: Tensor | None,
    extra_indices: Tensor | None,
    scale: float,
    value_dim: int,
    with_max_logits: bool,
    hopper: bool,
    out: Tensor,
    lse: Tensor,
    max_logits: Tensor,
) -> None:
    sources = sources_of(kv, indices, extra_kv, extra_indices)
    splits, wanted = (1, max_logits) if with_max_logits else (None, None)
    attend(q, sources, scale, 0.0, splits, hopper, out, lse, sinks=sinks, max_logits=wanted, mark_empty=True)


def sources_of(
    kv: Tensor, indices: Tensor, extra_kv: Tensor | None = None, extra_indices: Tensor | None = None
) -> list[Source]:
    """Return those that can hold a key, with the longest lists last: only those can be cut short."""
    sources = []
    for name, cache, lists in (("kv", kv, indices), ("extra_kv", extra_kv, extra_indices)):
        if cache is not None and lists is not None and cache.numel() and lists.numel():
            require_aligned(name, cache)
            sources.append(Source(cache, lists))
    return sorted(sources, key=lambda source: source.indices.shape[1])


def attend(
    q: Tensor,
    sources: list[Source],
    scale: float,
    logit_cap: float,
    splits: int | None,
    hopper: bool,
    out: Tensor,
    lse: Tensor,
    *,
    sinks: Tensor | None = None,
    windows: tuple[Tensor, Tensor] | None = None,
    max_logits: Tensor | None = None,
    mark_empty: bool = False,
) -> None:
    """With ``windows``, runs of queries share the rows of the indices. ``max_logits`` needs one split."""
    if not sources:
        out.zero_()
        lse[:] = math.inf if mark_empty else -math.inf if sinks is None else sinks
        if max_logits is not None:
            max_logits.fill_(-math.inf)
        return
    (tokens, heads, width), sms = q.shape, sm_count(q.device)
    rows = Rows(out.shape[2], width - out.shape[2], packed=sources[0].kv.element_size() == 1)
    _require_room(rows, q.device)
    k = _last_list_start(sources) + sources[-1].indices.shape[1]
    q, scale = with_positive_scale(q, scale)
    sources = [Source(_as_pages(kv, rows), indices.contiguous()) for kv, indices in sources]
    sinks = None if sinks is None else sinks.contiguous()
    plain = len(sources) == 1 and splits is None and windows is None
    if plain and _unites(q, sources[0], hopper, rows):
        _attend_united(q, sources[0], rows, (int(mark_empty), scale, logit_cap), sinks, out, lse)
        return
    launch = plan(tokens, heads, k if windows is None else min(k, PLANNED_WINDOW), splits, hopper, sms, rows)
    kernel = _forward_variant(
        launch,
        rows,
        extra=len(sources) > 1,
        capped=logit_cap > 0,
        windowed=windows is not None,
        with_max_logits=max_logits is not None,
    )
    inputs = as_loadable(q), *sources[0], *(sources[1] if len(sources) > 1 else (0, 0))
    own_sinks = 0 if launch.parts > 1 else lse.new_empty(0) if sinks is None else sinks
    options = [own_sinks, int(mark_empty), scale, logit_cap, *(windows or (0, 0))]
    options.append(0 if max_logits is None else max_logits)
    if launch.wide:
        resident = max(1, sms // math.ceil(heads / fwd_sm90.HEADS))
        persistent = launch.parts * launch.cluster == 1 and windows is None
        options.append(min(tokens, resident) if persistent else tokens)
    with merge.split_results(out, lse, launch.parts, mark_empty, sinks) as results:
        kernel(*inputs, *results, *options, 0)


def _attend_united(
    q: Tensor,
    source: Source,
    rows: Rows,
    options: tuple[int, float, float],
    sinks: Tensor | None,
    out: Tensor,
    lse: Tensor,
) -> None:
    """Run the groups that have a union on Hopper's kernel, and the other queries on the portable one."""
    wide, narrow = _united_variants(rows, capped=options[2] > 0)
    sinks = lse.new_empty(0) if sinks is None else sinks
    groups, group_sinks = as_loadable(as_groups(q)), sinks.repeat(GROUP)
    union = list_union.list_union(source.indices, source.kv.shape[:2].numel())
    results = as_groups(out)[None], as_groups(lse)[None]
    windows = union.ends[:0], union.ends
    inputs = groups, source.kv, union.indices, 0, 0
    wide(*inputs, *results, group_sinks, *options, *windows, 0, len(groups), union.members)
    narrow(as_loadable(q), *source, 0, 0, out[None], lse[None], sinks, *options, 0, 0, 0, union.ends)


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
    delta: Tensor,
) -> None:
    d_out = aligned(d_out)
    delta.copy_(softmax_delta(out, d_out, lse, d_lse))
    if not kv.numel() or not indices.numel():
        d_q.zero_()
        return
    kv, (_, heads, latent) = as_rows(kv), out.shape
    rows, wide = Rows(latent, q.shape[2] - latent), is_wide(heads, hopper, latent)
    lists, queries = sort_indices(indices, len(kv)), as_rows(q)
    per_row = as_rows(d_out), aligned(lse).flatten(), delta.flatten(), as_rows(d_q)
    united = _unites(q, Source(kv, indices), hopper, rows)
    union = list_union.list_union(lists[0], len(kv)) if united else None

    def launch(*sums: Tensor) -> None:
        constants, arguments = (logit_cap > 0, scatter.repeatable()), (*per_row, *sums, scale, logit_cap)
        if union is not None:
            kernel = sparse_mla_backward_kernel(rows, True, *constants, united=True)
            counts = union.ends[: len(union.indices)]
            kernel(queries, kv, union.indices, counts, *arguments, GROUP * heads, union.members, 0)
        kernel = sparse_mla_backward_kernel(rows, wide, *constants, united=united)
        kernel(queries, kv, *lists, *arguments, heads, 0, 0 if union is None else union.ends)

    scatter.summed(launch, d_kv)


def is_wide(heads: int, hopper: bool, latent: int = LATENT_DIM) -> bool:
    return hopper and heads > fwd_sm80.HEADS and latent <= fwd_sm90.MAX_LATENT


def can_unite(heads: int, hopper: bool, rows: Rows) -> bool:
    """Whether a group's heads fit one block of Hopper's kernels, and rows are wide enough to gain."""
    return hopper and GROUP * heads <= fwd_sm90.HEADS and rows.latent == LATENT_DIM


def _unites(q: Tensor, source: Source, hopper: bool, rows: Rows) -> bool:
    """Whether to look for unions. There must be a group for each SM."""
    fits = (
        source.indices.shape[1] <= list_union.MOST_K and source.kv.shape[:-1].numel() <= list_union.MOST_SLOTS
    )
    return can_unite(q.shape[1], hopper, rows) and len(q) >= GROUP * sm_count(q.device) and fits


def _united_variants(rows: Rows, capped: bool) -> tuple[Variant, Variant]:
    options = {"extra": False, "partial": False, "capped": capped, "united": True}
    return (
        fwd_sm90.sparse_mla_hopper_kernel(rows, **options, cluster=1, windowed=True),
        fwd_sm80.sparse_mla_portable_kernel(rows, **options),
    )


@functools.lru_cache(maxsize=4096)
def plan(tokens: int, heads: int, k: int, splits: int | None, hopper: bool, sms: int, rows: Rows) -> Launch:
    """Return the launch that finishes soonest, or that has the ``splits`` asked for."""
    wide = is_wide(heads, hopper, rows.latent)
    kernel = fwd_sm90 if wide else fwd_sm80
    resident = sms if wide or rows.latent > LATENT_DIM else 2 * sms
    blocks, tiles = tokens * math.ceil(heads / kernel.HEADS), math.ceil(k / kernel.KEYS)
    if splits is not None:
        return Launch(wide, 1, splits) if wide and splits in CLUSTERS else Launch(wide, splits)
    small_blocks, small_tiles = tokens * math.ceil(heads / fwd_sm80.HEADS), math.ceil(k / fwd_sm80.KEYS)
    if wide and small_blocks * small_tiles <= FEW_TILES * sms:
        parts = choose_splits(small_blocks, small_tiles, 2 * sms, SPLIT_OVERHEAD, merge.PARTS_AT_ONCE)
        if parts > 1:
            return Launch(wide=False, parts=parts)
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
    launch: Launch, rows: Rows, *, extra: bool, capped: bool, windowed: bool, with_max_logits: bool
) -> Variant:
    partial = launch.parts > 1
    if launch.wide:
        return fwd_sm90.sparse_mla_hopper_kernel(
            rows, extra, partial, capped, launch.cluster, windowed, with_max_logits
        )
    return fwd_sm80.sparse_mla_portable_kernel(rows, extra, partial, capped, windowed, with_max_logits)


def _last_list_start(sources: list[Source]) -> int:
    """Return the position that the kernels give to the last source's first index."""
    return sum(
        math.ceil(source.indices.shape[1] / LIST_ALIGNMENT) * LIST_ALIGNMENT for source in sources[:-1]
    )


def _require_room(rows: Rows, device: torch.device) -> None:
    if rows.latent <= LATENT_DIM:  # every GPU has room
        return
    room = torch.cuda.get_device_properties(device).shared_memory_per_block_optin  # type: ignore[attr-defined]
    if room < fwd_sm80.shared_bytes(rows):
        raise ValueError(
            f"values of {rows.latent} channels need {fwd_sm80.shared_bytes(rows) >> 10} KB of shared memory, "
            f'and this GPU has {room >> 10}; pass backend="reference" for the slow PyTorch path'
        )


def _as_pages(kv: Tensor, rows: Rows) -> Tensor:
    """Return bfloat16 [pages, page_size, row]; rows that are evenly spaced become pages of one."""
    if rows.v4:  # a page's scales follow its rows
        pages = without_idle_strides(kv.flatten(1)).view(torch.bfloat16)
        return pages[:, : kv.shape[1] * rows.stored].unflatten(1, (-1, rows.stored))
    if kv.ndim == 2 or kv.stride(0) == kv.shape[1] * kv.stride(1):
        kv = kv.flatten(0, -2)[:, None]
    return without_idle_strides(kv).view(torch.bfloat16)

"""Launching sparse MLA: which kernel, in how many splits, and their merge."""

import math

import torch
from torch import Tensor

from sparse_attn.tilelang_kernels import sparse_mla_hopper, sparse_mla_portable
from sparse_attn.tilelang_kernels._launch import (
    as_loadable,
    choose_splits,
    processor_count,
    require_aligned,
    with_positive_scale,
    without_idle_strides,
)
from sparse_attn.tilelang_kernels.merge_attention import split_results

SPLIT_OVERHEAD = 4  # loading the queries, then writing and merging a float32 part, in tiles' worth of time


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
    if not kv.numel() or not indices.numel():
        out.zero_()
        lse.fill_(-math.inf)
        return
    require_aligned("kv", kv)
    tokens, heads, _ = q.shape
    if hopper and heads > sparse_mla_portable.HEADS:
        factory, resident = sparse_mla_hopper.sparse_mla_hopper_kernel, 1
        block_heads, tile_keys = sparse_mla_hopper.HEADS, sparse_mla_hopper.KEYS
    else:
        factory, resident = sparse_mla_portable.sparse_mla_portable_kernel, 2
        block_heads, tile_keys = sparse_mla_portable.HEADS, sparse_mla_portable.KEYS
    if splits is None:
        blocks, tiles = tokens * math.ceil(heads / block_heads), math.ceil(indices.shape[1] / tile_keys)
        resident *= processor_count(q.device)
        splits = 1 if blocks >= 2 * resident else choose_splits(blocks, tiles, resident, SPLIT_OVERHEAD)

    kernel = factory(kv.element_size() == 1, splits > 1, logit_cap > 0)
    q, scale = with_positive_scale(q, scale)
    inputs = as_loadable(q), _as_pages(kv), indices.contiguous()
    with split_results(out, lse, splits) as results:
        kernel(*inputs, *results, scale, logit_cap)


def _as_pages(kv: Tensor) -> Tensor:
    """Return bfloat16 [pages, page_size, row]; rows that are evenly spaced become pages of one."""
    if kv.is_contiguous():
        kv = kv.view(-1).view(torch.bfloat16).view(math.prod(kv.shape[:-1]), 1, -1)
    return without_idle_strides(kv).view(torch.bfloat16)

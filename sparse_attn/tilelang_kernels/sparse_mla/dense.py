"""Launching dense MLA: the sparse MLA kernels, over windows of a list of slots for each sequence."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from sparse_attn.tilelang_kernels.indexer.columns import Columns
from sparse_attn.tilelang_kernels.runtime import launch
from sparse_attn.tilelang_kernels.runtime.jit import Variant
from sparse_attn.tilelang_kernels.sparse_mla.common import Rows
from sparse_attn.tilelang_kernels.sparse_mla.launch import attend, sources_of
from sparse_attn.tilelang_kernels.sparse_mla.launch import variants as sparse_variants
from sparse_attn.tilelang_kernels.sparse_mla.list_slots import list_slots, list_slots_kernel


def variants(heads: int, hopper: bool, rows: Rows, *, capped: bool = False) -> Iterator[Variant]:
    """Yield what ``dense_mla`` can launch."""
    yield from sparse_variants(heads, hopper, rows, capped=capped, windowed=True)
    yield list_slots_kernel()


def dense_mla(
    q: Tensor,
    kv: Tensor,
    scale: float,
    starts: Tensor | None,
    ends: Tensor | None,
    page_table: Tensor | None,
    value_dim: int,
    logit_cap: float,
    splits: int | None,
    hopper: bool,
    out: Tensor,
    lse: Tensor,
) -> None:
    columns = Columns.all(starts, ends, page_table, q)
    group = len(q) // columns.sequences
    spelled = page_table is not None and kv.shape[1] != 1 and kv.numel() > 0 and page_table.numel() > 0
    at_once = launch.SCRATCH_BYTES // (4 * columns.table.shape[1] * kv.shape[1]) if spelled else len(q)
    for rows, sequences in launch.row_chunks(len(q), columns.sequences, group * max(1, at_once)):
        own = columns.part(rows, sequences)
        if page_table is None:
            slots = torch.arange(math.prod(kv.shape[:-1]), dtype=torch.int32, device=q.device)[None]
        else:  # a table of pages of one is a list of slots already
            slots = (
                list_slots(own.table, own.starts, own.ends, group, *kv.shape[:2]) if spelled else own.table
            )
        results, windows = (out[rows], lse[rows]), (own.starts, own.ends)
        attend(q[rows], sources_of(kv, slots), scale, logit_cap, splits, hopper, *results, windows=windows)

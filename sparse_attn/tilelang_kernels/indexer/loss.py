"""Launching the indexer's loss. Its gradients are worked out with it, so no score outlives its chunk."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_attn.reference.paging import window_slots
from sparse_attn.reference.training import divergence
from sparse_attn.tilelang_kernels.backward import atomic_scatter as scatter
from sparse_attn.tilelang_kernels.backward.sort_indices import sort_indices, sort_indices_kernel
from sparse_attn.tilelang_kernels.indexer.head_sums import NARROW, WIDE, head_sums_kernel
from sparse_attn.tilelang_kernels.indexer.scores_bwd import index_scores_backward_kernel
from sparse_attn.tilelang_kernels.runtime.jit import Variant
from sparse_attn.tilelang_kernels.runtime.launch import aligned, as_rows, row_chunks, sm_count
from sparse_attn.tilelang_kernels.sparse_mla.common import Rows
from sparse_attn.tilelang_kernels.sparse_mla.launch import is_wide, sparse_mla
from sparse_attn.tilelang_kernels.sparse_mla.launch import variants as mla_variants

CHUNK_PAIRS = 1 << 24  # of a query and a key
CHUNK_QUERIES = 4096
BLOCKS_PER_SM = 32  # that splits aim at, so that lists of unequal length even out
SPLIT_KEYS = 512  # at least


class Side(NamedTuple):
    """A chunk's queries [T, H, width], the keys, and what each query lists."""

    q: Tensor
    keys: Tensor
    indices: Tensor
    counts: Tensor
    hopper: bool

    @property
    def latent(self) -> int:
        """The channels of a key before its RoPE part: a power of two."""
        return 1 << self.q.shape[2].bit_length() - 1

    @property
    def wide(self) -> bool:
        return is_wide(self.q.shape[1], self.hopper, self.latent)

    @property
    def arguments(self) -> tuple[Tensor, ...]:
        return as_rows(self.q), self.keys, self.indices, self.counts

    def grid(self) -> tuple[int, int]:
        """Return the blocks of heads, and the splits of a list."""
        head_blocks = math.ceil(self.q.shape[1] / (WIDE if self.wide else NARROW).heads)
        wanted = BLOCKS_PER_SM * sm_count(self.q.device) // (len(self.q) * head_blocks)
        return head_blocks, max(1, min(wanted, self.indices.shape[1] // SPLIT_KEYS))

    def head_sums(self, per_head: Tensor, scale: float | None = None) -> Tensor:
        """Return [T, k], with 0 past a list's end: of attention with that ``scale``, or else the indexer."""
        (head_blocks, splits), (_, heads, width) = self.grid(), self.q.shape
        sums = per_head.new_zeros(head_blocks, *self.indices.shape)
        kernel = head_sums_kernel(width, self.wide, scale is not None)
        kernel(*self.arguments, aligned(per_head).flatten(), sums, scale or 0.0, heads, splits)
        return sums.sum(0)

    def target(self, scale: float, lse: Tensor | None) -> Tensor:
        if lse is None:
            out = self.q.new_empty(*self.q.shape[:2], self.latent)
            lse = out.new_empty(out.shape[:2], dtype=torch.float32)
            sparse_mla(
                self.q,
                self.keys,
                self.indices,
                None,
                None,
                None,
                scale,
                self.latent,
                0.0,
                None,
                False,
                self.hopper,
                out,
                lse,
            )
        return torch.nn.functional.normalize(self.head_sums(lse.float(), scale), p=1)

    def key_sums(self, weights: Tensor, d_scores: Tensor, sums: Tensor, grid: Tensor) -> Tensor:
        """Add the keys' gradient to ``sums``. See ``scores_bwd``."""
        tokens, heads, width = self.q.shape
        key_sums = weights.new_empty(self.grid()[1], tokens * heads, width)
        weighted = as_rows((self.q * weights[..., None]).to(self.q.dtype))
        kernel = index_scores_backward_kernel(width, self.wide, scatter.repeatable())
        kernel(*self.arguments, weighted, d_scores, key_sums, sums, grid, heads)
        return key_sums.sum(0).view_as(self.q)


def variants(heads: int, index_heads: int, index_width: int, hopper: bool, rows: Rows) -> Iterator[Variant]:
    """Yield what ``indexer_loss`` can launch."""
    wide_index = is_wide(index_heads, hopper)
    yield head_sums_kernel(rows.width, is_wide(heads, hopper, rows.latent), attention=True)
    yield head_sums_kernel(index_width, wide_index, attention=False)
    for repeatable in (False, True):
        yield index_scores_backward_kernel(index_width, wide_index, repeatable)
    yield sort_indices_kernel()
    yield from mla_variants(heads, hopper, rows)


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
    hopper: bool,
    with_gradients: bool,
    loss: Tensor,
    d_q: Tensor,
    d_keys: Tensor,
    d_weights: Tensor,
) -> None:
    latents, keys = as_rows(kv), as_rows(index_keys)
    columns = len(keys) if page_table is None else page_table.shape[-1] * kv.shape[1]
    k = columns if indices is None else indices.shape[1]
    if not (len(q) and len(keys) and k):
        return

    def run(sums: Tensor | None, grid: Tensor | None) -> None:
        loss.zero_()
        for rows, _ in row_chunks(len(q), 1, max(1, min(CHUNK_QUERIES, CHUNK_PAIRS // k))):
            slots = (
                window_slots(rows, len(q), kv, starts, ends, page_table) if indices is None else indices[rows]
            )
            lists = sort_indices(slots, len(keys))
            teacher, student = (
                Side(q[rows], latents, *lists, hopper),
                Side(index_q[rows], keys, *lists, hopper),
            )
            target = teacher.target(scale, None if lse is None else lse[rows])
            scores, valid = student.head_sums(weights[rows]), student.indices >= 0
            loss.add_(divergence(target, scores, valid))
            if sums is not None and grid is not None:
                d_scores = scores.masked_fill_(~valid, -math.inf).softmax(1).sub_(target)
                key_sums = student.key_sums(weights[rows], d_scores, sums, grid)
                d_q[rows], d_weights[rows] = key_sums * weights[rows, :, None], (key_sums * student.q).sum(2)

    if with_gradients:
        scatter.summed(run, d_keys)
    else:
        run(None, None)

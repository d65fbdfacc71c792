"""A score for each query that its k-th best almost surely reaches, from a sample of the keys."""

import math

import torch
from torch import Tensor

from sparse_attn.tilelang_kernels.indexer.columns import Columns
from sparse_attn.tilelang_kernels.indexer.key_loads import RUN
from sparse_attn.tilelang_kernels.indexer.launch import Indexer, score
from sparse_attn.tilelang_kernels.topk.launch import Target, select

SPACING = 64
# By which a threshold lies below the k-th score: about one row in a million has too few above it.
DEVIATIONS = 5


def sample_rank(k: int) -> int:
    """Return the threshold's rank in the sample. About ``SPACING`` times as many of all scores reach it."""
    expected = k / SPACING
    return int(expected + DEVIATIONS * math.sqrt(expected)) + 3


def sample_keys(indexer: Indexer, columns: Columns, length: int) -> tuple[Indexer, Columns]:
    """Copy a key of each ``SPACING``, into a page for each sequence. Jitter foils periodic scores."""
    pages, page_size = indexer.key_scale.shape
    number = torch.arange(length // SPACING // RUN * RUN, device=indexer.q.device)
    column = torch.add(number * 40503 // 1024 % SPACING, number, alpha=SPACING)
    page, offset = column[None] // page_size, column % page_size
    if len(columns.table):
        page = columns.table[:, page[0]].clamp(0, pages - 1)
    keys = indexer.keys.view(torch.uint8)[page, offset].view(indexer.keys.dtype)
    table = torch.arange(len(keys), dtype=torch.int32, device=keys.device)[:, None]
    sampled = Columns(columns.starts // SPACING, columns.ends // SPACING, columns.origins, table)
    return indexer._replace(keys=keys, key_scale=indexer.key_scale[page, offset]), sampled


def estimate_thresholds(sample: Indexer, columns: Columns, k: int) -> Tensor:
    scores = sample.weights.new_empty(len(sample.q), sample.key_scale.shape[1])
    best = columns.table.new_empty(len(scores), sample_rank(k))
    score(sample, columns, scores, fill=True)
    select(scores, columns._replace(table=columns.table[:0]), Target(best, 1, scores.shape[1]), sample.hopper)
    return scores.gather(1, best.clamp(min=0).long()).masked_fill_(best < 0, -math.inf).amin(1)

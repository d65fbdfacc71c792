"""Native Sparse Attention's own steps: ranking blocks by the compressed branch, and adding the branches.

A document's *compressed row* ``i`` pools the ``size`` tokens from its token ``i * stride``. The row whose
last token is in column ``c`` is in compressed column ``c // stride``. A document's rows are thus consecutive,
wherever it begins, and no two documents share a column.
"""

from collections.abc import Sequence

import torch
from einops import einsum
from torch import Tensor

from sparse_attn.reference.paging import sequences

FORCED_BLOCKS = 3  # the first, the previous and the query's own
BY_KEY_SIZES = 128, 64  # the head width and block size that Hopper's own backward pass serves
BUCKET_COLUMNS = 1 << 24  # a bucket's number, modulo this, is its block's first column


def compressed_windows(starts: Tensor, ends: Tensor, size: int, stride: int) -> tuple[Tensor, Tensor]:
    """Return the compressed columns of the rows that lie whole in each window of tokens."""
    first = (starts + (size - 1)) // stride
    return first, first + ((ends - starts - (size - stride)) // stride).clamp(min=0)


def rank_by_compressed(
    q: Tensor,
    keys: Tensor,
    lse: Tensor,
    starts: Tensor,
    ends: Tensor,
    page_table: Tensor,
    scale: float,
    size: int,
    stride: int,
    block_size: int,
) -> Tensor:
    """Return float32 [T, G, blocks]: each group's attention to the compressed rows that overlap each block.

    A row counts once for each stride that it shares with the block. Forced blocks get infinity. What the
    blocks after a query's own get is unspecified.
    """
    groups, blocks = keys.shape[2], count_blocks(keys, page_table, stride, block_size)
    ranks = q.new_zeros(len(q), groups, blocks, dtype=torch.float32)
    first, last = compressed_windows(starts, ends, size, stride)
    block = torch.arange(blocks, device=q.device)
    for own, _, (rows,) in sequences(len(q), page_table, keys):
        for start in first[own].unique().tolist():  # each document has rows of its own
            queries = own.start + (first[own] == start).nonzero()[:, 0]
            row = torch.arange(int(last[queries].max()) - start, device=q.device)
            heads = q[queries].to(lse.dtype).unflatten(1, (groups, -1))
            dots = einsum(heads, rows[start + row].to(lse.dtype), "t g h d, n g d -> t g h n")
            shares = (dots * scale - lse[queries].view(len(queries), groups, -1, 1)).exp().sum(2)
            shares = shares.where(start + row < last[queries, None, None], 0)
            begin = torch.maximum(row[:, None] * stride, block * block_size)
            end = torch.minimum(row[:, None] * stride + size, (block + 1) * block_size)
            ranks[queries] = (shares @ ((end - begin).clamp(min=0) // stride).to(lse.dtype)).float()
    own_block = ((ends - starts - 1) // block_size)[:, None, None]
    return ranks.masked_fill((block == 0) | (block >= own_block - 1), torch.inf)


def count_blocks(keys: Tensor, page_table: Tensor, stride: int, block_size: int) -> int:
    """Return the most blocks in a sequence whose compressed rows are in ``keys``."""
    return -(-page_table.shape[1] * keys.shape[1] * stride // block_size)


def entries_by_block(
    blocks: Tensor, block_size: int, starts: Tensor, per_sequence: int, chunk_size: int
) -> tuple[Tensor, Tensor]:
    """Sort the entries of ``blocks`` [T, G, n] into buckets: by group, chunk of queries, and block.

    Return each entry's bucket, or -1 for padding, and its int32 owner, ``query * G + group``.
    """
    tokens, groups, listed = blocks.shape
    query = torch.arange(tokens, device=blocks.device)
    chunk = query - query % per_sequence % chunk_size  # by its first query
    chunk = chunk[:, None] + torch.arange(groups, device=blocks.device) * tokens
    origins = chunk * BUCKET_COLUMNS + starts[:, None]
    buckets = torch.add(origins[..., None], blocks, alpha=block_size).masked_fill_(blocks < 0, -1)
    buckets, order = buckets.flatten().sort(stable=True)
    return buckets, (order // listed).int()


def gated_sum(gates: Tensor, branches: Sequence[Tensor]) -> Tensor:
    """Return the sum of ``branches``, each [T, H, D], weighted by ``gates`` [T, H, branches]."""
    return (torch.stack(list(branches), -1) * gates[:, :, None]).sum(-1).to(branches[0].dtype)

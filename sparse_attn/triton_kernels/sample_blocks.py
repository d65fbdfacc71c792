"""From the ranks of blocks to the lists of a stratified sample: see ``ops.sample_blocks``.

A program takes one (query, group).
"""

import torch
import triton.language as tl
from torch import Tensor

from sparse_attn import layout
from sparse_attn.triton_kernels.rank_blocks import rank_blocks
from sparse_attn.triton_kernels.runtime import Kernel, Unaligned, dense

TILE = tl.constexpr(1024)  # blocks that a program holds
STRATA = tl.constexpr(layout.STRATA)


@Kernel
def sample_blocks_kernel(
    ranks: tl.tensor,
    rank_stride: tl.int64,
    starts: Unaligned,
    ends: Unaligned,
    lists: tl.tensor,
    log_weights: tl.tensor,
    share: tl.float32,
    blocks: tl.int32,
    groups: tl.int32,
    room: tl.int32,
    block_size: tl.int32,
) -> None:
    row, rows = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    query = row // groups
    length = tl.load(ends + query)
    if starts is not None:
        length -= tl.maximum(tl.load(starts + query), 0)
    own = tl.where(length > 0, (length - 1) // block_size, -1)
    seen = tl.minimum(own + 1, blocks)
    stride = tl.full((), 1, tl.int32)  # counted up, as a root would not be exact
    while (stride * stride).to(tl.float32) < 2 * share * own.to(tl.float32):
        stride += 1

    weight = tl.full((), 1, tl.int32)
    for stratum in tl.static_range(STRATA):
        own_list, written = lists + (stratum * rows + row) * room, tl.zeros((), tl.int32)
        for first in range(0, seen, TILE):
            block = first + tl.arange(0, TILE)
            rank = tl.load(ranks + row * rank_stride + block, block < seen, 0.0)
            stratum_of = (rank * stride <= share).to(tl.int32) + (rank * (stride * stride) <= share)
            belongs = (tl.where(stride > 1, stratum_of, 0) == stratum) & (block < seen)
            drawn = (belongs & ((block + own) % weight == 0)).to(tl.int32)
            place = written + tl.cumsum(drawn, 0) - 1
            tl.store(own_list + place, block, (drawn != 0) & (place < room))
            written += tl.sum(drawn)
        for first in range(written, room, TILE):
            place = first + tl.arange(0, TILE)
            tl.store(own_list + place, -1, place < room)
        log_weight = tl.log(weight.to(tl.float32))
        tl.store(log_weights + stratum * (rows // groups) + query, log_weight, row % groups == 0)
        weight *= stride


def sample_blocks(
    scores: Tensor,
    share: float,
    block_size: int,
    groups: int,
    starts: Tensor | None,
    ends: Tensor,
    lists: Tensor,
    log_weights: Tensor,
) -> None:
    tokens, _, blocks = scores.shape
    padded = blocks + -blocks % layout.SECTOR
    ranks = scores.new_empty(tokens, groups, padded, dtype=torch.float32)[..., :blocks]
    rank_blocks(scores, block_size, groups, starts, ends, ranks)
    sample_blocks_kernel[(tokens * groups,)](
        ranks, padded, dense(starts), ends.contiguous(), lists, log_weights,
        share, blocks, groups, lists.shape[3], block_size,
    )  # fmt: skip

"""Each head's latest and best blocks in one launch: see ``reference.grouped.latest_and_best_blocks``.

A program takes one query's head. It packs each block's score and number into an integer, and keeps the
highest of those over tiles of blocks. Compiles once per budget.
"""

import triton.language as tl
from torch import Tensor

from sparse_attn.triton_kernels.runtime import Kernel, Unaligned, padded

TILE_BLOCKS = 512
NONE = tl.constexpr(2**31 - 1)  # above any block's number
FORCED = tl.constexpr(1 << 16)  # above any score's rank


@Kernel
def latest_and_best_kernel(
    scores: Unaligned,
    starts: Unaligned,
    ends: Unaligned,
    chosen: tl.tensor,
    heads: tl.int32,
    blocks: tl.int32,
    count: tl.int32,
    latest: tl.int32,
    block_size: tl.int32,
    KEPT: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    row, place = tl.program_id(0).to(tl.int64), tl.arange(0, KEPT)
    seen = tl.cdiv(tl.load(ends + row // heads) - tl.load(starts + row // heads), block_size)
    best = tl.zeros((KEPT,), tl.int64)
    for first in range(0, seen, BLOCKS):
        block = first + tl.arange(0, BLOCKS)
        score = tl.load(scores + row * blocks + block, block < tl.minimum(seen, blocks), 0.0)
        bits = score.to(tl.int16, bitcast=True).to(tl.int32)
        rank = tl.where(score != score, 0, tl.where(bits < 0, -bits, bits + (1 << 15)))
        rank = tl.where(block >= seen - latest, FORCED, rank)
        packed = tl.where(block < seen, rank.to(tl.int64) << 32 | (NONE - block), 0)
        best = tl.topk(tl.interleave(best, tl.topk(packed, KEPT)), KEPT)
    ascending = tl.sort(tl.where(place < count, NONE - best.to(tl.int32), NONE))
    tl.store(chosen + row * count + place, tl.where(ascending == NONE, -1, ascending), place < count)


def latest_and_best_blocks(
    scores: Tensor, count: int, latest: int, block_size: int, starts: Tensor, ends: Tensor, chosen: Tensor
) -> None:
    tokens, heads, blocks = scores.shape
    kept = padded(count, 2)
    latest_and_best_kernel[(tokens * heads,)](
        *(tensor.contiguous() for tensor in (scores, starts, ends)),
        chosen,
        heads,
        blocks,
        count,
        latest,
        block_size,
        KEPT=kept,
        BLOCKS=max(TILE_BLOCKS, kept),
        num_warps=2,
    )

"""From the scores of blocks to their ranks, and to a list of the best."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_attn import layout
from sparse_attn.triton_kernels import runtime
from sparse_attn.triton_kernels.paging import Windows
from sparse_attn.triton_kernels.runtime import Kernel, Unaligned, dense, padded, row_chunks, strides_of
from sparse_attn.triton_kernels.softmax import INF, LOWEST, exp
from sparse_attn.triton_kernels.topk import select

TILE = 2048  # scores that a program holds
SECTOR = tl.constexpr(layout.SECTOR)
LIMIT = tl.constexpr(torch.finfo(torch.float16).max)


@triton.jit
def _logits(
    rows: tl.tensor, real: tl.tensor, block: tl.tensor, scored: tl.tensor, room: tl.tensor
) -> tl.tensor:
    """Return [heads, blocks]: finite for the ``scored`` first blocks, and else -inf."""
    x = tl.load(rows[:, None] + block[None, :], real[:, None] & (block < room)[None, :], 0.0)
    limit = tl.full((), LIMIT, x.dtype)
    x = tl.minimum(tl.maximum(x, -limit), limit).to(tl.float32)  # NaN becomes the lowest
    return tl.where((block < scored)[None, :], x, -INF)


@Kernel
def rank_blocks_kernel(
    scores: tl.tensor,
    query_stride: tl.int64,
    head_stride: tl.int64,
    starts: Unaligned,
    ends: Unaligned,
    ranks: tl.tensor,
    rank_stride: tl.int64,
    seen: Unaligned,
    floors: Unaligned,
    threshold: tl.float32,
    blocks: tl.int32,
    groups: tl.int32,
    BLOCK_SIZE: tl.constexpr,
    PER_SPAN: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    BLOCKS: tl.constexpr,
    SOFTMAX: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    query, head = row // groups, tl.arange(0, HEAD_TILE)
    length = tl.load(ends + query)
    if starts is not None:
        length -= tl.maximum(tl.load(starts + query), 0)
    own = tl.where(length > 0, (length - 1) // BLOCK_SIZE, -1)
    scored, room = tl.minimum(own, blocks), tl.cdiv(blocks, SECTOR) * SECTOR  # whole sectors make wide loads
    rows = scores + query * query_stride + (row % groups * HEADS + head) * head_stride

    highest = tl.full((HEAD_TILE,), LOWEST, tl.float32)
    total = tl.zeros((HEAD_TILE,), tl.float32)
    if SOFTMAX:
        for first in range(0, scored, BLOCKS):
            logits = _logits(rows, head < HEADS, first + tl.arange(0, BLOCKS), scored, room)
            higher = tl.maximum(highest, tl.max(logits, 1))
            total = total * exp(highest - higher) + tl.sum(exp(logits - higher[:, None]), 1)
            highest = higher
    share = tl.where((head < HEADS) & (total > 0), 1 / (total * HEADS), 0.0)

    last = blocks
    if seen is not None:
        last = tl.minimum(own + 1, blocks)
        tl.store(seen + row, last)
    if floors is not None:
        tl.store(floors + row, tl.div_rn(threshold, tl.maximum(own, 1).to(tl.float32)))
    for first in range(0, last, BLOCKS):
        block = first + tl.arange(0, BLOCKS)
        logits = _logits(rows, head < HEADS, block, scored, room)
        if SOFTMAX:
            wanted = tl.sum(exp(logits - highest[:, None]) * share[:, None], 0)
        else:
            wanted = logits.reshape(BLOCKS) * 2.0**-16  # under the ranks of forced blocks
        span, nearness = block // PER_SPAN, block % PER_SPAN / 8
        wanted = tl.where(span == own // PER_SPAN - 1, 2 + nearness, wanted)
        wanted = tl.where(span == 0, 3.0, wanted)
        wanted = tl.where(span == own // PER_SPAN, 4 + nearness, wanted)
        tl.store(ranks + row * rank_stride + block, tl.where(block > own, -INF, wanted), block < room)


def _in_sectors(scores: Tensor) -> Tensor:
    """Return ``scores`` in rows that can be read in whole sectors, as those of the ops that score are."""
    spare = -scores.shape[2] % layout.SECTOR
    last = sum((size - 1) * stride for size, stride in zip(scores.shape, scores.stride(), strict=True))
    stored = scores.untyped_storage().nbytes() // scores.element_size() - scores.storage_offset()
    aligned = not any(place % layout.SECTOR for place in (*strides_of(scores)[:2], scores.storage_offset()))
    if aligned and scores.stride(2) == 1 and last + spare < stored:
        return scores
    return torch.nn.functional.pad(scores, (0, spare)).contiguous()[..., : scores.shape[2]]


def _rank(
    scores: Tensor,
    block_size: int,
    starts: Tensor | None,
    ends: Tensor,
    ranks: Tensor,
    *,
    seen: Tensor | None = None,
    floors: Tensor | None = None,
    threshold: float = 0.0,
    softmax: bool = True,
) -> None:
    """With ``seen``, a row is filled only up to its query's own block, and its length goes there."""
    scores = _in_sectors(scores)
    tokens, groups, blocks = ranks.shape
    heads = scores.shape[1] // groups
    rank_blocks_kernel[(tokens * groups,)](
        scores, *strides_of(scores)[:2], dense(starts), ends.contiguous(), ranks, ranks.stride(1),
        seen, floors, threshold, blocks, groups,
        BLOCK_SIZE=block_size, PER_SPAN=max(1, layout.FORCED_SPAN // block_size),
        HEADS=heads, HEAD_TILE=padded(heads), BLOCKS=max(8, TILE // padded(heads, 4)), SOFTMAX=softmax,
        num_warps=2 if heads <= 64 else 8, num_stages=1,
    )  # fmt: skip


def _choose(
    scores: Tensor,
    count: int,
    threshold: float | None,
    block_size: int,
    starts: Tensor | None,
    ends: Tensor,
    chosen: Tensor,
) -> None:
    """List the ``count`` best blocks, and those that reach ``threshold``."""
    (tokens, heads, blocks), groups = scores.shape, chosen.shape[1]
    room = blocks + -blocks % layout.SECTOR
    softmax = threshold is not None or heads > groups  # one head's softmax keeps the order of its scores
    for part, _ in row_chunks(tokens, 1, max(1, runtime.SCRATCH_BYTES // (8 * groups * room))):
        rows = (part.stop - part.start) * groups
        ranks, seen = scores.new_empty(rows, room, dtype=torch.float32)[:, :blocks], ends.new_empty(rows)
        floors = None if threshold is None else ranks.new_empty(rows)
        _rank(
            scores[part],
            block_size,
            None if starts is None else starts[part],
            ends[part],
            ranks.as_strided((rows // groups, groups, blocks), (groups * room, room, 1)),
            seen=seen,
            floors=floors,
            threshold=threshold or 0.0,
            softmax=softmax,
        )
        windows = Windows.of(rows, ranks.shape[1:], None, seen, None)
        select(ranks, count, windows, chosen[part].flatten(0, 1), floors=floors)


def rank_blocks(
    scores: Tensor, block_size: int, groups: int, starts: Tensor | None, ends: Tensor, ranks: Tensor
) -> None:
    _rank(scores, block_size, starts, ends, ranks)


def best_blocks(
    scores: Tensor,
    count: int,
    block_size: int,
    groups: int,
    starts: Tensor | None,
    ends: Tensor,
    best: Tensor,
) -> None:
    _choose(scores, count, None, block_size, starts, ends, best)


def threshold_blocks(
    scores: Tensor,
    threshold: float,
    block_size: int,
    groups: int,
    starts: Tensor | None,
    ends: Tensor,
    at_least: int,
    kept: Tensor,
) -> None:
    _choose(scores, at_least, threshold, block_size, starts, ends, kept)

"""Attention by key, for the blocks that few of a tile's queries list.

When neighbouring queries disagree, a tile's union is many times one list. The plan then moves each such block
into a bucket of the queries that list it. One kernel reads a block once and passes its bucket by it, which
gives each of those queries a partial result. Another merges a query's partial results into the union's.

A bucket's blocks count from the start of its sequence's last query, and no window cuts them.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sparse_attn.triton_kernels.counting import bit_count
from sparse_attn.triton_kernels.runtime import cdiv


class ByKey(NamedTuple):
    room: int
    rare: int
    query_bytes: int  # of the partial results for one list


class Buckets(NamedTuple):
    records: (
        Tensor  # [sequences, lists, all blocks, capacity]: a query times ``room``, plus its partial result
    )
    sizes: Tensor  # [sequences, lists, all blocks]
    taken: Tensor  # [T, lists]: how many partial results each query has
    room: tl.constexpr  # for a query's partial results. Its further blocks stay in the union
    rare: tl.constexpr  # the most queries of a tile that list a block which is moved

    @staticmethod
    def new(like: Tensor, sequences: int, runs: int, blocks: int, by_key: ByKey) -> "Buckets":
        """``like`` is the lists [T, lists, n], in that many ``runs`` of queries."""
        sizes = like.new_zeros(sequences, like.shape[1], blocks)
        records = like.new_empty(*sizes.shape, cdiv(runs, sequences) * by_key.rare)
        return Buckets(records, sizes, like.new_zeros(like.shape[:2]), *map(tl.constexpr, by_key[:2]))


@triton.jit
def is_rare(
    masks: tl.tensor, block: tl.tensor, wanted: tl.tensor, RARE: tl.constexpr, WORDS: tl.constexpr
) -> tl.tensor:
    """Whether some queries list each ``wanted`` block, and at most ``RARE``."""
    count = tl.zeros(block.shape, tl.int32)
    for word in tl.static_range(WORDS):
        count += bit_count(tl.load(masks + block * WORDS + word, wanted, 0, volatile=True))
    return (count > 0) & (count <= RARE)


@triton.jit
def move_rare_blocks(
    buckets: Buckets,
    first_bucket: tl.tensor,
    capacity: tl.tensor,
    masks: tl.tensor,
    word: tl.tensor,
    query: tl.tensor,
    block: tl.tensor,
    movable: tl.tensor,
    taken: tl.tensor,
    WORDS: tl.constexpr,
) -> tl.tensor:
    """Move the rare ones of ``block`` [queries of a ``word``, entries] from the ``masks`` to their buckets.

    Returns how many partial results each query has ``taken`` afterwards.
    """
    bit, entry = (1 << tl.arange(0, block.shape[0]))[:, None], tl.arange(0, block.shape[1])
    own = masks + block * WORDS + word
    moved = is_rare(masks, block, movable, buckets.rare, WORDS)
    moved &= (tl.load(own, movable, 0, volatile=True) & bit) != 0  # unless an earlier entry has moved it
    if tl.max(moved.to(tl.int32)) != 0:
        repeats = (block[None, :, :] == block.T[:, :, None]) & (entry[:, None, None] < entry[None, None, :])
        moved &= tl.max(repeats.to(tl.int32), 0) == 0
        partial = taken[:, None] + tl.cumsum(moved.to(tl.int32), 1) - 1
        moved &= partial < buckets.room
        taken += tl.sum(moved.to(tl.int32), 1)
        tl.debug_barrier()  # all have read the masks
        tl.atomic_and(own, ~bit.broadcast_to(block.shape), moved, sem="relaxed", scope="cta")
        place = tl.atomic_add(buckets.sizes + first_bucket + block, 1, moved, sem="relaxed")
        record = query[:, None] * buckets.room + partial
        tl.store(buckets.records + (first_bucket + block) * capacity + place, record, moved)
        tl.debug_barrier()
    return taken

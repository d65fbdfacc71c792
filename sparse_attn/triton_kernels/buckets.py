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

from sparse_attn.triton_kernels.runtime import cdiv

WORD = tl.constexpr(32)  # queries in a word of a mask
TILE = tl.constexpr(2048)  # bits of masks that a program holds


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
def _bit_count(word: tl.tensor) -> tl.tensor:
    word = word.to(tl.uint32, bitcast=True)
    word -= word >> 1 & 0x55555555
    word = (word & 0x33333333) + (word >> 2 & 0x33333333)
    return (((word + (word >> 4) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def _load_rare(
    masks: tl.tensor, block: tl.tensor, uncut: tl.tensor, RARE: tl.constexpr, WORDS: tl.constexpr
) -> tl.tuple:
    """Return the addresses [words, blocks] of masks, the masks, and which blocks are rare."""
    at = masks + block[None, :] * WORDS + tl.arange(0, WORDS)[:, None]
    words = tl.load(at, (block < uncut)[None, :], 0, volatile=True)
    count = tl.sum(_bit_count(words), 0)
    return at, words, (count > 0) & (count <= RARE)


@triton.jit
def move_rare_blocks(
    buckets: Buckets,
    first_bucket: tl.tensor,
    capacity: tl.tensor,
    masks: tl.tensor,
    uncut: tl.tensor,
    first_query: tl.tensor,
    queries: tl.tensor,
    WORDS: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    """Move a run's rare blocks, of the ``uncut`` first, from its ``masks`` to its list's buckets."""
    found = 0
    for first in range(0, uncut, TILE // WORDS):
        _at, _words, rare = _load_rare(masks, first + tl.arange(0, TILE // WORDS), uncut, buckets.rare, WORDS)
        found += tl.sum(rare.to(tl.int32))
    if found > 0:
        BLOCKS: tl.constexpr = TILE // (WORDS * BITS)
        bit = tl.arange(0, BITS)[None, :, None]
        within = tl.arange(0, WORDS)[:, None, None] * WORD + bit
        taken = tl.zeros((WORDS, BITS, 1), tl.int32)
        for first in range(0, uncut, BLOCKS):
            block = first + tl.arange(0, BLOCKS)
            at, words, own_rare = _load_rare(masks, block, uncut, buckets.rare, WORDS)
            listed = tl.where(own_rare[None, :], words, 0)[:, None, :] >> bit & 1
            partial = taken + tl.cumsum(listed, 2) - 1
            moved = (listed != 0) & (partial < buckets.room)
            taken += tl.sum(moved.to(tl.int32), 2, keep_dims=True)
            bucket = (first_bucket + block[None, None, :]).broadcast_to(moved.shape)
            place = tl.atomic_add(buckets.sizes + bucket, 1, moved, sem="relaxed")
            tl.store(
                buckets.records + bucket * capacity + place,
                (first_query + within) * buckets.room + partial,
                moved,
            )
            tl.debug_barrier()  # several threads may hold one mask
            tl.store(at, words ^ tl.sum(moved.to(tl.int32) << bit, 1), own_rare[None, :])
        lists = (first_query + within) * tl.num_programs(1) + tl.program_id(1)
        tl.store(buckets.taken + lists, taken, within < queries)
    tl.debug_barrier()

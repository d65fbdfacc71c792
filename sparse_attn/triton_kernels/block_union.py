"""The plan of block-sparse attention: for each run of queries and each list, the union of their blocks.

A program first sets a bit for each query in a mask for each block, and then lists the blocks that have any.
"""

from collections.abc import Iterator
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sparse_attn.triton_kernels import runtime
from sparse_attn.triton_kernels.buckets import Buckets, ByKey, is_rare, move_rare_blocks
from sparse_attn.triton_kernels.counting import WORD
from sparse_attn.triton_kernels.paging import Windows, window
from sparse_attn.triton_kernels.runtime import Kernel, Unaligned, cdiv, padded, row_chunks
from sparse_attn.triton_kernels.tiles import NO_START, Tile, tile_queries

ENTRIES = 1024  # of lists, that a program reads at a time
MOVED = tl.constexpr(16)  # entries of each list that it tests for rare blocks at a time
BLOCKS = tl.constexpr(512)  # whose masks it reads at a time


class Lists(NamedTuple):
    blocks: Tensor  # [T, lists, n]
    block_size: int
    trailing_padding: bool


class Plan(NamedTuple):
    """For each run and list. ``counts`` has the size of the union, and how many of it no window cuts."""

    union: Tensor  # [runs, lists, all blocks], ascending
    masks: Tensor  # [runs, lists, all blocks, words]
    counts: Tensor  # [runs, lists, 2]


@triton.jit
def _word_queries(
    word: tl.tensor,
    first_query: tl.tensor,
    queries: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    columns: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tuple:
    """Return the queries of a ``word`` of the masks, and how many blocks each sees: 0 past the run's end."""
    within = word * WORD + tl.arange(0, BITS)
    query = first_query + tl.minimum(within, queries - 1)
    start, end = window(starts, ends, query, columns)
    return query, tl.where(within < queries, tl.cdiv(tl.maximum(end - start, 0), BLOCK_SIZE), 0)


@triton.jit
def _entries(
    lists: tl.tensor, first: tl.tensor, listed: tl.tensor, trailing_padding: tl.tensor, COUNT: tl.constexpr
) -> tl.tuple:
    """Return ``COUNT`` entries of each of ``lists`` from ``first`` on, and where to go on."""
    entry = first + tl.arange(0, COUNT)[None, :]
    block = tl.load(lists[:, None] + entry, entry < listed, -1)
    first += COUNT
    if trailing_padding != 0:
        first = tl.where(tl.max(block) < 0, listed, first)
    return block, first


@triton.jit
def _mark(masks: tl.tensor, block: tl.tensor, valid: tl.tensor, WORDS: tl.constexpr) -> None:
    """Set the bits of ``block`` [queries, entries]. Queries that agree on an entry share one atomic."""
    bit = (1 << tl.arange(0, block.shape[0]))[:, None]
    common = tl.max(tl.where(valid, block, -1), 0)
    agreeing = tl.sum(tl.where(valid & (block == common[None, :]), bit, 0), 0)
    tl.atomic_or(masks + common * WORDS, agreeing, common >= 0, sem="relaxed", scope="cta")
    others = valid & (block != common[None, :])
    tl.atomic_or(masks + block * WORDS, bit.broadcast_to(block.shape), others, sem="relaxed", scope="cta")


@Kernel
def block_union_kernel(
    blocks: Unaligned,
    query_stride: tl.int32,
    list_stride: tl.int32,
    listed: tl.int32,
    trailing_padding: tl.int32,
    plan: Plan,
    buckets: Buckets,
    starts: Unaligned,
    ends: Unaligned,
    per_table: tl.int32,
    columns: tl.int32,
    BLOCK_SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    WORDS: tl.constexpr,
    BITS: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    sequence, first_query, queries = tile_queries(tl.program_id(0), per_table, QUERIES)
    own = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    room = tl.cdiv(columns, BLOCK_SIZE)
    masks, union = plan.masks + own * room * WORDS, plan.union + own * room
    starts_of, ends_of = window(
        starts, ends, first_query + tl.minimum(tl.arange(0, WORDS * BITS), queries - 1), columns
    )
    lengths = ends_of - starts_of
    reach = tl.cdiv(tl.maximum(tl.max(lengths), 0), BLOCK_SIZE)
    uncut = tl.min(tl.where(lengths > 0, lengths, NO_START)) // BLOCK_SIZE
    for first in range(0, reach * WORDS, BLOCKS):
        tl.store(masks + first + tl.arange(0, BLOCKS), 0, first + tl.arange(0, BLOCKS) < reach * WORDS)
    tl.debug_barrier()

    lists = blocks + tl.program_id(1).to(tl.int64) * list_stride
    for word in range(tl.cdiv(queries, WORD)):
        query, seen = _word_queries(word, first_query, queries, starts, ends, columns, BLOCK_SIZE, BITS)
        first = 0
        while first < listed:
            block, first = _entries(lists + query * query_stride, first, listed, trailing_padding, ENTRIES)
            _mark(masks + word, block, (block >= 0) & (block < seen[:, None]), WORDS)
    tl.debug_barrier()

    if buckets is not None:
        bucket_start, _end = window(starts, ends, (sequence + 1) * per_table - 1, columns)
        alike = tl.min(((starts_of == bucket_start) | (lengths <= 0)).to(tl.int32))
        movable, rare = tl.minimum(uncut, reach) * alike, tl.zeros((BLOCKS,), tl.int1)
        for first in range(0, movable, BLOCKS):
            number = first + tl.arange(0, BLOCKS)
            rare |= is_rare(masks, number, number < movable, buckets.rare, WORDS)
        first_bucket = (sequence * tl.num_programs(1) + tl.program_id(1)) * room
        capacity = tl.cdiv(per_table, QUERIES) * buckets.rare
        for word in range(tl.cdiv(queries, WORD) * tl.max(rare.to(tl.int32))):
            query, seen = _word_queries(word, first_query, queries, starts, ends, columns, BLOCK_SIZE, BITS)
            taken, first = tl.zeros((BITS,), tl.int32), 0
            while first < listed:
                block, first = _entries(lists + query * query_stride, first, listed, trailing_padding, MOVED)
                valid = (block >= 0) & (block < tl.minimum(seen, movable)[:, None])
                taken = move_rare_blocks(
                    buckets, first_bucket, capacity, masks, word, query, block, valid, taken, WORDS
                )
            tl.store(buckets.taken + query * tl.num_programs(1) + tl.program_id(1), taken, seen > 0)

    count, whole = 0, 0
    for first in range(0, reach, BLOCKS):
        number = first + tl.arange(0, BLOCKS)
        words = masks + number[:, None] * WORDS + tl.arange(0, WORDS)[None, :]
        used = tl.max((tl.load(words, (number < reach)[:, None], 0, volatile=True) != 0).to(tl.int32), 1)
        tl.store(union + count + tl.cumsum(used) - 1, number, used != 0)
        count += tl.sum(used)
        whole += tl.sum(tl.where(number < uncut, used, 0))
    tl.store(plan.counts + 2 * own, count)
    tl.store(plan.counts + 2 * own + 1, whole)


def mask_words(tile: Tile) -> int:
    return padded(cdiv(tile.queries.value, WORD.value))


def plans(
    lists: Lists | None, windows: Windows, tile: Tile, by_key: ByKey | None = None
) -> Iterator[tuple[slice, Windows, Plan | None, Buckets | None]]:
    """Yield chunks of the queries, each with its windows, and if there are lists its plan and buckets."""
    tokens = windows.sequences * windows.per_table
    if lists is None:
        yield slice(0, tokens), windows, None, None
        return
    blocks, queries, words = runtime.with_dense_rows(lists.blocks), tile.queries.value, mask_words(tile)
    room, bits = cdiv(windows.columns, lists.block_size), min(WORD.value, padded(queries))
    run_bytes = 4 * blocks.shape[1] * room * (1 + words + (by_key.rare if by_key else 0))
    runs = max(1, runtime.SCRATCH_BYTES // max(run_bytes, by_key.query_bytes * queries if by_key else 0))
    most = runs // cdiv(windows.per_table, queries) * windows.per_table or runs * queries
    for part, sequences in row_chunks(tokens, windows.sequences, most):
        own = windows.part(part, sequences)
        grid = tile.count(own), blocks.shape[1]
        plan = Plan(*(blocks.new_empty(*grid, size) for size in (room, room * words, 2)))
        buckets = by_key and Buckets.new(blocks[part], own.sequences, grid[0], room, by_key)
        block_union_kernel[grid](
            blocks[part], *blocks.stride()[:2], blocks.shape[2], int(lists.trailing_padding), plan, buckets,
            own.starts, own.ends, own.per_table, own.columns,
            BLOCK_SIZE=lists.block_size, QUERIES=queries, WORDS=words, BITS=bits,
            ENTRIES=min(256, ENTRIES // bits), num_stages=1,
        )  # fmt: skip
        yield part, own, plan, buckets

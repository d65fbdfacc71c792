"""How kernels read lists of blocks, a warp at a time, and the bitmap that ``block_union`` makes of them."""

from typing import NamedTuple

import tilelang.language as T

from sparse_attn.tilelang_kernels.primitives.ptx import once, set_bits

THREADS = 256
WARPS = THREADS // 32
BITMAP_WORDS = 8192  # for 32 queries, 128K columns in blocks of 16
LOADS = 4  # that a lane has in flight


class Lists(NamedTuple):
    """One list of each query."""

    blocks: T.Buffer
    number: T.PrimExpr
    trailing_padding: T.PrimExpr

    @property
    def length(self) -> T.PrimExpr:
        return self.blocks.shape[2]

    def read(self, query: T.PrimExpr, position: T.PrimExpr) -> T.PrimExpr:
        return once(T.if_then_else(position < self.length, self.blocks[query, self.number, position], -1))

    def advance(self, position: T.PrimExpr, last_read: T.PrimExpr) -> T.PrimExpr:
        """Return ``position``, or the end if the blocks that the warp read last show only padding to come."""
        padded = once(T.any_sync(last_read < 0) != 0)
        return T.Select(T.And(self.trailing_padding != 0, padded), self.length, position)


class Segment(NamedTuple):
    """A bit for each of a tile's queries and each of some blocks. Only those in one run have bits set."""

    bitmap: T.Buffer
    words: T.PrimExpr  # that a block has
    stride: T.PrimExpr  # between them
    first_query: T.PrimExpr  # of the tile
    first: T.PrimExpr  # the run is the queries [first, stop)
    stop: T.PrimExpr
    start: T.PrimExpr  # their common start
    block_bits: T.PrimExpr
    first_block: T.PrimExpr
    blocks: T.PrimExpr

    def word(self, word: T.PrimExpr, offset: T.PrimExpr) -> T.BufferLoad:
        """Return a word of the block ``first_block + offset``."""
        return self.bitmap[once(word * self.stride + offset)]

    def bit_of(self, query: T.PrimExpr) -> tuple[T.PrimExpr, T.PrimExpr]:
        """Return which word holds a query's bit, and a mask of it."""
        return once(query - self.first_query >> 5), once(1 << (query - self.first_query & 31))

    def holds(self, block: T.PrimExpr) -> T.PrimExpr:
        return once(T.And(self.first_block <= block, block < self.first_block + self.blocks))


def annotation(lists: T.PrimExpr) -> T.Buffer:
    """The annotation of the op's ``blocks``."""
    tokens, listed, token_stride, list_stride = T.dynamic("tokens, listed, token_stride, list_stride")
    return T.StridedTensor((tokens, lists, listed), (token_stride, list_stride, 1), T.int32)


@T.macro
def mark(segment: Segment, lists: Lists) -> None:
    """Set the bits of the listed blocks. If there are fewer queries than warps, several share a list."""
    lane, warp = T.get_thread_binding() % 32, T.get_thread_binding() // 32
    queries = once(segment.stop - segment.first)
    sharing = once(T.max(T.truncdiv(WARPS, queries), 1))
    loaded = T.alloc_local((LOADS,), T.int32)
    position = T.alloc_var(T.int32)
    for turn in T.serial(T.ceildiv(queries * sharing - warp, WARPS)):
        job = once(turn * WARPS + warp)
        query = once(segment.first + T.truncdiv(job, sharing))
        word, bit = segment.bit_of(query)
        position = T.truncmod(job, sharing) * (32 * LOADS)
        while position < lists.length:
            for j in T.unroll(LOADS):
                loaded[j] = lists.read(query, position + j * 32 + lane)
            for j in T.unroll(LOADS):
                if segment.holds(loaded[j]):
                    set_bits(segment.word(word, loaded[j] - segment.first_block), bit)
            position = lists.advance(position + sharing * (32 * LOADS), loaded[LOADS - 1])

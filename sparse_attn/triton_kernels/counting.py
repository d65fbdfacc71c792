"""Counting the bits of a word, and the entries of a tile that pass a test."""

import triton
import triton.language as tl

WORD = tl.constexpr(32)


@triton.jit
def bit_count(word: tl.tensor) -> tl.tensor:
    word = word.to(tl.uint32, bitcast=True)
    word -= word >> 1 & 0x55555555
    word = (word & 0x33333333) + (word >> 2 & 0x33333333)
    return (((word + (word >> 4) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def count_of(passes: tl.tensor) -> tl.tensor:
    """Sum in floats, since one instruction compares two floats and gives 0 or 1."""
    return tl.sum(tl.where(passes, 1.0, 0.0)).to(tl.int32)


@triton.jit
def places_of(passes: tl.tensor) -> tl.tuple:
    """Return how many entries pass before each, and in all. As bits, they need a scan of their words only."""
    bit = (1 << tl.arange(0, WORD))[None, :]
    word = tl.sum(tl.where(passes.reshape(passes.shape[0] // WORD, WORD), bit, 0), 1)
    counts = bit_count(word)
    places = (tl.cumsum(counts) - counts)[:, None] + bit_count(word[:, None] & (bit - 1))
    return places.reshape(passes.shape[0]), tl.sum(counts)

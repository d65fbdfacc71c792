"""The steps of a tile through its keys, which the forward and the backward pass of block attention share.

A step is ``KEYS`` columns of one block of the tile's union, or without a plan of its windows. Most steps lie
inside every window, and mask only whole rows. The others are *cut*, and have a loop of their own.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from sparse_attn.triton_kernels import fp8
from sparse_attn.triton_kernels.block_union import Plan
from sparse_attn.triton_kernels.counting import WORD
from sparse_attn.triton_kernels.paging import Cache, load_rows, rows_at
from sparse_attn.triton_kernels.tiles import NO_START, next_start


class Sizes(NamedTuple):
    width: tl.constexpr
    channels: tl.constexpr  # of the tile that holds a head
    block: tl.constexpr
    keys: tl.constexpr  # in a step
    words: tl.constexpr  # of a mask
    page: tl.constexpr


class Steps(NamedTuple):
    """One pass of a tile. Its steps from ``first_whole`` to before ``last_whole`` are not cut."""

    union: tl.tensor  # the offset of the tile's own, in a plan
    within: tl.tensor  # each row's query in its run
    mine: tl.tensor  # whether each row takes part
    starts: tl.tensor  # of each row
    ends: tl.tensor
    start: tl.tensor  # of all rows
    end: tl.tensor
    first_whole: tl.tensor
    last_whole: tl.tensor
    count: tl.tensor


@triton.jit
def next_pass(plan: Plan, starts: tl.tensor, real: tl.tensor, last: tl.tensor) -> tl.tensor:
    """Return the start of the pass after ``last``, which is -1 at first. Without a plan, one serves all."""
    return tl.where(last < 0, 0, NO_START) if plan is None else next_start(starts, real, last)


@triton.jit
def find_steps(
    plan: Plan,
    own: tl.tensor,
    start: tl.tensor,
    within: tl.tensor,
    real: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    columns: tl.tensor,
    sizes: Sizes,
) -> Steps:
    """Return the pass from ``start`` of the tile whose number in the ``plan`` is ``own``."""
    mine = real
    if plan is not None:
        mine &= starts == start
    sees = mine & (ends > starts)
    end = tl.max(tl.where(sees, ends, 0))
    if plan is None:
        start = tl.min(tl.where(sees, starts, end))
        count = tl.cdiv(end - start, sizes.keys)
        first_whole = tl.cdiv(tl.max(tl.where(sees, starts, start)) - start, sizes.keys)
        last_whole = tl.maximum((tl.min(tl.where(sees, ends, end)) - start) // sizes.keys, first_whole)
    else:
        per_block = tl.where(end > 0, sizes.block // sizes.keys, 0)
        count = tl.load(plan.counts + 2 * own) * per_block
        first_whole = count * 0
        last_whole = tl.load(plan.counts + 2 * own + 1) * per_block
    union = own * tl.cdiv(columns, sizes.block)
    return Steps(union, within, mine, starts, ends, start, end, first_whole, last_whole, count)


@triton.jit
def step_count(steps: Steps, CUT: tl.constexpr) -> tl.tensor:
    whole = steps.last_whole - steps.first_whole
    return steps.count - whole if CUT else whole


@triton.jit
def nth_step(steps: Steps, number: tl.tensor, CUT: tl.constexpr) -> tl.tensor:
    """Return the cut step of that ``number``, or the whole one."""
    if CUT:
        step = tl.where(number < steps.first_whole, number, number + steps.last_whole - steps.first_whole)
    else:
        step = number + steps.first_whole
    return step


@triton.jit
def take_step(plan: Plan, steps: Steps, step: tl.tensor, sizes: Sizes, CUT: tl.constexpr) -> tl.tuple:
    """Return the columns of a ``step``, which of them to load, and which rows list them."""
    if plan is None:
        first = step * sizes.keys
        listing = steps.ends > steps.starts
    else:
        PER_BLOCK: tl.constexpr = sizes.block // sizes.keys
        block = tl.load(plan.union + steps.union + step // PER_BLOCK)
        first = block * sizes.block + step % PER_BLOCK * sizes.keys
        masks = plan.masks + (steps.union + block) * sizes.words
        word = tl.load(masks) + steps.within * 0
        for later in tl.static_range(1, sizes.words):
            word = tl.where(steps.within >= later * WORD, tl.load(masks + later), word)
        listing = (word >> steps.within % WORD & 1) != 0
    column = steps.start + first + tl.arange(0, sizes.keys)
    wanted = column < steps.end if CUT else tl.full((sizes.keys,), 1, tl.int1)
    return column, wanted, listing & steps.mine


@triton.jit
def inside(steps: Steps, column: tl.tensor) -> tl.tensor:
    """Return [rows, keys]: whether each row's window holds each column."""
    return (column[None, :] >= steps.starts[:, None]) & (column[None, :] < steps.ends[:, None])


@triton.jit
def load_heads(
    cache: Cache,
    scales: Cache,
    slot: tl.tensor,
    exists: tl.tensor,
    group: tl.tensor,
    dtype: tl.constexpr,
    sizes: Sizes,
) -> tl.tensor:
    """Return the keys or values at ``slot``, in ``dtype``. With ``scales`` they are stored in FP8."""
    heads = load_rows(rows_at(cache, slot, group), exists, sizes.width, sizes.channels)
    if scales is not None:
        scale = tl.load(rows_at(scales, slot, group), exists, 0.0)
        heads = (fp8.decode(heads).to(tl.float32) * scale[:, None]).to(dtype)
    return heads

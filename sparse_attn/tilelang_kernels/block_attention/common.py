"""The steps that the block-sparse attention kernels share.

A thread block reads the entries that ``block_union`` planned for its queries, laid end to end and cut into
tiles of keys, and masks each query to the blocks that it listed. So a key is read once for all of them,
and no query's result depends on another's choice.
"""

from typing import NamedTuple

import tilelang.language as T
import torch

from sparse_attn.tilelang_kernels.block_attention.block_union import BITS, END, FIRST, plan
from sparse_attn.tilelang_kernels.block_attention.window_union import WINDOW_BLOCK
from sparse_attn.tilelang_kernels.primitives import online_softmax as softmax
from sparse_attn.tilelang_kernels.primitives import paging
from sparse_attn.tilelang_kernels.primitives.ptx import element, offset_of, once
from sparse_attn.tilelang_kernels.primitives.query_rows import Rows, locate
from sparse_attn.tilelang_kernels.primitives.windows import bounds, split_of

NARROWEST_TILE = 32
HIDDEN = 1  # see ``view_bytes``


class Signature(NamedTuple):
    """The tensor arguments of a block-sparse attention kernel."""

    q: T.Buffer
    keys: T.Buffer
    values: T.Buffer
    starts: T.Buffer
    ends: T.Buffer
    table: T.Buffer
    entries: T.Buffer
    counts: T.Buffer
    out: T.Buffer
    lse: T.Buffer


class Block(NamedTuple):
    """An entry of the plan."""

    entry: T.PrimExpr  # its offset
    column: T.PrimExpr
    end: T.PrimExpr  # 0 past the plan's last


class Mainloop(NamedTuple):
    """A thread block's rows, and its split of their tiles."""

    args: Signature
    rows: Rows
    kv_group: T.PrimExpr
    entries: T.PrimExpr  # how many the plan has
    first_tile: T.PrimExpr
    tiles: T.PrimExpr
    tile_keys: int
    block_size: int

    @property
    def tile_blocks(self) -> int:
        return max(1, self.tile_keys // self.block_size)

    @property
    def hides(self) -> bool:
        """Whether a block may begin before the window of a query that sees some of it."""
        return self.block_size == WINDOW_BLOCK

    def window(self, query: T.PrimExpr) -> tuple[T.PrimExpr, T.PrimExpr]:
        """Return the start and end of the tile's ``query``."""
        starts, token = self.args.starts, self.rows.first_query + query
        start = T.if_then_else(starts.shape[0] > 0, starts[token], 0)
        return once(T.max(start, 0)), once(T.max(self.args.ends[token], 0))

    def block_at(self, tile: T.PrimExpr, row: T.PrimExpr) -> Block:
        """Return the block that has the key in ``row`` of ``tile``, from that key on."""
        entries, position = self.args.entries, once((self.first_tile + tile) * self.tile_keys + row)
        number = once(position // self.block_size)
        entry = offset_of(entries, self.rows.tile, self.rows.group, T.min(number, self.entries - 1), 0)
        column = once(element(entries, entry + FIRST) + position % self.block_size)
        end = once(element(entries, entry + END))
        return Block(entry, column, once(T.Select(number < self.entries, end, 0)))

    def find_key(self, tile: T.PrimExpr, row: T.PrimExpr) -> paging.Place:
        """Return where the key in ``row`` of ``tile`` is stored. One that no query may see does not exist."""
        _, column, end = self.block_at(tile, row)
        sizes = self.args.keys.shape[:2]
        return paging.find(self.args.table, self.rows.sequence, column, once(column < end), *sizes)

    def visible(self, block: Block, query: T.PrimExpr, end: T.PrimExpr) -> T.PrimExpr:
        """Return how many leading keys of ``block`` the tile's ``query`` sees, ``hidden`` ones included."""
        listed = element(self.args.entries, block.entry + BITS + query // 32) >> query % 32 & 1
        count = T.clamp(T.min(end, block.end) - block.column, 0, min(self.block_size, self.tile_keys))
        return T.Select(listed != 0, count, 0)

    def hidden(self, block: Block, start: T.PrimExpr) -> T.PrimExpr:
        """Return how many of them lie before ``start``, if the loop ``hides``."""
        return T.clamp(start - block.column, 0, self.tile_keys)


def view_bytes(tile_keys: int, block_size: int) -> int:
    """Return the size of a query's view of a tile: each block's ``visible``, then any ``hidden``."""
    return max(1, tile_keys // block_size) + (block_size == WINDOW_BLOCK)


def tile_width(width: int) -> int:
    """Return the channels of a shared tile, whose swizzle needs a power of two. Loads zero the spare ones."""
    return max(NARROWEST_TILE, 1 << (width - 1).bit_length())


def signature(width: int, dtype: torch.dtype, partial: bool, fp8: bool = False) -> Signature:
    """With ``partial``, each split's output stays float32 for the merge."""
    tokens, heads, splits, token_stride, head_stride = T.dynamic(
        "tokens, heads, splits, token_stride, head_stride"
    )
    entries, counts = plan()
    sizes, cached = T.dynamic("pages, page_size, groups"), T.float8_e4m3fn if fp8 else T.dtype(dtype)
    return Signature(
        q=T.StridedTensor((tokens, heads, width), (token_stride, head_stride, 1), T.dtype(dtype)),
        keys=paging.cache_with_heads("key", width, cached, sizes),
        values=paging.cache_with_heads("value", width, cached, sizes),
        starts=bounds()[0],
        ends=T.Tensor((tokens,), T.int32),
        table=paging.page_table(),
        entries=entries,
        counts=counts,
        out=T.Tensor((splits, tokens, heads, width), T.float32 if partial else T.dtype(dtype)),
        lse=T.Tensor((splits, tokens, heads), T.float32),
    )


def begin_mainloop(
    args: Signature,
    block: T.PrimExpr,
    own_list: T.PrimExpr,
    split: T.PrimExpr,
    per_sequence: T.PrimExpr,
    block_rows: int,
    tile_keys: int,
    block_size: int,
) -> Mainloop:
    lists = args.counts.shape[1]
    rows = locate(block, own_list, once(T.truncdiv(args.q.shape[1], lists)), per_sequence, block_rows)
    entries = once(args.counts[rows.tile, own_list])
    first_tile, tiles = split_of(T.ceildiv(entries * block_size, tile_keys), split, args.lse.shape[0])
    kv_group = once(T.truncdiv(own_list * args.keys.shape[2], lists))
    return Mainloop(args, rows, kv_group, entries, first_tile, tiles, tile_keys, block_size)


def own_row(r: T.PrimExpr) -> T.PrimExpr:
    """The first or second of the rows whose accumulators a thread holds."""
    thread = T.get_thread_binding()
    return thread // 32 * 16 + thread % 32 // 4 + 8 * r


@T.macro
def hold_queries(loop: Mainloop, q_held: T.Buffer, queries: T.Buffer) -> None:
    """Load this thread's part of its two rows as GEMM operands, and note the rows' ``queries``."""
    q = loop.args.q
    for r in T.unroll(2):
        queries[r], head, _ = loop.rows.at(own_row(r))
        pair = once(
            offset_of(q, loop.rows.first_query + queries[r], head, 0) // 2 + T.get_thread_binding() % 4
        )
        for j in T.unroll(q.shape[2] // 8):
            for i in T.vectorized(2):
                q_held[4 * j + 2 * r + i] = element(q, (pair + j * 4) * 2 + i)


@T.macro
def mask(logits: T.Buffer, visible: T.Buffer) -> None:
    """``visible`` [2, blocks] says how many leading keys of each block in the tile each row sees."""
    blocks = visible.shape[1]
    size = 2 * logits.shape[0] // blocks
    some, every = T.alloc_var(T.int32, init=0), T.alloc_var(T.int32, init=size)
    for r, block in T.grid(2, blocks):
        some = some | visible[r, block]
        every = every & visible[r, block]
    if once(T.any_sync(some & size - 1 != 0) != 0):
        for i in T.unroll(logits.shape[0]):
            key = i // 4 * 8 + i % 2
            seen = key % size < visible[i // 2 % 2, key // size] - T.get_thread_binding() % 4 * 2
            logits[i] = T.Select(seen, logits[i], -T.infinity(T.float32))
    elif once(T.any_sync(every == 0) != 0):  # the usual case, of whole blocks, takes fewer comparisons
        for i in T.unroll(logits.shape[0]):
            listed = visible[i // 2 % 2, i // 4 * 8 // size] != 0
            logits[i] = T.Select(listed, logits[i], -T.infinity(T.float32))


@T.macro
def hide(logits: T.Buffer, hidden: T.Buffer) -> None:
    """``hidden`` [2] says how many leading keys of the tile each row must not see."""
    if once(T.any_sync(T.max(hidden[0], hidden[1]) > 0) != 0):
        for i in T.unroll(logits.shape[0]):
            seen = i // 4 * 8 + i % 2 >= hidden[i // 2 % 2] - T.get_thread_binding() % 4 * 2
            logits[i] = T.Select(seen, logits[i], -T.infinity(T.float32))


@T.macro
def narrow(weights: T.Buffer, logits: T.Buffer) -> None:
    for step in T.unroll(logits.shape[0] // 8):
        for i in T.vectorized(8):
            weights[step * 8 + i] = logits[step * 8 + i]


@T.macro
def store(loop: Mainloop, state: softmax.Softmax, result: T.Buffer, split: T.PrimExpr) -> None:
    out, lse, lane = loop.args.out, loop.args.lse, T.get_thread_binding() % 32
    softmax.finish(state)
    softmax.rescale_rows(state, result)
    for r in T.unroll(2):
        query, head, real = loop.rows.at(own_row(r))
        token = once(loop.rows.first_query + query)
        if real:
            for j in T.unroll(out.shape[3] // 8):
                for i in T.vectorized(2):
                    out[split, token, head, j * 8 + lane % 4 * 2 + i] = result[4 * j + 2 * r + i]
            if lane % 4 == 0:
                lse[split, token, head] = state.row_max[r]

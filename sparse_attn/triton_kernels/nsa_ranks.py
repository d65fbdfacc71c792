"""NSA's block ranks, from the compressed branch's attention: see ``reference.nsa.rank_by_compressed``.

A program takes a tile of queries and one of compressed rows. It sums the softmax over a group's heads in
registers, and a product with the rows' overlaps turns that into blocks. Only the ranks are written, up to
each query's own block. Compiles once per shape of the layer, for decoding and for prompts.
"""

import triton.language as tl
from torch import Tensor

from sparse_attn.triton_kernels.runtime import MIN_DOT, Kernel, Unaligned, cdiv, gpu_of, padded
from sparse_attn.triton_kernels.softmax import INF, LOG2_E
from sparse_attn.triton_kernels.tiles import NO_START

PROMPT_QUERIES = 64  # in a tile


@Kernel
def rank_by_compressed_kernel(
    q: tl.tensor,
    keys: tl.tensor,
    lse: Unaligned,
    starts: Unaligned,
    ends: Unaligned,
    table: Unaligned,
    ranks: tl.tensor,
    scale: tl.float32,
    per_sequence: tl.int32,
    table_width: tl.int32,
    blocks: tl.int32,
    page_stride: tl.int64,
    row_stride: tl.int64,
    group_stride: tl.int64,
    GROUPS: tl.constexpr,
    HEADS: tl.constexpr,  # in a group
    WIDTH: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    STRIDE: tl.constexpr,
    SPAN: tl.constexpr,  # strides in a row
    RATIO: tl.constexpr,  # strides in a block
    QUERIES: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:
    TILE_BLOCKS: tl.constexpr = (ROWS - SPAN + 1) // RATIO  # those whose rows all fit a tile
    block_tiles, query_tiles = tl.cdiv(blocks, TILE_BLOCKS), tl.cdiv(per_sequence, QUERIES)
    first_block = tl.program_id(0) % block_tiles * TILE_BLOCKS
    tile, group = tl.program_id(0) // block_tiles, tl.program_id(1)
    sequence = (tile // query_tiles).to(tl.int64)
    number = tile % query_tiles * QUERIES + tl.arange(0, QUERIES)
    query = sequence * per_sequence + tl.minimum(number, per_sequence - 1)
    start = tl.load(starts + query)
    length = tl.where(number < per_sequence, tl.load(ends + query) - start, 0)
    own_block = (length - 1) // (RATIO * STRIDE)
    seen_rows = length // STRIDE - (SPAN - 1)

    channel, place = tl.arange(0, CHANNELS), tl.arange(0, PLACES)
    in_head = (channel < WIDTH)[None, :]
    first_head = (query * GROUPS + group) * HEADS
    row = first_block * RATIO - (SPAN - 1) + tl.arange(0, ROWS)
    block = first_block + place

    # Rows count from the start of a query's document, so each document in the tile takes a turn.
    waiting = tl.where(length > first_block * RATIO * STRIDE, start, NO_START)
    document = tl.min(waiting)
    while document != NO_START:
        member = waiting == document
        column = (document + SPAN * STRIDE - 1) // STRIDE + row
        exists = (row >= 0) & (row < tl.max(tl.where(member, seen_rows, 0)))
        page = tl.load(table + sequence * table_width + column // PAGE_ROWS, exists, 0).to(tl.int64)
        offset = page * page_stride + column % PAGE_ROWS * row_stride + group * group_stride
        key_tile = tl.load(keys + offset[:, None] + channel[None, :], exists[:, None] & in_head, 0.0)

        shares = tl.zeros((QUERIES, ROWS), tl.float32)
        for head in range(HEADS):
            heads = tl.load(q + (first_head + head)[:, None] * WIDTH + channel[None, :], in_head, 0.0)
            own_lse = tl.load(lse + first_head + head) * LOG2_E
            shares += tl.exp2(tl.dot(heads, key_tile.T) * (scale * LOG2_E) - own_lse[:, None])
        shares = tl.where((row >= 0)[None, :] & (row[None, :] < seen_rows[:, None]), shares, 0.0)

        if RATIO > 1:
            begin = tl.maximum(row[:, None], block[None, :] * RATIO)
            end = tl.minimum(row[:, None] + SPAN, (block[None, :] + 1) * RATIO)
            shares = tl.dot(shares, tl.maximum(end - begin, 0).to(tl.float32))
        forced = (block == 0)[None, :] | (block[None, :] >= own_block[:, None] - 1)
        wanted = member[:, None] & (place < TILE_BLOCKS)[None, :] & (block[None, :] <= own_block[:, None])
        targets = ranks + ((query * GROUPS + group) * blocks)[:, None] + block[None, :]
        tl.store(targets, tl.where(forced, INF, shares), wanted)

        waiting = tl.where(member, NO_START, waiting)
        document = tl.min(waiting)


def rank_by_compressed(
    q: Tensor,
    keys: Tensor,
    lse: Tensor,
    starts: Tensor,
    ends: Tensor,
    page_table: Tensor,
    scale: float,
    size: int,
    stride: int,
    block_size: int,
    ranks: Tensor,
) -> None:
    _, groups, blocks = ranks.shape
    sequences, table_width = page_table.shape
    per_sequence, channels = len(q) // sequences, padded(q.shape[2])
    span, ratio = size // stride, block_size // stride
    queries, gpu = MIN_DOT if per_sequence <= MIN_DOT else PROMPT_QUERIES, gpu_of(q)
    rows, stages = (128, 3) if gpu.is_hopper and channels <= 128 else (64, 2)
    tiles = sequences * cdiv(per_sequence, queries) * cdiv(blocks, (rows - span + 1) // ratio)
    rank_by_compressed_kernel[tiles, groups](
        q.contiguous(),
        keys,
        *(tensor.contiguous() for tensor in (lse, starts, ends, page_table)),
        ranks,
        scale,
        per_sequence,
        table_width,
        blocks,
        *keys.stride()[:3],
        GROUPS=groups,
        HEADS=q.shape[1] // groups,
        WIDTH=q.shape[2],
        PAGE_ROWS=keys.shape[1],
        STRIDE=stride,
        SPAN=span,
        RATIO=ratio,
        QUERIES=queries,
        ROWS=rows,
        CHANNELS=channels,
        PLACES=max(MIN_DOT, rows // ratio),
        num_warps=4,
        num_stages=gpu.stages(stages),
    )

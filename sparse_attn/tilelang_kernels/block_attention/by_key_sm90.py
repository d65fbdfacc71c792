"""Attention by key on Hopper: a thread block holds one span of keys, and gathers the queries in its bucket.

A thread block is one warpgroup, and several on an SM hide each other's waits. Each warp fetches its own 16
(query, head) rows of a tile, so the loop has no barrier. A row's result is one slot's partial result, written
with its channels in the order of the registers, which ``merge_slots`` undoes.
Compiles once per head width, dtype and block size, with or without a soft cap.
"""

from typing import NamedTuple

import tilelang.language as T
import torch
from tilelang.layout import make_swizzled_layout

from sparse_attn.tilelang_kernels.block_attention import buckets, common
from sparse_attn.tilelang_kernels.block_attention.merge_slots import (
    LSE_COPIES,
    PIECE,
    channel_of,
    partial_results,
)
from sparse_attn.tilelang_kernels.primitives import mma, paging, wgmma
from sparse_attn.tilelang_kernels.primitives import online_softmax as softmax
from sparse_attn.tilelang_kernels.primitives.pdl_cluster import pdl_wait
from sparse_attn.tilelang_kernels.primitives.ptx import PRELUDE, copy_async, element, offset_of, once, when
from sparse_attn.tilelang_kernels.runtime.jit import hopper_jit

THREADS = 128
ROWS = 64
FEWEST_TILES = 4  # that are worth another thread block, which reads the span again
ROW_LANES = 8  # that copy a row together


class Share(NamedTuple):
    """A thread block's records, and what its lanes make of them. Lane ``l`` has its warp's row ``l % 16``."""

    records: T.Buffer
    first: T.PrimExpr  # as an offset in ``records``
    count: T.PrimExpr
    tile_queries: T.PrimExpr
    query: T.PrimExpr  # in a tile
    head: T.PrimExpr  # among those of the list

    def record(self, tile: T.PrimExpr) -> T.PrimExpr:
        """Return the record of this lane's row. That of a spare row is 0, which lists no block."""
        number = once(tile * self.tile_queries + self.query)
        real = once(T.And(self.query < self.tile_queries, number < self.count))
        return once(T.if_then_else(real, element(self.records, self.first + number), 0))


@T.macro
def _fetch_queries(rows: T.Buffer, q: T.Buffer, record: T.PrimExpr, head: T.PrimExpr) -> None:
    """Start copying this warp's rows."""
    lane, warp = T.get_thread_binding() % 32, T.get_thread_binding() // 32
    own = once(T.cast(offset_of(q, buckets.query_of(record), head, 0) // PIECE, T.uint32))
    column = lane % ROW_LANES * PIECE
    for turn in T.unroll(16 * ROW_LANES // 32):
        row = turn * (32 // ROW_LANES) + lane // ROW_LANES
        source = once(T.cast(T.shfl_sync(own, row), T.int64) * PIECE + column)
        for at in T.unroll(0, rows.shape[1], ROW_LANES * PIECE):
            copy_async(
                rows[warp * 16 + row, at + column], element(q, source + at), PIECE, at + column < q.shape[2]
            )
    T.ptx_commit_group()


@T.macro
def _listed_blocks(share: Share, listed: T.Ref) -> None:
    """Find the blocks that any record lists. The others may hold NaN."""
    lane = T.get_thread_binding() % 32
    listed = 0
    for turn in T.serial(T.ceildiv(share.count - lane, 32)):
        listed = listed | element(share.records, share.first + turn * 32 + lane)
    listed = T.warp_reduce_bitor(listed)


@hopper_jit
def attention_by_key_hopper_kernel(
    width: int, dtype: torch.dtype, block_size: int, capped: bool = False
) -> T.PrimFunc:
    args = common.signature(width, dtype, partial=False)
    channels, span = common.tile_width(width), buckets.span_of(block_size)
    Buckets, (Parts, PartLses) = buckets.annotations(), partial_results(channels, dtype)
    sequences, lists, spans = Buckets.sizes.shape
    own_lists, _, _, list_heads, _ = Parts.shape

    @T.prim_func
    def attention_by_key_hopper(
        q: args.q,
        keys: args.keys,
        values: args.values,
        starts: args.starts,
        table: args.table,
        records: Buckets.records,
        sizes: Buckets.sizes,
        parts: Parts,
        part_lses: PartLses,
        scale: T.float32,
        cap: T.float32,
        first_list: T.int32,
        splits: T.int32,
    ) -> None:
        with T.Kernel(spans * splits, own_lists, sequences, threads=THREADS, prelude=PRELUDE) as (
            block,
            part_list,
            sequence,
        ):
            T.annotate_min_blocks_per_sm(4 if span == buckets.SHORTEST_SPAN else 2)
            key_tile = T.alloc_shared((1, span, channels), T.dtype(dtype))
            value_tile = T.alloc_shared((1, span, channels), T.dtype(dtype))
            q_rows = T.alloc_shared((ROWS, channels), T.dtype(dtype))
            T.annotate_layout({tile: make_swizzled_layout(tile) for tile in (key_tile, value_tile, q_rows)})
            thread = T.get_thread_binding()
            lane, warp = thread % 32, thread // 32
            own_list, own_span = once(first_list + part_list), once(T.truncdiv(block, splits))
            tile_queries = once(T.truncdiv(ROWS, list_heads))

            pdl_wait()
            size = once(sizes[sequence, own_list, own_span])
            fair = once(T.truncdiv(size + splits * tile_queries - 1, splits * tile_queries))
            each = once(T.max(fair, FEWEST_TILES) * tile_queries)
            skipped = once((block - own_span * splits) * each)
            with when(skipped < size):
                row = warp * 16 + lane % 16
                query = once(T.truncdiv(row, list_heads))
                first, count = offset_of(records, sequence, own_list, own_span, skipped), once(size - skipped)
                share = Share(
                    records,
                    first,
                    once(T.min(count, each)),
                    tile_queries,
                    query,
                    once(row - query * list_heads),
                )
                head = once(own_list * list_heads + share.head)
                record = T.alloc_var(T.int32, init=share.record(0))
                next_record = T.alloc_var(T.int32, init=share.record(1))
                listed = T.alloc_var(T.int32, init=1)
                if block_size < span:
                    _listed_blocks(share, listed)

                last_query = (sequence + 1) * T.truncdiv(q.shape[0], sequences) - 1
                start = once(T.if_then_else(starts.shape[0] > 0, T.max(starts[last_query], 0), 0))
                key, kv_group = thread % span, once(T.truncdiv(own_list * keys.shape[2], lists))
                wanted = once(listed >> key // block_size & 1 != 0)
                place = paging.find(table, sequence, start + own_span * span + key, wanted, *keys.shape[:2])
                key_row, value_row = (once(paging.row_address(c, place, kv_group)) for c in (keys, values))
                if thread < span:
                    paging.copy_rows(key_tile, 0, key // 32 * 32, keys, key_row)
                if thread >= THREADS - span:
                    paging.copy_rows(value_tile, 0, key // 32 * 32, values, value_row)
                _fetch_queries(q_rows, q, record, head)
                T.ptx_wait_group(0)
                T.fence_proxy_async()
                T.sync_threads()

                q_held = T.alloc_local((width // 2,), T.dtype(dtype))
                weights = T.alloc_local((span // 2,), T.dtype(dtype))
                scaled, piece = T.alloc_local((PIECE,), T.float32), T.alloc_local((PIECE,), T.dtype(dtype))
                logits = T.alloc_local((span // 2,), T.float32)
                result = T.alloc_local((channels // 2,), T.float32)
                own_records, own_heads = T.alloc_local((2,), T.int32), T.alloc_local((2,), T.int32)
                key_descriptor = wgmma.described(key_tile, 128)
                value_descriptor = wgmma.described(value_tile, 128, span * 128)
                state = softmax.allocate()
                for r in T.unroll(2):
                    own_heads[r] = T.shfl_sync(share.head, lane // 4 + 8 * r)

                for tile in T.serial(T.truncdiv(share.count + tile_queries - 1, tile_queries)):
                    T.ptx_wait_group(0)
                    T.sync_warp()
                    for step in T.unroll(width // 16):
                        mma.load_matrices(q_held[step * 8], q_rows[row, step * 16 + lane // 16 * 8])
                    T.clear(logits)  # which frees each accumulator's registers for the other GEMM
                    wgmma.begin(logits)
                    for step in T.unroll(width // 16):
                        at = wgmma.step_bytes(step, span)
                        wgmma.step_from_registers(logits, span, q_held, step * 8, key_descriptor, at)
                    T.warpgroup_commit_batch()
                    for r in T.unroll(2):
                        own_records[r] = T.shfl_sync(record, lane // 4 + 8 * r)
                    record = next_record
                    with when((tile + 1) * tile_queries < share.count):
                        _fetch_queries(q_rows, q, record, head)
                        next_record = share.record(tile + 2)
                    wgmma.wait(logits)

                    softmax.apply_cap(logits, scale, cap, capped)
                    if block_size < span:
                        for i in T.unroll(span // 2):
                            seen = own_records[i // 2 % 2] & 1 << i // 4 * 8 // block_size != 0
                            logits[i] = T.Select(seen, logits[i], -T.infinity(T.float32))
                    softmax.begin(state)
                    softmax.step(state, logits, softmax.remaining_scale(scale, cap, capped))
                    common.narrow(weights, logits)
                    T.clear(result)
                    wgmma.begin(result)
                    for step in T.unroll(span // 16):
                        at = step * 16 * 128
                        wgmma.step_from_registers(
                            result, channels, weights, step * 8, value_descriptor, at, transpose=False
                        )
                    T.warpgroup_commit_batch()
                    softmax.finish(state)
                    wgmma.wait(result)

                    for r in T.unroll(2):
                        token, slot = buckets.query_of(own_records[r]), buckets.slot_of(own_records[r])
                        target = offset_of(part_lses, part_list, token, slot, own_heads[r], 0)
                        pieces = once(target * (channels // PIECE // LSE_COPIES) + lane % 4)
                        with when(own_records[r] != 0):
                            for number in T.unroll(0, (width + 31) // 32 * 4, 4):
                                for i in T.unroll(PIECE):
                                    channel = channel_of(number, i)
                                    scaled[i] = result[channel // 2 + 2 * r + i % 2] * state.rescale[r]
                                common.narrow(piece, scaled)
                                for i in T.vectorized(PIECE):
                                    parts[0, 0, 0, 0, (pieces + number) * PIECE + i] = piece[i]
                            if lane % 4 < LSE_COPIES:
                                part_lses[0, 0, 0, 0, target + lane % 4] = state.row_max[r]

    return attention_by_key_hopper

"""The backward passes of the selected branch and of the two whose keys are a window.

They differ only in how a thread block finds its runs. Each compiles once per dtype.
"""

import tilelang.language as T
import torch

from sparse_attn.reference.nsa import BUCKET_COLUMNS
from sparse_attn.tilelang_kernels.nsa import by_key
from sparse_attn.tilelang_kernels.nsa.by_key import Run, Tensors, uniform
from sparse_attn.tilelang_kernels.primitives.ptx import once, when
from sparse_attn.tilelang_kernels.runtime.jit import hopper_jit

BLOCK_SIZE = 64
WINDOW_KEYS = 128  # in a tile
NO_START = 2**31 - 1


@hopper_jit
def selected_backward_kernel(dtype: torch.dtype) -> T.PrimFunc:
    args, entries, bounds = by_key.annotations(dtype), T.dynamic("entries"), T.dynamic("bounds")

    @T.prim_func
    def selected_backward(
        q: args.q,
        d_out: args.d_out,
        lse: args.lse,
        delta: args.delta,
        d_q: args.d_q,
        keys: args.keys,
        values: args.values,
        d_keys: args.d_keys,
        d_values: args.d_values,
        starts: args.starts,
        ends: args.ends,
        table: args.table,
        buckets: T.Tensor((entries,), T.int64),
        owners: T.Tensor((entries,), T.int32),
        cuts: T.Tensor((bounds,), T.int32),
        scale: T.float32,
        heads: T.int32,
        per_sequence: T.int32,
    ) -> None:
        with T.Kernel(bounds - 1, threads=2 * BLOCK_SIZE, prelude=by_key.PRELUDE) as block:
            T.annotate_min_blocks_per_sm(2)
            tensors = Tensors(q, d_out, lse, delta, d_q, keys, values, d_keys, d_values, starts, ends, table)
            tiles, lane, groups = (
                by_key.allocate(BLOCK_SIZE, dtype),
                T.get_thread_binding() % 32,
                keys.shape[2],
            )
            done, stop = T.alloc_var(T.int32, init=cuts[block]), once(cuts[block + 1])
            while done < stop:
                bucket, owner = once(buckets[done]), once(owners[done])
                count, end = T.alloc_var(T.int32, init=0), T.alloc_var(T.int32, init=0)
                for turn in T.serial(T.ceildiv(stop - done, 32)):
                    entry = once(T.min(done + turn * 32 + lane, stop - 1))
                    same = once(T.And(done + turn * 32 + lane < stop, buckets[entry] == bucket))
                    count = count + T.cast(same, T.int32)
                    end = T.max(end, T.Select(same, once(ends[T.truncdiv(owners[entry], groups)]), 0))
                count = uniform(T.warp_reduce_sum(count))
                with when(bucket >= 0):
                    query = once(T.truncdiv(owner, groups))
                    run = Run(
                        count=count,
                        owner=lambda number: owners[done + number],  # noqa: B023
                        heads=heads,
                        sequence=once(T.truncdiv(query, per_sequence)),
                        group=once(owner - query * groups),
                        first_column=once(T.cast(bucket & (BUCKET_COLUMNS - 1), T.int32)),
                        end=once(T.warp_reduce_max(end)),
                    )
                    by_key.add_gradients(tensors, tiles, run, scale)
                done = done + count

    return selected_backward


@hopper_jit
def window_backward_kernel(dtype: torch.dtype) -> T.PrimFunc:
    args = by_key.annotations(dtype)

    @T.prim_func
    def window_backward(
        q: args.q,
        d_out: args.d_out,
        lse: args.lse,
        delta: args.delta,
        d_q: args.d_q,
        keys: args.keys,
        values: args.values,
        d_keys: args.d_keys,
        d_values: args.d_values,
        starts: args.starts,
        ends: args.ends,
        table: args.table,
        scale: T.float32,
        heads: T.int32,
        per_sequence: T.int32,
        chunk_size: T.int32,
        chunks: T.int32,
        parts: T.int32,
    ) -> None:
        groups = keys.shape[2]
        with T.Kernel(
            parts * chunks * table.shape[0], groups, threads=2 * WINDOW_KEYS, prelude=by_key.PRELUDE
        ) as at:
            T.annotate_min_blocks_per_sm(1)
            tensors = Tensors(q, d_out, lse, delta, d_q, keys, values, d_keys, d_values, starts, ends, table)
            tiles, lane = by_key.allocate(WINDOW_KEYS, dtype), T.get_thread_binding() % 32
            chunk = once(T.truncdiv(at[0], parts))
            sequence = once(T.truncdiv(chunk, chunks))
            skipped = once((chunks - 1 - T.truncmod(chunk, chunks)) * chunk_size)  # the longest first
            first, size = (
                once(sequence * per_sequence + skipped),
                once(T.min(chunk_size, per_sequence - skipped)),
            )
            lowest, highest = T.alloc_var(T.int32, init=NO_START), T.alloc_var(T.int32, init=0)
            for turn in T.serial(T.ceildiv(size, 32)):
                query = first + T.min(turn * 32 + lane, size - 1)
                start, end = once(starts[query]), once(ends[query])
                lowest = T.min(lowest, T.Select(start < end, start, NO_START))
                highest = T.max(highest, end)
            highest = uniform(T.warp_reduce_max(highest))
            column = T.alloc_var(
                T.int32,
                init=T.min(uniform(T.warp_reduce_min(lowest)), highest)
                + T.truncmod(at[0], parts) * WINDOW_KEYS,
            )
            while column < highest:
                begin, stop = T.alloc_var(T.int32, init=NO_START), T.alloc_var(T.int32, init=0)
                for turn in T.serial(T.ceildiv(size, 32)):
                    query = first + T.min(turn * 32 + lane, size - 1)
                    sees = once(T.max(starts[query], column) < T.min(ends[query], column + WINDOW_KEYS))
                    begin = T.min(begin, T.Select(sees, query, NO_START))
                    stop = T.max(stop, T.Select(sees, query + 1, 0))
                begin = uniform(T.warp_reduce_min(begin))
                stop = uniform(T.warp_reduce_max(stop))
                with when(begin < stop):
                    run = Run(
                        count=once(stop - begin),
                        owner=lambda number: (begin + number) * groups + at[1],  # noqa: B023
                        heads=heads,
                        sequence=sequence,
                        group=at[1],
                        first_column=column,
                        end=highest,
                    )
                    by_key.add_gradients(tensors, tiles, run, scale)
                column = column + parts * WINDOW_KEYS

    return window_backward

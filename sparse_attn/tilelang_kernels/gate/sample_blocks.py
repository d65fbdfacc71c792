"""From block scores to the lists of a stratified sample in one launch: see ``ops.sample_blocks``.

A thread block takes one (query, group), and ranks it piece by piece. A scan for each stratum places the
piece's blocks in that list. Compiles once per dtype, thread count and size of a thread's part of a piece.
"""

import tilelang.language as T
import torch

from sparse_attn.layout import STRATA
from sparse_attn.tilelang_kernels.gate import ranks
from sparse_attn.tilelang_kernels.gate.ranks import VECTOR, Row
from sparse_attn.tilelang_kernels.primitives.pdl_cluster import pdl_wait
from sparse_attn.tilelang_kernels.primitives.ptx import PRELUDE, once, when
from sparse_attn.tilelang_kernels.primitives.warp import block_scan, count_bits, lowest_bit
from sparse_attn.tilelang_kernels.primitives.windows import bounds
from sparse_attn.tilelang_kernels.runtime.jit import portable_jit


@T.macro
def _every(step: T.PrimExpr, bits: T.Ref) -> None:
    """Set every ``step``-th of 32 bits, from the lowest on."""
    bits = T.uint32(1)
    for doubling in T.unroll(5):
        bits |= _shifted(bits, step << doubling)


def _shifted(bits: T.PrimExpr, by: T.PrimExpr) -> T.PrimExpr:
    return T.Select(by < 32, bits << T.cast(by & 31, T.uint32), T.uint32(0))


@T.macro
def _draw(
    row: Row,
    first: T.PrimExpr,
    vectors: int,
    length: T.PrimExpr,
    weights: list[T.PrimExpr],
    combs: T.Buffer,
    share: T.PrimExpr,
    drawn: T.Buffer,
) -> None:
    """Leave in ``drawn``, for each stratum, a bit for each block that it lists, from vector ``first`` on."""
    own, light = T.alloc_local((VECTOR,), T.float32), T.alloc_local((len(weights),), T.uint32)
    T.clear(light)
    for j in T.unroll(vectors):
        with when((first + j) * VECTOR < length):
            ranks.rank(row, first + j, own)
            for i in T.unroll(VECTOR):
                for n in tuple(range(len(weights))):
                    light[n] |= T.cast(own[i] * weights[n] <= share, T.uint32) << j * VECTOR + i
    count = T.clamp(length - first * VECTOR, 0, vectors * VECTOR)
    drawn[0] = ~_shifted(T.uint32(2**32 - 1), once(count))
    for n in tuple(range(len(weights))):  # each stratum passes its light blocks on to the next
        drawn[n + 1] = T.Select(weights[n] > 1, drawn[n] & light[n], T.uint32(0))
        drawn[n] ^= drawn[n + 1]
    for n in tuple(range(len(weights))):
        ahead = weights[n] - 1 - T.truncmod(first * VECTOR + row.own + weights[n] - 1, weights[n])
        drawn[n + 1] &= _shifted(combs[n], once(ahead))


@portable_jit
def sample_blocks_kernel(dtype: torch.dtype, threads: int, vectors: int) -> T.PrimFunc:
    Scores, (Starts, Ends) = ranks.annotation(dtype), bounds()
    rows, (queries, room) = Scores.shape[0], T.dynamic("queries, room")

    @T.prim_func
    def sample_blocks(
        scores: Scores,
        starts: Starts,
        ends: Ends,
        lists: T.Tensor((STRATA, rows, room), T.int32),
        log_weights: T.Tensor((STRATA, queries), T.float32),
        groups: T.int32,
        block_bits: T.int32,
        blocks: T.int32,
        share: T.float32,
    ) -> None:
        with T.Kernel(rows, threads=threads, prelude=PRELUDE) as index:
            T.annotate_min_blocks_per_sm(1024 // threads)
            warp_sums = [T.alloc_shared((threads // 32,), T.int32) for _ in range(STRATA)]
            drawn, written = T.alloc_local((STRATA,), T.uint32), T.alloc_local((STRATA,), T.int32)
            count = T.alloc_local((1,), T.int32)
            before, total = T.alloc_var(T.int32), T.alloc_var(T.int32)
            thread, query = T.get_thread_binding(), once(T.truncdiv(index, groups))
            pdl_wait()
            window = ranks.window_of(starts, ends, query)
            row = ranks.locate(scores, index, window, block_bits, blocks, threads)
            ranks.prepare(row, threads)

            stride = T.alloc_var(T.int32, init=1)  # counted up, as a root would not be exact
            while T.cast(stride * stride, T.float32) < 2 * share * T.cast(row.own, T.float32):
                stride += 1
            if thread < STRATA and index == query * groups:
                log_weights[thread, query] = thread * T.log(T.cast(stride, T.float32))

            length = once(T.min(row.own + 1, blocks))
            weights, combs = [once(stride), once(stride * stride)], T.alloc_local((STRATA - 1,), T.uint32)
            for n in tuple(range(STRATA - 1)):
                _every(weights[n], combs[n])
            T.clear(written)
            for piece in T.serial(T.ceildiv(length, threads * vectors * VECTOR)):
                vector = once((piece * threads + thread) * vectors)
                _draw(row, vector, vectors, length, weights, combs, share, drawn)
                for stratum in tuple(range(STRATA)):
                    count[0] = count_bits(drawn[stratum])
                    block_scan(count, warp_sums[stratum], before, total)
                    place = once(written[stratum] + before)
                    for i in T.unroll(once(T.min(count[0], room - place)), unroll_factor=1):
                        bit = lowest_bit(drawn[stratum])
                        lists[stratum, index, place + i] = vector * VECTOR + count_bits(bit - 1)
                        drawn[stratum] ^= bit
                    written[stratum] += total
            for stratum in tuple(range(STRATA)):
                for step in T.serial(T.ceildiv(room - written[stratum] - thread, threads)):
                    lists[stratum, index, written[stratum] + step * threads + thread] = -1

    return sample_blocks

"""From block scores to the lists of a stratified sample in one launch: see ``ops.sample_blocks``.

A thread block takes one (query, group), and ranks it piece by piece. A scan for each stratum places the
piece's blocks in that list. Compiles once per dtype and thread count.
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
def _draw(
    row: Row, vector: T.PrimExpr, length: T.PrimExpr, stride: T.PrimExpr, share: T.PrimExpr, drawn: T.Buffer
) -> None:
    """Leave in ``drawn``, for each stratum, a bit for each block of ``vector`` that it lists."""
    own = T.alloc_local((VECTOR,), T.float32)
    T.clear(drawn)
    with when(vector * VECTOR < length):
        ranks.rank(row, vector, own)
        for i in T.unroll(VECTOR):
            block = vector * VECTOR + i
            light = [T.And(stride > 1, own[i] * weight <= share) for weight in (stride, stride * stride)]
            stratum = once(T.cast(light[0], T.int32) + T.cast(light[1], T.int32))
            weight = once(T.Select(stratum == 0, 1, T.Select(stratum == 1, stride, stride * stride)))
            listed = once(T.And(block < length, T.truncmod(block + row.own, weight) == 0))
            for which in T.unroll(STRATA):
                drawn[which] |= T.cast(T.And(listed, stratum == which), T.uint32) << i


@portable_jit
def sample_blocks_kernel(dtype: torch.dtype, threads: int) -> T.PrimFunc:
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
            T.clear(written)
            for piece in T.serial(T.ceildiv(length, threads * VECTOR)):
                vector = once(piece * threads + thread)
                _draw(row, vector, length, stride, share, drawn)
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

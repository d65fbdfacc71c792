"""What becomes of one split's float32 output on Hopper. It first goes to the room of the block's key tiles.

From there it is written out, for ``merge_attention``. Or the splits of a query form a cluster, and each block
merges a share of the output, reading the others' parts through distributed shared memory.
"""

from typing import NamedTuple

import tilelang.language as T

from sparse_attn.layout import LATENT_DIM
from sparse_attn.tilelang_kernels import _grid as grid
from sparse_attn.tilelang_kernels import _merging as merging
from sparse_attn.tilelang_kernels._ptx import address, once, when

ROW = LATENT_DIM + 8  # floats; the spare ones spread the heads over the banks
VECTOR = 4

PRELUDE = (
    grid.PRELUDE
    + r"""
__device__ __forceinline__ void read_remote_floats(void* target, const void* room, int at, int rank) {
  float* x = static_cast<float*>(target);
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(x[0]), "=f"(x[1]), "=f"(x[2]), "=f"(x[3]) : "r"(remote(room, rank) + 4 * at));
}

__device__ __forceinline__ void write_floats(void* target, const void* room, int at, int count) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;"
               :: "l"(target), "r"((unsigned)__cvta_generic_to_shared(room) + 4 * at), "r"(4 * count)
               : "memory");
}

__device__ __forceinline__ void wait_for_writes() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

__device__ __forceinline__ void store_float(void* room, int at, float x) {
  static_cast<float*>(room)[at] = x;
}
"""
)


class Part(NamedTuple):
    """A block's result in shared memory."""

    room: T.Buffer  # the key tiles
    lses: T.Buffer  # any spare tile with a row for each head

    def put(self, head: T.PrimExpr, channel: T.PrimExpr, value: T.PrimExpr) -> T.PrimExpr:
        return T.call_extern(
            "handle", "store_float", address(self.room[0, 0, 0], 1), head * ROW + channel, value
        )

    def put_lse(self, head: T.PrimExpr, lse: T.PrimExpr) -> T.PrimExpr:
        return T.call_extern("handle", "store_float", address(self.lses[head, 0], 2), 0, lse)


@T.macro
def write_out(
    part: Part, out: T.Buffer, split: T.PrimExpr, token: T.PrimExpr, first_head: T.PrimExpr, threads: int
) -> None:
    """Copy each real head in bulk. The part must have been fenced for the copy engine."""
    lanes = threads // part.lses.shape[0]
    head = T.get_thread_binding() // lanes
    with when(T.get_thread_binding() % lanes == 0 and first_head + head < out.shape[2]):
        target = T.access_ptr(out[split, token, first_head + head, 0], "w", LATENT_DIM)
        T.call_extern(
            "handle", "write_floats", target, address(part.room[0, 0, 0], 1), head * ROW, LATENT_DIM
        )
    T.sync_warp()
    T.call_extern("handle", "wait_for_writes")


@T.macro
def merge(
    part: Part,
    out: T.Buffer,
    lse: T.Buffer,
    token: T.PrimExpr,
    first_head: T.PrimExpr,
    cluster: int,
    threads: int,
) -> None:
    """The first ``threads`` of every block call this; the others must have ended."""
    pieces, turns = part.lses.shape[0] * LATENT_DIM // VECTOR, 8 // cluster  # at once
    values = [T.alloc_local((cluster, VECTOR), T.float32) for _ in range(turns)]
    lses = [T.alloc_local((cluster,), T.float32) for _ in range(turns)]
    channel = T.get_thread_binding() * VECTOR % LATENT_DIM
    grid.sync(cluster)
    for batch in T.serial(pieces // (turns * cluster * threads)):
        first = (batch * cluster + T.block_rank_in_cluster()) * turns * threads + T.get_thread_binding()
        heads = [once((first + turn * threads) * VECTOR // LATENT_DIM) for turn in range(turns)]
        for head, own_values, own_lses in tuple(zip(heads, values, lses, strict=True)):
            for rank in T.unroll(cluster):
                own_lses[rank] = grid.read_remote(part.lses[head, 0], rank, T.float32)
                source = address(part.room[0, 0, 0], 1), head * ROW + channel, rank
                T.call_extern("handle", "read_remote_floats", address(own_values[rank, 0], VECTOR), *source)
        for head, own_values, own_lses in tuple(zip(heads, values, lses, strict=True)):
            with when(first_head + head < out.shape[2]):
                merged = merging.begin(VECTOR)
                merging.add(merged, own_lses, own_values)
                merging.finish(merged)
                for i in T.vectorized(VECTOR):
                    out[0, token, first_head + head, channel + i] = merged.values[i]
                if channel == 0:
                    lse[0, token, first_head + head] = merged.lse
    grid.sync(cluster)

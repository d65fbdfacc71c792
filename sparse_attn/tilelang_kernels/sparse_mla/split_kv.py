"""What becomes of one split's float32 output on Hopper. It first goes to the room of the block's key tiles.

From there it is written out, for ``merge``. Or the splits of a query form a cluster, and each block
merges a share of the output, reading the others' parts through distributed shared memory.
"""

from typing import NamedTuple

import tilelang.language as T

from sparse_attn.tilelang_kernels.primitives import lse_merge, pdl_cluster
from sparse_attn.tilelang_kernels.primitives.ptx import address, once, when
from sparse_attn.tilelang_kernels.runtime.jit import read_header
from sparse_attn.tilelang_kernels.sparse_mla import sinks

SPARE = 8  # floats after each head's, which spread the heads over the banks
VECTOR = 4

PRELUDE = pdl_cluster.PRELUDE + read_header(__file__)


class Part(NamedTuple):
    """A block's result in shared memory."""

    room: T.Buffer  # the key tiles
    lses: T.Buffer  # any spare tile with a row for each head

    @property
    def width(self) -> int:
        return int(self.room.shape[2])

    def offset(self, head: T.PrimExpr, channel: T.PrimExpr) -> T.PrimExpr:
        return head * (self.width + SPARE) + channel

    def put(self, head: T.PrimExpr, channel: T.PrimExpr, value: T.PrimExpr) -> T.PrimExpr:
        return T.call_extern(
            "handle", "store_float", address(self.room[0, 0, 0], 1), self.offset(head, channel), value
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
        target = T.access_ptr(out[split, token, first_head + head, 0], "w", part.width)
        T.call_extern(
            "handle", "write_floats", target, address(part.room[0, 0, 0], 1), part.offset(head, 0), part.width
        )
    T.sync_warp()
    T.call_extern("handle", "wait_for_writes")


@T.macro
def merge(
    part: Part,
    own_sinks: sinks.Sinks,
    out: T.Buffer,
    lse: T.Buffer,
    token: T.PrimExpr,
    first_head: T.PrimExpr,
    cluster: int,
    threads: int,
) -> None:
    """The first ``threads`` of every block call this; the others must have ended."""
    pieces, turns = part.lses.shape[0] * part.width // VECTOR, 8 // cluster  # at once
    values = [T.alloc_local((cluster, VECTOR), T.float32) for _ in range(turns)]
    lses = [T.alloc_local((cluster,), T.float32) for _ in range(turns)]
    channel = T.get_thread_binding() * VECTOR % part.width
    pdl_cluster.sync(cluster)
    for batch in T.serial(pieces // (turns * cluster * threads)):
        first = (batch * cluster + T.block_rank_in_cluster()) * turns * threads + T.get_thread_binding()
        heads = [once((first + turn * threads) * VECTOR // part.width) for turn in range(turns)]
        for head, own_values, own_lses in tuple(zip(heads, values, lses, strict=True)):
            for rank in T.unroll(cluster):
                own_lses[rank] = pdl_cluster.read_remote(part.lses[head, 0], rank, T.float32)
                source = address(part.room[0, 0, 0], 1), part.offset(head, channel), rank
                T.call_extern("handle", "read_remote_floats", address(own_values[rank, 0], VECTOR), *source)
        for head, own_values, own_lses in tuple(zip(heads, values, lses, strict=True)):
            with when(first_head + head < out.shape[2]):
                merged = lse_merge.begin(VECTOR)
                lse_merge.add(merged, own_lses, own_values)
                lse_merge.finish(merged)
                sinks.apply_to_merged(own_sinks, merged, first_head + head)
                for i in T.vectorized(VECTOR):
                    out[0, token, first_head + head, channel + i] = merged.values[i]
                with when(channel == 0):
                    lse[0, token, first_head + head] = sinks.final_lse(
                        own_sinks, first_head + head, merged.lse
                    )
    pdl_cluster.sync(cluster)

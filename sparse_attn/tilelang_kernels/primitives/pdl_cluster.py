"""Programmatic dependent launch, and the barriers and distributed shared memory of a cluster."""

import tilelang.language as T

from sparse_attn.tilelang_kernels.primitives import ptx
from sparse_attn.tilelang_kernels.primitives.ptx import address
from sparse_attn.tilelang_kernels.runtime.jit import has_dependent_launch, read_header

PRELUDE = ptx.PRELUDE + read_header(__file__)


@T.macro
def pdl_wait(trigger: bool = True) -> None:
    """Wait for the kernel before, under which this one was launched. Call before touching global memory.

    With ``trigger``, it then calls ``pdl_trigger``.
    """
    if has_dependent_launch():
        T.pdl_sync()
    if trigger:
        pdl_trigger()


@T.macro
def pdl_trigger() -> None:
    """Let the next kernel be launched, once every block has called this or ended.

    A kernel that fills the GPU calls it late, or the next one's blocks pile onto the SMs with room.
    """
    if has_dependent_launch():
        T.pdl_trigger()


def cluster_arrive() -> T.PrimExpr:
    return T.call_extern("handle", "arrive_in_cluster")


def cluster_wait() -> T.PrimExpr:
    """Wait until every thread of the cluster has arrived. A block must outlive the reads of its memory."""
    return T.call_extern("handle", "wait_in_cluster")


@T.macro
def sync(cluster: int) -> None:
    """A barrier over a ``cluster`` of that many thread blocks."""
    if cluster > 1:
        cluster_arrive()
        cluster_wait()
    else:
        T.sync_threads()


def read_remote(item: T.BufferLoad, rank: T.PrimExpr, dtype: T.dtype | None = None) -> T.PrimExpr:
    """The 32 bits at ``item`` in the shared memory of the cluster's block ``rank``."""
    return T.reinterpret(T.call_extern(T.uint32, "read_remote", address(item, 1), rank), dtype or item.dtype)

"""How thread blocks meet others: those of the kernel before, and those of their cluster."""

import tilelang.language as T

from sparse_attn.tilelang_kernels import _ptx
from sparse_attn.tilelang_kernels._compile import has_dependent_launch
from sparse_attn.tilelang_kernels._ptx import address

PRELUDE = (
    _ptx.PRELUDE
    + r"""
__device__ __forceinline__ void arrive_in_cluster() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208  // spares a fence over global memory
  asm volatile("fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed;"
               ::: "memory");
#else
  asm volatile("barrier.cluster.arrive;" ::: "memory");
#endif
}

__device__ __forceinline__ void wait_in_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

__device__ __forceinline__ unsigned remote(const void* item, int rank) {
  unsigned address = __cvta_generic_to_shared(item);
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

__device__ __forceinline__ unsigned read_remote(const void* item, int rank) {
  unsigned word;
  asm volatile("ld.shared::cluster.u32 %0, [%1];" : "=r"(word) : "r"(remote(item, rank)));
  return word;
}
"""
)


@T.macro
def follow(lead_at_once: bool = True) -> None:
    """Wait for the kernel before, under which this one was launched. Call before touching global memory."""
    if has_dependent_launch():
        T.pdl_sync()
    if lead_at_once:
        lead()


@T.macro
def lead() -> None:
    """Let the next kernel be launched, once every block has called this or ended.

    A kernel that fills the card calls it late, or the next one's blocks pile onto the processors with room.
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

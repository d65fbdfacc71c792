"""The union of four neighbouring queries' lists, so that with few heads they gather each key once.

With 16 heads, moving a key's row takes longer than its GEMMs, and neighbours mostly select the same keys. So
Hopper's kernels take a group's queries as one with four times the heads, and hide from each the keys that it
does not list. A group whose lists overlap too little has no union, and its queries run alone.

A thread block takes a group. The union keeps the order of positions in the lists, so reruns are bitwise equal
and ascending lists stay roughly so. Compiles once.
"""

import math
from typing import NamedTuple

import tilelang.language as T
from torch import Tensor

from sparse_attn.tilelang_kernels.primitives.pdl_cluster import pdl_wait
from sparse_attn.tilelang_kernels.primitives.ptx import address, once
from sparse_attn.tilelang_kernels.primitives.warp import ballot, block_scan
from sparse_attn.tilelang_kernels.runtime.jit import portable_jit, read_header

GROUP = 4  # queries
THREADS = 512
HELD = 6  # entries of each list that a thread can hold
SET_BITS = 14
MOST_K, MOST_SLOTS = THREADS * HELD, 1 << 31 - GROUP
NEW_FOR_SHARED = 3  # the most keys that a query may add, for each that it shares. Then the union just pays
TILE = 64  # a union is padded to whole tiles
SHARED, REPEATED = -1, -2  # as ``add_to_set`` returns them


class Union(NamedTuple):
    """Each group's keys. ``members`` [groups, words, GROUP] has a bit for each that a query lists."""

    indices: Tensor
    ends: Tensor  # 0 without a union. It covers a last, partial group too
    members: Tensor


def members_annotation(groups: T.PrimExpr) -> T.Buffer:
    return T.Tensor((groups, T.dynamic("words"), GROUP), T.int32)


def query_of(row: T.PrimExpr, rows: T.PrimExpr) -> T.PrimExpr:
    """Which query of a group has this one of its ``rows`` heads. Rows past the last repeat it."""
    return once(T.min(T.truncdiv(row * GROUP, rows), GROUP - 1))


@T.macro
def exit_if(condition: T.PrimExpr) -> None:
    if condition:
        T.evaluate(T.thread_return())


@portable_jit
def list_union_kernel() -> T.PrimFunc:
    tokens, k, groups, room, all_groups = T.dynamic("tokens, k, groups, room, all_groups")
    Members = members_annotation(groups)

    @T.prim_func
    def list_union(
        indices: T.Tensor((tokens, k), T.int32),
        united: T.Tensor((groups, room), T.int32),
        ends: T.Tensor((all_groups,), T.int32),
        members: Members,
        slot_count: T.int32,
    ) -> None:
        with T.Kernel(all_groups, threads=THREADS, prelude=read_header(__file__)) as group:
            T.annotate_min_blocks_per_sm(3)
            entries = T.alloc_shared((1 << SET_BITS,), T.int32)
            margins, warp_sums = T.alloc_shared((GROUP,), T.int32), T.alloc_shared((THREADS // 32,), T.int32)
            held = T.alloc_local((HELD, GROUP), T.int32)  # slots, then places in the set, then its entries
            added = T.alloc_local((1,), T.int32)
            margin, before, total = T.alloc_var(T.int32), T.alloc_var(T.int32), T.alloc_var(T.int32)
            thread, each = T.get_thread_binding(), once(T.ceildiv(k, THREADS))
            for first in T.unroll(0, 1 << SET_BITS, 4 * THREADS):
                for i in T.vectorized(4):
                    entries[first + 4 * thread + i] = 0
            margins[thread % GROUP] = 0
            pdl_wait(trigger=False)
            if thread == 0:
                ends[group] = 0
            exit_if(group >= groups)
            for query in T.unroll(GROUP):
                for j in T.unroll(HELD):
                    position = once(thread * each + j)
                    inside = T.And(j < each, position < k)
                    held[j, query] = T.if_then_else(inside, indices[group * GROUP + query, position], -1)
            T.sync_threads()

            for query in T.unroll(GROUP):
                margin = 0
                for j in T.unroll(HELD):
                    slot = once(held[j, query])
                    held[j, query] = -1
                    if T.cast(slot, T.uint32) < T.cast(slot_count, T.uint32):
                        place = once(
                            T.call_extern(
                                T.int32, "add_to_set", address(entries[0], 1), SET_BITS, GROUP, slot, query
                            )
                        )
                        held[j, query] = place
                        margin += T.Select(place == SHARED, NEW_FOR_SHARED, -T.min(query, 1))
                        # A bit cannot count a key twice.
                        margin -= T.Select(place == REPEATED, (NEW_FOR_SHARED + 1) * MOST_K, 0)
                margin = T.warp_reduce_sum(margin)
                if thread % 32 == 0:
                    T.atomic_add(margins[query], margin)
                T.sync_threads()
                exit_if(margins[query] < 0)

            added[0] = 0
            for j in T.unroll(HELD):
                for query in T.unroll(GROUP):
                    held[j, query] = T.if_then_else(held[j, query] >= 0, entries[held[j, query]], 0)
                    added[0] += T.cast(held[j, query] != 0, T.int32)
            block_scan(added, warp_sums, before, total)
            for j in T.unroll(HELD):
                for query in T.unroll(GROUP):
                    if held[j, query] != 0:
                        entries[before] = held[j, query]
                    before += T.cast(held[j, query] != 0, T.int32)
            T.sync_threads()

            for turn in T.serial(T.ceildiv(T.ceildiv(total, TILE) * TILE - thread, THREADS)):
                at = once(turn * THREADS + thread)
                entry = once(T.if_then_else(at < total, entries[at], -1 << GROUP))
                united[group, at] = entry >> GROUP
                for query in T.unroll(GROUP):
                    word = ballot(entry >> query & 1 != 0)
                    if thread % 32 == query:
                        members[group, at // 32, query] = T.reinterpret(word, T.int32)
            if thread == 0:
                ends[group] = total

    return list_union


def list_union(indices: Tensor, slot_count: int) -> Union:
    """Takes lists of up to ``MOST_K`` entries, and drops those outside ``[0, slot_count)``."""
    tokens, k = indices.shape
    longest = k + (GROUP - 1) * k * NEW_FOR_SHARED / (NEW_FOR_SHARED + 1)
    room = math.ceil(longest / TILE) * TILE
    union = Union(
        indices.new_empty(tokens // GROUP, room),
        indices.new_empty(math.ceil(tokens / GROUP)),
        indices.new_empty(tokens // GROUP, room // 32, GROUP),
    )
    list_union_kernel()(indices.contiguous(), *union, slot_count)
    return union


def as_groups(tensor: Tensor) -> Tensor:
    """Return the whole groups of [tokens, heads, ...], each as a query with all their heads.

    That is a view if ``tensor`` is contiguous.
    """
    return tensor[: len(tensor) // GROUP * GROUP].reshape(-1, GROUP * tensor.shape[1], *tensor.shape[2:])

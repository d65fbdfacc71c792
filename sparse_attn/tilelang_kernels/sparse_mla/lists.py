"""A query's lists, into one cache or two. Two count as one, in which the second starts on a new tile."""

from typing import NamedTuple

import tilelang.language as T

from sparse_attn.tilelang_kernels.primitives.ptx import address
from sparse_attn.tilelang_kernels.runtime.jit import read_header

HEADER = read_header(__file__)  # for kernels with two sources
LIST_ALIGNMENT = 64  # where a second list starts: a multiple of every kernel's tile


class Source(NamedTuple):
    """A cache, and each query's list of its rows."""

    kv: T.Buffer
    indices: T.Buffer

    @property
    def slot_count(self) -> T.PrimExpr:
        return self.kv.shape[0] * self.kv.shape[1]


class Lists(NamedTuple):
    """One source of rows, or two."""

    first: Source
    second: Source | None

    @property
    def boundary(self) -> T.PrimExpr:
        """The position of the second list's first entry."""
        return T.ceildiv(self.first.indices.shape[1], LIST_ALIGNMENT) * LIST_ALIGNMENT

    @property
    def length(self) -> T.PrimExpr:
        if self.second is None:
            return self.first.indices.shape[1]
        return self.boundary + self.second.indices.shape[1]

    def read(self, row: T.PrimExpr, position: T.PrimExpr, end: T.PrimExpr) -> T.PrimExpr:
        """An ``end`` can cut only the last list short."""
        indices = self.first.indices
        if self.second is None:
            return T.if_then_else(position < end, indices[row, position], -1)
        in_second = T.And(position >= self.boundary, position < end)
        entries = indices[row, position], self.second.indices[row, position - self.boundary]
        addresses = (address(entry, 1) for entry in entries)
        return T.call_extern(T.int32, "read_either", *addresses, position < indices.shape[1], in_second)


def lists_of(
    kv: T.Buffer, indices: T.Buffer, extra_kv: T.Buffer, extra_indices: T.Buffer, extra: bool
) -> Lists:
    return Lists(Source(kv, indices), Source(extra_kv, extra_indices) if extra else None)

"""Which columns each query scores, and where they are stored. An empty tensor is an absent one."""

from typing import NamedTuple

from torch import Tensor

from sparse_attn.tilelang_kernels.runtime.launch import as_table, optional


class Columns(NamedTuple):
    starts: Tensor
    ends: Tensor
    origins: Tensor
    table: Tensor
    block_bits: int = 0

    @staticmethod
    def all(starts: Tensor | None, ends: Tensor | None, page_table: Tensor | None, like: Tensor) -> "Columns":
        windows = optional(starts, 1, like), optional(ends, 1, like)
        return Columns(*windows, optional(None, 2, like), as_table(page_table, like))

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.starts, self.ends, self.origins, self.table

    @property
    def sequences(self) -> int:
        return max(len(self.table), 1)

    def part(self, rows: slice, sequences: slice) -> "Columns":
        return Columns(
            self.starts[rows], self.ends[rows], self.origins[rows], self.table[sequences], self.block_bits
        )

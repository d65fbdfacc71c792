"""The history of a cache with a capacity: at fixed addresses, and with its length on the device.

A decode step reads and writes it without the host, so one CUDA graph serves every length.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from sparse_attn import ops
from sparse_attn.cache.history import History
from sparse_attn.cache.pages import PAGE_SIZE, page_table
from sparse_attn.ops import cache as cache_ops
from sparse_attn.reference import history as reference


@dataclass(frozen=True)
class Advance:
    """One more position in every row. The host knows only that the rows are at most ``length`` long."""

    length: int
    page_table: Tensor
    fields: Tensor  # int32 [5, batch]: see the properties
    slots: Tensor  # int64 [batch]
    count: Tensor  # int64 [1]: of the positions, with this one
    overflow: Tensor  # float32 [1]: 0, or NaN if the cache was full

    @property
    def batch(self) -> int:
        return self.fields.shape[1]

    @property
    def marks(self) -> Tensor:
        """The position's entries in a history's starts and ends, [2, batch, 1]."""
        return self.fields[:2, :, None]

    @property
    def windows(self) -> tuple[Tensor, Tensor]:
        return self.fields[2], self.fields[3]

    def numbers(self, count: int) -> Tensor:
        """As in ``History``, for a ``count`` of one."""
        return self.fields[4, :, None]

    def to(self, device: torch.device) -> "Advance":
        tensors = self.page_table, self.fields, self.slots, self.count, self.overflow
        return Advance(self.length, *(tensor.to(device) for tensor in tensors))


class FixedHistory:
    """Changed in place. A step beyond the capacity lands in a spare position, and is not counted."""

    def __init__(self, batch: int, capacity: int, device: torch.device) -> None:
        self.batch, self.capacity, self.device = batch, capacity, device
        self._at_least = 0  # positions; the host does not see those that a graph adds
        with torch.inference_mode(False):  # so that it can be changed in any mode
            self._marks = torch.zeros(2, batch, 1 + capacity + 1, dtype=torch.int32, device=device)
            self.count = torch.zeros(1, dtype=torch.int64, device=device)
            self._table = page_table(batch, capacity, device)
            self._table_with_spare = page_table(batch, capacity + 1, device)

    def read(self) -> History:
        """Return a copy of the history so far. This waits for the GPU."""
        return History(*self._marks[:, :, : 1 + self.length].clone())

    @property
    def length(self) -> int:
        self._at_least = min(int(self.count), self.capacity)
        return self._at_least

    def write(self, history: History) -> None:
        self._marks[:, :, : 1 + history.length] = torch.stack([history.starts, history.ends])
        self.count.fill_(history.length)
        self._at_least = history.length

    def advance(self, real: Tensor | None, opens: Tensor | None, backend: str) -> Advance:
        """Plan a step. ``real`` and ``opens`` are bool [batch, 1], as in ``History.extend``."""
        if _runs_now(self.count):
            check_room(self.capacity, self._at_least, 1)
        by_kernel = ops.resolve_backend(self.device, backend) != "reference"
        work_out = cache_ops.advance if by_kernel else reference.advance
        real, opens = (f if f is None else f.expand(self.batch, 1)[:, 0] for f in (real, opens))
        results = work_out(self._marks, self.count, self._table_with_spare, PAGE_SIZE, real, opens)
        return Advance(self.capacity, self._table, *results)

    def commit(self, step: Advance) -> None:
        self._marks.index_copy_(2, step.count.to(self.device), step.marks.to(self.device))
        self.count.copy_(step.count)
        if _runs_now(self.count):
            self._at_least += 1


def check_room(capacity: int, cached: int, new: int) -> None:
    if cached + new > capacity:
        raise ValueError(
            f"the tokens must fit the cache's capacity of {capacity}, got {cached} cached and {new} new; "
            "truncate the cache or start a larger one"
        )


def _runs_now(like: Tensor) -> bool:
    """Whether this call is made once, and not recorded to be run later."""
    if torch.compiler.is_compiling():
        return False
    return not (like.is_cuda and torch.cuda.is_current_stream_capturing())

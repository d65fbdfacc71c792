"""The bounded cache of sliding-window layers: each row's pages are reused in turn."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sparse_attn.batch import PAGE_SIZE, Batch, pages_for
from sparse_attn.cache import Buffers, GrowingPlanner

SPARE_TOKENS = 1024  # kept beyond the window, so that as many can be cropped, or hidden by a later mask


class Ring:
    """Stands in for ``planner`` before the ``buffers`` of all layers with one ``window``.

    Page ``p`` of a row lies where the planner would put page ``p % size``.
    """

    def __init__(self, window: int, planner: GrowingPlanner, buffers: Sequence[Buffers]) -> None:
        self.window, self._planner, self._buffers = window, planner, buffers
        self._size = 0
        self._oldest: Tensor | None = None  # for each row, the first column that has not been overwritten

    @property
    def pages(self) -> int:
        return self._planner.rows * self._size

    @property
    def is_empty(self) -> bool:
        return self._planner.is_empty

    def fit(self, seq: int) -> None:
        """Hold the window of each of a planned call's ``seq`` new tokens, and no more."""
        size = min(pages_for(self._planner.room), pages_for(self.window + max(seq, SPARE_TOKENS)) + 1)
        if size == self._size:
            return
        if not self.is_empty:
            rows, ends = self._planner.rows, self._ends()
            self.note_overwritten(min(size, self._size))
            back = torch.arange(min(size, self._size), device=ends.device)[:, None]
            latest, row = (
                ((ends - 1) // PAGE_SIZE - back).clamp(min=0),
                torch.arange(rows, device=ends.device),
            )
            sources, targets = ((latest % pages * rows + row).flatten() for pages in (self._size, size))
            for buffers in self._buffers:
                buffers.rebuild(rows * size, sources, targets)
        self._size = size

    def wrap(self, batch: Batch) -> Batch:
        if torch.is_grad_enabled() and self._size < pages_for(self._planner.room):
            for buffers in self._buffers:  # an earlier call's backward pass may need what this one overwrites
                buffers.invalidate()
        slots = batch.slots.where(batch.slots < 0, batch.slots % (self.pages * PAGE_SIZE))
        groups = tuple(replace(group, page_table=group.page_table % self.pages) for group in batch.groups)
        return Batch(batch.positions, slots, batch.starts, batch.ends, groups)

    def note_overwritten(self, size: int | None = None) -> Tensor:
        """Call this before the rows get shorter, or the ring changes its size."""
        oldest = (self._ends() + PAGE_SIZE - 1) // PAGE_SIZE * PAGE_SIZE - (size or self._size) * PAGE_SIZE
        self._oldest = oldest if self._oldest is None else oldest.maximum(self._oldest)
        return self._oldest

    def check_holds(self, ends: Tensor) -> None:
        """Refuse to shorten the rows to ``ends`` tokens, if their windows are gone. It waits for the GPU."""
        if (((ends - self.window).clamp(min=0) < self.note_overwritten()) & (ends > 0)).any():
            raise ValueError(
                f"a sliding-window layer keeps its {self.window} tokens and about {SPARE_TOKENS} more, so no "
                "more than those can be cropped or hidden; start a new cache"
            )

    def select(self, rows: Tensor) -> None:
        self._oldest = None if self._oldest is None else self._oldest[rows.to(self._oldest.device)]

    def reset(self) -> None:
        self._oldest = None

    def _ends(self) -> Tensor:
        return self._planner.windows[1, :, -1]

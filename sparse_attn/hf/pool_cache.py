"""A model's cache in a ``SequencePool``, in which sliding windows and linear layers take bounded room.

The pool numbers pages as the layers need them that keep every token. A window has fewer pages, and gives them
to those of the pool that are near the end of a sequence. So what shares a page of the pool shares the
window's too, and forks and drafts need no bookkeeping of their own.

    a sequence's pages in the pool     7  2  9  4  5
    the window's pages for them        .  .  .  1  0
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from sparse_attn.batch import PAGE_SIZE, Batch, pages_for
from sparse_attn.cache import Buffers, SequencePool
from sparse_attn.cache.pool import Run
from sparse_attn.hf import forward, ring
from sparse_attn.hf.cache import ModelCache
from sparse_attn.hf.linear import Call, LinearStates
from sparse_attn.hf.places import Places
from sparse_attn.ragged import Pages, Row


class PoolWindow:
    """Stands in for ``pool`` before the ``buffers`` of all layers with one ``window``, as a ``Ring`` does.

    It begins with room for ``sequences`` and for one pass, and grows if more are alive at once.
    """

    def __init__(
        self, window: int, pool: SequencePool, buffers: list[Buffers], sequences: int, device: torch.device
    ) -> None:
        self.window, self.buffers, self._pool = window, buffers, pool
        self._kept = window + ring.SPARE_TOKENS
        size = sequences * (pages_for(self._kept) + 1) + pages_for(forward.CHUNK_TOKENS)
        self.places = Places(size, pool.pages)
        with torch.inference_mode(False):  # the places again, where a graph can read them
            self._table = torch.zeros(pool.pages, dtype=torch.int32, device=device)

    @property
    def pages(self) -> int:
        return len(self.places)

    @property
    def is_empty(self) -> bool:
        return self._pool.is_empty

    def fit(self, written: Pages, checkpoints: Sequence[Run]) -> None:
        """Make room for the pool's pages ``written``, by freeing those far behind all ``checkpoints``."""
        if not self.places.has(written):
            kept = np.concatenate([_latest(run, self._kept) for run in checkpoints])
            self.places.assign(written, kept, self._grow)
        pairs = torch.from_numpy(np.stack([written, self.places.of(written)]))
        pages, places = pairs.to(self._table.device, non_blocking=True)
        self._table[pages] = places.int()

    def wrap(self, batch: Batch) -> Batch:
        """A page that has been freed leads to some other page, but no window reaches it."""
        table, slots = self._table.to(batch.slots.device), batch.slots
        slots = slots.where(slots < 0, table[slots // PAGE_SIZE] * PAGE_SIZE + slots % PAGE_SIZE)
        groups = tuple(replace(group, page_table=table[group.page_table]) for group in batch.groups)
        return replace(batch, slots=slots, groups=groups)

    def check_resumes(self, run: Run) -> None:
        if not self.places.has(_latest(run, self.window)):
            raise ValueError(
                f"a sliding-window layer keeps its {self.window} tokens and about {ring.SPARE_TOKENS} more, "
                f"and those before token {run.length} are gone; fork a sequence where it may have to go back"
            )

    def _grow(self, pages: int) -> None:
        for buffers in self.buffers:
            buffers.rebuild(pages, slice(self.pages), slice(self.pages))


class PoolCache(ModelCache):
    """All that the layers of ``decoder`` keep of the sequences in ``pool``."""

    def __init__(self, decoder: Any, pool: SequencePool, sequences: int, device: torch.device) -> None:
        super().__init__(decoder.sparsified, pool)
        self.sparsified, self._device = decoder.sparsified, device
        self.linear = LinearStates(decoder, sequences, pool.tokens)
        sizes = self.sparsified.rings
        self._whole = [buffers for name, buffers in self.buffers.items() if name not in sizes]
        for window in set(sizes.values()):
            own = [self.buffers[name] for name, size in sizes.items() if size == window]
            self.rings[window] = PoolWindow(window, pool, own, sequences, device)
        for buffers in self.buffers.values():
            pool.attach(buffers)
        pool.bounded.add(self)

    @property
    def moves(self) -> int:
        return super().moves + self.linear.moves

    @property
    def nbytes(self) -> int:
        return self.linear.nbytes + sum(buffers.nbytes for buffers in self.buffers.values())

    def prepare(self, rows: list[Row], copies: list[tuple[int, int]], checkpoints: list[Run]) -> list[Call]:
        """Make room for a pass, and return its calls of linear layers.

        Args:
            rows: The pass's, in the order of their batch.
            copies: The step's shared pages, and their copies. Each is made before the first write to it.
            checkpoints: Every point from which a sequence may go on, or to which a failure would take it.
        """
        written = np.concatenate([row.pages[row.past // PAGE_SIZE :] for row in rows])
        due = [pair for pair in copies if pair[1] in written]
        copies[:] = [pair for pair in copies if pair not in due]
        for window in self.rings.values():
            window.fit(written, checkpoints)
        if due:
            self._copy_pages(self._whole, np.array(due))
            for window in self.rings.values():
                self._copy_pages(window.buffers, window.places.of(due))
        return self.linear.plan(rows, {copy: page for page, copy in due}, checkpoints, self._device)

    def check_resumes(self, run: Run) -> None:
        """Refuse to truncate a sequence to ``run``, if a layer could not go on from there."""
        for part in (self.linear, *self.rings.values()):
            part.check_resumes(run)

    def _copy_pages(self, all_buffers: list[Buffers], pairs: Any) -> None:
        sources, targets = torch.from_numpy(pairs).to(self._device, non_blocking=True).T
        for buffers in all_buffers:
            buffers.copy_pages(sources, targets)


def _latest(run: Run, tokens: int) -> Pages:
    """Return the pages that hold the last ``tokens`` of ``run``."""
    return run.pages[max(0, run.length - tokens) // PAGE_SIZE :]

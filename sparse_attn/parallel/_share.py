"""A rank's share of a context: of P ranks, rank ``c % P`` stores column ``c`` as its column ``c // P``.

So the shares are even at every length, and a window of columns is a window of each share. Every rank keeps
the whole history. It writes the others' tokens to a spare column behind its share, where no window reaches:
leaving them out would take their number, and so a wait for the GPU.
"""

from dataclasses import replace

import torch
from torch import Tensor

from sparse_attn.cache import LatentCache
from sparse_attn.cache.history import History
from sparse_attn.cache.paged import Extent
from sparse_attn.cache.pages import PAGE_SIZE, columns_of, page_table, slots_of
from sparse_attn.modules.plan import Chunk, Plan
from sparse_attn.parallel._ranks import Ranks


def share_of(length: int, ranks: Ranks) -> int:
    """Return the most that any rank stores of ``length`` columns."""
    return -(-length // ranks.count)


def own_slots(columns: Tensor, table: Tensor, ranks: Ranks) -> Tensor:
    """Return this rank's slots for the context's ``columns`` [T, k], and -1 for others' and for -1."""
    slots = slots_of((columns.clamp(min=0) // ranks.count).view(len(table), -1), table).view_as(columns)
    return slots.masked_fill_((columns < 0) | (columns % ranks.count != ranks.own), -1)


class SharePlan(Plan):
    """``plan``, with the windows, slots and page tables of a share. A chunk's length is still the whole's."""

    def __init__(self, plan: Plan, ranks: Ranks) -> None:
        super().__init__(plan.history, plan.seq, plan.rotation, plan.plain)
        self._ranks = ranks

    def dense_head(self, most: int, fewest: int) -> int:
        """None: that shortcut reads all of a prompt's keys back from the cache."""
        return 0

    def _chunk(self, span: slice) -> Chunk:
        whole, batch = super()._chunk(span), self.history.batch
        own, count, spare = self._ranks.own, self._ranks.count, share_of(whole.length, self._ranks)
        table = page_table(batch, spare + 1, whole.slots.device)
        columns = columns_of(whole.slots, batch).view(batch, -1)
        slots = slots_of(torch.where(columns % count == own, columns // count, spare), table)
        starts, ends = ((bound + (count - 1 - own)) // count for bound in (whole.starts, whole.ends))
        return replace(whole, starts=starts, ends=ends, slots=slots.flatten(), page_table=table)


class ShareCache(LatentCache):
    """One call's access to ``cache``, whose pools it sizes for a share.

    It names them after the rank too, so a layer that is sharded otherwise, or not at all, refuses the cache.
    """

    def __init__(self, cache: LatentCache, ranks: Ranks) -> None:
        if cache.sequences is not None or cache.offload:
            raise ValueError(f"a sharded context needs a cache without pool or offload, got {cache}")
        super().__init__(cache.kv_cache, capacity=cache.capacity and share_of(cache.capacity, ranks))
        self._pools, self._history, self._ranks = cache._pools, cache._history, ranks

    def pool(self, name: str, values: Tensor, history: Extent, page_rows: int = PAGE_SIZE) -> Tensor:
        if isinstance(history, History):
            history = history.truncate(share_of(history.length, self._ranks) + 1)
        return super().pool(f"{name} (the share of {self._ranks})", values, history, page_rows)

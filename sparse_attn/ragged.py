"""A batch of sequences that bring unequal numbers of tokens, planned on the host.

Kernels serve sequences with equally many queries, so each distinct number is a group with its own launches.
For small groups those launches take longer than the work. Their sequences are cut into tiles of one size,
each padded at its end and with a row of the page table to itself, so that all of them are one group. A large
group keeps the GPU busy, and is faster by itself, as its queries can share the keys that they read.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from sparse_attn.batch import PAGE_SIZE, Batch, Group, Plan, pages_for

# A group is small up to this many queries, padding included, and this many (query, key) pairs.
TILED_QUERIES = 4096
TILED_PAIRS = 1 << 26
TILED_DEVICES = ("cuda",)  # a CPU has no launches to save

Pages = NDArray[np.int32]


class Row(NamedTuple):
    """New tokens that follow ``past`` tokens in ``pages``, which have room for them."""

    pages: Pages
    past: int
    tokens: range  # of the call's


@dataclass(frozen=True)
class RaggedBatch(Batch):
    """A batch whose queries all see their sequence from its start, and whose small groups may become one."""

    _tiled: dict[int, Plan] = field(default_factory=dict, init=False, repr=False)  # for all layers

    def tiled(self, size: int) -> Plan:
        if len(self.groups) == 1 or self.slots.device.type not in TILED_DEVICES:
            return super().tiled(size)
        if size not in self._tiled:
            runs: list[list[Group]] = []
            for small, run in groupby(self.groups, lambda group: self._is_small(group, size)):
                groups = list(run)
                runs += [groups] if small else [[group] for group in groups]
            joins = len(runs) < len(self.groups)
            self._tiled[size] = self._plan_tiles(runs, size) if joins else super().tiled(size)
        return self._tiled[size]

    def _is_small(self, group: Group, size: int) -> bool:
        queries = size * len(group.page_table) * -(-group.new_tokens // size)
        return queries <= TILED_QUERIES and queries * self.length <= TILED_PAIRS

    def _plan_tiles(self, runs: list[list[Group]], size: int) -> Plan:
        """Make one group of each run of groups."""
        device, groups = self.slots.device, []
        masks: list[NDArray[np.bool_]] = []
        for run in runs:
            group, mask = _as_tiles(run, size) if len(run) > 1 else (run[0], np.ones(run[0].size, bool))
            first = sum(map(len, masks))
            groups.append(replace(group, tokens=slice(first, first + group.size)))
            masks.append(mask)
        real = np.concatenate(masks)
        inputs = np.maximum(real.cumsum() - 1, 0)  # padding repeats the token before it
        sources, is_real = _send(inputs, device), _send(real, device)
        slots = self.slots[sources].where(is_real, -1)
        ends = self.ends[sources] * is_real
        batch = Batch(self.positions[sources], slots, torch.zeros_like(ends), ends, tuple(groups))
        return Plan(batch, _index(inputs, device), _index(np.flatnonzero(real), device))


def _as_tiles(groups: list[Group], size: int) -> tuple[Group, NDArray[np.bool_]]:
    """Return the sequences of ``groups`` as one group of tiles, and which of its tokens are no padding."""
    length, masks, tables = max(group.length for group in groups), [], []
    for group in groups:
        tiles, table = -(-group.new_tokens // size), group.page_table
        masks.append(np.tile(np.arange(tiles * size) < group.new_tokens, len(table)))
        tables.append(pad(table, (0, pages_for(length) - table.shape[1])).repeat_interleave(tiles, dim=0))
    real = np.concatenate(masks)
    return Group(slice(0, len(real)), torch.cat(tables), length, chunked=True), real


def plan_rows(rows: Sequence[Row], copies: list[tuple[int, int]], device: torch.device) -> Plan:
    """Plan a call in which the rows with equally many tokens are a group. ``copies`` are the plan's."""
    alike = defaultdict(list)
    for row in rows:
        alike[len(row.tokens)].append(row)
    groups: list[Group] = []
    ordered: list[Row] = []
    columns, slots = [], []
    for new, members in sorted(alike.items()):  # so that the small groups are neighbours
        own = np.array([row.past for row in members])[:, None] + np.arange(new)
        first, length = groups[-1].tokens.stop if groups else 0, int(own.max()) + 1
        table = _page_table(members, length)
        columns.append(own.ravel())
        slots.append((np.take_along_axis(table, own // PAGE_SIZE, 1) * PAGE_SIZE + own % PAGE_SIZE).ravel())
        groups.append(Group(slice(first, first + own.size), _send(table, device), length, length == new))
        ordered += members
    positions, slots_in_order = _send(np.stack([np.concatenate(columns), np.concatenate(slots)]), device)
    ends = (positions + 1).int()
    inputs = np.concatenate([row.tokens for row in ordered])
    return Plan(
        RaggedBatch(positions, slots_in_order, torch.zeros_like(ends), ends, tuple(groups)),
        inputs=_index(inputs, device),
        outputs=_index(np.unique(inputs, return_index=True)[1], device),
        copies=_send(np.array(copies).T, device) if copies else None,
    )


def _page_table(rows: Sequence[Row], length: int) -> Pages:
    table = np.zeros((len(rows), pages_for(length)), np.int32)
    for entries, row in zip(table, rows, strict=True):
        entries[: len(row.pages)] = row.pages  # a shorter row ends in page 0, where no window reaches
    return table


def _index(numbers: NDArray[np.int64], device: torch.device) -> Tensor | slice:
    """A slice, where one serves, spares a copy."""
    consecutive = (np.diff(numbers) == 1).all()
    return slice(int(numbers[0]), int(numbers[-1]) + 1) if consecutive else _send(numbers, device)


def _send(array: NDArray[Any], device: torch.device) -> Tensor:
    """From pinned memory, the copy does not wait for the GPU."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)

"""One step of a pool's sequences as a ``Batch``, in which those with equally many new tokens are a group."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sparse_attn.batch import PAGE_SIZE, Batch, Group
from sparse_attn.cache.planners import Plan

Pages = NDArray[np.int32]


class Row(NamedTuple):
    """New tokens that follow ``past`` tokens in ``pages``, which have room for them."""

    pages: Pages
    past: int
    tokens: range  # of the step's


def plan_rows(rows: list[Row], copies: list[tuple[int, int]], device: torch.device) -> Plan:
    alike = defaultdict(list)
    for row in rows:
        alike[len(row.tokens)].append(row)
    groups: list[Group] = []
    columns, slots = [], []
    for new, members in alike.items():
        table = np.zeros((len(members), max(len(row.pages) for row in members)), np.int32)
        for entries, row in zip(table, members, strict=True):
            entries[: len(row.pages)] = row.pages  # a shorter row ends in page 0, where no window reaches
        own = np.array([row.past for row in members])[:, None] + np.arange(new)
        columns.append(own.ravel())
        slots.append((np.take_along_axis(table, own // PAGE_SIZE, 1) * PAGE_SIZE + own % PAGE_SIZE).ravel())
        first, length = groups[-1].tokens.stop if groups else 0, int(own.max()) + 1
        groups.append(Group(slice(first, first + own.size), _send(table, device), length, length == new))
    positions, slots_in_order = _send(np.stack([np.concatenate(columns), np.concatenate(slots)]), device)
    ends = (positions + 1).int()
    inputs = np.concatenate([row.tokens for members in alike.values() for row in members])
    return Plan(
        Batch(positions, slots_in_order, torch.zeros_like(ends), ends, tuple(groups)),
        inputs=_index(inputs, device),
        outputs=_index(np.unique(inputs, return_index=True)[1], device),
        copies=_send(np.array(copies).T, device) if copies else None,
    )


def _index(numbers: NDArray[np.int64], device: torch.device) -> Tensor | slice:
    """A slice, where one serves, spares a copy."""
    consecutive = (np.diff(numbers) == 1).all()
    return slice(int(numbers[0]), int(numbers[-1]) + 1) if consecutive else _send(numbers, device)


def _send(array: NDArray[Any], device: torch.device) -> Tensor:
    """From pinned memory, the copy does not wait for the GPU."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)

"""One step of a pool's sequences, as rows that the kernels can run: equally long ones together."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Pages = NDArray[np.int32]


class Row(NamedTuple):
    """New tokens that follow ``past`` tokens in ``pages``, which have room for them."""

    pages: Pages
    past: int
    tokens: range  # of the step's


@dataclass(frozen=True)
class Rows:
    """A batch of rows with ``seq`` new tokens each."""

    seq: int
    length: int  # of the longest row, its new tokens included
    page_table: Tensor  # shorter rows end in page 0, where no window reaches
    ends: Tensor  # int32 [batch, seq]: the tokens that each new one sees, itself included
    tokens: Tensor | slice  # of the step's, in row-major order

    @property
    def batch(self) -> int:
        return len(self.page_table)


class Layout(NamedTuple):
    """A step on one device."""

    batches: list[Rows]
    order: Tensor | slice  # where the batches' tokens, one after the other, hold each of the step's
    copies: Tensor | None  # int64 [2, n]: pages that must be copied first, and where to


class PoolStep:
    def __init__(self, tokens: int, rows: list[Row], copies: list[tuple[int, int]]) -> None:
        self.tokens, self._rows, self._copies = tokens, rows, copies
        self.served: set[object] = set()  # the caches that hold the step's tokens
        self.shared: dict[Hashable, Any] = {}  # what one layer works out for all that are like it

    def layout(self, device: torch.device) -> Layout:
        if device not in self.shared:
            alike = defaultdict(list)
            for row in self._rows:
                alike[len(row.tokens)].append(row)
            tokens = [np.concatenate([row.tokens for row in rows]) for rows in alike.values()]
            self.shared[device] = Layout(
                [_batch(*group, device) for group in zip(alike.values(), tokens, strict=True)],
                _index(np.unique(np.concatenate(tokens), return_index=True)[1], device),
                _send(np.array(self._copies).T, device) if self._copies else None,
            )
        return self.shared[device]


def _batch(rows: list[Row], tokens: NDArray[np.int64], device: torch.device) -> Rows:
    seq, pasts = len(rows[0].tokens), np.array([row.past for row in rows], np.int32)
    table = np.zeros((len(rows), max(len(row.pages) for row in rows)), np.int32)
    for entries, row in zip(table, rows, strict=True):
        entries[: len(row.pages)] = row.pages
    ends = pasts[:, None] + np.arange(1, seq + 1, dtype=np.int32)
    return Rows(seq, int(ends.max()), _send(table, device), _send(ends, device), _index(tokens, device))


def _index(numbers: NDArray[np.int64], device: torch.device) -> Tensor | slice:
    """A slice, where one serves, spares a copy."""
    consecutive = (np.diff(numbers) == 1).all()
    return slice(int(numbers[0]), int(numbers[-1]) + 1) if consecutive else _send(numbers, device)


def _send(array: NDArray[Any], device: torch.device) -> Tensor:
    """From pinned memory, the copy does not wait for the GPU."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)

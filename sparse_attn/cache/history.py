"""Which of a batch's positions are padding, and where its documents begin.

A *position* counts everything that was passed in, padding included. A *column* counts real tokens
only, and is where a token is stored. With the padding squeezed out, whatever a token may see is one
window of columns, wherever in the row the padding was.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

MAX_LENGTH = 1 << 24  # float32 RoPE angles tell positions apart up to here


@dataclass(frozen=True)
class History:
    """Two int32 [batch, 1 + length] tensors, whose first entries are 0. Never changed in place."""

    starts: Tensor  # the column at which each position's document begins
    ends: Tensor  # the number of real tokens up to and including each position

    @staticmethod
    def empty(batch: int, device: torch.device) -> "History":
        zeros = torch.zeros(batch, 1, dtype=torch.int32, device=device)
        return History(zeros, zeros)

    @property
    def batch(self) -> int:
        return self.ends.shape[0]

    @property
    def length(self) -> int:
        return self.ends.shape[1] - 1

    @property
    def device(self) -> torch.device:
        return self.ends.device

    def to(self, device: torch.device) -> "History":
        return History(self.starts.to(device), self.ends.to(device))

    def real(self, first: int = 0) -> Tensor:
        """Return bool [batch, length - first]: which positions from ``first`` on are not padding."""
        return self.ends[:, first + 1 :] > self.ends[:, first:-1]

    def numbers(self, count: int) -> Tensor:
        """Return int32 [batch, count]: the number of each of the last positions in its document."""
        last = slice(1 + self.length - count, None)
        return self.ends[:, last] - self.starts[:, last] - 1

    def extend(self, count: int, real: Tensor | None, opens: Tensor | None) -> "History":
        """Add positions. ``real`` (by default all) and ``opens`` (a document) are bool [batch, count]."""
        if self.length + count > MAX_LENGTH:
            raise ValueError(
                f"a sequence must have at most {MAX_LENGTH} tokens, got {self.length} cached and "
                f"{count} new; truncate the cache or start a new one"
            )
        if real is None:
            real = self.ends.new_ones(self.batch, count, dtype=torch.bool)
        ends = self.ends[:, -1:] + real.cumsum(1, dtype=torch.int32)
        starts = self.starts[:, -1:].expand_as(ends)
        if opens is not None:
            starts = torch.where(opens & real, ends - 1, starts).cummax(1).values
        return History(torch.cat([self.starts, starts], 1), torch.cat([self.ends, ends], 1))

    def truncate(self, length: int) -> "History":
        return History(self.starts[:, : 1 + length], self.ends[:, : 1 + length])

    def select(self, rows: Tensor) -> "History":
        return History(self.starts[rows], self.ends[rows])

"""Pooling each group of ``ratio`` tokens into one row, however the tokens are split into calls.

A document's tokens form groups from its start. A group is pooled in the call that brings its last token, from
what a ``Tail`` has kept of its members. The row lies in the page of that last token, so whatever copies,
shares or drops a page of tokens does the same to their pooled rows.

    columns      0 1 2 3 | 4 5 6 7 | 8 9        ratio 4, with a second document from column 6
    documents    a a a a   a a b b   b b
    pooled rows        0             2          b's first group ends at column 9
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_attn.batch import PAGE_SIZE, Batch, Group, finished_blocks, slots_of
from sparse_attn.cache import Buffers, BufferSpec
from sparse_attn.modules.layer import Attention


def page_rows(ratio: int) -> int:
    """Return the pooled rows in a page: one for each stretch of columns in which only one group can end."""
    return max(1, PAGE_SIZE >> (ratio.bit_length() - 1))


class Tail(Attention):
    """The second cache of a layer. Only its latest tokens are read, so a ring of pages can hold it.

    Args:
        layer_idx: The layer's number.
        size: How many tokens must stay, a query's own included.
        widths: By name, the channels of what is kept of each.
    """

    stamp = "a layer's tail"

    def __init__(self, layer_idx: int, size: int, widths: dict[str, int]) -> None:
        self.layer_idx, self.size, self.widths = layer_idx, size, widths

    @property
    def identity(self) -> str:
        return f"the tail of layer {self.layer_idx}"

    def cache_spec(
        self, kv_cache: str = "auto", *, dtype: Any = None, device: Any = None
    ) -> dict[str, BufferSpec]:
        dtype = self._attention_dtype(dtype, torch.device(device))
        return {name: BufferSpec((width,), dtype) for name, width in self.widths.items()}


class FinishedGroups(NamedTuple):
    """The n groups that a call may finish, over all of its batch. Some are spare: see ``FinishedBlocks``.

    Args:
        rows: Their pooled rows, as if those were tokens: the slot of each, or -1 for a spare one, and as its
            position the number of the group's first token in its document.
        members: [n, span], the slots in the tail of the tokens that each pools.
        tokens: [n, ratio], those of its own tokens among the layer's latents; -1 for a spare one.
    """

    rows: Batch
    members: Tensor
    tokens: Tensor

    @classmethod
    def of(cls, batch: Batch, tail_batch: Batch, ratio: int, span: int) -> "FinishedGroups":
        parts, groups, first = [], [], 0
        for group, tail_group in zip(batch.groups, tail_batch.groups, strict=True):
            _, starts, ends, columns, slots, rows = finished_blocks(
                batch, group, ratio, span, page_rows(ratio)
            )
            parts.append((rows, starts, ends, slots_of(columns, tail_group.page_table), slots[:, -ratio:]))
            groups.append(replace(group, tokens=slice(first, first + len(rows))))
            first += len(rows)
        rows, starts, ends, members, tokens = map(torch.cat, zip(*parts, strict=True))
        as_tokens = Batch(ends - starts - ratio, rows, starts, ends, tuple(groups))
        return cls(as_tokens, members, tokens.where(rows[:, None] >= 0, -1))


@dataclass(frozen=True)
class Pooling:
    """One layer's pooling in one call.

    Args:
        groups: Those that the call finishes.
        batch: The call, as the tail sees it.
        tail: The tail's buffers.
        backend: Handed to the ops.
    """

    groups: FinishedGroups
    batch: Batch
    tail: Buffers
    backend: str

    def members(self, name: str, states: Tensor) -> Tensor:
        """Keep the new tokens' ``states`` [..., C]. Return [n, span, C], those of each group's members."""
        self.tail.write(name, self.batch.slots, states.flatten(0, -2), self.backend)
        return self.tail[name].flatten(0, 1)[self.groups.members].to(states.dtype)


class ScratchTail(Buffers):
    """A tail of so many ``pages`` for one call, which must bring all tokens of its sequences."""

    def __init__(self, pages: int) -> None:
        super().__init__()
        self._room = pages

    def write(self, name: str, slots: Tensor, rows: Tensor, backend: str) -> None:
        self._tensors[name] = rows.new_zeros(self._room, PAGE_SIZE, rows.shape[1])
        super().write(name, slots, rows, backend)


def softmax_pool(values: Tensor, logits: Tensor) -> Tensor:
    """Average ``values`` [n, span, C] over their second axis, with a softmax for each channel."""
    weights = logits.softmax(1, dtype=torch.promote_types(logits.dtype, torch.float32))
    return (values * weights.to(values.dtype)).sum(1).to(values.dtype)


def every_row(batch: Batch, group: Group, ratio: int) -> Tensor:
    """Return int32 [tokens, k]: the slots of all pooled rows that each query sees, and then -1."""
    starts, ends = batch.starts[group.tokens, None], batch.ends[group.tokens, None]
    last = starts + torch.arange(
        ratio - 1, max(ratio, group.length), ratio, dtype=torch.int32, device=ends.device
    )
    seen = last < ends
    return (slots_of(last * seen, group.page_table) // (PAGE_SIZE // page_rows(ratio))).where(seen, -1)


def in_rows(batch: Batch, ratio: int) -> Batch:
    """Return ``batch`` with windows and lengths that count pooled rows. ``ratio`` must divide a page."""
    starts = (batch.starts + (ratio - 1)) // ratio
    groups = tuple(replace(group, length=group.length // ratio) for group in batch.groups)
    return Batch(batch.positions, batch.slots, starts, starts + (batch.ends - batch.starts) // ratio, groups)

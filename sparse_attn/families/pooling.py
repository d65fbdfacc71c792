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

from sparse_attn.batch import PAGE_SIZE, Batch, Group, slots_of
from sparse_attn.cache import Buffers, BufferSpec
from sparse_attn.modules.layer import Attention
from sparse_attn.ops.cache import store_rows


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


class Finished(NamedTuple):
    """The n groups that a call may finish. Counting them would wait for the GPU, so some are spare.

    Args:
        rows: Their pooled rows, as if those were tokens: the slot of each, or -1 for a spare one, and as its
            position the number of the group's first token in its document.
        members: [n, span], the slots of its tokens in the tail.
        tokens: [n, ratio], those of its own tokens among the layer's latents; -1 for a spare one.
    """

    rows: Batch
    members: Tensor
    tokens: Tensor


def finished_groups(batch: Batch, tail_batch: Batch, ratio: int, span: int) -> Finished:
    """Find them. Each pools its latest ``span`` tokens; before its document, the first one stands in."""
    parts, groups, first = [], [], 0
    for group, tail_group in zip(batch.groups, tail_batch.groups, strict=True):
        starts, ends = (
            bound[group.tokens].view(-1, group.new_tokens) for bound in (batch.starts, batch.ends)
        )
        ends = ends.where((ends - starts) % ratio == 0, 0)  # padding has 0 already
        if group.new_tokens > 1:
            ends, which = ends.topk(-(-group.new_tokens // ratio))
            starts = starts.gather(1, which)
        starts, ends = starts.reshape(-1, 1), ends.reshape(-1, 1)
        columns = (ends + torch.arange(-span, 0, device=ends.device)).maximum(starts)
        tokens = slots_of(columns[:, -ratio:].contiguous(), group.page_table).where(ends > 0, -1)
        slots = tokens[:, -1] // (PAGE_SIZE // page_rows(ratio))
        parts.append((slots, starts[:, 0], ends[:, 0], slots_of(columns, tail_group.page_table), tokens))
        groups.append(replace(group, tokens=slice(first, first + len(slots))))
        first += len(slots)
    slots, starts, ends, members, tokens = (
        parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
    )
    return Finished(Batch(ends - starts - ratio, slots, starts, ends, tuple(groups)), members, tokens)


@dataclass(frozen=True)
class Pooling:
    """One layer's pooling in one call.

    Args:
        groups: Those that the call finishes.
        batch: The call, as the tail sees it.
        buffers: The tail's. A call that brings all tokens of its sequences can give a number of pages
            instead, to be used once.
        backend: Handed to the ops.
    """

    groups: Finished
    batch: Batch
    buffers: Any
    backend: str

    def members(self, name: str, states: Tensor) -> Tensor:
        """Keep the new tokens' ``states`` [..., C]. Return [n, span, C], those of each group's members."""
        rows, slots = states.flatten(0, -2), self.batch.slots
        if isinstance(self.buffers, Buffers):
            self.buffers.write(name, slots, rows, self.backend)
            pages = self.buffers[name]
        else:
            pages = store_rows(
                rows, slots, rows.new_zeros(self.buffers, PAGE_SIZE, rows.shape[1]), self.backend
            )
        return pages.flatten(0, 1)[self.groups.members].to(states.dtype)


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

"""Everything about a call that is the same in every layer: chunks, windows, cache slots and rotations.

A model makes one plan a forward pass. Making it reads no tensor's values, so it never waits for the GPU.
"""

import functools
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor

from sparse_attn.cache import PagedCache
from sparse_attn.cache.history import History
from sparse_attn.cache.pages import PAGE_SIZE, page_table, slots_of, write_by_group
from sparse_attn.config import LayerConfig
from sparse_attn.gates.selection import TILE
from sparse_attn.layout import FP8
from sparse_attn.modules.rope import Rotation

CHUNK_TOKENS = 4096
CHUNK_PICKS = 1 << 24  # a large budget shortens the chunks, so that their indices stay this few

_Cache = TypeVar("_Cache", bound=PagedCache)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


@dataclass(frozen=True)
class Chunk:
    """Some consecutive positions of every row, as T tokens in row-major order."""

    span: slice  # of the call's positions
    length: int  # of the sequences so far, this chunk included
    seq: int  # the number of positions in the whole call
    starts: Tensor  # int32 [T]: a token sees the columns from here...
    ends: Tensor  # ...up to here; padding sees none
    slots: Tensor  # int64 [T]: where a token is stored
    page_table: Tensor
    rotation: Rotation
    history: History  # at the end of the whole call

    def tokens(self, x: Tensor) -> Tensor:
        """Return this chunk's part of ``x`` [batch, seq, n] as [T, n]."""
        return x[:, self.span].flatten(0, 1)

    def store(self, cache: PagedCache, name: str, values: Tensor) -> Tensor:
        """Write one of ``values`` for each token into the cache's pool ``name``, and return the pool."""
        if values.dtype == FP8:  # which has no index_copy
            return self.store(cache, name, values.view(torch.uint8)).view(FP8)
        return cache.write(name, values, self.slots, self.history)

    def store_by_group(self, cache: PagedCache, name: str, values: Tensor) -> Tensor:
        """Like ``store``, for narrow FP8 ``values`` [T, G, C] that are read a group at a time."""
        pool = cache.pool(name, values[:, 0].view(torch.uint8), self.history, values.shape[1] * PAGE_SIZE)
        return write_by_group(pool, *self._places, values).view(FP8)

    @cached_property
    def _places(self) -> tuple[Tensor, Tensor]:
        return self.slots // PAGE_SIZE, self.slots % PAGE_SIZE

    def window_slots(self) -> Tensor:
        """Return int32 [T, length]: the slot of every token that each token sees, then -1."""
        return self._slots_at(torch.arange(self.length, dtype=torch.int32, device=self.ends.device))

    def block_slots(self, blocks: Tensor, block_size: int) -> Tensor:
        """Return int32 [T, n * block_size]: the slots that a token sees in its ``blocks`` [T, n], or -1."""
        within = torch.arange(block_size, dtype=torch.int32, device=blocks.device)
        return self._slots_at(torch.add(within, blocks[..., None], alpha=block_size).flatten(1))

    def _slots_at(self, offsets: Tensor) -> Tensor:
        columns = self.starts[:, None] + offsets
        slots = slots_of(columns.clamp(0, self.length - 1).view(self.history.batch, -1), self.page_table)
        return slots.view_as(columns).masked_fill_((offsets < 0) | (columns >= self.ends[:, None]), -1)


@dataclass
class Plan:
    """A call, whose tokens are the last ``seq`` positions of ``history``."""

    history: History
    seq: int
    rotation: Rotation  # of all the call's tokens, in row-major order
    _splits: dict[int, list[Chunk]] = field(default_factory=dict)

    @functools.cached_property
    def is_plain_prompt(self) -> bool:
        """Whether each row is one whole document, without padding. Finding out may wait for the GPU."""
        history = self.history
        return history.length == self.seq and bool((history.ends - history.starts)[:, -1].eq(self.seq).all())

    def chunks(self, picks: int) -> list[Chunk]:
        """Split the call for a layer that holds a list of ``picks`` indices for each token."""
        step = max(1, min(CHUNK_TOKENS, CHUNK_PICKS // max(1, picks)) // max(1, self.history.batch))
        return self.split(step // TILE * TILE or step)  # a tile of queries stays in one chunk

    def split(self, step: int) -> list[Chunk]:
        """Return chunks of ``step`` positions."""
        seq = self.seq if self.history.batch else 0
        step = max(1, min(step, seq))
        if step not in self._splits:
            spans = (slice(first, min(first + step, seq)) for first in range(0, seq, step))
            self._splits[step] = [self._chunk(span) for span in spans]
        return self._splits[step]

    def _chunk(self, span: slice) -> Chunk:
        history, batch = self.history, self.history.batch
        past = history.length - self.seq
        length = past + span.stop
        own = slice(1 + past + span.start, 1 + length)
        real = history.truncate(length).real(past + span.start)
        table = page_table(batch, length, real.device)
        # A row with padding has fewer tokens than positions, so its last column is free to take the padding.
        columns = torch.where(real, history.ends[:, own] - 1, length - 1)
        return Chunk(
            span=span,
            length=length,
            seq=self.seq,
            starts=(history.starts[:, own] * real).flatten(),
            ends=(history.ends[:, own] * real).flatten(),
            slots=slots_of(columns, table).flatten().long(),
            page_table=table,
            rotation=self.rotation.part(lambda rows: rows.unflatten(0, (batch, -1))[:, span].flatten(0, 1)),
            history=history,
        )


def plan_call(
    config: LayerConfig, x: Tensor, cache: PagedCache, mask: Tensor | None, position_ids: Tensor | None
) -> Plan:
    """Check the arguments of a layer that is called on its own, and plan the call."""
    check_states("x", x, config.hidden_size)
    batch, seq = x.shape[:2]
    if mask is None:
        real = x.new_ones(batch, seq, dtype=torch.bool)
    else:
        real = per_token("mask", mask, batch, seq, x.device, (torch.bool, *_INTEGERS)).bool()
    if position_ids is None:
        history = cache.begin(batch, x.device).extend(real)
        new = slice(1 + cache.length, None)
        position_ids = history.ends[:, new] - history.starts[:, new] - 1
    else:
        position_ids = per_token("position_ids", position_ids, batch, seq, x.device)
        history = cache.begin(batch, x.device).extend(real, restarts(position_ids, real))
    return Plan(history, seq, Rotation.at(position_ids, config))


def own_cache(cache: _Cache | None, kind: type[_Cache]) -> _Cache:
    """Return the caller's ``cache``, or without one a cache for this call alone."""
    if cache is not None and not isinstance(cache, kind):
        raise ValueError(f"cache must be a {kind.__name__}, got {type(cache).__name__}")
    return kind() if cache is None else cache


def restarts(position_ids: Tensor, real: Tensor) -> Tensor:
    """Return which tokens open a document: the real ones at position 0."""
    return (position_ids == 0) & real


def per_token(
    name: str,
    values: Tensor,
    batch: int,
    seq: int,
    device: torch.device,
    dtypes: tuple[torch.dtype, ...] = _INTEGERS,
) -> Tensor:
    """Return ``values``, which may be one row for the whole batch, as [batch, seq] on ``device``."""
    if not isinstance(values, Tensor) or values.shape not in ((batch, seq), (1, seq)):
        got = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise ValueError(f"{name} must be a tensor [{batch}, {seq}], an entry for each new token, got {got}")
    if values.dtype not in dtypes:
        raise ValueError(f"{name} must hold integers, got {values.dtype}; pass {name}.long()")
    return values.to(device).expand(batch, seq)


def empty_output(x: Tensor) -> Tensor:
    """Return room for a layer's output, in the dtype that its last projection gives."""
    kind = x.device.type
    return x.new_empty(
        x.shape, dtype=torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
    )


def check_states(name: str, states: Tensor, width: int) -> None:
    if not isinstance(states, Tensor):
        raise ValueError(f"{name} must be a tensor, got {type(states).__name__}")
    if states.ndim != 3 or states.shape[2] != width or not states.is_floating_point():
        raise ValueError(
            f"{name} must be a floating tensor [batch, seq, {width}], got {states.dtype} {list(states.shape)}"
        )

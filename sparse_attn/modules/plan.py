"""Everything about a call that is the same in every layer: chunks, windows, cache slots and rotations.

A model makes one plan a forward pass. Making it reads no tensor's values, so it never waits for the GPU.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor

from sparse_attn.cache import PagedCache
from sparse_attn.cache.fixed import Advance
from sparse_attn.cache.history import History
from sparse_attn.cache.paged import Extent
from sparse_attn.cache.pages import PAGE_SIZE, page_table, slots_of, write_by_group
from sparse_attn.cache.step import Rows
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
    length: int  # of the sequences so far, this chunk included; in a step of a static cache, its capacity
    seq: int  # the number of positions in the whole call
    starts: Tensor  # int32 [T]: a token sees the columns from here...
    ends: Tensor  # ...up to here; padding sees none
    slots: Tensor  # int64 [T]: where a token is stored
    page_table: Tensor
    rotation: Rotation
    history: Extent  # at the end of the whole call
    _places: list[Tensor] = field(default_factory=list)  # the slots' pages and offsets, once needed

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
        if values.shape[1] == 1:
            return self.store(cache, name, values[:, 0])[:, :, None]
        if not self._places:
            self._places.extend([self.slots // PAGE_SIZE, self.slots % PAGE_SIZE])
        pool = cache.pool(name, values[:, 0].view(torch.uint8), self.history, values.shape[1] * PAGE_SIZE)
        return write_by_group(pool, self._places[0], self._places[1], values).view(FP8)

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

    history: Extent
    seq: int
    rotation: Rotation  # of all the call's tokens, in row-major order
    plain: bool | None = None  # whether the new tokens are one document without padding, if that is known
    _splits: dict[tuple[int, int], list[Chunk]] = field(default_factory=dict)

    def is_plain_prompt(self) -> bool:
        """Whether each row is one whole document, without padding. Finding out may wait for the GPU."""
        history = self.history
        if isinstance(history, Advance) or history.length != self.seq:
            return False
        if isinstance(history, Rows):  # none is longer than its new tokens
            return True
        if self.plain is None:
            self.plain = bool((history.ends - history.starts)[:, -1].eq(self.seq).all())
        return self.plain

    def chunks(self, picks: int, head: int = 0) -> list[Chunk]:
        """Split the call for a layer that holds a list of ``picks`` indices for each token."""
        return self.split(self._step(min(CHUNK_TOKENS, CHUNK_PICKS // max(1, picks))), head)

    def dense_head(self, most: int, fewest: int) -> int:
        """Return how many positions, ``fewest`` or more, make a plain prompt of ``most`` at most."""
        most = min(most, self._step(CHUNK_TOKENS))
        head = self.seq if self.seq <= most else most // TILE * TILE
        return head if head >= fewest and self.is_plain_prompt() else 0

    def split(self, step: int, head: int = 0) -> list[Chunk]:
        """Return chunks of ``step`` positions, after one of ``head`` positions."""
        seq = self.seq if self.history.batch else 0
        step = max(1, min(step, seq))
        if (step, head) not in self._splits:
            cuts = sorted({0, *range(min(head, seq), seq, step), seq})
            self._splits[step, head] = [self._chunk(slice(*span)) for span in pairwise(cuts)]
        return self._splits[step, head]

    def join(self, x: Tensor, parts: Iterable[tuple[Chunk, Tensor]]) -> Tensor:
        """Return a layer's output for ``x``, from each chunk's [T, hidden]."""
        if self.seq == 1 and len(x):
            ((_, part),) = parts
            return part[:, None]
        y, recorded = x.new_empty(x.shape, dtype=output_dtype(x)), []
        for chunk, part in parts:
            if part.requires_grad:  # a write in place would copy all of y's gradient for each chunk
                recorded.append(part.unflatten(0, (len(x), -1)))
            else:
                y[:, chunk.span] = part.unflatten(0, (len(x), -1))
        return torch.cat(recorded, 1).to(y.dtype) if recorded else y

    def _step(self, tokens: int) -> int:
        step = max(1, tokens // max(1, self.history.batch))
        return step // TILE * TILE or step  # a tile of queries stays in one chunk

    def _chunk(self, span: slice) -> Chunk:
        history, batch = self.history, self.history.batch
        if isinstance(history, Advance):
            starts, ends = history.windows
            places = history.slots, history.page_table
            return Chunk(
                span,
                history.length,
                1,
                starts,
                ends,
                *places,
                self.rotation.spoiled(history.overflow),
                history,
            )
        past = history.length - self.seq
        length = past + span.stop
        if isinstance(history, Rows):
            table, ends = history.page_table, history.ends[:, span]
            starts, columns = torch.zeros_like(ends), ends - 1
        else:
            own = slice(1 + past + span.start, 1 + length)
            real = history.truncate(length).real(past + span.start)
            table = page_table(batch, length, real.device)
            starts, ends = history.starts[:, own] * real, history.ends[:, own] * real
            # A row with padding has fewer tokens than positions, so its last column is free to take that.
            columns = torch.where(real, ends - 1, length - 1)
        return Chunk(
            span=span,
            length=length,
            seq=self.seq,
            starts=starts.flatten(),
            ends=ends.flatten().contiguous(),
            slots=slots_of(columns, table).flatten().long(),
            page_table=table,
            rotation=self.rotation.part(lambda rows: rows.unflatten(0, (batch, -1))[:, span].flatten(0, 1)),
            history=history,
        )


def tokens_of(chunks: list[Chunk], x: Tensor) -> Iterator[tuple[Chunk, Tensor]]:
    """Yield each of a call's ``chunks`` with its part of ``x`` [batch, seq, n], as [T, n]."""
    if len(chunks) > 1 and x.requires_grad:  # each slice would get a gradient as large as x
        parts = x.split([chunk.span.stop - chunk.span.start for chunk in chunks], 1)
        return zip(chunks, (part.flatten(0, 1) for part in parts), strict=True)
    return ((chunk, chunk.tokens(x)) for chunk in chunks)


def plan_call(
    config: LayerConfig,
    backend: str,
    x: Tensor,
    cache: PagedCache,
    mask: Tensor | None,
    position_ids: Tensor | None,
) -> Plan:
    """Check the arguments of a layer that is called on its own, and plan the call."""
    check_states("x", x, config.hidden_size)
    batch, seq = x.shape[:2]
    real = None
    if mask is not None:
        real = per_token("mask", mask, batch, seq, x.device, (torch.bool, *_INTEGERS)).bool()
    opens = None
    if position_ids is not None:
        position_ids = per_token("position_ids", position_ids, batch, seq, x.device)
        opens = position_ids == 0
    history: History | Advance
    if (fixed := cache.steps_in_place(batch, seq, x.device)) is not None:
        history = fixed.advance(real, opens, backend)
    else:
        history = cache.begin(batch, seq, x.device).extend(seq, real, opens)
    if position_ids is None:
        position_ids = history.numbers(seq)
    rotation = Rotation.at(position_ids, config)
    return Plan(history, seq, rotation, plain=True if real is None and opens is None else None)


def own_cache(cache: _Cache | None, kind: type[_Cache]) -> _Cache:
    """Return the caller's ``cache``, or without one a cache for this call alone."""
    if cache is not None and not isinstance(cache, kind):
        raise ValueError(f"cache must be a {kind.__name__}, got {type(cache).__name__}")
    return kind() if cache is None else cache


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


def output_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype that a layer's last projection gives."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if not x.is_meta and torch.is_autocast_enabled(kind) else x.dtype


def check_states(name: str, states: Tensor, width: int) -> None:
    if not isinstance(states, Tensor):
        raise ValueError(f"{name} must be a tensor, got {type(states).__name__}")
    if states.ndim != 3 or states.shape[2] != width or not states.is_floating_point():
        raise ValueError(
            f"{name} must be a floating tensor [batch, seq, {width}], got {states.dtype} {list(states.shape)}"
        )

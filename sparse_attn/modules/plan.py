"""Everything about a call that is the same in every layer: chunks, windows, cache slots and rotations.

A model makes one plan a forward pass. Making it reads no tensor's values, so it never waits for the GPU.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from sparse_attn.cache import LatentCache
from sparse_attn.cache.history import History
from sparse_attn.cache.pages import page_table, slots_of
from sparse_attn.config import SparseMLAConfig
from sparse_attn.modules.rope import Rotation

CHUNK_TOKENS = 4096
CHUNK_PICKS = 1 << 24  # a large budget shortens the chunks, so that their indices stay this few

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


@dataclass(frozen=True)
class Chunk:
    """Some consecutive positions of every row, as T tokens in row-major order."""

    span: slice  # of the call's positions
    length: int  # of the sequences so far, this chunk included
    starts: Tensor  # int32 [T]: a token sees the columns from here...
    ends: Tensor  # ...up to here; padding sees none
    slots: Tensor  # int64 [T]: where a token is stored
    page_table: Tensor
    rotation: Rotation
    history: History  # at the end of the whole call

    def tokens(self, x: Tensor) -> Tensor:
        """Return this chunk's part of ``x`` [batch, seq, n] as [T, n]."""
        return x[:, self.span].flatten(0, 1)

    def store(self, cache: LatentCache, name: str, values: Tensor) -> Tensor:
        """Write one of ``values`` for each token into the cache's pool ``name``, and return the pool."""
        return cache.write(name, values, self.slots, self.history)

    def window_slots(self) -> Tensor:
        """Return int32 [T, length]: the slot of every token that each token sees, then -1."""
        columns = self.starts[:, None] + torch.arange(self.length, dtype=torch.int32, device=self.ends.device)
        slots = slots_of(columns.clamp(max=self.length - 1).view(self.history.batch, -1), self.page_table)
        return slots.view_as(columns).masked_fill_(columns >= self.ends[:, None], -1)


def plan_chunks(config: SparseMLAConfig, history: History, positions: Tensor) -> list[Chunk]:
    """Split the last ``seq`` positions of ``history``, whose RoPE ``positions`` are [batch, seq]."""
    batch, seq = positions.shape
    if not batch or not seq:
        return []
    past = history.length - seq
    real, starts, ends = history.real(past), history.starts[:, -seq:], history.ends[:, -seq:]
    step = max(1, min(CHUNK_TOKENS, CHUNK_PICKS // min(config.index_topk, history.length)) // batch)

    def chunk(span: slice) -> Chunk:
        length = past + span.stop
        table = page_table(batch, length, positions.device)
        # A row with padding has fewer tokens than positions, so its last column is free to take the padding.
        columns = torch.where(real[:, span], ends[:, span] - 1, length - 1)
        return Chunk(
            span=span,
            length=length,
            starts=(starts[:, span] * real[:, span]).flatten(),
            ends=(ends[:, span] * real[:, span]).flatten(),
            slots=slots_of(columns, table).flatten().long(),
            page_table=table,
            rotation=Rotation.at(positions[:, span], config),
            history=history,
        )

    return [chunk(slice(first, min(first + step, seq))) for first in range(0, seq, step)]


def plan_call(
    config: SparseMLAConfig, x: Tensor, cache: LatentCache, mask: Tensor | None, position_ids: Tensor | None
) -> tuple[History, list[Chunk]]:
    """Check the arguments of a layer that is called on its own; return the new history and the chunks."""
    check_states("x", x, config.hidden_size)
    if not isinstance(cache, LatentCache):
        raise ValueError(f"cache must be a LatentCache, got {type(cache).__name__}")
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
    return history, plan_chunks(config, history, position_ids)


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


def check_states(name: str, states: Tensor, width: int) -> None:
    if not isinstance(states, Tensor):
        raise ValueError(f"{name} must be a tensor, got {type(states).__name__}")
    if states.ndim != 3 or states.shape[2] != width or not states.is_floating_point():
        raise ValueError(
            f"{name} must be a floating tensor [batch, seq, {width}], got {states.dtype} {list(states.shape)}"
        )

"""The interface of all selectors, and the two that score nothing: dense attention and a sliding window."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_attn import ops
from sparse_attn.batch import MAX_LENGTH, PAGE_SIZE, Batch, Group, Plan, in_order
from sparse_attn.cache import Buffers, BufferSpec
from sparse_attn.ops.cache import block_slots

DENSE_BLOCK = 128  # dense attention over a cache is block-sparse attention with every block listed


class Inputs(NamedTuple):
    """What a layer shows its selector of the new tokens.

    Args:
        keys: [T, groups, width], after RoPE and already stored.
        read_keys: From slots [n] to the keys that are stored there.
        indices: Where the layers of one forward pass leave indices for each other.
        index: In a layer with an indexer, ``Indexer.prepare`` for these tokens.
    """

    keys: Tensor
    read_keys: Callable[[Tensor], Tensor]
    indices: Any = None
    index: Any = None


class Blocks(NamedTuple):
    """A selection of blocks.

    Args:
        blocks: int32 [tokens, lists, n], ascending and then -1.
        size: The tokens in a block.
        starts: int32 [tokens], the column at which each query's block 0 begins.
        whole: Whether each query lists its whole window from there on, so that the lists need no reading.
    """

    blocks: Tensor
    size: int
    starts: Tensor
    whole: bool = False

    def to_slots(self, batch: Batch, group: Group, backend: str = "auto") -> Tensor:
        """Return int32 [tokens, k]: the slots that each query sees in its first list, or -1."""
        return _slots(self.blocks, self.size, group.length, backend, **self.windows(batch, group))

    def windows(self, batch: Batch, group: Group) -> dict[str, Tensor]:
        return batch.windows(group) | {"starts": self.starts}


class Strata(NamedTuple):
    """A stratified sample of blocks.

    A layer attends to all strata in one call, as if each were further sequences, and merges the results.

    Args:
        blocks: int32 [strata, tokens, lists, n], ascending and then -1.
        size: The tokens in a block.
        log_weights: float32 [strata, tokens], of how many blocks each listed one stands for.
    """

    blocks: Tensor
    size: int
    log_weights: Tensor

    def repeat(self, rows: Tensor) -> Tensor:
        """Return ``rows``, of queries or of sequences, once for each stratum."""
        return torch.cat([rows] * len(self.blocks))

    def to_slots(self, batch: Batch, group: Group, backend: str = "auto") -> Tensor:
        return _slots(
            self.blocks.flatten(0, 1), self.size, group.length, backend, **self.windows(batch, group)
        )

    def windows(self, batch: Batch, group: Group) -> dict[str, Tensor]:
        return {name: self.repeat(rows) for name, rows in batch.windows(group).items()}

    def merge(self, out: Tensor, lse: Tensor, backend: str) -> tuple[Tensor, Tensor]:
        """Turn the results of the repeated queries into those of the queries."""
        outs, lses = (rows.unflatten(0, self.log_weights.shape) for rows in (out, lse))
        return ops.merge_attention(outs, lses + self.log_weights[..., None], backend=backend)


class Tokens(NamedTuple):
    """A selection of single tokens, which MLA can attend to.

    Args:
        slots: int32 [tokens, k], padded with -1.
    """

    slots: Tensor

    def to_slots(self, batch: Batch, group: Group, backend: str = "auto") -> Tensor:
        return self.slots


Chosen = Blocks | Strata | Tokens


class Selector:
    """Decides what each query reads. A layer calls ``update`` once, and then selects for each group.

    A kind of your own overrides ``dense_up_to`` and ``choose``, and ``cache_spec`` and ``update`` if it keeps
    something for each token. It must be causal. It holds no module, so it stays out of ``state_dict()``.
    """

    stamp = "a layer without gate or indexer"  # a cache can be continued only under the same stamp
    block_size = DENSE_BLOCK  # the tokens that an entry of a list stands for
    mixes = False  # whether decode steps and padded pieces of prompts may come to ``choose`` in one group
    samples = False  # whether ``choose`` may return ``Strata``, whose lists are mostly padding

    def __repr__(self) -> str:
        return type(self).__name__

    def cache_spec(self, dtype: torch.dtype) -> dict[str, BufferSpec]:
        """Describe the buffers that it needs beside the layer's.

        Args:
            dtype: That of the layer's keys.

        Returns:
            Each buffer's spec, by its name.
        """
        return {}

    def dense_up_to(self, group: Group) -> int:
        """Tell up to where it leaves nothing out.

        Args:
            group: The queries.

        Returns:
            The longest context that they read whole.
        """
        raise NotImplementedError

    def entries(self, group: Group) -> int:
        """Return the most entries in one query's lists. Long lists make the layer take shorter chunks."""
        return -(-group.length // self.block_size)

    def chunk_size(self, group: Group, room: int) -> int:
        """Return how many queries to select for at once, if their lists may have ``room`` entries."""
        return max(1, room // self.entries(group))

    def update(self, inputs: Inputs, batch: Batch, buffers: Buffers) -> Any:
        """Store what later queries need of the new tokens.

        Args:
            inputs: What the layer shows of them.
            batch: Describes them.
            buffers: The layer's, with those of ``cache_spec``.

        Returns:
            Any state that ``choose`` needs.
        """

    def arrange(self, batch: Batch, tile: int) -> Plan:
        """Return the groups to select for: if it ``mixes``, the small ones as one, in tiles of ``tile``."""
        return batch.tiled(tile) if self.mixes else in_order(batch)

    def select(self, q: Tensor, state: Any, batch: Batch, group: Group, buffers: Buffers) -> Chosen:
        """Return every block of a short context, and otherwise what ``choose`` does."""
        if group.length <= self.dense_up_to(group):
            return every_block(group.length, batch.starts[group.tokens])
        return self.choose(q, state, batch, group, buffers)

    def choose(self, q: Tensor, state: Any, batch: Batch, group: Group, buffers: Buffers) -> Chosen:
        """Select in a context that is longer than ``dense_up_to``.

        Args:
            q: [tokens, heads, width], the group's queries.
            state: What ``update`` returned.
            batch: Has their windows.
            group: One of its groups, or a chunk of one.
            buffers: As for ``update``.

        Returns:
            What each query attends to.
        """
        raise NotImplementedError


class Dense(Selector):
    """Every query reads its whole window."""

    mixes = True

    def dense_up_to(self, group: Group) -> int:
        return MAX_LENGTH


class SlidingWindow(Selector):
    """Every query reads the latest tokens.

    Args:
        size: How many, its own included.
    """

    mixes = True

    def __init__(self, size: int) -> None:
        self.size = size

    def __repr__(self) -> str:
        return f"SlidingWindow({self.size})"

    def dense_up_to(self, group: Group) -> int:
        return self.size

    def entries(self, group: Group) -> int:
        return -(-min(self.size, group.length) // self.block_size)

    def choose(self, q: Tensor, state: Any, batch: Batch, group: Group, buffers: Buffers) -> Blocks:
        starts = batch.starts[group.tokens].maximum(batch.ends[group.tokens] - self.size)
        return every_block(self.size, starts)


def _slots(
    blocks: Tensor, size: int, length: int, backend: str, *, starts: Tensor, ends: Tensor, page_table: Tensor
) -> Tensor:
    room = min(length, page_table.shape[1] * PAGE_SIZE)
    return block_slots(blocks[:, 0], size, starts, ends, page_table, PAGE_SIZE, room, backend)


def every_block(length: int, starts: Tensor) -> Blocks:
    """Return the ``length`` columns from each of ``starts``, in one list for all heads."""
    blocks = torch.arange(-(-length // DENSE_BLOCK), dtype=torch.int32, device=starts.device)
    return Blocks(blocks.expand(len(starts), 1, -1), DENSE_BLOCK, starts, whole=True)

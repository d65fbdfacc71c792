"""Everything that a layer needs to know about a call, as plain tensors.

A cache is cut into *pages* of 64 tokens. A sequence's *page table* lists its pages in order, so its token
number ``c``, its *column*, is at *slot* ``table[c // 64] * 64 + c % 64``. A query sees one *window* of
columns, which is how a batch expresses causality, padding and packed documents.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_attn.config import check_count

PAGE_SIZE = 64
TILE = 128  # consecutive queries that can share a selection, and so stay in one chunk
MAX_LENGTH = 1 << 24  # float32 RoPE angles tell positions apart up to here

_PADDING = {"positions": 0, "slots": -1, "starts": 0, "ends": 0}  # a padding token's entry in each tensor


@dataclass(frozen=True)
class Group:
    """Sequences that bring equally many new tokens, which the kernels serve in one launch.

    Args:
        tokens: Their part of the batch's tokens, one sequence after the other.
        page_table: int32 [sequences, pages], with a page for every column that a query sees.
        length: An upper bound on each sequence's length, its new tokens included.
        prompts: Whether each sequence's new tokens are all that it has, without padding or packing. Short
            prompts then take PyTorch's dense attention.
        chunked: Whether these are only some of the tokens that the sequences bring.
    """

    tokens: slice
    page_table: Tensor
    length: int
    prompts: bool = False
    chunked: bool = False

    @property
    def size(self) -> int:
        """The number of its tokens."""
        return self.tokens.stop - self.tokens.start

    @property
    def new_tokens(self) -> int:
        """The number of tokens that each sequence brings."""
        return self.size // len(self.page_table)

    @property
    def decoding(self) -> bool:
        """Whether each sequence brings one token in this call."""
        return self.new_tokens == 1 and not self.chunked

    def chunks(self, most: int, head: int = 0) -> Iterator["Group"]:
        """Cut the group into groups of at most ``most`` tokens: whole sequences, or parts of one.

        Args:
            most: The most tokens in a chunk.
            head: The size of each sequence's first chunk, if it is not 0.

        Returns:
            The chunks, in the order of their tokens.
        """
        new, first = self.new_tokens, self.tokens.start
        if new <= most and head in (0, new):
            if self.size <= most:
                yield self
                return
            for table in self.page_table.split(most // new):
                yield replace(self, tokens=slice(first, first + len(table) * new), page_table=table)
                first += len(table) * new
            return
        cuts = sorted({0, *range(head, new, most // TILE * TILE or most), new})
        for pages in self.page_table:
            for start, stop in pairwise(cuts):
                length = self.length - (new - stop)
                tokens = slice(first + start, first + stop)
                table = pages[: pages_for(length)][None]
                yield Group(tokens, table, length, prompts=self.prompts and not start, chunked=True)
            first += new


@dataclass(frozen=True)
class Batch:
    """The T new tokens of a call. Planners make batches, and so can an engine.

    Args:
        positions: Integer [T], for RoPE.
        slots: int64 [T], where each token is stored; -1 for padding, which is not stored.
        starts: int32 [T], the first column that each query may see.
        ends: int32 [T], one past the last. Padding has ``starts == ends``.
        groups: Together they hold the T tokens, in order.
    """

    positions: Tensor
    slots: Tensor
    starts: Tensor
    ends: Tensor
    groups: tuple[Group, ...]

    def __post_init__(self) -> None:
        bounds = [0, *(group.tokens.stop for group in self.groups)]
        for group, start in zip(self.groups, bounds, strict=False):
            table = group.page_table
            fits = table.ndim == 2 and table.numel() and table.dtype == torch.int32
            if group.tokens.start != start or not fits or group.size < 1 or group.size % len(table):
                raise ValueError(
                    f"a group must begin at token {start}, where the last one ends, with equally many tokens "
                    f"for each row of an int32 page table, got {group.tokens} and "
                    f"{table.dtype} {list(table.shape)}"
                )
        dtypes = {"positions": self.positions.dtype, "slots": torch.int64}
        for name in _PADDING:
            tensor, dtype = getattr(self, name), dtypes.get(name, torch.int32)
            if tensor.shape != (bounds[-1],) or tensor.dtype != dtype:
                raise ValueError(
                    f"{name} must be {dtype} [{bounds[-1]}], an entry for each token of the groups, "
                    f"got {tensor.dtype} {list(tensor.shape)}"
                )

    def __len__(self) -> int:
        return self.slots.shape[0]

    @property
    def length(self) -> int:
        """An upper bound on the length of its longest sequence."""
        return max([0, *(group.length for group in self.groups)])

    @classmethod
    def for_graph(
        cls, sequences: int, length: int, device: torch.device | str, new_tokens: int = 1
    ) -> "Batch":
        """Make a decode step of padding, whose tensors a CUDA graph can read at every replay.

        Args:
            sequences: The most sequences in a step.
            length: The most tokens that a sequence will have.
            device: Where the graph runs.
            new_tokens: How many each sequence brings: more than one to verify drafts.

        Returns:
            A batch to ``fill`` before each replay.
        """
        sequences = check_count("sequences", sequences)
        length = check_count("length", length, 1, MAX_LENGTH)
        tokens = sequences * check_count("new_tokens", new_tokens)
        with torch.inference_mode(False), torch.device(device):
            group = Group(slice(0, tokens), torch.zeros(sequences, pages_for(length)).int(), length)
            positions, starts, ends = (torch.zeros(tokens, dtype=torch.int32) for _ in range(3))
            return cls(positions.long(), torch.full((tokens,), -1), starts, ends, (group,))

    def fits(self, step: "Batch") -> bool:
        """Tell whether this batch, from ``for_graph``, can be filled with another.

        Args:
            step: Any batch.

        Returns:
            Whether its sequences bring as many tokens as these, and are neither more nor longer.
        """
        if len(step.groups) != 1 or step.groups[0].chunked:
            return False
        own, other = self.groups[0], step.groups[0]
        return other.new_tokens == own.new_tokens and len(step) <= len(self) and other.length <= own.length

    def fill(self, step: "Batch") -> None:
        """Copy a decode step into this batch, from ``for_graph``. The remaining tokens become padding.

        Args:
            step: A batch that ``fits``.
        """
        own = self.groups[0]
        if not self.fits(step):
            each = "one token" if own.decoding else f"{own.new_tokens} tokens"
            raise ValueError(
                f"step must bring {each} each for at most {len(own.page_table)} sequences of at most "
                f"{own.length} tokens, got {len(step)} tokens in groups of lengths "
                f"{[group.length for group in step.groups]}; run it without the graph"
            )
        count, table = len(step), step.groups[0].page_table[:, : pages_for(step.groups[0].length)]
        own.page_table[: table.shape[0], : table.shape[1]] = table
        for name, padding in _PADDING.items():
            getattr(self, name)[:count] = getattr(step, name)
            if count < len(self):
                getattr(self, name)[count:].fill_(padding)

    def check_tokens(self, x: Tensor) -> None:
        if x.shape[:-1].numel() != len(self):
            raise ValueError(
                f"x must have a row for each of the batch's {len(self)} tokens, got {list(x.shape)}"
            )

    def windows(self, group: Group) -> dict[str, Tensor]:
        """Tell the ops what the queries of a group see.

        Args:
            group: One of the batch's groups, or a chunk of one.

        Returns:
            The keywords ``starts``, ``ends`` and ``page_table``.
        """
        tokens = group.tokens
        return {"starts": self.starts[tokens], "ends": self.ends[tokens], "page_table": group.page_table}

    def at(self, positions: Tensor) -> "Batch":
        """Give the tokens other positions.

        Args:
            positions: Integer [T], for RoPE.

        Returns:
            A batch that is otherwise the same.
        """
        return Batch(positions, self.slots, self.starts, self.ends, self.groups)

    def part(self, group: Group) -> "Batch":
        """Make a batch of one group.

        Args:
            group: One of the batch's groups, or a chunk of one.

        Returns:
            A batch of that group's tokens alone.
        """
        tensors = {name: getattr(self, name)[group.tokens] for name in _PADDING}
        return Batch(**tensors, groups=(replace(group, tokens=slice(0, group.size)),))

    def tiled(self, size: int) -> "Plan":
        """Join its small groups, in tiles of ``size`` queries, if that is faster: see ``RaggedBatch``."""
        return in_order(self)

    def to(self, device: torch.device) -> "Batch":
        """Move the batch.

        Args:
            device: Where a layer runs.

        Returns:
            The same batch on that device.
        """
        if self.slots.device == device:
            return self
        tensors = {name: getattr(self, name).to(device) for name in _PADDING}
        groups = tuple(replace(group, page_table=group.page_table.to(device)) for group in self.groups)
        return Batch(**tensors, groups=groups)


class Plan(NamedTuple):
    """A batch, and how a call's tokens relate to it.

    Args:
        batch: What the layers take.
        inputs: For each of the batch's tokens, which of the call's it is.
        outputs: For each of the call's tokens, where the batch has it.
        copies: Pages to copy in every layer's buffers first, as int64 [2, n]: from where, and to where.
        overflow: Add it to the outputs: 0, or NaN if a replayed step found no room.
    """

    batch: Batch
    inputs: Tensor | slice
    outputs: Tensor | slice
    copies: Tensor | None = None
    overflow: Tensor | None = None


def in_order(batch: Batch, overflow: Tensor | None = None) -> Plan:
    """Return the plan of a batch that has the call's tokens as they are."""
    return Plan(batch, slice(None), slice(None), overflow=overflow)  # torch 2.11 cannot trace such defaults


def split(tensor: Tensor, chunks: list[Group]) -> Iterable[Tensor]:
    """Cut ``tensor`` [T, ...] at once: each slice of its own would get a gradient as large as all of it."""
    return tensor.split([chunk.size for chunk in chunks]) if len(chunks) > 1 else [tensor] * len(chunks)


def join(parts: Iterator[Tensor], empty: Tensor) -> Tensor:
    """Put the chunks' results together. ``empty`` stands for none."""
    results = list(parts)
    return results[0] if len(results) == 1 else torch.cat(results or [empty])


def pages_for(length: int) -> int:
    return -(-length // PAGE_SIZE)


def slots_of(columns: Tensor, page_table: Tensor) -> Tensor:
    """Return the slot of each of ``columns`` [T, n], whose rows belong evenly to the table's sequences."""
    pages = page_table.gather(1, (columns // PAGE_SIZE).long().view(len(page_table), -1))
    return torch.add(columns % PAGE_SIZE, pages.view_as(columns), alpha=PAGE_SIZE)


class FinishedBlocks(NamedTuple):
    """The n blocks that may end in a group. Counting them would wait for the GPU, so some are spare.

    Args:
        positions: [n], that of each one's last token.
        starts: [n], the column at which its document begins.
        ends: [n], one past its last column; 0 for a spare one.
        columns: [n, span], the tokens that its summary reads. Before its document, the first one stands in.
        slots: [n, span], theirs.
        rows: [n], the slot of its summary; -1 for a spare one.
    """

    positions: Tensor
    starts: Tensor
    ends: Tensor
    columns: Tensor
    slots: Tensor
    rows: Tensor


def finished_blocks(batch: Batch, group: Group, size: int, span: int, page_rows: int) -> FinishedBlocks:
    """Find the blocks of ``size`` tokens that end in ``group``, whose summaries read the latest ``span``.

    A summary lies in the page of its last token. Blocks end at least ``size`` columns apart, wherever their
    documents begin, so each of a page's ``page_rows`` serves one such stretch.
    """
    tensors = batch.positions, batch.starts, batch.ends
    positions, starts, ends = (tensor[group.tokens].view(-1, group.new_tokens) for tensor in tensors)
    finishing = (ends > starts) & ((ends - starts) % size == 0)
    ends, last = ends.where(finishing, 0).topk(-(-group.new_tokens // size))
    positions, ends = positions.gather(1, last).flatten(), ends.flatten()
    starts = starts.gather(1, last).flatten().minimum(ends)
    columns = (ends[:, None] + torch.arange(-span, 0, device=ends.device)).maximum(starts[:, None])
    slots = slots_of(columns, group.page_table)
    rows = (slots[:, -1] // (PAGE_SIZE // page_rows)).where(ends > 0, -1)
    return FinishedBlocks(positions, starts, ends, columns, slots, rows)

"""Planners for a rectangular batch of rows: one that grows, and one of a fixed capacity.

A *position* counts everything that was passed in, padding included. A *column* counts real tokens only, so
whatever a token may see is one window of columns, wherever in its row the padding was. Rows take turns in
the buffers: page ``p`` of row ``b`` is page ``p * rows + b``, so that buffers grow at their end.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from sparse_attn.batch import MAX_LENGTH, PAGE_SIZE, Batch, Group, Plan, in_order, pages_for, slots_of
from sparse_attn.cache.buffers import Buffers
from sparse_attn.config import check_count, python_number
from sparse_attn.ops.cache import advance
from sparse_attn.ops.modes import is_recording

GROWTH = 8  # room grows by at least an eighth


class GrowingPlanner:
    """Plans calls of [rows, seq] tokens, and asks for more pages as the rows grow.

    One planner serves all layers of a model: ``plan``, run the layers, and ``commit`` once nothing can fail.
    """

    capacity: int | None = None

    def __init__(self) -> None:
        self._length = 0
        self._planned: int | Tensor = 0  # the length that ``commit`` will make true
        self._allocate(0, 0, torch.device("cpu"))

    @property
    def rows(self) -> int:
        """The number of rows, which the first call fixes."""
        return self._windows.shape[1]

    @property
    def length(self) -> int:
        """The positions in each row, padding included."""
        return self._length

    @property
    def is_empty(self) -> bool:
        """Whether no token is cached."""
        return not self.length

    @property
    def room(self) -> int:
        """The positions that each row has room for."""
        return self._windows.shape[2] - 2

    @property
    def pages(self) -> int:
        """The pages that each buffer needs."""
        return self.rows * pages_for(self.room)

    @property
    def windows(self) -> Tensor:
        """int32 [2, rows, 1 + length]: zeros, then the start and the end of each position's window."""
        return self._windows[:, :, : 1 + self.length]

    @property
    def next_position(self) -> int | Tensor:
        """The length, without waiting for the GPU."""
        return self._length

    def reserve(self, rows: int, length: int, device: torch.device) -> None:
        """Make room ahead of time, so that the buffers grow only once.

        Args:
            rows: The number of rows.
            length: The positions in each.
            device: Where the layers run.
        """
        if (rows, device) != (self.rows, self._windows.device):
            if not self.is_empty:
                raise ValueError(
                    f"the input must have the cache's {self.rows} rows and be on {self._windows.device}, "
                    f"got {rows} rows on {device}; select or repeat the cache's rows, or start a new cache"
                )
            self._allocate(rows, self.capacity or 0, device)
        if length > self.room:
            self._grow(length)

    def plan(
        self,
        shape: Sequence[int],
        device: torch.device,
        *,
        real: Tensor | None = None,
        opens: Tensor | None = None,
        backend: str = "auto",
    ) -> Plan:
        """Plan a call that continues the cached tokens. Positions count each document's real tokens.

        Args:
            shape: The call's rows, and the new positions in each.
            device: Where the layers run.
            real: Bool [rows, seq], false at padding.
            opens: Bool [rows, seq], true where a real token begins a document that sees nothing before it.
            backend: Handed to the ops.

        Returns:
            A plan whose batch has the tokens row after row.
        """
        rows, seq = shape
        if seq == 1 and rows:
            return self._plan_step(rows, device, real, opens, backend)
        past = self.length
        self.reserve(rows, past + seq, device)
        self._planned = length = past + seq
        plain = real is None and opens is None
        real = self._windows.new_ones(rows, seq, dtype=torch.bool) if real is None else real
        ends = self._windows[1, :, past, None] + real.cumsum(1, dtype=torch.int32)
        starts = self._windows[0, :, past, None].expand_as(ends)
        if opens is not None:
            starts = torch.where(opens & real, ends - 1, starts).cummax(1).values
        self._windows[:, :, 1 + past : 1 + length] = torch.stack([starts, ends])
        if not rows * seq:
            return in_order(Batch(ends.flatten(), ends.flatten().long(), ends.flatten(), ends.flatten(), ()))
        if not (plain or past or ends.is_meta):  # this waits for the GPU
            plain = bool((ends - starts)[:, -1].eq(seq).all())
        group = self._group(seq, length, prompts=plain and not past)
        slots = slots_of((ends - 1).clamp(min=0), group.page_table).where(real, -1).long()
        tensors = (part.flatten() for part in (ends - starts - 1, slots, starts * real, ends * real))
        return in_order(Batch(*tensors, (group,)))  # type: ignore[call-arg, arg-type]

    def commit(self, buffers: Buffers | None = None) -> None:
        """Count the tokens of the last plan as cached.

        Args:
            buffers: Those that hold them. Only a ``SequencePool`` needs to know.
        """
        if isinstance(self._planned, Tensor):
            self._count.copy_(self._planned)
            if not is_recording(self._count):
                self._length += 1
        else:
            self._set_length(self._planned)

    def truncate(self, length: int, buffers: Sequence[Buffers] = ()) -> None:
        """Drop the last positions of every row.

        Args:
            length: How many to keep.
            buffers: Those of all layers. At 0 they are released, unless the planner is static.
        """
        length, cached = python_number(length), self.length
        if type(length) is not int or not 0 <= length <= cached:
            raise ValueError(f"length must be an integer from 0 to the {cached} cached, got {length!r}")
        self._set_length(length)
        for one in buffers:
            if not length and not self.capacity:
                one.release()
            elif length < cached:
                one.invalidate(everything=not length)
        if not length and not self.capacity:
            self._allocate(0, 0, self._windows.device)

    def select(self, rows: Tensor | Sequence[int], buffers: Sequence[Buffers] = ()) -> None:
        """Reorder, repeat or drop rows.

        Args:
            rows: The new batch, as numbers of the old one's rows.
            buffers: Those of all layers. They stay in place if the batch keeps its size.
        """
        if not self.rows:
            return
        rows, before = torch.as_tensor(rows, device=self._windows.device), self.rows
        listed = rows.ndim == 1 and len(rows) and rows.dtype in (torch.int32, torch.int64)
        if not listed or ((rows < 0) | (rows >= before)).any():
            raise ValueError(f"rows must list one or more integers from 0 to {before - 1}, got {rows}")
        windows, length = self._windows[:, rows], self.length
        in_place = len(rows) == before and (self.capacity or not torch.is_grad_enabled())
        most = max((one.pages for one in buffers), default=0)
        pages = torch.arange(most, device=rows.device).view(-1, before)[:, rows].flatten()
        for one in buffers:
            sources = pages[: one.pages // before * len(rows)]
            if in_place:
                one.invalidate(everything=not torch.is_grad_enabled())
                one.copy_pages(sources, slice(None))
            else:
                one.rebuild(len(sources), sources, slice(None))
        if not in_place:
            self._allocate(len(rows), self.room, rows.device)
        self._windows.copy_(windows)
        self._set_length(length)

    def hide(self, real: Tensor) -> None:
        """Turn each row's last tokens into padding. ``real`` [rows, length] windows those that stay."""
        starts, ends = self.windows[:, :, 1:]
        starts.copy_((starts * real).cummax(1).values)
        ends.copy_(real.cumsum(1))

    def _plan_step(
        self, rows: int, device: torch.device, real: Tensor | None, opens: Tensor | None, backend: str
    ) -> Plan:
        """Plan one position in one launch, from the length on the device."""
        length = self._step_length(rows, device)
        results = advance(self._windows, self._count, PAGE_SIZE, real, opens, backend)
        fields, slots, self._planned, overflow = results
        batch = Batch(fields[0], slots, fields[1], fields[2], (self._group(1, length),))
        return in_order(batch, overflow if self.capacity else None)

    def _step_length(self, rows: int, device: torch.device) -> int:
        self.reserve(rows, self._length + 1, device)
        return self._length + 1

    def _group(self, seq: int, length: int, prompts: bool = False) -> Group:
        # Kernels check the strides even of axes of size 1, which only a clone sets right.
        table, pages = self._table, pages_for(length)
        if pages < table.shape[1]:
            table = table[:, :pages].clone(memory_format=torch.contiguous_format)
        return Group(slice(0, self.rows * seq), table, length, prompts)

    def _grow(self, length: int) -> None:
        if length > MAX_LENGTH:
            raise ValueError(
                f"a sequence must have at most {MAX_LENGTH} tokens, got {self.length} cached and "
                f"{length - self.length} new; truncate the cache or start a new one"
            )
        windows, held = self.windows, pages_for(self.room)
        room = min(max(pages_for(length), held + held // GROWTH) * PAGE_SIZE, MAX_LENGTH)
        self._allocate(self.rows, room, windows.device)
        self.windows.copy_(windows)

    def _allocate(self, rows: int, room: int, device: torch.device) -> None:
        with torch.inference_mode(False), torch.device(device):  # so that they can be changed in any mode
            self._windows = torch.zeros(2, rows, 1 + room + 1, dtype=torch.int32)  # one for a step too many
            self._count = torch.full((1,), self._length)
            pages = torch.arange(rows * pages_for(room), dtype=torch.int32).view(pages_for(room), rows)
            self._table = pages.T.clone(memory_format=torch.contiguous_format)

    def _set_length(self, length: int) -> None:
        self._length = length
        self._count.fill_(length)


class StaticPlanner(GrowingPlanner):
    """A planner whose one-token step reads no length on the host, so one CUDA graph serves every length.

    Args:
        capacity: The most positions in a row. A replayed step beyond them stores nothing, and gives NaN.
    """

    capacity: int

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = check_count("capacity", capacity, 1, MAX_LENGTH)
        self._replayed = False  # if so, the host knows only a lower bound on the length

    @property
    def length(self) -> int:
        """The positions in each row. Once a step has been captured or compiled, this waits for the GPU."""
        if self._replayed:
            self._length = min(int(self._count), self.capacity)
        return self._length

    @property
    def next_position(self) -> int | Tensor:
        """The length, without waiting for the GPU."""
        return self._count[0] if is_recording(self._count) or self._replayed else self._length

    def _step_length(self, rows: int, device: torch.device) -> int:
        if is_recording(self._count) and rows == self.rows:
            self._replayed = True
        else:
            self.reserve(rows, self._length + 1, device)
        return self.capacity

    def _grow(self, length: int) -> None:
        raise ValueError(
            f"the tokens must fit the cache's capacity of {self.capacity}, got {self.length} cached and "
            f"{length - self.length} new; truncate the cache or start a larger one"
        )

"""Writing and reading a cache's rows, and the bookkeeping of a decode step."""

import torch
from torch import Tensor


def store_rows(rows: Tensor, slots: Tensor, pages: Tensor) -> None:
    """Put ``rows`` [T, ...] at ``slots`` of ``pages`` [pages, page_rows, ...]. A slot of -1 is skipped."""
    if not (stored := slots >= 0).all():
        rows, slots = rows[stored], slots[stored]
    indexable(pages)[slots // pages.shape[1], slots % pages.shape[1]] = indexable(rows)


def read_rows(pages: Tensor, slots: Tensor) -> Tensor:
    """Return the rows at ``slots`` of ``pages`` [pages, page_rows, ...]."""
    rows = indexable(pages)[slots // pages.shape[1], slots % pages.shape[1]]
    return rows if rows.dtype == pages.dtype else rows.view(pages.dtype)


def advance(
    marks: Tensor, count: Tensor, page_size: int, real: Tensor | None, opens: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Write the position after ``count`` [1] into a planner's ``marks`` [2, rows, 1 + room + 1].

    Returns int32 [3, rows]: its number in its document, and its window. Then its slots, the new count, and 0,
    or NaN if there was no room.
    """
    start, column = marks.index_select(2, count)[..., 0]
    room = count < marks.shape[2] - 2
    added = room.expand_as(start) if real is None else real & room
    start = start if opens is None else column.where(opens & added, start)
    end = column + added
    new_count = (count + 1).clamp(max=marks.shape[2] - 1)
    marks.index_copy_(2, new_count, torch.stack([start, end])[..., None])
    page = column.long() // page_size * len(column) + torch.arange(len(column), device=marks.device)
    slots = torch.where(added, page * page_size + column % page_size, -1)
    fields = torch.stack([end - start - 1, start * added, end * added])
    return fields, slots, new_count, torch.where(room, 0.0, torch.nan)


def indexable(tensor: Tensor) -> Tensor:
    """FP8 cannot be indexed, and its bytes can."""
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor

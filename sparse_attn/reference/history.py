"""The bookkeeping of a static cache's decode step."""

import torch
from torch import Tensor


def advance(
    marks: Tensor, count: Tensor, table: Tensor, page_size: int, real: Tensor | None, opens: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Work out the position after ``count`` [1], in ``marks`` [2, batch, 1 + capacity + 1].

    Returns int32 [5, batch]: its start and end marks, its window, and its number in its document. Then its
    slots, the new count, and 0, or NaN if there was no room.
    """
    start, column = marks.index_select(2, count)[..., 0]
    room = count < marks.shape[2] - 2
    seen = torch.ones_like(start, dtype=torch.bool) if real is None else real
    start, end = start if opens is None else column.where(opens & seen & room, start), column + (seen & room)
    # Padding is stored in the row's next free column too, which the next token then takes.
    slots = table.gather(1, column[:, None].long() // page_size)[:, 0].long() * page_size + column % page_size
    fields = torch.stack([start, end, start * seen, end * seen, end - start - 1])
    return fields, slots, (count + 1).clamp(max=marks.shape[2] - 1), torch.where(room, 0.0, torch.nan)

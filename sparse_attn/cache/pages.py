"""How the columns of a batch map to the pages of a pool [pages, PAGE_SIZE, ...].

Rows take turns: page ``p`` of row ``b`` is page ``p * batch + b`` of the pool. So a pool grows at its
end, and a token has the same slot in every pool of every layer.
"""

import torch
from torch import Tensor

PAGE_SIZE = 64


def pages_for(length: int) -> int:
    return -(-length // PAGE_SIZE)


def page_table(batch: int, length: int, device: torch.device) -> Tensor:
    """Return int32 [batch, pages]: the pages that hold the first ``length`` columns of each row."""
    pages = pages_for(length)
    table = torch.arange(pages * batch, dtype=torch.int32, device=device).view(pages, batch).T
    return table.clone(memory_format=torch.contiguous_format)  # contiguous() keeps odd strides on axes of 1


def slots_of(columns: Tensor, table: Tensor) -> Tensor:
    """Return ``page * PAGE_SIZE + offset`` for each of ``columns`` [batch, n]."""
    pages = table.gather(1, (columns // PAGE_SIZE).long())
    return torch.add(columns % PAGE_SIZE, pages, alpha=PAGE_SIZE)


def columns_of(slots: Tensor, batch: int) -> Tensor:
    """The inverse of ``slots_of``."""
    return torch.add(slots % PAGE_SIZE, slots // (PAGE_SIZE * batch), alpha=PAGE_SIZE)


def write_by_group(pool: Tensor, pages: Tensor, offsets: Tensor, values: Tensor) -> Tensor:
    """Put ``values`` [n, G, C] in ``pool`` [pages, G * PAGE_SIZE, C]; return it as [pages, PAGE_SIZE, G, C].

    A page keeps each group's rows together. Narrow rows that alternate between groups read a third slower.
    """
    by_token = pool.unflatten(1, (-1, PAGE_SIZE)).transpose(1, 2)
    by_token.view(torch.uint8)[pages, offsets] = values.view(torch.uint8)
    return by_token


def select_rows(pool: Tensor, batch: int, rows: Tensor) -> Tensor:
    """Return a pool for the batch made of ``rows``."""
    return pool.unflatten(0, (-1, batch))[:, rows.to(pool.device)].flatten(0, 1).contiguous()


def summary_slots(slots: Tensor, wanted: Tensor, block_size: int) -> tuple[Tensor, int]:
    """Return where to store the summaries of the blocks that end at ``slots``, and the rows of such a page.

    Blocks end at least ``block_size`` columns apart, wherever their documents begin, so a page needs a
    row for each such stretch. One more row takes the summaries that are not ``wanted``.
    """
    stretch = min(block_size, PAGE_SIZE)
    spare = PAGE_SIZE // stretch
    return slots // PAGE_SIZE * (spare + 1) + torch.where(
        wanted, slots % PAGE_SIZE // stretch, spare
    ), spare + 1


def summaries_of(pool: Tensor, table: Tensor, last_columns: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's summaries [batch, n, ...], and where the blocks ending at ``last_columns`` are."""
    summaries = pool[:, :-1][table.long()].flatten(1, 2)
    stretch = PAGE_SIZE // (pool.shape[1] - 1)
    return summaries, (last_columns // stretch).clamp(max=summaries.shape[1] - 1)

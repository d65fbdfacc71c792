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


def select_rows(pool: Tensor, batch: int, rows: Tensor) -> Tensor:
    """Return a pool for the batch made of ``rows``."""
    return pool.unflatten(0, (-1, batch))[:, rows.to(pool.device)].flatten(0, 1).contiguous()

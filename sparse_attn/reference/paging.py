"""Reading paged caches and lists of blocks."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from sparse_attn.reference.quantization import unpack_kv


def sequences(
    queries: int, page_table: Tensor | None, *pools: Tensor
) -> Iterator[tuple[slice, Tensor, list[Tensor]]]:
    """Yield each sequence's queries, the slot of each of its columns, and its columns of each of ``pools``.

    Pools are [pages, page_size, ...]. A page that does not exist holds zeros, in slot -1.
    """
    pages, page_size = pools[0].shape[:2]
    if not queries or not pages * page_size:
        return
    if page_table is None:
        yield (
            slice(0, queries),
            torch.arange(pages * page_size, device=pools[0].device),
            [p.flatten(0, 1) for p in pools],
        )
        return
    tables = torch.atleast_2d(page_table).long()
    group = queries // len(tables)
    for first, table in zip(range(0, queries, group), tables, strict=True):
        missing = (table < 0) | (table >= pages)
        slot_of = table[:, None] * page_size + torch.arange(page_size, device=table.device)
        own = [pool.index_select(0, table.masked_fill(missing, 0)) for pool in pools]
        if missing.any():
            own = [part.float().index_fill(0, missing.nonzero()[:, 0], 0).to(part.dtype) for part in own]
        slot_of = slot_of.masked_fill(missing[:, None], -1).flatten()
        yield slice(first, first + group), slot_of, [part.flatten(0, 1) for part in own]


def gather(kv: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows at ``slots``, with zeros for slots outside the cache, and which were inside."""
    pages = kv if kv.ndim == 3 else kv[None]
    page_size = pages.shape[1]
    valid = (slots >= 0) & (slots < len(pages) * page_size)
    slots = slots.where(valid, 0)
    rows = pages[slots // page_size, slots % page_size]
    if rows.element_size() == 1:
        rows = unpack_kv(rows)
    return rows if valid.all() else rows.masked_fill(~valid[..., None], 0), valid


def gather_by_group(pools: Sequence[Tensor], table: Tensor, columns: Tensor, end: int) -> list[Tensor]:
    """Return [G, n, ...] of each of ``pools`` [pages, page_size, G, ...]: each group's ``columns`` [G, n].

    ``table`` lists one sequence's pages. Columns from ``end`` on, and pages that do not exist, give zeros.
    """
    pages, page_size, groups = pools[0].shape[:3]
    page = table[(columns // page_size).clamp(max=len(table) - 1)].long()
    missing = (columns >= end) | (page < 0) | (page >= pages)
    page = page.masked_fill(missing, 0)
    within = columns % page_size
    group = torch.arange(groups, device=columns.device)[:, None]
    places = ((page * page_size + within) * groups + group).flatten()
    zeroed = missing.nonzero(as_tuple=True)
    parts = [
        pool.flatten(0, 2).index_select(0, places).unflatten(0, columns.shape)  # copies whole rows at a time
        if pool.is_contiguous()
        else pool[page, within, group]
        for pool in pools
    ]
    return [part.index_put_(zeroed, part.new_zeros(())) for part in parts]


def window_slots(
    rows: slice,
    queries: int,
    pool: Tensor,
    starts: Tensor | None,
    ends: Tensor | None,
    page_table: Tensor | None,
) -> Tensor:
    """Return int32 [rows, columns]: where ``pool`` holds each column of some queries' windows, else -1."""
    if page_table is None:
        slots = torch.arange(pool.shape[:-1].numel(), dtype=torch.int32, device=pool.device)
        slots = slots.expand(rows.stop - rows.start, -1)
    else:
        tables, within = torch.atleast_2d(page_table), torch.arange(pool.shape[1], device=pool.device).int()
        own = torch.arange(rows.start, rows.stop, device=pool.device) // (queries // len(tables))
        pages = tables[own, :, None]
        slots = (pages * len(within) + within).where((pages >= 0) & (pages < len(pool)), -1).flatten(1)
    return slots.where(in_window(rows, slots.shape[1], starts, ends, pool.device), -1)


def in_window(
    rows: slice, width: int, starts: Tensor | None, ends: Tensor | None, device: torch.device
) -> Tensor:
    column = torch.arange(width, device=device)
    first = 0 if starts is None else starts[rows, None]
    last = width if ends is None else ends[rows, None]
    return (column >= first) & (column < last)


def in_blocks(blocks: Tensor, block_size: int, starts: Tensor | None, width: int) -> Tensor:
    """Return bool [T, ..., width]: which columns lie in ``blocks`` [T, ..., n], counted from ``starts``."""
    count = -(-width // block_size)
    listed = blocks.new_zeros(*blocks.shape[:-1], count + 1, dtype=torch.bool)
    listed.scatter_(-1, blocks.where((blocks >= 0) & (blocks < count), count).long(), True)
    listed = listed[..., :count].repeat_interleave(block_size, dim=-1)[..., :width]
    if starts is None or not (starts > 0).any():
        return listed
    offset = torch.arange(width, device=blocks.device) - starts.clamp(min=0).view(
        -1, *[1] * (blocks.ndim - 1)
    )
    return listed.gather(-1, offset.clamp(min=0).expand_as(listed)) & (offset >= 0)


def block_slots(
    blocks: Tensor,
    block_size: int,
    starts: Tensor,
    ends: Tensor,
    page_table: Tensor,
    page_size: int,
    room: int,
) -> Tensor:
    """Return int32 [T, at most ``room``]: the slots of the columns in ``blocks`` [T, n], or -1 if unseen."""
    within = torch.arange(block_size, dtype=torch.int32, device=blocks.device)
    offsets = torch.add(within, blocks[:, :, None], alpha=block_size).flatten(1)[:, :room]
    columns = starts[:, None] + offsets
    entries = (columns // page_size).clamp(0, page_table.shape[1] - 1)
    pages = page_table.gather(1, entries.long().view(len(page_table), -1)).view_as(columns)
    slots = torch.add(columns % page_size, pages, alpha=page_size)
    return slots.masked_fill_((offsets < 0) | (columns >= ends[:, None]), -1)

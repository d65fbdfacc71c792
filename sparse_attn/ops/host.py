"""Buffers in pinned host memory, which a GPU addresses as its own, and fetching what attention needs."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


class _Mapped:
    """Pinned bytes, offered to PyTorch as CUDA memory. A tensor made of this keeps it alive."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.memory = torch.zeros(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        # After such a copy, the allocator waits for the stream before it reuses this memory.
        self.memory[:1].to(device, non_blocking=True)
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (self.memory.data_ptr(), False),
            "version": 2,
        }


def zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return zeros that kernels on a CUDA ``device`` read and write, but which take none of its memory."""
    with torch.cuda.device(device):
        mapped = _Mapped(math.prod(shape) * dtype.itemsize, device)
        return torch.as_tensor(mapped, device=device).view(dtype).view(*shape)


def fetch(buffer: Tensor, slots: Tensor, page_table: Tensor) -> tuple[Tensor, Tensor]:
    """Return a copy on the GPU of the rows at ``slots`` [T, k] of ``buffer``, and their slots in that copy.

    Where queries list more rows than ``page_table`` has, its pages are copied whole instead.
    """
    page_size = buffer.shape[1]
    pages, wanted = page_table.flatten(), slots.clamp(min=0)
    if slots.numel() < len(pages) * page_size:
        rows, places = _select(buffer.flatten(0, 1), wanted.flatten()), _count(slots)
    else:
        moved = pages.new_zeros(len(buffer)).index_put_((pages,), _count(pages))
        rows, places = _select(buffer, pages), moved[wanted // page_size] * page_size + wanted % page_size
    return rows, places.masked_fill_(slots < 0, -1)


def _select(rows: Tensor, index: Tensor) -> Tensor:
    """The bus is slow for narrow reads, so they are widened where a row's size allows it."""
    wide = torch.int64 if rows.shape[-1] * rows.element_size() % 8 == 0 else rows.dtype
    return rows.view(wide).index_select(0, index).view(rows.dtype)


def _count(like: Tensor) -> Tensor:
    return torch.arange(like.numel(), dtype=like.dtype, device=like.device).view(like.shape)

"""Pools in pinned host memory, which a GPU addresses as its own, and fetching what attention needs."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sparse_attn.cache.pages import PAGE_SIZE


class _Mapped:
    """Pinned bytes, offered to PyTorch as CUDA memory. A tensor made of this keeps it alive."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.memory = torch.zeros(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        # After such a copy, the allocator waits for the stream before it lends this memory to another.
        self.memory[:1].to(device, non_blocking=True)
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (self.memory.data_ptr(), False),
            "version": 2,
        }


def host_zeros(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Return zeros that kernels read and write like ``like``, but which take none of a GPU's memory."""
    if not like.is_cuda:
        return like.new_zeros(shape)
    with torch.cuda.device(like.device), torch.inference_mode(False):
        mapped = _Mapped(math.prod(shape) * like.element_size(), like.device)
        return torch.as_tensor(mapped, device=like.device).view(like.dtype).view(*shape)


def fetch(pool: Tensor, slots: Tensor, page_table: Tensor) -> tuple[Tensor, Tensor]:
    """Return a copy on the GPU of the rows at ``slots`` [T, k] of ``pool``, and their slots in that copy.

    Where queries list more rows than ``page_table`` has, its pages are copied whole instead.
    """
    pages, wanted = page_table.flatten(), slots.clamp(min=0)
    if slots.numel() < len(pages) * PAGE_SIZE:
        rows, places = _select(pool.flatten(0, 1), wanted.flatten()), _count(slots)
    else:
        moved = pages.new_zeros(len(pool)).index_put_((pages,), _count(pages))
        rows, places = _select(pool, pages), moved[wanted // PAGE_SIZE] * PAGE_SIZE + wanted % PAGE_SIZE
    return rows, places.masked_fill_(slots < 0, -1)


def _select(rows: Tensor, index: Tensor) -> Tensor:
    """The bus is slow for narrow reads, so they are widened where a row's size allows it."""
    wide = torch.int64 if rows.shape[-1] * rows.element_size() % 8 == 0 else rows.dtype
    return rows.view(wide).index_select(0, index).view(rows.dtype)


def _count(like: Tensor) -> Tensor:
    return torch.arange(like.numel(), dtype=like.dtype, device=like.device).view(like.shape)

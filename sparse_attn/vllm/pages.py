"""A layer's buffers inside vLLM's pages.

vLLM allocates, shares and frees whole pages, and leaves what is in them to the backend. Here a page holds
one page of each buffer, so a gate's codes go wherever their keys go:

    | 64 keys | 64 values | with FP8, their scales | 64 codes |
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from sparse_attn.batch import PAGE_SIZE
from sparse_attn.cache import BufferSpec

ALIGNMENT = 128  # a cache line
WORD = 4  # vLLM views its pages in the model's dtype


def bytes_per_head(specs: Mapping[str, BufferSpec], heads: int) -> int:
    """Return how many bytes vLLM must reserve for each token and each of ``heads`` KV heads."""
    page_bytes = sum(_aligned(_page_bytes(spec)) for spec in specs.values())
    return math.ceil(page_bytes / (PAGE_SIZE * heads * WORD)) * WORD


def split_pages(pages: Tensor, specs: Mapping[str, BufferSpec]) -> dict[str, Tensor]:
    """View vLLM's cache of one layer as buffers.

    Args:
        pages: [pages, heads, 64, content] of any dtype. Each page is one run of bytes, in any order of axes.
        specs: From ``cache_spec``.

    Returns:
        Each buffer, by its name.
    """
    needed, held = sum(_aligned(_page_bytes(spec)) for spec in specs.values()), pages[0].nbytes
    if held < needed:
        raise ValueError(f"a page must have {needed} bytes for {', '.join(specs)}, got {held}")
    flat = pages.as_strided((len(pages), pages[0].numel()), (pages.stride(0), 1)).view(torch.uint8)
    buffers, offset = {}, 0
    for name, spec in specs.items():
        region = flat[:, offset : offset + _page_bytes(spec)].view(spec.dtype)
        if spec.heads_first:
            buffers[name] = region.unflatten(1, (spec.row[0], spec.page_rows, -1)).transpose(1, 2)
        else:
            buffers[name] = region.unflatten(1, (spec.page_rows, *spec.row))
        offset += _aligned(_page_bytes(spec))
    return buffers


def _page_bytes(spec: BufferSpec) -> int:
    return spec.page_rows * math.prod(spec.row) * spec.dtype.itemsize


def _aligned(size: int) -> int:
    return math.ceil(size / ALIGNMENT) * ALIGNMENT

"""Host-side preparation that the launchers share. Nothing here waits for the GPU."""

import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from sparse_attn.tilelang_kernels.primitives.paging import CHUNK_BYTES, NOWHERE

# Holds scores over 128K keys, of eight queries for each of an H100's 132 SMs.
SCRATCH_BYTES = 576 << 20


def aligned(tensor: Tensor) -> Tensor:
    """Return ``tensor`` contiguous and fit for 16-byte loads, copying it only if it is not."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def as_rows(tensor: Tensor) -> Tensor:
    return aligned(tensor).view(-1, tensor.shape[-1])


def as_loadable(q: Tensor) -> Tensor:
    """Keep a view over tokens and heads, such as a batched matmul's result, if 16-byte loads can read it."""
    q = without_idle_strides(q)
    strides_fit = all(stride % 8 == 0 and stride < 2**31 for stride in q.stride()[:2])
    return (
        q if q.stride(2) == 1 and strides_fit and q.data_ptr() % 16 == 0 else without_idle_strides(aligned(q))
    )


def without_idle_strides(tensor: Tensor) -> Tensor:
    """The stride of an axis of size 1 can be anything, and kernels check their strides."""
    if 1 not in tensor.shape and tensor.numel():
        return tensor
    *outer, last = tensor.stride()
    return tensor.as_strided(
        tensor.shape, [*(s * (n > 1) for n, s in zip(tensor.shape, outer, strict=False)), last]
    )


def with_positive_scale(q: Tensor, scale: float) -> tuple[Tensor, float]:
    """The kernels take a row's maximum before they scale it, and scale its masked logits of -inf too."""
    return (q, scale) if scale > 0 else (-q, -scale) if scale < 0 else (torch.zeros_like(q), 1.0)


def require_aligned(name: str, cache: Tensor) -> None:
    if cache.data_ptr() % 16:
        raise ValueError(f"{name} must start at a multiple of 16 bytes; pass {name}.clone()")


def optional(tensor: Tensor | None, ndim: int, like: Tensor) -> Tensor:
    """Kernels take an absent int32 argument as an empty one, so that one binary serves both cases."""
    return like.new_empty([0] * ndim, dtype=torch.int32) if tensor is None else tensor.contiguous()


def require_span(name: str, cache: Tensor, unit: int) -> None:
    """Kernels address a cache in 32 bits, which count steps of ``unit`` bytes."""
    span = sum((size - 1) * stride for size, stride in zip(cache.shape, cache.stride(), strict=True))
    if span * cache.element_size() >= unit * NOWHERE:
        raise ValueError(
            f"{name} must span under {4 * unit} GiB, got {span * cache.element_size() / 2**30:.0f}; split it"
        )


def as_pages(name: str, cache: Tensor, paged: bool) -> Tensor:
    """Return ``cache`` with a page axis, after checking that ``paging`` can address it."""
    require_aligned(name, cache)
    require_span(name, cache, CHUNK_BYTES)
    return without_idle_strides(cache if paged else cache[None])


def as_words(tensor: Tensor) -> Tensor:
    """Return a view of ``tensor`` as int32, so that one kernel serves every dtype."""
    return without_idle_strides(tensor).view(torch.int32)


def as_table(page_table: Tensor | None, like: Tensor) -> Tensor:
    """One row that was cut from a wider table counts as contiguous, and kernels check its stride."""
    table = torch.atleast_2d(optional(page_table, 2, like))
    return table.flatten().view(table.shape)


def column_count(cache: Tensor, page_table: Tensor | None) -> int:
    return (len(cache) if page_table is None else page_table.shape[-1]) * cache.shape[1]


def row_chunks(rows: int, sequences: int, most: int) -> Iterator[tuple[slice, slice]]:
    """Yield up to ``most`` rows, and their sequences: several whole ones, or part of one."""
    group = rows // sequences
    together = max(1, most // group)
    for sequence in range(0, sequences, together):
        last = min(sequence + together, sequences) * group
        for first in range(sequence * group, last, most):
            yield slice(first, min(first + most, last)), slice(sequence, sequence + together)


def row_tiles(queries: int, sequences: int, group_heads: int, rows: int) -> tuple[int, int, int]:
    """Return the queries in a tile of ``rows`` (query, head) pairs, the tiles, and a group's blocks."""
    tile_queries = max(1, rows // group_heads)
    tiles = sequences * math.ceil(queries // sequences / tile_queries)
    return tile_queries, tiles, tiles * math.ceil(group_heads / rows)


@functools.cache
def sm_count(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


@functools.lru_cache(maxsize=4096)
def choose_splits(blocks: int, tiles: int, resident: int, overhead: float, most: int | None = None) -> int:
    """Return into how many parts to cut each of ``blocks`` loops of ``tiles`` steps, to finish soonest.

    The GPU runs ``resident`` parts at a time, and starting and ending one costs ``overhead`` steps.
    """

    def cost(splits: int) -> float:
        return math.ceil(blocks * splits / resident) * (math.ceil(tiles / splits) + overhead)

    return min(range(1, max(1, min(tiles, resident, most or tiles)) + 1), key=cost)

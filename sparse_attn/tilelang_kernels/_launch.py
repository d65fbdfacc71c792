"""Host-side preparation that the launchers share. Nothing here waits for the GPU."""

import functools
import math

import torch
from torch import Tensor


def aligned(tensor: Tensor) -> Tensor:
    """Return ``tensor`` contiguous and fit for 16-byte loads, copying it only if it is not."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def require_aligned(name: str, cache: Tensor) -> None:
    if cache.data_ptr() % 16:
        raise ValueError(f"{name} must start at a multiple of 16 bytes; pass {name}.clone()")


def optional(tensor: Tensor | None, ndim: int, like: Tensor) -> Tensor:
    """Kernels take an absent int32 argument as an empty one, so that one binary serves both cases."""
    return like.new_empty([0] * ndim, dtype=torch.int32) if tensor is None else tensor.contiguous()


@functools.cache
def processor_count(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


@functools.cache
def has_dependent_launch(device: torch.device) -> bool:
    return torch.cuda.get_device_properties(device).major >= 9


@functools.lru_cache(maxsize=4096)
def choose_splits(blocks: int, tiles: int, resident: int, overhead: float) -> int:
    """Return into how many parts to cut each of ``blocks`` loops of ``tiles`` steps, to finish soonest.

    The card runs ``resident`` parts at a time, and starting and ending one costs ``overhead`` steps.
    """

    def cost(splits: int) -> float:
        return math.ceil(blocks * splits / resident) * (math.ceil(tiles / splits) + overhead)

    return min(range(1, max(1, min(tiles, resident)) + 1), key=cost)

"""The peers' batches as windows. Nothing here waits for the GPU."""

import torch
from torch import Tensor


def count_to(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=like.device)


def causal_ends(lengths: Tensor, steps: int) -> Tensor:
    """Return [B * steps]: how many keys each of the last ``steps`` tokens of each sequence sees."""
    return lengths if steps == 1 else (lengths[:, None] + count_to(steps, lengths) - (steps - 1)).flatten()


def requests_of(rows: int, bounds: Tensor) -> Tensor:
    """Return each row's ``i`` with ``bounds[i] <= row < bounds[i + 1]``, or else the number of requests."""
    return torch.searchsorted(bounds[1:].contiguous(), count_to(rows, bounds), right=True, out_int32=True)

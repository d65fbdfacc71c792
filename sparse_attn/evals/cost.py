"""The wall time and the peak GPU memory of a piece of work."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch


@dataclass
class Cost:
    seconds: float = 0.0
    peak_bytes: int | None = None  # beyond what was allocated at the start; only CUDA counts it

    def beyond(self, kept_bytes: int) -> "Cost":
        """Return this cost less the memory of the work's own results."""
        return Cost(self.seconds, None if self.peak_bytes is None else self.peak_bytes - kept_bytes)


@contextmanager
def measure(device: torch.device) -> Iterator[Cost]:
    """Yield a ``Cost`` that is filled in when the block ends."""
    cost, cuda = Cost(), device.type == "cuda"
    if cuda:
        torch.cuda.synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
    start = time.perf_counter()
    yield cost
    if cuda:
        torch.cuda.synchronize(device)
        cost.peak_bytes = torch.cuda.max_memory_allocated(device) - before
    cost.seconds = time.perf_counter() - start

"""GPU time of CUDA-graph replays, each from a cold L2 cache."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

ROUNDS, FEWEST_ROUNDS = 20, 4
SECONDS = 2.0  # if the fewest rounds take longer than this, they are all
FLUSH_BYTES = 256 << 20  # several times any card's L2

Run = Callable[[], tuple[Tensor, ...]]


class Captured:
    """A call as a CUDA graph, and the ``outputs`` of one replay of it."""

    def __init__(self, run: Run) -> None:
        self._run = run  # the graph reads the tensors that it holds, so it must outlive the replays
        run()  # compiles, which a capture does not allow
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, stream=_stream()):
            self.outputs = run()
        for output in self.outputs:
            output.zero_()  # work that escaped the capture would go untimed, so it must not count as done
        self.graph.replay()


@contextmanager
def capture_stream(device: torch.device) -> Iterator[None]:
    """Work on the stream that graphs are captured from."""
    torch.get_device_module(device).synchronize()
    with torch.cuda.stream(_stream() if device.type == "cuda" else None):
        yield
    torch.get_device_module(device).synchronize()


@functools.cache
def _stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def median_microseconds(calls: Mapping[str, Captured]) -> dict[str, float]:
    """Replay the graphs in turn. Each round reverses the order, since a card slows as it warms."""
    flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    spans: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in calls}
    order, began = list(calls), time.monotonic()
    for done in range(ROUNDS):
        if done == FEWEST_ROUNDS:
            torch.cuda.synchronize()
            if time.monotonic() - began > SECONDS:
                break
        for name in order:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            flush.zero_()
            start.record()
            calls[name].graph.replay()
            end.record()
            spans[name].append((start, end))
        order.reverse()
    torch.cuda.synchronize()
    return {
        name: 1e3 * statistics.median(start.elapsed_time(end) for start, end in pairs)
        for name, pairs in spans.items()
    }

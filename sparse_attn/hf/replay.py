"""A model's decode step, captured in a CUDA graph once and then replayed."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparse_attn.batch import Batch

TRIES = 2  # the first step may wait for the GPU just because it is the first


class DecodeGraph:
    """Runs ``call(batch, **inputs)`` on tensors at fixed addresses: eagerly at first, then by a graph.

    Args:
        call: The step. It must depend on nothing else that changes, but for tensors that it changes in place.
        batch: One from ``Batch.for_graph``.
        host_state: Describes what the step could change on the host, and a replay would not.
        memory: From ``torch.cuda.graph_pool_handle``, for graphs that may overwrite each other's outputs.
    """

    def __init__(
        self,
        call: Callable[..., Any],
        batch: Batch,
        host_state: Callable[[], object] = tuple,
        memory: Any = None,
    ) -> None:
        self.batch, self._call, self._host_state, self._memory = batch, call, host_state, memory
        self._inputs: dict[str, Tensor] = {}
        self._graph: torch.cuda.CUDAGraph | None = None
        self._tries = TRIES if batch.slots.is_cuda else 0
        self._ready = False  # whether a step has run in a way that can be captured

    @property
    def captured(self) -> bool:
        return self._graph is not None

    def __call__(self, step: Batch, **inputs: Tensor) -> Any:
        """Return the output of ``step``, which the next call may overwrite."""
        self.batch.fill(step)
        if not self._ready:
            return self._try(inputs) if self._tries else self._call(self.batch, **inputs)
        with torch.cuda.device(self.batch.slots.device):
            if self._graph is None:
                self._inputs = {name: tensor.clone() for name, tensor in inputs.items()}
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, self._memory, capture_error_mode="thread_local"):
                    self._output = self._call(self.batch, **self._inputs)
                self._graph = graph
            for name, held in self._inputs.items():
                held.copy_(inputs[name])
            self._graph.replay()
        return self._output

    def _try(self, inputs: dict[str, Tensor]) -> Any:
        """Run a step as it is. That loads its kernels, and shows whether it can be captured."""
        mode, before = torch.cuda.get_sync_debug_mode(), self._host_state()
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", ".*synchronizing CUDA operation")
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                output = self._call(self.batch, **inputs)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        waits = [warning for warning in caught if "synchronizing CUDA operation" in str(warning.message)]
        for other in (warning for warning in caught if warning not in waits):
            warnings.warn_explicit(other.message, other.category, other.filename, other.lineno)
        self._ready = not waits and self._host_state() == before
        self._tries -= not self._ready
        if not self._tries:
            why = (
                f"{waits[0].filename}:{waits[0].lineno} waits for the GPU"
                if waits
                else "the cache's state moves"
            )
            warnings.warn(f"decoding without a CUDA graph, as {why}", stacklevel=2)
        return output

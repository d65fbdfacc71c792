"""``generate()`` with a static cache: a decode step is captured in a CUDA graph once, then replayed."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from sparse_attn.cache.fixed import check_room
from sparse_attn.hf.versions import CACHE_KEYWORD

TRIES = 2  # the first step may wait for the GPU just because it is the first


def decode_call(model: Any, compile_config: Any) -> Callable[..., Any]:
    """Stands in for ``get_compiled_call``. ``torch.compile`` takes minutes, so it runs only if asked for."""
    if compile_config is not None:
        return PreTrainedModel.get_compiled_call(model, compile_config)
    devices = {weight.device for weight in model.parameters()}
    return ReplayedStep(model) if len(devices) == 1 and model.device.type == "cuda" else model.__call__


class ReplayedStep:
    """Calls ``model`` as ``generate()`` does: with the same cache and options, and new tensors each time."""

    def __init__(self, model: Any) -> None:
        self._model, self._tries = model, TRIES
        self._graph: torch.cuda.CUDAGraph | None = None
        self._ready = False  # whether a step has run without waiting for the GPU

    def __call__(self, **arguments: Any) -> Any:
        ids = arguments.get("input_ids")
        wants_more = any(value for name, value in arguments.items() if name.startswith("output_"))
        if ids is None or ids.shape[1] != 1 or wants_more or not self._tries:
            return self._model(**arguments)
        with torch.cuda.device(self._model.device):
            if not self._ready:
                return self._try(arguments)
            if self._graph is None:
                self._graph = self._capture(arguments)
            check_room(self._capacity, self._length, 1)
            for name, held in self._inputs.items():
                held.copy_(arguments[name])
            self._graph.replay()
        self._length += 1
        return self._output

    @property
    def captured(self) -> bool:
        return self._graph is not None

    def follow(self, cache: Any) -> None:
        """Read the cache's length, which something other than a step has changed. This waits for the GPU."""
        self._length = int(cache.get_seq_length())  # a stock cache returns its own counter, a tensor

    def _try(self, arguments: dict[str, Any]) -> Any:
        """Run a step as it is. That compiles its kernels, and shows whether it can be captured."""
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", ".*synchronizing CUDA operation")
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                output = self._model(**arguments)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        waits = [warning for warning in caught if "synchronizing CUDA operation" in str(warning.message)]
        for other in (warning for warning in caught if warning not in waits):
            warnings.warn_explicit(other.message, other.category, other.filename, other.lineno)
        self._ready, self._tries = not waits, self._tries - bool(waits)
        if not self._tries:
            where = f"{waits[0].filename}:{waits[0].lineno}"
            warnings.warn(f"decoding without a CUDA graph, as {where} waits for the GPU", stacklevel=2)
        return output

    def _capture(self, arguments: dict[str, Any]) -> torch.cuda.CUDAGraph:
        cache, graph = arguments[CACHE_KEYWORD], torch.cuda.CUDAGraph()
        self.follow(cache)
        self._capacity = cache.layers[0].get_max_length()
        self._inputs = {name: value.clone() for name, value in arguments.items() if isinstance(value, Tensor)}
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            self._output = self._model(**arguments | self._inputs)
        return graph

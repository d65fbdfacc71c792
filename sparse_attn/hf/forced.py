"""Prefill and decode over given tokens, again and again, in one of the ways that a model can run."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import DynamicCache, StaticCache

from sparse_attn.hf.generation import ReplayedStep, can_replay
from sparse_attn.hf.versions import CACHE_KEYWORD

WARM_STEPS = 3  # by then a graph has been tried, captured and replayed


@dataclass(frozen=True)
class Mode:
    """A way to run a model. With a static cache on a GPU, its step is compiled as ``generate()`` would."""

    name: str
    cache: str  # "dynamic" or "static"
    kernel: SDPBackend | None = None  # that stock attention prefers

    def attention(self) -> AbstractContextManager[Any]:
        if self.kernel is None:
            return nullcontext()
        return sdpa_kernel([self.kernel, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH], set_priority=True)


DYNAMIC = Mode("dynamic", "dynamic")
STATIC = Mode("static", "static")
FLASH = Mode("flash", "dynamic", SDPBackend.FLASH_ATTENTION)
CUDNN = Mode("cuDNN", "dynamic", SDPBackend.CUDNN_ATTENTION)


def stock_modes(model: Any) -> list[Mode]:
    """Return the modes of which any can be a stock model's fastest."""
    if model.device.type != "cuda":
        return [DYNAMIC]
    return [FLASH, CUDNN, STATIC] if can_replay(model) and model._can_compile_fullgraph else [FLASH, CUDNN]


class ForcedRun:
    """Feeds ``ids`` [batch, seq] to a stock or a sparsified model: ``prompt`` of them, then one a step.

    A round is ``reset``, ``prefill`` and ``decode``, without gradients.
    """

    def __init__(self, model: Any, ids: Tensor, prompt: int, chunk: int, mode: Mode = STATIC) -> None:
        self._model, self._mode = model, mode
        static = mode.cache == "static"
        self.cache = StaticCache(model.config, ids.shape[1]) if static else DynamicCache(config=model.config)
        self._step = model.get_compiled_call(None) if static and can_replay(model) else model
        ids = ids.to(model.device)
        self._chunks = [part.contiguous() for part in ids[:, :prompt].split(chunk, 1)]
        self._tokens = ids[:, prompt:].T.contiguous()[:, :, None].unbind()

    @property
    def replays(self) -> bool:
        return self._step.captured if isinstance(self._step, ReplayedStep) else self._step is not self._model

    def warm_up(self) -> None:
        """Run rounds until every kernel is loaded, and the step is captured if it can be."""
        for _ in range(0, WARM_STEPS, len(self._tokens)):
            self.reset()
            self.prefill()
            for _logits in self.decode():
                pass

    def reset(self) -> None:
        """Empty the cache. A static one is emptied in place, which keeps its graph valid."""
        if self._mode.cache == "static":
            self.cache.reset()
        else:
            self.cache = DynamicCache(config=self._model.config)

    def prefill(self, keep: int = 1) -> Tensor:
        """Return the logits [batch, keep or fewer, vocabulary] at the prompt's last positions."""
        logits = [self._call(self._model, part, logits_to_keep=keep) for part in self._chunks]
        return torch.cat(logits, 1)[:, -keep:]

    def decode(self) -> Iterator[Tensor]:
        """Yield each step's logits [batch, 1, vocabulary], which the next step may overwrite."""
        for token in self._tokens:
            yield self._call(self._step, token)

    def _call(self, call: Any, ids: Tensor, **options: Any) -> Tensor:
        with self._mode.attention():
            return call(input_ids=ids, use_cache=True, **{CACHE_KEYWORD: self.cache}, **options).logits

"""Prefill and decode over given tokens, again and again, with one static cache and one CUDA graph."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import StaticCache

from sparse_attn.hf.generation import ReplayedStep
from sparse_attn.hf.replay import TRIES
from sparse_attn.hf.versions import CACHE_KEYWORD


class ForcedRun:
    """Feeds ``ids`` [batch, seq] to a stock or a sparsified model: ``prompt`` of them, then one a step.

    A round is ``reset``, ``prefill`` and ``decode``, without gradients.
    """

    def __init__(self, model: Any, ids: Tensor, prompt: int, chunk: int) -> None:
        self.cache = StaticCache(model.config, ids.shape[1])
        self._model, self._step = model, model
        self._options = {"use_cache": True, CACHE_KEYWORD: self.cache}
        ids = ids.to(model.device)
        self._chunks = [part.contiguous() for part in ids[:, :prompt].split(chunk, 1)]
        self._tokens = ids[:, prompt:].T.contiguous()[:, :, None].unbind()

    @property
    def replays(self) -> bool:
        return isinstance(self._step, ReplayedStep) and self._step.captured

    def warm_up(self) -> None:
        """Run rounds until every kernel is loaded, and the step is captured if it can be."""
        for _ in range(0, TRIES + 1, len(self._tokens)):
            self.reset()
            self.prefill()
            for _logits in self.decode():
                pass

    def reset(self) -> None:
        """Empty the cache in place, which keeps the graph valid."""
        self.cache.reset()

    def prefill(self, keep: int = 1) -> Tensor:
        """Return the logits [batch, keep or fewer, vocabulary] at the prompt's last positions."""
        logits = [self._model(part, logits_to_keep=keep, **self._options).logits for part in self._chunks]
        return torch.cat(logits, 1)[:, -keep:]

    def decode(self) -> Iterator[Tensor]:
        """Yield each step's logits [batch, 1, vocabulary], which the next step may overwrite."""
        for token in self._tokens:
            yield self._step(input_ids=token, **self._options).logits

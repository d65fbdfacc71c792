"""The model that a command works on, named or already loaded, with one line for whatever can be wrong."""

import copy
import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from sparse_attn.config import check_count
from sparse_attn.hf.families import describe, find_decoder
from sparse_attn.hf.loading import load_config, load_outline, load_stock_model, load_tokenizer

GPU_TOKENS = 32768
CPU_TOKENS = 4096


class ModelSource:
    """A folder or hub id, whose parts are loaded when they are asked for.

    Args:
        name: The folder or hub id.
        dtype: Such as ``"bfloat16"``. By default a CPU uses float32, and a GPU 16 bits.
        without_indexer: Whether a ``deepseek_v32`` checkpoint loads as a dense model.
        tokenizer: By default the one saved with the model.
    """

    def __init__(
        self, name: str, dtype: str | None = None, without_indexer: bool = False, tokenizer: Any = None
    ) -> None:
        self.name = name
        self.dtype = dtype
        self.without_indexer = without_indexer
        self._tokenizer = tokenizer

    @functools.cached_property
    def tokenizer(self) -> Any:
        if self._tokenizer is not None:
            return self._tokenizer
        with loading("tokenizer", self.name):
            return load_tokenizer(self.name)

    @functools.cached_property
    def context_limit(self) -> int:
        """How many tokens the model reads at most."""
        return self.outline().config.get_text_config().max_position_embeddings

    def outline(self) -> Any:
        """Return the model without weights, which can take minutes to arrive. Raise if it is not served."""
        with loading("config", self.name):
            outline = load_outline(self.name, dense=self.without_indexer)
        try:
            describe(outline)
        except ValueError as error:
            raise ValueError(f"{self.name} has type {outline.config.model_type}: {error}") from error
        return outline

    def model(self) -> Any:
        """Return a stock model in eval mode, which the caller may sparsify."""
        with loading("weights", self.name):
            model = load_stock_model(self.name, dtype=self._dtype(), dense=self.without_indexer)
        return model.requires_grad_(False)

    def as_stored(self) -> Any:
        """Like ``model``, but on the CPU and in the checkpoint's own dtype."""
        with loading("weights", self.name):
            return load_stock_model(self.name, device="cpu", dense=self.without_indexer)

    def sample_length(self, length: int | None) -> int:
        """Return ``length`` if the model reads that many tokens, and without one what suits the device."""
        limit = self.context_limit
        if length is None:
            return min(limit, GPU_TOKENS if self._on_gpu() else CPU_TOKENS)
        length = check_count("a length", length)
        if length > limit:
            raise ValueError(f"a length must be within the model's limit of {limit:,} tokens, got {length:,}")
        return length

    def _on_gpu(self) -> bool:
        return torch.cuda.is_available()

    def _dtype(self) -> torch.dtype:
        if self.dtype:
            return getattr(torch, self.dtype)
        if not self._on_gpu():
            return torch.float32
        stored = load_config(self.name).dtype
        return torch.float16 if stored == torch.float16 else torch.bfloat16


class _LoadedSource(ModelSource):
    """A caller's model. Work is done on copies that share its weights, so it stays as it was."""

    def __init__(self, model: nn.Module, tokenizer: Any) -> None:
        describe(model)
        if "sparsified" in vars(find_decoder(model)):
            raise ValueError(
                "model must be a stock model, got a sparsified one; call unsparsify(model) first"
            )
        if any(weight.is_meta for weight in model.parameters()):
            raise ValueError("model must hold its weights on one device, got some offloaded or on meta")
        self._model = next(module for module in model.modules() if isinstance(module, PreTrainedModel))
        name = self._model.config.name_or_path
        if tokenizer is None and not name:
            raise ValueError("a model that came from no folder or hub id needs a tokenizer; pass tokenizer=")
        super().__init__(name or type(self._model).__name__, tokenizer=tokenizer)

    def model(self) -> Any:
        shared = {id(weight): weight for weight in self._model.parameters()}
        return copy.deepcopy(self._model, shared).eval()

    outline = as_stored = model

    def _on_gpu(self) -> bool:
        return self._model.device.type == "cuda"


ModelLike = str | os.PathLike[str] | nn.Module | ModelSource


def source_of(model: ModelLike, tokenizer: Any = None) -> ModelSource:
    """Return the source for a folder, a hub id or a loaded model."""
    if isinstance(model, ModelSource):
        return model
    if isinstance(model, str | os.PathLike):
        return ModelSource(os.fspath(model), tokenizer=tokenizer)
    return _LoadedSource(model, tokenizer)


@contextmanager
def loading(part: str, name: str) -> Iterator[None]:
    """Name the model in the loaders' errors, which are of many types and seldom say which file is damaged."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"cannot load the {part} of {name}: {error}") from error

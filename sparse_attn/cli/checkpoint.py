"""Loading what ``--model`` names, with one line for whatever can be wrong with it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig
from transformers.utils import logging

from sparse_attn.hf import load_model, load_tokenizer
from sparse_attn.hf.loading import load_outline

GPU_TOKENS, CPU_TOKENS = 32768, 4096
MODEL_TYPES = (
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "deepseek_v2",
    "deepseek_v3",
    "deepseek_v32",
    "glm_moe_dsa",
)


@dataclass(frozen=True)
class Source:
    """A model as the flags name it. Without a ``dtype`` a CPU uses float32, and a GPU 16 bits."""

    name: str
    dtype: str | None = None
    without_indexer: bool = False

    def tokenizer(self) -> Any:
        with loading("tokenizer", self.name):
            return load_tokenizer(self.name)

    def model(self) -> Any:
        gpu = torch.cuda.is_available()
        with loading("weights", self.name):
            stored = AutoConfig.from_pretrained(self.name).dtype
            usual = (torch.float16 if stored == torch.float16 else torch.bfloat16) if gpu else torch.float32
            dtype = getattr(torch, self.dtype) if self.dtype else usual
            return load_model(self.name, dtype=dtype, dense=self.without_indexer).requires_grad_(False)

    def as_stored(self) -> Any:
        """Return the model on the CPU, in the checkpoint's own dtype."""
        with loading("weights", self.name):
            return load_model(self.name, device="cpu", dense=self.without_indexer)

    def outline(self) -> Any:
        """Return the model without weights, to check what it is before they arrive."""
        with loading("config", self.name):
            return load_outline(self.name, dense=self.without_indexer)

    def window(self, length: int | None) -> int:
        """Return ``length`` if the model reads that many tokens, and without one what suits the device."""
        limit = context_limit(self.name)
        if length is not None and length > limit:
            raise ValueError(f"a length must be within the model's limit of {limit:,} tokens, got {length:,}")
        return length or min(limit, GPU_TOKENS if torch.cuda.is_available() else CPU_TOKENS)


def context_limit(name: str, model_types: Sequence[str] = MODEL_TYPES) -> int:
    """Return how many tokens the model reads at most. Raise if it is missing or of another type.

    Only the config is read, since weights can take minutes to arrive.
    """
    if Path(name).is_dir():
        logging.disable_progress_bar()  # nothing will be downloaded
    with loading("config", name):
        model_type = PreTrainedConfig.get_config_dict(name)[0].get("model_type")
    if model_type not in model_types:
        raise ValueError(f"--model must be of type {' or '.join(model_types)}, got {model_type} ({name})")
    with loading("config", name):
        return AutoConfig.from_pretrained(name).max_position_embeddings


@contextmanager
def loading(part: str, name: str) -> Iterator[None]:
    """The loaders raise errors of many types on a damaged file, and most do not say which file."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"cannot load the {part} of {name}: {error}") from error

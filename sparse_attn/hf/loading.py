"""Loading a stock model and its tokenizer, from a folder or the hub."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    DeepseekV3Config,
    GenerationConfig,
    PreTrainedConfig,
)
from transformers.utils import GENERATION_CONFIG_NAME, cached_file, logging

from sparse_attn.hf.families import FAMILIES
from sparse_attn.hf.fp8 import read_dequantized

_ONLY_WITH_INDEXER = ("model_type", "architectures", "layer_types")


def load_model(
    name_or_dir: str | os.PathLike[str],
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    dense: bool = False,
) -> Any:
    """Load a stock language model from a folder or the hub. Block-wise FP8 weights are dequantised.

    Args:
        name_or_dir: A folder or a hub id.
        device: By default the GPU, if there is one.
        dtype: By default the checkpoint's.
        dense: Whether a ``deepseek_v32`` checkpoint loads without its indexers, as ``DeepseekV3ForCausalLM``.

    Returns:
        The model, in eval mode.
    """
    source = os.fspath(name_or_dir)
    config = _served_config(source, dense)
    with _quiet():
        model, report = _from_pretrained(source, config, dtype)
    if missing := sorted(report["missing_keys"]):
        raise ValueError(
            f"{source} must hold every weight of its model, got {len(missing)} missing, such as "
            f"{missing[0]}; download or save the checkpoint again"
        )
    model.config.name_or_path = source  # which loading from a state dict loses
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return model.to(device).eval()


def load_outline(name_or_dir: str | os.PathLike[str], *, dense: bool = False) -> Any:
    """Return the model that ``load_model`` would, on the meta device. Only the config is read."""
    config = _served_config(os.fspath(name_or_dir), dense)
    if _is_block_fp8(config):
        del config.quantization_config
    auto: Any = AutoModelForImageTextToText if _is_multimodal(config) else AutoModelForCausalLM
    with torch.device("meta"):
        return auto.from_config(config, trust_remote_code=False)


def load_tokenizer(name_or_dir: str | os.PathLike[str]) -> Any:
    """Load a model's tokenizer, or say that there is none.

    Args:
        name_or_dir: A folder or a hub id.

    Returns:
        The tokenizer.
    """
    source = os.fspath(name_or_dir)
    missing = ValueError(
        f"{source} must hold a tokenizer, got no tokenizer.json; save the model's tokenizer there"
    )
    try:
        tokenizer = AutoTokenizer.from_pretrained(source)
    except ValueError as error:
        if Path(source).is_dir() and not any(Path(source).glob("tokenizer*")):
            raise missing from error
        raise
    if tokenizer.get_vocab().keys() <= set(tokenizer.all_special_tokens):  # made up from the config alone
        raise missing
    return tokenizer


def load_config(source: str) -> Any:
    """Return a model's config. One of a family's other names, such as Kimi K2's, gives the family's type."""
    values = PreTrainedConfig.get_config_dict(source)[0]
    for family in FAMILIES:
        if values.get("model_type") in family.model_types[1:]:
            own = {name: value for name, value in values.items() if name not in ("model_type", "auto_map")}
            return AutoConfig.for_model(family.model_types[0], **own)
    return AutoConfig.from_pretrained(source, trust_remote_code=False)


def _served_config(source: str, dense: bool) -> Any:
    config = load_config(source)
    if not _is_multimodal(config) and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"{source} must be a causal language model, got one of type {config.model_type}")
    return _without_indexer(config) if dense else config


def _is_multimodal(config: Any) -> bool:
    """Whether the text decoder lies in a wrapper. Such a checkpoint loads whole."""
    return type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def _from_pretrained(source: str, config: Any, dtype: torch.dtype | None) -> tuple[Any, dict[str, Any]]:
    classes: Any = (
        MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if _is_multimodal(config) else MODEL_FOR_CAUSAL_LM_MAPPING
    )
    load = functools.partial(classes[type(config)].from_pretrained, config=config, output_loading_info=True)
    if not _is_block_fp8(config):
        return load(source, dtype=dtype or "auto")
    quantization = config.quantization_config
    del config.quantization_config
    dtype = dtype or config.dtype or torch.bfloat16
    state = read_dequantized(source, quantization["weight_block_size"], dtype)
    model, report = load(None, state_dict=state, dtype=dtype)
    if cached_file(source, GENERATION_CONFIG_NAME, _raise_exceptions_for_missing_entries=False):
        model.generation_config = GenerationConfig.from_pretrained(source)
    return model, report


def _is_block_fp8(config: Any) -> bool:
    quantization = getattr(config, "quantization_config", None) or {}
    return quantization.get("quant_method") == "fp8" and bool(quantization.get("weight_block_size"))


def _without_indexer(config: Any) -> DeepseekV3Config:
    if config.model_type != "deepseek_v32":
        raise ValueError(
            f"a dense model needs a deepseek_v32 checkpoint, got {config.model_type}; "
            "sparsify with a budget that covers the context is dense attention too"
        )
    return as_v3(config)


def as_v3(config: Any) -> DeepseekV3Config:
    """Return the config of a model with indexers as that of a dense one with the same other weights."""
    values = {name: value for name, value in config.to_dict().items() if name not in _ONLY_WITH_INDEXER}
    values["first_k_dense_replace"] = config.mlp_layer_types.count("dense")  # V3 reads only this
    return DeepseekV3Config(**values)


@contextmanager
def _quiet() -> Iterator[None]:
    """Hold back the table of unused weights: a dense model leaves every indexer's unused, by design."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)

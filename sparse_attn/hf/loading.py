"""Loading a model and its tokenizer, from a folder or the hub."""

import functools
import json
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
from transformers.utils import (
    CONFIG_NAME,
    GENERATION_CONFIG_NAME,
    cached_file,
    find_adapter_config_file,
    logging,
)

from sparse_attn.hf import saved
from sparse_attn.hf.families import FAMILIES
from sparse_attn.hf.fp8 import read_dequantized
from sparse_attn.hf.install import install
from sparse_attn.hf.settings import Settings

_ONLY_WITH_INDEXER = ("model_type", "architectures", "layer_types", saved.KEY)


def load_model(
    name_or_dir: str | os.PathLike[str],
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    dense: bool = False,
) -> Any:
    """Load a language model from a folder or the hub, sparsified if it was so when it was saved.

    An adapter loads on top of its base model. Block-wise FP8 weights are dequantised.

    Args:
        name_or_dir: A folder or a hub id.
        device: By default the GPU, if there is one.
        dtype: By default the checkpoint's.
        dense: Whether to load it with dense attention: without its saved settings, and a ``deepseek_v32``
            checkpoint without its indexers, as ``DeepseekV3ForCausalLM``.

    Returns:
        The model, in eval mode.
    """
    model = load_stock_model(name_or_dir, device=device, dtype=dtype, dense=dense)
    if saved.find_record(model) is not None:
        install(model, saved.with_saved(Settings(), model))
    return model


def load_stock_model(
    name_or_dir: str | os.PathLike[str],
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    dense: bool = False,
) -> Any:
    """Like ``load_model``, but leave the saved settings for a later ``sparsify`` to apply."""
    name = os.fspath(name_or_dir)
    source, _ = _base_and_adapter(name)
    config = _served_config(name, dense)
    with _quiet():
        model, report = _from_pretrained(source, config, dtype)
    if missing := sorted(report["missing_keys"]):
        raise ValueError(
            f"{source} must hold every weight of its model, got {len(missing)} missing, such as "
            f"{missing[0]}; download or save the checkpoint again"
        )
    model.config.name_or_path = source  # which loading from a state dict loses
    if source != name:
        _load_adapter(model, name, dense)
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return model.to(device).eval()


def load_outline(name_or_dir: str | os.PathLike[str], *, dense: bool = False) -> Any:
    """Return the model that ``load_stock_model`` would, on the meta device. Only the config is read."""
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
    if not cached_file(source, "tokenizer_config.json", _raise_exceptions_for_missing_entries=False):
        source, _ = _base_and_adapter(source)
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
    source, _ = _base_and_adapter(source)
    values = PreTrainedConfig.get_config_dict(source)[0]
    for family in FAMILIES:
        if values.get("model_type") in family.model_types[1:]:
            own = {name: value for name, value in values.items() if name not in ("model_type", "auto_map")}
            return AutoConfig.for_model(family.model_types[0], **own)
    return AutoConfig.from_pretrained(source, trust_remote_code=False)


def _base_and_adapter(name: str) -> tuple[str, dict[str, Any]]:
    """Return where the weights of ``name`` are, and its adapter's config. That is empty for a whole model."""
    file = find_adapter_config_file(name)
    if file is None or cached_file(name, CONFIG_NAME, _raise_exceptions_for_missing_entries=False):
        return name, {}
    adapter = json.loads(Path(file).read_bytes())
    if not adapter.get("base_model_name_or_path"):
        raise ValueError(f"{file} must name its base_model_name_or_path, got none; write it in there")
    return adapter["base_model_name_or_path"], adapter


def _load_adapter(model: Any, name: str, dense: bool) -> None:
    report = model.load_adapter(name)
    if unused := sorted(key for key in report.unexpected_keys if not (dense and ".indexer." in key)):
        raise ValueError(
            f"{name} must adapt only what its base model has, got {len(unused)} more weights, such as "
            f"{unused[0]}; make the model that it was trained on, and load it there with peft"
        )
    for adapter in model.peft_config.values():
        (adapter.auto_mapping or {}).pop(saved.KEY, None)  # the model's config has taken it over


def _served_config(source: str, dense: bool) -> Any:
    """Return the config to load with. An adapter's saved settings take the place of its base model's."""
    config = load_config(source)
    config.name_or_path, adapter = _base_and_adapter(source)
    if record := (adapter.get("auto_mapping") or {}).get(saved.KEY):
        setattr(config, saved.KEY, record | {"folder": source})
    if not _is_multimodal(config) and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"{source} must be a causal language model, got one of type {config.model_type}")
    return _dense_config(config) if dense else config


def _is_multimodal(config: Any) -> bool:
    """Whether the text decoder lies in a wrapper. Such a checkpoint loads whole."""
    return type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def _from_pretrained(source: str, config: Any, dtype: torch.dtype | None) -> tuple[Any, dict[str, Any]]:
    classes: Any = (
        MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if _is_multimodal(config) else MODEL_FOR_CAUSAL_LM_MAPPING
    )
    load = functools.partial(classes[type(config)].from_pretrained, config=config, output_loading_info=True)
    # DeepSeek-V4 names its scales otherwise and may have FP4 experts, which only transformers reads.
    if not _is_block_fp8(config) or config.model_type == "deepseek_v4":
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


def _dense_config(config: Any) -> Any:
    vars(config).pop(saved.KEY, None)
    if not any(family.indexed and config.model_type in family.model_types for family in FAMILIES):
        return config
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

"""The work of ``sparsify``: check everything, then swap the attention layers and hook the model."""

from dataclasses import fields
from typing import Any

from torch import nn
from transformers import DeepseekV32Model, GlmMoeDsaModel, PreTrainedModel

from sparse_attn.cache import LatentCache
from sparse_attn.config import SparseMLAConfig, check_positive
from sparse_attn.hf.attention import SparseSelfAttention
from sparse_attn.hf.step import begin_step, end_step
from sparse_attn.ops._dispatch import BACKENDS


def install(model: nn.Module, budget: int | None, kv_cache: str, backend: str) -> None:
    decoder = _find_decoder(model)
    config = _layer_config(decoder.config, budget)
    LatentCache(kv_cache).check_fits(config)
    if backend not in BACKENDS:  # whether the device suits it is known only at the call
        raise ValueError(f"backend must be one of {BACKENDS}, got {backend!r}")

    for layer in decoder.layers:
        layer.self_attn = SparseSelfAttention(layer.self_attn, config, decoder.config, kv_cache, backend)
    for module in model.modules():
        holds_decoder = isinstance(module, PreTrainedModel) and module.base_model is decoder
        if holds_decoder and begin_step not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(begin_step, with_kwargs=True)
            module.register_forward_hook(end_step, with_kwargs=True)


def _find_decoder(model: nn.Module) -> Any:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    decoders = [module for module in modules if isinstance(module, DeepseekV32Model | GlmMoeDsaModel)]
    if len(decoders) != 1:
        raise ValueError(
            "model must be one transformers model of type deepseek_v32 or glm_moe_dsa, which have an "
            f"indexer, got {type(model).__name__}; load one with AutoModelForCausalLM, without remote code"
        )
    return decoders[0]


def _layer_config(source: Any, budget: int | None) -> SparseMLAConfig:
    values = {
        size.name: getattr(source, size.name)
        for size in fields(SparseMLAConfig)
        if size.type in (int, int | None)
    }
    if budget is not None:
        check_positive("budget", budget)
        values["index_topk"] = budget
    rope = dict(source.rope_parameters)
    if rope["rope_type"] == "yarn" and rope.get("factor") is None:
        rope["factor"] = source.max_position_embeddings / rope["original_max_position_embeddings"]
    return SparseMLAConfig(
        **values,
        attention_bias=source.attention_bias,
        indexer_rope_interleave=source.model_type == "glm_moe_dsa",
        rope_parameters=rope,
    )

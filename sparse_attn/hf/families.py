"""The architectures that we serve, told apart by their modules: a config may name another type."""

from typing import Any

from torch import nn
from transformers import (
    DeepseekV2Model,
    DeepseekV3Model,
    DeepseekV32Model,
    GlmMoeDsaModel,
    LlamaModel,
    MistralModel,
    Qwen2Model,
    Qwen3Model,
)

from sparse_attn.config import LayerConfig, SparseGQAConfig, SparseMLAConfig
from sparse_attn.gates import GateSpec

_TARGETS = {
    "indexer": (DeepseekV32Model, GlmMoeDsaModel),
    "mla": (DeepseekV2Model, DeepseekV3Model),
    "gqa": (LlamaModel, MistralModel, Qwen2Model, Qwen3Model),
}
_MLA_SIZES = (
    "hidden_size",
    "num_attention_heads",
    "q_lora_rank",
    "kv_lora_rank",
    "qk_nope_head_dim",
    "qk_rope_head_dim",
    "v_head_dim",
)
INDEXER_SIZES = ("index_n_heads", "index_head_dim", "index_topk")


def describe(model: nn.Module) -> GateSpec:
    """Return what a gate for ``model``, stock or sparsified, has to fit."""
    decoder = find_decoder(model)
    return GateSpec.of(layer_config(decoder), indexed_layers(decoder) or range(len(decoder.layers)))


def find_decoder(model: nn.Module) -> Any:
    """Return the module of ``model`` that holds the layers."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    decoders = [module for module in modules if target_of(module)]
    if len(decoders) != 1:
        raise ValueError(
            "model must be one transformers model of type llama, mistral, qwen2, qwen3, deepseek_v2, "
            f"deepseek_v3, deepseek_v32 or glm_moe_dsa, got {type(model).__name__}; "
            "load one with AutoModelForCausalLM, without remote code"
        )
    return decoders[0]


def target_of(decoder: nn.Module) -> str | None:
    return next((target for target, classes in _TARGETS.items() if isinstance(decoder, classes)), None)


def indexed_layers(decoder: Any) -> list[int]:
    """Return the numbers of the layers that have an indexer: their own, or one that ``sparsify`` added."""
    return [n for n, layer in enumerate(decoder.layers) if getattr(layer.self_attn, "indexer", None)]


def layer_config(decoder: Any) -> LayerConfig:
    return _gqa_config(decoder) if target_of(decoder) == "gqa" else _mla_config(decoder)


def _mla_config(decoder: Any) -> SparseMLAConfig:
    source = decoder.config
    names = _MLA_SIZES + (INDEXER_SIZES if indexed_layers(decoder) else ())
    sizes: dict[str, Any] = {"index_topk": None} | {name: getattr(source, name) for name in names}
    rope = dict(source.rope_parameters)
    if rope["rope_type"] == "yarn" and rope.get("factor") is None:
        rope["factor"] = source.max_position_embeddings / rope["original_max_position_embeddings"]
    return SparseMLAConfig(
        **sizes,
        attention_bias=source.attention_bias,
        rope_interleave=not isinstance(decoder, DeepseekV3Model) or bool(source.rope_interleave),
        indexer_rope_interleave=isinstance(decoder, GlmMoeDsaModel),
        rope_parameters=rope,
    )


def _gqa_config(decoder: Any) -> SparseGQAConfig:
    """RoPE, biases and norms are left out: the model's own tables and submodules bring them."""
    source = decoder.config
    _refuse_sliding_window(decoder)
    return SparseGQAConfig(
        hidden_size=source.hidden_size,
        num_attention_heads=source.num_attention_heads,
        num_key_value_heads=source.num_key_value_heads,
        head_dim=getattr(source, "head_dim", None) or source.hidden_size // source.num_attention_heads,
    )


def _refuse_sliding_window(decoder: Any) -> None:
    source = decoder.config
    if isinstance(decoder, MistralModel):
        slides = source.sliding_window is not None
    else:
        slides = not isinstance(decoder, LlamaModel) and "sliding_attention" in source.layer_types
    if slides:
        raise ValueError(
            f"the model must attend to its whole context, got a sliding_window of {source.sliding_window}; "
            "if your contexts fit that window, load the model with sliding_window=None "
            '(Qwen: use_sliding_window=False, and layer_types all "full_attention")'
        )

"""Which models we serve, and how we enter each.

Dense GQA and MHA decoders need no record: their attention modules stay, and call our attention function. A
family with latent attention or an indexer has a ``Family``, because absorption and the FP8 indexer replace
its module. Models are told apart by their modules, since a config may name another type.
"""

import inspect
from dataclasses import dataclass, replace
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.models.deepseek_v2.modeling_deepseek_v2 import DeepseekV2Attention, DeepseekV2RMSNorm
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention, DeepseekV3RMSNorm
from transformers.models.deepseek_v32.modeling_deepseek_v32 import DeepseekV32Attention, DeepseekV32RMSNorm
from transformers.models.glm4_moe_lite.modeling_glm4_moe_lite import Glm4MoeLiteAttention, Glm4MoeLiteRMSNorm
from transformers.models.glm_moe_dsa.modeling_glm_moe_dsa import GlmMoeDsaAttention, GlmMoeDsaRMSNorm

from sparse_attn.config import LayerConfig, SparseGQAConfig, SparseMLAConfig
from sparse_attn.gates import GateSpec
from sparse_attn.hf.models.axk2 import AXK2Layer
from sparse_attn.hf.models.base import INDEXER_SIZES, FamilyLayer
from sparse_attn.hf.models.deepseek_v4 import DeepseekV4Layer
from sparse_attn.hf.models.dots3_note import Dots3NoteLayer
from sparse_attn.hf.models.glm5_next import Glm5NextLayer
from sparse_attn.hf.models.hy_v4 import HYV4Layer
from sparse_attn.hf.models.kolibri1_1 import Kolibri1_1Layer
from sparse_attn.hf.models.minimax_m3_vl import MiniMaxM3Layer
from sparse_attn.hf.models.mistral_large4 import MistralLarge4Layer
from sparse_attn.hf.models.qwen4 import Qwen4Layer
from sparse_attn.introspection.plain import plain_norms

_MLA_SIZES = (
    "hidden_size",
    "num_attention_heads",
    "q_lora_rank",
    "kv_lora_rank",
    "qk_nope_head_dim",
    "qk_rope_head_dim",
    "v_head_dim",
)
_GQA_LAYERS = ("full_attention", "attention", "sliding_attention")


@dataclass(frozen=True, kw_only=True)
class Family:
    """A kind of model whose attention module ``SparseMLA`` replaces.

    Without a ``layer``, its module must have the submodules of DeepSeek's, and its config the fields of
    ``SparseMLAConfig``.

    Args:
        model_types: Its names in a config. The first is transformers' own, and ``load_model`` reads the
            others as that one.
        attention: The class of its attention module, or that class's dotted path. Subclasses belong to the
            family too.
        norm: Its RMSNorm class, if that is ``weight * x / rms(x)`` with a ``variance_epsilon``. A kernel then
            stands in for it.
        indexed: Whether it has indexers of its own.
        outputs: How many values its attention module returns.
        rope_interleave: Whether attention pairs channels as (2i, 2i + 1). None reads that from the config.
        indexer_rope_interleave: Whether its indexer does.
        layer: For the library's own families whose wiring differs from DeepSeek's, the module that has it.
    """

    model_types: tuple[str, ...]
    attention: type[nn.Module] | str
    norm: type[nn.Module] | None = None
    indexed: bool = False
    outputs: int = 2
    rope_interleave: bool | None = True
    indexer_rope_interleave: bool = False
    layer: type[FamilyLayer] | None = None

    def owns(self, module: nn.Module) -> bool:
        if not isinstance(self.attention, str):
            return isinstance(module, self.attention)
        paths = (f"{kind.__module__}.{kind.__name__}" for kind in type(module).__mro__)
        return self.attention in paths and (self.layer is None or self.layer.serves(module))


FAMILIES: list[Family] = []


def register_family(family: Family) -> None:
    """Let ``sparsify`` serve another model with latent attention.

    Args:
        family: Its record. It takes precedence over those that came before.
    """
    if not isinstance(family, Family):
        raise ValueError(f"family must be a Family, got {type(family).__name__}")
    FAMILIES.insert(0, family)
    if family.norm is not None:
        plain_norms[family.norm] = "variance_epsilon"


def _wired(name: str, attention: str, layer: type[FamilyLayer], outputs: int = 2) -> Family:
    """Its class goes by name, since not every release of transformers has it."""
    path = f"transformers.models.{name}.modeling_{name}.{attention}"
    return Family(model_types=(name,), attention=path, layer=layer, indexed=True, outputs=outputs)


for _family in (
    Family(model_types=("deepseek_v2",), attention=DeepseekV2Attention, norm=DeepseekV2RMSNorm),
    Family(
        model_types=("deepseek_v3", "kimi_k2"),
        attention=DeepseekV3Attention,
        norm=DeepseekV3RMSNorm,
        rope_interleave=None,
    ),
    Family(
        model_types=("glm4_moe_lite",),
        attention=Glm4MoeLiteAttention,
        norm=Glm4MoeLiteRMSNorm,
        rope_interleave=None,
    ),
    Family(
        model_types=("deepseek_v32",), attention=DeepseekV32Attention, norm=DeepseekV32RMSNorm, indexed=True
    ),
    Family(
        model_types=("glm_moe_dsa",),
        attention=GlmMoeDsaAttention,
        norm=GlmMoeDsaRMSNorm,
        indexed=True,
        outputs=3,
        indexer_rope_interleave=True,
    ),
    _wired("axk2", "AXK2Attention", AXK2Layer),
    _wired("deepseek_v4", "DeepseekV4Attention", DeepseekV4Layer),
    _wired("dots3_note", "Dots3NoteTextAttention", Dots3NoteLayer),
    _wired("glm5_next", "Glm5NextTextAttention", Glm5NextLayer, outputs=3),
    _wired("hy_v4", "HYV4Attention", HYV4Layer, outputs=3),
    _wired("mistral_large4", "MistralLarge4TextAttention", MistralLarge4Layer, outputs=3),
    _wired("kolibri1_1", "Kolibri1_1Attention", Kolibri1_1Layer, outputs=3),
    _wired("minimax_m3_vl", "MiniMaxM3VLAttention", MiniMaxM3Layer),
    _wired("qwen4", "Qwen4TextAttention", Qwen4Layer),
    _wired("qwen4_exp", "Qwen4ExpTextAttention", Qwen4Layer),
    _wired("qwen4_moe", "Qwen4MoeTextAttention", Qwen4Layer),
):
    register_family(_family)


def describe(model: nn.Module) -> GateSpec:
    """Tell what a gate for a model has to fit.

    Args:
        model: A stock or a sparsified transformers model.

    Returns:
        The dimensions of its layers that attend to their whole context, or of its indexers.
    """
    decoder = find_decoder(model)
    if not (layers := gated_layers(decoder)):
        raise ValueError(
            f"a gate needs a layer that attends to its whole context, got a {decoder.config.model_type} with "
            "a sliding_window in every layer; sparsify it without a gate"
        )
    spec = GateSpec.of(layer_config(decoder), layers)
    scale = getattr(attention_modules(decoder)[layers[0]], "scaling", None)
    return replace(spec, scale=float(scale)) if spec.target == "gqa" and scale else spec


def find_decoder(model: nn.Module) -> Any:
    """Return the text decoder in ``model``: the innermost transformers model that holds its attention."""
    models = (
        [one for one in model.modules() if isinstance(one, PreTrainedModel)]
        if isinstance(model, nn.Module)
        else []
    )
    if not models:
        raise ValueError(f"model must be a transformers model, got {type(model).__name__}")
    holders = [one for one in models if any(map(_is_attention, one.modules()))]
    decoders = [
        one for one in holders if not any(other is not one and other in holders for other in one.modules())
    ]
    if models[0].config.is_encoder_decoder:
        raise _unserved(models[0], "is an encoder-decoder")
    if len(decoders) != 1:
        why = f"has {len(decoders)} decoders; pass one of them" if decoders else _NO_ATTENTION
        raise _unserved(models[0], why)
    _check_served(decoders[0])
    return decoders[0]


_NO_ATTENTION = "has no causal attention that goes through transformers' attention interface"


def attention_modules(decoder: Any) -> dict[int, Any]:
    """Return the attention module of each layer that has one, by the layer's number."""
    return {module.layer_idx: module for module in decoder.modules() if _is_attention(module)}


def family_of(decoder: Any) -> Family | None:
    """Return the record of a model with latent attention, and None for GQA."""
    return _family_of(next(filter(_is_attention, decoder.modules())))


def target_of(decoder: Any) -> str:
    """Return what the stock model has: ``"gqa"``, ``"mla"`` or an ``"indexer"``."""
    family = family_of(decoder)
    return "gqa" if family is None else "indexer" if family.indexed else "mla"


def layer_type(decoder: Any) -> type[FamilyLayer] | None:
    """Return the module of a family that has wiring of its own."""
    family = family_of(decoder)
    return None if family is None else family.layer


def indexed_layers(decoder: Any) -> list[int]:
    """Return the numbers of the layers that have an indexer: their own, or one that ``sparsify`` added."""
    return [
        number
        for number, module in attention_modules(decoder).items()
        if any(getattr(holder, "indexer", None) for holder in (module, *module.children()))
    ]


def gated_layers(decoder: Any) -> list[int]:
    """Return the numbers of the layers that a gate may serve."""
    modules = attention_modules(decoder)
    return indexed_layers(decoder) or [n for n in modules if not slides(decoder.config, modules[n])]


def window_of(config: Any, module: Any) -> int | None:
    """Return the sliding window of an attention module, if it has one."""
    if (family := _family_of(module)) is not None:
        return family.layer.window(stock_of(module)) if family.layer else None
    types = getattr(config, "layer_types", None)
    if types and types[module.layer_idx] != "sliding_attention":
        return None
    return getattr(module, "sliding_window", None) or getattr(config, "sliding_window", None) or None


def slides(config: Any, module: Any) -> bool:
    """Whether a layer has a window that is shorter than the model's longest context."""
    window = window_of(config, module)
    return window is not None and window < (getattr(config, "max_position_embeddings", None) or window + 1)


def layer_config(decoder: Any) -> LayerConfig:
    """Return the dimensions of the layers that a gate may serve, or failing those of the first."""
    family, modules = family_of(decoder), attention_modules(decoder)
    if family is not None and family.layer is not None:
        return family.layer.configure(stock_of(modules[indexed_layers(decoder)[0]]))
    if family is not None:
        return _mla_config(decoder, family)
    return gqa_config(decoder.config, modules[min(gated_layers(decoder) or modules)])


def stock_of(module: nn.Module) -> Any:
    """Return a stock attention module, or the one that ours has replaced."""
    return vars(module).get("stock", module)


def gqa_config(config: Any, module: Any) -> SparseGQAConfig:
    """RoPE, biases and norms are left out: the stock module brings them."""
    heads = config.num_attention_heads
    groups = getattr(module, "num_key_value_groups", None)
    width = getattr(module, "head_dim", None) or getattr(config, "head_dim", None)
    return SparseGQAConfig(
        hidden_size=config.hidden_size,
        num_attention_heads=heads,
        num_key_value_heads=heads // groups
        if groups
        else getattr(config, "num_key_value_heads", None) or heads,
        head_dim=width or config.hidden_size // heads,
    )


def _mla_config(decoder: Any, family: Family) -> SparseMLAConfig:
    source = decoder.config
    names = _MLA_SIZES + (INDEXER_SIZES if indexed_layers(decoder) else ())
    sizes: dict[str, Any] = {"index_topk": None} | {name: getattr(source, name) for name in names}
    rope = dict(source.rope_parameters)
    if rope["rope_type"] == "yarn" and rope.get("factor") is None:
        rope["factor"] = source.max_position_embeddings / rope["original_max_position_embeddings"]
    return SparseMLAConfig(
        **sizes,
        attention_bias=source.attention_bias,
        rope_interleave=bool(source.rope_interleave)
        if family.rope_interleave is None
        else family.rope_interleave,
        indexer_rope_interleave=family.indexer_rope_interleave,
        rope_parameters=rope,
    )


def _family_of(module: nn.Module) -> Family | None:
    """Our own module remembers the family of the one that it replaced."""
    own = vars(module).get("family")
    return own if isinstance(own, Family) else next((f for f in FAMILIES if f.owns(module)), None)


def _is_attention(module: nn.Module) -> bool:
    if not isinstance(vars(module).get("layer_idx"), int):
        return False
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    through_interface = code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names
    return _family_of(module) is not None or (
        through_interface and getattr(module, "is_causal", False) is True
    )


def _check_served(decoder: Any) -> None:
    """Refuse what the structure shows. The attention function refuses what only a call does."""
    modules = list(filter(_is_attention, decoder.modules()))
    if len(modules) != len(attention_modules(decoder)):
        raise _unserved(decoder, "has several attention modules in one layer")
    if len({_family_of(module) for module in modules}) > 1:
        raise _unserved(decoder, "mixes several kinds of attention")
    if hasattr(decoder, "_setup_cache"):
        raise _unserved(decoder, "keeps a state outside its cache")
    if (family := _family_of(modules[0])) is not None:
        if family.layer is not None and not indexed_layers(decoder):
            raise _unserved(decoder, "has no layer with an indexer")
        return
    types = getattr(decoder.config, "layer_types", None)
    for module in modules:
        if hasattr(module, "kv_b_proj") or any("index" in name for name, _ in module.named_children()):
            raise _unserved(decoder, "has latent attention or an indexer of a kind that no Family describes")
        if types and types[module.layer_idx] not in _GQA_LAYERS:
            raise _unserved(decoder, f"has layers of type {types[module.layer_idx]}")


def _unserved(model: Any, why: str) -> ValueError:
    latent = ", ".join(sorted(name for family in FAMILIES for name in family.model_types))
    return ValueError(
        f"sparse_attn does not serve {model.config.model_type} ({type(model).__name__}), which {why}. "
        f"It serves decoders with GQA or MHA, and {latent}"
    )

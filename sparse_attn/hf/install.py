"""The work of ``sparsify`` and ``unsparsify``. Everything is checked before the model is changed."""

import copy
import uuid
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    DynamicCache,
    GenerationMixin,
    PreTrainedModel,
)
from transformers.cache_utils import CacheLayerMixin, LinearAttentionCacheLayerMixin
from transformers.masking_utils import create_masks_for_generate

from sparse_attn.cache import Buffers, formats
from sparse_attn.config import LayerConfig, SparseMLAConfig
from sparse_attn.hf import generation
from sparse_attn.hf.families import (
    INDEXER_SIZES,
    attention_modules,
    family_of,
    find_decoder,
    gqa_config,
    layer_config,
    layer_type,
    slides,
    stock_of,
    window_of,
)
from sparse_attn.hf.forward import decoder_forward, model_forward
from sparse_attn.hf.gqa import GQALayer, attention_function
from sparse_attn.hf.loss import TiedLoss
from sparse_attn.hf.masks import mask_for_generate, mask_function
from sparse_attn.hf.mla import MLASelfAttention
from sparse_attn.hf.norms import fuse_norms
from sparse_attn.hf.overrides import override, remove_overrides
from sparse_attn.hf.saving import follow_peft, save_model
from sparse_attn.hf.settings import Choice, Settings, choose
from sparse_attn.hf.step import IMPLEMENTATION, Sparsified, is_selected
from sparse_attn.ops.dispatch import BACKENDS
from sparse_attn.parallel.heads import shard_selector
from sparse_attn.parallel.ranks import Ranks

AttentionInterface.register(IMPLEMENTATION, attention_function)
AttentionMaskInterface.register(IMPLEMENTATION, mask_function)

_AROUND_THE_DECODER = {
    "forward": model_forward,
    "create_masks_for_generate": mask_for_generate,
    "_prepare_cache_for_generation": generation.prepare_cache,
    "_valid_auto_compile_criteria": generation.wants_decode_call,
    "get_compiled_call": generation.decode_call,
    "init_continuous_batching": generation.refuse_continuous_batching,
}


def install(model: nn.Module, settings: Settings) -> None:
    decoder = find_decoder(model)
    kv_cache = "auto" if settings.kv_cache is None else settings.kv_cache
    settings = replace(settings, kv_cache=kv_cache)
    ranks = _tensor_parallel_ranks(model)
    _check_family(decoder, settings, ranks)
    check_options(layer_config(decoder), kv_cache, settings.backend, settings.offload)
    _check_cache_layers(decoder)
    choice = choose(decoder, settings)
    modules, config, before = attention_modules(decoder), decoder.config, vars(decoder).get("sparsified")
    windows = {n: window for n, module in modules.items() if (window := window_of(config, module))}
    sliding = {n: window for n, window in windows.items() if slides(config, modules[n])}
    layers: dict[int, Any] = {}
    for number, module in modules.items():
        if (family := family_of(decoder)) is None:
            options: dict[str, Any] = {
                "window": windows.get(number),
                "ranks": ranks,
                "backend": settings.backend,
            }
            layers[number] = GQALayer(number, gqa_config(config, module), choice.selectors[number], **options)
        else:
            layers[number] = _mla_layer(decoder, module, family, choice, ranks)
    stock = before.stock_implementation if before and is_selected(config) else config._attn_implementation
    sharded_mla = ranks is not None and isinstance(choice.config, SparseMLAConfig)

    _own_config(model)
    _replace_modules(decoder, {modules[n]: one for n, one in layers.items() if isinstance(one, nn.Module)})
    decoder.sparsified = Sparsified(
        layers=layers,
        windows=sliding,
        limit=min((window for n, window in windows.items() if n not in sliding), default=None),
        kv_cache=kv_cache,
        offload=settings.offload,
        backend=settings.backend,
        no_gradient="MLA under tensor parallelism" if sharded_mla else None,
        settings=choice.settings,
        stock_implementation="sdpa" if stock == IMPLEMENTATION else stock,
    )
    decoder.config._attn_implementation_internal = IMPLEMENTATION
    for number, layer in layers.items():
        if isinstance(layer, GQALayer):
            override(modules[number], "extra_repr", partial(_show_selector, decoder), decoder)
    for holder in _holders(model, decoder):
        _enter(holder, decoder)
    fuse_norms(decoder)
    follow_peft()
    if choice.indexers is not None:
        decoder.config.update({name: getattr(choice.config, name) for name in INDEXER_SIZES})


def uninstall(model: nn.Module) -> None:
    decoder = find_decoder(model)
    if (sparsified := vars(decoder).pop("sparsified", None)) is None:
        return
    ours = [layer for layer in sparsified.layers.values() if isinstance(layer, MLASelfAttention)]
    _replace_modules(decoder, {layer: layer.restored() for layer in ours})
    if is_selected(decoder.config):
        decoder.config._attn_implementation_internal = sparsified.stock_implementation
    for module in model.modules():
        remove_overrides(module)
    for holder in _holders(model, decoder):
        vars(holder).pop("create_masks_for_generate", None)
        if isinstance(tied := vars(holder).get("_loss_function"), TiedLoss):
            holder.loss_function = tied.loss_function


def check_options(config: LayerConfig, kv_cache: str, backend: str, offload: bool = False) -> None:
    Buffers(kv_cache=kv_cache, offload=offload)
    if isinstance(config, SparseMLAConfig):
        formats.latents_spec(kv_cache, config, torch.bfloat16)
    elif offload:
        raise ValueError('offload is for MLA, got a GQA model; for a smaller cache pass kv_cache="fp8"')
    if backend not in BACKENDS:  # whether the device suits it is known only at the call
        raise ValueError(f"backend must be one of {BACKENDS}, got {backend!r}")


def _check_family(decoder: Any, settings: Settings, ranks: Ranks | None) -> None:
    if (kind := layer_type(decoder)) is None:
        return
    asked = {
        'kv_cache="fp8"': settings.kv_cache == "fp8" and not kind.has_deepseek_latents,
        "offload": settings.offload and not kind.has_deepseek_latents,
        "a gate": settings.gate is not None and not kind.has_deepseek_scores,
        "reuse": settings.reuse not in (None, 1) and not kind.has_deepseek_scores,
        "tensor parallelism": ranks is not None,
    }
    if refused := [name for name, given in asked.items() if given]:
        raise ValueError(f"sparse_attn does not serve {decoder.config.model_type} with {refused[0]}")


def _check_cache_layers(decoder: Any) -> None:
    for number, layer in enumerate(DynamicCache(config=decoder.config).layers):
        if isinstance(layer, CacheLayerMixin) and isinstance(layer, LinearAttentionCacheLayerMixin):
            raise ValueError(
                f"sparse_attn does not serve {decoder.config.model_type}, whose layer {number} has linear "
                "and full attention side by side"
            )


def _mla_layer(
    decoder: Any, module: Any, family: Any, choice: Choice, ranks: Ranks | None
) -> MLASelfAttention:
    config: Any = choice.config
    if family.layer is not None:  # whose layers differ in their dimensions
        config = family.layer.configure(stock_of(module), config.index_topk)
    layer = (family.layer or MLASelfAttention)(module, family, config, choice.settings.backend)
    selector = choice.selectors[layer.layer_idx]
    layer.selector = selector if ranks is None else shard_selector(selector, ranks)
    if choice.indexers is not None:
        indexer = choice.indexers[layer.layer_idx].to(_device_of(module.kv_a_layernorm), decoder.dtype)
        layer.add_indexer(indexer, f" (added as {uuid.uuid4().hex[:8]})")
    return layer


def _show_selector(decoder: Any, module: Any, stock: Any) -> str:
    return f"selector={decoder.sparsified.layers[module.layer_idx].selector}"


def _device_of(module: Any) -> torch.device:
    """Return where ``module`` computes. Offloaded weights are nowhere until their hook fetches them."""
    offloaded = module.weight.is_meta and hasattr(module, "_hf_hook")
    return module._hf_hook.execution_device if offloaded else module.weight.device


def _tensor_parallel_ranks(model: nn.Module) -> Ranks | None:
    """Return the processes over which transformers' own plan has spread ``model``, if it has."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and (module._tp_size or 1) > 1:
            mesh: Any = module._device_mesh
            return Ranks.of(mesh.get_group() if mesh.ndim == 1 else mesh.get_group("tp"))
    return None


def _own_config(model: nn.Module) -> None:
    """The config names the attention, and other models may have been made from the same object."""
    copies: dict[int, Any] = {}

    def own(config: Any) -> Any:
        if id(config) not in copies:
            copies[id(config)] = copy.copy(config)
            for name in config.sub_configs:
                if (part := vars(config).get(name)) is not None:
                    vars(copies[id(config)])[name] = own(part)
        return copies[id(config)]

    modules = [*model.modules(), *(one.stock for one in model.modules() if isinstance(one, MLASelfAttention))]
    originals = [module.config for module in modules if isinstance(module, PreTrainedModel)]
    for config in originals:
        own(config)
    for module in modules:
        if id(vars(module).get("config")) in copies:
            vars(module)["config"] = copies[id(module.config)]


def _replace_modules(decoder: nn.Module, replacements: dict[Any, Any]) -> None:
    for parent in list(decoder.modules()):
        for name, child in list(parent.named_children()):
            if child in replacements:
                setattr(parent, name, replacements[child])


def _holders(model: nn.Module, decoder: nn.Module) -> list[Any]:
    """Return ``decoder``, and the transformers models around it."""
    return [one for one in model.modules() if isinstance(one, PreTrainedModel) and decoder in one.modules()]


def _enter(holder: Any, decoder: Any) -> None:
    if isinstance(holder, GenerationMixin) and not hasattr(holder, "create_masks_for_generate"):
        vars(holder)["create_masks_for_generate"] = create_masks_for_generate  # generate()'s fallback
    for name, replacement in (
        {"forward": decoder_forward} if holder is decoder else _AROUND_THE_DECODER
    ).items():
        override(holder, name, replacement, decoder)
    override(holder, "save_pretrained", save_model, decoder, always=True)
    learns = holder is not decoder and family_of(decoder) is not None
    if learns and not isinstance(holder.loss_function, TiedLoss):
        holder.loss_function = TiedLoss(decoder, holder.loss_function)

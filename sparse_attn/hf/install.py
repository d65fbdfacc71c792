"""The work of ``sparsify``: check everything, then swap the attention layers and hook the model."""

import shlex
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from sparse_attn.cache import KVCache, LatentCache
from sparse_attn.config import LayerConfig, SparseMLAConfig, check_count
from sparse_attn.gates import FixedBudget, Gate, GateSpec, Phases
from sparse_attn.gates.base import DEFAULT_BUDGET
from sparse_attn.gates.selection import Rule, Selection, rules_of
from sparse_attn.hf.attention import make_attention
from sparse_attn.hf.export import save_converted
from sparse_attn.hf.families import INDEXER_SIZES, describe, find_decoder, layer_config, target_of
from sparse_attn.hf.gate_sources import GateSource, open_gate
from sparse_attn.hf.identity import check_related
from sparse_attn.hf.indexers import IndexerSource, open_indexers
from sparse_attn.hf.loss import TiedLoss
from sparse_attn.hf.masks import mask_for_generate
from sparse_attn.hf.replay import decode_call
from sparse_attn.hf.step import begin_step, end_step
from sparse_attn.modules.gating import make_gating
from sparse_attn.ops.dispatch import BACKENDS

CANDIDATES_PER_PICK = 4  # for a gate that brings no budget of its own


def install(
    model: nn.Module,
    budget: Selection | None,
    source: GateSource | None,
    candidates: Selection | None,
    indexer: IndexerSource | None,
    kv_cache: str,
    offload: bool,
    reuse: int,
    backend: str,
) -> None:
    decoder = find_decoder(model)
    config, spec = layer_config(decoder), describe(model)
    check_options(config, kv_cache, backend, offload)
    added = None if indexer is None else open_indexers(indexer, decoder, budget, backend)
    if added is not None:
        config, spec = added.config, GateSpec.of(added.config, spec.layers)
    if isinstance(config, SparseMLAConfig) and config.index_topk is not None:
        picks = check_count("an indexer's budget", config.index_topk if budget is None else budget)
        config = replace(config, index_topk=picks)
        gate = None if source is None else open_gate(source, spec, CANDIDATES_PER_PICK * picks)
        selection = _candidates(candidates, gate, picks)
    else:
        if source is None:
            raise ValueError(_needs_gate(model, decoder))
        if candidates is not None:
            raise ValueError(f"candidates are for an indexer, got {candidates!r} and no indexer; pass budget")
        gate, selection = open_gate(source, spec, DEFAULT_BUDGET), budget
    check_related(None if gate is None else gate.provenance, decoder, "a gate", added)

    layers = [
        make_attention(decoder, n, config, kv_cache, backend, offload) for n in range(len(decoder.layers))
    ]
    for layer, block, new in zip(layers, decoder.layers, added or (), strict=False):
        layer.indexer = new.to(_device_of(block), decoder.dtype).train(layer.training)
    resting = _share_picks(layers, config, reuse)
    for number in spec.layers:
        if (gating := make_gating(config, gate, number, selection, backend)) and number not in resting:
            layers[number].gating = gating.to(_device_of(decoder.layers[number]), decoder.dtype)
    for block, layer in zip(decoder.layers, layers, strict=True):
        block.self_attn = layer
    _hook(model, decoder)
    if added is not None:
        decoder.config.update({name: getattr(config, name) for name in INDEXER_SIZES})
        for module in _holders(model, decoder):
            vars(module).update(save_pretrained=partial(save_converted, module))


def check_options(config: LayerConfig, kv_cache: str, backend: str, offload: bool = False) -> None:
    if isinstance(config, SparseMLAConfig):
        LatentCache(kv_cache, offload=offload).check_fits(config)
    elif offload:
        raise ValueError('offload is for MLA, got a GQA model; for a smaller cache pass kv_cache="fp8"')
    else:
        KVCache(kv_cache)
    if backend not in BACKENDS:  # whether the device suits it is known only at the call
        raise ValueError(f"backend must be one of {BACKENDS}, got {backend!r}")


def _share_picks(layers: list[Any], config: LayerConfig, reuse: int) -> set[int]:
    """Let one of every ``reuse`` indexers pick for the layers up to the next; return those that borrow."""
    reuse = check_count("reuse", reuse)
    if not isinstance(config, SparseMLAConfig) or config.index_topk is None:
        if reuse > 1:
            raise ValueError(f"reuse is for a model with indexers, got {reuse} and none; leave it out")
        return set()
    pickers = [layer for layer in layers if layer.indexer is not None][::reuse]
    if pickers[:1] != layers[:1]:
        raise ValueError('layer 0 is "shared", so a "full" one must come before it')
    for layer in layers:
        if layer in pickers:
            lender = layer
        else:
            layer.lender, lender.lends = lender.layer_idx, True
    return {layer.layer_idx for layer in layers if layer.lender is not None}


def _candidates(candidates: Selection | None, gate: Gate | None, picks: int) -> Selection | None:
    """Return what ``gate`` passes on to an indexer that keeps ``picks`` tokens."""
    if candidates is None:
        return None if gate is None else max(gate.budget, picks)
    if gate is None:
        raise ValueError(
            f"candidates needs a gate to choose them, got {candidates!r} and no gate; pass gate="
        )
    if not isinstance(candidates, Rule | Phases):
        candidates = check_count("candidates", candidates)
    if any(isinstance(rule, FixedBudget) and rule.tokens < picks for rule in rules_of(candidates)):
        raise ValueError(f"candidates must be at least the budget ({picks}), got {candidates!r}")
    return candidates


def _needs_gate(model: nn.Module, decoder: Any) -> str:
    name = shlex.quote(decoder.config.name_or_path or "M")
    return (
        f"a model without an indexer needs a gate, got {type(model).__name__} and no gate; run "
        f'`sparse-attn distill --model {name} --out DIR` and pass gate="DIR", or try gate="mean", '
        "which needs no training but loses retrieval"
    ) + ('; or pass indexer="DIR" from `sparse-attn convert`' if target_of(decoder) == "mla" else "")


def _device_of(block: Any) -> torch.device:
    """Return where ``block`` computes. Offloaded weights are nowhere until their hook fetches them."""
    norm = block.input_layernorm
    offloaded = norm.weight.is_meta and hasattr(norm, "_hf_hook")
    return norm._hf_hook.execution_device if offloaded else norm.weight.device


def _holders(model: nn.Module, decoder: nn.Module) -> list[Any]:
    """Return ``decoder``, and the transformers models around it."""
    return [
        each for each in model.modules() if isinstance(each, PreTrainedModel) and each.base_model is decoder
    ]


def _hook(model: nn.Module, decoder: nn.Module) -> None:
    for module in _holders(model, decoder):
        if begin_step not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(begin_step, with_kwargs=True)
            module.register_forward_hook(end_step, with_kwargs=True)
            vars(module).update(
                create_masks_for_generate=mask_for_generate, get_compiled_call=partial(decode_call, module)
            )
            if module is not decoder:
                module.loss_function = TiedLoss(decoder, module.loss_function)

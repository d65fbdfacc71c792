"""A model's dense twin: stock attention over the same weights, which are not copied."""

import copy
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from sparse_attn.batch import MAX_LENGTH
from sparse_attn.hf.families import describe, find_decoder, layer_type
from sparse_attn.hf.install import install
from sparse_attn.hf.loading import as_v3
from sparse_attn.hf.settings import Settings


def dense_twin(model: Any, *, to_time: bool = False) -> Any:
    """Return a stock model that stays dense when ``model``, which must still be stock, is sparsified.

    Without its indexers, a ``deepseek_v32`` or ``glm_moe_dsa`` model is a ``DeepseekV3ForCausalLM``. The
    other families with indexers have no stock dense form, so theirs is sparsified with a budget for
    everything. That is no fair peer in speed, so ``to_time`` leaves it stock: dense under its indexers' mask.
    """
    wired = layer_type(find_decoder(model)) is not None
    if wired or describe(model).target != "indexer":
        twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
        if wired and not to_time:
            install(twin, Settings(budget=MAX_LENGTH))
        return twin
    with torch.device("meta"):
        twin = AutoModelForCausalLM.from_config(as_v3(model.config), dtype=model.dtype)
    twin.model.rotary_emb, twin.model.embed_tokens = model.model.rotary_emb, model.model.embed_tokens
    twin.model.norm, twin.lm_head = model.model.norm, model.lm_head
    for ours, theirs in zip(twin.model.layers, model.model.layers, strict=True):
        for name, child in theirs.named_children():
            if name != "self_attn":
                setattr(ours, name, child)
        for name, _ in ours.self_attn.named_children():
            setattr(ours.self_attn, name, getattr(theirs.self_attn, name))
    return twin.train(model.training)

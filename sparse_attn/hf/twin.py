"""A model's dense twin: stock attention over the same weights, which are not copied."""

import copy
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from sparse_attn.hf.families import describe
from sparse_attn.hf.loading import as_v3


def dense_twin(model: Any) -> Any:
    """Return a stock model that stays dense when ``model``, which must still be stock, is sparsified.

    Without its indexers, a ``deepseek_v32`` or ``glm_moe_dsa`` model is a ``DeepseekV3ForCausalLM``.
    """
    if describe(model).target != "indexer":
        return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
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

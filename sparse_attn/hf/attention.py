"""Our layers in the place of a decoder layer's ``self_attn``.

They are made of the submodules of the stock layer, so weights, hooks, adapters and quantised layers
carry over.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GlmMoeDsaModel
from transformers.models.deepseek_v2.modeling_deepseek_v2 import DeepseekV2RMSNorm
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3RMSNorm
from transformers.models.deepseek_v32.modeling_deepseek_v32 import DeepseekV32RMSNorm
from transformers.models.glm_moe_dsa.modeling_glm_moe_dsa import GlmMoeDsaRMSNorm

from sparse_attn.cache import KVCache, LatentCache
from sparse_attn.config import LayerConfig, SparseGQAConfig, SparseMLAConfig
from sparse_attn.gates.spec import GateInputs
from sparse_attn.hf.families import find_decoder, layer_config
from sparse_attn.hf.step import STEP_KEYWORD, Step
from sparse_attn.modules import SparseGQA, SparseMLA
from sparse_attn.modules.fused import plain_norms
from sparse_attn.modules.gating import Gating
from sparse_attn.modules.plan import Plan
from sparse_attn.modules.rope import Rotation

plain_norms.update(
    dict.fromkeys(
        [DeepseekV2RMSNorm, DeepseekV3RMSNorm, DeepseekV32RMSNorm, GlmMoeDsaRMSNorm], "variance_epsilon"
    )
)


class MLASelfAttention(SparseMLA):
    """With a ``lender``, this layer attends to the picks of that earlier one, and its indexer rests."""

    def __init__(
        self,
        decoder: Any,
        layer_idx: int,
        config: SparseMLAConfig,
        kv_cache: str,
        backend: str,
        offload: bool,
    ) -> None:
        with torch.device("meta"):
            super().__init__(config, backend=backend)
        self.layer_idx, self.kv_cache, self.offload = layer_idx, kv_cache, offload
        self.lender: int | None = None
        self.lends, self.returns_picks = False, isinstance(decoder, GlmMoeDsaModel)
        stock, indexer = decoder.layers[layer_idx].self_attn, self.indexer
        _take_over(self, stock)
        self.indexer = indexer if getattr(stock, "indexer", None) else None  # a "shared" layer has none
        if self.indexer is not None:
            _take_over(self.indexer, stock.indexer)

    def forward(self, hidden_states: Tensor, **arguments: Any) -> tuple[Any, ...]:  # type: ignore[override]
        plan, cache = _join_step(self, hidden_states, arguments)
        lent, ledger = arguments[STEP_KEYWORD].picks, arguments[STEP_KEYWORD].ledgers.get(self.layer_idx)
        borrowed = None
        if self.lender is not None:
            borrowed = [
                picks if picks is None else picks.to(hidden_states.device) for picks in lent[self.lender]
            ]
        elif not self.training:  # in training, checkpointing may run an earlier layer again
            lent.clear()
        y, picks = self._run(hidden_states, plan, cache, ledger, borrowed, self.lends)
        if picks is not None:
            lent[self.layer_idx] = picks
        return (y, None, None) if self.returns_picks else (y, None)

    def new_cache(self, capacity: int | None = None) -> LatentCache:
        return LatentCache(self.kv_cache, capacity=capacity, offload=self.offload)

    def rotation(self, positions: Tensor, arguments: Mapping[str, Any]) -> Rotation:
        return Rotation.at(positions, self.config)


class GQASelfAttention(SparseGQA):
    def __init__(
        self, decoder: Any, layer_idx: int, config: SparseGQAConfig, kv_cache: str, backend: str
    ) -> None:
        with torch.device("meta"):
            super().__init__(config, backend=backend)
        self.layer_idx, self.kv_cache = layer_idx, kv_cache
        _take_over(self, decoder.layers[layer_idx].self_attn)

    def forward(self, hidden_states: Tensor, **arguments: Any) -> tuple[Tensor, None]:  # type: ignore[override]
        return self._run(hidden_states, *_join_step(self, hidden_states, arguments)), None

    def new_cache(self, capacity: int | None = None) -> KVCache:
        return KVCache(self.kv_cache, capacity=capacity)

    def rotation(self, positions: Tensor, arguments: Mapping[str, Any]) -> Rotation:
        """Read the model's own tables, so that every type of RoPE works."""
        halves = (table[..., : self.config.head_dim // 2] for table in arguments["position_embeddings"])
        cos, sin = (half.to(positions.device).expand(*positions.shape, -1).flatten(0, 1) for half in halves)
        return Rotation.from_tables(cos, sin)


SelfAttention = MLASelfAttention | GQASelfAttention


def make_attention(
    decoder: Any,
    layer_idx: int,
    config: LayerConfig,
    kv_cache: str = "auto",
    backend: str = "auto",
    offload: bool = False,
) -> SelfAttention:
    """Return our layer, without a gate, for one of ``decoder``'s. The decoder is left as it is."""
    if isinstance(config, SparseGQAConfig):
        return GQASelfAttention(decoder, layer_idx, config, kv_cache, backend)
    return MLASelfAttention(decoder, layer_idx, config, kv_cache, backend, offload)


def selection_sizes(model: nn.Module) -> dict[str, Any]:
    """Return the ``budget`` and ``candidates`` of a sparsified ``model``, with their defaults worked out."""
    layers = [block.self_attn for block in find_decoder(model).layers]
    gated = next((layer.gating.selection for layer in layers if layer.gating is not None), None)
    picks = getattr(layers[0].config, "index_topk", None)
    return {"budget": picks or gated, "candidates": gated if picks else None}


@torch.no_grad()
def gate_inputs(
    model: nn.Module, layer_idx: int, arguments: Mapping[str, Any], rows: Tensor | slice = slice(None)
) -> GateInputs:
    """Return what the gate of a layer sees, in a stock or a sparsified ``model``.

    ``arguments`` are the keywords of a call to that layer's ``self_attn``, as a forward pre-hook gets
    them. There is a key for each of the call's tokens, in row-major order, and a query for ``rows`` of them.
    """
    decoder = find_decoder(model)
    layer, x = make_attention(decoder, layer_idx, layer_config(decoder)), arguments["hidden_states"]
    positions = arguments["position_ids"].to(x.device).expand(x.shape[:2])
    return layer._gate_inputs(x.flatten(0, 1), layer.rotation(positions, arguments), rows)


def _join_step(layer: SelfAttention, x: Tensor, arguments: Mapping[str, Any]) -> tuple[Plan, Any]:
    """Return the plan of the model's forward pass, and the layer's cache."""
    step = arguments.get(STEP_KEYWORD)
    if not isinstance(step, Step):
        raise ValueError(
            "the layers of a sparsified model run only inside model(...) or model.model(...); call those "
            "and not their forward methods, or use SparseMLA or SparseGQA for a layer on its own"
        )
    plan = step.plan(x.device, lambda positions: layer.rotation(positions, arguments))
    return plan, layer.new_cache() if step.caches is None else step.caches[layer.layer_idx]


def _take_over(module: nn.Module, source: nn.Module) -> None:
    module.train(source.training)
    for name, child in source.named_children():
        if not isinstance(child, Gating):  # an earlier call's
            setattr(module, name, child)

"""Our layers in the place of a decoder layer's ``self_attn``.

They are made of the submodules of the stock layer, so weights, hooks, adapters and quantised layers
carry over.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GlmMoeDsaModel

from sparse_attn.cache import KVCache, LatentCache
from sparse_attn.config import LayerConfig, SparseGQAConfig, SparseMLAConfig
from sparse_attn.gates.spec import GateInputs
from sparse_attn.hf.families import find_decoder, layer_config
from sparse_attn.hf.step import STEP_KEYWORD, Step
from sparse_attn.modules import SparseGQA, SparseMLA
from sparse_attn.modules.gating import Gating
from sparse_attn.modules.mla import Picks
from sparse_attn.modules.plan import Plan
from sparse_attn.modules.rope import Rotation


class MLASelfAttention(SparseMLA):
    def __init__(
        self, decoder: Any, layer_idx: int, config: SparseMLAConfig, kv_cache: str, backend: str
    ) -> None:
        with torch.device("meta"):
            super().__init__(config, backend=backend)
        self.layer_idx, self.kv_cache = layer_idx, kv_cache
        stock, indexer = decoder.layers[layer_idx].self_attn, self.indexer

        # GLM passes picks from layer to layer, and a "shared" layer has no indexer of its own.
        self.returns_picks = isinstance(decoder, GlmMoeDsaModel)
        self.borrows = indexer is not None and stock.indexer is None
        following = decoder.config.indexer_types[layer_idx + 1 :] if self.returns_picks else []
        self.lends = list(following[:1]) == ["shared"]

        _take_over(self, stock)
        self.indexer = None if self.borrows else indexer
        if self.indexer is not None:
            _take_over(self.indexer, stock.indexer)

    def forward(  # type: ignore[override]
        self, hidden_states: Tensor, prev_topk_indices: Picks | None = None, **arguments: Any
    ) -> tuple[Any, ...]:
        plan, cache = _join_step(self, hidden_states, arguments)
        if self.borrows and prev_topk_indices is None:
            raise ValueError(f'layer {self.layer_idx} is "shared", so a "full" one must come before it')
        borrowed = prev_topk_indices if self.borrows else None
        y, picks = self._run(hidden_states, plan, cache, borrowed, self.lends)
        return (y, None, picks) if self.returns_picks else (y, None)

    def new_cache(self) -> LatentCache:
        return LatentCache(self.kv_cache)

    def rotation(self, positions: Tensor, arguments: Mapping[str, Any]) -> Rotation:
        return Rotation.at(positions, self.config)


class GQASelfAttention(SparseGQA):
    def __init__(self, decoder: Any, layer_idx: int, config: SparseGQAConfig, backend: str) -> None:
        with torch.device("meta"):
            super().__init__(config, backend=backend)
        self.layer_idx = layer_idx
        _take_over(self, decoder.layers[layer_idx].self_attn)

    def forward(self, hidden_states: Tensor, **arguments: Any) -> tuple[Tensor, None]:  # type: ignore[override]
        return self._run(hidden_states, *_join_step(self, hidden_states, arguments)), None

    def new_cache(self) -> KVCache:
        return KVCache()

    def rotation(self, positions: Tensor, arguments: Mapping[str, Any]) -> Rotation:
        """Read the model's own tables, so that every type of RoPE works."""
        halves = (table[..., : self.config.head_dim // 2] for table in arguments["position_embeddings"])
        cos, sin = (half.to(positions.device).expand(*positions.shape, -1).flatten(0, 1) for half in halves)
        return Rotation.from_tables(cos, sin)


SelfAttention = MLASelfAttention | GQASelfAttention


def make_attention(
    decoder: Any, layer_idx: int, config: LayerConfig, kv_cache: str = "auto", backend: str = "auto"
) -> SelfAttention:
    """Return our layer, without a gate, for one of ``decoder``'s. The decoder is left as it is."""
    if isinstance(config, SparseGQAConfig):
        return GQASelfAttention(decoder, layer_idx, config, backend)
    return MLASelfAttention(decoder, layer_idx, config, kv_cache, backend)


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

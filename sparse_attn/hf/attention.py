"""``SparseMLA`` in the place of a decoder layer's ``self_attn``."""

from typing import Any

import torch
from torch import Tensor, nn

from sparse_attn.cache import LatentCache
from sparse_attn.config import SparseMLAConfig
from sparse_attn.hf.step import Step
from sparse_attn.modules import SparseMLA
from sparse_attn.modules.mla import Picks


class SparseSelfAttention(SparseMLA):
    """Made of the submodules of ``stock``, so weights, hooks, adapters and quantised layers carry over."""

    def __init__(
        self, stock: Any, config: SparseMLAConfig, model_config: Any, kv_cache: str, backend: str
    ) -> None:
        with torch.device("meta"):
            super().__init__(config, backend=backend)
        self.layer_idx: int = stock.layer_idx
        self.kv_cache = kv_cache
        self.training = self.indexer.training = stock.training

        # GLM passes picks from layer to layer, and a "shared" layer has no indexer of its own.
        self.returns_picks = model_config.model_type == "glm_moe_dsa"
        self.borrows = stock.indexer is None
        following = model_config.indexer_types[self.layer_idx + 1 :] if self.returns_picks else []
        self.lends = list(following[:1]) == ["shared"]

        indexer = self.indexer
        _take_children(self, stock)
        if self.borrows:
            self.register_module("indexer", None)
        else:
            _take_children(indexer, stock.indexer)
            self.indexer = indexer

    def forward(  # type: ignore[override]
        self,
        hidden_states: Tensor,
        attention_mask: object = None,
        prev_topk_indices: Picks | None = None,
        **_: Any,
    ) -> tuple[Any, ...]:
        step = attention_mask
        if not isinstance(step, Step):
            raise ValueError(
                "the layers of a sparsified model run only inside model(...) or model.model(...); "
                "call those and not their forward methods, or use SparseMLA for a layer on its own"
            )
        if self.borrows and prev_topk_indices is None:
            raise ValueError(f'layer {self.layer_idx} is "shared", so a "full" one must come before it')
        cache = LatentCache(self.kv_cache) if step.caches is None else step.caches[self.layer_idx]
        chunks = step.chunks(self.config, hidden_states.device)
        borrowed = prev_topk_indices if self.borrows else None
        y, picks = self._run(hidden_states, chunks, cache, borrowed, self.lends)
        return (y, None, picks) if self.returns_picks else (y, None)


def _take_children(module: nn.Module, source: nn.Module) -> None:
    for name, child in source.named_children():
        setattr(module, name, child)

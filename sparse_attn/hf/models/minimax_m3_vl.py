"""MiniMax-M3: each KV head keeps the blocks in which its index head finds the best keys."""

from typing import Any

import torch
from torch import Tensor, nn

from sparse_attn.families.indexer import OwnHeadLoss
from sparse_attn.families.selectors import BestBlocks
from sparse_attn.hf.models.base import FamilyConfig, FamilyIndexer
from sparse_attn.hf.models.grouped import GroupedLayer, rotate_first
from sparse_attn.hf.step import Step
from sparse_attn.modules.indexer import LayerInputs
from sparse_attn.ops.rope import Rotation
from sparse_attn.selectors import Selector


class MiniMaxM3Indexer(FamilyIndexer):
    q_proj: nn.Module
    k_proj: nn.Module
    q_norm: nn.Module

    def keys(self, x: Tensor, rotation: Rotation) -> Tensor:
        return rotate_first(self.k_norm(self.k_proj(x).unsqueeze(-2)), rotation)

    def queries(self, x: Tensor, q_latent: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        heads = self.config.index_n_heads
        q = rotate_first(self.q_norm(self.q_proj(x).unflatten(-1, (heads, -1))), rotation)
        return q, q.new_full(q.shape[:2], heads**0.5)  # which undoes the factor of DeepSeek's weights

    @torch.no_grad()
    def prepare(self, inputs: LayerInputs, queries: bool = True, for_gate: bool = False) -> Any:
        """Return the queries [T, G, D] and the keys [T, 1, D]."""
        x, rotation = inputs.x, inputs.rotation
        return self.queries(x, x, rotation)[0], self.keys(x, rotation)


class MiniMaxM3Layer(GroupedLayer):
    indexer_type = MiniMaxM3Indexer
    loss_type = OwnHeadLoss
    has_deepseek_scores = False

    @classmethod
    def serves(cls, stock: Any) -> bool:
        return set(stock.config.layer_types) != {"full_attention"}  # which is plain GQA

    @classmethod
    def dimensions(cls, stock: Any) -> dict[str, Any]:
        config = stock.config
        if config.index_n_heads != config.num_key_value_heads:
            raise ValueError(
                f"index_n_heads must equal num_key_value_heads ({config.num_key_value_heads}), "
                f"got {config.index_n_heads}"
            )
        return super().dimensions(stock) | {
            "index_n_heads": config.index_n_heads,
            "index_head_dim": config.index_head_dim,
            "index_topk": config.index_topk_blocks * config.index_block_size,
        }

    @classmethod
    def make_selector(cls, stock: Any, config: FamilyConfig, *arguments: Any) -> Selector:
        sizes = stock.config.index_block_size, stock.config.index_local_blocks
        return BestBlocks(config.index_topk or 0, *sizes, config.index_head_dim, arguments[-1])

    def wire(self, inputs: LayerInputs, step: Step) -> Tensor:
        x, rotation = inputs.x, inputs.rotation
        q = rotate_first(self.q_norm(self.by_head(self.q_proj(x))), rotation)
        keys = rotate_first(self.k_norm(self.by_head(self.k_proj(x))), rotation)
        self.store_heads(inputs, keys, self.by_head(self.v_proj(x)).flatten(0, 1))
        return self.o_proj(self.attend_heads(inputs, q, step))

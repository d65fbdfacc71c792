"""Qwen4: one list of groups for all heads, chosen by each group's mean index key; and an output gate."""

from typing import Any

import torch
from torch import Tensor, nn

from sparse_attn.families.indexer import GroupedTokensLoss, PooledIndexer
from sparse_attn.families.pooling import Pooling, Tail
from sparse_attn.families.selectors import pooled_tokens
from sparse_attn.hf.models.base import FamilyConfig, FamilyIndexer, StockRotation
from sparse_attn.hf.models.grouped import GroupedLayer, rotate_first
from sparse_attn.hf.step import Step
from sparse_attn.modules.indexer import LayerInputs
from sparse_attn.ops.rope import Rotation
from sparse_attn.selectors import Selector


class Qwen4Indexer(FamilyIndexer, PooledIndexer):
    index_qk_proj: nn.Module
    q_layernorm: nn.Module
    k_layernorm: nn.Module

    def pooled_keys(self, x: Tensor, rotation: Rotation, pooling: Pooling) -> Tensor:
        """A group turns as its first token does. That may be an image's, so the tail keeps the angles."""
        width, keys = self.config.index_head_dim, self.index_qk_proj(x).flatten(0, -2)
        states = torch.cat([keys[:, -width:], *(table.to(keys.dtype) for table in rotation.tables())], 1)
        members = pooling.members("index", states)
        pooled = self.k_layernorm(members[..., :width].float().mean(1).to(keys.dtype))
        return rotate_first(pooled[:, None], StockRotation.of(*members[:, 0, width:].chunk(2, 1)))[:, 0]

    def queries(self, x: Tensor, q_latent: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        heads = self.config.index_n_heads
        q = rotate_first(
            self.q_layernorm(self.index_qk_proj(x).unflatten(-1, (heads + 1, -1))[..., :-1, :]), rotation
        )
        return q, q.new_full(q.shape[:2], heads**0.5)  # which undoes the factor of DeepSeek's weights


class Qwen4Layer(GroupedLayer):
    indexer_type = Qwen4Indexer
    loss_type = GroupedTokensLoss

    @classmethod
    def dimensions(cls, stock: Any) -> dict[str, Any]:
        config = stock.config
        return super().dimensions(stock) | {
            "index_n_heads": config.indexer_n_heads,
            "index_head_dim": config.indexer_head_dim,
            "index_topk": config.indexer_budget,
            "index_ratio": config.indexer_compress_ratio,
        }

    @classmethod
    def make_selector(cls, stock: Any, config: FamilyConfig, *arguments: Any) -> Selector:
        return pooled_tokens(config, *arguments)

    @property
    def tail(self) -> Tail:
        config = self.config
        return Tail(self.layer_idx, config.index_ratio, {"index": config.index_head_dim + config.rope_dim})

    def wire(self, inputs: LayerInputs, step: Step) -> Tensor:
        x, rotation, width, ratio = inputs.x, inputs.rotation, self.config.v_head_dim, self.config.index_ratio
        q, gate = self.q_proj(x).unflatten(2, (-1, 2 * width)).chunk(2, 3)
        keys = rotate_first(self.k_norm(self.by_head(self.k_proj(x))), rotation)
        self.store_heads(inputs, keys, self.by_head(self.v_proj(x)).flatten(0, 1))
        inputs = inputs._replace(pooling=self.pooling(inputs, step, ratio, ratio))
        q = rotate_first(self.q_norm(q), rotation)
        return self.o_proj(self.attend_heads(inputs, q, step, gate=gate.flatten(0, 1)))

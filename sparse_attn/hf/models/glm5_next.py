"""GLM-5-Next: no RoPE, and an indexer that selects groups of tokens by their pooled keys."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from sparse_attn.families.indexer import PooledIndexer, PooledTokensLoss
from sparse_attn.families.pooling import Pooling, Tail, softmax_pool
from sparse_attn.families.selectors import pooled_tokens
from sparse_attn.hf.models.base import FamilyConfig, FamilyIndexer, FamilyLayer
from sparse_attn.hf.step import Step
from sparse_attn.modules.indexer import LayerInputs
from sparse_attn.ops.rope import Rotation
from sparse_attn.selectors import Selector


class Glm5NextIndexer(FamilyIndexer, PooledIndexer):
    index_kpool_compress_gate: Tensor
    index_kpool_compress_ape: Tensor

    def pooled_keys(self, x: Tensor, rotation: Rotation, pooling: Pooling) -> Tensor:
        keys, logits = self.k_norm(self.wk(x)), linear(x, self.index_kpool_compress_gate)
        keys, logits = pooling.members("index", torch.cat([keys, logits], -1)).chunk(2, 2)
        return softmax_pool(keys, logits.float() + self.index_kpool_compress_ape.float())


class Glm5NextLayer(FamilyLayer):
    indexer_type = Glm5NextIndexer
    loss_type = PooledTokensLoss

    @classmethod
    def dimensions(cls, stock: Any) -> dict[str, Any]:
        if not stock.config.index_kpool_always_select_tail:
            raise ValueError(
                "index_kpool_always_select_tail must be true, or a text's first tokens attend to nothing"
            )
        return super().dimensions(stock) | {"index_ratio": stock.config.index_kpool}

    @classmethod
    def make_selector(cls, stock: Any, config: FamilyConfig, *arguments: Any) -> Selector:
        return pooled_tokens(config, *arguments)

    @property
    def tail(self) -> Tail | None:
        if self.indexer is None:
            return None
        return Tail(self.layer_idx, self.config.index_ratio, {"index": 2 * self.config.index_head_dim})

    def wire(self, inputs: LayerInputs, step: Step) -> Tensor:
        if self.indexer is not None:
            ratio = self.config.index_ratio
            inputs = inputs._replace(pooling=self.pooling(inputs, step, ratio, span=ratio))
        return super().wire(inputs, step)

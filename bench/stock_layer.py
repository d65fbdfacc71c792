"""One stock DeepSeek-V3.2 attention layer on its own, to time and check ``SparseMLA`` against."""

from dataclasses import asdict

import torch
from torch import Tensor, nn
from transformers import DeepseekV32Config
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as modeling

from sparse_attn.config import SparseMLAConfig
from sparse_attn.hf.versions import COUNTS_AS_MASK


class StockAttention(nn.Module):
    """Called like ``SparseMLA(config)``, whose state dict ``self.attention`` shares. Move it with ``.to``."""

    def __init__(self, config: SparseMLAConfig) -> None:
        super().__init__()
        values = asdict(config)
        if (
            values.pop("indexer_rope_interleave")
            or not values.pop("rope_interleave")
            or not config.index_topk
        ):
            raise ValueError(
                "config must be like DeepSeek-V3.2's: with an indexer, rope_interleave true and "
                f"indexer_rope_interleave false, got {config}"
            )
        stock = DeepseekV32Config(**values, num_key_value_heads=config.num_attention_heads)
        stock._attn_implementation = "sdpa"
        self.attention = modeling.DeepseekV32Attention(stock, layer_idx=0)
        # Only the method is kept: as a submodule, .to(dtype) would round its frequencies.
        self._rotary = modeling.DeepseekV32RotaryEmbedding(stock).forward

    def forward(self, x: Tensor) -> Tensor:
        """Return causal attention over ``x`` [batch, seq, hidden], making the mask as the model does."""
        batch, seq = x.shape[:2]
        counts = torch.arange(seq + 1, device=x.device)
        positions = counts[None, :seq]
        if COUNTS_AS_MASK:
            mask = counts.repeat(batch, 1)
        else:
            mask = (positions <= positions.T).expand(batch, 1, seq, seq)
        return self.attention(
            hidden_states=x,
            position_embeddings=self._rotary(x, positions),
            attention_mask=mask,
            position_ids=positions,
        )[0]

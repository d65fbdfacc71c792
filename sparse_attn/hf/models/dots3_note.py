"""dots3-note: rescaled latents, a normed RoPE key, a gate for each head, and wider layers with a window."""

from typing import Any

import torch
from torch import Tensor, nn

from sparse_attn.batch import Batch
from sparse_attn.cache import Buffers, formats
from sparse_attn.hf.models.base import FamilyLayer
from sparse_attn.hf.step import Step
from sparse_attn.modules.indexer import LayerInputs
from sparse_attn.ops.rope import Rotation


class Dots3NoteLayer(FamilyLayer):
    shares_indices = False
    g_proj: nn.Module
    k_rope_only_layernorm: nn.Module

    @classmethod
    def dimensions(cls, stock: Any) -> dict[str, Any]:
        return super().dimensions(stock) | {"indexer_rope_interleave": True}

    @classmethod
    def window(cls, stock: Any) -> int | None:
        return stock.sliding_window

    def wire(self, inputs: LayerInputs, step: Step) -> Tensor:
        gated = self.heads(inputs, step) * self.g_proj(inputs.x).sigmoid()[..., None]
        return self.o_proj(gated.flatten(-2))

    def query_latent(self, x: Tensor) -> Tensor:
        return super().query_latent(x) * self.stock.q_lora_scale

    def _store(
        self, projected: Tensor, q_rope: Tensor, rotation: Rotation, batch: Batch, buffers: Buffers
    ) -> tuple[Tensor, Tensor]:
        latent, rope = projected.split([self.config.kv_lora_rank, self.config.qk_rope_head_dim], -1)
        latent = self.kv_a_layernorm(latent) * self.stock.kv_lora_scale
        rope = self.rotate(self.k_rope_only_layernorm(rope[:, None]).flatten(0, -2)[:, None], rotation)
        keys = torch.cat([latent.flatten(0, -2), rope[:, 0]], 1).to(buffers["latents"].dtype)
        formats.write_latents(buffers, batch.slots, keys, self.backend)
        return keys, self.rotate(q_rope, rotation)

"""Mistral Large 4: queries scaled by position, layers without RoPE, and latents shared across layers."""

from typing import Any

import torch
from torch import Tensor, nn

from sparse_attn.cache import Buffers, BufferSpec
from sparse_attn.hf.models.base import FamilyIndexer, FamilyLayer, no_latents
from sparse_attn.hf.step import Step
from sparse_attn.modules.indexer import LayerInputs


class MistralLarge4Indexer(FamilyIndexer):
    q_input_norm: nn.Module
    softmax_scaling: nn.Module

    def _project_queries(self, x: Tensor, q_latent: Tensor, rotation: Any) -> tuple[Tensor, Tensor]:
        q, weights = super()._project_queries(x, self.q_input_norm(x), rotation)
        return self.softmax_scaling(q[None], rotation.positions[None], head_dim_first=False)[0], weights


class MistralLarge4Layer(FamilyLayer):
    indexer_type = MistralLarge4Indexer
    softmax_scaling: nn.Module

    @classmethod
    def dimensions(cls, stock: Any) -> dict[str, Any]:
        return super().dimensions(stock) | {"indexer_rope_interleave": True}

    def wire(self, inputs: LayerInputs, step: Step) -> Tensor:
        x = inputs.x
        rotation: Any = inputs.rotation
        widths = [self.config.qk_nope_head_dim, self.config.qk_rope_head_dim]
        q = self.q_proj(x).unflatten(2, (-1, sum(widths)))
        q = self.softmax_scaling(q, rotation.positions.view(x.shape[:2]), head_dim_first=False)
        q_nope, q_rope = q.flatten(0, 1).split(widths, 2)
        if self.stock.is_kv_shared_layer:
            keys, source, _ = self.shared_latents(step, self._source())
            inputs = inputs._replace(buffers=self._with_latents(inputs.buffers, source["latents"]))
            q_rope = self.rotate(q_rope, rotation)
        else:
            keys, q_rope = self._store(
                self.kv_a_proj_with_mqa(x), q_rope, rotation, inputs.batch, inputs.buffers
            )
            if self.stock.store_full_length_kv:
                self.share_latents(step, keys, inputs.buffers)
        return self.o_proj(self._select_and_attend(inputs, q_nope, q_rope, keys, step).flatten(-2))

    def _with_latents(self, own: Buffers, latents: Tensor) -> Buffers:
        """Return the buffers of this layer's selector, beside another layer's ``latents``."""
        buffers = Buffers(
            {name: own[name] for name in self.selector.cache_spec(latents.dtype)} | {"latents": latents}
        )
        buffers.no_gradient = own.no_gradient
        return buffers

    def _keys_spec(self, kv_cache: str, dtype: torch.dtype) -> dict[str, BufferSpec]:
        return no_latents(dtype) if self.stock.is_kv_shared_layer else super()._keys_spec(kv_cache, dtype)

    def _source(self) -> int:
        """Like the stock model, read the last layer that offers its latents, with RoPE or without as here."""
        config = self.stock.config
        kinds = zip(config.kv_sharing_modes[: self.layer_idx], config.no_rope_layers, strict=False)
        own = "store", bool(self.stock.use_rope)
        return max(number for number, (mode, rope) in enumerate(kinds) if (mode, bool(rope)) == own)

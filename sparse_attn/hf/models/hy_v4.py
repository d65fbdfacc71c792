"""HY-V4: sinks, a gate on the output, and an indexer that rotates its last channels."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from sparse_attn.batch import Group
from sparse_attn.cache import Buffers
from sparse_attn.hf.models.base import FamilyIndexer, FamilyLayer
from sparse_attn.hf.step import Step
from sparse_attn.introspection.absorb import UpProjection
from sparse_attn.modules.indexer import LayerInputs
from sparse_attn.ops.prompts import with_sinks
from sparse_attn.ops.rope import Rotation


class HYV4Indexer(FamilyIndexer):
    fusable = False

    def _finish_keys(self, projected: Tensor, rotation: Rotation) -> Tensor:
        normed = self.k_norm(projected.to(self.k_norm.weight.dtype)).to(projected.dtype)  # in float32
        return self._rotate(normed.flatten(0, -2)[:, None], rotation)

    def _rotate(self, heads: Tensor, rotation: Rotation) -> Tensor:
        first = self.config.index_head_dim - self.config.qk_rope_head_dim
        rotated = rotation.apply(heads[..., first:], interleaved=self.config.indexer_rope_interleave)
        return torch.cat([heads[..., :first], rotated.to(heads.dtype)], -1)


class HYV4Layer(FamilyLayer):
    indexer_type = HYV4Indexer
    has_deepseek_latents = True
    gate_proj: nn.Module
    sinks: Tensor

    @classmethod
    def dimensions(cls, stock: Any) -> dict[str, Any]:
        source = sys.modules["transformers.models.hy_v4.modeling_hy_v4"]
        interleave = hasattr(source, "apply_rotary_pos_emb_interleave")  # releases pair channels differently
        return super().dimensions(stock) | {
            "rope_interleave": interleave,
            "indexer_rope_interleave": interleave,
        }

    def wire(self, inputs: LayerInputs, step: Step) -> Tensor:
        return self.o_proj(self.heads(inputs, step).flatten(-2) * self.gate_proj(inputs.x).sigmoid())

    def _dense_head(self, group: Group) -> int:
        return 0  # PyTorch's attention knows no sinks

    def _attend(
        self, q: Tensor, q_nope: Tensor, slots: Tensor, up: UpProjection, group: Group, buffers: Buffers
    ) -> tuple[Tensor, Tensor]:
        values, lse = super()._attend(q, q_nope, slots, up, group, buffers)
        if up.bias is None:
            return self._with_sinks(values, lse), lse
        key_bias = up.bias.unflatten(0, (q.shape[1], -1))[:, : q_nope.shape[2]]  # it moves all but the sink
        return self._with_sinks(values, lse + (q_nope * key_bias).sum(2) * self.config.scale), lse

    def _attend_expanded(
        self, q_nope: Tensor, q_rope: Tensor, slots: Tensor, buffers: Buffers
    ) -> tuple[Tensor, Tensor]:
        values, lse = super()._attend_expanded(q_nope, q_rope, slots, buffers)
        return self._with_sinks(values, lse), lse

    def _with_sinks(self, values: Tensor, lse: Tensor) -> Tensor:
        return with_sinks(values, lse, self.sinks)

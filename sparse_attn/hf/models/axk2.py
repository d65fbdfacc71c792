"""A.X-K2: one projection gives the queries, and a gate on the output."""

import torch
from torch import Tensor, nn

from sparse_attn.hf.models.base import FamilyLayer
from sparse_attn.hf.step import Step
from sparse_attn.modules.indexer import LayerInputs


class AXK2Layer(FamilyLayer):
    q_gate_proj: nn.Module

    def wire(self, inputs: LayerInputs, step: Step) -> Tensor:
        config, compressed = self.config, self.q_a_proj(inputs.x)
        q_latent = self.q_a_layernorm(compressed)
        widths = [config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim]
        projected = self.q_gate_proj(torch.cat([q_latent, compressed], -1))
        q_nope, q_rope, gate = projected.flatten(0, -2).unflatten(1, (-1, sum(widths))).split(widths, 2)
        values = self.store_and_attend(inputs._replace(q_latent=q_latent), q_nope, q_rope, step)
        return self.o_proj((values * gate.sigmoid().view_as(values)).flatten(-2))

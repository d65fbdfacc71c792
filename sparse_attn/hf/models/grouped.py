"""What the natively sparse families with grouped-query attention have in common."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparse_attn.batch import Group, join, split
from sparse_attn.cache import BufferSpec
from sparse_attn.families.grouped import grouped_attention
from sparse_attn.hf.models.base import FamilyLayer
from sparse_attn.hf.step import Step
from sparse_attn.modules import layer
from sparse_attn.modules.indexer import LayerInputs
from sparse_attn.ops.modes import compute_dtype
from sparse_attn.ops.rope import Rotation
from sparse_attn.selectors import Inputs


class GroupedLayer(FamilyLayer):
    """Its latents are each KV head's key and value, side by side."""

    shares_indices = False
    q_norm: Any
    k_norm: Any
    k_proj: Any
    v_proj: Any

    @classmethod
    def dimensions(cls, stock: Any) -> dict[str, Any]:
        share = stock.config.rope_parameters.get("partial_rotary_factor", 1.0)
        widths = dict.fromkeys(["kv_lora_rank", "qk_nope_head_dim", "v_head_dim"], stock.head_dim)
        return widths | {
            "num_attention_heads": stock.config.num_attention_heads,
            "q_lora_rank": None,
            "qk_rope_head_dim": int(stock.head_dim * share),
        }

    def by_head(self, projected: Tensor) -> Tensor:
        """[rows, seq, heads * D] as [rows, seq, heads, D]."""
        return projected.unflatten(2, (-1, self.config.v_head_dim))

    def store_heads(self, inputs: LayerInputs, keys: Tensor, values: Tensor) -> None:
        """Cache ``keys`` and ``values`` [T, G, D]."""
        inputs.buffers.write("latents", inputs.batch.slots, torch.cat([keys, values], 2), self.backend)

    def attend_heads(self, inputs: LayerInputs, q: Tensor, step: Step, index: Any = None) -> Tensor:
        """Select and attend for ``q`` [T, H, D]. Return [rows, seq, H * D].

        ``index`` stands in for the indexer's ``prepare``.
        """
        x, batch, buffers, rows = inputs.x, inputs.batch, inputs.buffers, inputs.buffers["latents"]
        chunks = [chunk for group in batch.groups for chunk in self._chunks(group)]
        loss = self.open_loss(inputs, chunks, step)
        index = index or (self.indexer and partial(self.indexer.prepare, inputs))
        state = self.selector.update(Inputs(q, None, step.indices, index), batch, buffers)  # type: ignore[arg-type]

        def attend(group: Group, q: Tensor) -> Tensor:
            selection = self.selector.select(q, state, batch, group, buffers)
            out = grouped_attention(
                q, rows, selection, batch, group, scale=self.config.scale, backend=self.backend
            )
            return loss.add(out, group, q, selection.to_slots(batch, group, self.backend)) if loss else out

        heads = join(map(attend, chunks, split(q.to(rows.dtype), chunks)), q)
        return heads.reshape(*x.shape[:2], -1).to(compute_dtype(x))

    def _chunks(self, group: Group) -> list[Group]:
        tokens = self.selector.entries(group) * min(self.selector.block_size, self.config.index_ratio)
        return list(group.chunks(max(1, min(layer.CHUNK_TOKENS, layer.CHUNK_INDICES // tokens))))

    def _keys_spec(self, kv_cache: str, dtype: torch.dtype) -> dict[str, BufferSpec]:
        return {
            "latents": BufferSpec((self.stock.config.num_key_value_heads, 2 * self.config.v_head_dim), dtype)
        }


def rotate_first(heads: Tensor, rotation: Rotation) -> Tensor:
    """Rotate the leading channels of ``heads`` [..., H, D], paired as halves. Return [T, H, D]."""
    heads, width = heads.flatten(0, -3), 2 * rotation.cos.shape[-1]
    rotated = rotation.apply(heads[..., :width], interleaved=False).to(heads.dtype)
    return torch.cat([rotated, heads[..., width:]], 2)

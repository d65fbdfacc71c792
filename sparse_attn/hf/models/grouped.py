"""What the natively sparse families with grouped-query attention have in common."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparse_attn.batch import Group, join, split
from sparse_attn.cache import BufferSpec
from sparse_attn.families.grouped import grouped_attention, query_chunks, selected_slots
from sparse_attn.hf.models.base import FamilyLayer
from sparse_attn.hf.step import Step
from sparse_attn.modules.indexer import LayerInputs
from sparse_attn.ops.modes import compute_dtype
from sparse_attn.ops.rope import Rotation
from sparse_attn.selectors import Inputs, Strata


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

    def attend_heads(
        self, inputs: LayerInputs, q: Tensor, step: Step, index: Any = None, gate: Tensor | None = None
    ) -> Tensor:
        """Select and attend for ``q`` [T, H, D]. Return [rows, seq, H * D].

        ``index`` stands in for the indexer's ``prepare``. The sigmoid of ``gate`` scales the heads.
        """
        x, batch, buffers, rows = inputs.x, inputs.batch, inputs.buffers, inputs.buffers["latents"]
        chunks = query_chunks(batch, self.selector)
        loss = self.open_loss(inputs, chunks, step)
        index = index or (self.indexer and partial(self.indexer.prepare, inputs))
        state = self.selector.update(Inputs(q, None, step.indices, index), batch, buffers)  # type: ignore[arg-type]

        def attend(group: Group, q: Tensor, gate: Tensor | None) -> Tensor:
            selection = self.selector.select(q, state, batch, group, buffers)
            assert not isinstance(selection, Strata)  # an indexer chooses
            out = grouped_attention(
                q, rows, selection, batch, group, scale=self.config.scale, gate=gate, backend=self.backend
            )
            return (
                loss.add(out, group, q, selected_slots(selection, batch, group, self.backend))
                if loss
                else out
            )

        gates = [None] * len(chunks) if gate is None else split(gate, chunks)
        heads = join(map(attend, chunks, split(q.to(rows.dtype), chunks), gates), q)
        return heads.reshape(*x.shape[:2], -1).to(compute_dtype(x))

    def _keys_spec(self, kv_cache: str, dtype: torch.dtype) -> dict[str, BufferSpec]:
        return {
            "latents": BufferSpec((self.stock.config.num_key_value_heads, 2 * self.config.v_head_dim), dtype)
        }


def rotate_first(heads: Tensor, rotation: Rotation) -> Tensor:
    """Rotate the leading channels of ``heads`` [..., H, D], paired as halves. Return [T, H, D]."""
    heads, width = heads.flatten(0, -3), 2 * rotation.cos.shape[-1]
    rotated = rotation.apply(heads[..., :width], interleaved=False).to(heads.dtype)
    return torch.cat([rotated, heads[..., width:]], 2)

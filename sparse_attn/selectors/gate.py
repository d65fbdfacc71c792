"""A gate inside a layer: it caches the codes of new keys, and chooses each query's blocks by them."""

import copy

import torch
from torch import Tensor

from sparse_attn.batch import PAGE_SIZE, Batch, Group, pages_for
from sparse_attn.cache import Buffers, BufferSpec
from sparse_attn.gates import FixedBudget, GateLayer, Sampling, sample_blocks, select_blocks
from sparse_attn.gates.choosing import scored_at_once
from sparse_attn.gates.selection import Selection, check_rules, is_per_query, rule_for, rules_of
from sparse_attn.selectors.base import Blocks, Inputs, Selector, Strata


class GateSelector(Selector):
    """Keeps the blocks that a gate ranks highest.

    Its copy of the gate lies outside the model, where ``to_empty`` or a loader cannot wipe it, and is brought
    to the device and dtype of the keys that arrive.

    Args:
        layer: One layer of a gate.
        selection: What to keep.
        backend: Handed to the ops.
    """

    def __init__(self, layer: GateLayer, selection: Selection, backend: str = "auto") -> None:
        check_rules(selection, layer)
        if any(weight.is_meta for weight in layer.parameters()):
            raise ValueError("the gate must have its weights, got one on the meta device; make it outside")
        self.layer = copy.deepcopy(layer).requires_grad_(False).cpu()
        self.selection, self.backend, self.block_size = selection, backend, layer.block_size
        self.stamp, self.mixes = self.layer.stamp(), is_per_query(selection)
        self.samples = any(isinstance(rule, Sampling) for rule in rules_of(selection))
        self._placed: dict[tuple[torch.device, torch.dtype], GateLayer] = {}

    def __repr__(self) -> str:
        return f"{type(self.layer).__name__}(block_size={self.block_size}, selection={self.selection})"

    def cache_spec(self, dtype: torch.dtype) -> dict[str, BufferSpec]:
        return {"codes": self.layer.code_spec(dtype)}

    def dense_up_to(self, group: Group) -> int:
        return rule_for(self.selection, group.decoding).dense_up_to(self.block_size)

    def entries(self, group: Group) -> int:
        lists, length = rule_for(self.selection, group.decoding).list_shape(self.layer, group.length)
        return lists * length

    def chunk_size(self, group: Group, room: int) -> int:
        # Lists that grow with the context are mostly padding, too much of it to copy from several spans.
        most = super().chunk_size(group, room)
        if isinstance(rule_for(self.selection, group.decoding), FixedBudget):
            return most
        columns = pages_for(group.length) * PAGE_SIZE
        return min(most, scored_at_once(self.layer, self.layer.spec.heads, columns))

    @torch.no_grad()
    def update(self, inputs: Inputs, batch: Batch, buffers: Buffers) -> GateLayer:
        place = inputs.keys.device, inputs.keys.dtype
        if place not in self._placed:
            self._placed[place] = copy.deepcopy(self.layer).to(*place)
        self._placed[place].update(inputs.keys, inputs.read_keys, batch, buffers["codes"], self.backend)
        return self._placed[place]

    def choose(
        self,
        q: Tensor,
        state: GateLayer,
        batch: Batch,
        group: Group,
        buffers: Buffers,
        weights: Tensor | None = None,
    ) -> Blocks | Strata:
        rule, windows = rule_for(self.selection, group.decoding), batch.windows(group)
        if isinstance(rule, Sampling):
            blocks, log_weights = sample_blocks(
                state, q, buffers["codes"], rule, **windows, backend=self.backend
            )
            return Strata(blocks, self.block_size, log_weights)
        blocks = select_blocks(
            state, q, buffers["codes"], rule, **windows, weights=weights, backend=self.backend
        )
        return Blocks(blocks, self.block_size, windows["starts"])

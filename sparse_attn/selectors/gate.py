"""A gate inside a layer: it caches the codes of new keys, and chooses each query's blocks by them."""

import copy
import zlib

import torch
from torch import Tensor

from sparse_attn.batch import PAGE_SIZE, Batch, Group, slots_of
from sparse_attn.cache import Buffers, BufferSpec
from sparse_attn.gates import BlockRange, GateLayer, select_blocks
from sparse_attn.gates.selection import Selection, rule_for, rules_of
from sparse_attn.selectors.base import Blocks, Inputs, Selector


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
        if any(isinstance(rule, BlockRange) for rule in rules_of(selection)) and layer.spec.target != "gqa":
            raise ValueError(
                "a BlockRange needs a GQA model, got MLA, whose heads share one list of a fixed length; "
                "pass a number of tokens or a FixedBudget"
            )
        if any(weight.is_meta for weight in layer.parameters()):
            raise ValueError("the gate must have its weights, got one on the meta device; make it outside")
        self.layer = copy.deepcopy(layer).requires_grad_(False).cpu()
        self.selection, self.backend, self.block_size = selection, backend, layer.block_size
        checksum = 0
        for weight in self.layer.parameters():
            checksum = zlib.crc32(weight.bfloat16().flatten().view(torch.uint8).numpy().data, checksum)
        self.stamp = f"{type(layer).__name__} {checksum:08x} with codes of {layer.span} keys"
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

    @torch.no_grad()
    def update(self, inputs: Inputs, batch: Batch, buffers: Buffers) -> GateLayer:
        place = inputs.keys.device, inputs.keys.dtype
        if place not in self._placed:
            self._placed[place] = copy.deepcopy(self.layer).to(*place)
        layer = self._placed[place]
        if layer.span == 1:
            layer.store_codes(inputs.keys, batch.slots, buffers["codes"], self.backend)
            return layer
        for group in batch.groups:
            key_slots, slots = _finished_blocks(batch, group, layer.span, buffers["codes"].shape[1])
            layer.store_codes(inputs.read_keys(key_slots), slots, buffers["codes"], self.backend)
        return layer

    def choose(
        self,
        q: Tensor,
        state: GateLayer,
        batch: Batch,
        group: Group,
        buffers: Buffers,
        weights: Tensor | None = None,
    ) -> Blocks:
        rule, windows = rule_for(self.selection, group.decoding), batch.windows(group)
        blocks = select_blocks(
            state, q, buffers["codes"], rule, **windows, weights=weights, backend=self.backend
        )
        return Blocks(blocks, self.block_size, windows["starts"])


def _finished_blocks(batch: Batch, group: Group, size: int, page_rows: int) -> tuple[Tensor, Tensor]:
    """Return the slots of the keys of the blocks that end in ``group``, and where their summaries go.

    Counting those blocks would wait for the GPU, so each sequence takes as many as it could have, and the
    spare ones go to slot -1. Blocks end at least ``size`` columns apart, wherever their documents begin, so a
    page has a row for each such stretch.
    """
    starts, ends = (part[group.tokens].view(-1, group.new_tokens) for part in (batch.starts, batch.ends))
    finishing = (ends > starts) & ((ends - starts) % size == 0)
    last = ends.where(finishing, 0).topk(-(-group.new_tokens // size)).values.view(-1, 1) - 1
    columns = (last + torch.arange(1 - size, 1, device=last.device)).clamp(min=0)
    key_slots = slots_of(columns, group.page_table)
    return key_slots.flatten(), (key_slots[:, -1] // (PAGE_SIZE // page_rows)).where(last[:, 0] >= 0, -1)

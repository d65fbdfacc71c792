"""A gate inside a layer: it caches the codes of new keys, and chooses each query's blocks."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from sparse_attn.cache import PagedCache
from sparse_attn.cache.pages import slots_of, summary_slots
from sparse_attn.config import LayerConfig
from sparse_attn.gates import BlockRange, Gate, GateLayer, GateSpec, select_blocks
from sparse_attn.gates.selection import Selection, rule_for, rules_of
from sparse_attn.modules.plan import Chunk, Plan

KeyReader = Callable[[Tensor], Tensor]  # from slots [n] to the cached keys [n, G, D]


class Gating(nn.Module):
    """Holds a frozen copy of ``layer``, which follows ``to()`` and stays out of ``state_dict()``."""

    def __init__(self, layer: GateLayer, selection: Selection, backend: str) -> None:
        super().__init__()
        self.layer, self.selection, self.backend = layer.frozen(), selection, backend
        self.block_size = layer.block_size

    def extra_repr(self) -> str:
        return f"selection={self.selection}"

    def blocks_per_token(self, plan: Plan) -> int:
        """Return how many entries the lists of one query can have."""
        lists, length = rule_for(self.selection, plan.seq).list_shape(self.layer, plan.history.length)
        return lists * length

    def dense_up_to(self, seq: int) -> int:
        """Return the longest context that a call with ``seq`` new tokens keeps whole."""
        return rule_for(self.selection, seq).dense_up_to(self.block_size)

    def keeps_all(self, chunk: Chunk) -> bool:
        return chunk.length <= self.dense_up_to(chunk.seq)

    @torch.no_grad()
    def store_codes(self, keys: Tensor, read_keys: KeyReader, chunk: Chunk, cache: PagedCache) -> Tensor:
        """Cache the codes that the chunk's ``keys``, already cached, complete; return the pages of all."""
        if self.layer.span == 1:
            return chunk.store_by_group(cache, "codes", self.layer.encode_keys(keys, self.backend))
        return self._store_summaries(read_keys, chunk, cache)

    def select(self, q: Tensor, codes: Tensor, chunk: Chunk, weights: Tensor | None = None) -> Tensor:
        return select_blocks(
            self.layer,
            q,
            codes,
            rule_for(self.selection, chunk.seq),
            starts=chunk.starts,
            ends=chunk.ends,
            page_table=chunk.page_table,
            weights=weights,
            backend=self.backend,
        )

    def _store_summaries(self, read_keys: KeyReader, chunk: Chunk, cache: PagedCache) -> Tensor:
        """Pool the blocks that end in the chunk. Their keys come from the cache, as some may be older."""
        size, batch = self.block_size, chunk.history.batch
        starts, ends = chunk.starts.view(batch, -1), chunk.ends.view(batch, -1)
        # Counting those blocks would wait for the GPU, so each row takes as many as it could have.
        last = ends.where((ends - starts) % size == 0, 0).topk(-(-ends.shape[1] // size)).values - 1
        columns = (last[..., None] + torch.arange(1 - size, 1, device=last.device)).clamp(min=0)
        slots = slots_of(columns.flatten(1), chunk.page_table).flatten()
        summaries = self.layer.encode_keys(read_keys(slots), self.backend)
        places, page_rows = summary_slots(slots[size - 1 :: size], last.flatten() >= 0, size)
        return cache.write(f"summaries of {size} keys", summaries, places, chunk.history, page_rows)


def make_gating(
    config: LayerConfig, gate: Gate | None, layer_idx: int, selection: Selection | None, backend: str
) -> Gating | None:
    """Check a layer's arguments, and return its gating unless it has no gate."""
    if gate is None:
        if selection is not None:
            raise ValueError(f"selection needs a gate to select with, got {selection!r} and no gate")
        return None
    if not isinstance(gate, Gate):
        raise ValueError(f"gate must be a Gate, got {type(gate).__name__}; read a file with gates.load_gate")
    gate.check_fits(GateSpec.of(config, gate.spec.layers))
    if layer_idx not in gate.spec.layers:
        raise ValueError(f"layer_idx must be one of the gate's {list(gate.spec.layers)}, got {layer_idx!r}")
    selection = gate.budget if selection is None else selection
    if any(isinstance(rule, BlockRange) for rule in rules_of(selection)) and gate.spec.target != "gqa":
        raise ValueError(
            "a BlockRange needs a GQA model, got MLA, whose heads share one list of a fixed length; "
            "pass a number of tokens or a FixedBudget"
        )
    layer = gate.layer(layer_idx)
    return None if layer is None else Gating(layer, selection, backend)

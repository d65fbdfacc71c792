"""Selecting by an indexer whose keys each pool ``ratio`` tokens."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from sparse_attn.batch import PAGE_SIZE, Batch, Group, pages_for
from sparse_attn.cache import Buffers, BufferSpec
from sparse_attn.families.pooling import in_rows, page_rows
from sparse_attn.gates import GateLayer, Phases, Threshold
from sparse_attn.gates.selection import Selection, rule_for
from sparse_attn.selectors import (
    Blocks,
    GatedIndexerSelector,
    GateSelector,
    IndexerSelector,
    Inputs,
    Selector,
    Tokens,
)


class PooledGate(GateSelector):
    """A gate over pooled keys. Its blocks and its selection count those."""

    def __init__(self, layer: GateLayer, selection: Selection, backend: str = "auto") -> None:
        if layer.span != 1:
            raise ValueError(
                "a gate over pooled index keys must be an MLPGate, got one that pools them again; "
                "make one with `sparse-attn distill`"
            )
        super().__init__(layer, selection, backend)

    def choose(
        self,
        q: Tensor,
        state: GateLayer,
        batch: Batch,
        group: Group,
        buffers: Buffers,
        weights: Tensor | None = None,
    ) -> Blocks:
        """A gate reads pages of 64 codes, so each sequence's shorter ones are first copied together."""
        short, table = buffers["codes"], group.page_table
        table = pad(table, (0, -table.shape[1] % (PAGE_SIZE // short.shape[1])))
        codes = short.view(torch.uint8)[table].view(-1, PAGE_SIZE, *short.shape[2:]).view(short.dtype)
        table = torch.arange(len(codes), dtype=torch.int32, device=q.device).view(len(table), -1)
        # It also takes each query to see one key more than the last, and skips as many at the table's end.
        table = pad(table, (0, pages_for(group.new_tokens - 1)))
        return super().choose(
            q, state, batch, replace(group, page_table=table), Buffers({"codes": codes}), weights
        )


class PooledRows(Selector):
    """Keeps the pooled rows that an indexer scores highest. Its slots are those of pooled rows.

    Args:
        indexer: What selects. Its budget counts pooled rows.
        ratio: The tokens in a group.
    """

    block_size = 1

    def __init__(self, indexer: IndexerSelector, ratio: int) -> None:
        if PAGE_SIZE % ratio:
            raise ValueError(
                f"an index key must pool a power of two of up to {PAGE_SIZE} tokens, got {ratio}"
            )
        if isinstance(indexer, GatedIndexerSelector):
            gate = indexer.gate
            indexer = GatedIndexerSelector(
                indexer, PooledGate(gate.layer, self._in_keys(gate.selection, ratio), gate.backend)
            )
        self.indexer, self.ratio = indexer, ratio
        self.stamp = f"{indexer.stamp} over groups of {ratio}"

    def __repr__(self) -> str:
        return f"{self.indexer} over groups of {self.ratio}"

    def cache_spec(self, dtype: torch.dtype) -> dict[str, BufferSpec]:
        specs = self.indexer.cache_spec(dtype).items()
        return {name: replace(spec, page_rows=page_rows(self.ratio)) for name, spec in specs}

    def dense_up_to(self, group: Group) -> int:
        return (self.indexer.budget + 1) * self.ratio - 1

    def entries(self, group: Group) -> int:
        return min(self.indexer.budget, group.length // self.ratio + 1)

    def update(self, inputs: Inputs, batch: Batch, buffers: Buffers) -> Any:
        rows = in_rows(batch, self.ratio)
        return rows, self.indexer.update(inputs, rows, buffers)

    def choose(self, q: Tensor, state: Any, batch: Batch, group: Group, buffers: Buffers) -> Blocks | Tokens:
        return Tokens(self._search(state, group, buffers, slots=True))

    def _in_keys(self, candidates: Selection, ratio: int) -> Selection:
        """Convert a gate's selection, which counts in the unit of the model's budget."""
        return candidates

    def _search(self, state: Any, group: Group, buffers: Buffers, *, slots: bool) -> Tensor:
        rows, index = state
        group = replace(group, length=group.length // self.ratio)
        return self.indexer.best_keys(index, rows, group, buffers, slots=slots)


class PooledTokens(PooledRows):
    """Keeps all tokens of the groups that an indexer scores highest, and then the unfinished group."""

    def __init__(self, indexer: IndexerSelector, ratio: int) -> None:
        super().__init__(indexer, ratio)
        self.block_size = ratio

    def entries(self, group: Group) -> int:
        return super().entries(group) + 1

    def choose(self, q: Tensor, state: Any, batch: Batch, group: Group, buffers: Buffers) -> Blocks:
        first, stop = (bound[group.tokens, None] for bound in (state[0].starts, state[0].ends))
        chosen = torch.cat([self._search(state, group, buffers, slots=False), stop], 1)
        return Blocks((chosen - first).clamp(min=-1)[:, None], self.ratio, batch.starts[group.tokens])

    def _in_keys(self, candidates: Selection, ratio: int) -> Selection:
        def convert(rule: Any) -> Any:
            if isinstance(rule, Threshold):
                return replace(rule, at_least=-(-rule.at_least // ratio))
            return replace(rule, tokens=-(-rule.tokens // ratio))

        prefill, decode = (convert(rule_for(candidates, decoding)) for decoding in (False, True))
        return prefill if prefill == decode else Phases(prefill=prefill, decode=decode)

"""Selecting groups of tokens: by an index key that pools each group, or by the best of its own keys."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from sparse_attn import ops
from sparse_attn.batch import PAGE_SIZE, Batch, Group, pages_for
from sparse_attn.cache import Buffers, BufferSpec
from sparse_attn.config import check_count
from sparse_attn.families.pooling import in_rows, page_rows
from sparse_attn.gates import GateLayer, Phases, Threshold
from sparse_attn.gates.selection import Selection, rule_for
from sparse_attn.layout import FP8
from sparse_attn.modules.layer import make_selector
from sparse_attn.ops.checks import check_block_size
from sparse_attn.ops.grouped import latest_and_best_blocks
from sparse_attn.reference.codes import to_codes
from sparse_attn.selectors import (
    Blocks,
    GatedIndexerSelector,
    GateSelector,
    IndexerSelector,
    Inputs,
    Selector,
    Strata,
    Tokens,
)

RUN = 16  # index keys that must be neighbours, for several queries to share the reading of them


class PooledGate(GateSelector):
    """A gate over pooled keys. Its blocks and its selection count those, and it reads pages of 64."""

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
    ) -> Blocks | Strata:
        buffers, group = in_whole_pages(buffers, ["codes"], group)
        # A gate takes each query to see one key more than the last, and skips as many at the table's end.
        table = pad(group.page_table, (0, pages_for(group.new_tokens - 1)))
        return super().choose(q, state, batch, replace(group, page_table=table), buffers, weights)


def in_whole_pages(buffers: Buffers, names: Iterable[str], group: Group) -> tuple[Buffers, Group]:
    """Copy the short pages of the group's pooled rows together into pages of 64. Columns stay as they are."""
    short = {name: buffers[name] for name in names}
    rows = next(iter(short.values())).shape[1]
    if rows == PAGE_SIZE:
        return buffers, group
    table = pad(group.page_table, (0, -group.page_table.shape[1] % (PAGE_SIZE // rows)))
    whole = {}
    for name, pages in short.items():
        copied = (pages.view(torch.uint8) if pages.element_size() == 1 else pages)[table]  # FP8 has no index
        whole[name] = copied.reshape(-1, PAGE_SIZE, *pages.shape[2:]).view(pages.dtype)
    numbers = torch.arange(table.numel() * rows // PAGE_SIZE, dtype=torch.int32, device=table.device)
    return Buffers(whole), replace(group, page_table=numbers.view(len(table), -1))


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
        if not group.decoding and page_rows(self.ratio) < RUN:
            buffers, group = in_whole_pages(buffers, self.indexer.cache_spec(q.dtype), group)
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


def pooled_tokens(config: Any, *arguments: Any) -> PooledTokens:
    """Like ``make_selector``, for a config whose budget counts tokens, in groups of ``index_ratio``."""
    groups, spare = divmod(config.index_topk, config.index_ratio)
    if spare:
        raise ValueError(
            f"budget must be a multiple of a group's {config.index_ratio} tokens, got {config.index_topk}"
        )
    indexer: Any = make_selector(replace(config, index_topk=groups), *arguments)
    return PooledTokens(indexer, config.index_ratio)


class BestBlocks(Selector):
    """Each index head keeps the latest blocks, and those with the best product of its query and a key.

    Args:
        budget: The tokens in all of a head's blocks.
        block_size: The tokens in one.
        local: How many of the latest are always kept, the query's own included.
        width: That of an index key.
        backend: Handed to the ops.
    """

    stamp = "an indexer of blocks"

    def __init__(self, budget: int, block_size: int, local: int, width: int, backend: str = "auto") -> None:
        self.block_size, self.width, self.backend = check_block_size(block_size), width, backend
        self.count, spare = divmod(budget, block_size)
        self.local = check_count("index_local_blocks", local)
        if spare or self.count < local:
            raise ValueError(f"budget must be {local} or more whole blocks of {block_size}, got {budget}")

    def __repr__(self) -> str:
        return f"indexer(blocks={self.count}, block_size={self.block_size})"

    def cache_spec(self, dtype: torch.dtype) -> dict[str, BufferSpec]:
        return {"index_keys": BufferSpec((1, self.width), FP8)}

    def dense_up_to(self, group: Group) -> int:
        return self.count * self.block_size

    def update(self, inputs: Inputs, batch: Batch, buffers: Buffers) -> Tensor:
        q, keys = map(to_codes, inputs.index())
        buffers.write("index_keys", batch.slots, keys, self.backend)
        return q

    def choose(self, q: Tensor, state: Tensor, batch: Batch, group: Group, buffers: Buffers) -> Blocks:
        windows, size = batch.windows(group), self.block_size
        scores = ops.block_scores(
            state[group.tokens], buffers["index_keys"], size, **windows, backend=self.backend
        )
        starts, ends = windows["starts"], windows["ends"]
        blocks = latest_and_best_blocks(scores, self.count, self.local, size, starts, ends, self.backend)
        return Blocks(blocks, size, starts)

"""Counting the tokens that a model's queries keep."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from sparse_attn.batch import Batch, Group
from sparse_attn.families.selectors import PooledRows
from sparse_attn.hf.families import find_decoder, indexed_layers
from sparse_attn.selectors import (
    Blocks,
    GatedIndexerSelector,
    GateSelector,
    Selector,
    SharedIndices,
    Sharing,
    SlidingWindow,
    Strata,
)


@contextmanager
def counting_kept(model: Any, span: range) -> Iterator[Callable[[], float]]:
    """Yield a function that says how many tokens a query kept, if its context's length lies in ``span``.

    The model must read each such query once. The mean is over the layers that select for themselves, dense
    ones included. Behind a gate, an indexer's candidates count, and not the tokens that it takes from them.
    A pooled key counts for its tokens.
    """
    selectors = _selectors(model)
    ratio = max((one.ratio for one in selectors if isinstance(one, PooledRows)), default=1)
    gates = [one.indexer if isinstance(one, PooledRows) else one for one in selectors]
    gates = [one.gate if isinstance(one, GatedIndexerSelector) else one for one in gates]
    gates = [gate for gate in gates if isinstance(gate, GateSelector)]
    contexts = torch.arange(span.start, span.stop, dtype=torch.float64)
    if not gates and selectors and indexed_layers(find_decoder(model)):
        budgets = torch.tensor([one.dense_up_to(None) for one in selectors])  # type: ignore[arg-type]
        contexts = contexts.minimum(budgets[:, None]).mean(0)
    dropped: list[Tensor] = []

    def counted(choose: Callable[..., Any]) -> Callable[..., Blocks | Strata]:
        def choose_and_count(
            q: Tensor, state: Any, batch: Batch, group: Group, *more: Any
        ) -> Blocks | Strata:
            chosen = choose(q, state, batch, group, *more)
            lengths = batch.ends[group.tokens] - batch.starts[group.tokens]
            listed = (chosen.blocks >= 0).sum(-1).double().mean(-1)
            missing = -(-lengths // chosen.size) - (listed.sum(0) if isinstance(chosen, Strata) else listed)
            lengths = lengths if ratio == 1 else batch.positions[group.tokens] + 1  # in tokens, not in rows
            counts = (lengths >= span.start) & (lengths < span.stop)
            dropped.append((missing * chosen.size * ratio * counts).sum())
            return chosen

        return choose_and_count

    with ExitStack() as stack:
        for gate in gates:
            vars(gate)["choose"] = counted(gate.choose)
            stack.callback(vars(gate).pop, "choose")
        yield lambda: (contexts.sum().item() - sum(map(float, dropped)) / max(1, len(selectors))) / len(span)


def _selectors(model: Any) -> list[Selector]:
    sparsified = vars(find_decoder(model)).get("sparsified")
    selectors = [layer.selector for layer in sparsified.layers.values()] if sparsified else []
    selectors = [one.source if isinstance(one, Sharing) else one for one in selectors]
    return [one for one in selectors if not isinstance(one, SharedIndices | SlidingWindow)]

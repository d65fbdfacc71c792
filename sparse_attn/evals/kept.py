"""Counting the tokens that a model's queries keep."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from sparse_attn.batch import Batch, Group
from sparse_attn.hf.families import find_decoder
from sparse_attn.selectors import (
    Blocks,
    GatedIndexerSelector,
    GateSelector,
    IndexerSelector,
    Selector,
    SharedIndices,
    Sharing,
    SlidingWindow,
)


@contextmanager
def counting_kept(model: Any, span: range) -> Iterator[Callable[[], float]]:
    """Yield a function that says how many tokens a query kept, if its context's length lies in ``span``.

    The model must read each such query once. The mean is over the layers that select for themselves, dense
    ones included. Behind a gate, an indexer's candidates count, and not the tokens that it takes from them.
    """
    selectors = _selectors(model)
    gates = [one.gate if isinstance(one, GatedIndexerSelector) else one for one in selectors]
    gates = [gate for gate in gates if isinstance(gate, GateSelector)]
    contexts = torch.arange(span.start, span.stop, dtype=torch.float64)
    if not gates and selectors and isinstance(selectors[0], IndexerSelector):
        contexts = contexts.clamp(max=selectors[0].budget)
    dropped: list[Tensor] = []

    def counted(choose: Callable[..., Any]) -> Callable[..., Blocks]:
        def choose_and_count(q: Tensor, state: Any, batch: Batch, group: Group, *more: Any) -> Blocks:
            chosen = choose(q, state, batch, group, *more)
            lengths = batch.ends[group.tokens] - batch.starts[group.tokens]
            missing = -(-lengths // chosen.size) - (chosen.blocks >= 0).sum(2).double().mean(1)
            dropped.append((missing * chosen.size * ((lengths >= span.start) & (lengths < span.stop))).sum())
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
